"""Put nodes that read a weight's codes in place of those that read its floats."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
from onnx import TensorProto

from onnxopt.common.options import OPENVINO
from onnxopt.fitting.float16.converting import halved
from onnxopt.fitting.float16.ranges import FLOAT
from onnxopt.fitting.legalization import PACKED_PRODUCT
from onnxopt.fitting.quantize.codes import BLOCK, INT4_ROWS, INT8, Codes, packed, with_row_headers
from onnxopt.fitting.quantize.weights import Weight
from onnxopt.fitting.tables import NarrowTable
from onnxopt.ir import Graph, Node, Tensor, Value
from onnxopt.ops.sizes import vector
from onnxopt.rewrite.builder import Builder
from onnxopt.rewrite.replacing import prune
from onnxopt.rewrite.target import Target

_INT8_ACTIVATIONS = 4  # the accuracy level of its fastest kernels
_ZERO = 8  # the unsigned 4-bit code of 0
_TINY = 1e-30


# For the first factor of a product, the tensors that are made of it. Products share those.
Activations = dict[tuple[Graph, Value, Callable[..., object]], Sequence[Value]]


class Form(ABC):
    """A form stores one weight, and builds each way of reading it."""

    def __init__(self, weight: Weight, target: Target) -> None:
        self._weight, self._target = weight, target

    def apply(self) -> None:
        """Replace the weight. Readers that have no form of their own get all of it in floats."""
        value = self._weight.value
        for node in self._weight.lookups:
            graph = Builder(node, self._target)
            self._commit(graph, self._rows(graph, node.operand(1)))
        if value.uses:
            # Runtimes compute this as they load the model, which they do for no DequantizeLinear.
            graph = Builder(value.graph.first_reader(value), self._target)
            whole = self._narrowed(graph, self._whole(graph))
            value.graph.replace(value, whole)
            whole.name = value.name
            prune([value])

    def _store(self, tensor: Tensor, suffix: str) -> Value:
        value = self._weight.value
        return value.graph.add_constant(tensor, f"{value.name}/{suffix}")

    def _widened(self, graph: Builder, value: Value) -> Value:
        """Take a tensor from the weight's dtype to float32, in which all forms compute."""
        return value if self._weight.tensor.dtype == FLOAT else graph.Cast(value, to=FLOAT)

    def _narrowed(self, graph: Builder, value: Value) -> Value:
        dtype = self._weight.tensor.dtype
        return value if dtype == FLOAT else graph.Cast(value, to=dtype)

    def _commit(self, graph: Builder, result: Value) -> None:
        graph.commit({graph.root.output: self._narrowed(graph, result)}, "--quantize")

    @abstractmethod
    def _rows(self, graph: Builder, indices: Value) -> Value:
        """Build the rows of a lookup, in float32."""

    def _whole(self, graph: Builder) -> Value:
        """Build all of the weight in floats. A weight that needs this never gets int4."""
        raise NotImplementedError


def _scaled(graph: Builder, value: Value, factor: float) -> Value:
    return value if factor == 1 else graph.Mul(value, graph.constant(factor, FLOAT))


class Float16(Form):
    """This form stores the weight in float16, and casts it back."""

    @cached_property
    def _half(self) -> Value:
        return self._store(halved(self._weight.tensor), "float16")

    def _rows(self, graph: Builder, indices: Value) -> Value:
        return graph.Cast(graph.Gather(self._half, indices), to=FLOAT)

    def _whole(self, graph: Builder) -> Value:
        return graph.Cast(self._half, to=FLOAT)


