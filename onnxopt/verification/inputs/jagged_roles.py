"""Find the inputs that are the lengths, offsets and values of a jagged tensor, by their readers.

These are guesses. After a wrong one, the original refuses the inputs and the check says so.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from onnx import TensorProto

from onnxopt.ir import Model, Node, Value
from onnxopt.ir.arguments import operand_for
from onnxopt.ir.constants import constant_of
from onnxopt.jagged.schemas import (
    BATCHED_BAG_OP,
    EMBEDDING_BAG_OP,
    PERMUTE_OP,
    is_jagged,
    layout_of,
    permuting_op,
)
from onnxopt.ops import groups
from onnxopt.verification.inputs.dataflow import constant_array, source_of
from onnxopt.verification.inputs.jagged import JaggedInput

_KEYS, _MOST_STEPS = 4, 64
_INTEGERS = (TensorProto.INT32, TensorProto.INT64)
# On the way from lengths or offsets to the sizes or bounds of parts.
_COUNTING = groups.RELABELING | groups.ops("Concat CumSum Gather Pad ReduceSum Slice Split Sub")


def find_jagged_inputs(model: Model, nodes: Sequence[Node]) -> list[JaggedInput]:
    inputs = {value for value in model.graph.inputs if value.stored is None}
    permutes, highest = [node for node in nodes if permuting_op(node)], [-1, -1]
    for node in permutes:
        if (order := constant_array(node.operand(0))) is not None and order.dtype.kind == "i":
            axis = int(node.op != PERMUTE_OP)
            highest[axis] = max(highest[axis], int(order.max(initial=-1)))
    lower_bounds = highest[0] + 1 or _KEYS, highest[1] + 1
    found = [_permuted(node, inputs, lower_bounds) for node in permutes]
    found = [entry for entry in found if {"lengths", "values"} <= set(entry.fed)]
    taken = {entry.fed["values"] for entry in found}
    for node in nodes:
        for values, sizes in _cuts(node):
            for value in _parallel_inputs(values, inputs):
                if value.name not in taken and (
                    entry := _cut(node, value, sizes, inputs, lower_bounds[0])
                ):
                    taken.add(value.name)
                    found.append(entry)
    longest = min(filter(None, map(_position_count, nodes)), default=None)
    return [replace(entry, longest=longest) for entry in found]


def _position_count(node: Node) -> int | None:
    """Return the rows of the table, if the node looks up each id's position in its list."""
    table = constant_of(node.operand(0)) if node.op in ("Gather", "GatherElements") else None
    if table is None or not table.shape:
        return None
    difference = source_of(node.operand(1), groups.RELABELING | groups.ops("Slice Split")).producer
    counter = difference.operand(0).producer if difference and difference.op == "Sub" else None
    return table.shape[0] if counter and counter.op == "Range" else None


def _permuted(node: Node, inputs: set[Value], lower_bounds: tuple[int, int]) -> JaggedInput:
    op = permuting_op(node)
    assert op is not None
    fed, constants, layout = {}, {}, None
    for role, value in zip(("indices", *op.inputs[1:]), node.inputs, strict=False):
        while value and value.producer and value.producer.op in ("Cast", "Identity", "Reshape"):
            if role == "lengths" and value.producer.op == "Reshape" and layout is None:
                layout = _layout(value.producer) or [lower_bounds[0], -1]
            value = value.producer.operand(0)
        if value is not None and value in inputs:
            fed[role] = value.name
        elif (
            role in ("indices", "batch_sizes", "total")
            and (array := constant_array(value)) is not None
        ):
            constants[role] = array
    return JaggedInput(fed, op.axis, constants, layout, lower_bounds)


