"""Find the forms that onnxruntime gets wrong while it loads a model, and put a barrier in each.

Any rewrite may bring such a form about, if only by removing a node that stood in its way. So they
are looked for once the rules are done. A barrier is a Reshape that changes nothing. It copies no
data, onnxruntime fuses nothing across it, and its note keeps our own rules away from it.

Two of the faults lie in ONNX's own inference, on which the checker and other runtimes rely too.
Only their barriers go into a result that is not for onnxruntime.
"""

from collections.abc import Collection, Iterator

from onnx import TensorProto

from onnxopt.ir import Model, Node, Value, dims
from onnxopt.ir.arguments import argument
from onnxopt.ir.constants import constant_of
from onnxopt.ir.dims import Dim
from onnxopt.ir.node import BARRIER_NOTE
from onnxopt.ir.schemas import BROADCASTING_OPSET
from onnxopt.ir.tensor import bits, is_integer
from onnxopt.ops import groups
from onnxopt.ops.facts import is_static, known_items, static
from onnxopt.ops.indexing import reduced_axes
from onnxopt.ops.standard import facts_from_onnx
from onnxopt.quirks.false_norms import is_false_norm, looks_like_norm, made_by
from onnxopt.rewrite.builder import Builder
from onnxopt.rewrite.matching import scalar
from onnxopt.rewrite.target import Target

_UNION_OPSET = 11  # before it, inference takes the shape of either branch for that of both
_SUMS = groups.REDUCTIONS - {"ReduceMax", "ReduceMin", "ReduceProd"}
_USUAL_ROOTS = _SUMS | groups.POOLS | {"Div"}
_LONGEST_SUM = 4096  # whose rounding stays small in any order
# ONNX's inference and onnxruntime's kernel may differ on the size of their results.
_DISPUTED = frozenset(
    {*groups.POOLS, "Conv", "ConvTranspose", "Einsum", "Resize", "Slice", "STFT", "Upsample"}
)


def usual_fusions(model: Model) -> dict[str, set[Node]]:
    """Return the nodes of an original that onnxruntime rewrites, though that may be unproven.

    Exporters write these forms, and a barrier would make a model slower than it came.
    """
    forms = looks_like_norm, _pad_before_pool, _sums_a_transpose
    nodes = (node for node in model.all_nodes() if node.op in _USUAL_ROOTS)
    return {"usual": {node for node in nodes if any(form(node) for form in forms)}}


def insert_barriers(model: Model, target: Target, usual: Collection[Node]) -> int:
    """Add a barrier wherever onnxruntime would go wrong. The facts must be fresh."""
    inserted, fuses = 0, target.is_for_onnxruntime
    for graph in (graph for graph in model.scopes() if graph.opset >= BROADCASTING_OPSET):
        splits: dict[Value, dict[int, Value]] = {}
        for node in graph.nodes():
            if fuses:
                inserted += _stop_fusions(node, node in usual, splits)
            if node.op == "If" and graph.opset < _UNION_OPSET and len(node.subgraphs) == 2:
                inserted += _hide_branch_shapes(node)
            elif node.op in _DISPUTED:
                inserted += _restate_size(node)
    return inserted


def _stop_fusions(node: Node, is_usual: bool, splits: dict[Value, dict[int, Value]]) -> int:
    inserted = sum(_shield(node, position) for position in _misread_operands(node))
    if node.op == "Div" and is_false_norm(node, is_usual):
        inserted += _shield(node, 1)
    elif node.op in _USUAL_ROOTS and not is_usual and _would_be_harmed(node):
        inserted += _shield(node, 0)
    elif node.op == "Split" and len(node.inputs) == 1 and "split" not in node.attributes:
        inserted += _separate_splits(node, splits.setdefault(node.operand(0), {}))
    return inserted


def lift_barriers(model: Model, _context: object) -> int:
    """Make an Identity of each barrier of an earlier run. Those that are needed come back."""
    found = [node for node in model.all_nodes() if node.is_barrier]
    for node in found:
        builder = Builder(node, Target())
        builder.commit({node.output: builder.Identity(node.operand(0))}, "barriers")
    return len(found)


