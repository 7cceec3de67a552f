"""A report goes where it is asked to, and never takes the place of an input."""

import json
import os
import resource

import numpy as np
import onnx
import onnxruntime
import pytest

from tests.support import model

pytestmark = pytest.mark.sampled(13)

COMMANDS = [("optimize", "in.onnx", "out.onnx", "--no-verify"), ("plan", "in.onnx")]


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("command", COMMANDS)
def test_a_page_is_written_beside_the_json(cli, tmp_path, command):
    (tmp_path / "r.html").touch(0o600)
    done = cli(*command, "--report", "r.html", "--json", "-")
    assert (done.returncode, done.stderr) == (0, "") and "notes" in json.loads(done.stdout)
    assert "in.onnx</h1>" in (tmp_path / "r.html").read_text()
    assert (tmp_path / "r.html").stat().st_mode & 0o777 == 0o600
    piped = cli(*command, "--report", "-").stdout
    assert piped.startswith("<!DOCTYPE html>") and piped.endswith("</html>\n")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--report in.onnx", "would overwrite in.onnx"),
        ("--report link", "would overwrite in.onnx"),
        ("--report ./out.onnx", "would overwrite out.onnx"),
        ("--report out.onnx.data", "the weights of out.onnx"),
        ("--report x.npy --feed ids=x.npy", "would overwrite x.npy"),
        ("--report x.npy --set-input ids=x.npy", "would overwrite x.npy"),
        ("--report set/input_0.pb --feed set", "would overwrite set/input_0.pb"),
        ("--report x.npy/r.html", "x.npy is not a folder"),
        ("--report out.onnx/r.html", "would overwrite out.onnx"),
        ("--report set", "not a regular file"),
    ],
)
def test_a_bad_path_for_the_page_is_refused_before_any_work(cli, tmp_path, flags, message):
    np.save(tmp_path / "x.npy", np.zeros((1, 2), np.int64))
    (tmp_path / "set").mkdir()
    (tmp_path / "set/input_0.pb").write_bytes(b"kept")
    (tmp_path / "link").symlink_to("in.onnx")
    before = files(tmp_path)
    done = cli("optimize", "in.onnx", "out.onnx", *flags.split())
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2 and message in line and files(tmp_path) == before


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["--report", "--json"])
def test_a_report_that_does_not_fit_leaves_the_old_one(cli, tmp_path, flag):
    (tmp_path / "r").write_text("earlier")
    before = files(tmp_path)
    done = cli(
        *("plan", "in.onnx", flag, "r"),
        env={"PYTHONDONTWRITEBYTECODE": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000)),
    )
    assert (done.returncode, done.stderr) == (1, "error: cannot write r: File too large\n")
    assert files(tmp_path) == before and "Peak:" in done.stdout


@pytest.mark.slow
def test_a_dim_name_that_is_not_utf8(cli, tmp_path):
    """The reader refuses such a name for a node, an op or a tensor, but a dim only loses its name."""
    odd = model("(float[DIMS] x) => (y) { y = Neg(x) }").SerializeToString()
    (tmp_path / "in.onnx").write_bytes(odd.replace(b"DIMS", b"<b>\xff"))
    assert cli("plan", "in.onnx", "--report", "r.html", "--json", "r.json").returncode == 0
    assert "1 was taken for axis 0 of x" in (tmp_path / "r.html").read_text()


@pytest.mark.slow
def test_a_file_name_that_is_not_utf8(cli, tmp_path):
    name = os.fsdecode(b"<b>\xff.onnx")
    onnx.save(model("(float x) => (float y) { y = Neg(x) }"), tmp_path / name)
    assert cli("plan", name, "--report", "r.html").returncode == 0
    assert r"Plan for &lt;b&gt;\udcff.onnx" in (tmp_path / "r.html").read_text()
    np.save(tmp_path / f"{name}.npy", np.float32(1))
    done = cli("run", name, "--feed", f"x={name}.npy")
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("optimize in.onnx x.npy --feed ids=x.npy", "would overwrite x.npy"),
        ("optimize in.onnx x.npy --set-input ids=x.npy", "would overwrite x.npy"),
        ("optimize in.onnx x.npy --op-library x.npy", "would overwrite"),
        ("optimize in.onnx out.ORT", "its own format"),
        ("optimize in.onnx -", "a stream"),
        ("run in.onnx --feed ids=x.npy --out -", "a stream"),
        ("run in.onnx --feed ids=x.npy --out new/", "a folder"),
        ("plan in.onnx --report new/", "a folder"),
        ("inspect in.onnx --json /dev/fd/2", "a stream"),
    ],
)
def test_a_destination_that_would_do_harm_is_refused(cli, tmp_path, arguments, message):
    np.save(tmp_path / "x.npy", np.zeros((1, 2), np.int64))
    before, done = files(tmp_path), cli(*arguments.split())
    assert done.returncode == 2 and message in done.stderr and files(tmp_path) == before


@pytest.mark.slow
def test_dev_stdout_is_appended_to_like_stdout(cli, tmp_path):
    (log := tmp_path / "log").write_text("earlier\n")
    with log.open("a") as stdout:
        assert cli("inspect", "in.onnx", "--json", "/dev/stdout", stdout=stdout).returncode == 0
    earlier, report = log.read_text().split("\n", 1)
    assert earlier == "earlier" and "ops" in json.loads(report)


@pytest.mark.slow
def test_run_names_a_provider_that_did_not_start(cli, tmp_path):
    if (cuda := "CUDAExecutionProvider") not in onnxruntime.get_available_providers():
        pytest.skip("this onnxruntime has no provider that could fail to start")
    onnx.save(model("(float[2] x) => (float[2] y) { y = Neg(x) }"), tmp_path / "neg.onnx")
    np.save(tmp_path / "x.npy", np.zeros(2, np.float32))
    flags = "--feed", "x=x.npy", "--provider", cuda, "--json", "-"
    done = cli("run", "neg.onnx", *flags, env={"CUDA_VISIBLE_DEVICES": "-1"})
    assert json.loads(done.stdout)["providers"] == ["CPUExecutionProvider"]
    assert f"warning: {cuda} could not start" in done.stderr
