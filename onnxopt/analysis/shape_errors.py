"""Find a node that cannot run on the shapes that reach it."""

import math
from collections.abc import Callable, Iterator

from onnxopt.analysis.inference import Inference, open_branches
from onnxopt.ir import Graph, Model, Node, Value, dims
from onnxopt.ir.arguments import argument
from onnxopt.ir.dims import Dim
from onnxopt.ops import groups
from onnxopt.ops.facts import is_static, known_items, static
from onnxopt.ops.layers import BATCHED_GEMM_OPSET


def shape_errors(model: Model) -> Iterator[Node]:
    """Return the nodes that fail on every input, in order. A run may show further ones."""
    inference = Inference(supposing=True)
    inference.parts_of(model.graph)
    return _within(model.graph, inference.failing)


def describe_shape_error(node: Node) -> str:
    """Say that a node cannot take its operands, and give their shapes."""
    operands = (f"{value.name!r} {shape_text(value)}" for value in node.operands()[:4])
    return f"{node} cannot take {' and '.join(operands)}"


def shape_text(value: Value) -> str:
    if value.shape is None:
        return "of unknown shape"
    return f"[{', '.join('?' if '?' in repr(dim) else repr(dim) for dim in value.shape)}]"


def _within(graph: Graph, failing: set[Node]) -> Iterator[Node]:
    for node in graph.nodes():
        if node.op == "If" and len(node.subgraphs) == 2:
            found = [next(_within(branch, failing), None) for branch in open_branches(node)]
            if None not in found and found[-1] is not None:
                yield found[-1]
        elif node in failing or _misfits(node):
            yield node


def _misfits(node: Node) -> bool:
    check = _CHECKS.get(node.op)
    if check is None or node.frozen or any(value.shape is None for value in node.operands()):
        return False
    try:
        return check(node, *(value.shape for value in node.operands()))
    except (IndexError, TypeError):  # the rank is wrong, or the node is not valid at all
        return True


def _differ(a: Dim, b: Dim) -> bool:
    return isinstance(a, int) and isinstance(b, int) and a != b


def _conv(node: Node, x: dims.Shape, weight: dims.Shape, *_: dims.Shape) -> bool:
    if node.op == "ConvTranspose":
        return len(x) != len(weight) or _differ(x[1], weight[0])
    # Inference leaves the shape out where a size would be negative.
    sizes = node.output.shape
    return sizes is None or 0 in sizes[2:] or _differ(x[1], weight[1] * node.get("group", 1))


def _gemm(node: Node, a: dims.Shape, b: dims.Shape, *_: dims.Shape) -> bool:
    if len(a) != 2 and node.graph.opset < BATCHED_GEMM_OPSET:
        return True
    inner = a[-2:][0] if node.get("transA", 0) else a[-1]
    return _differ(inner, b[bool(node.get("transB", 0))])


def _by_channel(node: Node, x: dims.Shape, scale: dims.Shape, *_: dims.Shape) -> bool:
    return len(x) > 1 and _differ(x[1], scale[0])


def _recurrent(node: Node, x: dims.Shape, weight: dims.Shape, *_: dims.Shape) -> bool:
    return _differ(x[2], weight[2])


def _concat(node: Node, *shapes: dims.Shape) -> bool:
    axis = range(len(shapes[0]))[node.get("axis", 1)]
    filled = [s[:axis] + s[axis + 1 :] for s in shapes if all(map(dims.is_positive, s))]
    return any(any(map(_differ, filled[0], other)) for other in filled)


def _split(node: Node, x: dims.Shape, *_: dims.Shape) -> bool:
    sizes = static(node, "split")
    return bool(sizes) and _differ(sum(sizes), x[node.get("axis", 0)])


def _reshape(node: Node, x: dims.Shape, *_: dims.Shape) -> bool:
    target, counts = static(node, "shape"), (x, node.output.shape or x)
    before, after = (dims.if_nonempty(dims.product(shape)) for shape in counts)
    for factor in (dims.quotient(before, after), dims.quotient(after, before)):
        if isinstance(factor, int) and factor > 1:  # only an empty tensor would fit
            return True
    if not target or -1 not in target or 0 in target or not is_static(x):
        return False
    return bool(math.prod(x) % math.prod(target))


def _gather(node: Node, x: dims.Shape, *_: dims.Shape) -> bool:
    size, indices = x[node.get("axis", 0)], node.operand(1).const
    source = node.operand(1)
    while source.producer is not None and source.producer.op in groups.RESHAPING:
        source = source.producer.operand(0)
    if source.producer is not None and source.producer.op == "Range":  # such as positions
        start, _limit, step = (known_items(value) for value in source.producer.operands())
        counts = start is not None and step is not None and (start.item(), step.item()) == (0, 1)
        return counts and source.shape is not None and dims.at_most(size + 1, source.shape[0])
    if not isinstance(size, int) or indices is None or not 0 < indices.size <= 1 << 16:
        return False
    return not -size <= indices.numpy().min() <= indices.numpy().max() < size


def _layer_normalization(node: Node, x: dims.Shape, scale: dims.Shape, *_: dims.Shape) -> bool:
    return any(b != 1 and _differ(a, b) for a, b in zip(x[::-1], scale[::-1], strict=False))


def _top_k(node: Node, x: dims.Shape, *_: dims.Shape) -> bool:
    k = argument(node, "k", None)
    return isinstance(k, int) and (k < 0 or dims.at_most(x[node.get("axis", -1)] + 1, k))


# What inference leaves to the runtime, since it needs none of it to find a shape.
_CHECKS: dict[str, Callable[..., bool]] = {
    **dict.fromkeys(("Conv", "ConvInteger", "ConvTranspose"), _conv),
    **dict.fromkeys(("BatchNormalization", "InstanceNormalization"), _by_channel),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), _recurrent),
    "Concat": _concat,
    "Gather": _gather,
    "Gemm": _gemm,
    "LayerNormalization": _layer_normalization,
    "Reshape": _reshape,
    "Split": _split,
    "TopK": _top_k,
}
