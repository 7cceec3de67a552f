"""Seeded random graphs with dynamic dims, in the shapes and chains that the rules look for.

Each step is tried in onnxruntime at one reference size, so a graph is valid there. At other sizes
it may fail; such an input is not a valid one, and proves nothing.
"""

import random

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from onnxopt.testing import SPECIALS
from tests.support import I64_MAX, I64_MIN, f32, i64, session

REFERENCE = {"a": 2, "b": 6, "c": 6}
SIZES = [
    REFERENCE,
    *(
        {"a": a, "b": b, "c": b}
        for a, b in ((1, 1), (3, 4), (0, 6), (2, 0), (0, 0), (1, 9), (4, 2))
    ),
    *({"a": 2, "b": b, "c": c} for b, c in ((1, 5), (5, 1), (0, 1))),
]
# Inputs that are not as declared, which onnxruntime accepts.
UNDECLARED = [
    *({**REFERENCE, key: size} for key in ("x.a", "z.a", "image.a", "image.b") for size in (1, 3)),
    {**REFERENCE, "scalar": 1},
]
INPUTS = {
    "x": ["a", 4, "b"],
    "z": ["a", "c"],
    "image": ["a", 2, "b", 4],
    "fixed": [2, 3],
    "scalar": [],
}
# The first opset at which these take their arguments as operands.
OPERANDS_FROM = {
    "Slice": 10,
    "Pad": 11,
    "Clip": 11,
    "Squeeze": 13,
    "Unsqueeze": 13,
    "Split": 13,
    "ReduceSum": 13,
}


def feed(sizes, specials=False):
    generator, arrays = np.random.default_rng(list(sizes.values())), {}
    for name, shape in INPUTS.items():
        shape = [sizes.get(f"{name}.{dim}", sizes.get(dim, dim)) for dim in shape]
        array = arrays[name] = f32(generator.standard_normal(sizes.get(name, shape)))
        if specials:
            chosen = generator.random(array.shape) < 0.3
            array[chosen] = generator.choice(SPECIALS, chosen.sum())
    return arrays


def random_graph(seed, steps=14):
    return Growth(random.Random(seed), seed).grow(steps)


def passes_checker(model):
    try:
        onnx.checker.check_model(model, full_check=True)
    except onnx.shape_inference.InferenceError:
        return False
    return True


def valid_runs(model, specials=False):
    """(feed, results) at each size at which the model runs, and gives the ranks it declares."""
    loaded = session(model)
    for sizes in (*SIZES, *UNDECLARED):
        inputs = feed(sizes, specials)
        try:
            results = loaded.run(None, inputs)
        except Exception:  # not a valid input
            continue
        ranks = [len(info.type.tensor_type.shape.dim) for info in model.graph.output]
        if ranks == [result.ndim for result in results]:  # onnxruntime relies on declared ones
            yield inputs, results


