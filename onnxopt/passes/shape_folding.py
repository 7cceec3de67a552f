"""Replace shape arithmetic by what inference knows about it."""

from collections.abc import Hashable, Iterable

from onnx import TensorProto

from onnxopt.ir import Graph, Model, Node, Value, dims
from onnxopt.ir.dims import Dim, Shape
from onnxopt.ir.schemas import BROADCASTING_OPSET
from onnxopt.ops.facts import is_static, known_items
from onnxopt.passes.context import Context
from onnxopt.rewrite.builder import Builder
from onnxopt.rewrite.replacing import is_prunable
from onnxopt.rewrite.rules import Apply, Replacement

INT64 = TensorProto.INT64
_NAME = "fold_shapes"
_TARGETED = ("Reshape", "Expand")
_LONGEST_CHAIN = 40  # of nodes that a cheaper way to a value is compared with


def fold_shapes(model: Model, context: Context) -> int:
    """Known sizes become constants, targets use 0 and -1, and equal sizes are computed once."""
    # Targets first: most shape arithmetic feeds one, and then needs no further thought.
    nodes = model.all_nodes()
    changes = 0
    for node in (node for node in nodes if node.op in _TARGETED):
        builder = Builder(node, context.target)
        if (fixed := _with_constant_target(node, builder)) is not None:
            builder.commit({node.output: fixed}, _NAME)
            changes += 1
    for root in model.roots():
        changes += _Sharing(root, context).walk(root)
    return changes


def size_folder(_context: Context) -> Apply:
    """Return the follow-up that does the work of `fold_shapes` on one node."""
    first_holders: dict[Hashable, Value] = {}

    def simpler(value: Value, node: Node, graph: Builder) -> Value | None:
        if not value.uses or value.items is None:
            return None
        if is_static(items := tuple(value.items.flat)):
            return graph.constant(value.items, value.dtype)
        first = first_holders.get(key := (value.dtype, value.shape, items))
        if first is not None and first.producer and first.uses and node.can_read(first):
            return first
        first_holders[key] = value
        return None

    def fold(node: Node, graph: Builder) -> Replacement:
        if node.op == "Identity":
            return None
        known = {old: new for old in node.results() if (new := simpler(old, node, graph))}
        return known or (_with_constant_target(node, graph) if node.op in _TARGETED else None)

    return fold


def constant_target(before: Shape | None, after: Shape, inferred: int = -1) -> list[int] | None:
    """Return a Reshape target that is right for every size, 0 included, if there is one.

    `inferred` is an axis whose -1 is known to be valid already.
    """
    target = []
    for axis, size in enumerate(after):
        if isinstance(size, int) and size > 0:
            target.append(size)
        else:
            target.append(0 if before is not None and before[axis : axis + 1] == (size,) else -1)
    if -1 not in target:
        return target
    axis = target.index(-1)
    determined = axis == inferred or all(map(dims.is_positive, after[:axis] + after[axis + 1 :]))
    return target if determined and target.count(-1) == 1 else None


def _with_constant_target(node: Node, builder: Builder) -> Value | None:
    if node.is_removed or node.frozen or len(node.inputs) != 2 or node.operand(1).const:
        return None
    if node.is_barrier:
        return None
    x, computed, after = node.operand(0), node.operand(1), node.output.shape
    items = known_items(computed)
    if after is None:
        return None
    given = [] if items is None or node.get("allowzero", 0) else items.reshape(-1).tolist()
    if node.op == "Reshape":
        target = constant_target(x.shape, after, given.index(-1) if -1 in given else -1)
    else:  # a 1 keeps whatever size there is
        kept = (None,) * len(after) + (x.shape or ())
        sizes = [1 if a == b else a for a, b in zip(after, kept[len(x.shape or ()) :], strict=True)]
        target = [size for size in sizes if isinstance(size, int)] if is_static(sizes) else None
    if target is None:
        return None
    return builder.node(node.op, x, shape=target, like=node, allowzero=None).output


