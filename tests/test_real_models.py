"""Published models, which are downloaded as they are on first use and need no export."""

import numpy as np
import onnx
import pytest

import onnxopt
from models.catalogue import MODELS
from tests.analysis.oracle import check_facts
from tests.support import ops, plain_session

pytestmark = pytest.mark.models


@pytest.fixture(scope="module", params=["minilm", "minilm_int8", "ocr_det", "piper", "silero_vad"])
def entry(request):
    return MODELS[request.param]


@pytest.fixture(scope="module")
def runs(entry):
    """Each of the model's two feeds, with what onnxruntime makes of it in the original."""
    original = plain_session(entry.path())
    return [(feed, original.run(None, feed)) for feed in map(entry.feed, (0, 1))]


@pytest.fixture(scope="module")
def result(entry, runs, tmp_path_factory):
    """The path of the optimized model, and the report."""
    path = tmp_path_factory.mktemp(entry.name) / "out.onnx"
    yield path, onnxopt.optimize(entry.path(), path, feed=runs[0][0]).report
    path.unlink()  # pytest would keep it for three runs


def assert_repeats(loaded, runs):
    for feed, expected in runs:
        for want, got in zip(expected, loaded.run(None, feed), strict=True):
            np.testing.assert_allclose(got, want, atol=1e-3 * np.abs(want).max(), strict=True)


def test_inferred_facts_hold(entry):
    _, count = check_facts(onnx.load(entry.path()), [entry.feed(0), entry.feed(1)])
    assert count == 2


def test_the_optimized_model_has_fewer_nodes_and_computes_the_same(entry, runs, result):
    path, report = result
    assert (report["verification"]["verdict"], report["warnings"]) == ("agree", [])
    assert ops(onnx.load(path)).total() < ops(onnx.load(entry.path())).total()
    assert_repeats(plain_session(path), runs)


def test_the_runner_computes_the_same_before_and_after(entry, runs, result):
    for path in (entry.path(), result[0]):
        assert_repeats(onnxopt.Runner(path), runs)