def _barrier(builder: Builder, x: Value, target: Value | list[Dim] | None = None) -> Value:
    """Build a barrier behind `x`. By default its target is all 0, which keeps every dim."""
    if target is None:
        target = builder.Shape(x) if x.shape is None else [0] * len(x.shape)
    barrier = builder.node("Reshape", x, shape=target)
    barrier.proto.doc_string = BARRIER_NOTE
    return barrier.output


def _is_shielded(value: Value) -> bool:
    return value.producer is not None and value.producer.is_barrier


def _shield(node: Node, position: int) -> bool:
    """Put a barrier in front of an operand, unless it needs none."""
    x = node.operand(position)
    if x.const is not None or _is_shielded(x):
        return False
    node.graph.set_input(node, position, _barrier(Builder(node, Target()), x))
    return True


def _misread_operands(node: Node) -> Iterator[int]:
    """Yield the positions of the operands whose sources would be fused with the node wrongly."""
    for position, value in enumerate(node.inputs[:2]):
        if value is None or (source := value.producer) is None:
            continue
        pair = source.op, node.op
        if pair == ("Relu", "Clip"):  # it refuses to load any other dtype
            wrong = value.dtype not in (0, TensorProto.FLOAT, TensorProto.FLOAT16)
        elif pair == ("Div", "Mul"):  # (1 / x) * y becomes y / x
            wrong = scalar(source.operand(0)) is not None
            wrong = wrong and (is_integer(value.dtype) or _adds_axes(source))
        elif pair == ("Cast", "Cast"):  # it drops a round trip, but not from the subgraphs
            first, result = source.operand(0), node.output
            wrong = first.dtype == result.dtype and bits(value.dtype) >= bits(first.dtype)
            wrong = wrong and any(reader.graph is not node.graph for reader, _ in result.uses)
        elif pair == ("Concat", "Reshape"):  # a size that it computes becomes -1, even beside a 0
            parts = (known_items(part) for part in source.operands() if part.const)
            wrong = position == 1 and any(items is not None and 0 in items for items in parts)
        elif node.op == "MatMul":
            other = node.operand(1 - position).shape
            wrong = other is not None and len(other) == 1 and _follows_transpose(value)
        else:  # Gelu and Swish
            wrong = node.op in ("Erf", "Sigmoid") and source.op in ("Mul", "Div")
            wrong = wrong and _adds_axes(source)
        if wrong:
            yield position


def _would_be_harmed(node: Node) -> bool:
    """Return whether a pool or a sum goes wrong once onnxruntime has taken its source in."""
    return _pads_an_empty_axis(node) or (_sums_a_transpose(node) and _is_long_sum(node))


def _pad_before_pool(node: Node) -> Node | None:
    return made_by(node.input(0), "Pad") if node.op in groups.POOLS else None


def _pads_an_empty_axis(pool: Node) -> bool:
    """Return whether a Pad fills an axis that may be empty, which the fused pool would refuse."""
    if (pad := _pad_before_pool(pool)) is None or argument(pad, "value", 0) != 0:
        return False
    shape = pad.operand(0).shape
    return shape is None or not all(map(dims.is_positive, shape[2:]))


def _adds_axes(node: Node) -> bool:
    """Return whether a constant of one element raises the rank of the other operand."""
    a, b = node.operands()
    return any(
        scalar(number) is not None and shape is not None and len(number.shape or ()) > len(shape)
        for number, shape in ((a, () if b.single else b.shape), (b, () if a.single else a.shape))
    )


def _follows_transpose(value: Value, depth: int = 4) -> bool:
    """Return whether onnxruntime may move a Transpose down to the value, past elementwise ops."""
    node = made_by(value, "Transpose", *groups.ELEMENTWISE)
    if node is None or node.op == "Transpose" or not depth:
        return node is not None and node.op == "Transpose"
    return any(_follows_transpose(operand, depth - 1) for operand in node.operands()[:2])


