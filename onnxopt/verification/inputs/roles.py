"""What each input is to the model: ids, a mask, lengths, positions or a cache.

The graph's use of an input decides, and its name counts only where that use leaves it open. These
are guesses. After a wrong one, the original refuses the inputs and plainer ones are tried.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from onnx import TensorProto

from onnxopt.ir import Model, Node, Tensor, Value
from onnxopt.ir.constants import constant_of
from onnxopt.ir.schemas import schema_of
from onnxopt.jagged.schemas import EMBEDDING_BAG_OP, is_jagged, permuting_op
from onnxopt.ops import groups
from onnxopt.ops.standard import declared_dims
from onnxopt.runner.tasks import stored_tensor

Role = Literal["cache", "length", "mask", "position"]

# They pass on their first operand's elements as they are: all of them, or only some.
_KEEPING = groups.REARRANGING | {"Cast", "CastLike", "Pad"}
_PARTING = groups.ops(
    "Compress Gather GatherElements GatherND SequenceAt Slice Split SplitToSequence"
)
CARRIERS = _KEEPING | _PARTING | {"Concat"}
_GUARDS = groups.ops("Clip Max Min Mod")
# By op and operand: the operand that is the table.
_LOOKUPS = {
    ("Gather", 1): 0,
    ("GatherElements", 1): 0,
    ("ScatterElements", 1): 0,
    ("RotaryEmbedding", 3): 1,
    (EMBEDDING_BAG_OP, 1): 0,
    ("com.microsoft::EmbedLayerNormalization", 0): 2,
    ("com.microsoft::EmbedLayerNormalization", 1): 4,
    ("com.microsoft::GatherBlockQuantized", 1): 0,
    ("com.microsoft::RotaryEmbedding", 1): 2,
}
_USES = {
    **dict.fromkeys([("GatherND", 1), ("ScatterND", 1), ("OneHot", 0)], "index"),
    **dict.fromkeys([("GRU", 4), ("LSTM", 4), ("RNN", 4), ("ReverseSequence", 1)], "length"),
    ("Attention", 6): "length",
    **dict.fromkeys([("Attention", 4), ("Attention", 5)], "cache"),
    **dict.fromkeys([("CumSum", 0), ("ReduceSum", 0)], "count"),
    ("Attention", 3): "hiding",
}
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)
_HIDDEN = -1000  # a score below this is one that a mask has hidden
_MOST_STEPS = 4096
_CACHE = re.compile("past|cache", re.IGNORECASE)
_LENGTH = re.compile("len(s|gths?)?$", re.IGNORECASE)


class Lookup(NamedTuple):
    """One place where an input's elements choose rows."""

    indices: str  # the last tensor of the main graph on their way there
    table: str  # its name
    content: Tensor | None  # of the table, if that is stored with one row for each index
    rows: int | None  # None where the table is an input, of which `axis` counts
    axis: int
    shift: int | None  # added on the way; None if that is not one known number
    guarded: bool  # by a Clip or a Mod, so that any id is accepted
    parted: bool  # so that only some of the elements may arrive


@dataclass
class Roles:
    """All by input name."""

    of: dict[str, Role] = field(default_factory=dict)
    lookups: dict[str, list[Lookup]] = field(default_factory=dict)
    doubted: set[str] = field(default_factory=set)  # masks by name, which may be any numbers
    numbers: set[str] = field(default_factory=set)  # which are computed with


class _Path(NamedTuple):
    """What has happened to an input's elements on their way to `value`."""

    value: Value
    outer: str
    whole: bool
    calls: tuple[Node, ...] = ()
    shift: int | None = 0
    guarded: bool = False
    parted: bool = False
    altered: bool = False  # by more than a shift, so that they are ids no longer


