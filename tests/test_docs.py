"""The manual's examples run, and its links and names lead somewhere.

Pages whose examples need a model of their own have a test beside that feature's.
"""

import inspect
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from typer.main import get_command

import onnxopt
from models.picture import draw
from onnxopt.cli import app
from onnxopt.optimizer.schedule import describe
from tests.fitting import test_unpad_fused as fused
from tests.fitting.test_unpad import ADDED, layer
from tests.support import model, ops, rand

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
GUIDES = ("embedding-service", "language-model", "edge-device", "recommender")
SUBCOMMANDS = get_command(app).commands


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)


COMMANDS = sorted(
    {
        re.split(r"  #| \| ", line)[0].strip()
        for page in PAGES
        if page.stem not in GUIDES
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
    Path("tuned.json").write_text('{"format": 1, "choices": []}')
    np.savez("in.npz", input=rand(2, 576), sr=np.array(16000))
    return tmp_path


@pytest.mark.slow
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
    assert "agree" in capsys.readouterr().out.split()


def follow(guide, folder):
    """Save a guide's scripts and run its commands, and return what the last one prints.

    The lines for optimum's venv download a model, so the caller leaves a stand-in in the folder.
    """
    page = ROOT / f"docs/{guide}.md"
    for code in blocks(page, "python"):
        (folder / code.split()[1]).write_text(code)
    programs = {"python": [sys.executable], "onnxopt": [sys.executable, "-m", "onnxopt"]}
    environment = {**os.environ, "ORT_DISABLE_TELEMETRY": "1"}
    for line in "".join(blocks(page, "sh")).splitlines():
        if ".venv-optimum" not in line:
            name, *arguments = shlex.split(line)
            done = subprocess.run(
                [*programs[name], *arguments],
                cwd=folder,
                env=environment,
                capture_output=True,
                text=True,
            )
            assert done.returncode == 0, done.stderr
            assert name == "python" or done.stderr == ""
    return done.stdout


def save_export(folder, network, words):
    """Leave a model and a tokenizer where optimum would."""
    folder.mkdir()
    onnx.save(network, folder / "model.onnx")
    vocabulary = {word: index for index, word in enumerate(["?", *words])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))


@pytest.mark.slow
def test_the_guide_to_an_embedding_service(tmp_path):
    encoder = layer(ADDED, inputs="int64[B,S] input_ids, int64[B,S] mask")
    table = rand(64, 32)
    table[0] = 0  # Unknown words say nothing, so the texts with "password" are the closest.
    encoder.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))
    encoder.graph.node.insert(0, onnx.helper.make_node("Gather", ["table", "input_ids"], ["x"]))
    encoder = renamed(encoder, mask="attention_mask", y="last_hidden_state")
    save_export(tmp_path / "encoder", encoder, ["password", "free", "days"])
    assert follow("embedding-service", tmp_path).startswith("Best answer: To choose a new password")
    assert {"NonZero", "MatMulInteger"} <= set(ops(onnx.load(tmp_path / "served/model.onnx")))


@pytest.mark.slow
def test_the_guide_to_a_language_model(tmp_path):
    """The stand-in adds its attention to a token's embedding, and scores the next word highest."""
    words = ["The", "capital", "of", "France", "is", "Paris", *(f"w{n}" for n in range(57))]
    table = rand(64, 128)
    decoder = model(
        """(int64[B,S] input_ids, int64[B,T] attention_mask, float[B,1,P,128] keys)
        => (float[B,S,64] logits, float[B,1,T,128] present) {
        x = Gather(table, input_ids)  q = Unsqueeze(x, one)  present = Concat<axis=2>(keys, q)
        t = Transpose<perm=[0,1,3,2]>(present)  s = MatMul(q, t)
        m = Cast<to=9>(attention_mask)  seen = Unsqueeze(m, middle)  masked = Where(seen, s, low)
        p = Softmax(masked)  a = MatMul(p, present)  merged = Squeeze(a, one)  h = Add(x, merged)
        logits = MatMul(h, head) }""",
        table=table,
        head=np.roll(table, 1, axis=0).T.copy(),
        one=np.array([1]),
        middle=np.array([1, 2]),
        low=np.array(-1e9, np.float32),
    )
    save_export(tmp_path / "decoder", renamed(decoder, keys="past_key_values.0.key"), words)
    assert follow("language-model", tmp_path).split() == words[:25]
    sizes = (os.path.getsize(tmp_path / name / "model.onnx") for name in ("served", "decoder"))
    assert next(sizes) < 0.3 * next(sizes)


@pytest.mark.slow
def test_the_guide_to_an_edge_device(tmp_path):
    classifier = model(
        """(float[B,C,H,W] pixel_values) => (float[B,3] logits) {
        pooled = GlobalAveragePool(pixel_values)  flat = Flatten(pooled)  h = Gelu(flat)
        logits = Gemm(h, w, b) }""",
        opset=20,
        w=np.eye(3, dtype=np.float32),
        b=rand(3) / 100,
    )
    (tmp_path / "classifier").mkdir()
    onnx.save(classifier, tmp_path / "classifier/model.onnx")
    labels = {"id2label": dict(enumerate(["red", "green", "blue"]))}
    (tmp_path / "classifier/config.json").write_text(json.dumps(labels))
    photo = rand(1, 3, 224, 224)
    photo[:, 1] += 1
    np.savez(tmp_path / "photo.npz", pixel_values=photo)
    assert follow("edge-device", tmp_path) == "The photo shows: green\n"
    result = onnx.load(tmp_path / "device.onnx")
    assert (result.opset_import[0].version, {"Gemm", "Erf"} & set(ops(result))) == (13, set())


@pytest.mark.slow
@pytest.mark.torch
def test_the_guide_to_a_recommender(tmp_path):
    score = float(follow("recommender", tmp_path).removeprefix("Score:"))
    feed = {
        "dense": np.ones((1, 4), np.float32),
        "values": np.array([17, 4, 4, 230]),
        "lengths": np.array([3, 1, 0]),
    }
    (exported,) = onnxopt.session(tmp_path / "ranker.onnx").run(None, feed)
    assert score == pytest.approx(exported.item(), abs=0.01)
    found = ops(onnx.load(tmp_path / "served.onnx"))
    assert (found["BatchedEmbeddingBag"], found["JaggedPermute"]) == (1, 0)


def test_the_example_of_diff(folder, capsys):
    (code,) = blocks(ROOT / "docs/debugging.md", "python")
    exec(code, {})
    assert capsys.readouterr().out == "agree []\n"


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_pages_that_the_source_cites_exist():
    sources = [*ROOT.glob("onnxopt/**/*.py"), *ROOT.glob("customops/src/**/*.*")]
    cited = {page for path in sources for page in re.findall(r"docs/[\w-]+\.md", path.read_text())}
    assert cited and [page for page in cited if not (ROOT / page).exists()] == []


def test_the_picture_shows_a_report(folder):
    report = onnxopt.optimize("in.onnx", quantize="float16", feed="in.npz").report
    texts = [element.text for element in ElementTree.fromstring(draw(report))]
    assert {"Latency", "Size", "Checked: original and result agree, to a cosine of 1.000"} <= set(
        texts
    )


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
    only_in_python = {"model", "output", "progress", "digests"}
    keywords = set(inspect.signature(onnxopt.optimize).parameters) - only_in_python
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
