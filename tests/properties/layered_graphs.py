"""Moves that make the patterns which onnxruntime fuses, their near misses, and other dtypes.

Nodes that do nothing are strewn in between. They hide a pattern from onnxruntime in the original,
so a fusion that is wrong shows only in the result.
"""

import numpy as np
from onnx import TensorProto, helper

from tests.properties.random_graphs import Growth
from tests.support import f32, i64

DTYPES = ("f8", "f8", "i4", "i8", "i2", "i1", "u1")


class LayeredGrowth(Growth):
    def __init__(self, choices, seed):
        super().__init__(choices, seed)
        self.idleness = choices.choice([0, 0.1, 0.3])

    def node(self, op, *inputs, **attributes):
        result = super().node(op, *inputs, **attributes)
        if isinstance(result, str) and self.random.random() < self.idleness:
            twice = super().node("Transpose", super().node("Transpose", result))
            return self.pick(twice, super().node("Reshape", result, super().node("Shape", result)))
        return result

    def move_dtype(self, x, shape):
        assert self.dtype == np.float32
        dtype = np.dtype(self.pick(*DTYPES))
        code = helper.np_dtype_to_tensor_dtype(dtype)
        if dtype.kind != "f":  # NaN has no integer
            signs = (self.node(op, x, f32(0.1)) for op in ("Greater", "Less"))
            x = self.node("Sub", *(self.node("Cast", s, to=TensorProto.FLOAT) for s in signs))
            x = self.node("Mul", self.node("Add", x, f32(dtype.kind == "u")), f32(5))
        x, self.dtype = self.node("Cast", x, to=code), dtype
        try:
            for _ in range(self.pick(0, 1, 2)):
                x = self.pick(self.move_unary, self.move_clip, self.move_bounds)(x, shape)
            moves = [self.move_pad, self.move_reduce, self.move_parts, self.move_transpose]
            moves += [self.move_matmul, self.move_inverse, self.move_bounds, self.move_scales]
            x = self.pick(*moves)(x, shape)
        finally:
            self.dtype = np.dtype(np.float32)
        return self.node("Cast", x, to=TensorProto.FLOAT)

    def move_bounds(self, x, shape):
        x = self.node("Max", self.pick(x, self.node("Relu", x)), f32(self.pick(0, 1)))
        return self.node("Min", x, f32(self.pick(3, 6, np.inf if self.dtype.kind == "f" else 9)))

    def move_scales(self, x, shape):
        for _ in range(2):
            x = self.node(self.pick("Mul", "Div"), x, np.full([1] * self.pick(0, 0, 1, 4), 3, "f"))
        return x

    def move_inverse(self, x, shape):
        divisor = self.node("Add", self.node("Abs", x), f32(1))
        one = np.ones([1] * self.pick(0, 1, 4), np.float32)
        return self.node("Mul", self.node("Div", one, divisor), self.pick(x, f32(2)))

    def move_normalization(self, x, shape):
        def mean(value):
            return self.node("ReduceMean", value, axes=axes, keepdims=self.pick(1, 1, 1, 0))

        def weight():
            return self.pick(self.normal(*form), np.ones(form, "f"), self.normal(*shape[-1:]))

        axes = self.pick([-1], [-1], [len(shape) - 1], [self.axis(shape)], [-2, -1], [0, -1])
        form = self.pick(shape[-1:], shape[-2:], (), (1,), (shape[-2:][0], 1))
        if self.random.random() < 0.5:
            x = self.node("Sub", x, mean(x))
        exponent = self.pick(x, f32(2), f32(2), f32(2), f32(4))
        power = self.node("Mul" if exponent is x else "Pow", x, exponent)
        epsilon = self.pick(f32(0.1), f32(0.1), np.abs(self.normal(*shape[-1:])) + f32(0.1))
        root = self.node("Sqrt", self.node("Add", mean(power), epsilon))
        if self.random.random() < 0.5:
            x = self.node("Div", x, root)
        else:
            x = self.node("Mul", x, self.node("Reciprocal", root))
        x = self.node("Mul", *self.pick((x, weight()), (weight(), x)))
        return self.node("Add", x, weight()) if self.random.random() < 0.6 else x

    def move_gate(self, x, shape):
        """Gelu, Swish and HardSwish."""
        x = self.pick(x, self.node("Add", x, self.normal(*self.pick(shape[-1:], (1,)))))
        number = np.ones([1] * self.pick(0, 0, 1, 4), np.float32)
        form = self.random.randrange(3)
        if form == 0:
            gate = self.node("Erf", self.node("Div", x, number * f32(2**0.5)))
            gated = self.node("Mul", x, self.node("Add", gate, number))
            return self.node("Mul", gated, number / 2)
        if form == 1:
            return self.node("Mul", x, self.node("Sigmoid", self.node("Mul", x, number * 2)))
        gate = self.node("Clip", self.node("Add", x, number * 3), min=0.0, max=6.0)
        return self.node("Div", self.node("Mul", x, gate), number * 6)

    def move_product(self, x, shape):
        """A product with a vector or a matrix, between a Transpose and a scale or a bias."""
        perm = self.random.sample(range(len(shape)), len(shape))
        turned, sizes = self.node("Transpose", x, perm=perm), [shape[axis] for axis in perm]
        other = self.pick((), (3,))
        if self.random.random() < 0.5:
            x = self.node("MatMul", turned, self.normal(sizes[-1], *other))
        else:
            x = self.node("MatMul", self.normal(*other, sizes[-2:][0]), turned)
        extra = self.normal(*self.pick((), (1,), (3,), (1, 1, 1)))
        return self.node(self.pick("Add", "Mul", "Div"), x, np.abs(extra) + f32(1))

    def move_padded_window(self, x, shape):
        spatial, op = len(shape) - 2, self.pick("MaxPool", "AveragePool", "Conv")
        pads = [self.pick(0, 1) * (i % len(shape) > 1) for i in range(2 * len(shape))]
        x = self.node("Pad", x, pads=pads, value=self.pick(0.0, -9.0 if op == "MaxPool" else 0.0))
        options = [{}, {"pads": [1] * 2 * spatial}, {"auto_pad": "SAME_UPPER"}]
        if op == "Conv":
            return self.node(op, x, self.normal(2, shape[1], *[2] * spatial), **self.pick(*options))
        options += [{"ceil_mode": 1, "strides": [2] * spatial, "pads": [1] * 2 * spatial}]
        return self.node(op, x, kernel_shape=[2] * spatial, **self.pick(*options))

    def move_resize(self, x, shape):
        # The Tile also refuses another rank, on which onnxruntime's Resize would abort.
        x = self.node("Tile", x, i64([*[1] * (len(shape) - 1), self.pick(1, 5)]))
        scales = f32([*[1] * (len(shape) - 1), self.pick(0.7, 0.6, 2, 1)])
        return self.node("Resize", x, f32([]), scales, mode=self.pick("nearest", "linear"))

    def move_softmax(self, x, shape):
        return self.node("Softmax", x, axis=self.axis(shape))

    def move_twin_splits(self, x, shape):
        axis, parts = self.axis(shape), []
        for value, count in ((x, 2), (self.node("Concat", x, axis=0), self.pick(2, 3))):
            told = {"num_outputs": count} if self.opset >= 18 else {}
            parts.append(self.node("Split", value, outputs=count, axis=axis, **told)[1])
        return self.node("Concat", *parts, axis=axis)

    def move_picks(self, x, shape):
        axis = self.axis(shape)
        order = self.random.sample(range(-1, shape[axis] - 1), min(shape[axis], 3))
        picks = [self.node("Gather", x, i64(self.pick(i, [i])), axis=axis) for i in order]
        return self.node("Sum", *picks)
