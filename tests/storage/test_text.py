"""Text that `onnx.load` reads is read, and text is written only if it holds the whole model."""

import os
import struct

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import onnxopt
from onnxopt.storage import wire
from onnxopt.storage.losses import first_loss
from tests.support import model, ops, rand, weights

pytestmark = pytest.mark.filterwarnings("ignore:The onnxtxt format")

FORMATS = ["json", "textproto", "onnxtxt"]
EIGHTHS = np.arange(512, dtype=np.float32).reshape(2, 256) / 8  # which every printer keeps
ODD_NAN = struct.unpack("<f", struct.pack("<I", 0x7FC00123))[0]
UNKNOWN_FIELD = b"".join(wire.field(999, [b"vendor"]))


def plain(w=EIGHTHS):
    return model(
        "g (float[N,256] x) => (float[N,256] y) { y = acme.Use<gain=0.5>(x, w) }",
        domains={"acme": 1},
        w=w,
    )


def edited(edit):
    edit(source := plain())
    return source


def with_sparse(source):
    values = numpy_helper.from_array(np.float32([2]), "s")
    indices = numpy_helper.from_array(np.int64([1]))
    source.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [3]))
    source.graph.node[0].input.append("s")


def with_attribute(value):
    return edited(lambda m: m.graph.node[0].attribute.append(helper.make_attribute("a", value)))


def with_input_name(name):
    source = plain()
    source.graph.input[0].name = source.graph.node[0].input[0] = name
    return source


CASES = {
    "random floats": lambda: plain(rand(300)),
    "random doubles": lambda: plain(rand(300).astype(np.float64) / 3),
    "special floats": lambda: plain(np.float32([-0.0, np.inf, -np.inf, np.nan, 1e-45])),
    "a NaN's payload": lambda: plain(np.float32([ODD_NAN])),
    "strings": lambda: plain(np.array(['a"b\\', "é\n#(", ""], object)),
    "no elements": lambda: plain(np.zeros((0, 3), np.float32)),
    **{
        np.dtype(dtype).name: lambda dtype=dtype: plain(np.arange(7).astype(dtype))
        for dtype in (
            *(ml_dtypes.int4, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, np.float16),
            *(np.bool_, np.int8, np.uint16, np.uint64, np.complex64),
        )
    },
    "a sparse initializer": lambda: edited(with_sparse),
    "a node's notes": lambda: edited(lambda m: setattr(m.graph.node[0], "doc_string", "note")),
    "a node's metadata": lambda: edited(lambda m: m.graph.node[0].metadata_props.add(key="k")),
    "an unknown field": lambda: edited(lambda m: m.graph.node[0].MergeFromString(UNKNOWN_FIELD)),
    "an attribute's NaN": lambda: with_attribute(ODD_NAN),
    "an attribute's digits": lambda: with_attribute([1 / 3, -0.0]),
    "an attribute's bytes": lambda: with_attribute(b"\xff\x00\x01"),
    "an odd name": lambda: with_input_name('a b"\n#:0'),
}


def content(source):
    """The model's bytes, with each weight in one form and without the fields that are empty."""
    for tensor in source.graph.initializer:
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor), tensor.name))
    for entry in (*source.opset_import, *source.graph.node):
        entry.domain = entry.domain
    return source.SerializeToString()


@pytest.mark.sampled(3)
@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("case", CASES)
def test_a_text_output_equals_the_binary_one_or_is_refused(tmp_path, case, suffix):
    (out := tmp_path / f"out.{suffix}").write_bytes(b"earlier")
    expected = onnxopt.optimize(CASES[case](), verify=False).model
    try:
        onnxopt.optimize(CASES[case](), out, verify=False)
    except onnxopt.OutputError as error:
        assert f"the {suffix} format cannot hold" in str(error) and "\n" not in str(error)
        assert (os.listdir(tmp_path), out.read_bytes()) == ([out.name], b"earlier")
        assert suffix == "onnxtxt" or case in ("an unknown field", "an attribute's NaN")
    else:
        assert content(onnx.load(out)) == content(expected)


@pytest.mark.parametrize(
    ("case", "suffix", "cause"),
    [
        ("an unknown field", "json", r"fields of model.graph.node\[0\] that the installed onnx"),
        ("an attribute's NaN", "textproto", r"exact value of .*attribute\['a'\].f;"),
        ("int4", "onnxtxt", "the int4 tensor 'w'"),
        ("an attribute's bytes", "onnxtxt", "the Use node that makes 'y'"),
        ("a NaN's payload", "onnxtxt", r"exact float data of model.graph.initializer\['w'\]"),
    ],
)
def test_a_refusal_names_what_would_be_lost(tmp_path, case, suffix, cause):
    with pytest.raises(onnxopt.OutputError, match=cause):
        onnxopt.optimize(CASES[case](), tmp_path / f"out.{suffix}")


@pytest.mark.parametrize(
    ("edit", "place"),
    [
        (lambda graph: graph.input[0].type.tensor_type.ClearField("shape"), "tensor_type.shape"),
        (lambda graph: graph.input[1].type.tensor_type.shape.dim[0].Clear(), "dim[0].dim_value"),
        (lambda graph: setattr(graph.node[0].attribute[0], "f", 0.0), "attribute['alpha'].f"),
        (lambda graph: graph.value_info.add(name="more"), "value_info[0]"),
    ],
)
def test_a_loss_that_leaves_a_default_value_is_seen(edit, place):
    text = "g (float x, float[0] e) => (float y) { y = Elu<alpha=-0.0>(x) }"
    edit((copy := model(text)).graph)
    assert first_loss(model(text), copy).endswith(place)


