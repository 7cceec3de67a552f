"""Fold constants. What a fold would add to the file is worked out before it is computed.

Nodes are judged in connected groups: a weight that is cut into slices and joined again costs
nothing as a whole, though each slice alone would be a copy.
"""

import heapq
import math
from collections.abc import Iterable, Iterator, Sequence

from onnx import AttributeProto, TensorProto, TypeProto

from onnxopt.analysis.effects import Effects
from onnxopt.common.errors import RunError
from onnxopt.common.units import MIB
from onnxopt.ir import Model, Node, Tensor, Value
from onnxopt.ir.payload import Vault
from onnxopt.ir.schemas import schema_of
from onnxopt.ir.tensor import LARGE, byte_size, is_integer
from onnxopt.ops import groups
from onnxopt.ops.standard import infer_with_onnx
from onnxopt.passes.context import Context
from onnxopt.passes.quick_fold import quick_fold
from onnxopt.rewrite.builder import Builder
from onnxopt.rewrite.rules import Apply
from onnxopt.runtime.evaluate import evaluate

# Operands and results together. A larger node is left alone, unless its result is a view.
_MEMORY_PER_NODE = 96 * MIB
_MEMORY_PER_BATCH = 32 * MIB
_NODES_PER_BATCH = 500
_HEADER = 12  # of an initializer, beside its name

_NEVER_FOLDED = groups.QUANTIZATION | {"Constant", "Identity"}


def fold_constants(model: Model, context: Context) -> int:
    """Nodes with constant operands become constants, within the growth budget."""
    folded = 0
    for root in model.roots():
        # A result can decide the size of the next one, which is only then judged. Such waves
        # follow the new constants, and a last one through the whole graph finds what they missed.
        readers: list[Node] = []
        while True:
            wave = _Wave(context)
            for node in wave.behind(readers) if readers else root.all_nodes():
                wave.collect(node)
            progress = wave.fold_groups()
            folded += wave.folded
            if not progress and not readers:
                break
            readers = [reader for value in wave.constants for reader, _ in value.uses] * progress
    return folded


