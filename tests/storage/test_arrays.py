"""Files of arrays that are not quite what numpy writes, and results that it cannot save."""

import io
import zipfile

import ml_dtypes
import numpy as np
import pytest

import onnxopt
from onnxopt.storage.arrays import read_arrays, write_arrays
from tests.support import model, rand

NEGATE = model("(float[2] x) => (float[2] y) { y = Neg(x) }")


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def zipped(entries):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in entries.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def with_directory_byte(offset, value):
    data = bytearray(zipped({"x.npy": npy(rand(2))}))
    data[data.index(b"PK\x01\x02") + offset] = value
    return bytes(data)


ODD = {
    "entry 'feed/data.pkl' is no array": zipped({"feed/data.pkl": b"\x80\x02}."}),
    "entry 'notes.txt' is no array": zipped({"x.npy": npy(rand(2)), "notes.txt": b"hello"}),
    "holds no array": zipped({}),
    "encrypted": with_directory_byte(8, 1),
    "compression method is not supported": with_directory_byte(10, 99),
    "not a zip file": zipped({"x.npy": npy(rand(2))})[:-30],
    "dtype=str": zipped({"x.npy": npy(np.array([{}]))}),
    "cannot read it": zipped({"x.npy": npy(rand(2)).replace(b"(2,)", b"((2,")}),
    "allocate": zipped(
        {"x.npy": npy(rand(2)).replace(b"2,), }" + b" " * 17, b"1" * 18 + b",), }")}
    ),
}


@pytest.mark.parametrize("cause", ODD)
def test_an_odd_file_gets_one_line_with_its_name(tmp_path, cause):
    for name in ("feed.npz", "value.npy"):
        (tmp_path / name).write_bytes(ODD[cause])
    with pytest.raises(onnxopt.InputError, match=rf"^\S*feed\.npz: .*{cause}.*\Z"):
        onnxopt.optimize(NEGATE, feed=tmp_path / "feed.npz")
    with pytest.raises(onnxopt.InputError, match=r"^\S*value\.npy: .*\Z"):
        onnxopt.optimize(NEGATE, set_input={"x": tmp_path / "value.npy"})


def test_what_an_archiver_adds_is_passed_over(tmp_path):
    extras = {"__MACOSX/": b"", "__MACOSX/._x.npy": b"\0\5\x16\7", ".DS_Store": b"\0"}
    (path := tmp_path / "feed.npz").write_bytes(zipped({"x.npy": npy(rand(2)), **extras}))
    np.testing.assert_equal(read_arrays([str(path)]), {"x": rand(2)})


def test_results_that_numpy_cannot_save_are_converted(tmp_path):
    write_arrays(
        tmp_path / "out.npz",
        {"b": np.array([1.5], ml_dtypes.bfloat16), "m": [{4: 0.5}], "none": None},
    )
    assert {name: a.tolist() for name, a in np.load(tmp_path / "out.npz").items()} == {
        "b": [1.5],
        "m[0]": '{"4": 0.5}',
    }
