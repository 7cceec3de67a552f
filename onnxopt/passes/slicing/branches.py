"""Move a Slice or a Gather of an If's result into both branches, where it can move on."""

from collections.abc import Collection

from onnxopt.ir import Node, Value
from onnxopt.ops.facts import fact_of, record
from onnxopt.passes.slicing.planning import plan_move
from onnxopt.passes.slicing.selection import Selection, selections
from onnxopt.rewrite.builder import Builder
from onnxopt.rewrite.target import Target


def enter_branches(root: Node, target: Target, brittle: Collection[Node]) -> bool:
    """Return whether the root, which is the only reader of its operand, has moved into an If."""
    x, arguments = root.operand(0), root.inputs[1:]
    node = x.producer
    if node is None or node.op != "If" or node.graph is not root.graph or target.avoids(root.op):
        return False
    if not all(value is None or value.const or node.can_read(value) for value in arguments):
        return False
    if not any(_pays(x, axis, selection, brittle) for axis, selection, _ in selections(root)):
        return False
    index = node.outputs.index(x)
    for branch in node.subgraphs:
        whole = branch.outputs[index]
        cut = branch.add_node(
            root.op, [whole, *arguments], [x.name], branch.sink, root.proto.attribute
        )
        branch.set_input(branch.sink, index, cut.output)
        # To clear a field of an absent type would leave an empty one, which runtimes refuse.
        if (declared := branch.declared[index].type).HasField("tensor_type"):
            declared.tensor_type.ClearField("shape")
        whole.info = None
        branch.bind_outputs()
    record(x, fact_of(root.output))
    x.info = None
    Builder(root, target).commit({root.output: x}, "move_slices")
    return True


def _pays(x: Value, axis: int, selection: Selection, brittle: Collection[Node]) -> bool:
    """Return whether `x` comes from an If in which the selection would save arithmetic."""
    node = x.producer
    if node is None or node.op != "If" or node.frozen or len(x.uses) != 1:
        return False
    ends = [(branch.sink, node.outputs.index(x)) for branch in node.subgraphs]
    values = [sink.operand(index) for sink, index in ends]
    if any(len(value.shape or ()) != len(x.shape or ()) for value in values):
        return False  # a runtime would refuse the axis, even in a branch that never runs
    return any(
        plan_move(end, axis, selection, brittle) or _pays(value, axis, selection, brittle)
        for end, value in zip(ends, values, strict=True)
    )