def _sums_a_transpose(node: Node, depth: int = 8) -> bool:
    """Return whether onnxruntime moves a Transpose behind a sum, which then adds row by row."""
    source = made_by(node.input(0), "Transpose", *groups.ELEMENTWISE) if node.op in _SUMS else None
    while source is not None and source.op != "Transpose" and (depth := depth - 1):
        varying = {value for value in source.operands() if constant_of(value) is None}
        source = made_by(
            varying.pop() if len(varying) == 1 else None, "Transpose", *groups.ELEMENTWISE
        )
    return source is not None and source.op == "Transpose"


def _is_long_sum(node: Node) -> bool:
    x, axes = node.operand(0), reduced_axes(node)
    if is_integer(x.dtype) or x.shape is None or axes is None:
        return not is_integer(x.dtype)
    return not dims.at_most(dims.product(x.shape[axis] for axis in axes), _LONGEST_SUM)


def _separate_splits(node: Node, by_count: dict[int, Value]) -> int:
    """Give even Splits of one tensor different operands if they differ in their number of parts.

    onnxruntime would take them for equal.
    """
    x, count = node.operand(0), len(node.outputs)
    if "num_outputs" in node.attributes:
        return 0
    if count not in by_count:
        last = next(reversed(by_count.values()), None)
        by_count[count] = x if last is None else _barrier(Builder(node, Target()), last)
    node.graph.set_input(node, 0, by_count[count])
    return by_count[count] is not x


def _disputed_target(node: Node) -> list[Dim]:
    """Return the sizes of the result that ONNX's inference has wrong, with 0 for all others."""
    shape = node.output.shape if node.op in _DISPUTED and not node.frozen else None
    if shape is None or (node.op == "Slice" and min(static(node, "steps") or [1]) > 0):
        return []
    pairs = zip(shape, facts_from_onnx(node)[0].shape or (), strict=False)
    return [ours if is_static((ours, theirs)) and ours != theirs else 0 for ours, theirs in pairs]


def misjudged_results(node: Node) -> list[Value]:
    """Return the results whose size onnxruntime has wrong at load, and no barrier restates."""
    results = node.results() if any(_disputed_target(node)) else []
    return [value for value in results if not all(user.is_barrier for user in value.users())]


def _restate_size(node: Node) -> int:
    """State the kernel's size in a barrier, since onnxruntime believes ONNX's inference at load."""
    if not (results := misjudged_results(node)):
        return 0
    target = _disputed_target(node)
    builder = Builder(node, Target())
    builder.before = node.next
    for value in results:
        uses = list(value.uses)
        restated = _barrier(builder, value, target)
        value.name, restated.name = restated.name, value.name
        value.info, restated.info = None, value.info
        for reader, position in uses:
            node.graph.set_input(reader, position, restated)
    return len(results)


def _hide_branch_shapes(node: Node) -> int:
    """Hide from ONNX's inference the shapes in which the branches of an If differ.

    Each target is multiplied by the condition, which is 1 in the branch, so none can be folded.
    """
    branches, hidden = [node.subgraph("then_branch"), node.subgraph("else_branch")], 0
    for position, pair in enumerate(zip(*(branch.outputs for branch in branches), strict=True)):
        for branch, value in zip(branches, pair, strict=True):
            known = value.shape is not None and not _is_shielded(value)
            if known and pair[0].shape != pair[1].shape:
                builder, condition = Builder(node, Target()), node.operand(0)
                builder.graph, builder.before = branch, branch.sink
                taken = condition if branch is branches[0] else builder.Not(condition)
                one = builder.Reshape(builder.Cast(taken, to=TensorProto.INT64), shape=[1])
                target = builder.Mul(builder.Shape(value), one)
                branch.set_input(branch.sink, position, _barrier(builder, value, target))
                hidden += 1
    return hidden
