"""Find what each input is to the model: ids, a mask, lengths, positions or a cache.

The graph's use of an input decides, and its name counts only where that use leaves it open. These
are guesses. After a wrong one, the original refuses the inputs and plainer ones are tried.
"""

import re
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from onnx import TensorProto

from onnxopt.ir import Model, Node, Tensor, Value
from onnxopt.ir.constants import constant_of
from onnxopt.ir.schemas import schema_of
from onnxopt.jagged.schemas import BATCHED_BAG_OP, EMBEDDING_BAG_OP, FIRST_TABLE, permuting_op
from onnxopt.ops import groups
from onnxopt.ops.microsoft.attention import GROUPED, MULTI_HEAD, POSITIONS
from onnxopt.ops.microsoft.normalizations import EMBEDDING
from onnxopt.ops.microsoft.signatures import KNOWN
from onnxopt.ops.standard import declared_dims
from onnxopt.runner.tasks import stored_tensor
from onnxopt.verification.inputs.dataflow import (
    FLOATS,
    GUARDS,
    PASS_THROUGH,
    SELECTING,
    Use,
    constant_array,
    follow,
    source_of,
)

Role = Literal["cache", "length", "mask", "position"]

# For each op and operand that holds indices, the operand that is the table.
_LOOKUPS = {
    ("Gather", 1): 0,
    ("GatherElements", 1): 0,
    ("ScatterElements", 1): 0,
    ("RotaryEmbedding", 3): 1,
    (EMBEDDING_BAG_OP, 1): 0,
    (BATCHED_BAG_OP, 0): FIRST_TABLE,  # and all that follow
    **{(op, ids): table for op in EMBEDDING for ids, table in ((0, 2), (1, 4))},
    ("com.microsoft::EmbedLayerNormalization", 8): 3,
    ("com.microsoft::GatherBlockQuantized", 1): 0,
    ("com.microsoft::RotaryEmbedding", 1): 2,
    (GROUPED, 9): 7,
}
# For each operand that counts the cached and the new tokens, by how much it falls short of them.
_TOTALS = {(GROUPED, 5): 1, (GROUPED, 6): 0}
_KEY_MASKS = {(op, at.mask) for op, at in POSITIONS.items()}  # or as a vector, counts of keys
_PURPOSES = {
    **dict.fromkeys([*_LOOKUPS, ("GatherND", 1), ("ScatterND", 1), ("OneHot", 0)], "index"),
    **dict.fromkeys([("GRU", 4), ("LSTM", 4), ("RNN", 4), ("ReverseSequence", 1)], "length"),
    ("Attention", 6): "length",
    **dict.fromkeys([("Attention", 4), ("Attention", 5)], "cache"),
    **dict.fromkeys([("CumSum", 0), ("ReduceSum", 0)], "count"),
    ("Attention", 3): "masking",
    **dict.fromkeys([*_KEY_MASKS, *((op, 7) for op in EMBEDDING)], "masking"),
    **dict.fromkeys([*_TOTALS, ("com.microsoft::DynamicQuantizeLSTM", 4)], "length"),
    **{(op, at.past): "cache" for op, at in POSITIONS.items()},
    **dict.fromkeys([(MULTI_HEAD, 7), (GROUPED, 3), (GROUPED, 4)], "cache"),
}
_MASKED = -1000  # a score below this is one that a mask has hidden
CACHE_NAME = re.compile("past|cache", re.IGNORECASE)
_LENGTH = re.compile("len(s|gths?)?$", re.IGNORECASE)


class Lookup(NamedTuple):
    """A lookup is one place where an input's elements choose rows of a table."""

    indices: str  # the last tensor of the main graph on their way there
    table: str  # its name
    content: Tensor | None  # of the table, if that is stored with one row for each index
    rows: int | None  # None where the table is an input, of which `axis` counts
    axis: int
    shift: int | None  # added on the way; None if that is not one known number
    guarded: bool  # by a Clip or a Mod, so that any id is accepted
    partial: bool  # whether only some of the elements may arrive


@dataclass
class Roles:
    """This holds what is known about each of a model's inputs, by the input's name."""

    of: dict[str, Role] = field(default_factory=dict)
    lookups: dict[str, list[Lookup]] = field(default_factory=dict)
    unsure_masks: set[str] = field(default_factory=set)  # which may be any numbers
    numbers: set[str] = field(default_factory=set)  # which are computed with
    totals: dict[str, int] = field(default_factory=dict)  # the cached and new tokens, less this


class _Path(NamedTuple):
    """A path records what has happened to an input's elements on their way to a node."""

    is_integer: bool
    shift: int | None = 0
    guarded: bool = False
    partial: bool = False
    altered: bool = False  # by more than a shift, so that they are ids no longer


def find_roles(model: Model) -> Roles:
    roles, plain = Roles(), []
    for value in model.graph.inputs:
        if value.info is None or value.stored is not None:
            continue
        name, dims = value.name, list(declared_dims(value.info.type))
        is_integer = value.info.type.tensor_type.elem_type not in FLOATS
        found = _Purposes(value)
        follow(value, _Path(is_integer), found.visit)
        uses, named_mask = found.purposes, "mask" in name.lower()
        if "data" in uses:
            roles.numbers.add(name)
        if found.shortfall is not None and len(dims) <= 1:
            roles.totals[name] = found.shortfall
        if found.lookups:
            roles.lookups[name] = found.lookups
        if "index" in uses:
            continue
        if is_integer and len(dims) <= 1 and ("length" in uses or _LENGTH.search(name)):
            roles.of[name] = "length"
        elif (
            (named_mask or uses.isdisjoint({"data", "unknown"}))
            if "masking" in uses
            else named_mask and "data" not in uses
        ):
            roles.of[name] = "mask"
            roles.unsure_masks |= {name} if uses == {"ambiguous"} else set()
        elif "cache" in uses or (
            CACHE_NAME.search(name) and not is_integer and ("joined" in uses or "data" not in uses)
        ):
            roles.of[name] = "cache"
        elif "float" in uses:
            roles.of[name] = "position"
        elif uses == {"ambiguous"} and len(dims) == 2:
            plain.append(name)
    if "cache" in roles.of.values() and "mask" not in roles.of.values():
        roles.of.update(dict.fromkeys(plain, "mask"))
        roles.unsure_masks.update(plain)
    return roles


