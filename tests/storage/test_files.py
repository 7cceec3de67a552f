import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxopt
from onnxopt.storage import staging, writer
from tests.support import assert_same, cli, model, rand, session, weights, xs

(FEED,) = xs((2, 128))


def layers():
    return model(
        """(float[N,128] x) => (float[N,128] y) {
        a = MatMul(x, p)  b = Tanh(a)  c = MatMul(b, q)  d = Tanh(c)  e = MatMul(d, again)  y = Max(e, floor) }""",
        p=rand(128, 128),
        q=rand(128, 128, seed=1),
        again=rand(128, 128),
        floor=rand(128),
    )


def save_external(path, **options):
    onnx.save(layers(), path, save_as_external_data=True, size_threshold=0, **options)
    return path


def assert_is_layers(path):
    onnx.checker.check_model(path, full_check=True)
    assert_same(session(layers()).run(None, FEED), session(path).run(None, FEED))


def listing(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("one_file", [True, False])
def test_external_data_in_gives_external_data_out_that_stands_alone(tmp_path, one_file):
    (tmp_path / "in").mkdir()
    source = save_external(tmp_path / "in" / "m.onnx", all_tensors_to_one_file=one_file)
    result = onnxopt.optimize(source, tmp_path / "out.onnx")
    shutil.rmtree(tmp_path / "in")
    assert sorted(os.listdir(tmp_path)) == ["out.onnx", "out.onnx.data"]
    assert result.report["verification"]["verdict"] == "agree"
    assert result.report["output"]["bytes"] == sum(map(len, listing(tmp_path).values()))
    assert_is_layers(tmp_path / "out.onnx")
    assert set(weights(result.model)) == {"p", "q", "floor"}


def test_external_data_can_be_embedded(tmp_path):
    source = save_external(tmp_path / "m.onnx", location="w.bin")
    onnxopt.optimize(source, tmp_path / "out.onnx", external_data=False)
    (tmp_path / "w.bin").unlink()
    assert_is_layers(tmp_path / "out.onnx")


def test_large_external_tensors_are_page_aligned(tmp_path):
    original = model(
        "(float x) => (float y) { y = custom.Use(x, odd, large, huge) }",
        domains={"custom": 1},
        odd=rand(301),
        large=rand(5001),
        huge=rand(300_000),
    )
    onnxopt.optimize(original, tmp_path / "m.onnx", external_data=True, verify=False)
    tensors = onnx.load(tmp_path / "m.onnx", load_external_data=False).graph.initializer
    offsets = [onnx.external_data_helper.ExternalDataInfo(t).offset for t in tensors]
    assert offsets == [0, 4096, 65536]


def test_a_model_past_the_protobuf_limit_gets_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "PROTOBUF_LIMIT", 100_000)
    onnxopt.optimize(layers(), tmp_path / "m.onnx")
    assert sorted(os.listdir(tmp_path)) == ["m.onnx", "m.onnx.data"]
    assert_is_layers(tmp_path / "m.onnx")


