"""Put new values in place of old ones, and refuse a rewrite that breaks the graph or never ends."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from onnxopt.common.errors import RuleError
from onnxopt.ir import Node, Value
from onnxopt.ops.facts import Fact, fact_of, record
from onnxopt.ops.table import op_info

_LONGEST_HISTORY = 1024


def replace_values(
    replacements: Mapping[Value, Value],
    root: Node,
    nodes: Sequence[Node],
    constants: Iterable[Value],
    discard: Callable[[], None],
    name: str,
) -> list[Value]:
    """Redirect the uses, and remove what is then unused. Returns the values that lost a use.

    `nodes` and `constants` are new, and `discard` removes those of them that nothing uses.
    """
    uses = [(node, position) for node in nodes for position in range(len(node.inputs))]
    uses += [use for old in replacements for use in old.uses]
    built = {*constants, *(value for node in nodes for value in node.results())}
    for old, new in replacements.items():
        if old is new:
            raise ValueError(f"it replaces {old.name!r} by itself; return None to change nothing")
        root.graph.replace(old, new)
    discard()
    # The rule vouches for the nodes that it replaces, even for those that might have an effect.
    replaced = {old.producer for old in replacements}
    removed, relieved = prune(list(replacements), lambda n: n in replaced or is_prunable(n))
    _check_order(uses)
    _extend_history(removed or [root], nodes if removed else [*nodes, root], name)
    for old, new in replacements.items():
        if new in built and old.producer is not None and old.producer.is_removed:
            built.remove(new)
            _inherit(old, new)
    return relieved


def _check_order(uses: Iterable[tuple[Node, int]]) -> None:
    for node, position in uses:
        if (value := node.input(position)) is not None and not node.can_read(value):
            raise ValueError(
                f"{node} would read {value.name!r} before it is computed, in a cycle or because "
                "graph.before is the wrong node"
            )


def _extend_history(consumed: Iterable[Node], made: Iterable[Node], name: str) -> None:
    """Raise RuleError where rewrites have long fed only on their own results.

    New nodes get a longer history than the oldest node that the rewrite has consumed. Each
    rewrite thus uses up a node of some length and adds only longer ones, so a bound on the
    length ends all rewriting. A long chain of honest rewrites keeps consuming old nodes.
    """
    history = (*min((node.history for node in consumed), key=len), name)
    if len(history) > _LONGEST_HISTORY:
        names = sorted(set(history[_LONGEST_HISTORY // 2 :]))
        raise RuleError(
            f"rewriting does not end: {' and '.join(names)} rewrote one place {len(history)} "
            "times in a row; a rule must make the graph simpler, and --skip leaves one out",
            names,
        )
    for node in made:
        node.history = history


def _inherit(old: Value, new: Value) -> None:
    """Give a new value the name and the facts of the old one that it stands for."""
    if new.graph is old.graph:
        new.name, new.info = old.name, old.info
    if new.producer is not None and old.producer is not None:
        if not new.producer.proto.name:
            new.producer.inherit_notes(old.producer)
        if old.shape is not None:  # later shapes are written in its symbols
            record(new, Fact(old.dtype or new.dtype, *fact_of(old)[1:]))


def is_prunable(node: Node) -> bool:
    """Return whether the node may go once nothing reads it, without a look into any body."""
    return (
        bool(op_info(node).removable) and not node.subgraphs and not node.graph.model.callee(node)
    )


def prune(
    values: list[Value], may_go: Callable[[Node], bool] = is_prunable
) -> tuple[list[Node], list[Value]]:
    """Remove the sources of the unused values, and so on up.

    Returns the removed nodes, and the values on the way that are still used.
    """
    removed, used = [], []
    while values:
        value = values.pop()
        node = value.producer
        if value.uses:
            used.append(value)
        elif node is None:
            if value.const is not None and value in value.graph.initializers:
                value.graph.drop_initializer(value)
        elif not node.is_removed and not node.is_used and may_go(node):
            values += node.operands()
            node.graph.remove(node)
            removed.append(node)
    return removed, used
