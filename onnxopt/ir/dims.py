"""Compute with symbolic sizes: integer polynomials over symbols and a few functions of them.

Equal expressions have equal values. Unequal ones may have too: `==` means "provably equal".
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from functools import reduce
from weakref import WeakValueDictionary

MOST = 2**62  # no tensor has a longer axis
_MOST_SPELLED = 4  # levels of functions; their text can double with each
Bound = int | float  # an integer, or an infinity

next_serial = itertools.count().__next__  # atoms are numbered in the order of their making


class Atom:
    """An atom is a symbol, or a function (`kind`) of other dims. Equal atoms are one object."""

    __slots__ = (
        "__weakref__",
        "arguments",
        "depth",
        "high",
        "is_from_sizes",
        "kind",
        "low",
        "name",
        "newest_symbol",
        "nonempty",
        "serial",
        "yields_to",
    )

    def __init__(
        self, kind: str, arguments: "tuple[Dim, ...]", low: Bound, high: Bound, name: str = ""
    ) -> None:
        self.kind, self.arguments, self.low, self.high, self.name = kind, arguments, low, high, name
        self.serial = next_serial()
        inner = [atom for dim in arguments for atom in atoms_in(dim)]
        # The symbols for a tensor's contents start without a lower bound.
        self.is_from_sizes: bool = all(a.is_from_sizes for a in inner) if arguments else low >= 0
        self.depth: int = max((atom.depth + 1 for atom in inner), default=0)
        self.newest_symbol: int = max((a.newest_symbol for a in inner), default=self.serial)
        self.yields_to: tuple[Dim, ...] = ()  # dims that it is known to equal, unless it is 1
        self.nonempty: Dim | None = None  # a simpler form, which holds where no tensor is empty

    def __repr__(self) -> str:
        if self.kind == "symbol" or self.depth > _MOST_SPELLED:
            return self.name or f"?{self.serial}"
        return f"{self.kind}({', '.join(map(repr, self.arguments))})"


Monomial = tuple[Atom, ...]  # a product, in order of serial; () is the constant term


class Polynomial:
    """A polynomial is a sum of products of atoms. A constant is always an int instead."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms, self._hash = terms, hash(frozenset(terms.items()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.terms == other.terms

    def __repr__(self) -> str:
        return self.spelled(repr)

    def spelled(self, name: Callable[[Atom], str]) -> str:
        products = (
            "*".join([str(factor)] * (factor != 1 or not atoms) + list(map(name, atoms)))
            for atoms, factor in sorted(self.terms.items(), key=lambda term: not term[0])
        )
        return " + ".join(products).replace("+ -1*", "- ").replace("+ -", "- ")

    def __add__(self, other: "Dim") -> "Dim":
        if other == 0:
            return self
        terms = dict(self.terms)
        for atoms, factor in _terms(other).items():
            terms[atoms] = terms.get(atoms, 0) + factor
        return _from_terms(terms)

    def __mul__(self, other: "Dim") -> "Dim":
        if other == 1:
            return self
        terms: dict[Monomial, int] = {}
        for (left, a), (right, b) in itertools.product(self.terms.items(), _terms(other).items()):
            atoms = tuple(sorted(left + right, key=lambda atom: atom.serial))
            terms[atoms] = terms.get(atoms, 0) + a * b
        return _from_terms(terms)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Dim":
        return self * -1

    def __sub__(self, other: "Dim") -> "Dim":
        return self + -other

    def __rsub__(self, other: "Dim") -> "Dim":
        return -self + other


Dim = int | Polynomial
Shape = tuple[Dim, ...]

# Beyond these an expression is nested in another, so that each step costs a bounded time.
_MOST_TERMS, _MOST_DEGREE, _MOST_BROADCAST, _LARGEST_FACTOR = 24, 8, 16, MOST**2
_atoms: WeakValueDictionary[object, Atom] = WeakValueDictionary()


