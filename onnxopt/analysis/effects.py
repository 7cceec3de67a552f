"""Find out whether a node may be shared or removed, looking into its subgraphs and its function."""

from collections.abc import Callable

from onnxopt.ir import Graph, Node
from onnxopt.ops.table import op_info


class Effects:
    """An instance answers for one model, and remembers its answer for each body."""

    def __init__(self) -> None:
        self._bodies: dict[tuple[Graph, str], bool] = {}

    def is_pure(self, node: Node) -> bool:
        """Return whether equal operands always give equal results."""
        pure = op_info(node).pure
        return self._holds(node, pure(node) if callable(pure) else pure, self.is_pure)

    def is_removable(self, node: Node) -> bool:
        """Return whether the node may go when nothing reads it."""
        return self._holds(node, op_info(node).removable, self.is_removable)

    def _holds(self, node: Node, of_op: bool | None, test: Callable[[Node], bool]) -> bool:
        function = node.graph.model.callee(node)
        if function is None and not (of_op and node.subgraphs):
            return bool(of_op)
        for body in filter(None, (function, *node.subgraphs)):
            if (key := (body, test.__name__)) not in self._bodies:
                self._bodies[key] = all(map(test, body.nodes()))
            if not self._bodies[key]:
                return False
        return True