class Coded(Form):
    """This form has integer codes. Its subclasses read them without their gains and means."""

    def __init__(self, weight: Weight, target: Target, codes: Codes, shared: Activations) -> None:
        super().__init__(weight, target)
        self._activations = shared
        self._codes, (self._height, self._width) = codes, codes.values.shape
        vault = weight.value.graph.model.vault
        self._gains, self._means = (
            None if array is None else self._store(Tensor.from_array(array, vault), name)
            for array, name in ((codes.gains, "gain"), (codes.means, "mean"))
        )

    def apply(self) -> None:
        for node in self._weight.products:
            graph = Builder(node, self._target)
            self._commit(graph, self._layer(graph, node))
        super().apply()

    def _layer(self, graph: Builder, node: Node) -> Value:
        x = self._widened(graph, node.operand(0))
        x = graph.Transpose(x, perm=[1, 0]) if node.get("transA", 0) else x
        y = self._product(graph, graph.Mul(x, self._gains) if self._gains else x)
        if self._means:
            y = graph.Add(y, graph.MatMul(x, graph.Unsqueeze(self._means, axes=[1])))
        y, beta = _scaled(graph, y, node.get("alpha", 1.0)), node.get("beta", 1.0)
        if (bias := node.input(2)) is None or beta == 0:
            return y
        return graph.Add(y, _scaled(graph, self._widened(graph, bias), beta))

    def _prepared(
        self, prepare: Callable[[Builder, Value], Sequence[Value]], graph: Builder, x: Value
    ) -> Sequence[Value]:
        """Return what `prepare` makes of a first factor, unless an earlier product has made it."""
        found = self._activations.get(key := (graph.graph, x, prepare))
        if found is None or not all(map(graph.root.can_read, found)):
            found = self._activations[key] = prepare(graph, x)
        return found

    def _rows(self, graph: Builder, indices: Value) -> Value:
        return self._restored(graph, self._lookup(graph, indices))

    def _restored(self, graph: Builder, rows: Value) -> Value:
        rows = graph.Mul(rows, self._gains) if self._gains else rows
        return graph.Add(rows, self._means) if self._means else rows

    @abstractmethod
    def _lookup(self, graph: Builder, indices: Value) -> Value: ...

    @abstractmethod
    def _product(self, graph: Builder, x: Value) -> Value: ...


class Int8(Coded):
    """This form has a scale for each channel. onnxruntime fuses its product into one kernel."""

    @property
    def _is_flipped(self) -> bool:
        """Return whether the channels are columns, as products want them and lookups do not."""
        return bool(self._weight.products) and not self._weight.lookups

    @cached_property
    def _values(self) -> Value:
        codes = self._codes.values
        return self._store(codes.transposed() if self._is_flipped else codes, "int8")

    @cached_property
    def _scales(self) -> Value:
        return self._store(self._codes.scales.reshaped((self._height,)), "scale")

    def _lookup(self, graph: Builder, indices: Value) -> Value:
        scales = graph.Unsqueeze(graph.Gather(self._scales, indices), axes=[-1])
        return graph.Mul(graph.Cast(graph.Gather(self._values, indices), to=FLOAT), scales)

    def _whole(self, graph: Builder) -> Value:
        codes = graph.Transpose(self._values, perm=[1, 0]) if self._is_flipped else self._values
        rows = graph.Mul(graph.Cast(codes, to=FLOAT), graph.Unsqueeze(self._scales, axes=[1]))
        rows, shape = self._restored(graph, rows), self._weight.tensor.shape
        if self._weight.axis:
            return graph.Transpose(rows, perm=[1, 0])
        return graph.Reshape(rows, graph.integers(shape)) if len(shape) > 2 else rows

    def _product(self, graph: Builder, x: Value) -> Value:
        weight = self._values if self._is_flipped else graph.Transpose(self._values, perm=[1, 0])
        if graph.target.runtime == OPENVINO:  # which keeps the codes, and is slow on MatMulInteger
            return graph.MatMul(x, graph.Mul(graph.Cast(weight, to=FLOAT), self._scales))
        codes, scale, zero, peaks = self._prepared(_quantized_rows, graph, x)
        sums = graph.Cast(graph.MatMulInteger(codes, weight, zero), to=FLOAT)
        # The peaks stay outside the fused kernel, which would multiply a bias by them too.
        return graph.Mul(graph.Mul(sums, graph.Mul(scale, self._scales)), peaks)


def _row_axes(graph: Builder) -> list[int]:
    """Return the last axis of the first factor of the product that is being replaced."""
    # Older versions of onnxruntime ignore a negative axis where the tensor is empty.
    return [len(graph.root.operand(0).shape or ()) - 1]


