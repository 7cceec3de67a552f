"""What the Python API makes of wrong and unusual arguments."""

import io
import pickle

import numpy as np
import onnx
import pytest

import onnxopt
from tests.support import model, rand

SMALL = model("(float[N,4] x) => (float[N,4] y) { t = Identity(x)  y = Add(t, w) }", w=rand(4))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_shape": [1, 4]}, "a list of texts"),
        ({"input_shape": {"x": 1}}, "a list of sizes"),
        ({"input_shape": {"x": "14"}}, "a list of sizes"),
        ({"input_shape": ["x:1,4", "x:2,4"]}, "two shapes"),
        ({"dim": [("N", 1)]}, "a list of texts"),
        ({"dim": ["N=1", "N=2"]}, "two sizes"),
        ({"outputs": [0]}, "a list of texts"),
        ({"skip": True}, "a list of texts"),
        ({"opset": "20"}, "a whole number"),
        ({"op_library": 5}, "is a path"),
        ({"progress": True}, "must be a function"),
        ({"output": io.BytesIO()}, "must be a path"),
    ],
)
def test_a_wrong_argument_is_an_input_error(options, message):
    with pytest.raises(onnxopt.InputError, match=message):
        onnxopt.optimize(SMALL, **options)


def test_add_bodies_takes_no_path():
    with pytest.raises(onnxopt.InputError, match="ModelProto"):
        onnxopt.jagged.add_bodies("model.onnx")


def test_numpy_integers_and_repeats_are_taken():
    options = {"opset": np.int64(20), "dim": ["N=2", "N=2"], "input_shape": {"x": np.array([2, 4])}}
    result = onnxopt.optimize(SMALL, verify=False, **options).model
    assert result.opset_import[0].version == 20
    assert result.graph.input[0].type.tensor_type.shape.dim[0].dim_value == 2


@pytest.mark.parametrize("output", [None, "out.onnx"])
def test_a_result_can_come_back_from_a_process_pool(tmp_path, output):
    onnx.save(SMALL, tmp_path / "in.onnx")
    result = onnxopt.optimize(tmp_path / "in.onnx", output and tmp_path / output, verify=False)
    copy = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(result))))
    assert (copy.report, copy.model) == (result.report, result.model)


def test_dir_lists_the_public_names():
    assert set(onnxopt.__all__) <= set(dir(onnxopt))


def test_a_file_that_is_no_op_library_does_not_turn_the_check_off(tmp_path):
    (library := tmp_path / "ops.so").write_text("no library")
    for call in (
        lambda: onnxopt.optimize(SMALL, tmp_path / "out.onnx", op_library=library),
        lambda: onnxopt.optimize(SMALL, tmp_path / "out.onnx", op_library=iter([library])),
        lambda: onnxopt.verify(SMALL, SMALL, op_library=library),
        lambda: onnxopt.Runner(SMALL, op_library=library),
    ):
        with pytest.raises(onnxopt.InputError, match=r"ops\.so cannot be loaded"):
            call()
    assert list(tmp_path.iterdir()) == [library]


@pytest.mark.parametrize("bad_first", [False, True])
def test_a_feed_that_the_original_refuses_leaves_the_others_to_judge(bad_first):
    text = "(int64[1] i) => (float[1] y) { y = Gather(w, i) }"
    a, b = (model(text, w=rand(4, seed=seed)) for seed in (0, 1))
    good, bad = {"i": np.array([1])}, {"i": np.array([9])}
    feed = [bad, good] if bad_first else [good, bad]
    assert onnxopt.verify(a, b, feed=feed).verdict == "differ"
    same = onnxopt.verify(a, a, feed=feed)
    assert same and f"fails on given input {1 if bad_first else 2}" in same.detail
    assert onnxopt.verify(a, b, feed=bad).verdict == "not_checked"


def test_an_empty_feed_is_no_given_input(tmp_path):
    np.savez(tmp_path / "empty.npz")
    with pytest.raises(onnxopt.InputError, match="holds no array"):
        onnxopt.verify(SMALL, SMALL, feed=tmp_path / "empty.npz")
    assert "generated" in onnxopt.verify(SMALL, SMALL, feed={}).detail
