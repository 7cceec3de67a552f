"""Write Gemm and Einsum as MatMul."""

from dataclasses import dataclass

from onnxopt.ir import dims
from onnxopt.ir.dims import Dim
from onnxopt.ops.equations import parse_equation
from onnxopt.ops.forms import Body, NoFormError, spells
from onnxopt.ops.simpler.moves import repeats
from onnxopt.ops.simpler.sizes import Size, counting, size_of, with_axes
from onnxopt.ops.sizes import product, total, vector


@spells("Gemm")
def gemm(
    body: Body,
    a: str,
    b: str,
    c: str = "",
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> str:
    body.working = body.dtype(a)
    c = c if beta else ""  # even if it holds NaN
    if not body.is_float and not (alpha.is_integer() and beta.is_integer()):
        raise NoFormError("has no form for integers with a fraction as a factor")
    if body.is_float and (alpha != 1 or (c and beta != 1)):  # float16 might overflow halfway
        body.working = body.wide_dtype(a)
    left, right = body.worked(a), body.worked(b)
    rank = len(body.operands[a].shape or "mk")
    if transA and rank > 1:
        left = body.Transpose(left, perm=[*range(rank - 2), rank - 1, rank - 2])
    y = body.MatMul(left, body.Transpose(right, perm=[1, 0]) if transB else right)
    y, shift = y if alpha == 1 else body.Mul(y, alpha), body.worked(c)
    return body.narrowed(body.plus(y, body.Mul(shift, beta) if c and beta != 1 else shift), a)


@dataclass
class _Term:
    """A term is a tensor with a label and a size for each axis."""

    name: str
    labels: list[str]
    shape: tuple[Dim, ...]

    def dim(self, label: str) -> Dim:
        return self.shape[self.labels.index(label)]

    def size(self, body: Body, label: str) -> Size:
        return size_of(body, self.name, self.shape, self.labels.index(label))


def _permuted(body: Body, term: _Term, order: list[int]) -> _Term:
    name = term.name if order == sorted(order) else body.Transpose(term.name, perm=order)
    return _Term(name, [term.labels[k] for k in order], tuple(term.shape[k] for k in order))


def _aligned(body: Body, term: _Term, labels: list[str]) -> str:
    """Order the axes by these labels, with a size of 1 for each that the term lacks."""
    order = [term.labels.index(label) for label in labels if label in term.labels]
    lacking = [axis for axis, label in enumerate(labels) if label not in term.labels]
    return with_axes(body, _permuted(body, term, order).name, len(order), lacking)


def _merged(body: Body, term: _Term, axes: list[int]) -> _Term:
    """Move these axes to the back, and make them one with the label of the first."""
    others = [axis for axis in range(len(term.labels)) if axis not in axes]
    term, front = _permuted(body, term, [*others, *axes]), len(others)
    sizes = (size_of(body, term.name, term.shape, k) for k in range(front, len(term.labels)))
    size, name = vector(body, product(body, *sizes)), term.name
    if not all(map(dims.is_positive, term.shape[front + 1 :])):
        # To Reshape, a 0 means a copy of the old size, which this makes 0 too.
        name = body.Slice(name, starts=[0], ends=size, axes=[front])
    name = body.Reshape(name, vector(body, *[0] * front, size))
    shape = (*term.shape[:front], dims.product(term.shape[front:]))
    return _Term(name, term.labels[: front + 1], shape)


def _diagonal(body: Body, term: _Term) -> _Term:
    """Leave one axis for each label."""
    for label in dict.fromkeys(term.labels):
        while len(axes := [k for k, each in enumerate(term.labels) if each == label][:2]) == 2:
            size, dim = term.size(body, label), term.dim(label)
            term = _merged(body, term, axes)
            places = body.Mul(counting(body, size), vector(body, total(body, size, 1)))
            name = body.Gather(term.name, places, axis=len(term.labels) - 1)
            term = _Term(name, term.labels, (*term.shape[:-1], dim))
    return term


def _summed(body: Body, term: _Term, needed: set[str]) -> _Term:
    if not (axes := [axis for axis, label in enumerate(term.labels) if label not in needed]):
        return term
    kept = [label for label in term.labels if label in needed]
    name = body.ReduceSum(term.name, axes=axes, keepdims=0)
    return _Term(name, kept, tuple(map(term.dim, kept)))


def _stretched(body: Body, term: _Term, other: _Term, labels: list[str]) -> _Term:
    """Broadcast the axes that are summed over, which MatMul would not do."""
    counts = [
        repeats(body, term.size(body, label), other.size(body, label))
        if label in labels and term.dim(label) != other.dim(label)
        else 1
        for label in term.labels
    ]
    if set(counts) <= {1}:
        return term
    shape = (dim if n == 1 else dims.symbol() for dim, n in zip(term.shape, counts, strict=True))
    return _Term(body.Tile(term.name, vector(body, *counts)), term.labels, tuple(shape))


def _multiplied(body: Body, a: _Term, b: _Term, needed: set[str]) -> _Term:
    """Contract two terms. One free axis of each makes the matrices, and the others broadcast."""
    a, b = _summed(body, a, {*needed, *b.labels}), _summed(body, b, {*needed, *a.labels})
    inner = [label for label in a.labels if label not in needed]
    outer = [label for label in dict.fromkeys(a.labels + b.labels) if label in needed]
    if not inner:
        name = body.Mul(_aligned(body, a, outer), _aligned(body, b, outer))
        return _Term(name, outer, _sizes(a, b, outer))
    a, b = _stretched(body, a, b, inner), _stretched(body, b, a, inner)
    if inner[1:]:
        a, b = (_merged(body, t, [t.labels.index(label) for label in inner]) for t in (a, b))
    row = ["row", *(label for label in outer if label not in b.labels)][-1]
    column = ["column", *(label for label in outer if label not in a.labels)][-1]
    batch = [label for label in outer if label not in (row, column)]

    def operand(term: _Term, *last: str) -> str:
        present = (axis for axis, label in enumerate(batch) if label in term.labels)
        return _aligned(body, term, [*batch[next(present, len(batch)) :], *last])

    name = body.MatMul(operand(a, row, inner[0]), operand(b, inner[0], column))
    labels = [*batch, row, column]
    if extra := [axis for axis, label in enumerate(labels) if label not in outer]:
        name = body.Squeeze(name, axes=extra)
    labels = [label for label in labels if label in outer]
    return _Term(name, labels, _sizes(a, b, labels))


def _sizes(a: _Term, b: _Term, labels: list[str]) -> tuple[Dim, ...]:
    found = ({t.dim(label) for t in (a, b) if label in t.labels} - {1} or {1} for label in labels)
    return tuple(sizes.pop() if len(sizes) == 1 else dims.symbol() for sizes in found)


@spells("Einsum")
def einsum(body: Body, *operands: str, equation: str) -> str:
    """Contract the operands from left to right."""
    labels, wanted, is_ambiguous = parse_equation(equation, [*map(body.rank, operands)])
    if is_ambiguous:
        raise NoFormError("has no form without '->', as runtimes sort its labels differently")
    body.working = body.dtype(operands[0])
    if body.is_float:
        body.working = body.wide_dtype(operands[0])
    terms = map(_Term, map(body.worked, operands), labels, map(body.shape, operands))
    result, *rest = (_diagonal(body, term) for term in terms)
    for position, term in enumerate(rest, 1):
        later = (label for each in rest[position:] for label in each.labels)
        result = _multiplied(body, result, term, {*wanted, *later})
    return body.narrowed(_aligned(body, _summed(body, result, set(wanted)), wanted), operands[0])
