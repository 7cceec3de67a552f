"""Inputs for a model that we know only by its signature."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from onnx import TensorProto, TypeProto, ValueInfoProto

from onnxopt.errors import OnnxoptError
from onnxopt.ir.tensor import Array, bits, dtype_name, numpy_dtype
from onnxopt.shapes.inference import ANONYMOUS
from onnxopt.verification.jagged_inputs import JaggedInput, with_fitting_dims

Feed = dict[str, Any]

# A plan gives the first dynamic dim of an input (as a rule the batch) its first size, and the
# other dims the other sizes in turn. Later plans suit strides, audio windows and tied dims.
_NO_CACHE = (2, 6)  # a mask covers the cache and the new tokens, which is so if the cache is empty
PLANS = ((2, 5, 7, 3), (1, 9, 4, 6), _NO_CACHE, (1, 64, 96), (2, 32), (1, 256), (2, 512), (1, 1))
# From the most telling to the most likely to be accepted. Zeros often switch a noise term off.
STYLES = ("varied", "binary", "plain")

_MOST_ELEMENTS = 1 << 26


class NoInputError(OnnxoptError):
    """No value can be made for an input."""


def make_feed(
    inputs: Sequence[ValueInfoProto],
    plan: Sequence[int],
    style: str,
    jagged: Sequence[JaggedInput] = (),
) -> Feed:
    maker, filled = _Maker(plan, style), set[str]()
    feed = {i.name: maker.value(i.name, i.type) for i in with_fitting_dims(inputs, jagged)}
    for entry in jagged:
        # Where the sizes cannot be made to fit, the original says why.
        with suppress(IndexError, KeyError, TypeError, ValueError):
            entry.fill(feed, filled, np.random.default_rng(plan))
    return feed


def _is_cache_length(name: str) -> bool:
    return "past" in name.lower() and "+" not in name


class _Maker:
    def __init__(self, plan: Sequence[int], style: str) -> None:
        self._plan, self._style = plan, style
        self._random = np.random.default_rng([*plan, STYLES.index(style)])
        self._sizes: dict[str, int] = {}

    def value(self, name: str, kind: TypeProto) -> Any:
        which = kind.WhichOneof("value")
        if which == "optional_type":
            return self.value(name, kind.optional_type.elem_type)
        if which == "sequence_type":
            return [self.value(name, kind.sequence_type.elem_type) for _ in range(2)]
        dtype = kind.tensor_type.elem_type
        if which != "tensor_type" or not (bits(dtype) or dtype == TensorProto.STRING):
            described = dtype_name(dtype) if which == "tensor_type" else which
            raise NoInputError(f"no value can be generated for input {name!r} ({described})")
        shape = self._shape(kind.tensor_type)
        if np.prod(shape, dtype=float) > _MOST_ELEMENTS:
            raise NoInputError(f"input {name!r} would be too large at {shape}")
        return np.asarray(self._content(name.lower(), numpy_dtype(dtype), shape))

    def _shape(self, tensor: TypeProto.Tensor) -> list[int]:
        if not tensor.HasField("shape"):
            return list(self._plan[:2])
        shape, dynamic = [], 0
        for dim in tensor.shape.dim:
            if dim.HasField("dim_value") and dim.dim_value >= 0:
                shape.append(dim.dim_value)
                continue
            size = self._plan[1 + (dynamic - 1) % (len(self._plan) - 1) if dynamic else 0]
            if self._plan is _NO_CACHE and dynamic and _is_cache_length(dim.dim_param):
                size = 0
            named = dim.dim_param not in ANONYMOUS
            shape.append(self._sizes.setdefault(dim.dim_param, size) if named else size)
            dynamic += 1
        return shape

    def _content(self, name: str, dtype: np.dtype[Any], shape: list[int]) -> Array:
        random, style = self._random, self._style
        if dtype.kind == "O":
            return np.array(random.choice(["a", "b", "the", "1"], shape), object)
        integral = dtype.kind in "biu"
        if style == "plain":
            return np.full(shape, int(integral), dtype)
        if "mask" in name and integral:
            return np.ones(shape, dtype)
        if integral:
            few = style == "binary" or dtype.kind == "b" or "type" in name
            return np.asarray(random.integers(0, 2 if few else 32, shape)).astype(dtype)
        draw = random.standard_normal if style == "varied" else random.random
        return np.asarray(draw(shape)).astype(dtype)
