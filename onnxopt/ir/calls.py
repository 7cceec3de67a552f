"""Find out which local functions call which."""

import graphlib
from collections.abc import Callable, Iterable

from onnxopt.common.errors import InputError
from onnxopt.ir.graph import Graph, Model
from onnxopt.ir.node import Node


def functions_callees_first(model: Model) -> list[Graph]:
    calls = {function: _callees(function) for function in model.functions.values()}
    try:
        return list(graphlib.TopologicalSorter(calls).static_order())
    except graphlib.CycleError as error:
        name = error.args[1][0].proto.name
        raise InputError(f"local function {name!r} calls itself, which ONNX forbids") from None


def _callees(root: Graph) -> list[Graph]:
    called = (root.model.callee(node) for node in root.all_nodes())
    return [function for function in called if function is not None]


def functions_run_by(nodes: Iterable[Node]) -> list[Graph]:
    """Return the functions that these nodes call, and all that those call in turn."""
    pending = list(nodes)
    found: dict[Graph, None] = {}
    for node in pending:
        if (function := node.graph.model.callee(node)) is not None and function not in found:
            found[function] = None
            pending += function.all_nodes()
    return list(found)


def functions_running(model: Model, is_wanted: Callable[[Node], bool]) -> set[Graph]:
    """Return the functions that hold such a node, or call one that does."""
    found: set[Graph] = set()
    for function in functions_callees_first(model):
        if any(is_wanted(node) or model.callee(node) in found for node in function.all_nodes()):
            found.add(function)
    return found
