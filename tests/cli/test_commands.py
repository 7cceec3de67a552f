"""Each command prints its results, and refuses paths that cannot work."""

import json
import os

import onnx
import pytest

import onnxopt
from models.demo import build
from tests.support import model, ops

pytestmark = pytest.mark.sampled(7)


def test_optimize_prints_a_table_and_writes_json(cli, tmp_path):
    done = cli("optimize", "in.onnx", "out.onnx", "--json", "report.json", "--dim", "batch=1")
    assert (done.returncode, done.stderr) == (0, "")
    for expected in ("Before", "fold_constants", "original and result agree", "Wrote out.onnx"):
        assert expected in done.stdout
    report = json.loads((tmp_path / "report.json").read_text())
    assert list(report) == [
        "input",
        "output",
        "workload",
        "arithmetic",
        "latency",
        "memory",
        "passes",
        "tuning",
        "verification",
        "notes",
        "seconds",
        "warnings",
        "versions",
        "options",
        "files",
    ]
    for side, name in (("input", "in.onnx"), ("output", "out.onnx")):
        assert report[side]["bytes"] == (tmp_path / name).stat().st_size
        assert report[side]["ops"] == ops(onnx.load(tmp_path / name))


@pytest.mark.slow
def test_skip_and_only_choose_the_passes(cli):
    def run(*flags):
        return json.loads(
            cli("optimize", "in.onnx", "o.onnx", "--no-verify", "--json", "-", *flags).stdout
        )

    assert run("--skip", "inline_ifs,inline_only_branches")["output"]["ops"]["If"] == 1
    assert [p["name"] for p in run("--only", "inline-ifs")["passes"]] == [
        "lift_constants",
        "inline_ifs",
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "empty"),
        (b"Not found", "not an ONNX model"),
        (b"\x08\x07", "not an ONNX model"),
        (build().SerializeToString()[:100_000], "truncated"),
    ],
    ids=["missing", "empty", "text", "other protobuf", "truncated"],
)
def test_bad_input_gets_one_line_and_status_2(cli, tmp_path, content, message):
    if content is not None:
        (tmp_path / "bad.onnx").write_bytes(content)
    (tmp_path / "out.onnx").write_bytes(b"earlier")
    before = sorted(os.listdir(tmp_path))
    done = cli("optimize", "bad.onnx", "out.onnx")
    (line,) = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (2, "")
    assert line.startswith("error: bad.onnx: ") and message in line
    assert sorted(os.listdir(tmp_path)) == before
    assert (tmp_path / "out.onnx").read_bytes() == b"earlier"


@pytest.mark.parametrize(
    "arguments",
    [
        (".", "out.onnx"),
        ("in.onnx", "."),
        ("in.onnx", "in.onnx/out.onnx"),
        ("in.onnx", "new/"),
        ("in.onnx", "o", "--json", "in.onnx"),
    ],
)
def test_paths_that_cannot_work_are_refused(cli, tmp_path, arguments):
    done = cli("optimize", *arguments)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert os.listdir(tmp_path) == ["in.onnx"]


def test_inspect_finds_the_transposed_duplicate(cli):
    data = json.loads(cli("inspect", "in.onnx", "--json", "-").stdout)
    assert data["inputs"] == [
        {"name": "ids", "type": "int64[batch,sequence]", "has_default": False}
    ]
    assert data["transposed_duplicates"] == {"count": 1, "bytes": 256_000}


@pytest.mark.slow
def test_names_from_a_model_are_printed_as_text(cli, tmp_path):
    odd = model("(float x) => (float y) { y = Neg(x) }")
    odd.graph.input[0].name = odd.graph.node[0].input[0] = "[bold]\x1b[2J"
    onnx.save(odd, tmp_path / "odd.onnx")
    assert r"[bold]\x1b[2J" in cli("inspect", "odd.onnx").stdout


def test_rules_and_version(cli):
    assert "pool_constants" in cli("rules").stdout
    assert cli("--version").stdout == f"onnxopt {onnxopt.__version__}\n"


@pytest.mark.slow
def test_the_json_report_never_lands_on_weights(cli, tmp_path):
    onnx.save(build(), tmp_path / "x.onnx", save_as_external_data=True, location="weights.bin")
    assert cli("inspect", "x.onnx", "--json", "weights.bin").returncode == 2
    assert cli("optimize", "x.onnx", "y.onnx", "--json", "y.onnx.data").returncode == 2
    assert cli("optimize", "x.onnx", "y.onnx").returncode == 0
