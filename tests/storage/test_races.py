"""Other runs, kills and other programs, at each step of a run."""

import itertools
import os
import shutil
import stat

import numpy as np
import onnx
import pytest

import onnxopt
from onnxopt.storage import wire
from onnxopt.storage.arrays import write_arrays
from onnxopt.storage.reader import read_model
from onnxopt.storage.workspace import Workspace
from tests.storage.stepping import Run
from tests.support import model, rand, session

WIDTHS = {"old": 24, "a": 32, "b": 40}  # so that no model's file fits another's data
FEED = {"x": np.ones((1, 16), np.float32)}


def product(name, seed=0):
    w = rand(16, WIDTHS[name], seed=seed)
    return model("(float[N,16] x) => (float[N,?] y) { i = Identity(x)  y = MatMul(i, w) }", w=w)


def save(name, path, external=True, seed=0):
    location = f"{path.name}.data"
    onnx.save(product(name, seed), path, save_as_external_data=external, location=location)
    return path


def name_of(path):
    """Which of the models that is, as onnx, onnxruntime and onnxopt all see it."""
    sources = onnx.load(path), path, onnxopt.optimize(path, verify=False).model
    results = [session(source).run(None, FEED)[0] for source in sources]
    (name,) = (name for name, width in WIDTHS.items() if width == results[0].size)
    for result in results:
        np.testing.assert_array_equal(result, session(product(name)).run(None, FEED)[0])
    return name


def stopped_runs(folder, source, earlier=True, **options):
    """Yields an output in a fresh folder and a run that writes it, stopped at each step in turn."""
    for step in itertools.count(1):
        (folder / str(step)).mkdir()
        out = folder / str(step) / "m.onnx"
        if earlier:
            save("old", out)
        run = Run(source or out, out, step, **options)
        if run.state != "stopped":
            assert run.finish() == "done" and step > 8
            return
        yield out, run


@pytest.mark.slow
@pytest.mark.parametrize("locks", [True, False])
@pytest.mark.parametrize(("earlier", "external"), [(True, True), (False, True), (True, False)])
def test_two_runs_leave_one_whole_output(tmp_path, locks, earlier, external):
    a, b = save("a", tmp_path / "a.onnx"), save("b", tmp_path / "b.onnx", external)
    winners = set()
    for out, first in stopped_runs(tmp_path, a, earlier, locks=locks):
        second = Run(b, out, locks=locks)
        assert (first.finish(), second.finish()) == ("done", "done")
        winners.add(winner := name_of(out))
        if locks:
            data = ["m.onnx.data"] if external or winner == "a" else []
            assert sorted(os.listdir(out.parent)) == ["m.onnx", *data]
    assert winners == {"a", "b"}


@pytest.mark.slow
def test_a_run_neither_holds_up_nor_harms_another_output(tmp_path):
    a, b = save("a", tmp_path / "a.onnx"), save("b", tmp_path / "b.onnx")
    for out, first in stopped_runs(tmp_path, a):
        other = out.with_name("m.onnx.1")  # whose data has a name that the first run may want
        assert Run(b, other).state == "done"
        assert (first.finish(), name_of(out), name_of(other)) == ("done", "a", "b")


@pytest.mark.slow
def test_a_run_in_place_does_not_undo_another_run(tmp_path):
    b = save("b", tmp_path / "b.onnx")
    states = set()
    for out, first in stopped_runs(tmp_path, None):
        second = Run(b, out)
        states.add(first.finish())
        assert (second.finish(), name_of(out)) == ("done", "b")
    assert states == {"done", "InputError"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start", "locks"), [("fresh", True), ("in place", True), ("earlier", True), ("earlier", False)]
)
def test_a_kill_leaves_a_whole_output_and_the_next_run_tidies_up(tmp_path, start, locks):
    a, b = save("a", tmp_path / "a.onnx"), save("b", tmp_path / "b.onnx")
    source = None if start == "in place" else a
    for out, run in stopped_runs(tmp_path, source, start != "fresh", locks=locks):
        run.kill()
        assert (start == "fresh" and not out.exists()) or name_of(out) in ("old", "a")
        assert (Run(b, out, locks=locks).finish(), name_of(out)) == ("done", "b")
        assert not locks or sorted(os.listdir(out.parent)) == ["m.onnx", "m.onnx.data"]


@pytest.mark.slow
def test_a_file_that_takes_the_name_of_a_killed_runs_data_is_kept(tmp_path):
    a = save("a", tmp_path / "a.onnx")
    for out, run in stopped_runs(tmp_path, a, earlier=False):
        run.kill()
        if not out.exists():
            (mine := out.with_name("m.onnx.data")).write_bytes(b"mine")
            onnxopt.optimize(a, out, verify=False)
            assert (name_of(out), mine.read_bytes()) == ("a", b"mine")


