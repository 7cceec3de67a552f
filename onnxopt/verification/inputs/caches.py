"""Find which output of a decoder continues which cache, and which branch reads the caches."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import NamedTuple

from onnx import ValueInfoProto

from onnxopt.common.text import without_tense
from onnxopt.ir import Graph, Value
from onnxopt.ops.microsoft.attention import GROUPED, MULTI_HEAD, POSITIONS
from onnxopt.ops.standard import fixed_sizes
from onnxopt.verification.inputs.dataflow import PASS_THROUGH, constant_array, source_of
from onnxopt.verification.inputs.roles import CACHE_NAME, Roles

# For each op and result that is a cache, the operand that it continues.
_CONTINUED = {
    **{(op, 0): 0 for op in (*PASS_THROUGH, "ScatterElements", "ScatterND", "TensorScatter")},
    ("Attention", 1): 4,
    ("Attention", 2): 5,
    **{(op, 1): at.past for op, at in POSITIONS.items()},
    (MULTI_HEAD, 2): 7,
    (GROUPED, 1): 3,
    (GROUPED, 2): 4,
}


class Decoder(NamedTuple):
    """A decoder is a model that is run step by step, and returns a cache for its next step."""

    presents: dict[str, str]  # for each cache, the output that continues it
    # In a merged decoder, the input that chooses the branch, and its value for reading the cache.
    switch: str | None = None
    with_cache: bool = True


def find_decoder(graph: Graph, roles: Roles) -> Decoder | None:
    """Return how the model keeps its cache, or None if it returns none or never reads it."""
    known = {name for name, role in roles.of.items() if role == "cache"}
    # Nothing but its name shows a cache that does not grow, such as that of an encoder's states.
    named = known.union(filter(CACHE_NAME.search, roles.numbers - roles.of.keys()))
    caches = [value for value in graph.inputs if value.name in named]
    presents = dict(_paired_by_dataflow(graph, caches)) if caches else {}
    if presents or known:
        _pair_by_declaration(graph, caches, presents)
    if not presents:
        return None
    readers = {node.graph for cache in caches for node, _ in cache.uses}
    for node in (node for node in graph.nodes() if node.op == "If"):
        reading = [branch for branch in node.subgraphs if readers & {*branch.scopes()}]
        if len(reading) != 1 or graph in readers:
            continue
        flag = source_of(node.operand(0), PASS_THROUGH)
        with_cache = reading[0] is node.subgraph("then_branch")
        if flag in graph.inputs and flag.stored is None and fixed_sizes(flag.info) in ([], [1]):
            return Decoder(presents, flag.name, with_cache)
        if (pinned := constant_array(flag, 1)) is not None and pinned.any() != with_cache:
            return None
    return Decoder(presents)


def _paired_by_dataflow(graph: Graph, caches: Sequence[Value]) -> Iterator[tuple[str, str]]:
    for info, value in zip(graph.declared, graph.outputs, strict=True):
        if len(sources := set(_origins(value)).intersection(caches)) == 1:
            yield sources.pop().name, info.name


def _pair_by_declaration(graph: Graph, caches: Sequence[Value], pairs: dict[str, str]) -> None:
    """Add the other caches to `pairs`: by their names, and then by their shapes and order."""
    keys: list[Callable[[ValueInfoProto], Hashable]] = [
        lambda info: without_tense(info.name),
        lambda info: (info.type.tensor_type.elem_type, *(fixed_sizes(info) or ())),
    ]
    for key in keys:
        pasts = _grouped([x.info for x in caches if x.info], pairs, key)
        outputs = _grouped(graph.declared, set(pairs.values()), key)
        for kind in (kind for kind in pasts if len(pasts[kind]) == len(outputs[kind])):
            pairs.update(zip(pasts[kind], outputs[kind], strict=True))


def _grouped(
    infos: Sequence[ValueInfoProto],
    taken: Collection[str],
    key: Callable[[ValueInfoProto], Hashable],
) -> dict[Hashable, list[str]]:
    groups = defaultdict(list)
    for info in (info for info in infos if info.name not in taken):
        groups[key(info)].append(info.name)
    return groups


def _origins(start: Value) -> Iterator[Value]:
    """Yield the tensors whose elements are passed on to `start`, from any branch."""
    pending, seen = [start], {start}
    for value in pending:
        yield value
        if (node := value.producer) is None:
            continue
        index, sources = node.outputs.index(value), list[Value | None]()
        if node.op == "If":
            sources += (x for b in node.subgraphs for x in b.outputs[index : index + 1])
        elif node.op == "Concat":
            sources += node.inputs
        elif (node.op, index) in _CONTINUED:
            sources.append(node.input(_CONTINUED[node.op, index]))
        pending += (new := {x for x in sources if x is not None} - seen)
        seen |= new