class _Wave:
    """A wave collects the nodes whose results have known sizes, and folds them in groups."""

    def __init__(self, context: Context) -> None:
        self.folded = 0
        self.constants: list[Value] = []  # the results of the folded nodes
        self._context, self._effects = context, Effects()
        self._candidates: list[Node] = []
        self._types: dict[Value, TypeProto] = {}  # of the candidates' results
        self._sizes: dict[Value, int] = {}

    def behind(self, readers: list[Node]) -> Iterator[Node]:
        """Go through these nodes in order, and through the readers of all that get collected."""
        heap: list[tuple[tuple[float, ...], int, Node]] = []
        seen: set[Node] = set()
        while True:
            for node in readers:
                if node not in seen and node is not node.graph.sink:
                    seen.add(node)
                    heapq.heappush(heap, (node.place, len(seen), node))
            if not heap:
                return
            yield (node := heapq.heappop(heap)[-1])
            known = (value for value in node.results() if value.const or value in self._sizes)
            readers = [reader for value in known for reader, _ in value.uses]

    def collect(self, node: Node) -> None:
        """Fold a node if that is quick and affordable, or else size it up."""
        for value in node.inputs:
            if value is not None and value.const is None and value not in self._sizes:
                return
        if self._is_foldable(node):
            self._consider(node)

    def _is_foldable(self, node: Node) -> bool:
        # A loop may run for any length of time, and a function's results have no known size.
        if node.frozen or node.subgraphs or node.op in _NEVER_FOLDED or not schema_of(node):
            return False
        if node in self._context.unfoldable or not node.is_used or node.is_barrier:
            return False
        return self._effects.is_pure(node) and not any(map(_holds_ticket, node.proto.attribute))

    def _consider(self, node: Node) -> None:
        operands = [value.const if value else None for value in node.inputs]
        ready = all(value.const for value in node.operands())
        quick = quick_fold(node, operands) if ready else None
        if quick is not None:
            if self._afford(node, {node.output: quick.nbytes}):
                self._commit([node], {node.output: quick})
                return
            types: Sequence[TypeProto | None] = [quick.type_proto()]
        elif _may_trap(node, self._types):
            return
        else:
            types = infer_with_onnx(node, [self._type(v) if v else None for v in node.inputs])
        results = {v: kind for v, kind in zip(node.outputs, types, strict=True) if v is not None}
        sizes = {v: size for v, kind in results.items() if (size := _size_of(kind)) is not None}
        memory = sum(sizes.values()) + sum(map(self._size, node.operands()))
        dtypes = {kind.tensor_type.elem_type for kind in results.values() if kind}
        if self._context.target.exact and quick is None and TensorProto.FLOAT16 in dtypes:
            return  # onnxruntime keeps float32 precision between float16 nodes
        if len(sizes) < len(results):
            # A byte can become an eight-byte index for each axis.
            if ready and node.op in groups.SELECTING and memory <= MIB:
                self._fold_then_measure(node)
        elif TensorProto.STRING in dtypes:
            # These sizes count strings, each of which may be as long as all the operands.
            if ready and sum(sizes.values()) * memory <= _MEMORY_PER_NODE:
                self._fold_then_measure(node)
        elif quick is not None or memory <= _MEMORY_PER_NODE:
            self._candidates.append(node)
            self._sizes.update(sizes)
            self._types.update((value, kind) for value, kind in results.items() if kind)

    def _type(self, value: Value) -> TypeProto:
        return self._types[value] if value.const is None else value.const.type_proto()

    def _size(self, value: Value) -> int:
        return self._sizes[value] if value.const is None else value.const.nbytes

    def _growths(self, nodes: Sequence[Node], sizes: dict[Value, int]) -> list[int]:
        """Return the bytes that the file gains if `nodes` are folded, up to and including each."""
        growths, growth = [], 0
        unread: dict[Value, int] = {}
        for node in nodes:
            growth -= node.proto.ByteSize()
            growth += sum(sizes[v] + len(v.name) + _HEADER for v in node.results() if v.uses)
            for value in node.operands():
                unread[value] = unread.get(value, len(value.uses)) - 1
                if not unread[value]:
                    stored = value.const.stored_size if value.const else sizes[value]
                    growth -= stored + len(value.name) + _HEADER
            growths.append(growth)
        return growths

    def _afford(self, node: Node, sizes: dict[Value, int]) -> bool:
        return self._context.budget.spend(self._growths([node], sizes)[0])

    def _fold_then_measure(self, node: Node) -> None:
        results = self._compute([node])
        sizes = {value: tensor.nbytes for value, tensor in results.items()}
        if results and self._afford(node, sizes):
            self._commit([node], results)
        else:
            self._context.unfoldable.add(node)

    def fold_groups(self) -> bool:
        """Fold the affordable groups. Returns whether another wave could find more."""
        budget, chosen = self._context.budget, []
        for group in _connected(self._candidates):
            growths = self._growths(group, self._sizes)
            lengths = range(len(group), 0, -1)
            if length := next((n for n in lengths if budget.spend(growths[n - 1])), 0):
                chosen.append(group[:length])
            else:
                ready = (node for node in group[1:] if all(v.const for v in node.operands()))
                chosen += [[node] for node in ready if self._afford(node, self._sizes)]
        results = self._compute([node for group in chosen for node in group])
        for group in chosen:
            # Half a group could be far larger than the whole, so a failure voids all of it.
            if self._context.unfoldable.isdisjoint(group):
                self._commit(group, results)
        return bool(chosen)

    def _compute(self, nodes: list[Node]) -> dict[Value, Tensor]:
        """Return the results of the nodes, and mark each node that fails as unfoldable."""
        results: dict[Value, Tensor] = {}
        for batch in self._batches(nodes):
            if len(batch) > 1 and self._run(batch, results):
                continue
            for node in batch:
                if not all(value.const or value in results for value in node.operands()):
                    continue
                operands = [(v.const or results[v]) if v else None for v in node.inputs]
                if (quick := quick_fold(node, operands)) is not None:
                    results[node.output] = quick
                elif not self._run([node], results):
                    self._context.unfoldable.add(node)
        return results

    def _batches(self, nodes: list[Node]) -> Iterator[list[Node]]:
        batch: list[Node] = []
        total = 0
        for node in nodes:
            memory = sum(self._sizes.get(value, 0) for value in node.results())
            memory += sum(map(self._size, node.operands()))
            if batch and (total + memory > _MEMORY_PER_BATCH or len(batch) == _NODES_PER_BATCH):
                yield batch
                batch, total = [], 0
            batch.append(node)
            total += memory
        if batch:
            yield batch

    def _run(self, batch: list[Node], results: dict[Value, Tensor]) -> bool:
        inside = set(batch)
        operands = (v for node in batch for v in node.operands() if v.producer not in inside)
        if not all(value.const or value in results for value in operands):
            return False
        wanted = [v for node in batch for v in node.results() if _is_read_outside(v, inside)]
        try:
            found = dict(zip(wanted, evaluate(batch, results, wanted), strict=True))
        except (RunError, UnicodeError):
            return False
        # Where onnxruntime and the specification disagree on a shape, neither is written down.
        if any(v in self._types and found[v].type_proto() != self._types[v] for v in wanted):
            return False
        results.update(found)
        return True

    def _commit(self, nodes: Sequence[Node], results: dict[Value, Tensor]) -> None:
        operands = [value for node in nodes for value in node.operands()]
        for node in nodes:
            node.graph.remove(node)
        for node in nodes:
            for value in node.results():
                if value.uses:
                    node.graph.make_constant(value, results[value])
                    self.constants.append(value)
        for value in operands:
            if not value.uses and value in value.graph.initializers:
                value.graph.drop_initializer(value)
        self.folded += len(nodes)


