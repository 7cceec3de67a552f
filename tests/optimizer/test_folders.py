"""A folder of models shares its weights, and is replaced as a whole or not at all."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import onnxopt
from onnxopt.rewrite.rules import rule
from tests.support import cli, contents, model, rand

W, V = rand(128, 96), rand(96, 64)
X = rand(3, 128)


def product(name="x", **weights):
    text = f"(float[batch,128] {name}) => (float[batch,?] y) {{ h = MatMul({name}, w)"
    tail = " t = Tanh(h)  y = MatMul(t, v) }" if "v" in weights else " y = Tanh(h) }"
    return model(text + tail, **weights)


def transposed_product():
    text = "(float[n,128] z) => (float[n,96] y) { h = Gemm<transB=1>(z, w)  y = Sigmoid(h) }"
    return model(text, w=np.ascontiguousarray(W.T))


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "in"
    (folder / "vocabulary").mkdir(parents=True)
    onnx.save(product(w=W), folder / "encoder.onnx")
    onnx.save(product(w=W, v=V), folder / "decoder.onnx", save_as_external_data=True, location="d")
    onnx.save(transposed_product(), folder / "other.onnx")
    (folder / "config.json").write_text("{}")
    (folder / "vocabulary" / "words.txt").write_text("a\nb\n")
    return folder


def results(folder):
    found = {}
    for path in folder.rglob("*.onnx"):
        if ".onnxopt-" not in str(path):
            (info,) = onnx.load(path).graph.input
            loaded = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
            found[path.relative_to(folder).as_posix()] = loaded.run(None, {info.name: X})[0]
    return found


def assert_same_results(expected, folder):
    found = results(folder)
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_allclose(found[name], array, 1e-4, 1e-4)


def data_sizes(folder):
    return {str(p.parent.relative_to(folder)): p.stat().st_size for p in folder.rglob("*.data")}


def test_equal_and_transposed_weights_are_stored_once(source, tmp_path):
    report = onnxopt.optimize(source, out := tmp_path / "out").report
    assert_same_results(results(source), out)
    assert data_sizes(out) == {".": W.nbytes + V.nbytes}
    assert report["shared_bytes"] == 2 * W.nbytes
    assert report["copied"] == ["config.json", "vocabulary/words.txt"]
    assert report["verification"]["verdict"] == "agree"
    assert {m["output"]["data_path"] for m in report["models"]} == {*report["output"]["data_paths"]}
    assert len(contents(out)) == 6 and sorted(os.listdir(tmp_path)) == ["in", "out"]


@pytest.mark.slow
def test_the_same_input_gives_the_same_files_also_over_an_earlier_output(source, tmp_path):
    onnxopt.optimize(source, first := tmp_path / "first", verify=False)
    onnxopt.optimize(source, second := tmp_path / "second", verify=False, float16=True)
    onnxopt.optimize(source, second, verify=False)
    assert contents(first) == contents(second)


def test_each_file_can_stay_whole(source, tmp_path):
    report = onnxopt.optimize(source, out := tmp_path / "out", external_data=False).report
    assert_same_results(results(source), out)
    assert (data_sizes(out), report["shared_bytes"]) == ({}, 0)


@pytest.mark.slow
def test_data_lies_in_or_below_the_folder_of_each_model(source, tmp_path):
    for name in ("onnx/a.onnx", "onnx/b.onnx", "sibling/c.onnx"):
        (source / name).parent.mkdir(exist_ok=True)
        onnx.save(product(w=W), source / name)
    onnxopt.optimize(source, out := tmp_path / "out", verify=False)
    expected = results(source)
    assert_same_results(expected, out)
    assert data_sizes(out) == {"onnx": W.nbytes + V.nbytes}
    onnxopt.optimize(out / "onnx", out / "onnx", verify=False)
    assert_same_results(expected, out)


@pytest.mark.slow
def test_in_place_removes_the_old_data_unless_a_backup_uses_it(source):
    expected, old = results(source), (source / "decoder.onnx").read_bytes()
    (source / "decoder.onnx.bak").write_bytes(old)
    onnxopt.optimize(source, source)
    assert (source / "d").exists()
    (source / "decoder.onnx.bak").replace(source / "decoder.onnx")
    onnxopt.optimize(source, source)
    assert_same_results(expected, source)
    assert not (source / "d").exists() and len(list(source.glob("*.data"))) == 1


def test_optimizing_one_file_again_leaves_the_others_whole(source):
    expected = results(source)
    onnxopt.optimize(source, source, verify=False)
    for name in ("decoder.onnx", "encoder.onnx"):
        onnxopt.optimize(source / name, source / name, verify=False)
        assert_same_results(expected, source)


@pytest.mark.slow
def test_a_hub_cache_of_links_with_hidden_files_and_an_output_inside(source, tmp_path):
    (snapshot := tmp_path / "snapshot").mkdir()
    for path in source.iterdir():
        (snapshot / path.name).symlink_to(path)
    (snapshot / ".git").mkdir()
    (snapshot / ".git" / "old.onnx").write_text("no model")
    (snapshot / "._encoder.onnx").write_bytes(b"\0\5\26\7")
    before = contents(source)
    for _ in range(2):
        report = onnxopt.optimize(snapshot, snapshot / "out", verify=False).report
    assert_same_results(results(source), tmp_path / "in")
    assert [model["name"] for model in report["models"]] == sorted(results(source))
    assert "hidden folders were not copied: .git" in report["notes"]
    assert not any(path.is_symlink() for path in (snapshot / "out").rglob("*"))
    assert contents(source) == before


def test_a_flag_applies_where_it_fits(source, tmp_path):
    out = tmp_path / "out"
    report = onnxopt.optimize(source, out, dim="batch=3", outputs="t", feed={"x": X}).report
    graphs = {name: onnx.load(out / name).graph for name in ("decoder.onnx", "other.onnx")}
    sizes = [g.input[0].type.tensor_type.shape.dim[0].dim_value for g in graphs.values()]
    assert (sizes, [g.output[0].name for g in graphs.values()]) == ([3, 0], ["t", "y"])
    assert [m["workload"]["source"] for m in report["models"]] == ["feed", "feed", "generated"]


@pytest.mark.parametrize(
    "options",
    [
        {"dim": "batches=1"},
        {"input_shape": "u:1,128"},
        {"set_input": "u=1"},
        {"outputs": "t,u"},
        {"slice_output": "u[0]"},
        {"unpad": "u"},
        {"feed": {"u": X}},
        {"check_shape": "u:1,128"},
    ],
    ids=str,
)
def test_a_flag_that_fits_nowhere_is_an_error(source, tmp_path, options):
    with pytest.raises(onnxopt.InputError, match="no model has the"):
        onnxopt.optimize(source, tmp_path / "out", **options)
    assert os.listdir(tmp_path) == ["in"]


@pytest.mark.slow
def test_a_rule_at_fault_in_one_model_leaves_nothing_of_its_tries(source, tmp_path):
    @rule("Sigmoid", exact=True)
    def wrong(node, graph):
        """Sigmoid(x) = x + noise"""
        return graph.Add(node.operand(0), graph.constant(rand(4, 1, 96), 1))

    report = onnxopt.optimize(source, out := tmp_path / "out", rules=wrong).report
    assert report["warnings"][0].startswith("other.onnx: wrong changed the results")
    assert_same_results(results(source), out)
    assert data_sizes(out) == {".": W.nbytes + V.nbytes}


def test_a_model_that_fails_is_named_and_nothing_is_replaced(source):
    before = contents(source)
    with pytest.raises(onnxopt.TargetError, match=r"other\.onnx: nothing was written"):
        onnxopt.optimize(source, source, dim="batch=1", require_static=True)
    assert contents(source) == before


@pytest.mark.slow
@pytest.mark.parametrize("failing", range(6))
def test_a_rename_that_fails_is_undone(source, tmp_path, monkeypatch, failing):
    onnxopt.optimize(source, out := tmp_path / "out", verify=False, external_data=False)
    (out / "config.json").write_text("mine")
    (out / "vocabulary" / "words.txt").unlink()
    before, calls, replace = contents(out), iter(range(100)), os.replace

    def full_once(*paths):
        if next(calls) == failing:
            raise OSError(28, "No space left on device")
        replace(*paths)

    monkeypatch.setattr(os, "replace", full_once)
    with pytest.raises(onnxopt.OutputError, match="No space left"):
        onnxopt.optimize(source, out, verify=False)
    assert contents(out) == before


KILLED = """
import os, sys, onnxopt
calls, replace = iter(range(100)), os.replace
os.replace = lambda *paths: os._exit(9) if next(calls) == int(sys.argv[2]) else replace(*paths)
onnxopt.optimize(sys.argv[1], sys.argv[1], verify=False)
"""


@pytest.mark.slow
@pytest.mark.parametrize("renames", [0, 1, 3])
def test_a_kill_leaves_whole_models_and_the_next_run_tidies_up(source, renames):
    expected = results(source)
    assert subprocess.run([sys.executable, "-c", KILLED, source, str(renames)]).returncode == 9
    assert_same_results(expected, source)
    onnxopt.optimize(source, source, verify=False)
    assert_same_results(expected, source)
    assert not list(source.glob(".onnxopt-*")) and len(list(source.glob("*.data"))) == 1


def test_bad_folders_are_named(source, tmp_path):
    def refuses(message, folder=source, output=tmp_path / "out"):
        with pytest.raises(onnxopt.InputError, match=message):
            onnxopt.optimize(folder, output)

    refuses("holds no .onnx file", source / "vocabulary")
    refuses("needs a folder as its output", output=None)
    refuses("not a folder", output=source / "config.json")
    refuses("not a folder", output=source / "config.json" / "a" / "b")
    refuses("too long", output=tmp_path / ("x" * 300))
    refuses("stream", output="-")
    (source / "loop").symlink_to(source)
    refuses("a link to a folder that holds it")
    (source / "loop").unlink()
    (source / "in").mkdir()
    (source / "in" / "config.json").write_text("other")
    refuses("would overwrite the input", output=tmp_path)
    (source / "z.onnx").write_text("version https://git-lfs.github.com/spec/v1\n")
    refuses(r"z\.onnx: .*LFS")
    assert os.listdir(tmp_path) == ["in"]


@pytest.mark.slow
def test_the_command_prints_one_report(source, tmp_path):
    def run(*flags):
        return cli(tmp_path, "optimize", f"{source}/", "out/", *flags)

    done = run("--json", "r.json", "--report", "r.html")
    assert "Sharing their weights saved 96.0 KiB" in done.stdout and "other.onnx" in done.stdout
    assert len(json.loads(Path(tmp_path, "r.json").read_text())["models"]) == 3
    assert "decoder.onnx" in Path(tmp_path, "r.html").read_text()
    assert "would overwrite" in run("--json", "out/config.json").stderr


@pytest.mark.slow
def test_the_command_prints_what_the_rounding_cost(source, tmp_path):
    def printed(folder):
        return cli(tmp_path, "optimize", folder, f"{folder}.out", "--quantize", "int8").stdout

    assert printed("in").count("to a strict cosine of 0.99") == 3
    (tmp_path / "lone").mkdir()
    onnx.save(product(w=W), tmp_path / "lone/model.onnx")
    text = printed("lone")
    assert "Strict cosine" in text and "For the generated input" in text and "Sharing" not in text


@pytest.mark.slow
def test_the_page_of_a_lone_model_shows_its_accuracy_without_a_click(tmp_path):
    (tmp_path / "in").mkdir()
    onnx.save(product(w=W), tmp_path / "in/model.onnx")
    onnxopt.optimize(tmp_path / "in", tmp_path / "out", quantize="int8", report=tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    assert "Strict cosine" in page.partition("<details")[0] and "Sharing" not in page


@pytest.mark.slow
def test_data_is_not_shared_through_a_link_or_without_common_weights(source, tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (source / "linked").symlink_to(elsewhere)
    (source / "unrelated").mkdir()
    for name in "ab":
        onnx.save(product(w=W), elsewhere / f"{name}.onnx")
        onnx.save(product(w=W + 1), source / "unrelated" / f"{name}.onnx")
    expected, far = results(source), results(elsewhere)
    onnxopt.optimize(source, source, verify=False)
    assert_same_results(expected, source)
    assert_same_results(far, elsewhere)
    assert data_sizes(source).keys() == {".", "unrelated"}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["KEPT.ONNX", "kept.pb"])
def test_data_stays_for_a_model_of_any_name(source, tmp_path, name):
    onnxopt.optimize(source, out := tmp_path / "out", verify=False)
    (out / "encoder.onnx").rename(out / name)
    onnxopt.optimize(source, out, verify=False, float16=True)
    assert onnx.load(out / name, "protobuf").graph.initializer[0].raw_data == W.tobytes()


@pytest.mark.slow
def test_private_models_keep_their_weights_private(source, tmp_path):
    for path in (source / "encoder.onnx", source / "config.json"):
        path.chmod(0o600)
    onnxopt.optimize(source, source, verify=False)
    onnxopt.optimize(source, out := tmp_path / "out", verify=False)
    private = *source.glob("*.data"), out / "config.json"
    assert [path.stat().st_mode & 0o777 for path in private] == [0o600, 0o600]