def find_roles(model: Model) -> Roles:
    roles, plain = Roles(), []
    for value in model.graph.inputs:
        if value.info is None or value.stored is not None:
            continue
        name, dims = value.name, list(declared_dims(value.info.type))
        whole = value.info.type.tensor_type.elem_type not in _FLOATS
        walk = _Walk(_Path(value, name, whole))
        uses, named_mask = walk.uses, "mask" in name.lower()
        if "data" in uses:
            roles.numbers.add(name)
        if walk.lookups:
            roles.lookups[name] = walk.lookups
        if "index" in uses:
            continue
        if whole and len(dims) <= 1 and ("length" in uses or _LENGTH.search(name)):
            roles.of[name] = "length"
        elif (
            (named_mask or uses.isdisjoint({"data", "unknown"}))
            if "hiding" in uses
            else named_mask and "data" not in uses
        ):
            roles.of[name] = "mask"
            roles.doubted |= {name} if uses == {"either"} else set()
        elif "cache" in uses or (
            _CACHE.search(name) and not whole and ("joined" in uses or "data" not in uses)
        ):
            roles.of[name] = "cache"
        elif "float" in uses:
            roles.of[name] = "position"
        elif uses == {"either"} and len(dims) == 2:
            plain.append(name)
    if "cache" in roles.of.values() and "mask" not in roles.of.values():
        roles.of.update(dict.fromkeys(plain, "mask"))
        roles.doubted.update(plain)
    return roles


