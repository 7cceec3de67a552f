"""A build script gets a report of every run, no chatter, and no litter after a failure."""

import hashlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import onnx
import pytest

import onnxopt
from onnxopt import cli
from tests.support import f32, model, rand

pytestmark = pytest.mark.sampled(5)

TEXT = "(float[N,16] x) => (float[N,64] y) { t = MatMul(x, w)  u = Relu(t)  y = Mul(u, k) }"
FAST = "--no-verify"


def small(factor=2):
    return model(TEXT, w=rand(16, 64), k=f32(factor))


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Run a command line in this process, beside `in.onnx` and `in.npz`."""
    monkeypatch.chdir(tmp_path)
    for module in ("gc", "signal"):  # whose settings would outlive the test
        monkeypatch.setattr(cli, module, Mock())
    onnx.save(small(), "in.onnx")
    np.savez("in.npz", x=rand(3, 16))

    def run(line):
        monkeypatch.setattr(sys, "argv", ["onnxopt", *line.split()])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        out, err = capsys.readouterr()
        return SimpleNamespace(status=stop.value.code, out=out, err=err)

    return run


def read(name="r.json"):
    return json.loads(Path(name).read_text())


def described(*names):
    contents = {name: Path(name).read_bytes() for name in names}
    return [
        {"path": name, "bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}
        for name, data in contents.items()
    ]


def folder_of(*models):
    os.mkdir("models")
    Path("models/config.json").write_text("{}")
    for name, content in zip("ab", models, strict=False):
        onnx.save(content, f"models/{name}.onnx")


@pytest.mark.parametrize(
    ("line", "inputs", "outputs"),
    [
        ("optimize in.onnx a/b/o.onnx --feed in.npz", "in.onnx in.npz", "a/b/o.onnx"),
        (f"optimize in.onnx o.onnx {FAST} --external-data", "in.onnx", "o.onnx o.onnx.data"),
        ("verify in.onnx in.onnx --feed in.npz", "in.onnx in.npz", ""),
        ("diff in.onnx in.onnx --report pages/diff.html", "in.onnx", ""),
        ("run in.onnx --feed in.npz --out new/out.npz", "in.onnx in.npz", "new/out.npz"),
        ("plan in.onnx", "in.onnx", ""),
        ("inspect in.onnx", "in.onnx", ""),
        ("doctor", "", ""),
    ],
)
def test_a_quiet_run_leaves_a_report_of_its_files(command, line, inputs, outputs):
    done = command(f"{line} --quiet --json reports/new/r.json")
    assert (done.status, done.out, done.err) == (0, "", "")
    report = read("reports/new/r.json")
    files = {"read": described(*inputs.split()), "written": described(*outputs.split())}
    assert report["files"] == files and not report.get("error")
    assert report["versions"]["onnxopt"] == onnxopt.__version__
    assert report["versions"]["onnx"] == onnx.__version__


def test_the_options_repeat_the_run(command):
    command(f"optimize in.onnx out.onnx {FAST} --dim N=2 --opset 20 --exact -q --json r.json")
    given = {"verify": False, "dim": ["N=2"], "opset": 20, "exact": True}
    assert read()["options"] == {"model": "in.onnx", "output": "out.onnx", **given}
    again = onnxopt.optimize(**read()["options"]).report
    assert (again["options"], again["files"]) == (read()["options"], read()["files"])


def test_a_model_that_is_replaced_has_both_digests(command):
    onnx.save(small(1), "m.onnx", save_as_external_data=True, location="m.onnx.data")
    before = described("m.onnx", "m.onnx.data")
    command(f"optimize m.onnx m.onnx {FAST} --json r.json")
    assert read()["files"] == {"read": before, "written": described("m.onnx", "m.onnx.data")}
    assert read()["files"]["written"] != before


def test_a_folder_lists_all_its_files(command):
    folder_of(small(), small(3))
    assert command(f"optimize models a/b/out {FAST} -q --json r.json").status == 0
    for side, folder in (("read", "models"), ("written", "a/b/out")):
        files = sorted(read()["files"][side], key=lambda file: file["path"])
        assert files == described(*sorted(map(str, Path(folder).iterdir())))


def test_no_digest_is_computed_for_nobody(command, monkeypatch):
    monkeypatch.setattr(hashlib, "file_digest", Mock(side_effect=AssertionError))
    assert command(f"optimize in.onnx out.onnx {FAST}").status == 0
    assert "files" not in onnxopt.optimize("in.onnx", verify=False, digests=False).report


RULE = "import onnxopt\n@onnxopt.rule('Relu', exact=True)\ndef mine(node, graph):\n    'A rule.'\n    {}\n"


@pytest.mark.parametrize(
    ("line", "status", "kind", "offender"),
    [
        ("optimize none.onnx a/b/o.onnx", 2, "input", None),
        ("optimize in.onnx a/b/o.onnx --report in.onnx", 2, "input", None),
        ("optimize in.onnx a/b/o.onnx --report r.json", 2, "input", None),
        ("optimize in.onnx a/b/o.onnx --report pages/", 2, "input", None),
        ("optimize . a/b/out --dim none=1", 2, "input", None),
        ("optimize in.onnx a/b/o.onnx --require-static --report a/r.html", 1, "target", "'x'"),
        ("optimize in.onnx a/b/o.onnx --rules raises.py", 2, "rule", "mine"),
        (
            "optimize in.onnx a/b/o.onnx --float16 --min-cosine 1 --search-time 0",
            1,
            "verification",
            "y",
        ),
        ("verify in.onnx none.onnx", 2, "input", None),
        ("diff in.onnx none.onnx", 2, "input", None),
        ("plan in.onnx --fetch t,none", 2, "input", None),
        ("inspect in.npz", 2, "input", None),
        ("run in.onnx --feed in.npz --out a/o.npz --memory-budget 1MiB", 2, "budget", None),
        ("optimize in.onnx a/o.onnx --opst 3", 2, "usage", None),
        ("optimize in.onnx a/o.onnx --opset new", 2, "usage", None),
        ("optimize in.onnx", 2, "usage", None),
        ("optimise in.onnx o.onnx", 2, "usage", None),
        ("--quiet optimize in.onnx o.onnx", 2, "usage", None),
    ],
)
def test_a_failure_leaves_its_report_and_nothing_else(command, line, status, kind, offender):
    Path("raises.py").write_text(RULE.format("raise KeyError"))
    before = set(os.listdir())
    done = command(f"{line} --quiet --json r.json")
    error = read()["error"]
    assert (done.status, error["kind"], done.out) == (status, kind, "")
    assert error["message"] in done.err and "onnxopt" in read()["versions"]
    assert [offender in each for each in error["offenders"]] == [True] * bool(offender)
    assert error.get("least_budget", 0) > 2**20 or kind != "budget"
    assert set(os.listdir()) - before == {"r.json"}


def test_a_failure_in_a_folder_names_the_model(command):
    folder_of(model("(float[2] x) => (float[2] y) { y = Neg(x) }"), small())
    assert command(f"optimize models a/out {FAST} --require-static --json r.json").status == 1
    assert read()["error"]["model"] == "b.onnx" and not os.path.exists("a")
    Path("models/a.onnx").write_text("no model")
    assert command(f"optimize models a/out {FAST} --json r.json").status == 2
    assert read()["error"]["model"] == "a.onnx" and len(read()["files"]["read"]) == 3


@pytest.mark.parametrize("flags", ["--json -", "--json=- --wrong", "--json - --report -"])
def test_a_failure_is_reported_on_stdout(command, flags):
    done = command(f"plan none.onnx {flags}")
    assert done.status == 2 and json.loads(done.out)["error"]["message"] in done.err


@pytest.mark.parametrize(
    "line",
    [
        "inspect --json in.onnx",
        "inspect --json models/config.json",
        "optimize in.onnx --json out.onnx",
        "optimize in.onnx --json --quiet",
        "optimize in.onnx out.json --json out.json",
        "optimize in.onnx out.json --json out.json --wrong",
        "optimize in.onnx new/o.onnx --json new",
        "optimize models out --json models/a.onnx",
        "inspect none.onnx extra -- --json r.json",
    ],
)
def test_a_failure_is_not_reported_where_that_may_do_harm(command, tmp_path, line):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    folder_of(small())
    Path("models/broken").symlink_to("nowhere")  # so that the folder cannot be listed
    before = contents()
    assert command(line).status == 2 and contents() == before


def test_bad_usage_replaces_an_earlier_report_of_any_name(command):
    Path("tmp.x").touch()
    for flag in ("--first", "--second"):
        assert command(f"inspect in.onnx {flag} --json tmp.x").status == 2
        assert flag in read("tmp.x")["error"]["message"]


def test_a_crash_is_reported(command, monkeypatch):
    monkeypatch.setattr("onnxopt.report.summary.inspect", Mock(side_effect=KeyError("k")))
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    with pytest.raises(KeyError):
        command("inspect in.onnx --json r.json")
    assert read()["error"] == {"kind": "internal", "message": "KeyError: 'k'", "offenders": []}


def test_a_page_that_cannot_be_written_is_an_error_beside_the_results(command, monkeypatch):
    # A folder takes the page's place after the path was checked.
    render = Mock(side_effect=lambda _: os.mkdir("r.html") or "page")
    monkeypatch.setattr("onnxopt.report.rendering.optimization_page", render)
    assert command(f"optimize in.onnx out.onnx {FAST} --report r.html --json r.json").status == 1
    assert read()["error"]["kind"] == "output"
    assert read()["files"]["written"] == described("out.onnx")


def test_a_run_that_is_stopped_says_so(command):
    Path("waits.py").write_text(RULE.format("print(flush=True); input()"))
    line = f"-m onnxopt optimize in.onnx new/o.onnx {FAST} --rules waits.py --json r.json"
    pipes = dict.fromkeys(("stdin", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, *line.split()], **pipes) as process:
        process.stderr.readline()
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 143
    assert read()["error"]["kind"] == "interrupted" and not os.path.exists("new")


def test_models_that_differ_are_told_with_their_errors(command):
    onnx.save(small(3), "other.onnx")
    done = command("verify in.onnx other.onnx --feed in.npz --quiet --json r.json")
    assert done.status == 1 and "The models differ" in done.out
    largest = (rand(3, 16) @ rand(16, 64)).max()
    assert read()["error"] == pytest.approx(largest, rel=1e-4)
    assert read()["relative_error"] == pytest.approx(0.5, rel=1e-4)


def test_fetch_takes_commas_and_a_name_with_one(command):
    odd = small()
    odd.graph.node[1].output[0] = odd.graph.node[2].input[0] = "u,v"
    onnx.save(odd, "odd.onnx")
    command("run odd.onnx --feed in.npz --fetch t,y --fetch u,v --fetch t --out o.npz")
    assert list(np.load("o.npz")) == ["t", "y", "u,v"]
    plan = json.loads(command("plan in.onnx --fetch t,u --json -").out)
    assert [step["op"] for step in plan["steps"]] == ["MatMul", "Relu"]