def _cuts(node: Node) -> Iterator[tuple[Value, Value]]:
    """Yield each tensor that the node cuts into lists, with the sizes or bounds of the lists."""
    sizes = None
    if node.op == EMBEDDING_BAG_OP and is_jagged(node):
        yield from ((value, node.operand(2)) for value in node.inputs[1::2] if value)
    elif node.op == BATCHED_BAG_OP and is_jagged(node):
        yield from ((value, node.operand(1)) for value in node.inputs[:3:2] if value)
    elif permuting_op(node):
        yield from ((value, node.operand(1)) for value in node.inputs[2:4] if value)
    elif node.op in ("Split", "SplitToSequence") and node.get("axis", 0) == 0:
        sizes = node.input(1)
    elif node.op == "Slice" and node.graph.owner is not None:  # an exported EmbeddingBag
        sizes = operand_for(node, "starts")
    if sizes is not None and constant_of(sizes) is None:
        yield node.operand(0), sizes


def _parallel_inputs(value: Value, inputs: set[Value]) -> Iterator[Value]:
    """Yield the inputs that have one entry for each row of `value`."""
    pending = [value]
    for _ in range(_MOST_STEPS):
        if not pending:
            return
        if (node := (value := pending.pop()).producer) is None:
            yield from inputs & {value}
        elif node.op in ("Cast", "Identity", "Mul", "Unsqueeze"):
            pending += node.operands()
        elif node.op == "Gather":
            pending.append(node.operand(1))
        elif node.op == "Slice" and constant_array(node.input(2)) is None:  # of some of the keys
            pending.append(node.operand(0))


def _cut(
    reader: Node, values: Value, sizes: Value, inputs: set[Value], keys: int
) -> JaggedInput | None:
    """Trace `sizes` back to an input of lengths or offsets. The permutes show `keys` keys."""
    role = "offsets" if reader.op in ("Slice", EMBEDDING_BAG_OP, BATCHED_BAG_OP) else "lengths"
    if not permuting_op(reader):
        keys = len(reader.outputs) if reader.op == "Split" else _key_count(reader, values)
    layout, closed = None, True
    for _ in range(_MOST_STEPS):
        node = sizes.producer
        if node is None or not node.inputs:
            break
        if node.op == PERMUTE_OP and sizes in node.outputs:
            sizes = node.operand(1 + node.outputs.index(sizes))
            continue
        if node.op not in _COUNTING:
            return None
        role = {"CumSum": "lengths", "Sub": "offsets"}.get(node.op, role)
        if node.op == "Reshape" and len(found := _layout(node) or [keys, -1]) == 2:
            layout = found
        # The end of the last bag is joined on, or a 0 in front.
        parts = [part for part in node.operands() if _is_counted(part)] or node.operands()
        closed &= not (node.op == "Concat" and len(node.inputs) == 2 and parts == node.inputs[:1])
        sizes = parts[0] if node.op == "Concat" else node.operand(0)
    if sizes not in inputs or sizes is values or sizes.info is None:
        return None
    if sizes.info.type.tensor_type.elem_type not in _INTEGERS:
        return None
    if layout is None and reader.op not in ("Split", PERMUTE_OP):
        layout = [keys if reader.op == BATCHED_BAG_OP else 1, -1]
    fed = {role: sizes.name, "values": values.name}
    return JaggedInput(fed, layout=layout, lower_bounds=(keys, 0), closed=closed)


def _key_count(reader: Node, values: Value) -> int:
    """Return the keys of a batched bag, with those of the others that have a slice of `values`."""
    if reader.op != BATCHED_BAG_OP:
        return 1
    parts = (node.output for node in values.users() if node.op == "Slice")
    bags = {node for part in parts for node in part.users() if node.op == BATCHED_BAG_OP}
    # Each slice counts once, however many collections read it.
    return sum({bag.input(1): layout_of(bag).key_count for bag in (reader, *bags)}.values())


def _is_counted(part: Value) -> bool:
    """Return whether the tensor is more than a constant or a size."""
    part = source_of(part, groups.RELABELING)
    fillers = ("ConstantOfShape", "Expand", "Shape", "Size")
    return constant_of(part) is None and not (part.producer and part.producer.op in fillers)


def _layout(reshape: Node) -> list[int] | None:
    target = constant_array(reshape.input(1))
    return None if target is None or target.ndim != 1 else target.tolist()
