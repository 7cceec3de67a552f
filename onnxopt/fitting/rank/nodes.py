"""Build a node anew with fewer axes. Each function returns a stand-in for each of its results."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TypeVar

from onnx import TensorProto

from onnxopt.fitting.rank.views import Groups, StandIn, Views, broadcast_runs, padded, runs
from onnxopt.ir import Node, Value, dims
from onnxopt.ir.arguments import from_front, operand_for
from onnxopt.ir.dims import Shape
from onnxopt.ops import groups
from onnxopt.ops.axes import mixed_axes
from onnxopt.ops.facts import static, symbolic
from onnxopt.ops.forms import NoFormError
from onnxopt.ops.indexing import reduced_axes, slice_arguments

_T = TypeVar("_T")
Rebuild = Callable[[Node, list[StandIn], Views], Sequence[Value]]
REBUILDS: dict[str, Rebuild] = {}
_PER_AXIS_OPSET = 13


def _rebuilds(*ops: str) -> Callable[[Rebuild], Rebuild]:
    def register(rebuild: Rebuild) -> Rebuild:
        REBUILDS.update(dict.fromkeys(ops, rebuild))
        return rebuild

    return register


def shape_of(value: Value) -> Shape:
    if value.shape is None:
        raise NoFormError(f"has {value.name!r}, whose rank is not known")
    return value.shape


def _constant(found: _T | None, name: str) -> _T:
    if found is None:
        raise NoFormError(f"has {name} that only a run can tell")
    return found


def _again(node: Node, views: Views, *operands: Value | None, **arguments: object) -> list[Value]:
    """Return the results of the same node on other operands."""
    count = len(node.outputs)
    return views.graph.node(node.op, *operands, results=count, like=node, **arguments).results()


def _around(shape: Shape, axes: Collection[int]) -> tuple[Groups, list[int]]:
    """Merge the axes between the given ones, and say where those stand afterwards."""
    found = runs(a if a in axes else None if size == 1 else "rest" for a, size in enumerate(shape))
    return found, [found.index([axis]) for axis in axes]


def _in_turns(x: StandIn, axes: list[int], limit: int) -> Iterator[list[int]]:
    """Split the axes that a node changes into sets that can each be kept apart within the limit."""
    shape, turn = (2,) * len(x.shape), list[int]()  # an axis of size 1 may have grown by its turn
    for axis in axes:
        if turn and len(_around(shape, [*turn, axis])[0]) > limit:
            yield turn
            turn = []
        turn.append(axis)
    yield from filter(None, [turn])


@_rebuilds(*groups.RESHAPING, "Identity")
def _reshape(node: Node, operands: list[StandIn], views: Views) -> list[Value]:
    return [operands[0].value]


@_rebuilds("Shape")
def _shape(node: Node, operands: list[StandIn], views: Views) -> list[Value]:
    return [views.sizes(operands[0].shape[node.get("start", 0) : node.get("end")])]


@_rebuilds("Size")
def _size(node: Node, operands: list[StandIn], views: Views) -> list[Value]:
    return _again(node, views, operands[0].value)


@_rebuilds("ConstantOfShape")
def _fill(node: Node, operands: list[StandIn], views: Views) -> list[Value]:
    return _again(node, views, views.sizes([dims.product(shape_of(node.output))]))


@_rebuilds("Transpose")
def _transpose(node: Node, operands: list[StandIn], views: Views) -> list[Value]:
    (x,) = operands
    return [views.transposed(x, node.get("perm", range(len(x.shape))[::-1])).value]


@_rebuilds("Expand")
def _expand(node: Node, operands: list[StandIn], views: Views) -> list[Value]:
    return [views.expanded(operands[0], shape_of(node.output)).value]


@_rebuilds("Tile")
def _tile(node: Node, operands: list[StandIn], views: Views) -> list[Value]:
    x, repeats = operands[0], _constant(symbolic(node, "repeats", None), "repeats")
    spread = tuple(size for size in x.shape for size in (1, size))
    result = tuple(size for pair in zip(repeats, x.shape, strict=True) for size in pair)
    return [views.expanded(StandIn(x.value, spread), result).value]


def _broadcast(operands: list[StandIn], result: Shape, views: Views, own: int = 0) -> list[Value]:
    """Return views that broadcast as the operands do. Their last `own` axes take no part."""
    rank = len(result)
    operands = [StandIn(x.value, padded(x.shape, rank + own)) for x in operands]
    # An operand that alternates between being repeated and not is written out, the largest first.
    for index in sorted(range(len(operands)), key=lambda index: operands[index].shape.count(1)):
        if len(broadcast_runs([x.shape for x in operands], result)) + own > views.limit:
            operands[index] = views.expanded(operands[index], result + operands[index].shape[rank:])
    found = broadcast_runs([x.shape for x in operands], result)
    return [views.view(x, found + [[axis] for axis in range(rank, rank + own)]) for x in operands]


@_rebuilds(*groups.ELEMENTWISE - {"Clip"}, "PRelu")
def _elementwise(node: Node, operands: list[StandIn], views: Views) -> list[Value]:
    return _again(node, views, *_broadcast(operands, shape_of(node.output), views))


@_rebuilds("CastLike", "Clip", "DynamicQuantizeLinear")
def _with_scalars(node: Node, operands: list[StandIn], views: Views) -> list[Value]:
    rest = iter(operands[1:])
    return _again(
        node, views, operands[0].value, *(v and next(rest).value for v in node.inputs[1:])
    )


@_rebuilds("DequantizeLinear", "QuantizeLinear")
def _quantize(node: Node, operands: list[StandIn], views: Views) -> list[Value]:
    x, scale = operands[:2]
    if scale.shape in ((), (1,)):
        return _again(node, views, x.value, *node.inputs[1:])
    if len(scale.shape) > 1:
        raise NoFormError("is quantized in blocks")
    if views.graph.opset < _PER_AXIS_OPSET:
        raise NoFormError(f"has a scale for each channel, which needs opset {_PER_AXIS_OPSET}")
    found, (axis,) = _around(x.shape, [from_front(node.get("axis", 1), len(x.shape))])
    return _again(node, views, views.view(x, found), *node.inputs[1:], axis=axis)


@_rebuilds("MatMul")
def _matmul(node: Node, operands: list[StandIn], views: Views) -> list[Value]:
    a, b = operands
    batch = shape_of(node.output)[: -(len(a.shape) > 1) - (len(b.shape) > 1)]
    if len(b.shape) <= 2:
        rows = views.reshaped(a.value, (dims.product(a.shape[:-1]), a.shape[-1]))
        return _again(node, views, rows, b.value)
    a = StandIn(a.value, padded(a.shape, 2))
    return _again(node, views, *_broadcast([a, b], batch, views, 2))


@_rebuilds("Concat")
def _concat(node: Node, operands: list[StandIn], views: Views) -> list[Value]:
    result = shape_of(node.output)
    found, (axis,) = _around(result, [from_front(node.get("axis", 1), len(result))])
    return _again(node, views, *(views.view(x, found) for x in operands), axis=axis)


_DEFAULT_AXES = {"ArgMax": 0, "ArgMin": 0, "Gather": 0, "Split": 0, "TopK": -1}


@_rebuilds(*_DEFAULT_AXES)
def _along_an_axis(node: Node, operands: list[StandIn], views: Views) -> list[Value]:
    x, rest = operands[0], node.inputs[1:]
    given = from_front(node.get("axis", _DEFAULT_AXES[node.op]), len(x.shape))
    found, (axis,) = _around(x.shape, [given])
    if node.op == "Gather" and len(found) + len(operands[1].shape) - 1 > views.limit:
        rest = [views.reshaped(operands[1].value, (dims.product(operands[1].shape),))]
    return _again(node, views, views.view(x, found), *rest, axis=axis)


@_rebuilds("GatherND", "ScatterND")
def _by_coordinates(node: Node, operands: list[StandIn], views: Views) -> list[Value]:
    data, indices, *updates = operands
    depth = indices.shape[-1]
    if node.get("batch_dims", 0) or not isinstance(depth, int):
        raise NoFormError("cannot do with fewer axes")
    count, row = dims.product(indices.shape[:-1]), data.shape[depth:]
    row = (dims.product(row),) if row else ()
    named, places = data.shape[:depth], views.reshaped(indices.value, (count, depth))
    if depth + len(row) > views.limit:
        named, places = (dims.product(named),), _flat_places(places, named, views)
    rows = (views.reshaped(each.value, (count, *row)) for each in updates)
    return _again(node, views, views.reshaped(data.value, (*named, *row)), places, *rows)


def _flat_places(coordinates: Value, shape: Shape, views: Views) -> Value:
    """Turn each row of coordinates into one index. A negative coordinate counts from the back."""
    graph = views.graph
    wraps = graph.Cast(graph.Less(coordinates, graph.integers(0)), to=TensorProto.INT64)
    coordinates = graph.Add(coordinates, graph.Mul(wraps, views.sizes(shape)))
    strides = views.sizes([dims.product(shape[axis + 1 :]) for axis in range(len(shape))])
    return graph.ReduceSum(graph.Mul(coordinates, strides), axes=[1], keepdims=1)


@_rebuilds("GatherElements", "ScatterElements")
def _by_element(node: Node, operands: list[StandIn], views: Views) -> list[Value]:
    """An axis along which the indices cover only a part of the data stays apart."""
    shape, picks = operands[0].shape, operands[1].shape
    given = from_front(node.get("axis", 0), len(shape))
    cropped = [axis for axis, size in enumerate(shape) if axis != given and size != picks[axis]]
    found, (axis, *_) = _around(shape, [given, *cropped])
    return _again(node, views, *(views.view(x, found) for x in operands), axis=axis)


@_rebuilds("CumSum")
def _cumulative_sum(node: Node, operands: list[StandIn], views: Views) -> list[Value]:
    x, given = operands[0], node.operand(1).const
    (summed,) = _constant(None if given is None else [given.numpy().item()], "an axis")
    found, (axis,) = _around(x.shape, [from_front(summed, len(x.shape))])
    return _again(node, views, views.view(x, found), views.graph.integers(axis))


@_rebuilds(*groups.AXIS_NORMALIZATIONS)
def _normalize(node: Node, operands: list[StandIn], views: Views) -> list[Value]:
    x, axes = operands[0], mixed_axes(node)
    found = runs((axis >= axes.start) + (axis >= axes.stop) for axis in range(len(x.shape)))
    if any(size != 1 for each in operands[1:] for size in each.shape[: -len(axes)]):
        raise NoFormError("has a scale or a bias that differs between rows")
    normalized = x.shape[axes.start :]
    rest = [
        views.expanded(StandIn(each.value, each.shape[-len(axes) :]), normalized)
        for each in operands[1:]
    ]
    vectors = [views.reshaped(each.value, (dims.product(normalized),)) for each in rest]
    return _again(node, views, views.view(x, found), *vectors, axis=int(axes.start > 0))


@_rebuilds("BatchNormalization", "GroupNormalization", "InstanceNormalization")
@_rebuilds("GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool")
def _by_channel(node: Node, operands: list[StandIn], views: Views) -> list[Value]:
    x = operands[0]
    if not node.get("spatial", 1):
        raise NoFormError("has statistics for each position")
    return _again(
        node, views, views.view(x, [[0], [1], [*range(2, len(x.shape))]]), *node.inputs[1:]
    )


@_rebuilds("MeanVarianceNormalization")
def _standardize(node: Node, operands: list[StandIn], views: Views) -> list[Value]:
    x, rank = operands[0], len(operands[0].shape)
    axes = sorted(from_front(axis, rank) for axis in node.get("axes", (0, 2, 3)) or range(rank))
    order = [axis for axis in range(rank) if axis not in axes] + axes
    x, kept = views.transposed(x, order), rank - len(axes)
    (value,) = _again(node, views, views.view(x, [[*range(kept)], [*range(kept, rank)]]), axes=[1])
    return [views.transposed(StandIn(value, x.shape), [*map(order.index, range(rank))]).value]


@_rebuilds("Trilu")
def _triangle(node: Node, operands: list[StandIn], views: Views) -> list[Value]:
    x, rank = operands[0], len(operands[0].shape)
    found, _ = _around(x.shape, [rank - 2, rank - 1])
    return _again(node, views, views.view(x, found), *node.inputs[1:])


@_rebuilds(*groups.REDUCTIONS)
def _reduce(node: Node, operands: list[StandIn], views: Views) -> list[Value]:
    x, axes = operands[0], _constant(reduced_axes(node), "axes")
    if not axes:
        return _again(node, views, x.value, *node.inputs[1:])
    reduced = [axis in axes for axis in range(len(x.shape))]
    if len(runs(reduced)) > views.limit:
        x = views.transposed(x, sorted(range(len(reduced)), key=reduced.__getitem__))
        reduced.sort()
    found = runs(reduced)
    places = [place for place, group in enumerate(found) if reduced[group[0]]]
    return _again(node, views, views.view(x, found), axes=places)


@_rebuilds("Slice")
def _slice(node: Node, operands: list[StandIn], views: Views) -> list[Value]:
    x, result, given = operands[0], shape_of(node.output), slice_arguments(node)
    if given is None:
        raise NoFormError("has axes or steps that only a run can tell")
    cuts = {from_front(axis, len(result)): bounds for axis, *bounds in given}
    for turn in _in_turns(x, sorted(cuts), views.limit):
        found, axes = _around(x.shape, turn)
        starts, ends, steps = zip(*(cuts[axis] for axis in turn), strict=True)
        bounds: dict[str, object] = {"starts": starts, "ends": ends}
        if operand_for(node, "starts") is not None:
            bounds = {"starts": views.sizes(starts), "ends": views.sizes(ends), "steps": steps}
        (value,) = _again(node, views, views.view(x, found), axes=axes, **bounds)
        x = StandIn(value, tuple((result if a in turn else x.shape)[a] for a in range(len(result))))
    return [x.value]


@_rebuilds("Pad")
def _pad(node: Node, operands: list[StandIn], views: Views) -> list[Value]:
    x, result, pads = operands[0], shape_of(node.output), _constant(static(node, "pads"), "pads")
    given = _constant(static(node, "axes", range(len(result))), "axes")
    pairs = {from_front(a, len(result)): pads[i :: len(given)] for i, a in enumerate(given)}
    for turn in _in_turns(x, sorted(axis for axis in pairs if any(pairs[axis])), views.limit):
        found, _ = _around(x.shape, turn)
        own = [
            pairs[group[0]][side] if group[0] in turn else 0 for side in (0, 1) for group in found
        ]
        (value,) = _again(node, views, views.view(x, found), None, node.input(2), pads=own)
        x = StandIn(value, tuple((result if a in turn else x.shape)[a] for a in range(len(result))))
    return [x.value]
