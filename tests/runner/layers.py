"""A model of equal layers in a folder."""

import sys

import numpy as np
import onnx
import pytest

from onnxopt.runtime.library import find_library
from tests.support import model, rand

WIDTH = 1024  # which makes a layer 4 MiB
needs_pool = pytest.mark.skipif(
    sys.platform != "linux" or find_library() is None, reason="needs the op library's allocator"
)


def save_layers(folder, count):
    nodes = " ".join(
        f"[layer{i}] m{i} = MatMul(t{i}, w{i})  t{i + 1} = Tanh(m{i})" for i in range(count)
    )
    weights = {f"w{i}": rand(WIDTH, WIDTH, seed=i) / 32 for i in range(count)}
    source = model(f"(float[n,{WIDTH}] t0) => (float[n,{WIDTH}] t{count}) {{ {nodes} }}", **weights)
    onnx.save(source, folder / "model.onnx", save_as_external_data=True, location="weights")
    np.savez(folder / "in.npz", t0=rand(8, WIDTH))
    return folder