class _Purposes:
    """This visitor collects what the nodes behind one input use it for."""

    def __init__(self, value: Value) -> None:
        self._input = value
        self.purposes: set[str] = set()
        self.lookups: list[Lookup] = []
        self.shortfall: int | None = None

    def visit(self, use: Use, path: _Path) -> _Path | None:
        if (key := (use.node.op, use.position)) in _KEY_MASKS:
            self.purposes.add("length")
        if key in _TOTALS and path.shift is not None:
            self.shortfall = _TOTALS[key] + path.shift
        if purpose := _PURPOSES.get(key):
            self.purposes.add("data" if purpose == "index" and path.altered else purpose)
            if purpose == "index" and not path.altered:
                self._note_lookup(use, path)
            return None
        if permuting_op(use.node) and use.position:
            return path._replace(partial=True)
        return self._passed(use, path) if use.passes_through else self._computed(use, path)

    def _note_lookup(self, use: Use, path: _Path) -> None:
        node, way = use.node, (path.shift, path.guarded, path.partial)
        key = node.op, use.position
        if node.op == "OneHot" and (depth := _number(node.input(1))) is not None:
            self.lookups.append(Lookup(use.outer, "", None, int(depth), 0, *way))
        first = _LOOKUPS.get(key, len(node.inputs))
        positions = range(len(node.inputs))[
            first : None if node.op == BATCHED_BAG_OP else first + 1
        ]
        for table in filter(None, map(use.operand, positions)):
            axis, tensor = node.get("axis", 0), constant_of(table) or stored_tensor(table)
            if not isinstance(axis, int):
                return
            if tensor is None and table in self._input.graph.inputs:
                self.lookups.append(Lookup(use.outer, table.name, None, None, axis, *way))
            elif tensor is not None and -len(tensor.shape) <= axis < len(tensor.shape):
                content, rows = tensor if axis == 0 else None, tensor.shape[axis]
                self.lookups.append(Lookup(use.outer, table.name, content, rows, axis, *way))

    def _passed(self, use: Use, path: _Path) -> _Path:
        node = use.node
        if node.op == "Concat" and use.position == 0 and len(node.inputs) == 2:
            self.purposes.add("cache" if self._grows_along(node) else "joined")
        if node.op == "Cast" and (to := node.get("to")) in FLOATS:
            self.purposes |= {"float"} if path.is_integer else set()
        elif node.op == "Cast":
            path = path._replace(is_integer=True, altered=path.altered or to == TensorProto.BOOL)
        return path._replace(partial=path.partial or node.op in SELECTING)

    def _grows_along(self, concat: Node) -> bool:
        """Return whether the node appends computed or fed data to the input, on a dynamic axis."""
        value = concat.operand(0)
        if value is not self._input or value.info is None or constant_of(concat.operand(1)):
            return False
        dims, axis = list(declared_dims(value.info.type)), concat.get("axis")
        return (
            isinstance(axis, int)
            and 0 < abs(axis) < len(dims)
            and not dims[axis].dim_value > 0
            and value.info.type.tensor_type.elem_type in FLOATS
        )

    def _computed(self, use: Use, path: _Path) -> _Path | None:
        """Return the path past a node that computes, if it may lead to a lookup or to masking."""
        node, op = use.node, use.node.op
        others = [i for i, value in enumerate(node.inputs) if i != use.position and value]
        numbers = [_number(use.operand(i)) for i in others]
        number = numbers[0] if numbers else None
        if op in ("Mul", "Where"):
            hides = any(n is not None and n <= _MASKED for n in numbers)
            masks = hides and (path.altered or op == "Where")
            self.purposes.add("masking" if masks else "ambiguous")
            return None
        if op in groups.COMPARISONS and others and _counts_up(node.operand(others[0])):
            self.purposes.add("length")
            return None
        if op in (*groups.COMPARISONS, "Add", "And", "Not", "Or", "Sub"):
            self.purposes.add("ambiguous")
            if op != "Add" and (op, use.position) != ("Sub", 0):
                goes_on = path.is_integer or number is not None
                return path._replace(altered=True) if goes_on else None
            if number is None or path.shift is None:
                return path._replace(shift=None) if path.is_integer else None
            if not number.is_integer():
                return path._replace(altered=True)
            return path._replace(shift=path.shift + int(number) * (1 if op == "Add" else -1))
        if op in GUARDS and (path.is_integer or op == "Clip"):
            self.purposes.add("ambiguous")
            return path._replace(guarded=True)
        known = (schema_of(node) is not None or op in KNOWN.ops) and not node.subgraphs
        self.purposes.add("data" if known else "unknown")
        return path._replace(altered=True) if op in ("Div", "Floor") and path.is_integer else None


def _number(value: Value | None) -> float | None:
    array = constant_array(value, 1)
    return None if array is None or not array.size else float(array.item())


def _counts_up(value: Value) -> bool:
    """Return whether the tensor holds the positions of a sequence."""
    value = source_of(value, PASS_THROUGH)
    if (array := constant_array(value, 1 << 16)) is not None and array.size > 2:
        return np.array_equal(array.reshape(-1), np.arange(array.size))
    return value.producer is not None and value.producer.op == "Range"