def node_folder(context: Context) -> Apply:
    """Return the follow-up that does the work of `fold_constants` on one node."""

    def fold(node: Node, graph: Builder) -> dict[Value, Value] | None:
        if not all(value.const for value in node.operands()):
            return None
        results = _SingleFold(context).results_of(node)
        return {value: graph.store(tensor) for value, tensor in results.items() if value.uses}

    return fold


class _SingleFold(_Wave):
    """This wave has one node, and hands out its results in place of changing the graph."""

    def results_of(self, node: Node) -> dict[Value, Tensor]:
        self._results: dict[Value, Tensor] = {}
        if self._is_foldable(node):
            self._consider(node)
            self.fold_groups()
        return self._results

    def _commit(self, nodes: Sequence[Node], results: dict[Value, Tensor]) -> None:
        self._results = results


def _connected(nodes: list[Node]) -> Iterable[list[Node]]:
    """Group nodes that pass results to each other or share a large constant, in their order."""
    leader = {node: node for node in nodes}

    def find(node: Node) -> Node:
        while leader[node] is not node:
            leader[node] = leader[leader[node]]
            node = leader[node]
        return node

    first_reader: dict[Value, Node] = {}
    for node in nodes:
        for value in node.operands():
            if value.producer is not None:
                leader[find(node)] = find(value.producer)
            elif value.const is not None and value.const.nbytes >= LARGE:
                leader[find(node)] = find(first_reader.setdefault(value, node))
    by_leader: dict[Node, list[Node]] = {}
    for node in nodes:
        by_leader.setdefault(find(node), []).append(node)
    return by_leader.values()


def _is_read_outside(value: Value, nodes: set[Node]) -> bool:
    return any(node not in nodes for node, _ in value.uses)


def _may_trap(node: Node, types: dict[Value, TypeProto]) -> bool:
    """Return whether an integer division might kill the process: by 0, or the lowest by -1."""
    if node.op not in ("Div", "Mod"):
        return False
    divisor = node.operand(1).const
    dtype = divisor.dtype if divisor else types[node.operand(1)].tensor_type.elem_type
    if not is_integer(dtype):
        return False
    if divisor is None or divisor.nbytes > _MEMORY_PER_NODE:
        return True
    return not divisor.numpy().all() or bool((divisor.numpy() == -1).any())


def _holds_ticket(attribute: AttributeProto) -> bool:
    return attribute.type == AttributeProto.TENSOR and attribute.t.raw_data.startswith(Vault.MARK)


def _size_of(kind: TypeProto | None) -> int | None:
    """Return the size of a tensor type in bytes, or in strings, if its shape is known."""
    if kind is None or not kind.tensor_type.HasField("shape") or not kind.tensor_type.elem_type:
        return None
    dims = kind.tensor_type.shape.dim
    if not all(dim.HasField("dim_value") and dim.dim_value >= 0 for dim in dims):
        return None
    shape, dtype = tuple(dim.dim_value for dim in dims), kind.tensor_type.elem_type
    return math.prod(shape) if dtype == TensorProto.STRING else byte_size(dtype, shape)
