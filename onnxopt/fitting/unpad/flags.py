"""Build the nodes that decide at run time which tokens must be computed.

Flags are floats of 0 and 1 with the shape [batch, length], since all opsets have the ops for those.
"""

from collections.abc import Hashable
from functools import reduce

from onnx import TensorProto

from onnxopt.analysis.demand import Part, Site, complete, exact_shape
from onnxopt.fitting.unpad.polarity import HIDDEN
from onnxopt.fitting.unpad.readers import Attending, Picking, Readers
from onnxopt.fitting.unpad.tokens import Tokens, is_batch_first
from onnxopt.ir import Value, dims
from onnxopt.ir.dims import Dim, Shape
from onnxopt.ops.sizes import evaluated, size_along, vector
from onnxopt.rewrite.builder import Builder

FLOAT, INT64, BOOL = TensorProto.FLOAT, TensorProto.INT64, TensorProto.BOOL


class Flags:
    """`real` marks the real tokens, and `needed` adds the padding that one of them depends on."""

    def __init__(self, graph: Builder, tokens: Tokens, readers: Readers) -> None:
        self._graph, self._tokens, self._readers = graph, tokens, readers
        self._sizes: dict[Dim, Value] = {}
        self.real = self._real()
        needed = reduce(graph.Max, map(self._picked, readers.pickings), self.real)
        self._needed, self._padding = needed, graph.Sub(self._number(1), needed)
        leaks = [self._attended(attending) for attending in self._distinct()]
        for weights, part, hiding, _ in readers.weightings:
            shown = graph.Cast(weights, to=BOOL)
            leaks.append(self._leak(graph.Not(shown) if hiding else shown, weights, part))
        # A sequence in which a token reads padding is computed whole.
        self.needed = reduce(graph.Max, leaks, needed)

    def size(self, size: Dim) -> Value:
        """Return a loose size as a vector of one element."""
        graph = self._graph
        if isinstance(size, int):
            return graph.integers([size])
        if size not in self._sizes and size in self._tokens.holders:
            self._sizes[size] = self._broadcast(self._tokens.holders[size])
        elif size not in self._sizes:
            self._sizes[size] = evaluated(graph, size, self.size)
        return self._sizes[size]

    def _broadcast(self, holders: dict[Dim, tuple[Value, int]]) -> Value:
        """Return the size that results from broadcasting the axes that a loose size stands for."""
        graph, ((total, first), *others) = self._graph, holders.items()
        size = size_along(graph, *first)
        for exact, holder in others:
            if (wider := dims.broadcast(total, exact)) != total:
                is_one = graph.Equal(size, graph.integers([1]))
                total, size = wider, graph.Where(is_one, size_along(graph, *holder), size)
        return size

    def fitted(self, flags: Value, part: Part, fill: float = 1) -> Value:
        """Return the flags for a sequence of another length, which ends where the mask ends."""
        fitted = self._last(flags, self.size(part[-1].size), fill)
        if len(part) == 1:
            return fitted
        return self._graph.Expand(fitted, vector(self._graph, self.size(part[0].size), 1))

    def spread(self, flags: Value, part: Part, shape: Shape) -> Value:
        """Lay out a [batch, length] tensor so that it broadcasts against a part of that shape."""
        graph, used = self._graph, {site.axis for site in part}
        if not is_batch_first(part):
            flags = graph.Transpose(flags)
        if len(used) == 1:
            flags = graph.Reshape(flags, shape=[-1])
        if len(used) == len(part):
            for axis, site in enumerate(sorted(part, key=lambda site: site.axis)):
                flags = self._repeated(flags, axis, site, shape[site.axis])
        others = [axis for axis in range(len(shape)) if axis not in used]
        return graph.Unsqueeze(flags, axes=others) if others else flags

    def numbers(self, value: Value) -> Value:
        """Number the places on the first two axes. A Reshape to those would misread a size of 0."""
        graph = self._graph
        rows, length = (graph.Gather(graph.Shape(value), graph.integers(axis)) for axis in (0, 1))
        starts = graph.Unsqueeze(graph.Mul(self._range(rows), length), axes=[1])
        return graph.Add(starts, self._range(length))

    def _repeated(self, flags: Value, axis: int, site: Site, whole: Dim) -> Value:
        """Repeat the flags along an axis that has a fixed number, such as the heads, in it."""
        graph = self._graph
        if (times := dims.quotient(whole, site.size)) == 1:
            return flags
        count = graph.Squeeze(size_along(graph, flags, axis), axes=[0])
        indices = self._range(graph.Mul(count, graph.integers(times)))
        indices = graph.Mod(graph.Div(indices, graph.integers(site.inner)), count)
        return graph.Gather(flags, indices, axis=axis)

    def _real(self) -> Value:
        """Flag the real tokens. All count as real if the mask has an unexpected shape."""
        graph, tokens = self._graph, self._tokens
        real = graph.Cast(graph.Cast(tokens.mask, to=BOOL), to=FLOAT)
        supposed = (tokens.parts[value][0] for value in tokens.supposed)
        for sizes in dict.fromkeys(tuple(site.size for site in part) for part in supposed):
            if not all(map(tokens.has_size, sizes)):
                return graph.Max(real, self._number(1))
            wanted = vector(graph, *[1] * (2 - len(sizes)), *map(self.size, sizes))
            excess = graph.Sub(wanted, graph.Shape(real))
            misfit = graph.ReduceMax(graph.Cast(graph.Cast(excess, to=BOOL), to=FLOAT))
            real = graph.Pad(graph.Max(real, misfit), pads=vector(graph, 0, 0, excess), value=1)
        return real

    def _picked(self, picking: Picking) -> Value:
        """Run the node on the tokens' numbers, to see which ones it picks."""
        graph, (node, part, axes) = self._graph, picking
        shape, real = self._tokens.sizes.shape(node.operand(0)), self.fitted(self.real, part)
        places = self.numbers(real)
        numbers = self.spread(places, part, shape)
        if others := {*axes} - {site.axis for site in part}:
            sizes = (self.size(size) if i in others else 1 for i, size in enumerate(shape))
            numbers = graph.Expand(numbers, vector(graph, *sizes))
        picks = graph.node(node.op, numbers, *node.inputs[1:], like=node).output
        picks = graph.Reshape(picks, shape=[-1])
        ones = graph.Expand(self._number(1), graph.Shape(picks))
        marked = graph.ScatterElements(graph.Reshape(real, shape=[-1]), picks, ones)
        return self._last(graph.Gather(marked, places), size_along(graph, self.real, 1), 0)

    def _distinct(self) -> list[Attending]:
        """Return one of each kind of attention. The layers of a model mostly share their mask."""
        late, found = self._tokens.late, dict[Hashable, Attending]()
        for x in self._readers.attendings.values():
            steps = [(n.op, *(v not in late and v for v in n.inputs)) for n in x.steps]
            shape = self._tokens.sizes.shape(x.frame)
            key = (*steps,) or x.counts or x.frame, x.keys, self._queries(x), shape
            found.setdefault(key, x)
        return list(found.values())

    def _queries(self, attending: Attending) -> Part | None:
        """Return where the queries are, if only the needed ones count."""
        frame, keys, _, node, counts = attending
        parts = self._readers.demand.parts(frame)
        if node.op != "Softmax":
            steps = (found for step, found in self._readers.steps if step is node and not counts)
            at = node.inputs.index(frame, 3 * (not counts))
            parts = [part for found in steps if (part := complete(found.operands.get(at)))]
        others = (part for part in parts if part[-1].axis != keys[-1].axis)
        return next((part for part in others if self._tokens.can_spread(frame, part)), None)

    def _attended(self, attending: Attending) -> Value:
        graph, (frame, keys, steps, _, counts) = self._graph, attending
        bias = frame if counts is None else self._below(counts, frame, keys)
        for index, step in enumerate(steps):
            (scores,) = (value for value in step.operands() if value in self._tokens.late)
            if index == 0:
                zero = graph.constant(0, scores.dtype)
                bias = graph.Reshape(zero, shape=[1] * len(exact_shape(frame)))
            operands = (bias if x is scores else x for x in step.inputs)
            bias = graph.node(step.op, *operands, like=step).output
        if bias.dtype == TensorProto.INT32:
            bias = graph.Greater(bias, graph.constant(0, bias.dtype))
        if bias.dtype == BOOL:
            bias = graph.Where(bias, self._number(0), self._number(-2 * HIDDEN))
        bias = graph.Cast(bias, to=FLOAT)
        gap = graph.Sub(graph.ReduceMax(bias, axes=[keys[-1].axis]), bias)
        shown = graph.Not(graph.Greater(gap, self._number(HIDDEN)))  # also where all are hidden
        return self._leak(shown, frame, keys, self._queries(attending))

    def _below(self, counts: Value, frame: Value, keys: Part) -> Value:
        """Return a mask that shows the first `counts` keys of each sequence in the frame."""
        graph, rank, axis = self._graph, len(exact_shape(frame)), keys[-1].axis
        places = self._range(graph.Squeeze(self.size(keys[-1].size), axes=[0]))
        places = graph.Unsqueeze(places, axes=[*range(1, rank - axis)])
        counts = graph.Unsqueeze(graph.Cast(counts, to=INT64), axes=[*range(1, rank)])
        return graph.Less(places, counts)

    def _leak(self, shown: Value, frame: Value, keys: Part, queries: Part | None = None) -> Value:
        """Return a flag for each sequence, which says whether a needed query is shown padding."""
        graph, shape = self._graph, self._tokens.sizes.shape(frame)
        read = graph.Cast(shown, to=FLOAT)
        read = graph.Mul(read, self.spread(self.fitted(self._padding, keys, 0), keys, shape))
        if queries is not None:
            read = graph.Mul(read, self.spread(self.fitted(self._needed, queries), queries, shape))
        batch = keys[0] if len(keys) == 2 else None
        if others := [axis for axis in range(len(shape)) if batch is None or axis != batch.axis]:
            read = graph.ReduceMax(read, axes=others, keepdims=0)
        if batch is not None and shape[batch.axis] != batch.size:
            outer = dims.quotient(shape[batch.axis], batch.size * batch.inner)
            read = graph.Reshape(read, shape=[outer, -1, batch.inner])
            read = graph.ReduceMax(read, axes=[0, 2], keepdims=0)
        return graph.Reshape(read, shape=[-1, 1])

    def _last(self, flags: Value, length: Value, fill: float) -> Value:
        """Return the last `length` columns, with `fill` in front of them if there are too few."""
        graph = self._graph
        pads = vector(graph, 0, graph.Sub(length, size_along(graph, flags, 1)), 0, 0)
        return graph.Pad(flags, pads=pads, value=fill)

    def _range(self, count: Value) -> Value:
        return self._graph.Range(self._graph.integers(0), count, self._graph.integers(1))

    def _number(self, number: float) -> Value:
        return self._graph.constant(number, FLOAT)
