"""Compare the form of a single node with its kernel."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from tests.support import f32, optimized, rand, session

F16, F32, I8, U8 = np.float16, np.float32, np.int8, np.uint8
floats = pytest.mark.parametrize("dtype", [F32, F16])
opsets = pytest.mark.parametrize("opset", [11, 21])
SIZES = [(2, 3), (1, 1), (0, 3), (2, 0)]  # of the batch and the sequence


class Fed:
    """An input, with a value for each run. It has a fixed size wherever those agree."""

    def __init__(self, *values):
        self.values = [np.asarray(value) for value in values]

    def info(self, name):
        dims = [
            sizes[0] if len(set(sizes)) == 1 else None
            for sizes in zip(*(v.shape for v in self.values), strict=True)
        ]
        return helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(self.values[0].dtype), dims
        )


def real(dtype, *shape, seed=0):
    return rand(*shape, seed=seed).astype(dtype)


def codes(dtype, *shape, seed=0, most=None):
    limits, random = ml_dtypes.iinfo(dtype), np.random.default_rng([seed, *shape])
    return random.integers(max(limits.min, -(most or 2**31)), most or limits.max + 1, shape).astype(
        dtype
    )


def rows(dtype, width, sizes=SIZES, seed=0):
    make = real if np.dtype(dtype).kind == "f" else codes
    return Fed(*(make(dtype, *size, width, seed=seed) for size in sizes))


def single(op, operands, opset, /, results="y", domain="com.microsoft", **attributes):
    """A model of one node, and its feeds. An array is a weight, and `_` an absent result."""
    names = ["" if x is None else f"x{k}" for k, x in enumerate(operands)]
    fed = {n: x for n, x in zip(names, operands, strict=True) if isinstance(x, Fed)}
    stored = [
        numpy_helper.from_array(np.asarray(x), n)
        for n, x in zip(names, operands, strict=True)
        if n and n not in fed
    ]
    outputs = [name.strip("_") for name in results.split()]
    node = helper.make_node(op, names, outputs, "it", domain=domain, **attributes)
    declared = [helper.make_empty_tensor_value_info(name) for name in outputs if name]
    graph = helper.make_graph([node], "g", [x.info(n) for n, x in fed.items()], declared, stored)
    imports = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    feeds = [
        dict(zip(fed, values, strict=True))
        for values in zip(*(x.values for x in fed.values()), strict=True)
    ]
    return helper.make_model(graph, opset_imports=imports, ir_version=10), feeds


def assert_standard(result):
    onnx.checker.check_model(result, full_check=True)
    assert [entry.domain for entry in result.opset_import] == [""]


def assert_form(op, operands, opset, /, results="y", tolerance=2e-5, steps=0, **attributes):
    """The form gives what the kernel gives. A few integers may be off by `steps`."""
    original, feeds = single(op, operands, opset, results, **attributes)
    kernel = session(original)
    expected = [kernel.run(None, feed) for feed in feeds]
    for info, array in zip(original.graph.output, expected[0], strict=True):
        info.CopyFrom(
            helper.make_tensor_value_info(
                info.name, helper.np_dtype_to_tensor_dtype(array.dtype), [None] * array.ndim
            )
        )
    result = optimized(original, avoid_ops="com.microsoft")
    assert_standard(result)
    assert result.opset_import[0].version == opset
    form = session(result)
    for feed, wanted in zip(feeds, expected, strict=True):
        for ours, theirs in zip(form.run(None, feed), wanted, strict=True):
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
            if ours.dtype.kind == "f":
                bound = (4e-3 if ours.dtype == F16 else tolerance) * np.abs(theirs).max(initial=0)
                np.testing.assert_allclose(ours, theirs, rtol=0, atol=bound)
            else:
                np.testing.assert_allclose(ours.astype(int), theirs, rtol=0, atol=steps)
                assert (ours != theirs).sum() <= 1 + ours.size // 20
    return result


def tokens(most, seed):
    return Fed(*(np.abs(codes(np.int32, *size, seed=seed, most=most)) % most for size in SIZES))


def weight(kind, k, n, per_column):
    """A weight with its scale and zero point. It has 7 bits, which no CPU's kernel saturates on."""
    shape = (n,) * per_column
    return codes(kind, k, n, most=64), np.abs(rand(*shape)) / f32(99), codes(kind, *shape, most=9)
