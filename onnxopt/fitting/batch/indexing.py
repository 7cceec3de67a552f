"""Recognize `x[arange(batch), i]`, in which each sample touches only its own part of `x`."""

from collections.abc import Iterable

import numpy as np
from onnx import TensorProto

from onnxopt.analysis.effects import Effects
from onnxopt.fitting.batch.places import Place, shape_of
from onnxopt.fitting.batch.uniformity import Uniformity
from onnxopt.ir import Array, Graph, Node, Value, dims
from onnxopt.ir.arguments import from_front
from onnxopt.ir.dims import Dim
from onnxopt.ops import groups
from onnxopt.ops.facts import is_static, known_items
from onnxopt.passes.cleanup import sweep
from onnxopt.rewrite.builder import Builder
from onnxopt.rewrite.target import Target

_BATCH_DIMS_OPSET = 12


def index_by_sample(graph: Graph, inputs: Iterable[Value], batch: int) -> None:
    """Give each such node behind `inputs` a form that does not count the samples."""
    varying, uniformity = set(inputs), Uniformity(batch)
    for node in graph.nodes():
        if node.op in ("Shape", "Size") or varying.isdisjoint(node.operands()):
            continue
        varying.update(node.results())
        if node.frozen or any(value.shape is None for value in node.operands()):
            continue
        builder, new = Builder(node, Target()), None
        if node.op == "ScatterND":
            new = _with_batch_last(node, batch, uniformity, builder)
        elif node.op in ("Gather", "GatherND") and node.operand(0) in varying and batch > 1:
            new = _with_batch_dims(node, batch, builder)
        if new is not None:
            graph.replace(node.output, new)
            varying.add(new)
    sweep(graph, Effects().is_removable)


def _with_batch_last(
    node: Node, batch: int, uniformity: Uniformity, graph: Builder
) -> Value | None:
    """Return a ScatterND's result from one sample's indices, if all samples have the same."""
    x, indices, updates = node.operands()
    shape, picks = shape_of(x), shape_of(indices)
    if len(picks) < 2 or picks[-1] == 1 or not shape[0] == picks[0] == batch:
        return None
    rest = _without_sample(indices, batch, graph)
    if rest is None or rest.shape is None or not uniformity.holds(rest, Place(0)):
        return None
    x, updates = (graph.Transpose(v, perm=[*range(1, len(shape_of(v))), 0]) for v in (x, updates))
    result = graph.node("ScatterND", x, graph.Gather(rest, graph.integers(0)), updates, like=node)
    return graph.Transpose(result.output, perm=[len(shape) - 1, *range(len(shape) - 1)])


def _with_batch_dims(node: Node, batch: int, graph: Builder) -> Value | None:
    """Return the node's result from a GatherND with `batch_dims`, if that is sure to be equal."""
    if graph.opset < _BATCH_DIMS_OPSET:
        return None
    x, indices = node.operands()
    shape, picks = shape_of(x), shape_of(indices)
    if picks[:1] != (batch,):
        return None
    if node.op == "GatherND":
        if node.get("batch_dims", 0) or shape[0] != batch or len(picks) < 2 or picks[-1] == 1:
            return None
        rest = _without_sample(indices, batch, graph)
        return rest and graph.node("GatherND", x, rest, like=node, batch_dims=1).output
    rows = dims.quotient(shape[0], batch)
    if from_front(node.get("axis", 0), len(shape)) or rows is None or not is_static(shape[1:]):
        return None
    if (own := _within_sample(indices, batch, rows, graph)) is None:
        return None
    own = graph.Unsqueeze(graph.Cast(own, to=TensorProto.INT64), axes=[len(picks)])
    return graph.GatherND(graph.Reshape(x, shape=[batch, -1, *shape[1:]]), own, batch_dims=1)


def _numbers(batch: int, rank: int) -> Array:
    """Return the number of each sample, along the first of `rank` axes."""
    return np.arange(batch).reshape(batch, *[1] * (rank - 1))


def _without_sample(indices: Value, batch: int, graph: Builder) -> Value | None:
    """Return indices less their first column, if that counts the samples."""
    rank, joined = len(shape_of(indices)), indices.producer
    if indices.const is not None:
        array = indices.const.numpy()
        counts = (array[..., :1] == _numbers(batch, rank)).all()
        return graph.integers(array[..., 1:]) if counts else None
    if joined is None or joined.op != "Concat" or joined.get("axis") not in (-1, rank - 1):
        return None
    first, *others = joined.operands()
    if first.shape is None or first.shape[-1] != 1 or not _counts(first, batch):
        return None
    return others[0] if len(others) == 1 else graph.Concat(*others, axis=rank - 1)


def _counts(value: Value, batch: int) -> bool:
    """Return whether each element is its own index along the first axis, of size `batch`."""
    if value.shape is None or value.shape[:1] != (batch,):
        return False
    if value.const is not None:
        return bool((value.const.numpy() == _numbers(batch, len(value.shape))).all())
    if (node := value.producer) is None or not node.inputs:
        return False
    source = node.operand(0)
    is_widened = node.op == "Expand" and len(source.shape or ()) == len(value.shape)
    return (is_widened or node.op in groups.RESHAPING) and _counts(source, batch)


def _within_sample(indices: Value, batch: int, rows: Dim, graph: Builder) -> Value | None:
    """Return indices into all rows as indices into the sample's own, if they stay among those."""
    rank, added = len(shape_of(indices)), indices.producer
    if indices.const is not None and isinstance(rows, int):
        own = indices.const.numpy() - rows * _numbers(batch, rank)
        return graph.integers(own) if ((own >= 0) & (own < rows)).all() else None
    if added is None or added.op != "Add":
        return None
    for local, starts in (added.operands(), added.operands()[::-1]):
        items, shape = known_items(starts), _numbers(batch, rank).shape
        if items is None or items.shape != shape or not _is_below(local, rows):
            continue
        if list(items.flat) == [rows * sample for sample in range(batch)]:
            return graph.Add(local, graph.constant(np.zeros(shape), local.dtype))
    return None


def _is_below(value: Value, limit: Dim) -> bool:
    """Return whether all elements are sure to be from 0 to below `limit`."""
    if (node := value.producer) is None:
        return False
    if node.op in groups.REARRANGING:
        return _is_below(node.operand(0), limit)
    if node.op in ("ArgMax", "ArgMin") and node.operand(0).shape is not None:
        return dims.at_most(shape_of(node.operand(0))[node.get("axis", 0)], limit)
    if node.op == "Range" and value.shape is not None:
        start, _, step = map(known_items, node.operands())
        counts = start is not None and step is not None and (start.item(), step.item()) == (0, 1)
        return counts and dims.at_most(shape_of(value)[0], limit)
    return False
