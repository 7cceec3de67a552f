"""Add nodes in front of the one being rewritten, and hide the differences between opsets."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import numpy as np
from onnx import AttributeProto, FunctionProto, helper

from onnxopt.analysis.inference import Inference
from onnxopt.common.errors import InputError
from onnxopt.ir import Graph, Node, Tensor, Value
from onnxopt.ir.arguments import operand_names
from onnxopt.ir.constants import constant_of
from onnxopt.ir.importer import import_body
from onnxopt.ir.schemas import attribute_types, check_signature, find_schema
from onnxopt.ir.tensor import dtype_name, numpy_dtype
from onnxopt.jagged.schemas import BATCHED_BAG_OP, JAGGED_OPS
from onnxopt.ops.microsoft import signatures as microsoft
from onnxopt.rewrite.replacing import replace_values
from onnxopt.rewrite.target import Target
from onnxopt.rewrite.trace import Refusal

Operand = Value | None

NEEDS_CUSTOM_OPS = "needs --custom-ops"


class Builder:
    """`graph.Transpose(x, perm=[1, 0])` adds a node and returns its result, shape inferred.

    An argument such as `axes` is always a keyword, and becomes an operand where the opset wants
    one. Whatever is built and then not used is removed again. Building what `can_emit` denies
    makes the rewrite a non-match, or raises ValueError if the opset has no such op at all.
    """

    def __init__(self, root: Node, target: Target) -> None:
        self.root, self.target, self.graph = root, target, root.graph
        self.before = root
        self.nodes: list[Node] = []
        self.moved: list[Node] = []  # out of a branch of the root
        self.refusal: Refusal | None = None  # the latest
        self.is_allowed = True
        self.prefix = ""  # of the new values' names, in place of the name of the root's result
        self.constants: list[Value] = []
        self._has_rebuilt_root = False

    @property
    def opset(self) -> int:
        return self.graph.opset

    @property
    def is_untouched(self) -> bool:
        return not (self.nodes or self.constants or self.refusal) and self.before is self.root

    def can_emit(self, op: str, *dtypes: int) -> bool:
        """Return whether the opset and the target have `op`, for operands of these dtypes."""
        reason = self._schema_objection(op, dtypes) or self._target_objection(op, dtypes)
        if reason is not None:
            self.refusal = Refusal(op, reason)
        return reason is None

    def _schema_objection(self, op: str, dtypes: tuple[int, ...]) -> str | None:
        if "::" in op or op in microsoft.KNOWN.ops:
            return None
        if (allowed := _operand_types(op, self.opset)) is None:
            return f"is not in opset {self.opset}"
        for position, dtype in enumerate(dtypes if allowed else ()):
            if dtype and dtype_name(dtype) not in allowed[min(position, len(allowed) - 1)]:
                return f"takes no {dtype_name(dtype)} at opset {self.opset}"
        return None

    def _target_objection(self, op: str, dtypes: tuple[int, ...]) -> str | None:
        target = self.target
        if target.avoids(op):
            return "is among --avoid-ops"
        # The batched bag only ever replaces our other ops.
        if op in JAGGED_OPS and op != BATCHED_BAG_OP and not target.custom_ops:
            return NEEDS_CUSTOM_OPS
        if op in target.opt_in_ops and target.opset is None:
            return "needs --opset"
        if dtypes and dtypes[0] and dtypes[0] not in target.kernel_dtypes.get(op, dtypes):
            return f"has no kernel for {dtype_name(dtypes[0])}"
        return None

    def _check_op(self, node: Node, like: Node | None = None) -> None:
        """Refuse the rewrite if the opset or the target lacks a new node's op.

        The target need not have the op of the root, or of a node that is copied and not avoided.
        """
        dtypes = tuple(value.dtype if value else 0 for value in node.inputs)
        reason = self._schema_objection(node.op, dtypes)
        if node.op == self.root.op and not self._has_rebuilt_root:
            self._has_rebuilt_root = True
        elif like is None or like.op != node.op or self.target.avoids(node.op):
            reason = reason or self._target_objection(node.op, dtypes)
        if reason is not None:
            self.refusal, self.is_allowed = Refusal(node.op, reason), False

    def _check_rank(self, node: Node) -> None:
        """Refuse the rewrite if a new node passes --max-rank, and the root did not."""
        if (limit := self.target.max_rank) is not None and _rank(node) > limit >= _rank(self.root):
            self.refusal, self.is_allowed = Refusal(node.op, "passes --max-rank"), False

    def __getattr__(self, op: str) -> Callable[..., Value]:
        if not op[0].isupper():
            raise AttributeError(f"the builder has no {op!r}")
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
        """Add a node. `like` lends its name, notes and attributes; None removes an attribute."""
        if not all(operand is None or isinstance(operand, Value) for operand in inputs):
            raise TypeError(f"{op} takes values; make one of a number with graph.constant")
        operands = list(inputs)
        for position, name in enumerate(operand_names(op, self.opset), 1):
            if (given := arguments.pop(name, None)) is not None:
                operands += [None] * (position + 1 - len(operands))
                operands[position] = self._as_operand(name, given, operands[0])
        # onnxruntime aborts on some of its own ops unless their last operands are at least blank.
        is_foreign_copy = like is not None and like.op == op and op in microsoft.KNOWN.ops
        while operands and operands[-1] is None and not is_foreign_copy:
            operands.pop()
        attributes = [] if like is None else list(like.proto.attribute)
        attributes = [attribute for attribute in attributes if attribute.name not in arguments]
        given = {name: x for name, x in arguments.items() if x is not None}
        types = attribute_types(op, self.opset)
        attributes += [
            helper.make_attribute(name, float(x) if types.get(name) == AttributeProto.FLOAT else x)
            for name, x in given.items()
        ]
        self.before = self.before.within(self.graph) or self.before
        names = [self._hint(op.rpartition("::")[2])] * results
        node = self.graph.add_node(op, operands, names, self.before, attributes)
        if like is not None and is_foreign_copy and len(like.outputs) == results:
            node.outputs = [
                old and new for old, new in zip(like.outputs, node.outputs, strict=True)
            ]
        self.nodes.append(node)
        if "::" not in op and op not in microsoft.KNOWN.ops:
            _check_against_schema(node, given)
        self._check_op(node, like)
        Inference(supposing=True).node(node)
        self._check_rank(node)
        if like is not None:
            node.inherit_notes(like)
        return node

    def expand(self, function: FunctionProto, *operands: Operand) -> Value:
        """Add the body of a function of one output, which is written for this opset."""
        call = self.graph.add_node("Identity", operands, [self._hint(function.name)], self.before)
        body = import_body(function, call)
        for node in body.all_nodes():
            if node.op == "Constant" and (tensor := constant_of(node.output)):
                node.graph.make_constant(node.output, tensor)
                node.graph.remove(node)
        self.constants += body.initializers
        nodes, every, (result,) = body.nodes(), body.all_nodes(), body.outputs
        self.graph.splice(body, call)
        self.nodes += nodes
        for node in nodes:
            Inference(supposing=True).node(node)
        for node in every:
            self._check_op(node)
            self._check_rank(node)
        return result

    def inline(self, branch: Graph) -> list[Value]:
        """Move a branch of the root in front of it, for good. Returns the branch's results."""
        self.moved += branch.nodes()
        self.constants += branch.initializers
        return self.graph.hoist(branch, self.root)

    def _as_operand(self, name: str, given: Any, data: Operand) -> Value:
        if isinstance(given, Value):
            return given
        if name in ("min", "max", "value") and data is not None:
            return self.constant(given, data.dtype)
        return self.integers(np.ravel(given))

    def _hint(self, suffix: str) -> str:
        return f"{self.prefix or next(filter(None, self.root.outputs)).name}/{suffix}"

    def integers(self, values: Any) -> Value:
        """Add an int64 constant."""
        return self.store(Tensor.from_array(np.array(values, np.int64), self.graph.model.vault))

    def constant(self, values: Any, dtype: int, hint: str = "") -> Value:
        """Add a constant of an ONNX dtype, from a number, a list or an array."""
        if dtype not in helper.get_all_tensor_dtypes():
            raise ValueError(f"a constant needs an ONNX dtype, not {dtype!r}; 0 means unknown")
        array = np.asarray(values, numpy_dtype(dtype))
        return self.store(Tensor.from_array(array, self.graph.model.vault), hint)

    def store(self, tensor: Tensor, hint: str = "") -> Value:
        self.constants.append(self.graph.add_constant(tensor, hint or self._hint("constant")))
        return self.constants[-1]

    def discard(self) -> None:
        """Remove what was built and is not used."""
        for node in reversed(self.nodes):
            if not node.is_removed and not node.is_used:
                node.graph.remove(node)
        for value in self.constants:
            if not value.uses and value in value.graph.initializers:
                value.graph.drop_initializer(value)

    def commit(self, replacements: Mapping[Value, Value], name: str) -> list[Value]:
        """Make the rewrite that is called `name`. Returns the values that have lost a use."""
        nodes = [*self.nodes, *self.moved]
        return replace_values(replacements, self.root, nodes, self.constants, self.discard, name)


def _rank(node: Node) -> int:
    return max((len(v.shape or ()) for v in (*node.operands(), *node.results())), default=0)


def _check_against_schema(node: Node, arguments: Mapping[str, Any]) -> None:
    op, opset = node.op, node.graph.opset
    if find_schema(op, opset) is None:
        raise ValueError(f"opset {opset} has no {op}; ask graph.can_emit({op!r}) first")
    if unknown := arguments.keys() - attribute_types(op, opset).keys():
        raise ValueError(f"{op} has no attribute {min(unknown)!r} at opset {opset}")
    try:
        check_signature(node, node.proto.attribute)
    except InputError as error:
        raise ValueError(error) from None


@cache
def _operand_types(op: str, opset: int) -> list[set[str]] | None:
    if (schema := find_schema(op, opset)) is None:
        return None
    return [{kind[len("tensor(") : -1] for kind in formal.types} for formal in schema.inputs]