def _quantized_rows(graph: Builder, x: Value) -> tuple[Value, Value, Value, Value]:
    """Return the codes of `x`, their scale, their zero point and the peak of each row.

    Each row is divided by its own peak first, so that no row affects another.
    """
    last = _row_axes(graph)
    high, low = graph.ReduceMax(x, axes=last), graph.ReduceMin(x, axes=last)
    # Those two may skip a NaN, which has no code. The mean lies between them, or else is NaN.
    mean = graph.ReduceMean(x, axes=last)
    peaks = graph.Max(high, graph.Neg(low), mean, graph.constant(_TINY, FLOAT))
    scale, zero = graph.constant(1 / 127, FLOAT), graph.constant(128, TensorProto.UINT8)
    codes = graph.QuantizeLinear(graph.Div(x, peaks), scale, zero)
    # onnxruntime fuses a product only if it cannot fold the scale, and it never folds this op.
    if graph.target.is_for_onnxruntime and graph.can_emit("DequantizeLinear"):
        scale = graph.DequantizeLinear(graph.constant(1, TensorProto.UINT8), scale)
    return codes, scale, zero, peaks


def _with_spread_nans(graph: Builder, x: Value) -> tuple[Value]:
    """Fill each row that has a NaN with NaNs, since the 4-bit kernel rounds a lone one away."""
    op = "ReduceSum" if graph.can_emit("ReduceSum") else "ReduceMean"
    sums = graph.node(op, x, axes=_row_axes(graph)).output
    return (graph.Add(x, graph.Clip(sums, min=0.0, max=0.0)),)  # 0, even if the sum overflows


class Int4(Coded):
    """This form has the layout of MatMulNBits, which lookups share as it keeps a row together."""

    @cached_property
    def _values(self) -> Value:
        shape, codes = (*self._codes.scales.shape, BLOCK // 2), self._codes.values
        return self._store(Tensor(TensorProto.UINT8, shape, packed(codes, _ZERO, BLOCK)), "int4")

    @cached_property
    def _scales(self) -> Value:
        return self._store(self._codes.scales, "scale")

    def _lookup(self, graph: Builder, indices: Value) -> Value:
        def shaped(x: Value, *row: int) -> Value:
            return graph.Reshape(x, vector(graph, graph.Shape(indices), *row))

        # No tensor has more than two axes for a row, so that tokens stay within --max-rank 4.
        blocks = self._codes.scales.shape[1]
        padded = blocks * BLOCK
        both_halves = graph.constant(np.stack(np.divmod(range(256), 16)[::-1], 1) - _ZERO, FLOAT)
        pairs = graph.Cast(graph.Gather(self._values, indices), to=TensorProto.INT32)
        codes = shaped(graph.Gather(both_halves, shaped(pairs, padded // 2)), blocks, BLOCK)
        scales = graph.Unsqueeze(graph.Gather(self._scales, indices), axes=[-1])
        rows = shaped(graph.Mul(codes, scales), padded)
        if padded == self._width:
            return rows
        return graph.Slice(rows, starts=[0], ends=[self._width], axes=[-1])

    def _guarded(self, graph: Builder, x: Value) -> Value:
        """Return the first factor in a form whose NaNs the kernel cannot miss."""
        is_exposed = graph.root in self._weight.exposed_products
        return self._prepared(_with_spread_nans, graph, x)[0] if is_exposed else x

    def _product(self, graph: Builder, x: Value) -> Value:
        return graph.node(
            PACKED_PRODUCT,
            self._guarded(graph, x),
            self._values,
            self._scales,
            K=self._width,
            N=self._height,
            bits=4,
            block_size=BLOCK,
            accuracy_level=_INT8_ACTIVATIONS,
        ).output


class StandardInt4(Int4):
    """onnxruntime turns this form into a MatMulNBits, if the weight has no other reader."""

    def _product(self, graph: Builder, x: Value) -> Value:
        codes, scales = self._codes.values.transposed(), self._codes.scales.transposed()
        values = self._store(Tensor(TensorProto.INT4, codes.shape, packed(codes)), "int4")
        weight = graph.DequantizeLinear(
            values, self._store(scales, "scale"), axis=0, block_size=BLOCK
        )
        return graph.MatMul(self._guarded(graph, x), weight)


def narrow_table(weight: Weight, bits: int) -> NarrowTable:
    """Store a table that only bags read in a form that their kernel pools as it is."""
    value, vault = weight.value, weight.value.graph.model.vault
    if bits == 16:
        tensor = halved(weight.tensor)
    else:
        tensor = with_row_headers(weight.codes(INT8 if bits == 8 else INT4_ROWS), bits, vault)
    name = f"{value.name}/{'float' if bits == 16 else 'int'}{bits}"
    return NarrowTable(value.graph.add_constant(tensor, name), bits)
