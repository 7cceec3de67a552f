"""Parse the indices of --slice-output, which are written as in numpy."""

import ast
import operator
import re
from collections.abc import Mapping
from types import EllipsisType
from typing import Any

from onnxopt.common.errors import InputError
from onnxopt.common.options import Names, as_list

Item = int | slice | list[int]
Index = tuple[Item | EllipsisType, ...]
Indices = Names | Mapping[str, Any]

_LARGEST = 2**62  # no axis is longer
_HOW = 'write it like "logits[:, -1:]", with whole numbers, slices, "..." and at most one list'


def parse_indices(indices: Indices | None) -> dict[str, Index]:
    """Return the index for each output, from texts such as `y[:, 0]` or a mapping to `np.s_`."""
    pairs = indices.items() if isinstance(indices, Mapping) else map(_split, as_list(indices))
    parsed: dict[str, Index] = {}
    for name, raw in pairs:
        unreadable = InputError(f"cannot read the --slice-output of {name!r}; {_HOW}")
        try:
            index = tuple(map(_item, raw if isinstance(raw, tuple) else [raw]))
        except (TypeError, ValueError):
            raise unreadable from None
        kinds = "".join({int: "i", list: "l", slice: "s"}.get(type(x), ".") for x in index)
        if kinds.count("l") > 1 or kinds.count(".") > 1:
            raise unreadable
        if "l" in kinds and re.search("[il][s.]+[il]", kinds):
            raise InputError(
                f"numpy would move the axis of the list in the --slice-output of {name!r} to the "
                "front; write each single index as a slice, such as 0:1"
            )
        if parsed.setdefault(name, index) != index:
            raise InputError(f"--slice-output gives {name!r} two slices")
    return parsed


def index_text(name: str, index: Any) -> str:
    """Return an output's index as the command line takes it."""

    def spelled(item: Item | EllipsisType) -> str:
        if not isinstance(item, slice):
            return "..." if item is Ellipsis else str(item)
        ends = ("" if end is None else str(end) for end in (item.start, item.stop, item.step))
        return ":".join(ends).removesuffix(":")

    return f"{name}[{', '.join(map(spelled, parse_indices({name: index})[name]))}]"


def _split(text: str) -> tuple[str, Any]:
    """Return the name and the index in a text. The last brackets count, as a name may have some."""
    match = re.fullmatch(r"\s*(.+?)\s*(\[(?:[^][]|\[[^][]*\])*\])\s*", text)
    try:
        subscript = ast.parse(f"x{match[2]}", mode="eval").body if match else None
        if match and isinstance(subscript, ast.Subscript):
            return match[1], _evaluated(subscript.slice)
    except (SyntaxError, TypeError, ValueError, MemoryError, RecursionError):
        pass
    raise InputError(f"cannot read --slice-output {text!r}; {_HOW}")


def _evaluated(node: ast.expr | None) -> Any:
    if isinstance(node, ast.Tuple):
        return tuple(map(_evaluated, node.elts))
    if isinstance(node, ast.Slice):
        return slice(*map(_evaluated, (node.lower, node.upper, node.step)))
    return node and ast.literal_eval(node)


def _item(raw: Any) -> Item | EllipsisType:
    if isinstance(raw, EllipsisType):
        return raw
    if isinstance(raw, slice) and raw.step != 0:
        ends = raw.start, raw.stop, raw.step
        return slice(*(None if end is None else _whole(end) for end in ends))
    return [*map(_whole, raw)] if hasattr(raw, "__len__") and len(raw) else _whole(raw)


def _whole(number: Any) -> int:
    if isinstance(number, bool):  # numpy reads those as a mask
        raise TypeError
    return max(-_LARGEST, min(operator.index(number), _LARGEST))