def _terms(dim: Dim) -> dict[Monomial, int]:
    return {(): dim} if isinstance(dim, int) else dim.terms


def _from_terms(terms: dict[Monomial, int]) -> Dim:
    terms = {atoms: factor for atoms, factor in terms.items() if factor}
    if not any(terms):
        return terms.get((), 0)
    polynomial = Polynomial(terms)
    is_huge = max(map(abs, terms.values())) > _LARGEST_FACTOR
    if is_huge or len(terms) > _MOST_TERMS or max(map(len, terms)) > _MOST_DEGREE:
        return _function("group", (polynomial,), *bounds(polynomial))  # multiplied out no further
    return polynomial


def symbol(name: str = "", low: Bound = 0, high: Bound = MOST) -> Polynomial:
    """Return a new unknown, equal to no other. By default it is a size, and may be 0 or 1."""
    return Polynomial({(Atom("symbol", (), low, high, name),): 1})


def _function(kind: str, arguments: tuple[Dim, ...], low: Bound, high: Bound) -> Dim:
    if low == high:
        return int(low)
    key = kind, frozenset(arguments) if kind in ("min", "max", "broadcast") else arguments
    atom = _atoms.get(key)
    if atom is None:
        atom = _atoms[key] = Atom(kind, arguments, low, high)
        if kind in ("nonzero_or", "unless_empty"):
            atom.nonempty = if_nonempty(arguments[-2])
        elif kind == "broadcast" and (simpler := tuple(map(if_nonempty, arguments))) != arguments:
            atom.nonempty = reduce(broadcast, simpler)
    return Polynomial({(atom,): 1})


def if_nonempty(dim: Dim) -> Dim:
    """Return `dim` as it is when no operand of a Reshape or a Concat is empty."""
    if all(atom.nonempty is None for atom in atoms_in(dim)):
        return dim
    return substituted(dim, lambda atom: atom.nonempty)


def substituted(dim: Dim, replace: Callable[[Atom], Dim | None]) -> Dim:
    """Return `dim` with its factors replaced. None keeps one."""
    total: Dim = 0
    for atoms, factor in _terms(dim).items():
        sizes = (Polynomial({(a,): 1}) if (new := replace(a)) is None else new for a in atoms)
        total = total + factor * product(sizes)
    return total


def atom_of(dim: Dim) -> Atom | None:
    """Return the atom that `dim` consists of, or None if it is more than one atom."""
    if isinstance(dim, Polynomial) and len(dim.terms) == 1:
        ((atoms, factor),) = dim.terms.items()
        if factor == 1 and len(atoms) == 1:
            return atoms[0]
    return None


def arguments_of(dim: Dim, kind: str) -> tuple[Dim, ...]:
    """Return the arguments of `dim` if it is a function of that kind, and else none."""
    atom = atom_of(dim)
    return atom.arguments if atom is not None and atom.kind == kind else ()


def atoms_in(dim: Dim) -> Iterator[Atom]:
    """Go through the factors of all terms, without looking into the arguments of functions."""
    return itertools.chain.from_iterable(_terms(dim))


def bounds(dim: Dim) -> tuple[Bound, Bound]:
    """Return a lower and an upper bound of a dim, which need not be tight."""
    if isinstance(dim, int):
        return dim, dim
    low: Bound = 0
    high: Bound = 0
    for atoms, factor in dim.terms.items():
        if any(atom.low < 0 or atom.high == math.inf for atom in atoms):
            if len(atoms) > 1:
                return -math.inf, math.inf
            ends = [factor * atoms[0].low, factor * atoms[0].high]
        else:
            ends = [factor * math.prod(atom.low for atom in atoms)]
            ends.append(factor * math.prod(atom.high for atom in atoms))
        low, high = low + min(ends), high + max(ends)
    return (-math.inf if low < -(MOST**2) else low), (math.inf if high > MOST**2 else high)