class _Sharing:
    """This walk remembers the first value to hold each list of sizes, and reuses it."""

    def __init__(self, root: Graph, context: Context) -> None:
        self._context = context
        self._available: dict[Hashable, Value] = {}
        self._sources: dict[Dim, list[tuple[Value, int]]] = {}
        for value in root.inputs:
            for axis, size in enumerate(value.shape or ()):
                self._sources.setdefault(size, []).append((value, axis))

    def walk(self, graph: Graph) -> int:
        changes, added = 0, []
        for node in graph.nodes():
            if node.is_removed:
                continue
            for subgraph in node.subgraphs:
                changes += self.walk(subgraph)
            for value in node.outputs:
                if value is None or value.items is None or not value.uses:
                    continue
                builder, final = Builder(node, self._context.target), value
                if not (node.frozen or node.is_barrier) and node.op not in ("Constant", "Identity"):
                    final = self._better(value, builder) or value
                if final is value or not builder.is_allowed:
                    final = value
                    builder.discard()
                else:
                    builder.commit({value: final}, _NAME)
                    changes += 1
                for known in (*(built.output for built in builder.nodes), final):
                    if known.uses and known.items is not None and not known.const:
                        key = known.dtype, known.shape, tuple(known.items.flat)
                        if self._find(*key) is None:
                            self._available[key] = known
                            added.append(key)
        for key in added:  # what a graph computes is not there for those after it
            self._available.pop(key, None)
        return changes

    def _find(self, dtype: int, shape: Shape | None, items: tuple[Dim, ...]) -> Value | None:
        value = self._available.get((dtype, shape, items))
        return value if value is not None and value.uses else None

    def _better(self, value: Value, builder: Builder) -> Value | None:
        assert value.items is not None
        items = tuple(value.items.flat)
        if is_static(items):
            return builder.constant(value.items, value.dtype)
        if (earlier := self._find(value.dtype, value.shape, items)) is not None:
            return earlier
        if value.dtype != INT64 or value.items.ndim > 1 or builder.opset < BROADCASTING_OPSET:
            return None
        build = self._vector if value.items.ndim else self._scalar
        if (new := build(items, builder)) is None:
            return None
        return new if _cost(builder.nodes) < _cost(_freed_by(value)) - 1e-6 else None

    def _scalar(self, items: tuple[Dim, ...], builder: Builder) -> Value | None:
        if (vector := self._find(INT64, (1,), items)) is not None:
            return builder.Squeeze(vector, axes=[0])
        for source, axis in self._sources.get(items[0], ()):
            return builder.Gather(self._shape_of(source, builder), builder.integers(axis))
        return None

    def _vector(self, items: tuple[Dim, ...], builder: Builder) -> Value | None:
        """Build a Concat of the longest runs that are constant, at hand, or dims of an input."""
        parts, start = [], 0
        while start < len(items):
            runs = (items[start:end] for end in range(len(items), start, -1))
            found = ((run, self._run(run, builder)) for run in runs)
            run, part = next((pair for pair in found if pair[1] is not None), ((), None))
            if part is None:
                return None
            parts.append(part)
            start += len(run)
        return parts[0] if len(parts) == 1 else builder.Concat(*parts, axis=0)

    def _run(self, run: tuple[Dim, ...], builder: Builder) -> Value | None:
        if is_static(run):
            return builder.integers(run)
        if (earlier := self._find(INT64, (len(run),), run)) is not None:
            return earlier
        for source, axis in self._sources.get(run[0], ()):
            end = axis + len(run)
            if source.shape is not None and source.shape[axis:end] == run:
                if source.shape == run:
                    return self._shape_of(source, builder)
                if builder.opset >= 15:
                    return builder.Shape(source, start=axis, end=end)
                whole = self._shape_of(source, builder)
                return builder.Gather(whole, builder.integers(range(axis, end)))
        scalar = self._find(INT64, (), run)
        return None if scalar is None else builder.Unsqueeze(scalar, axes=[0])

    def _shape_of(self, source: Value, builder: Builder) -> Value:
        assert source.shape is not None
        return self._find(INT64, (len(source.shape),), source.shape) or builder.Shape(source)


def _freed_by(value: Value) -> list[Node]:
    """Return the nodes of shape arithmetic that are there only to compute `value`."""
    assert value.producer is not None
    if not is_prunable(value.producer) or len(value.producer.outputs) > 1:
        return []
    freed = [value.producer]
    for node in freed:
        for operand in node.operands():
            source = operand.producer
            if source is None or source in freed or operand.items is None:
                continue
            single = is_prunable(source) and len(source.outputs) == 1
            if single and len(freed) < _LONGEST_CHAIN and all(n in freed for n, _ in operand.uses):
                freed.append(source)
    return freed


def _cost(nodes: Iterable[Node]) -> float:
    """Return the cost of some nodes. Each change lowers it, so changes come to an end.

    Between equal counts of nodes it prefers fewer operands, and the shape of an input to that of a
    tensor which a later rule may want to remove.
    """
    return sum(
        1 + len(node.inputs) / 100 + (node.op == "Shape" and bool(node.operand(0).producer)) / 10
        for node in nodes
    )
