"""The commands `diff` and `run --find-nonfinite` name the place at fault."""

import json

import numpy as np
import onnx

from tests.support import f32, model


def test_diff_prints_writes_and_exits_by_the_verdict(cli, tmp_path):
    for name, k in (("a", 1), ("b", 2)):
        source = model("(float[N] x) => (float[N] y) { h = Neg(x) y = Mul(h, k) }", k=f32(k))
        onnx.save(source, tmp_path / f"{name}.onnx")
    done = cli("diff", "a.onnx", "b.onnx", "--json", "d.json", "--report", "d.html")
    assert (done.returncode, done.stderr) == (1, "")
    assert "On the generated input x[" in done.stdout
    assert "first jumps at 'y', made by Mul node 'y': from 0 to 0.63" in done.stdout
    assert json.loads((tmp_path / "d.json").read_text())["first_jump"] == 1
    assert "First jump, at tensor 1" in (tmp_path / "d.html").read_text()
    assert cli("diff", "a.onnx", "a.onnx").returncode == 0
    done = cli("diff", "a.onnx", "b.onnx", "--report", "b.onnx")
    assert done.returncode == 2 and "would overwrite b.onnx" in done.stderr


def test_find_nonfinite_prints_saves_and_exits_by_the_finding(cli, tmp_path):
    onnx.save(model("(float[N] x) => (float[N] y) { h = Log(x) y = Neg(h) }"), tmp_path / "m.onnx")
    np.savez(tmp_path / "bad.npz", x=f32([2, 0, -1]))
    np.savez(tmp_path / "good.npz", x=f32([2]))
    command = "run", "m.onnx", "--find-nonfinite", "--json", "r.json", "--out", "out.npz", "--feed"
    done = cli(*command, "bad.npz")
    assert (done.returncode, done.stderr) == (1, "")
    assert done.stdout.splitlines()[-3:] == [
        "Not finite: Log node 'h' makes 1 NaN, 1 -inf in 'h' (float)",
        "  It reads 'x': from -1 to 2",
        "  This reaches y.",
    ]
    assert json.loads((tmp_path / "r.json").read_text())["nonfinite"]["first"]["tensor"] == "h"
    assert np.load(tmp_path / "out.npz")["y"][1] == np.inf
    done = cli(*command, "good.npz")
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "No NaN or infinity")
