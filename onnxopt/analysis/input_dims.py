"""Make the symbols for the dims of a model's inputs, and keep what the graph shows of them."""

from collections import defaultdict
from collections.abc import Hashable

from onnxopt.ir import Graph, dims
from onnxopt.ir.dims import Atom, Dim, Polynomial
from onnxopt.ops.facts import Fact
from onnxopt.ops.standard import ANONYMOUS, fact_from_type


class InputDims:
    """Each walk has new symbols, which start with all that the earlier walks have learned."""

    def __init__(self) -> None:
        self._lower_bounds: dict[Hashable, int] = {}
        self._yields_to: defaultdict[Hashable, list[Hashable]] = defaultdict(list)
        self._keys: dict[Atom | None, Hashable] = {}

    @property
    def has_learned(self) -> bool:
        return bool(self._lower_bounds)  # which any other knowledge rests on

    def facts(self, graph: Graph) -> list[Fact]:
        """Return the inputs' facts. Each open dim has its own symbol, unless names are trusted."""
        symbols: dict[Hashable, Polynomial] = {}

        def dim_named(name: str) -> Dim:
            name = "" if name in ANONYMOUS else name
            key = name if name and graph.model.trusts_dim_names else len(symbols)
            if key not in symbols:
                symbols[key] = dims.symbol(name, self._lower_bounds.get(key, 0))
            return symbols[key]

        infos = (value.info for value in graph.inputs)
        facts = [Fact() if info is None else fact_from_type(info.type, dim_named) for info in infos]
        self._keys = {dims.atom_of(symbol): key for key, symbol in symbols.items()}
        for atom, key in self._keys.items():
            assert atom is not None
            atom.yields_to = tuple(symbols[other] for other in self._yields_to.get(key, ()))
        return facts

    def raise_bound(self, dim: Dim, lower_bound: int) -> bool:
        """Take in that dim >= lower_bound. Returns whether that says something new of an input."""
        learned, pending = False, [(dim, lower_bound)]
        while pending:  # functions nest as deeply as the graph is long
            for atom, low in _bounds_of_atoms(*pending.pop()):
                atom.low = low
                if atom in self._keys:
                    self._lower_bounds[self._keys[atom]], learned = low, True
                pending += _bounds_of_arguments(atom)[::-1]
        return learned

    def equate(self, a: Dim, b: Dim) -> bool:
        """Take in that a == b. Returns whether that says something new of an input."""
        learned = False
        for this, other in ((a, b), (b, a)):
            if dims.is_positive(other):
                learned |= self.raise_bound(this, 1)
                # What the -1 of a Reshape stands for is such a quotient.
                dividend, divisor = dims.arguments_of(this, "floordiv") or (this, 1)
                learned |= self._broadcasts_nothing(dividend, other * divisor)
        return learned

    def _broadcasts_nothing(self, wide: Dim, narrow: Dim) -> bool:
        """Take in that wide < 2 * narrow. Returns whether that says something new of an input.

        If `wide` is made of `narrow` by broadcasting some factors, then none of those has grown.
        """
        if isinstance(wide, int) or len(wide.terms) > 1 or not dims.is_positive(wide):
            return False
        ((atoms, _),) = wide.terms.items()
        pairs: list[tuple[Dim, Dim]] = []
        for atom in (atom for atom in atoms if atom.kind == "broadcast"):
            kept = [size for size in atom.arguments if dims.quotient(narrow, size) is not None]
            if len(kept) == 1:
                wide = (dims.quotient(wide, Polynomial({(atom,): 1})) or 0) * kept[0]
                pairs += [(size, kept[0]) for size in atom.arguments if size != kept[0]]
        learned = False
        for pair in pairs if wide == narrow else ():
            key, other = (self._keys.get(dims.atom_of(size)) for size in pair)
            if key is not None and other is not None and other not in self._yields_to[key]:
                self._yields_to[key].append(other)
                learned = True
        return learned


def _bounds_of_atoms(dim: Dim, lower_bound: int) -> list[tuple[Atom, int]]:
    """Return the new lower bounds that follow for the factors of `dim` from its own."""
    if isinstance(dim, int) or dims.bounds(dim)[0] >= lower_bound:
        return []
    (atoms, factor), *others = (term for term in dim.terms.items() if term[0])
    if others or factor < 0:
        return []
    low = -((dim.terms.get((), 0) - lower_bound) // factor)
    if len(atoms) > 1:  # a product shows only that no factor is 0
        if low < 1 or any(atom.low < 0 for atom in atoms):
            return []
        low = 1
    return [(atom, low) for atom in atoms if atom.low < low]


def _bounds_of_arguments(atom: Atom) -> list[tuple[Dim, int]]:
    """Return the lower bounds that follow for the arguments of a function from its own."""
    low = int(atom.low)
    if atom.kind == "floordiv":
        dividend, divisor = atom.arguments
        if isinstance(divisor, int):
            return [(dividend, low * divisor)]
        return [(dividend, low)] if low > 0 else []
    # Any operand of a broadcast may be 1, but a 0 would win.
    each = {"min": low, "broadcast": min(low, 1)}.get(atom.kind)
    return [] if each is None else [(argument, each) for argument in atom.arguments]
