"""Files and arguments as people really have them, good and bad."""

import gzip
import io
import os
import pickle
import signal
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

import onnxopt
from tests.support import assert_same, cli, contents, model, ops, rand, session

pytestmark = pytest.mark.sampled(23)

GOOD_TEXT = "(float[N,32] x) => (float[N,32] y) { i = Identity(x)  y = MatMul(i, w) }"
GOOD = model(GOOD_TEXT, w=rand(32, 32))
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 90387606\n"


def checkpoint(_):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({}))
    return buffer.getvalue()


def ort_format(folder):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.optimized_model_filepath = 4, str(folder / "saved.ort")
    onnxruntime.InferenceSession(
        GOOD.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    return (folder / "saved.ort").read_bytes()


def external(data):
    def make(folder):
        copy = onnx.ModelProto.FromString(GOOD.SerializeToString())
        onnx.save(copy, folder / "in.onnx", save_as_external_data=True, location="weights")
        (folder / "weights").unlink()
        if data is not None:
            (folder / "weights").write_bytes(data)
        return (folder / "in.onnx").read_bytes()

    return make


def nested(depth):
    source = model("(bool c) => (bool y) { y = Not(c) }")
    graph = source.graph
    for level in range(depth):
        graph.node[0].op_type = "If"
        other = helper.make_graph(
            [helper.make_node("Not", ["c"], [f"e{level}"])],
            "e",
            [],
            [onnx.ValueInfoProto(name=f"e{level}")],
        )
        graph.node[0].attribute.append(helper.make_attribute("else_branch", other))
        graph = graph.node[0].attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        graph.name = "t"
        graph.node.add(op_type="Not", input=["c"], output=[f"t{level}"])
        graph.output.add(name=f"t{level}")
    return source


def calls(count, each, last="Neg"):
    """Each function calls the next one `each` times."""
    functions = (
        f'<domain: "f", opset_import: ["": 18, "f": 1]> F{i} (t0) => (t{each}) {{ '
        + " ".join(
            f"t{k + 1} = {f'f.F{i + 1}' if i < count - 1 else last}(t{k})" for k in range(each)
        )
        + " }"
        for i in range(count)
    )
    return model(
        "g (float x) => (float y) { y = f.F0(x) } " + " ".join(functions), domains={"f": 1}
    )


def saved(source):
    return lambda _: source.SerializeToString()


def misfit(_):
    copy = onnx.ModelProto.FromString(GOOD.SerializeToString())
    copy.graph.initializer[0].dims[0] = 33
    return copy.SerializeToString()


BAD = {
    "a Git LFS pointer": lambda _: LFS,
    "an HTML or XML page": lambda _: b"\n<!DOCTYPE html>\n<html><body>404</body></html>",
    "a PyTorch checkpoint": checkpoint,
    "a Python pickle": lambda _: pickle.dumps({"w": [1.0]}),
    ".ort format": ort_format,
    "compressed with gzip": lambda _: gzip.compress(GOOD.SerializeToString()),
    "a safetensors file": lambda _: (9).to_bytes(8, "little") + b'{"w": {}}',
    "in the json format": lambda _: b'{"architectures": ["BertModel"]}',
    "'weights' is missing": external(None),
    "'weights' is truncated": external(bytes(100)),
    "'weights' is a Git LFS pointer": external(LFS),
    "does not fit its type": misfit,
    "has a cycle": saved(model("(float x) => (float y) { a = Add(x, y)  y = Neg(a) }")),
    "which nothing defines": saved(model("(float x) => (float y) { y = Neg(z) }")),
    "is defined twice": saved(model("(float x) => (float y) { y = Neg(x)  y = Abs(x) }")),
    "calls itself": saved(calls(2, 1, last="f.F0")),
    "expand to more than 5,000,000 nodes": saved(calls(40, 2)),
    "nested more than 64 deep": saved(calls(2000, 1)),
    "subgraphs are nested more than 30 deep": saved(nested(31)),
    "nested more than 30 deep": saved(nested(200)),
    "more than 30 deep": lambda _: (
        b"<ir_version: 10> g () => () {" + b"y = If(c) <then_branch = t () => () {" * 50_000
    ),
}


@pytest.mark.parametrize("cause", BAD)
def test_bad_input_gets_one_line_and_touches_nothing(tmp_path, cause):
    (tmp_path / "in.onnx").write_bytes(BAD[cause](tmp_path))
    (tmp_path / "out.onnx").write_bytes(b"earlier")
    before = contents(tmp_path)
    done = cli(tmp_path, "optimize", "in.onnx", "out.onnx")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert done.stderr.startswith("error: in.onnx: ") and cause in done.stderr
    assert contents(tmp_path) == before and len(os.listdir(tmp_path)) == len(before)


@pytest.mark.parametrize("command", ["verify . .", "inspect .", "plan .", "run ."])
def test_every_command_refuses_a_folder(tmp_path, command):
    done = cli(tmp_path, *command.split())
    assert (done.returncode, done.stderr) == (2, "error: .: a folder, not a model file\n")


@pytest.mark.parametrize("source", [nested(30), calls(63, 1)], ids=["subgraphs", "calls"])
def test_what_is_just_within_the_limits_works(source):
    assert onnxopt.optimize(source).report["verification"]["verdict"] == "agree"
    assert not onnxopt.optimize(source, verify=False, inline_functions=True).model.functions


@pytest.mark.slow
def test_a_newer_opset_passes_through_with_a_warning(tmp_path):
    onnx.save(
        model("(float x) => (float y) { i = Identity(x)  y = Neg(i) }", 99), tmp_path / "in.onnx"
    )
    done = cli(tmp_path, "optimize", "in.onnx", "out.onnx")
    assert done.returncode == 0 and "warning: opset 99 is newer" in done.stderr
    assert ops(onnx.load(tmp_path / "out.onnx")).total() == 2


@pytest.mark.filterwarnings("ignore:The onnxtxt format")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("suffix", ["json", "textproto", "onnxtxt"])
def test_text_formats_in_and_out(tmp_path, suffix, encoding):
    source = model(GOOD_TEXT, w=np.round(rand(32, 32) * 8) / 8)  # onnx 1.21 prints six digits
    onnx.save(source, path := tmp_path / f"in.{suffix}")
    (odd := tmp_path / "IN.TXT").write_bytes(
        path.read_text().replace("\n", "\r\n").encode(encoding)
    )
    report = onnxopt.optimize(odd, out := tmp_path / f"out.{suffix}").report
    assert (report["verification"]["verdict"], ops(onnx.load(out))) == ("agree", {"MatMul": 1})
    feed = {"x": rand(2, 32)}
    assert_same(session(source).run(None, feed), session(onnx.load(out)).run(None, feed))


@pytest.mark.parametrize("shape", ["in:0/x[1]:2,32", "in:0/x[1]:2x32", "in:0/x[1]=[2, 32]"])
def test_paths_and_names_as_typed(tmp_path, shape):
    source = model(
        '(float[N,32] "in:0/x[1]") => (y) { "a/b:0[2]" = MatMul("in:0/x[1]", w)  y = Neg("a/b:0[2]") }',
        w=rand(32, 32),
    )
    (folder := tmp_path / "Mes Modèles (v2)").mkdir()
    onnx.save(
        source,
        str(folder / "Éte 1.ONNX"),
        "protobuf",
        save_as_external_data=True,
        location="poids é.bin",
    )
    np.save(folder / "entrée 1.npy", rand(2, 32))
    done = cli(
        tmp_path, "optimize", f"{folder.name}/Éte 1.ONNX", f"{folder.name}/Résultat 2.ONNX", "--input-shape", shape, "--outputs", "a/b:0[2]",
        "--max-growth", "200 MiB", "--feed", f"in:0/x[1]={folder.name}/entrée 1.npy", "--require-verified",
    )  # fmt: skip
    assert (done.returncode, done.stderr) == (0, "")
    assert [(o.name, o.shape) for o in session(folder / "Résultat 2.ONNX").get_outputs()] == [
        ("a/b:0[2]", [2, 32])
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    "command", ["verify a.onnx b.onnx", "plan a.onnx", "run a.onnx", "run a.onnx --fetch y"]
)
def test_names_are_printed_as_text(tmp_path, command):
    for name, op in (("a", "Neg"), ("b", "Abs")):
        source = model(f"(float[2] x) => (float[2] y) {{ y = {op}(x) }}")
        source.graph.input[0].name = source.graph.node[0].input[0] = source.graph.node[0].name = (
            "[red]\x1b[2Jx"
        )
        onnx.save(source, tmp_path / f"{name}.onnx")
    done = cli(tmp_path, *command.split())
    assert "[red]" in done.stdout + done.stderr and "\x1b" not in done.stdout + done.stderr


INTERRUPT = """
import os, signal, sys
from onnxopt.cli import main
from onnxopt.storage import staging
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
number, calls = int(sys.argv.pop(1)), int(sys.argv.pop(1))
def counted(function):
    def call(*arguments):
        global calls
        result = function(*arguments)
        if (calls := calls - 1) == 0:
            os.kill(os.getpid(), number)
        return result
    return call
staging.write_pieces, os.replace = counted(staging.write_pieces), counted(os.replace)
main()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "calls"),
    [(signal.SIGINT, 1), (signal.SIGTERM, 3), *((signal.SIGKILL, n) for n in range(1, 7))],
)
def test_a_signal_in_mid_write_leaves_the_model_whole_in_place(tmp_path, number, calls):
    onnxopt.optimize(
        GOOD,
        path := tmp_path / "m.onnx",
        verify=False,
        external_data=True,
        skip="remove_identities",
    )
    done = subprocess.run(
        [
            sys.executable,
            "-c",
            INTERRUPT,
            str(int(number)),
            str(calls),
            "optimize",
            path,
            path,
            "--no-verify",
        ],
        capture_output=True,
    )
    assert done.returncode == (-number if number == signal.SIGKILL else 128 + number)
    assert b"Traceback" not in done.stderr
    feed = {"x": rand(2, 32)}
    assert_same(session(GOOD).run(None, feed), session(path).run(None, feed))
    assert number == signal.SIGKILL or not [entry for entry in tmp_path.iterdir() if entry.is_dir()]


@pytest.mark.slow
def test_a_disk_that_fills_up_leaves_the_earlier_output(tmp_path):
    resource = pytest.importorskip("resource")
    onnx.save(GOOD, tmp_path / "m.onnx")
    before = contents(tmp_path)
    done = cli(
        tmp_path,
        "optimize",
        "m.onnx",
        "m.onnx",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000)),
    )
    assert (done.returncode, done.stderr) == (1, "error: cannot write m.onnx: File too large\n")
    assert contents(tmp_path) == before and os.listdir(tmp_path) == ["m.onnx"]


@pytest.mark.slow
@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o027, 0o640)])
def test_new_files_get_the_usual_permissions(tmp_path, umask, mode):
    onnx.save(GOOD, tmp_path / "in.onnx")
    assert (
        cli(
            tmp_path,
            "optimize",
            "in.onnx",
            "out.onnx",
            "--external-data",
            "--no-verify",
            umask=umask,
        ).returncode
        == 0
    )
    assert [(tmp_path / name).stat().st_mode & 0o777 for name in ("out.onnx", "out.onnx.data")] == [
        mode,
        mode,
    ]
