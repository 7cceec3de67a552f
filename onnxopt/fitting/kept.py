"""Match the names and globs of --keep-float32 and --keep-int8 against a model."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from onnxopt.common.errors import InputError
from onnxopt.common.text import suggestion
from onnxopt.ir import Model, Node, Value
from onnxopt.ir.schemas import standard_ops
from onnxopt.jagged.schemas import BATCHED_BAG, BATCHED_BAG_OP, EMBEDDING_BAG, EMBEDDING_BAG_OP
from onnxopt.passes.context import Context

# For each name in the user's model, the names that may stand for it once it is gone. Those are the
# names of its nodes, which a fusion seldom changes, and for a bag that of its table too.
OriginalNames = Mapping[str, Sequence[str]]
# The rules turn some nodes of these ops into another op, while others stay as they are.
_FUSED_OPS = {"MatMul": "Gemm", EMBEDDING_BAG.name: BATCHED_BAG.name}


def naming_constants(node: Node) -> list[Value]:
    """Return the constants whose names mean the node. A table's does not mean its whole batch."""
    return [] if node.op == BATCHED_BAG_OP else [x for x in node.operands() if x.const]


def names_of(node: Node) -> list[str]:
    """Return the names by which the user can keep the node in a higher precision."""
    return [
        node.proto.op_type,
        node.proto.name,
        *(value.name for value in (*naming_constants(node), *node.results())),
    ]


def best_name(names: Iterable[str], original: Collection[str]) -> str:
    """Return the name that says most, of those that the user's own model has if it has any."""
    return max(filter(None, names), key=lambda name: (name in original, len(name)))


def original_names(model: Model) -> dict[str, OriginalNames]:
    """Return the `original` argument of a lossy step, before any pass has run."""
    return {"original": _all_names(model)}


def _all_names(model: Model) -> OriginalNames:
    names = defaultdict[str, list[str]](list, {value.name: [] for value in model.graph.inputs})
    for node in model.all_nodes():
        for name in (*names_of(node), *(value.name for value in node.operands() if value.const)):
            names[name].append(node.proto.name)
        if node.op == EMBEDDING_BAG_OP and (table := node.input(0)):
            for name in filter(None, (node.proto.name, *(x.name for x in node.results()))):
                names[name].append(table.name)
    return dict(names)


def matching(pattern: str, names: Collection[str]) -> set[str]:
    """Return the names that a pattern means. Only `*` and `?` are special, as names have `[`."""
    if pattern in names or not {*pattern} & {"*", "?"}:
        return {pattern} if pattern in names else set()
    first, *others = (re.escape(part).replace(r"\?", ".") for part in pattern.split("*"))
    # Atomic groups keep a pattern with many stars from backtracking.
    middle = "".join(f"(?>.*?{part})" for part in others[:-1])
    regex = re.compile(first + middle + "".join(f".*{part}" for part in others[-1:]), re.DOTALL)
    return {name for name in names if name and regex.fullmatch(name)}


def as_pattern(name: str) -> str:
    """Return a pattern for a name that may have a comma, or a space at either end."""
    return re.sub(r",|^\s|\s$", "?", name)


def kept_names(
    flag: str, patterns: Iterable[str], model: Model, context: Context, original: OriginalNames
) -> set[str]:
    """Return the names in the model that the patterns mean.

    Raises InputError for a pattern that means none of the `original` names either.
    """
    present = _all_names(model)
    kept = set[str]()
    for pattern in sorted(patterns):
        pattern = pattern if pattern in original else pattern.removesuffix("/float16")
        gone = matching(pattern, original) - present.keys()
        heirs = {_FUSED_OPS.get(pattern), *(heir for name in gone for heir in original[name])}
        found = matching(pattern, present) | {name for name in heirs if name and name in present}
        kept |= found
        if found or pattern in standard_ops():
            continue
        if not matching(pattern, original):
            hint = suggestion(pattern, present)
            raise InputError(f"{flag}: no op, node or tensor is named {pattern!r}{hint}")
        note = f"{flag} {pattern} had no effect: it was inlined or optimized away"
        context.notes += [note] * (note not in context.notes)
    return kept
