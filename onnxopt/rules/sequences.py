"""Resolve sequences whose elements are known, by way of the form SequenceConstruct."""

from typing import Any, cast

from onnx import TensorProto

from onnxopt.ir import Node, Value
from onnxopt.rewrite.builder import Builder
from onnxopt.rewrite.matching import axis_of, integer, sole_user, source
from onnxopt.rewrite.rules import rule
from onnxopt.rules.joins import MOST_UNREAD_PARTS

_EDITS = ("SequenceErase", "SequenceInsert")
_SHORT = 32  # elements, which may be listed again for each edit


def _elements(sequence: Value) -> list[Value] | None:
    """Return the operands of the node that constructs `sequence`. The list is that node's own."""
    node = source(sequence, "SequenceConstruct", "SequenceEmpty")
    return None if node is None else cast(list[Value], node.inputs)


def _position(node: Node, operand: int, default: int, valid: range) -> int | None:
    given = node.input(operand)
    position = default if given is None else integer(given)
    return position if position is not None and position in valid else None


def _picked(node: Node, elements: list[Value]) -> Value | None:
    position = _position(node, 1, 0, range(-len(elements), len(elements)))
    return None if position is None else elements[position]


@rule("SequenceAt", exact=True)
def pick_from_sequence(node: Node, graph: Builder) -> Value | None:
    """SequenceAt(SequenceConstruct(x, y), 1) = y"""
    return _picked(node, _elements(node.operand(0)) or [])


@rule("SequenceLength", exact=True)
def count_sequence(node: Node, graph: Builder) -> Value | None:
    """SequenceLength(SequenceConstruct(x, y)) = 2"""
    elements = _elements(node.operand(0))
    return None if elements is None else graph.constant(len(elements), TensorProto.INT64)


@rule(*_EDITS, exact=True)
def edit_sequence(node: Node, graph: Builder) -> dict[Value, Value] | None:
    """SequenceInsert(SequenceConstruct(x), y) = SequenceConstruct(x, y); SequenceErase alike"""
    if (start := _elements(node.operand(0))) is None:
        return None
    # A chain of edits is done in one go from its start, which keeps a long one linear.
    elements, last, count = list(start), None, 0
    edit: Node | None = node
    while edit is not None and _apply_edit(edit, elements):
        last, edit, count = edit, sole_user(edit.output, *_EDITS), count + 1
    if last is None:
        return None
    # A long list is written again only in place of itself, or of about as many edits.
    is_final = len(node.operand(0).uses) == 1 and _next_edit(last) is None
    if not elements or not (is_final or len(elements) <= _SHORT + 2 * count):
        return _answer_readers(node, list(start), graph)
    graph.before = last
    return {last.output: graph.SequenceConstruct(*elements)}


def _next_edit(edit: Node) -> Node | None:
    readers = (reader for reader, _ in edit.output.uses if not reader.frozen)
    return next((n for n in readers if n.op in _EDITS and n.graph is edit.graph), None)


def _answer_readers(first: Node, elements: list[Value], graph: Builder) -> dict[Value, Value]:
    """Return the results of the SequenceAt and SequenceLength nodes along a chain of edits."""
    found: dict[Value, Value] = {}
    edit: Node | None = first
    length, is_known = len(elements), True
    while edit is not None:
        # The length is known even behind an edit whose position is not.
        is_known = is_known and _apply_edit(edit, elements)
        length += 1 if edit.op == "SequenceInsert" else -1
        for reader in (node for node in edit.output.users() if not node.frozen and node.is_used):
            if reader.op == "SequenceLength":
                found[reader.output] = graph.constant(length, TensorProto.INT64)
            elif is_known and reader.op == "SequenceAt" and (element := _picked(reader, elements)):
                found[reader.output] = found.get(element, element)
        edit = _next_edit(edit)
    return found


def _apply_edit(node: Node, elements: list[Value]) -> bool:
    """Change `elements` as the node does. Returns False if its position is unknown or invalid."""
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
    most = MOST_UNREAD_PARTS + len(readers)
    if split is not None and split.shape and isinstance(count := split.shape[0], int):
        if count > most:
            return None
        sizes = None if split.const is None else split.const.numpy().tolist()
        if sizes is None and (graph.opset < 13 or split.dtype != TensorProto.INT64):
            return None
        arguments: dict[str, Any] = {"results": count, "split": sizes or split}
    else:
        each, size = 1 if split is None else integer(split), x.shape and x.shape[axis]
        if each is None or each < 1 or not isinstance(size, int) or size > most * each:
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