class Growth:
    OPSETS = (9, 11, 13, 15, 18, 21)

    def __init__(self, choices, seed):
        self.random, self.numbers = choices, np.random.default_rng(seed)
        self.opset = self.random.choice(self.OPSETS)
        self.arrays, self.nodes, self.weights = feed(REFERENCE), [], []
        self.floats, self.count = list(INPUTS), 0
        self.dtype = np.dtype(np.float32)

    def favourites(self):
        moves = [getattr(self, name) for name in dir(self) if name.startswith("move_")]
        return self.random.sample(moves, self.random.randint(2, 6))

    def grow(self, steps):
        favourites = self.favourites()
        for _ in range(steps):
            goes_on = self.nodes and self.random.random() < 0.75
            x = self.floats[-1] if goes_on else self.random.choice(self.floats)
            mark = len(self.nodes), len(self.weights)
            try:
                result = self.random.choice(favourites)(x, self.arrays[x].shape)
                (array,) = session(self.model({result: None})).run(None, feed(REFERENCE))
            except Exception:  # a move that does not fit this tensor
                array = None
            if array is None or array.size > 5000 or array.ndim > 5:
                del self.nodes[mark[0] :], self.weights[mark[1] :]
            else:
                self.arrays[result] = array
                self.floats.append(result)
        made = self.floats[len(INPUTS) :] or [self.node("Neg", "x")]
        read = {name for node in self.nodes for name in node.input}
        outputs = [n for n in made if n not in read or self.random.random() < 0.1]
        return self.model({name: self.arrays.get(name, self.arrays["x"]).ndim for name in outputs})

    def model(self, ranks):
        def info(name, shape):
            return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)

        inputs = [info(*item) for item in INPUTS.items()]
        outputs = [info(n, None if rank is None else [None] * rank) for n, rank in ranks.items()]
        graph = helper.make_graph(self.nodes, "random", inputs, outputs, self.weights)
        return helper.make_model(
            graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=10
        )

    def name(self):
        self.count += 1
        return f"v{self.count}"

    def typed(self, value):
        """Float constants take the dtype that the current move computes in."""
        array = np.asarray(value)
        return array.astype(self.dtype) if array.dtype == np.float32 else array

    def operand(self, value):
        if isinstance(value, str):
            return value
        self.weights.append(numpy_helper.from_array(self.typed(value), self.name()))
        return self.weights[-1].name

    def node(self, op, *inputs, outputs=1, **attributes):
        since = OPERANDS_FROM.get(op, 18 if op.startswith("Reduce") else 99)
        for key in ("starts", "ends", "axes", "steps", "split", "pads", "value", "min", "max"):
            if key in attributes and self.opset >= since:
                value = attributes.pop(key)
                inputs += (f32(value) if isinstance(value, float) else i64(value),)
        names = [self.name() for _ in range(outputs)]
        self.nodes.append(
            helper.make_node(op, list(map(self.operand, inputs)), names, **attributes)
        )
        return names[0] if outputs == 1 else names

    def pick(self, *options):
        return self.random.choice(options)

    def axis(self, shape):
        return self.random.randrange(-len(shape) if self.opset >= 11 else 0, len(shape))

    def normal(self, *shape):
        return f32(self.numbers.standard_normal(shape))

    def size(self, x, axis):
        """One dim of x as a vector, in one of the ways that exporters write."""
        shape, form = self.node("Shape", x), self.random.randrange(4)
        if form == 0:
            return self.node("Unsqueeze", self.node("Gather", shape, i64(axis)), axes=[0])
        if form == 1:
            narrow = self.node("Cast", shape, to=TensorProto.INT32)
            return self.node("Cast", self.node("Gather", narrow, i64([axis])), to=TensorProto.INT64)
        if form == 2:
            return self.node("Slice", shape, starts=[axis], ends=[axis + 1 or I64_MAX])
        return self.node("Gather", shape, i64([axis]))

    def any_size(self):
        x = self.random.choice([name for name in self.floats if self.arrays[name].ndim])
        size = self.size(x, self.axis(self.arrays[x].shape))
        while self.random.random() < 0.4:
            op = self.pick("Add", "Sub", "Mul", "Div", "Mod", "Min", "Max", "Neg")
            size = self.node(op, size, *[i64([self.pick(1, 2, 3)])] * (op != "Neg"))
        return size

    def move_unary(self, x, shape):
        return self.node(
            self.pick("Relu", "Neg", "Abs", "Tanh", "Identity", "Dropout", "Sigmoid"), x
        )

    def move_constant_operand(self, x, shape):
        form = [self.pick(1, size) for size in shape[self.random.randint(0, len(shape)) :]]
        constant = self.pick(
            self.normal(*form), np.full(form, self.pick(0.0, -0.0, 1.0), np.float32)
        )
        return self.node(
            self.pick("Add", "Sub", "Mul", "Div"), *self.pick((x, constant), (constant, x))
        )

    def move_binary(self, x, shape):
        return self.node(self.pick("Add", "Sub", "Mul", "Max"), x, self.random.choice(self.floats))

    def move_clip(self, x, shape):
        bounds = {"min": self.pick(-1.0, 0.0, 0.5), "max": self.pick(0.25, 1.0, 6.0)}
        return self.node("Clip", x, **self.pick(bounds, {"min": bounds["min"]}))

    def move_where(self, x, shape):
        condition = self.pick(self.node("Less", x, f32(0)), np.array(self.pick(True, False)))
        condition = self.pick(condition, self.node("Not", condition))
        return self.node("Where", condition, x, self.pick(x, f32(3), self.floats[-2]))

    def move_casts(self, x, shape):
        x = self.node(
            "Cast", x, to=self.pick(TensorProto.DOUBLE, TensorProto.BOOL, TensorProto.FLOAT)
        )
        return self.node("Cast", x, to=TensorProto.FLOAT)

    def move_transpose(self, x, shape):
        perm = self.random.sample(range(len(shape)), len(shape))
        return self.node("Transpose", x, **self.pick({"perm": perm}, {}))

    def move_ones(self, x, shape):
        if 1 in shape and self.random.random() < 0.6:
            return self.node("Squeeze", x, **self.pick({"axes": [shape.index(1)]}, {}))
        return self.node("Unsqueeze", x, axes=[self.axis((*shape, 1))])

    def move_flatten(self, x, shape):
        return self.node("Flatten", x, axis=self.axis(shape))

    def move_reshape(self, x, shape):
        return self.node(
            "Reshape", x, i64(self.pick([-1], [0, -1], [-1, 2], [0, -1, 2], [0, 0, -1], [1, -1]))
        )

    def move_computed_reshape(self, x, shape):
        parts = [self.pick(self.size(x, i), self.size(x, i), i64([n])) for i, n in enumerate(shape)]
        if self.random.random() < 0.3:
            self.random.shuffle(parts)
        if len(parts) > 1 and self.random.random() < 0.4:
            parts[:2] = [self.node("Mul", *parts[:2])]
        zeros = {"allowzero": 1} if self.opset >= 14 and self.random.random() < 0.3 else {}
        if not zeros and self.random.random() < 0.3:
            parts[self.random.randrange(len(parts))] = i64([-1])
        flat = self.pick(x, x, self.node("Flatten", x, axis=len(shape) - 1))
        return self.node("Reshape", flat, self.node("Concat", *parts, axis=0), **zeros)

    def move_slice(self, x, shape):
        starts, ends = (
            [self.pick(0, 0, 1, 2, -1, -3, I64_MAX)],
            [self.pick(I64_MAX, I64_MAX, 2, 4, -1, I64_MIN, 0)],
        )
        steps = {"steps": [self.pick(1, 1, 1, 2, -1, -2)]} if self.opset >= 10 else {}
        return self.node("Slice", x, starts=starts, ends=ends, axes=[self.axis(shape)], **steps)

    def move_computed_slice(self, x, shape):
        step = self.pick(1, 1, 2, -1)
        start = self.pick(i64([0]), self.any_size())
        end = self.pick(i64([I64_MAX if step > 0 else I64_MIN]), self.any_size())
        return self.node("Slice", x, start, end, i64([self.axis(shape)]), i64([step]))

    def move_parts(self, x, shape):
        axis = self.axis(shape)
        cut = self.random.randint(0, shape[axis])
        if self.random.random() < 0.5:
            parts = self.node("Split", x, outputs=2, axis=axis, split=[cut, shape[axis] - cut])
        else:
            parts = [
                self.node("Slice", x, starts=[s], ends=[e], axes=[axis])
                for s, e in ((0, cut), (cut, I64_MAX))
            ]
        return self.node("Concat", *self.pick(parts, parts[::-1], parts[:1]), axis=axis)

    def move_concat(self, x, shape):
        axis = self.axis(shape)
        other = self.pick(
            x, self.node("Neg", x), self.node("Slice", x, starts=[1], ends=[3], axes=[axis])
        )
        return self.node("Concat", x, other, axis=axis)

    def move_gather(self, x, shape):
        return self.node(
            "Gather", x, i64(self.pick(0, -1, [0], [0, 1], [1, 0])), axis=self.axis(shape)
        )

    def move_pad(self, x, shape):
        pads = [self.pick(0, 0, 1, 2, -1) * (i % len(shape) > 1) for i in range(2 * len(shape))]
        return self.node("Pad", x, pads=pads, value=self.pick(0.0, 0.0, 1.0))

    def move_expand(self, x, shape):
        like = self.node("Shape", self.random.choice(self.floats))
        sizes = [
            self.pick(self.any_size(), i64([1])) if n == 1 else self.size(x, i)
            for i, n in enumerate(shape)
        ]
        return self.node(
            "Expand", x, self.pick(like, self.node("Concat", i64([1]), *sizes, axis=0))
        )

    def move_tile(self, x, shape):
        return self.node("Tile", x, i64([self.pick(1, 1, 2) for _ in shape]))

    def move_generate(self, x, shape):
        limit = self.node("Squeeze", self.any_size(), axes=[0])
        made = self.pick(
            self.node("ConstantOfShape", self.node("Shape", x)),
            self.node("Range", i64(self.pick(0, 3)), limit, i64(self.pick(1, 1, 2, -1))),
            self.any_size(),
        )
        return self.node("Add", self.pick(x, f32(1)), self.node("Cast", made, to=TensorProto.FLOAT))

    def move_reduce(self, x, shape):
        op = self.pick("ReduceSum", "ReduceMean", "ReduceMax")
        return self.node(op, x, axes=[self.axis(shape)], keepdims=self.pick(0, 1))

    def move_matmul(self, x, shape):
        return self.node("MatMul", x, self.normal(shape[-1], self.pick(1, 4)))

    def move_conv(self, x, shape):
        spatial, group = len(shape) - 2, self.pick(1, 2)
        kernel = [self.pick(1, 2, 3) for _ in range(spatial)]
        window = {
            "strides": [self.pick(1, 1, 2)] * spatial,
            "pads": [self.pick(0, 0, 1)] * 2 * spatial,
        }
        op = self.pick("Conv", "Conv", "ConvTranspose", "MaxPool", "AveragePool")
        if "Pool" in op:
            return self.node(
                op, x, kernel_shape=kernel, **window, **self.pick({}, {"ceil_mode": 1})
            )
        channels = (4, shape[1] // group) if op == "Conv" else (shape[1], 4 // group)
        bias = self.pick([], [self.normal(4)])
        return self.node(op, x, self.normal(*channels, *kernel), *bias, group=group, **window)

    def move_batch_norm(self, x, shape):
        scale, bias, mean, variance = (self.normal(shape[1]) for _ in range(4))
        return self.node("BatchNormalization", x, scale, bias, mean, np.abs(variance) + f32(0.5))

    def move_if(self, x, shape):
        assert self.opset >= 11  # before it, both branches had to give the same shape
        condition = self.node(
            self.pick("Equal", "Less"), self.any_size(), i64([self.pick(0, 1, 4, 6)])
        )
        branches = {}
        for key in ("then_branch", "else_branch"):
            mark = len(self.nodes)
            result = self.pick(
                self.move_unary, self.move_slice, self.move_concat, self.move_computed_reshape
            )(x, shape)
            output = onnx.ValueInfoProto(name=result)
            branches[key] = helper.make_graph(self.nodes[mark:], key, [], [output])
            del self.nodes[mark:]
        return self.node("If", condition, **branches)