def test_no_room_to_copy_the_data_leaves_it_under_its_first_name(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    a, out = save("a", tmp_path / "a.onnx"), save("old", tmp_path / "m.onnx")
    monkeypatch.setattr(shutil, "copyfile", full)
    report = onnxopt.optimize(a, out).report["output"]
    files = sorted(tmp_path.glob("*m.onnx*"))
    assert (name_of(out), files) == ("a", [out, tmp_path / "m.onnx.1.data"])
    assert (report["data_path"], report["bytes"]) == (
        str(files[1]),
        sum(map(os.path.getsize, files)),
    )


def test_in_place_with_a_weight_that_stays_in_the_models_file(tmp_path):
    source = model("(float[300] x) => (float[300] y) { y = acme.Use(x, w) }", domains={"acme": 1})
    source.graph.initializer.append(onnx.numpy_helper.from_array(rand(300), "w"))
    table = onnx.helper.make_attribute("table", onnx.numpy_helper.from_array(rand(400)))
    source.graph.node[0].attribute.append(table)
    onnx.save(
        source, path := tmp_path / "m.onnx", save_as_external_data=True, location="m.onnx.data"
    )
    onnxopt.optimize(path, path, verify=False)
    assert sorted(os.listdir(tmp_path)) == ["m.onnx", "m.onnx.data"]
    assert onnx.load(path).graph.node[0].attribute[0] == table


def test_a_result_is_not_the_output_of_a_run_that_ended_just_after_it(tmp_path, monkeypatch):
    close, out = Workspace.close, tmp_path / "m.onnx"

    def overtaken(space):
        close(space)
        save("b", out, external=False)

    monkeypatch.setattr(Workspace, "close", overtaken)
    result = onnxopt.optimize(product("a"), out, verify=False)
    with pytest.raises(onnxopt.InputError, match="has changed"):
        _ = result.model


def overwrite_keeping_the_time(new, path):
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # until the clock has ticked
        shutil.copyfile(new, path)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def redirect(new, path):
    path.unlink()
    path.symlink_to(new)


CHANGES = {
    "overwritten": shutil.copyfile,
    "overwritten keeping the time": overwrite_keeping_the_time,
    "replaced": os.replace,
    "redirected": redirect,
    "emptied": lambda _, path: path.write_bytes(b""),
    "removed": lambda _, path: path.unlink(),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("external", [False, True], ids=["model", "data"])
@pytest.mark.parametrize(
    ("when", "output"), [("writing", "out.onnx"), ("checking", "out.onnx"), ("checking", None)]
)
def test_an_input_that_changes_during_the_run_is_bad_input(
    tmp_path, change, external, when, output
):
    source = save("a", tmp_path / "in.onnx", external)
    new = save("a", tmp_path / "new.onnx", external, seed=1)
    new, changed = (path.with_suffix(".onnx.data") if external else path for path in (new, source))
    if change == "redirected":
        changed.symlink_to(changed.rename(tmp_path / "blob"))
    steps = []

    def progress(step):
        steps.append(step)
        if step == when:
            CHANGES[change](new, changed)

    with pytest.raises(onnxopt.InputError, match=f"{changed.name} has changed"):
        onnxopt.optimize(
            source, output and tmp_path / output, verify=when == "checking", progress=progress
        )
    assert steps[-1] == when and not [*tmp_path.glob("out*"), *tmp_path.glob(".*")]


@pytest.mark.sampled(6)
@pytest.mark.parametrize("output", ["out.onnx", None])
@pytest.mark.parametrize("verdict", ["agree", "differ", "not_checked"])
def test_no_verdict_counts_if_the_input_changed_under_it(tmp_path, monkeypatch, output, verdict):
    source = save("a", tmp_path / "in.onnx", external=False)

    def compare(*_):
        save("b", source, external=False)
        return onnxopt.Verdict(verdict, "")

    monkeypatch.setattr("onnxopt.verification.comparison.Comparison._compare", compare)
    with pytest.raises(onnxopt.InputError, match=r"in\.onnx has changed"):
        onnxopt.optimize(source, output and tmp_path / output, require_verified=True)
    assert os.listdir(tmp_path) == ["in.onnx"]


@pytest.mark.parametrize("changed", ["a.onnx", "b.onnx"])
def test_verify_gives_no_verdict_on_a_model_that_changed_under_it(tmp_path, monkeypatch, changed):
    first, second = (save("a", tmp_path / name, external=False) for name in ("a.onnx", "b.onnx"))

    def compare(*_):
        save("b", tmp_path / changed, external=False)
        return onnxopt.Verdict("agree", "")

    monkeypatch.setattr("onnxopt.verification.comparison.Comparison._compare", compare)
    with pytest.raises(onnxopt.InputError, match=f"{changed} has changed"):
        onnxopt.verify(first, second)


def test_a_file_that_is_emptied_while_it_is_parsed_is_bad_input(tmp_path, monkeypatch):
    source, swap_tensors = save("a", tmp_path / "in.onnx", external=False), wire.swap_tensors

    def emptying(*arguments):
        source.write_bytes(b"")
        return swap_tensors(*arguments)

    monkeypatch.setattr(wire, "swap_tensors", emptying)
    with pytest.raises(onnxopt.InputError, match=r"in\.onnx has changed"):
        read_model(source)


def test_a_pinned_value_that_changes_during_the_run_is_bad_input(tmp_path):
    np.save(value := tmp_path / "x.npy", rand(1, 16))

    def progress(step):
        if step == "checking":
            np.save(value, rand(2, 16))

    with pytest.raises(onnxopt.InputError, match=r"x\.npy has changed"):
        onnxopt.optimize(product("a"), set_input={"x": value}, progress=progress)


def test_results_replace_a_file_only_when_whole_and_keep_its_mode(tmp_path):
    (out := tmp_path / "out.npz").write_bytes(b"earlier")
    out.chmod(0o600)
    with pytest.raises(onnxopt.OutputError, match=r"two results would be named 's\[0\]'"):
        write_arrays(out, {"s": [rand(2)], "s[0]": rand(3)})
    assert (os.listdir(tmp_path), out.read_bytes()) == (["out.npz"], b"earlier")
    write_arrays(out, {"s": [rand(2)]})
    assert (list(np.load(out)), stat.S_IMODE(out.stat().st_mode)) == (["s[0]"], 0o600)