def test_the_hugging_face_cache_layout_is_read_and_its_blobs_are_spared(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "abc"
    blobs.mkdir(), snapshot.mkdir(parents=True)
    save_external(blobs / "model.onnx", location="model.onnx_data")
    for name, digest in (("model.onnx", "1111"), ("model.onnx_data", "2222")):
        (blobs / name).rename(blobs / digest)
        (snapshot / name).symlink_to(f"../../blobs/{digest}")
    before = listing(blobs)
    report = onnxopt.optimize(snapshot / "model.onnx", snapshot / "model.onnx").report
    assert report["verification"]["verdict"] == "agree"
    assert listing(blobs) == before
    assert_is_layers(snapshot / "model.onnx")


@pytest.mark.parametrize("external", [False, True])
def test_in_place_gives_the_files_that_a_fresh_folder_gets(tmp_path, external):
    here, fresh = tmp_path / "here", tmp_path / "fresh"
    here.mkdir(), fresh.mkdir()
    onnx.save(layers(), here / "m.onnx", save_as_external_data=external, location="m.onnx.data")
    (here / "m.onnx").chmod(0o640)
    onnxopt.optimize(here / "m.onnx", fresh / "m.onnx")
    for _ in range(2):
        result = onnxopt.optimize(here / "m.onnx", here / "m.onnx")
        assert listing(here) == listing(fresh)
        assert len(weights(result.model)) == 3
    assert (here / "m.onnx").stat().st_mode & 0o777 == 0o640


def test_a_data_file_that_another_model_uses_is_not_replaced(tmp_path):
    save_external(tmp_path / "m.onnx", location="m.onnx.data")
    shutil.copy(tmp_path / "m.onnx", tmp_path / "backup.onnx")
    for _ in range(3):
        onnxopt.optimize(tmp_path / "backup.onnx", tmp_path / "m.onnx")
    assert len(os.listdir(tmp_path)) == 4
    assert_is_layers(tmp_path / "backup.onnx")
    assert_is_layers(tmp_path / "m.onnx")


def test_the_inputs_data_file_is_refused_as_the_output(tmp_path):
    source = save_external(tmp_path / "m.onnx", location="w.bin")
    with pytest.raises(onnxopt.InputError, match="holds the input's weights"):
        onnxopt.optimize(source, tmp_path / "w.bin")
    assert_is_layers(source)


@pytest.mark.parametrize("renames_done", range(3))
def test_the_output_is_whole_wherever_the_commit_is_cut_short(tmp_path, monkeypatch, renames_done):
    path, replace, calls = (
        save_external(tmp_path / "m.onnx", location="m.onnx.data"),
        Path.replace,
        [],
    )

    def interrupted(self, target):
        if len(calls) == renames_done:
            raise KeyboardInterrupt
        calls.append(target)
        return replace(self, target)

    monkeypatch.setattr(Path, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        onnxopt.optimize(path, path, verify=False)
    assert_same(session(layers()).run(None, FEED), session(path).run(None, FEED))


def test_a_full_disk_leaves_the_earlier_output(tmp_path, monkeypatch):
    def full(_pieces):
        yield b"a start"
        raise OSError(28, "No space left on device")

    (tmp_path / "out.onnx").write_bytes(b"earlier")
    monkeypatch.setattr(writer, "_chunks", full)
    with pytest.raises(onnxopt.OutputError, match="No space left"):
        onnxopt.optimize(layers(), tmp_path / "out.onnx")
    assert listing(tmp_path) == {"out.onnx": b"earlier"}


def test_an_input_that_changes_before_the_model_is_built_is_noticed(tmp_path):
    onnx.save(layers(), tmp_path / "m.onnx")
    result = onnxopt.optimize(tmp_path / "m.onnx", verify=False)
    (tmp_path / "m.onnx").write_bytes(b"something else")
    with pytest.raises(onnxopt.InputError, match="has changed"):
        _ = result.model


def test_missing_short_and_outlying_external_data_are_refused(tmp_path):
    (tmp_path / "in").mkdir()
    source, data = save_external(tmp_path / "in" / "m.onnx", location="w"), tmp_path / "in" / "w"
    with pytest.raises(onnxopt.InputError, match="pass the model's path"):
        onnxopt.optimize(onnx.load(source, load_external_data=False))
    os.truncate(data, 1000)
    with pytest.raises(onnxopt.InputError, match="'w' is truncated"):
        onnxopt.optimize(source)
    data.rename(tmp_path / "w")
    with pytest.raises(onnxopt.InputError, match="'w' is missing"):
        onnxopt.optimize(source)
    data.symlink_to(tmp_path / "w")
    with pytest.raises(onnxopt.InputError, match="outside the model's folder"):
        onnxopt.optimize(source)


@pytest.mark.slow
def test_every_truncation_is_refused(tmp_path):
    data = model(
        "(float[300] x) => (float[300] y) { y = Add(x, w) }", w=rand(300)
    ).SerializeToString()
    for length in range(len(data)):
        (tmp_path / "m.onnx").write_bytes(data[:length])
        with pytest.raises(onnxopt.InputError):
            onnxopt.optimize(tmp_path / "m.onnx", verify=False)


@pytest.mark.slow
def test_the_bytes_do_not_depend_on_the_process(tmp_path):
    from models.demo import build

    onnx.save(build(), tmp_path / "m.onnx")
    for seed in "12":
        environment = {**os.environ, "PYTHONHASHSEED": seed}
        cli(tmp_path, "optimize", "--no-verify", "m.onnx", seed, env=environment, check=True)
    assert (tmp_path / "1").read_bytes() == (tmp_path / "2").read_bytes()


def test_small_integers_stay_in_their_compact_field():
    table = onnx.helper.make_tensor("", onnx.TensorProto.INT64, [9000], np.arange(9000) % 100)
    original = model("(int64[1] x) => (int64[1] y) { y = Gather(t, x) }", t=table)
    assert onnxopt.optimize(original).model.ByteSize() <= original.ByteSize()


def test_in_place_spares_the_data_of_a_backup_beside_it(tmp_path):
    path = save_external(tmp_path / "m.onnx", location="m.onnx.data")
    shutil.copy(path, tmp_path / "m.onnx.bak")
    data = (tmp_path / "m.onnx.data").read_bytes()
    onnxopt.optimize(path, path)
    assert (tmp_path / "m.onnx.data").read_bytes() == data
    assert_is_layers(path)


def test_a_result_does_not_turn_into_a_later_output(tmp_path):
    first = onnxopt.optimize(layers(), tmp_path / "out.onnx", verify=False)
    onnxopt.optimize(model("(float x) => (float y) { y = Neg(x) }"), tmp_path / "out.onnx")
    with pytest.raises(onnxopt.InputError, match="has changed"):
        _ = first.model


def test_small_external_attributes_fold_on_the_first_run(tmp_path):
    original = model("() => (float[2] y) { y = ConstantOfShape(size) }", size=np.array([2]))
    fill = onnx.numpy_helper.from_array(np.float32([3]), "fill")
    original.graph.node[0].attribute.append(onnx.helper.make_attribute("value", fill))
    onnx.save(
        original,
        tmp_path / "m.onnx",
        save_as_external_data=True,
        size_threshold=0,
        convert_attribute=True,
    )
    assert weights(onnxopt.optimize(tmp_path / "m.onnx", verify=False).model)["y"].tolist() == [
        3,
        3,
    ]


def test_a_link_to_itself_is_bad_input(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(onnxopt.InputError, match="loop"):
        onnxopt.optimize(tmp_path / "loop")
