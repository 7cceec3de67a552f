import ml_dtypes
import numpy as np
import pytest

from onnxopt.ir import Tensor, payload
from onnxopt.storage import files


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32, np.int64])
@pytest.mark.parametrize("shape", [(1, 3000), (3000, 1), (301, 1013), (1013, 301)])
def test_a_transpose_streams_in_bands_from_a_spill_file(monkeypatch, dtype, shape):
    monkeypatch.setattr(payload, "CHUNK", 4096)
    monkeypatch.setattr(payload, "_BAND", 16 * 4096)
    monkeypatch.setattr(files, "_HELD_IN_MEMORY", 0)
    array = np.random.default_rng(0).integers(0, 200, shape).astype(dtype)
    transposed = Tensor.from_array(array, files.SpillingVault()).transposed()
    expected = array.T.tobytes()
    assert b"".join(transposed.payload.chunks()) == expected
    for offset, length in ((0, 1), (8 * 77, array.itemsize), (13, 2000)):
        assert bytes(transposed.payload.read(offset, length)) == expected[offset : offset + length]
    assert transposed.transposed().numpy().tolist() == array.tolist()


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, ml_dtypes.int4])
def test_computed_tensors_of_every_dtype_move_to_disk(monkeypatch, dtype):
    monkeypatch.setattr(files, "_HELD_IN_MEMORY", 0)
    array = (np.arange(200_001) % 5).astype(dtype)
    tensor = Tensor.from_array(array, files.SpillingVault())
    assert isinstance(tensor.payload, payload.Region) and tensor.proto is None
    assert tensor.numpy().tolist() == array.tolist()
