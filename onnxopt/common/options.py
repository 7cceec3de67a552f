"""Parse the options of the command line and the Python API into the values that passes take."""

import numbers
import os
import re
import reprlib
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

from onnxopt.common.errors import InputError

Names = str | Iterable[str]
Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
_Feed = str | os.PathLike[str] | Mapping[str, Any]
Feeds = _Feed | Sequence[_Feed]
Size = int | str | None  # fixed, named, or unknown
Shapes = Names | Mapping[str, Sequence[Size]]
Values = Names | Mapping[str, Any]
Dims = Names | Mapping[str, int]

RUNTIMES = ONNXRUNTIME, OPENVINO, PORTABLE = "onnxruntime", "openvino", "portable"

_INT64_MAX = 2**63 - 1


def as_list(names: Names | None) -> list[str]:
    """Return the texts of an option that takes None, one text or several."""
    listed = _items(names, str)
    if not all(isinstance(name, str) for name in listed):
        raise InputError(f"expected a text or a list of texts, not {reprlib.repr(names)}")
    return listed


def feed_sources(feeds: Feeds | None) -> list[_Feed]:
    """Return the paths and mappings of an option that takes None, one of them or several."""
    return _items(feeds, str | Mapping)


def _items(option: Any, single: Any) -> list[Any]:
    """Return the items of an option that takes None, one item of type `single`, or several."""
    if option is None:
        return []
    return (
        [option] if isinstance(option, single) or not isinstance(option, Iterable) else list(option)
    )


def library_paths(paths: Paths | None) -> tuple[str, ...]:
    """Return absolute paths of the op libraries, since the loader would search for a bare name."""
    listed = _items(paths or None, str)
    for path in listed:
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"an op library is a path, not a {type(path).__name__}")
        if not os.path.isfile(path):
            raise InputError(f"the op library {os.fspath(path)} does not exist")
    return tuple(map(os.path.abspath, listed))


def split_names(names: Names | None) -> list[str]:
    """Return the names in texts that may each list several, with commas between."""
    parts = (part.strip() for text in as_list(names) for part in text.split(","))
    return [part for part in parts if part]


def split_tensor_names(texts: Iterable[str], known: Container[str], flag: str) -> list[str]:
    """Split lists with commas into distinct names. A known name with a comma is taken whole."""
    parts = [part for text in texts for part in ([text] if text in known else text.split(","))]
    if not (names := [part if part in known else part.strip() for part in parts if part]):
        raise InputError(f"{flag} needs at least one tensor name")
    return list(dict.fromkeys(names))


def parse_values(values: Values | None) -> dict[str, Any]:
    """Return the value for each input, from a mapping or from texts such as `sr=16000`."""
    if isinstance(values, Mapping):
        return dict(values)
    parsed: dict[str, Any] = {}
    for text in as_list(values):
        name, equals, content = (part.strip() for part in text.partition("="))
        if not (name and equals):
            raise InputError(f"cannot read --set-input {text!r}; write it like sr=16000 or x=x.npy")
        if parsed.setdefault(name, content) != content:
            raise InputError(f"--set-input gives {name!r} two values")
    return parsed


def rule_names(names: Names | None) -> list[str]:
    """Return the names of rules, in which a hyphen may stand for an underscore."""
    return [name.replace("-", "_") for name in split_names(names)]


def parse_shapes(shapes: Shapes | None, flag: str = "--input-shape") -> dict[str, list[Size]]:
    """Return the shape for each input, from a mapping or from texts such as `x:1,3,224,224`."""
    if isinstance(shapes, Mapping):
        return {name: _shape(shape, name) for name, shape in shapes.items()}
    parsed: dict[str, list[Size]] = {}
    for text in as_list(shapes):
        # The last separator counts, since names such as `input:0` contain one.
        match = re.fullmatch(r"(.+)[:=]\s*[\[(]?([^:=\[\]()]*)[\])]?\s*", text)
        if match is None:
            raise InputError(f"cannot read the input shape {text!r}; write it like x:1,3,224,224")
        name, sizes = match.groups()
        separator = "[xX]" if re.fullmatch(r"[-\d?\s]+([xX][-\d?\s]+)+", sizes) else ","
        parts = re.split(separator, sizes.strip().removesuffix(",")) if sizes.strip() else []
        shape = _shape(map(str.strip, parts), name)
        if parsed.setdefault(name, shape) != shape:
            raise InputError(f"{flag} gives {name!r} two shapes")
    return parsed


def parse_dims(dims: Dims | None) -> dict[str, int]:
    """Return the size for each named dim, from a mapping or from texts such as `batch=1`."""
    if isinstance(dims, Mapping):
        pairs = [(name, str(size)) for name, size in dims.items()]
    else:
        texts = [part for text in as_list(dims) for part in re.split(r"(?<=\d),(?=.+=)", text)]
        pairs = [(name.strip(), size) for name, _, size in (t.rpartition("=") for t in texts)]
    parsed: dict[str, int] = {}
    for name, size in pairs:
        if not name or not size.strip().isdecimal() or int(size) > _INT64_MAX:
            raise InputError(f"cannot read the dim {name}={size}; write it like batch=1")
        if parsed.setdefault(name, int(size)) != int(size):
            raise InputError(f"--dim gives {name!r} two sizes")
    return parsed


def parse_opset(opset: object) -> int | None:
    if opset is not None and not isinstance(opset, numbers.Integral):
        raise InputError(f"opset must be a whole number, not {opset!r}")
    return None if opset is None else int(opset)


def parse_rank(rank: object) -> int | None:
    if rank is not None and not (isinstance(rank, numbers.Integral) and int(rank) >= 1):
        raise InputError(f"--max-rank must be a whole number from 1 on, not {rank!r}")
    return None if rank is None else int(rank)


def _shape(sizes: object, name: str) -> list[Size]:
    if isinstance(sizes, str | bytes) or not isinstance(sizes, Iterable):
        raise InputError(f"the shape of {name!r} must be a list of sizes, not {sizes!r}")
    return [_size(size, name) for size in sizes]


def _size(size: object, name: str) -> Size:
    if size in (None, "?", "-1", -1):
        return None
    if isinstance(size, str) and size.isidentifier():
        return size
    if (
        isinstance(size, numbers.Integral | str)
        and str(size).isdecimal()
        and int(size) <= _INT64_MAX
    ):
        return int(size)
    raise InputError(f"{size!r} in the shape of {name!r} is not a size, a dim name or ?")
