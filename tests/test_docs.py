"""The manual's examples run, and its links and names lead somewhere.

Pages whose examples need a model of their own have a test beside that feature's.
"""

import inspect
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from typer.main import get_command

import onnxopt
from onnxopt.cli import app
from onnxopt.optimizer.schedule import describe
from tests.fitting import test_unpad_fused as fused
from tests.fitting.test_unpad import layer
from tests.support import model, rand

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SUBCOMMANDS = get_command(app).commands


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)


COMMANDS = sorted(
    {
        re.split(r"  #| \| ", line)[0].strip()
        for page in PAGES
        for block in blocks(page, "sh")
        for line in block.splitlines()
        if line.startswith("onnxopt ") and "[OPTIONS]" not in line
    }
)


def renamed(original, **names):
    graph = original.graph
    for info in (*graph.input, *graph.output):
        info.name = names.get(info.name, info.name)
    for ports in (ports for node in graph.node for ports in (node.input, node.output)):
        ports[:] = [names.get(name, name) for name in ports]
    return original


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """With models that have every name that the examples use."""
    monkeypatch.chdir(tmp_path)
    example = model(
        """(float[batch,576] input, int64 sr) => (float[batch,2] y) {
        hidden = MatMul(input, w)  layer2_out = Tanh(hidden)  layer4_out = Relu(layer2_out)
        ["/head/MatMul"] scores = MatMul(layer4_out, v)  y = Softmax(scores) }""",
        w=rand(576, 8) / 24,
        v=rand(8, 2),
    )
    for name in ("in", "out", "model", "vad", "original", "converted", "exported"):
        onnx.save(example, f"{name}.onnx")
    transformer = renamed(layer(), mask="attention_mask", y="logits")
    for name in ("encoder", "decoder"):
        onnx.save(transformer, f"{name}.onnx")
    onnx.save(renamed(fused.layer(fused.RAW, fused.multi_head()), y="logits"), "model_q4.onnx")
    baked = """(float[1,3,224,224] pixel_values) => (float[1,3] logits) {
        pooled = GlobalMaxPool(pixel_values)  logits = Reshape(pooled, sizes) }"""
    onnx.save(model(baked, sizes=np.array([1, 3])), "swin.onnx")
    Path("whisper").mkdir()
    onnx.save(example, "whisper/encoder_model.onnx")
    Path("mine.py").write_text(blocks(ROOT / "docs/writing-a-rule.md", "python")[0])
    np.savez("in.npz", input=rand(2, 576), sr=np.array(16000))
    return tmp_path


@pytest.mark.parametrize("line", COMMANDS)
def test_a_command(folder, line):
    done = subprocess.run(
        [sys.executable, "-m", *shlex.split(line)], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("page", ["README.md", "docs/python-api.md"])
def test_python(folder, capsys, page):
    (code,) = blocks(ROOT / page, "python")
    exec(code, {})
    assert capsys.readouterr().out.split()[0] == "5"


def test_the_example_of_diff(folder, capsys):
    (code,) = blocks(ROOT / "docs/debugging.md", "python")
    exec(code, {})
    assert capsys.readouterr().out == "agree []\n"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    assert [
        page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()
    ] == []


def test_every_public_name_flag_and_keyword_is_described():
    api, manual = (
        (ROOT / "docs/python-api.md").read_text(),
        "".join(page.read_text() for page in PAGES),
    )
    assert [name for name in onnxopt.__all__ if f"`{name}" not in api] == []
    flags = {
        flag for c in SUBCOMMANDS.values() for p in c.params for flag in p.opts if flag[:2] == "--"
    }
    assert [flag for flag in flags - {"--verify"} if flag not in manual] == []
    keywords = set(inspect.signature(onnxopt.optimize).parameters) - {"model", "output", "progress"}
    assert {f"--{keyword.replace('_', '-')}" for keyword in keywords} <= flags


def test_the_flags_and_rules_for_those_who_migrate_exist():
    rows = (line.split("|") for line in (ROOT / "docs/migrating.md").read_text().splitlines())
    ours = " ".join(row[2] for row in rows if len(row) > 3)
    flags = {flag for p in SUBCOMMANDS["optimize"].params for flag in p.opts}
    assert set(re.findall(r"--[a-z][\w-]+", ours)) <= flags
    skipped = {name for names in re.findall(r"--skip ([\w,]+)", ours) for name in names.split(",")}
    assert skipped and skipped <= {entry.name for entry in describe()}


@pytest.mark.parametrize("page", ["architecture.md", "internals.md", "writing-a-rule.md"])
def test_the_files_that_a_page_names_exist(page):
    paths = re.findall(r"`(\w+/[\w/.]*)`", (ROOT / "docs" / page).read_text())
    assert paths
    assert [p for p in paths if not ((ROOT / p).exists() or (ROOT / "onnxopt" / p).exists())] == []