def evaluate(
    dim: Dim, symbol_size: Callable[[Atom], int | None], memo: MutableMapping[Atom, int | None]
) -> int | None:
    """Return a dim's value, or None if a symbol has none. `memo` keeps the atoms' values."""
    if isinstance(dim, int):
        return dim
    pending = list(atoms_in(dim))
    while pending:  # functions nest as deeply as the graph is long
        atom = pending[-1]
        inner = (a for argument in atom.arguments for a in atoms_in(argument))
        if atom in memo:
            pending.pop()
        elif missing := [a for a in inner if a not in memo]:
            pending += missing
        elif atom.kind == "symbol":
            memo[atom] = symbol_size(atom)
        else:
            sizes = [_sum(argument, memo) for argument in atom.arguments]
            memo[atom] = None if None in sizes else _FUNCTIONS[atom.kind](*sizes)
    return _sum(dim, memo)


def _sum(dim: Dim, sizes: Mapping[Atom, int | None]) -> int | None:
    total = 0
    for atoms, term in _terms(dim).items():
        for atom in atoms:
            if (size := sizes[atom]) is None:
                return None
            term *= size
        total += term
    return total


_FUNCTIONS: dict[str, Callable[..., int | None]] = {
    "broadcast": lambda *sizes: max((size for size in sizes if size != 1), default=1),
    "floordiv": lambda a, b: a // b if b else None,
    "group": lambda size: size,
    "if_negative": lambda test, then, otherwise: then if test < 0 else otherwise,
    "max": max,
    "min": min,
    "nonzero_or": lambda size, fallback: size or fallback,
    "unless_empty": lambda count, size, fallback: size if count else fallback,
}


def is_positive(dim: Dim) -> bool:
    return bounds(dim)[0] > 0


def is_nonnegative(dim: Dim) -> bool:
    return bounds(dim)[0] >= 0


def at_most(a: Dim, b: Dim) -> bool:
    """Return whether a <= b for certain."""
    if a == b or is_nonnegative(b - a):
        return True
    smaller, larger = (a, *arguments_of(a, "min")), (b, *arguments_of(b, "max"))
    return any(is_nonnegative(y - x) for x in smaller for y in larger)


def product(dims: Iterable[Dim]) -> Dim:
    total: Dim = 1
    for dim in dims:
        total = total * dim
    return total


def quotient(a: Dim, b: Dim) -> Dim | None:
    """Return a / b if b is easily seen to divide a, and else None."""
    if b == 0:
        return None
    if len(_terms(b)) > 1:
        # One term of the divisor proposes the quotients; multiplying back decides.
        leading = _from_terms(dict([max(_terms(b).items(), key=lambda term: len(term[0]))]))
        guesses = (quotient(_from_terms({m: f}), leading) for m, f in _terms(a).items())
        return next((guess for guess in guesses if guess is not None and guess * b == a), None)
    ((divisor, scale),) = _terms(b).items()
    terms = {}
    for atoms, factor in _terms(a).items():
        left = list(atoms)
        if factor % scale or (factor and any(left.count(x) < divisor.count(x) for x in divisor)):
            return None
        for atom in divisor if factor else ():
            left.remove(atom)
        terms[tuple(left)] = factor // scale
    return _from_terms(terms)


