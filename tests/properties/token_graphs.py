"""Random models of tokens, whose layers work row by row or mix the tokens in many ways.

Each layer makes [batch, length, WIDTH] of the same. One that onnxruntime refuses at the usual
sizes is dropped. At other sizes a model may fail; such an input is not a valid one.
"""

import numpy as np
import onnx
from onnx import TensorProto, helper

from tests.properties.random_graphs import Growth
from tests.support import I64_MAX, I64_MIN, f32, i64, session

FLOAT, BOOL, INT64 = TensorProto.FLOAT, TensorProto.BOOL, TensorProto.INT64
WIDTH, HEADS, DEPTH = 32, 2, 16
USUAL = {"b": 3, "s": 8, "p": 2, "t": 10}  # the batch, the length, the past, and both lengths


class TokenGrowth(Growth):
    OPSETS = (11, 13, 17, 18, 21, 23, 23)

    def __init__(self, choices):
        super().__init__(choices, 0)
        self.fixed = self.pick("", "", "", "b", "s", "bspt")
        self.has_cache = self.chance(0.25)
        self.mask_type = self.pick(INT64, INT64, FLOAT, BOOL, TensorProto.INT32)
        self.shapes = {
            "x": ["b", "s", WIDTH],
            "other": ["b", "s", WIDTH],
            "prompt": ["b", "p", WIDTH],
            "mask": ["b", "t" if self.has_cache else "s"],
            "past": ["b", HEADS, "p", DEPTH],
        }
        self.outputs = {}  # each with a letter for each axis
        self.states, self.is_rounded, self.bias_form = ["x"], False, self.random.randrange(8)

    def chance(self, share):
        return self.random.random() < share

    def named(self, prefix):
        return [getattr(self, name) for name in dir(self) if name.startswith(prefix)]

    def attempt(self, make, *arguments):
        """Return what `make` adds, or None if the model then fails."""
        marks = len(self.nodes), len(self.weights), dict(self.outputs)
        made = make(*arguments)
        try:
            session(self.model({made: None})).run(None, self.feed(USUAL))
        except Exception:
            del self.nodes[marks[0] :], self.weights[marks[1] :]
            self.outputs = marks[2]
            return None
        return made

    def stack(self, layers):
        for layer in layers:
            x = self.states[-1] if self.chance(0.9) else self.random.choice(self.states)
            if made := self.attempt(layer, x):
                self.states.append(self.node("Add", made, x) if self.chance(0.3) else made)
        return self.states[-1]

    def model(self, ranks):
        """The declared outputs are `self.outputs` and those in `ranks`."""
        used = {name for node in self.nodes for name in node.input}
        types = {"mask": self.mask_type}
        inputs = [
            helper.make_tensor_value_info(
                name,
                types.get(name, FLOAT),
                [USUAL[d] if str(d) in self.fixed else d for d in shape],
            )
            for name, shape in self.shapes.items()
            if name in used or name in ("x", "mask")
        ]
        ranks = {name: len(axes) for name, axes in self.outputs.items()} | ranks
        outputs = [
            helper.make_tensor_value_info(name, FLOAT, None if rank is None else [None] * rank)
            for name, rank in ranks.items()
        ]
        graph = helper.make_graph(self.nodes, "tokens", inputs, outputs, self.weights)
        imports = [helper.make_opsetid("", self.opset)]
        self.fed = [info.name for info in inputs]
        return helper.make_model(graph, opset_imports=imports, ir_version=10)

    def feed(self, sizes):
        """A key such as "other.b" gives one input a size of its own. The mask is random."""
        sizes = USUAL | sizes
        sizes["t"] = sizes["p"] + sizes["s"]
        arrays = {}
        for name in self.fed:
            shape = [sizes.get(f"{name}.{d}", sizes.get(d, d)) for d in self.shapes[name]]
            arrays[name] = self.normal(*shape)
        dtype = helper.tensor_dtype_to_np_dtype(self.mask_type)
        return arrays | {"mask": (arrays["mask"] > -0.3).astype(dtype)}

    def valid_runs(self, original, feeds):
        loaded = session(original, reuse=False)  # else equal names must mean equal sizes
        is_fragile = {"Einsum"} & {node.op_type for node in original.graph.node}
        for feed in feeds:
            if is_fragile and not feed["x"].size:  # onnxruntime divides by zero, and dies
                continue
            try:
                yield feed, loaded.run(None, feed)
            except Exception:
                continue

    def tolerance(self, expected):
        """A last bit may send a number to the next step of a quantization."""
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
        return scale * (0.1 if self.is_rounded else 2e-4)

    # Parts of layers.

    def matrix(self, *shape):
        return self.normal(*shape) / f32(np.sqrt(WIDTH))

    def linear(self, x):
        return self.node("MatMul", x, self.matrix(WIDTH, WIDTH))

    def length(self, x, axis):
        """Return the batch size or the length, read off x or off the input."""
        if "bs"[axis] in self.fixed and self.chance(0.8):
            return i64([USUAL["bs"[axis]]])
        return self.size(self.pick(x, "x"), axis)

    def vector(self, *sizes):
        return self.node("Concat", *(i64([s]) if isinstance(s, int) else s for s in sizes), axis=0)

    def restored(self, y, x):
        sizes = [self.length(x, 0), self.length(x, 1), WIDTH]
        if self.chance(0.3):
            sizes[self.pick(0, 1, 2)] = -1
        return self.node("Reshape", y, self.vector(*sizes))

    def cut(self, x, axis, start, end=I64_MAX, step=1):
        steps = {"steps": [step]} if step != 1 else {}
        return self.node("Slice", x, starts=[start], ends=[end], axes=[axis], **steps)

    def indices(self, size):
        return self.node("Range", i64(0), self.node("Squeeze", size, axes=[0]), i64(1))

    def real(self, x):
        """Return the mask of the new tokens, as floats of the shape [batch, length]."""
        mask = self.node("Cast", "mask", to=FLOAT)
        if not self.has_cache:
            return mask
        return self.node("Slice", mask, self.size("past", 2), i64([I64_MAX]), i64([1]))

    def heads(self, x):
        if self.chance(0.5):
            target = i64([0, 0, HEADS, DEPTH])
        else:
            target = self.vector(self.length(x, 0), self.length(x, 1), self.pick(HEADS, -1), DEPTH)
        return self.node(
            "Transpose", self.node("Reshape", self.linear(x), target), perm=[0, 2, 1, 3]
        )

    def shown(self, x):
        """Return which keys an attention sees, as exporters write it."""
        form, mask = self.bias_form, self.node("Cast", "mask", to=BOOL)
        keys = self.indices(self.size("mask", 1))
        if form in (0, 1):  # read by computed indices
            rows = self.node("Mul", self.indices(self.length("x", 0)), self.size("mask", 1))
            places = self.node("Add", self.node("Unsqueeze", rows, axes=[1, 2, 3]), keys)
            shown = self.node("Gather", self.node("Reshape", mask, i64([-1])), places)
        else:
            shown = self.node("Unsqueeze", mask, axes=[1, 2])
        if form in (1, 2, 3):  # causal, or wrongly so
            queries = self.node("Unsqueeze", self.indices(self.length("x", 1)), axes=[1])
            if self.has_cache:
                queries = self.node("Add", queries, self.size("past", 2))
            later = self.node("Greater", keys, queries)
            op = "Or" if self.chance(0.1) else "And"
            return self.node(op, shown, self.node("Not", later))
        if form == 4:
            return self.node("Expand", shown, self.vector(1, 1, self.length("x", 1), 1))
        return shown

    def bias(self, shown):
        low = f32(self.pick(-1e4, -1e4, -1e9, np.finfo("f").min, -np.inf, -2))
        if np.isinf(low) or self.chance(0.5):
            return self.node("Where", shown, f32(0), low)
        return self.node("Mul", self.node("Sub", f32(1), self.node("Cast", shown, to=FLOAT)), low)

    def attend(self, x):
        q, k, v = self.heads(x), self.heads(x), self.heads(x)
        is_native = self.opset >= 23 and self.chance(0.6)
        shown = self.shown(x) if self.chance(0.85) else None
        if self.has_cache and not is_native:
            k, v = (self.node("Concat", "past", new, axis=2) for new in (k, v))
            self.outputs |= dict.fromkeys(self.pick([k, v], [k], []), "bhtd")
        y = (self.native if is_native else self.written_out)(x, q, k, v, shown)
        y = self.node("Transpose", y, perm=[0, 2, 1, 3])
        return (
            self.node("Reshape", y, i64([0, 0, WIDTH])) if self.chance(0.5) else self.restored(y, x)
        )

    def native(self, x, q, k, v, shown):
        options, mask = self.pick({}, {}, {}, {"is_causal": 1}, {"softcap": 3.0}), ""
        if shown:
            mask = self.node("Expand", shown, self.vector(1, 1, self.length("x", 1), 1))
            mask = mask if self.chance(0.5) else self.bias(mask)
        if not self.has_cache:
            return self.node("Attention", q, k, v, mask, **options)
        y, *present = self.node("Attention", q, k, v, mask, "past", "past", outputs=3, **options)
        self.outputs |= dict.fromkeys(present, "bhtd")
        return y

    def written_out(self, x, q, k, v, shown):
        if self.opset >= 13 and self.chance(0.2):
            scores = self.node("Einsum", q, k, equation="bhqd,bhkd->bhqk")
        else:
            scores = self.node("MatMul", q, self.node("Transpose", k, perm=[0, 1, 3, 2]))
        scores = self.node("Div", scores, f32(4))
        if shown and self.chance(0.3):
            scores = self.node("Where", shown, scores, f32(self.pick(-1e9, -1e9, -np.inf, 0)))
        elif shown:
            scores = self.node("Add", *self.random.sample([scores, self.bias(shown)], 2))
        if self.chance(0.1):  # which undoes a mask
            scores = (
                self.node("Tanh", scores) if self.chance(0.5) else self.node("Max", scores, f32(-3))
            )
        weights = self.node("Softmax", scores, axis=self.pick(*[3] * 9, 2))
        if self.chance(0.1):
            self.outputs[weights] = "bhst" if self.has_cache else "bhss"
        if self.chance(0.1):
            weights = self.node(self.pick("Add", "Mul"), weights, f32(0.1))
        return self.node("MatMul", weights, v)

    def quantized(self, x):
        self.is_rounded = True
        scale, zero = f32(0.02), np.array(128, np.uint8)
        if self.opset >= 13 and self.chance(0.3):
            scale, zero = np.full(WIDTH, scale), np.full(WIDTH, zero)
        axis = {"axis": -1} if scale.ndim else {}
        whole = self.node("QuantizeLinear", x, scale, zero, **axis)
        return self.node("DequantizeLinear", whole, scale, zero, **axis)

    def channels_first(self, x, make):
        turned = make(self.node("Transpose", x, perm=[0, 2, 1]))
        return self.node("Transpose", turned, perm=[0, 2, 1])

    # Layers that work token by token.

    def row_linear(self, x):
        y = self.node("Add", self.linear(x), self.normal(WIDTH))
        return self.node(self.pick("Relu", "Tanh", "Erf", "Identity"), y)

    def row_gate(self, x):
        told = {"num_outputs": 2} if self.opset >= 18 else {}
        both = self.node("MatMul", x, self.matrix(WIDTH, 2 * WIDTH))
        a, b = self.node("Split", both, outputs=2, axis=2, **told)
        return self.node("Mul", a, self.node("Sigmoid", b))

    def row_rotated(self, x):
        halves = self.node("Neg", self.cut(x, 2, DEPTH)), self.cut(x, 2, 0, DEPTH)
        return self.node("Concat", *halves, axis=2)

    def row_merged(self, x):
        turn = self.pick([0, 1, 2], [0, 1, 2], [1, 0, 2])
        rows = self.node("Reshape", self.node("Transpose", x, perm=turn), i64([-1, WIDTH]))
        rows = self.node("Gemm", rows, self.matrix(WIDTH, WIDTH), self.normal(WIDTH))
        if turn[0] == 0:
            return self.restored(rows, x)
        sizes = self.vector(self.length(x, 1), self.length(x, 0), WIDTH)
        return self.node("Transpose", self.node("Reshape", rows, sizes), perm=turn)

    def row_sequence_first(self, x):
        y = self.node("Tanh", self.linear(self.node("Transpose", x, perm=[1, 0, 2])))
        return self.node("Transpose", y, perm=[1, 0, 2])

    def row_normalized(self, x, axis=-1):
        if self.opset >= 17 and self.chance(0.5):
            return self.node("LayerNormalization", x, self.normal(WIDTH), axis=axis, epsilon=0.1)
        x = self.node("Sub", x, self.node("ReduceMean", x, axes=[axis]))
        spread = self.node("ReduceMean", self.node("Mul", x, x), axes=[axis])
        return self.node("Div", x, self.node("Sqrt", self.node("Add", spread, f32(0.1))))

    def row_broadcast(self, x):
        other = self.pick("other", "other", *self.states)
        other = self.linear(other) if self.chance(0.5) else other
        y = self.node(self.pick("Add", "Mul", "Max"), *self.random.sample([x, other], 2))
        return self.restored(y, "x") if self.chance(0.4) else y

    def row_positions(self, x):
        table = self.normal(12, WIDTH)
        if self.chance(0.5):
            return self.node("Add", x, self.node("Slice", table, i64([0]), self.length(x, 1)))
        return self.node("Add", x, self.node("Gather", table, self.indices(self.length(x, 1))))

    def row_masked(self, x):
        real = self.node("Unsqueeze", self.real(x), axes=[2])
        real = self.node("Sub", f32(1), real) if self.chance(0.2) else real
        if self.chance(0.5):
            return self.node("Mul", x, real)
        sides = self.pick([x, f32(0)], [f32(1), x], [x, self.linear(x)])
        return self.node("Where", self.node("Cast", real, to=BOOL), *sides)

    def row_quantized(self, x):
        return self.quantized(self.linear(self.quantized(x)))

    def row_dynamically_quantized(self, x):
        self.is_rounded = True
        whole, scale, zero = self.node("DynamicQuantizeLinear", x, outputs=3)
        weights = (self.normal(WIDTH, WIDTH) * 10).astype(np.int8)
        y = self.node("Cast", self.node("MatMulInteger", whole, weights, zero), to=FLOAT)
        return self.node("Mul", y, self.node("Mul", scale, f32(0.01)))

    # Layers that mix tokens.

    def mix_attention(self, x):
        return self.attend(x)

    def mix_window(self, x):
        width, op = self.pick(1, 2, 3), self.pick("Conv", "Conv", "AveragePool", "MaxPool")
        weights = [self.matrix(WIDTH, WIDTH, width)] * (op == "Conv")
        window = {"kernel_shape": [width], "pads": [width // 2, (width - 1) // 2]}
        return self.channels_first(x, lambda y: self.node(op, y, *weights, **window))

    def mix_running_sum(self, x):
        return self.node("CumSum", x, i64(self.pick(0, 1, 1, 2)), reverse=self.pick(0, 1))

    def mix_normalized(self, x):
        axis = self.pick(0, 1, 1, 2)
        if self.chance(0.3):
            return self.node("Mul", self.node("Softmax", x, axis=axis), f32(8))
        return self.row_normalized(x, axis)

    def mix_pooled(self, x):
        pool = self.random.choice(self.named("pool_"))
        return self.node("Add", x, self.node("Unsqueeze", pool(x), axes=[1]))

    def mix_batch(self, x):
        shared = self.node("ReduceMean", x, axes=[0]) if self.chance(0.5) else self.cut(x, 0, 0, 1)
        return self.node("Add", x, shared)

    def mix_reversed(self, x):
        return self.cut(x, self.pick(0, 1, 1), -1, I64_MIN, -1)

    def mix_shifted(self, x):
        axis = self.pick(0, 1, 1)
        if self.chance(0.4):
            return self.node("Concat", self.cut(x, axis, 1), self.cut(x, axis, 0, 1), axis=axis)
        pads = [int(i == axis) for i in range(6)]
        if self.chance(0.5):
            return self.node("Pad", self.cut(x, axis, 0, -1), pads=pads)
        return self.cut(self.node("Pad", x, pads=pads), axis, 0, -1)

    def mix_appended(self, x):
        """The tokens are joined with others, and some of the result is kept."""
        both = self.node("Concat", *self.random.sample([x, self.pick("prompt", x)], 2), axis=1)
        both, length = self.linear(both), self.length(x, 1)
        limits = self.pick((i64([0]), length), (self.node("Neg", length), i64([I64_MAX])))
        return self.node("Slice", both, *limits, i64([1]))

    def mix_scrambled(self, x):
        turned = self.linear(self.node("Transpose", x, perm=[1, 0, 2]))
        turned = self.pick(turned, self.node("Transpose", x, perm=[0, 2, 1]))
        return self.node("Add", self.restored(turned, x), x)

    def mix_gram(self, x):
        pairs = self.node("MatMul", x, self.node("Transpose", x, perm=[0, 2, 1]))
        if self.chance(0.5):
            pairs = self.node(
                "Mul", pairs, self.node("Unsqueeze", self.real(x), axes=[self.pick(1, 2)])
            )
        return self.node("Tanh", self.node("MatMul", self.node("Div", pairs, f32(256)), x))

    def mix_in_a_branch(self, x):
        def branch(layer):
            start = len(self.nodes)
            result = onnx.ValueInfoProto(name=layer(x))
            nodes, self.nodes[start:] = self.nodes[start:], []
            return helper.make_graph(nodes, "branch", [], [result])

        def first_token(y):
            return self.node("Add", y, self.cut(self.row_linear(y), 1, 0, 1))

        is_long = self.node("Greater", self.size("x", 1), i64([4]))
        layers = self.random.sample([first_token, self.row_linear, self.mix_running_sum], 2)
        return self.node(
            "If", is_long, then_branch=branch(layers[0]), else_branch=branch(layers[1])
        )

    # These make [batch, WIDTH].

    def pool_plain(self, x):
        return self.node(self.pick("ReduceMean", "ReduceSum", "ReduceL2"), x, axes=[1], keepdims=0)

    def pool_masked(self, x):
        real = self.real(x)
        if self.chance(0.3):
            total = self.node("MatMul", self.node("Unsqueeze", real, axes=[1]), x)
            total = self.node("Squeeze", total, axes=[1])
        else:
            weights = self.node("Unsqueeze", real, axes=[2])
            if self.chance(0.5):
                weights = self.node("Expand", weights, self.node("Shape", x))
            total = self.node("ReduceSum", self.node("Mul", x, weights), axes=[1], keepdims=0)
        return self.node(
            "Div", total, self.node("Max", self.node("ReduceSum", real, axes=[1]), f32(1))
        )

    def pool_one_token(self, x):
        index = self.pick(0, 0, -1, 2)
        if self.chance(0.5):
            return self.node("Gather", x, i64(index), axis=1)
        return self.node("Squeeze", self.cut(x, 1, index, index + 1 or I64_MAX), axes=[1])

    def pool_last_real_token(self, x):
        """It is the last real one only if the padding is on the right."""
        counts = self.node("Cast", self.node("ReduceSum", self.real(x), axes=[1]), to=INT64)
        last = self.node("Sub", counts, i64(1))
        if self.opset >= 13 and self.chance(0.5):
            return self.node("GatherND", x, last, batch_dims=1)
        places = self.node("Expand", self.node("Unsqueeze", last, axes=[2]), i64([1, 1, WIDTH]))
        return self.node("Squeeze", self.node("GatherElements", x, places, axis=1), axes=[1])

    def layouts(self, x):
        """Return the tokens in some layout, with a letter for each axis; m merges b and s."""
        return self.pick(
            lambda: (self.node("Identity", x), "bsd"),
            lambda: (self.linear(x), "bsd"),
            lambda: (self.linear(self.node("Transpose", x, perm=[1, 0, 2])), "sbd"),
            lambda: (self.node("Transpose", x, perm=[0, 2, 1]), "bds"),
            lambda: (self.heads(x), "bhsd"),
            lambda: (self.linear(self.node("Reshape", x, i64([-1, WIDTH]))), "md"),
            lambda: (self.node("MatMul", x, self.matrix(WIDTH)), "bs"),
        )()

    def random_layers(self, count, mixing):
        rows, mixers = self.named("row_"), self.named("mix_")
        return [
            self.random.choice(mixers if self.chance(mixing) else [*rows, *[self.attend] * 3])
            for _ in range(count)
        ]
