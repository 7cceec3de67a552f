"""Sequences whose elements are known. Each is first brought into the form SequenceConstruct."""

from typing import Any

from onnx import TensorProto

from onnxopt.ir import Node, Value
from onnxopt.rewrite.builder import Builder
from onnxopt.rewrite.matching import axis_of, integer, sole_user, source
from onnxopt.rewrite.rules import rule

_EDITS = ("SequenceErase", "SequenceInsert")


def _elements(sequence: Value) -> list[Value] | None:
    node = source(sequence, "SequenceConstruct", "SequenceEmpty")
    return None if node is None else node.operands()


def _position(node: Node, operand: int, default: int, valid: range) -> int | None:
    given = node.input(operand)
    position = default if given is None else integer(given)
    return position if position is not None and position in valid else None


@rule("SequenceAt", exact=True)
def pick_from_sequence(node: Node, graph: Builder) -> Value | None:
    """SequenceAt(SequenceConstruct(x, y), 1) = y"""
    elements = _elements(node.operand(0)) or []
    position = _position(node, 1, 0, range(-len(elements), len(elements)))
    return None if position is None else elements[position]


@rule("SequenceLength", exact=True)
def count_sequence(node: Node, graph: Builder) -> Value | None:
    """SequenceLength(SequenceConstruct(x, y)) = 2"""
    elements = _elements(node.operand(0))
    return None if elements is None else graph.constant(len(elements), TensorProto.INT64)


@rule(*_EDITS, exact=True)
def edit_sequence(node: Node, graph: Builder) -> dict[Value, Value] | None:
    """SequenceInsert(SequenceConstruct(x), y) = SequenceConstruct(x, y); SequenceErase alike"""
    # A chain of edits is done in one go from its start, which keeps a long one linear.
    elements, last = _elements(node.operand(0)), None
    edit: Node | None = node
    while elements is not None and edit is not None and _apply_edit(edit, elements):
        last, edit = edit, sole_user(edit.output, *_EDITS)
    if last is None or not elements:
        return None
    graph.before = last
    return {last.output: graph.SequenceConstruct(*elements)}


def _apply_edit(node: Node, elements: list[Value]) -> bool:
    count, inserting = len(elements), node.op == "SequenceInsert"
    valid = range(-count, count + inserting)
    position = _position(node, 1 + inserting, count - 1 + inserting, valid)
    if position is not None and inserting:
        elements.insert(position, node.operand(1))
    elif position is not None:
        del elements[position]
    return position is not None


@rule("ConcatFromSequence", exact=True)
def concat_sequence(node: Node, graph: Builder) -> Value | None:
    """ConcatFromSequence(SequenceConstruct(x, y)) = Concat(x, y)"""
    elements = _elements(node.operand(0))
    # With a new axis each element would need a node of its own.
    if not elements or (node.get("new_axis", 0) and len(elements) > 1):
        return None
    if node.get("new_axis", 0):
        return graph.Unsqueeze(elements[0], axes=[node.get("axis")])
    return graph.Concat(*elements, axis=node.get("axis"))


@rule("SplitToSequence", exact=True)
def split_to_tensors(node: Node, graph: Builder) -> Value | None:
    """SplitToSequence(x) = SequenceConstruct(Split(x)) where the parts are only picked or joined"""
    x, split, readers = node.operand(0), node.input(1), node.output.users()
    axis = axis_of(node, x)
    if axis is None or not all(map(_will_resolve, readers)):
        return None
    if split is not None and split.shape and isinstance(count := split.shape[0], int):
        sizes = None if split.const is None else split.const.numpy().tolist()
        if sizes is None and (graph.opset < 13 or split.dtype != TensorProto.INT64):
            return None
        arguments: dict[str, Any] = {"results": count, "split": sizes or split}
    else:
        each, size = 1 if split is None else integer(split), x.shape and x.shape[axis]
        if each is None or each < 1 or not isinstance(size, int) or size > 1024 * each:
            return None
        sizes = [min(each, size - start) for start in range(0, size, each)]
        arguments = {"results": len(sizes), "split": sizes}
    # Runtimes differ on what keepdims=0 means beside a `split`.
    if not arguments["results"] or (split is not None and not node.get("keepdims", 1)):
        return None
    parts = graph.node("Split", x, axis=axis, **arguments).results()
    if not node.get("keepdims", 1):
        if any(reader.op == "ConcatFromSequence" for reader in readers):
            return None
        parts = [graph.Squeeze(part, axes=[axis]) for part in parts]
    return graph.SequenceConstruct(*parts)


def _will_resolve(reader: Node) -> bool:
    if reader.frozen:
        return False
    if reader.op == "SequenceAt":
        return integer(reader.operand(1)) is not None
    joins = reader.op == "ConcatFromSequence" and not reader.get("new_axis", 0)
    return joins or reader.op == "SequenceLength"
