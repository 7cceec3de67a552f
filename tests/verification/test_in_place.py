"""The check lets onnxruntime read large weights from the model's own file."""

import os

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import onnxopt
from onnxopt.common.errors import RunError
from onnxopt.verification import model_spec
from onnxopt.verification.in_place import referring_to_itself
from onnxopt.verification.model_spec import ModelSpec
from tests.support import model, plain_session, rand

TEXT = (
    "(float[N,256] x) => (float[N,256] y) { m = MatMul(x, w)  s = Mul(m, typed)  y = Add(s, bias) }"
)


@pytest.fixture
def weights():
    return {"w": rand(256, 256), "typed": rand(256), "bias": rand(256)}


@pytest.fixture
def sources(monkeypatch):
    """What each session of this process is given, with every model taken for a weighty one."""
    found, session = [], model_spec.Session
    monkeypatch.setattr(model_spec, "_LEAST_IN_PLACE", 0)
    monkeypatch.setattr(
        model_spec, "Session", lambda source, **k: found.append(source) or session(source, **k)
    )
    return found


def test_only_large_raw_initializers_are_left_in_the_file(tmp_path, weights):
    source = model(TEXT, **weights)
    listed = onnx.helper.make_tensor("listed", onnx.TensorProto.FLOAT, [256, 256], weights["w"])
    source.graph.initializer.append(listed)
    onnx.save(source, path := tmp_path / "m.onnx")
    found = referring_to_itself(path)
    assert [tensor.name for tensor in found.graph.initializer if tensor.external_data] == ["w"]
    for ours, theirs in zip(found.graph.initializer, source.graph.initializer, strict=True):
        assert (numpy_helper.to_array(ours, str(tmp_path)) == numpy_helper.to_array(theirs)).all()


@pytest.mark.parametrize("shift", range(4))
@pytest.mark.parametrize("options", [{}, {"literal": True}, {"undeclared": True}])
def test_a_session_gets_no_weights_and_computes_the_same(
    tmp_path, weights, sources, shift, options
):
    source = model(TEXT, **weights)
    source.producer_name = "p" * (1 + shift)  # so that the weights lie at every alignment
    onnx.save(source, tmp_path / "blob")
    (tmp_path / "links").mkdir()
    os.symlink(tmp_path / "blob", path := tmp_path / "links/m.onnx")
    (y,) = model_spec.load_session(ModelSpec(path, **options)).run(
        ["y"], {"x": (x := rand(2, 256))}
    )
    assert np.allclose(y, x @ weights["w"] * weights["typed"] + weights["bias"], atol=1e-3)
    assert [len(given) < 10_000 for given in sources] == [True]


def test_a_timed_session_and_a_refusal_are_those_of_the_file(tmp_path, weights, sources):
    onnx.save(model(TEXT, **weights), path := tmp_path / "m.onnx")
    model_spec.load_session(ModelSpec(path, timed=True))
    assert sources == [path]
    onnx.save(model(TEXT.replace("Add", "NoSuchOp"), **weights), path)
    with pytest.raises(RunError, match="NoSuchOp"):
        model_spec.load_session(ModelSpec(path))
    assert sources[-1] == path


def test_a_wrong_rewrite_of_onnxruntime_still_shows(tmp_path, weights, sources):
    """Its fusion of a Transpose into a product is wrong where the other factor is a vector."""
    text = "(float[256,256] x) => (y) { m = MatMul(x, w)  t = Transpose<perm=[1,0]>(m)  y = MatMul(t, bias) }"
    onnx.save(model(text, 14, **weights), path := tmp_path / "m.onnx")
    feed = {"x": rand(256, 256, seed=1)}
    literal, rewritten = (
        model_spec.load_session(ModelSpec(path, literal=way)).run(["y"], feed)[0]
        for way in (True, False)
    )
    assert all(isinstance(given, bytes) for given in sources) and len(sources) == 2
    assert np.allclose(literal, (feed["x"] @ weights["w"]).T @ weights["bias"], atol=0.1)
    assert np.allclose(rewritten, plain_session(onnx.load(path)).run(["y"], feed)[0], atol=0.1)
    assert not np.allclose(rewritten, literal, atol=1)


def test_a_changed_row_of_a_weighty_model_is_caught(tmp_path):
    text = "(float[N,2048] x) => (float[N,2100] y) { y = MatMul(x, w) }"
    onnx.save(model(text, w=(w := rand(2048, 2100))), a := tmp_path / "a.onnx")
    w[7] *= 1.5
    onnx.save(model(text, w=w), b := tmp_path / "b.onnx")
    assert a.stat().st_size > model_spec._LEAST_IN_PLACE
    assert onnxopt.verify(a, b).verdict == "differ"