def floordiv(a: Dim, b: Dim) -> Dim:
    """Return floor(a / b), for a divisor that is positive wherever this is evaluated."""
    if isinstance(a, int) and isinstance(b, int):
        return a // b
    if (exact := quotient(a, b)) is not None:
        return exact
    if not isinstance(b, int):
        return _function("floordiv", (a, b), 0 if is_nonnegative(a) else -math.inf, math.inf)
    terms = _terms(a)
    whole = _from_terms({m: f // b for m, f in terms.items() if not m or f % b == 0})
    rest = a - whole * b
    if isinstance(rest, int):
        return whole
    offset = rest.terms.get((), 0)
    inner = arguments_of(rest - offset, "floordiv")
    if inner and isinstance(inner[1], int):  # nested divisions, as a chain of strides makes them
        return whole + floordiv(inner[0] + offset * inner[1], inner[1] * b)
    low, high = (end if math.isinf(end) else end // b for end in bounds(rest))
    return whole + _function("floordiv", (rest, b), low, high)


def ceildiv(a: Dim, b: int) -> Dim:
    return floordiv(a + (b - 1), b)


def minimum(a: Dim, b: Dim) -> Dim:
    if at_most(a, b):
        return a
    return b if at_most(b, a) else _function("min", (a, b), *map(min, bounds(a), bounds(b)))


def maximum(a: Dim, b: Dim) -> Dim:
    if at_most(a, b):
        return b
    return a if at_most(b, a) else _function("max", (a, b), *map(max, bounds(a), bounds(b)))


def if_negative(test: Dim, then: Dim, otherwise: Dim) -> Dim:
    low, high = bounds(test)
    if high < 0 or then == otherwise:
        return then
    return otherwise if low >= 0 else _choice("if_negative", (test, then, otherwise))


def nonzero_or(size: Dim, fallback: Dim) -> Dim:
    """Return `size`, or `fallback` where that is 0, as Reshape reads an entry of its target."""
    if size == 0:
        return fallback
    if is_positive(size) or _vanishes_with(fallback, size):
        return size
    if arguments_of(fallback, "nonzero_or")[:1] == (size,):
        return fallback
    low = int(is_positive(fallback))
    return _function("nonzero_or", (size, fallback), low, max(bounds(size)[1], bounds(fallback)[1]))


def unless_empty(count: Dim, size: Dim, fallback: Dim) -> Dim:
    """Return `size`, or `fallback` where a tensor of `count` elements is empty."""
    if size == fallback or is_positive(count):
        return size
    return fallback if count == 0 else _choice("unless_empty", (count, size, fallback))


def _vanishes_with(dim: Dim, zero: Dim) -> bool:
    """Return whether `dim` is 0 whenever `zero` is."""
    if isinstance(zero, Polynomial) and len(zero.terms) == 1:
        (atoms,) = zero.terms
        return all(set(atoms) <= set(others) for others in _terms(dim))
    return dim == zero


def broadcast(a: Dim, b: Dim) -> Dim:
    """Return the size that results if the two can be broadcast at all. A symbol may be 1."""
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    for this, other in ((a, b), (b, a)):
        if isinstance(this, int):
            return this
        # min(n, k) is n, or else k is 1 and gives way to n.
        if this in (smaller := arguments_of(other, "min")) and all(
            size == this or is_positive(size) for size in smaller
        ):
            return this
        # Where n is 0, whatever stood in for it gives way to that 0.
        if arguments_of(other, "nonzero_or")[:1] == (this,):
            return this
        if (atom := atom_of(other)) is not None and this in atom.yields_to:
            return this
    for this in (a, b):
        if bounds(this)[0] > 1:
            return this
    parts = tuple(dict.fromkeys(p for d in (a, b) for p in arguments_of(d, "broadcast") or (d,)))
    return _choice("broadcast", parts if len(parts) <= _MOST_BROADCAST else (a, b), 0)


def is_one_or(size: Dim, other: Dim) -> bool:
    """Return whether `size` is 1 or else equal to `other`, for certain."""
    own, others = ({*arguments_of(dim, "broadcast")} or {dim} for dim in (size, other))
    atoms = [atom_of(dim) for dim in own - others]
    return all(atom is not None and not others.isdisjoint(atom.yields_to) for atom in atoms)


def _choice(kind: str, arguments: tuple[Dim, ...], first: int = 1) -> Dim:
    """Return a function whose value is one of its arguments from `first` on."""
    lows, highs = zip(*map(bounds, arguments[first:]), strict=True)
    return _function(kind, arguments, min(lows), max(highs))
