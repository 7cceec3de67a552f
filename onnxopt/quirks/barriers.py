"""Forms that onnxruntime gets wrong while it loads a model, and the barrier that prevents each.

Any rewrite may bring such a form about, if only by removing a node that stood in its way. So they
are looked for once the rules are done. A barrier is a Reshape that changes nothing. It copies no
data, onnxruntime fuses nothing across it, and its note keeps our own rules away from it.
"""

from collections.abc import Collection, Iterator

from onnx import TensorProto

from onnxopt.ir import Model, Node, Value, dims, traits
from onnxopt.ir.arguments import argument
from onnxopt.ir.dims import Dim
from onnxopt.ir.tensor import bits, numpy_dtype
from onnxopt.ops.facts import static
from onnxopt.ops.standard import facts_from_onnx
from onnxopt.passes.context import Context
from onnxopt.quirks.false_norms import is_false_norm, is_number, looks_like_norm, made_by
from onnxopt.rewrite.builder import Builder

_FIRST_OPSET = 7
_UNION_OPSET = 11  # before it, inference takes the shape of either branch for that of both
_ELEMENTWISE = traits.UNARY | traits.BROADCASTING | {"Cast", "Clip"}
_POOLS = ("AveragePool", "LpPool", "MaxPool")
# ONNX's inference and onnxruntime's kernel may differ on the size of their results.
_DISPUTED = frozenset({*_POOLS, "Conv", "ConvTranspose", "Einsum", "Resize", "Slice", "Upsample"})


def usual_fusions(model: Model) -> set[Node]:
    """Returns the nodes of an original that onnxruntime fuses, though that may be unproven.

    Exporters write these forms, and a barrier would make a model slower than it came.
    """
    nodes = (node for graph in model.scopes() for node in graph.nodes())
    return {n for n in nodes if (n.op == "Div" and looks_like_norm(n)) or _pad_before_pool(n)}


def insert_barriers(model: Model, context: Context, usual: Collection[Node]) -> int:
    """Facts must be fresh. Returns how many barriers it has added."""
    inserted = 0
    for graph in (graph for graph in model.scopes() if graph.opset >= _FIRST_OPSET):
        splits: dict[Value, dict[int, Value]] = {}
        for node in graph.nodes():
            for position in _misread_operands(node):
                inserted += _shield(node, position, context)
            if node.op == "Div" and node not in usual and is_false_norm(node):
                inserted += _shield(node, 1, context)
            elif node.op in _POOLS and node not in usual and _pads_an_empty_axis(node):
                inserted += _shield(node, 0, context)
            elif node.op == "If" and graph.opset < _UNION_OPSET and len(node.subgraphs) == 2:
                inserted += _hide_branch_shapes(node, context)
            elif node.op == "Split" and len(node.inputs) == 1 and "split" not in node.attributes:
                inserted += _part_splits(node, splits.setdefault(node.operand(0), {}), context)
            if node.op in _DISPUTED and not node.frozen:
                inserted += _restate_size(node, context)
    return inserted


def _barrier(builder: Builder, x: Value, target: Value | list[Dim] | None = None) -> Value:
    """By default the target is all 0, which keeps every dim."""
    if target is None:
        target = builder.Shape(x) if x.shape is None else [0] * len(x.shape)
    barrier = builder.node("Reshape", x, shape=target)
    barrier.proto.doc_string = traits.BARRIER_NOTE
    return barrier.output


def _shield(node: Node, position: int, context: Context) -> bool:
    """Puts a barrier in front of an operand."""
    x = node.operand(position)
    if x.const is not None or traits.is_barrier(x.producer):
        return False
    node.graph.set_input(node, position, _barrier(Builder(node, context), x))
    return True


def _is_integral(value: Value) -> bool:
    return bool(bits(value.dtype)) and numpy_dtype(value.dtype).kind in "iu"