def test_the_output_has_the_format_that_onnx_load_expects_of_its_name(tmp_path):
    for name in ("OUT.JSON", ".json", "a.txtpb", "a.pbtxt", "a.onnxjson", "a.onnxtext", "a.pb"):
        onnxopt.optimize(plain(), tmp_path / name, verify=False)
        np.testing.assert_array_equal(weights(onnx.load(tmp_path / name))["w"], EIGHTHS)


LICENCE = '# 1) A 12" disk (see (a\n' * 300
EDITS = [
    ("onnxtxt", lambda text: text.replace("<", "<  # the header\n", 1)),
    ("onnxtxt", lambda text: LICENCE + text),
    ("onnxtxt", lambda text: "# (\n" * 300 + text),
    ("onnxtxt", lambda text: "#   TFL3\n" + text),
    ("textproto", lambda text: LICENCE + text),
    ("textproto", lambda text: f"doc_string: '{'(' * 300}'\n" + text),
    ("textproto", lambda text: 'metadata_props <key: "k">\n' + text),
    ("json", lambda text: " " * 5000 + text),
]


@pytest.mark.sampled(5)
@pytest.mark.parametrize("renamed", [False, True])
@pytest.mark.parametrize(("suffix", "edit"), EDITS)
def test_text_that_onnx_loads_is_read_under_any_name(tmp_path, suffix, edit, renamed):
    source = model("(float[2,256] x) => (y) { i = Identity(x)  y = Add(i, w) }", w=EIGHTHS)
    source.graph.output[0].type.CopyFrom(source.graph.input[0].type)
    onnx.save(source, path := tmp_path / f"m.{suffix}")
    path.write_text(edit(path.read_text()))
    assert ops(onnx.load(path)) == {"Identity": 1, "Add": 1}
    result = onnxopt.optimize(path.rename(tmp_path / "m.onnx") if renamed else path)
    assert (result.report["verification"]["verdict"], ops(result.model)) == ("agree", {"Add": 1})
    np.testing.assert_array_equal(weights(result.model)["w"], EIGHTHS)


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_text_model_with_external_data(tmp_path, suffix):
    source = model("(float[2,256] x) => (float[2,256] y) { y = Add(x, w) }", w=EIGHTHS)
    onnx.save(source, path := tmp_path / f"m.{suffix}", save_as_external_data=True, location="w")
    result = onnxopt.optimize(path, tmp_path / "out.onnx")
    assert result.report["verification"]["verdict"] == "agree"
    np.testing.assert_array_equal(weights(onnx.load(tmp_path / "out.onnx"))["w"], EIGHTHS)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda data: b"\x32\x05{   }" + data,  # a doc string first
        lambda data: b"\xa3\x06" + b"\x3a\x01\xff" + b"\xa4\x06" + data,  # an unknown group
    ],
)
def test_a_binary_model_is_read_in_any_field_order_and_under_a_text_name(tmp_path, wrap):
    (tmp_path / "m.onnx").write_bytes(wrap(plain().SerializeToString()))
    expected = onnx.load(tmp_path / "m.onnx")
    result = onnxopt.optimize((tmp_path / "m.onnx").rename(tmp_path / "m.json"), verify=False)
    assert result.model.doc_string == expected.doc_string
    np.testing.assert_array_equal(weights(result.model)["w"], EIGHTHS)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize("suffix", FORMATS)
def test_neither_the_encoding_nor_the_line_ends_change_a_string(
    tmp_path, suffix, line_end, encoding
):
    strings = ["é\nb", "c\r\nd", "e\rf"]
    onnx.save(plain(np.array(strings, object)), path := tmp_path / f"m.{suffix}")
    path.write_bytes(path.read_bytes().decode().replace("\n", line_end).encode(encoding))
    result = onnxopt.optimize(path, verify=False)
    assert weights(result.model)["w"].tolist() == strings


def test_text_in_another_encoding_is_refused_instead_of_garbled(tmp_path):
    onnx.save(with_input_name("entrée"), path := tmp_path / "m.textproto")
    path.write_bytes(path.read_text().replace(r"\303\251", "é").encode("latin-1"))
    with pytest.raises(onnxopt.InputError, match="not valid UTF-8"):
        onnxopt.optimize(path)


def test_a_syntax_error_names_its_line(tmp_path):
    (path := tmp_path / "m.textproto").write_text("ir_version: 10\ngraf {}\n")
    with pytest.raises(onnxopt.InputError, match=r"textproto format: 2:1 .*graf"):
        onnxopt.optimize(path)


@pytest.mark.parametrize("location", ["w", "./w", "sub/w", "sub//w", "sub/../w", "no/../w"])
@pytest.mark.parametrize("keys", [{}, {"offset": "0", "length": "2048", "checksum": "0"}])
def test_external_data_layouts(tmp_path, location, keys):
    (tmp_path / "sub").mkdir()
    (tmp_path / os.path.normpath(location)).write_bytes(EIGHTHS.tobytes())
    tensor = (source := plain()).graph.initializer[0]
    tensor.raw_data, tensor.data_location = b"stale", TensorProto.EXTERNAL
    for key, value in {**keys, "location": location}.items():
        tensor.external_data.add(key=key, value=value)
    (tmp_path / "m.onnx").write_bytes(source.SerializeToString())
    result = onnxopt.optimize(tmp_path / "m.onnx", verify=False)
    np.testing.assert_array_equal(weights(result.model)["w"], EIGHTHS)
