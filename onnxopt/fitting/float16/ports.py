"""Decide which inputs and outputs --float16-io converts, and say why the others stay in float32."""

import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence

from onnxopt.common.text import listed, without_tense
from onnxopt.fitting.float16.exactness import Exactness
from onnxopt.fitting.float16.overflow import is_unfit, unbounded_values, unfit_values
from onnxopt.fitting.float16.ranges import FLOAT, Ranges, floats
from onnxopt.ir import Graph, Node, Value

_KEPT = "--keep-float32 names them"  # which the report need not tell the user
# optimum feeds an encoder's output to its decoders under one of these names.
_ALIASES = dict.fromkeys(("encoder_hidden_states", "encoder_outputs"), "last_hidden_state")


def link_of(port: str) -> str:
    """Return a key that is equal for an output and the input that its name says it feeds."""
    stem = without_tense(_ALIASES.get(port, port))
    return re.sub(r"(?<=^[hc])0$|n$", "", stem) or port  # as in h0 and hn, or state and stateN


def float32_ports(graph: Graph) -> dict[str, Value]:
    ports = [*graph.inputs, *graph.outputs]
    return {value.name: value for value in floats(ports) if value.container is None}


def branch_results(value: Value) -> list[tuple[Graph, int]]:
    """Return where each branch returns the value, if it comes from an If and is only returned."""
    node = value.producer
    if node is None or node.op != "If" or node.frozen or len(value.uses) != 1:
        return []
    return [(branch, node.outputs.index(value)) for branch in node.subgraphs]


def kept_ports(
    graph: Graph,
    order: Sequence[Node],
    ranges: Ranges,
    exact: Exactness,
    keep: Collection[str],
    caches: Mapping[str, str],
) -> dict[str, str]:
    """Return the ports that stay in float32, each with the reason.

    `caches` has the output that continues each input of a decoder. Outputs must be bound.
    """
    unfit, ports = unfit_values(order, ranges), float32_ports(graph)

    def reason(port: Value) -> str | None:
        if port.name in keep:
            return _KEPT
        if port.stored is not None or port.name in graph.annotated:
            return "an initializer or an annotation has their type"
        sources = list(_sources(port))
        if any(value in exact.values for value in sources):
            return "they need more digits than float16 has"
        if any(value.uses and value.const is None and not ranges.of(value) for value in sources):
            return "their range could not be measured"
        if any(value in unfit or (value.const and is_unfit(value, ranges)) for value in sources):
            return "they need more range than float16 has"
        return None

    kept = {name: text for name, port in ports.items() if (text := reason(port))}
    # Whoever feeds float16 vouches for the range of that input.
    vouched = {value for value in floats(graph.inputs) if value.name not in kept}
    unbounded = unbounded_values(order, ranges, vouched)
    for name, port in ports.items():
        if name not in kept and port.producer and not unbounded.isdisjoint(_sources(port)):
            kept[name] = "other inputs may take them beyond float16's range"
    for group in _linked(graph, ports, caches):
        if not kept.keys().isdisjoint(group):
            for name in group:
                kept.setdefault(name, "they feed or continue a port that stays")
    return kept


def notes_on(kept: Mapping[str, str]) -> list[str]:
    names = defaultdict[str, list[str]](list)
    for name, reason in kept.items():
        names[reason].append(name)
    return [
        f"--float16-io left these ports in float32, since {reason}: {listed(ports, 8)}"
        for reason, ports in names.items()
        if reason != _KEPT
    ]


def _sources(value: Value) -> Iterator[Value]:
    """Yield the value, or what the branches return in its place."""
    node = value.producer
    if node is None or node.op != "If":
        yield value
        return
    for branch in node.subgraphs:
        yield from _sources(branch.outputs[node.outputs.index(value)])


def _linked(graph: Graph, ports: Collection[str], caches: Mapping[str, str]) -> list[list[str]]:
    """Return the groups of ports that callers feed into each other, by dataflow or else by name."""
    groups = defaultdict[Hashable, list[str]](list)
    presents = set(caches.values())
    for name in ports:
        is_paired = name in caches or name in presents
        groups[(caches.get(name, name),) if is_paired else link_of(name)].append(name)
    inputs = {value.name for value in graph.inputs if value.dtype == FLOAT}
    return [names for names in groups.values() if 0 < len(inputs.intersection(names)) < len(names)]