def _misread_operands(node: Node) -> Iterator[int]:
    """Yields the positions of the operands whose sources would be fused with the node wrongly."""
    for position, value in enumerate(node.inputs[:2]):
        if value is None or (source := value.producer) is None:
            continue
        pair = source.op, node.op
        if pair == ("Relu", "Clip"):  # it refuses to load any other dtype
            wrong = value.dtype not in (0, TensorProto.FLOAT, TensorProto.FLOAT16)
        elif pair == ("Div", "Mul"):  # (1 / x) * y becomes y / x
            wrong = is_number(source.operand(0)) and (_is_integral(value) or _adds_axes(source))
        elif source.op == "MatMul":  # a scale is taken in, whatever its rank
            wrong = node.op in ("Mul", "Div") and _adds_axes(node)
        elif node.op == "MatMul":
            other = node.operand(1 - position).shape
            wrong = source.op in ("Mul", "Div") and _adds_axes(source)
            wrong |= other is not None and len(other) == 1 and _follows_transpose(value)
        else:  # Gelu and Swish
            wrong = node.op in ("Erf", "Sigmoid") and source.op in ("Mul", "Div")
            wrong = wrong and _adds_axes(source)
        if wrong:
            yield position


def _pad_before_pool(node: Node) -> Node | None:
    return made_by(node.input(0), "Pad") if node.op in _POOLS else None


def _pads_an_empty_axis(pool: Node) -> bool:
    """A pool refuses such an axis once it has taken the Pad in."""
    if (pad := _pad_before_pool(pool)) is None or argument(pad, "value", 0) != 0:
        return False
    shape = pad.operand(0).shape
    return shape is None or not all(map(dims.is_positive, shape[2:]))


def _adds_axes(node: Node) -> bool:
    """Returns whether a constant of one element raises the rank of the other operand."""
    a, b = node.operands()
    return any(
        is_number(number) and shape is not None and len(number.shape or ()) > len(shape)
        for number, shape in ((a, () if b.single else b.shape), (b, () if a.single else a.shape))
    )


def _follows_transpose(value: Value, depth: int = 4) -> bool:
    """onnxruntime moves a Transpose down through elementwise ops."""
    node = made_by(value, "Transpose", *_ELEMENTWISE)
    if node is None or node.op == "Transpose" or not depth:
        return node is not None and node.op == "Transpose"
    return any(_follows_transpose(operand, depth - 1) for operand in node.operands()[:2])


def _part_splits(node: Node, by_count: dict[int, Value], context: Context) -> int:
    """Even splits of one tensor are taken for equal, even into different numbers of parts."""
    x, count = node.operand(0), len(node.outputs)
    if "num_outputs" in node.attributes:
        return 0
    if count not in by_count:
        last = next(reversed(by_count.values()), None)
        by_count[count] = x if last is None else _barrier(Builder(node, context), last)
    node.graph.set_input(node, 0, by_count[count])
    return by_count[count] is not x


def _restate_size(node: Node, context: Context) -> int:
    """onnxruntime believes ONNX's inference at load, so the barrier tells it the kernel's size."""
    shape = node.output.shape
    if shape is None or (node.op == "Slice" and min(static(node, "steps") or [1]) > 0):
        return 0
    believed = facts_from_onnx(node)[0].shape or ()
    disputed = [
        isinstance(ours, int) and isinstance(theirs, int) and ours != theirs
        for ours, theirs in zip(shape, believed, strict=False)
    ]
    target = [size if wrong else 0 for size, wrong in zip(shape, disputed, strict=False)]
    if not any(target):
        return 0
    results = [v for v in node.results() if not all(map(traits.is_barrier, v.users()))]
    builder = Builder(node, context)
    builder.before = node.next
    for value in results:
        uses = list(value.uses)
        restated = _barrier(builder, value, target)
        value.name, restated.name = restated.name, value.name
        value.info, restated.info = None, value.info
        for reader, position in uses:
            node.graph.set_input(reader, position, restated)
    return len(results)


def _hide_branch_shapes(node: Node, context: Context) -> int:
    """The targets depend on the condition, which is 1 in the branch, so none can be folded."""
    branches, hidden = [node.subgraph("then_branch"), node.subgraph("else_branch")], 0
    for position, pair in enumerate(zip(*(branch.outputs for branch in branches), strict=True)):
        for branch, value in zip(branches, pair, strict=True):
            known = value.shape is not None and not traits.is_barrier(value.producer)
            if known and pair[0].shape != pair[1].shape:
                builder, condition = Builder(node, context), node.operand(0)
                builder.graph, builder.before = branch, branch.sink
                taken = condition if branch is branches[0] else builder.Not(condition)
                one = builder.Reshape(builder.Cast(taken, to=TensorProto.INT64), shape=[1])
                target = builder.Mul(builder.Shape(value), one)
                branch.set_input(branch.sink, position, _barrier(builder, value, target))
                hidden += 1
    return hidden
