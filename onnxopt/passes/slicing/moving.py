"""Build the nodes of each move again, on the selection."""

from collections.abc import Collection, Sequence

from onnx import TensorProto

from onnxopt.analysis.demand import Crossing, Site, exact_shape
from onnxopt.analysis.discontinuities import brittle_nodes
from onnxopt.ir import Model, Node, Value
from onnxopt.ir.schemas import BROADCASTING_OPSET
from onnxopt.ops import groups
from onnxopt.ops.facts import is_static
from onnxopt.ops.indexing import slice_arguments
from onnxopt.passes.context import Context
from onnxopt.passes.cse import twin_finder
from onnxopt.passes.slicing.branches import enter_branches
from onnxopt.passes.slicing.planning import Move, dequantized, names_axes, new_target, plan_move
from onnxopt.passes.slicing.selection import selections
from onnxopt.rewrite.builder import Builder

_TAKING = ("Gather", "Slice")


def move_slices(model: Model, context: Context) -> int:
    """A Slice or a Gather moves toward the inputs, for as long as that saves arithmetic."""
    nodes = [node for node in model.all_nodes() if node.graph.opset >= BROADCASTING_OPSET]
    roots = [node for node in nodes if node.op in _TAKING and _may_move(node)]
    brittle, changes = brittle_nodes(nodes) if roots else set(), 0
    merge = twin_finder(context)
    while roots:
        if (root := roots.pop()).is_removed or not _may_move(root):
            continue
        if enter_branches(root, context.target, brittle):
            changes += 1
            continue
        built = _move(root, brittle, context)
        changes += bool(built)
        # Two slices that meet become one, which goes on now and not after a round of all passes.
        for node in (node for node in built if node.op in _TAKING and not node.is_removed):
            graph = Builder(node, context.target)
            if isinstance(twins := merge(node, graph), dict):
                graph.commit(twins, move_slices.__name__)
                roots += (value.producer for value in twins.values() if value.producer)
    return changes


def _move(root: Node, brittle: Collection[Node], context: Context) -> list[Node]:
    """Move the first selection of the root that can be moved, and return the new nodes."""
    for axis, selection, is_exact in selections(root):
        if move := plan_move((root, 0), axis, selection, brittle):
            graph = Builder(root, context.target)
            found = _Mover(graph, move).run()
            graph.root = graph.before = root
            x = found.pop(root.operand(0))
            found[root.output] = _remainder(graph, root, x, axis if is_exact else None)
            if graph.is_allowed:
                unless = move.selection.unless
                if unless and not move.steps[-1][0].can_read(unless.target):
                    root.graph.sort()
                graph.commit(found, move_slices.__name__)
                return graph.nodes
            graph.discard()
    return []


def _may_move(node: Node) -> bool:
    x = node.operand(0)
    is_plain = not node.frozen and node.output.shape is not None and x.items is None
    return is_plain and len(x.uses) == 1 and x.producer is not None and bool(x.shape)


def _remainder(graph: Builder, root: Node, x: Value, done: int | None) -> Value:
    """Do to `x` what is left of the root's work, now that the axis `done` needs none."""
    if done is None:
        return graph.node(root.op, x, *root.inputs[1:], like=root).output
    if root.op == "Gather":
        return x if root.operand(1).shape else graph.Squeeze(x, axes=[done])
    cuts, rank = slice_arguments(root) or [], len(exact_shape(root.operand(0)))
    if not (rest := [index for index, cut in enumerate(cuts) if cut[0] % rank != done]):
        return x

    def limits(position: int) -> Value | list[int]:
        if is_static(known := [cuts[index][position] for index in rest]):
            return list(known)
        entries = graph.Gather(root.operand(position), graph.integers(rest))
        return graph.Cast(entries, to=TensorProto.INT64)

    axes, steps = [cuts[index][0] for index in rest], [cuts[index][3] for index in rest]
    strides = None if {*steps} == {1} else steps  # before opset 10 there are none
    return graph.Slice(x, starts=limits(1), ends=limits(2), axes=axes, steps=strides)


class _Mover:
    """A mover builds the nodes of one move, each just in front of the old one."""

    def __init__(self, graph: Builder, move: Move) -> None:
        self._graph, self._steps, self._selection = graph, move.steps, move.selection
        self._selected: dict[tuple[Value, Site], Value] = {}

    def run(self) -> dict[Value, Value]:
        """Return new values for the last node's results, and for those that lack the axis."""
        found = {}
        for node, crossing in reversed(self._steps):
            self._graph.root = self._graph.before = node
            pairs = zip(node.outputs, self._again(node, crossing), strict=True)
            for index, (old, new) in enumerate(pairs):
                (site,) = crossing.results.get(index, (None,))
                if old is None or new is None:
                    continue
                if site is not None:
                    self._selected[old, site] = new
                if old.uses and (site is None or node is self._steps[0][0]):
                    found[old] = new
        return found

    def _again(self, node: Node, crossing: Crossing) -> Sequence[Value | None]:
        graph, operands = self._graph, list(node.inputs)
        for position, (site,) in crossing.operands.items():
            assert site is not None
            operands[position] = self._of(node.operand(position), site)
        if node.op in groups.RESHAPING and not names_axes(node):
            if (target := new_target(node, crossing, self._selection)) is not None:
                return [graph.Reshape(operands[0], shape=target)]
            (site,), old = crossing.results[0], node.operand(1)
            assert site is not None
            axes = range(len(exact_shape(node.output)))
            sizes = [graph.Gather(old, graph.integers([axis])) for axis in axes]
            sizes[site.axis] = self._selection.count_at_run_time(graph, sizes[site.axis])
            operands[1] = graph.Concat(*sizes, axis=0)
        return graph.node(node.op, *operands, results=len(node.outputs), like=node).outputs

    def _of(self, value: Value, site: Site) -> Value:
        if (value, site) not in self._selected:
            if value.producer is not None and (crossing := dequantized(value, site)) is not None:
                (found,) = filter(None, self._again(value.producer, crossing))
            else:
                found = self._selection.take(self._graph, value, site.axis)
            self._selected[value, site] = found
        return self._selected[value, site]