class _Walk:
    """Follows an input through the ops that move or shift its elements, to those that use them."""

    def __init__(self, start: _Path) -> None:
        self.uses: set[str] = set()
        self.lookups: list[Lookup] = []
        self._input, pending, seen = start.value, [start], {start}
        for path in pending:
            for node, position in path.value.uses:
                for after in self._step(path, node, position):
                    if after.value.graph is start.value.graph:
                        after = after._replace(outer=after.value.name)
                    if after not in seen and len(seen) < _MOST_STEPS:
                        seen.add(after)
                        pending.append(after)

    def _step(self, path: _Path, node: Node, position: int) -> Iterator[_Path]:
        op, graph, results = node.op, node.graph, node.results()
        if node is graph.sink:
            caller = graph.owner or (path.calls[-1] if path.calls else None)
            results = caller.outputs[position : position + 1] if caller else []  # type: ignore[assignment]
            path = path if graph.owner else path._replace(calls=path.calls[:-1])
        elif (callee := graph.model.callee(node)) and not is_jagged(node):
            results = callee.inputs[position : position + 1]
            path = path._replace(calls=(*path.calls, node))
        elif op in ("Shape", "Size") or (op, position) == ("CastLike", 1):
            return
        elif (op, position) in _LOOKUPS or (op, position) in _USES:
            self._note(path, node, position)
            return
        elif permuting_op(node) and position:
            results, path = results[position - 1 : position], path._replace(parted=True)
        elif op == "Concat" or (op in CARRIERS and not position) or (op == "Where" and position):
            path = self._carried(path, node, position)
        elif (after := self._computed(path, node, position)) is None:
            return
        else:
            path = after
        yield from (path._replace(value=value) for value in results if value is not None)

    def _note(self, path: _Path, node: Node, position: int) -> None:
        use = _USES.get((node.op, position), "index")
        self.uses.add("data" if use == "index" and path.altered else use)
        if use != "index" or path.altered:
            return
        way = path.shift, path.guarded, path.parted
        if node.op == "OneHot" and (depth := _number(node.input(1))) is not None:
            self.lookups.append(Lookup(path.outer, "", None, int(depth), 0, *way))
        elif (node.op, position) in _LOOKUPS and (table := node.input(_LOOKUPS[node.op, position])):
            table = _source(table, path.calls)
            axis, tensor = node.get("axis", 0), constant_of(table) or stored_tensor(table)
            if not isinstance(axis, int):
                return
            if tensor is None and table in self._input.graph.inputs:
                self.lookups.append(Lookup(path.outer, table.name, None, None, axis, *way))
            elif tensor is not None and -len(tensor.shape) <= axis < len(tensor.shape):
                content, rows = tensor if axis == 0 else None, tensor.shape[axis]
                self.lookups.append(Lookup(path.outer, table.name, content, rows, axis, *way))

    def _carried(self, path: _Path, node: Node, position: int) -> _Path:
        if node.op == "Concat" and position == 0 and len(node.inputs) == 2:
            self.uses.add("cache" if self._grows_along(path.value, node) else "joined")
        if node.op == "Cast" and (to := node.get("to")) in _FLOATS:
            self.uses |= {"float"} if path.whole else set()
        elif node.op == "Cast":
            path = path._replace(whole=True, altered=path.altered or to == TensorProto.BOOL)
        return path._replace(parted=path.parted or node.op in _PARTING)

    def _grows_along(self, value: Value, concat: Node) -> bool:
        """Whether something computed or fed is appended to the input, along a dynamic axis."""
        if value is not self._input or value.info is None or constant_of(concat.operand(1)):
            return False
        dims, axis = list(declared_dims(value.info.type)), concat.get("axis")
        return (
            isinstance(axis, int)
            and 0 < abs(axis) < len(dims)
            and not dims[axis].dim_value > 0
            and value.info.type.tensor_type.elem_type in _FLOATS
        )

    def _computed(self, path: _Path, node: Node, position: int) -> _Path | None:
        """The path past a node that computes, if that may lead to a lookup or to a mask's use."""
        op, others = node.op, [v for i, v in enumerate(node.inputs) if i != position and v]
        numbers = [_number(_source(other, path.calls)) for other in others]
        number = numbers[0] if numbers else None
        if op in ("Mul", "Where"):
            hides = any(n is not None and n <= _HIDDEN for n in numbers)
            self.uses.add("hiding" if hides and (path.altered or op == "Where") else "either")
            return None
        if op in groups.COMPARISONS and others and _counts_up(others[0]):
            self.uses.add("length")
            return None
        if op in (*groups.COMPARISONS, "Add", "And", "Not", "Or", "Sub"):
            self.uses.add("either")
            if op != "Add" and (op, position) != ("Sub", 0):
                return path._replace(altered=True) if path.whole or number is not None else None
            if number is None or path.shift is None:
                return path._replace(shift=None) if path.whole else None
            if not float(number).is_integer():
                return path._replace(altered=True)
            return path._replace(shift=path.shift + int(number) * (1 if op == "Add" else -1))
        if op in _GUARDS and (path.whole or op == "Clip"):
            self.uses.add("either")
            return path._replace(guarded=True)
        known = schema_of(node) is not None and not node.subgraphs
        self.uses.add("data" if known else "unknown")
        return path._replace(altered=True) if op in ("Div", "Floor") and path.whole else None


def _source(value: Value, calls: tuple[Node, ...]) -> Value:
    """The tensor that `value` is a copy of, perhaps in another dtype or outside a function."""
    while True:
        node = value.producer
        if node and node.inputs and node.op in ("Cast", "DequantizeLinear", "Identity"):
            value = node.operand(0)
        elif calls and value.graph.owner is None and value in value.graph.inputs:
            value, calls = calls[-1].input(value.graph.inputs.index(value)) or value, calls[:-1]
        else:
            return value


def _number(value: Value | None) -> float | None:
    tensor = None if value is None else constant_of(value)
    if tensor is None or tensor.size != 1 or not tensor.is_real:
        return None
    return float(np.asarray(tensor.numpy(), float).item())


def _counts_up(value: Value) -> bool:
    """Whether it holds the positions of a sequence."""
    while (node := value.producer) is not None and node.op in CARRIERS and node.inputs:
        value = node.operand(0)
    if (tensor := constant_of(value)) is not None and tensor.is_real and 2 < tensor.size < 1 << 16:
        return np.array_equal(tensor.numpy().reshape(-1), np.arange(tensor.size))
    return node is not None and node.op == "Range"
