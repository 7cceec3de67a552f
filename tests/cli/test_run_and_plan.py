"""The commands `run` and `plan`."""

import re

import numpy as np
import onnx
import pytest

from tests.runner.layers import save_layers
from tests.support import cli, model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_layers(tmp_path_factory.mktemp("layers"), 10)


def test_plan_prints_the_order_the_releases_and_the_peak(folder):
    done = cli(folder, "plan", "model.onnx")
    assert re.search(r"layer1 .* t1, w1", done.stdout)
    for expected in (
        "Alive at the peak",
        "float[1024, 1024]",
        "1 was taken for n",
        "Least --memory-budget",
    ):
        assert expected in done.stdout


@pytest.mark.sampled(11)
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run model.onnx", "needed but not fed: 't0'"),
        ("run model.onnx --feed none.npz", "none.npz: No such file"),
        ("run model.onnx --feed model.onnx", "neither a .npz nor a .npy"),
        ("run model.onnx --feed in.npz --feed in.npz", "'t0' is fed twice"),
        ("run model.onnx --feed t0=in.npz", "names its arrays itself"),
        ("run model.onnx --feed in.npz --out in.npz", "would overwrite"),
        ("run model.onnx --feed in.npz --out weights", "would overwrite"),
        ("run model.onnx --feed in.npz --memory-budget 1MiB", "needs"),
        ("plan model.onnx --dim m=1", "no input dim named 'm'"),
        ("plan model.onnx --input-shape t0:1,5", "MatMul node 'layer0' cannot take"),
        ("plan model.onnx --fetch t99", "did you mean"),
    ],
)
def test_bad_input_gets_one_line(folder, arguments, message):
    done = cli(folder, *arguments.split())
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert message in done.stderr


def test_results_of_every_kind_are_saved(tmp_path):
    source = model(
        "(float[2] x, string[1] t) => (file, s, b) { file = Identity(t)  s = SequenceConstruct(x, x)  b = Neg(x) }"
    )
    onnx.save(source, tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", np.array([1, 2], ">f4"))
    np.savez(tmp_path / "t.npz", t=np.array(["é"]))
    assert (
        cli(
            tmp_path, "run", "m.onnx", "--feed", "x=x.npy", "--feed", "t.npz", "--out", "out.npz"
        ).stderr
        == ""
    )
    saved = {name: array.tolist() for name, array in np.load(tmp_path / "out.npz").items()}
    assert saved == {"file": ["é"], "s[0]": [1, 2], "s[1]": [1, 2], "b": [-1, -2]}
