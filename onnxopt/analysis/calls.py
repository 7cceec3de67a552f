"""Infer the calls of local functions, in a time that does not grow with their expansion."""

from collections.abc import Callable, Hashable, Iterable, Sequence

from onnx import AttributeProto

from onnxopt.ir import Graph, Node, dims
from onnxopt.ir.dims import Dim
from onnxopt.ops.facts import Fact, fact_key, fact_of, record

# The allowance counts visits of nodes in bodies. It grows with each function and each call.
_ALLOWANCE, _PER_NODE_OF_BODY, _PER_CALL = 10_000, 32, 128


class Calls:
    """A body is inferred once for each kind of call.

    Once half the allowance is spent, calls differ only by their operands' dtypes and ranks. When
    all of it is, nothing is known of a new kind.
    """

    def __init__(self) -> None:
        self._known: dict[Hashable, list[Fact]] = {}
        self._seen: set[Node | Graph] = set()
        self._allowance, self._spent = _ALLOWANCE, 0

    def facts(
        self, call: Node, function: Graph, infer: Callable[[Sequence[Fact]], bool], mode: Hashable
    ) -> list[Fact]:
        """Return the facts of a call's results, and leave the body's own as they are.

        `infer` infers the body from these inputs, and returns whether its facts are final.
        """
        if function not in self._seen:
            self._allowance += _PER_NODE_OF_BODY * len(function.all_nodes())
        self._allowance += _PER_CALL * (call not in self._seen)
        self._seen.update((call, function))
        given = attributes_of(call, function)
        kind = function, mode, *((name, a.SerializeToString()) for name, a in given.items())
        inputs = [Fact() if value is None else fact_of(value) for value in call.inputs]
        key = kind, *map(fact_key, inputs)
        if key not in self._known and 2 * self._spent > self._allowance:
            inputs = [
                f._replace(shape=f.shape and (None,) * len(f.shape), items=None) for f in inputs
            ]
            key = kind, *map(fact_key, inputs)
        if key in self._known or self._spent > self._allowance:
            return self._known.get(key, [])

        nodes, serial = function.all_nodes(), dims.next_serial()
        own = {value: fact_of(value) for graph in function.scopes() for value in graph.values()}
        self._spent += len(nodes) + 1
        for node in (referring := [node for node in nodes if node.frozen]):
            node.bind_attributes(given)
        is_final = infer(inputs)
        facts = [fact_of(value) for value in function.outputs]
        for node in referring:
            node.bind_attributes(None)
        for value, fact in own.items():
            record(value, fact)
        if is_final:
            self._known[key] = [_in_symbols_before(serial, fact) for fact in facts]
        return facts


def attributes_of(call: Node, function: Graph) -> dict[str, AttributeProto]:
    """Return a call's attributes, with the function's defaults for those that it leaves out."""
    defaults: Iterable[AttributeProto] = getattr(function.proto, "attribute_proto", ())
    return {**{a.name: a for a in defaults}, **call.attributes}


def _in_symbols_before(serial: int, fact: Fact) -> Fact:
    """Drop the sizes that a call has made up, such as a NonZero's, which differ between calls."""

    def is_old(dim: Dim | None) -> bool:
        return dim is not None and all(atom.newest_symbol < serial for atom in dims.atoms_in(dim))

    shape = fact.shape and tuple(dim if is_old(dim) else None for dim in fact.shape)
    keeps_items = fact.items is not None and all(map(is_old, fact.items.flat))
    return fact._replace(shape=shape, items=fact.items if keeps_items else None)
