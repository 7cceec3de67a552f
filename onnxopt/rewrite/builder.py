"""Adds nodes in front of the one being rewritten, and hides the differences between opsets."""

from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from typing import Any

import numpy as np
from onnx import AttributeProto, FunctionProto, helper

from onnxopt.analysis.inference import Inference
from onnxopt.ir import Node, Tensor, Value, traits
from onnxopt.ir.arguments import operand_names
from onnxopt.ir.constants import constant_of
from onnxopt.ir.importer import import_body
from onnxopt.ir.tensor import dtype_name, numpy_dtype
from onnxopt.ops.facts import Fact, fact_of, record
from onnxopt.passes.context import Context

Operand = Value | None


class Builder:
    """`graph.Transpose(x, perm=[1, 0])` adds a node and returns its result, shape inferred.

    An argument such as `axes` is always a keyword, and becomes an operand where the opset wants
    one. Whatever is built and then not used is removed again.
    """

    def __init__(self, root: Node, context: Context) -> None:
        self.root, self.context, self.graph = root, context, root.graph
        self.before = root
        self.nodes: list[Node] = []
        self._constants: list[Value] = []

    @property
    def opset(self) -> int:
        return self.graph.opset

    @property
    def is_empty(self) -> bool:
        return not self.nodes and not self._constants

    @property
    def is_allowed(self) -> bool:
        """Whether the opset has each new op for its dtypes, and the target avoids none of them.

        The root may be rebuilt as what it is.
        """
        target = self.context.target
        if not all(map(_takes_its_dtypes, self.nodes)):
            return False
        if not target.avoid_ops:
            return True
        inner = [n for node in self.nodes for graph in node.nested() for n in graph.nodes()]
        avoided = [node.op for node in (*self.nodes, *inner) if target.avoids(node.op)]
        return avoided in ([], [self.root.op])

    def __getattr__(self, op: str) -> Callable[..., Value]:
        if not op[0].isupper():
            raise AttributeError(op)
        return partial(self._single, op)

    def _single(self, op: str, *inputs: Operand, **arguments: Any) -> Value:
        return self.node(op, *inputs, **arguments).output

    def node(
        self,
        op: str,
        *inputs: Operand,
        results: int = 1,
        like: Node | None = None,
        **arguments: Any,
    ) -> Node:
        """`like` lends its name, notes and attributes; a keyword of None removes an attribute."""
        operands = list(inputs)
        for position, name in enumerate(operand_names(op, self.opset), 1):
            if (given := arguments.pop(name, None)) is not None:
                operands += [None] * (position + 1 - len(operands))
                operands[position] = self._as_operand(given, operands[0])
        while operands and operands[-1] is None:
            operands.pop()
        attributes = [] if like is None else list(like.proto.attribute)
        attributes = [attribute for attribute in attributes if attribute.name not in arguments]
        attributes += [helper.make_attribute(k, v) for k, v in arguments.items() if v is not None]
        node = self._add(op, operands, results, attributes)
        if like is not None:
            node.inherit_notes(like)
        return node

    def expand(self, function: FunctionProto, *operands: Operand) -> Value:
        """Add the body of a function of one output, which is written for this opset."""
        call = self.graph.add_node("Identity", operands, [self._hint(function.name)], self.before)
        body = import_body(function, call)
        for graph in body.scopes():
            for node in graph.nodes():
                if node.op == "Constant" and (tensor := constant_of(node.output)):
                    graph.make_constant(node.output, tensor)
                    graph.remove(node)
        self._constants += body.initializers
        nodes, (result,) = body.nodes(), body.outputs
        self.graph.splice(body, call)
        self.nodes += nodes
        for node in nodes:
            Inference().node(node)
        return result

    def _add(
        self, op: str, operands: list[Operand], results: int, attributes: Iterable[AttributeProto]
    ) -> Node:
        names = [self._hint(op.rpartition("::")[2])] * results
        node = self.graph.add_node(op, operands, names, self.before, attributes)
        self.nodes.append(node)
        Inference().node(node)
        return node

    def _as_operand(self, given: Any, data: Operand) -> Value:
        if isinstance(given, Value):
            return given
        if isinstance(given, list | tuple):
            return self.integers(given)
        assert data is not None
        return self.constant(given, data.dtype)

    def _hint(self, suffix: str) -> str:
        return f"{self.root.results()[0].name}/{suffix}"

    def integers(self, values: Any) -> Value:
        return self.store(Tensor.from_array(np.array(values, np.int64), self.graph.model.vault))

    def constant(self, values: Any, dtype: int, hint: str = "") -> Value:
        array = np.asarray(values, numpy_dtype(dtype))
        return self.store(Tensor.from_array(array, self.graph.model.vault), hint)

    def store(self, tensor: Tensor, hint: str = "") -> Value:
        self._constants.append(self.graph.add_constant(tensor, hint or self._hint("constant")))
        return self._constants[-1]

    def discard(self) -> None:
        """Remove what was built and is not used."""
        for node in reversed(self.nodes):
            if not node.is_removed and not any(value.uses for value in node.results()):
                node.graph.remove(node)
        for value in self._constants:
            if not value.uses and value in value.graph.initializers:
                value.graph.drop_initializer(value)

    def commit(self, replacements: Mapping[Value, Value]) -> list[Value]:
        """Redirect the uses, and remove what is then unused. Returns values that lost a use."""
        built = {*self._constants, *(value for node in self.nodes for value in node.results())}
        for old, new in replacements.items():
            self.graph.replace(old, new)
        self.discard()
        relieved = prune(list(replacements))
        for old, new in replacements.items():
            if new in built and old.producer is not None and old.producer.is_removed:
                built.remove(new)
                _succeed(old, new)
        return relieved


def _takes_its_dtypes(node: Node) -> bool:
    if "::" in node.op:
        return True
    allowed = _operand_types(node.op, node.graph.opset)
    return allowed is not None and all(
        f"tensor({dtype_name(value.dtype)})" in allowed[min(position, len(allowed) - 1)]
        for position, value in enumerate(node.inputs)
        if value is not None and value.dtype
    )


@cache
def _operand_types(op: str, opset: int) -> list[set[str]] | None:
    schema = traits.find_schema(op, opset)
    return None if schema is None else [set(formal.types) for formal in schema.inputs]


def _succeed(old: Value, new: Value) -> None:
    """The new value is the old one by other means, so it takes its name and what is known of it."""
    if new.graph is old.graph:
        new.name, new.info = old.name, old.info
    if new.producer is not None and old.producer is not None:
        if not new.producer.proto.name:
            new.producer.inherit_notes(old.producer)
        if old.shape is not None:  # later shapes are written in its symbols
            record(new, Fact(old.dtype or new.dtype, *fact_of(old)[1:]))


def prune(values: list[Value]) -> list[Value]:
    """Remove the sources of the unused values, and so on up. Returns those still used."""
    used = []
    while values:
        value = values.pop()
        node = value.producer
        if value.uses:
            used.append(value)
        elif node is None:
            if value.const is not None and value in value.graph.initializers:
                value.graph.drop_initializer(value)
        elif is_prunable(node) and not any(result.uses for result in node.results()):
            values += node.operands()
            node.graph.remove(node)
    return used


def is_prunable(node: Node) -> bool:
    known = traits.schema(node) is not None or traits.is_jagged(node)
    return known and not node.is_removed and not node.subgraphs
