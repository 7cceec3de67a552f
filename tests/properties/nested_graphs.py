"""Random graphs with subgraphs inside each other, and with constants that are shared."""

import math

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tests.properties.layered_graphs import LayeredGrowth
from tests.properties.random_graphs import REFERENCE, feed
from tests.support import f32, i64, session


def nested_graph(choices, steps):
    """`choices` is a `random.Random`."""
    return _NestedGrowth(choices, 0).grow(steps)


class _NestedGrowth(LayeredGrowth):
    OPSETS = (11, 13, 15, 18, 21)

    def __init__(self, choices, seed):
        super().__init__(choices, seed)
        self.depth, self.plain, self.drawn = 0, super().favourites(), {}

    def favourites(self):
        return [*self.plain, self.nested_if, self.nested_loop]

    def normal(self, *shape):
        """Often the same numbers as before, for constants to be equal."""
        if shape not in self.drawn or self.random.random() < 0.3:
            self.drawn[shape] = super().normal(*shape)
        return self.drawn[shape]

    def operand(self, value):
        """A constant is shared by name, stored again, or made by a node of the current graph."""
        if isinstance(value, str):
            return value
        tensor, form = numpy_helper.from_array(self.typed(value)), self.random.randrange(4)
        if form == 3:
            self.nodes.append(helper.make_node("Constant", [], [self.name()], value=tensor))
            return self.nodes[-1].output[0]
        for weight in self.weights if form < 2 else ():
            tensor.name = weight.name
            if tensor == weight:
                return weight.name
        return super().operand(value)

    def subgraph(self, inputs, fill, most=math.inf):
        """`fill` adds the nodes and returns the outputs. New constants may become its own.

        The nodes are tried before they move in, so that even a body that never runs is valid.
        No output may have more than `most` elements.
        """
        nodes, weights = len(self.nodes), len(self.weights)
        self.depth += 1
        try:
            outputs = [onnx.ValueInfoProto(name=name) for name in fill()]
        finally:
            self.depth -= 1
        trial = self.model({})
        trial.graph.output.extend(outputs)
        if any(array.size > most for array in session(trial).run(None, feed(REFERENCE))):
            raise ValueError("too large")
        weights = self.pick(weights, len(self.weights))
        graph = helper.make_graph(
            self.nodes[nodes:], self.name(), inputs, outputs, self.weights[weights:]
        )
        del self.nodes[nodes:], self.weights[weights:]
        return graph

    def inner(self, x, shape):
        """A step inside a subgraph: any move, or a further subgraph."""
        if self.depth < 3 and self.random.random() < 0.4:
            return self.pick(self.nested_if, self.nested_loop)(x, shape)
        return self.pick(self.move_unary, self.move_binary, *self.plain)(x, shape)

    def condition(self, x):
        """Known from the start, from a size, or only from the data."""
        form = self.random.randrange(4)
        if form == 0:
            return np.array(self.pick(True, False))
        if form == 1:  # of an input, since rounding could tip a computed value over
            return self.node("Less", self.node("ReduceSum", "fixed", keepdims=0), f32(0))
        size = self.any_size() if form == 2 else self.node("Size", x)
        return self.node(self.pick("Equal", "Less"), size, i64(self.pick(0, 1, 4, 6)))

    def nested_if(self, x, shape):
        condition = self.condition(x)
        branches = {
            key: self.subgraph([], lambda: [self.inner(x, shape)])
            for key in ("then_branch", "else_branch")
        }
        return self.node("If", condition, **branches)

    def nested_loop(self, x, shape):
        """The carried value may change its shape from trip to trip, and there may be no trip."""
        trip, going, carried = (self.name() for _ in range(3))
        inputs = [
            helper.make_tensor_value_info(trip, TensorProto.INT64, []),
            helper.make_tensor_value_info(going, TensorProto.BOOL, []),
            helper.make_tensor_value_info(carried, TensorProto.FLOAT, None),
        ]

        def fill():
            result = self.inner(self.pick(carried, carried, x), shape)
            counter = self.node("Cast", trip, to=TensorProto.FLOAT)
            if self.random.random() < 0.5:
                result = self.node("Add", result, self.pick(counter, x, carried))
            goes_on = self.pick(self.node("Identity", going), self.node("Less", trip, i64(1)))
            return goes_on, result, self.node("Identity", self.pick(counter, x))

        trips = i64(self.pick(2, 1, 0, 3))
        if self.random.random() < 0.3:
            trips = self.node("Gather", self.node("Shape", "x"), i64(0))
        going_at_first = np.array(self.pick(True, True, True, False))
        mark = len(self.nodes)
        for info, first in zip(inputs, (i64(0), np.array(True), x), strict=True):
            self.nodes.append(helper.make_node("Identity", [self.operand(first)], [info.name]))
        # What grows faster than this would fill the memory after the trips of nested loops.
        body = self.subgraph(inputs, fill, most=4 * max(math.prod(shape), 1))
        del self.nodes[mark:]  # they stood in for the body's inputs during its trial
        last, stacked = self.node("Loop", trips, going_at_first, x, outputs=2, body=body)
        return self.pick(last, last, self.node("Reshape", stacked, i64([-1])))
