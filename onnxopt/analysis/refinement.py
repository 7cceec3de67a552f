"""Infer one node again after a rewrite in front of it, and keep whatever is new."""

from onnxopt.analysis.inference import Inference
from onnxopt.ir import Array, Node, Value
from onnxopt.ir.dims import Dim, atoms_in
from onnxopt.ops.facts import Fact, fact_of, record


def refine(node: Node, inference: Inference) -> list[Value]:
    """Return the values of which more is known now: results, and those in the body of a loop.

    Other facts stay as they are, because those of later nodes are written in their symbols.
    """
    results = node.results()
    before = [fact_of(value) for value in results]
    formals = {value: fact_of(value) for body in node.subgraphs for value in body.inputs}
    inference.again(node)
    refined: list[Value] = []
    if any(_better(old, fact_of(value)) for value, old in formals.items()):
        refined += (value for body in node.nested() for value in body.values())
    for value, old in zip(results, before, strict=True):
        better = _better(old, fact_of(value))
        record(value, better or old)
        refined += [value] * (better is not None)
    return refined


def _better(old: Fact, new: Fact) -> Fact | None:
    if old.shape is None:
        typed = bool(new.dtype or new.container) and not (old.dtype or old.container)
        return new if typed or new.shape is not None else None
    if new.shape is None or len(new.shape) != len(old.shape):
        return None
    shape = tuple(min(pair, key=_novelty) for pair in zip(old.shape, new.shape, strict=True))
    items = new.items if _known(new.items) > _known(old.items) else old.items
    if shape == old.shape and items is old.items and (old.dtype or not new.dtype):
        return None
    return Fact(old.dtype or new.dtype, shape, items)


def _novelty(dim: Dim | None) -> int:
    """Rank a dim: a number says most, and an older symbol is shared with more tensors."""
    if dim is None or isinstance(dim, int):
        return -1
    return max(atom.serial for atom in atoms_in(dim))


def _known(items: Array | None) -> int:
    return -1 if items is None else sum(isinstance(item, int) for item in items.flat)
