"""Options as people type them, turned into the values that the passes take."""

import numbers
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from onnxopt.errors import InputError

Names = str | Iterable[str]
Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
_Feed = str | os.PathLike[str] | Mapping[str, Any]
Feeds = _Feed | Sequence[_Feed]
Size = int | str | None  # fixed, named, or unknown
Shapes = Names | Mapping[str, Sequence[Size]]
Values = Names | Mapping[str, Any]
Dims = Names | Mapping[str, int]

_MOST = 2**63 - 1


def as_list(names: Names | None) -> list[str]:
    return [names] if isinstance(names, str) else [] if names is None else list(names)


def library_paths(paths: Paths | None) -> tuple[str, ...]:
    """Absolute, since the loader would look a bare name up elsewhere."""
    listed = [paths] if isinstance(paths, str | os.PathLike) else list(paths or ())
    for path in listed:
        if not os.path.isfile(path):
            raise InputError(f"the op library {os.fspath(path)} does not exist")
    return tuple(map(os.path.abspath, listed))


def split_names(names: Names | None) -> list[str]:
    parts = (part.strip() for text in as_list(names) for part in text.split(","))
    return [part for part in parts if part]


def parse_values(values: Values | None) -> dict[str, Any]:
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
    return [name.replace("-", "_") for name in split_names(names)]


def parse_shapes(shapes: Shapes | None) -> dict[str, list[Size]]:
    if isinstance(shapes, Mapping):
        return {name: [_size(size, name) for size in shape] for name, shape in shapes.items()}
    parsed = {}
    for text in as_list(shapes):
        # The last separator counts, since names such as `input:0` contain one.
        match = re.fullmatch(r"(.+)[:=]\s*[\[(]?([^:=\[\]()]*)[\])]?\s*", text)
        if match is None:
            raise InputError(f"cannot read the input shape {text!r}; write it like x:1,3,224,224")
        name, sizes = match.groups()
        separator = "[xX]" if re.fullmatch(r"[-\d?\s]+([xX][-\d?\s]+)+", sizes) else ","
        parts = re.split(separator, sizes.strip().removesuffix(",")) if sizes.strip() else []
        parsed[name] = [_size(part.strip(), name) for part in parts]
    return parsed


def parse_dims(dims: Dims | None) -> dict[str, int]:
    if isinstance(dims, Mapping):
        pairs = [(name, str(size)) for name, size in dims.items()]
    else:
        texts = [part for text in as_list(dims) for part in re.split(r"(?<=\d),(?=.+=)", text)]
        pairs = [(name.strip(), size) for name, _, size in (t.rpartition("=") for t in texts)]
    for name, size in pairs:
        if not name or not size.strip().isdecimal() or int(size) > _MOST:
            raise InputError(f"cannot read the dim {name}={size}; write it like batch=1")
    return {name: int(size) for name, size in pairs}


def _size(size: object, name: str) -> Size:
    if size in (None, "?", "-1", -1):
        return None
    if isinstance(size, str) and size.isidentifier():
        return size
    if isinstance(size, numbers.Integral | str) and str(size).isdecimal() and int(size) <= _MOST:
        return int(size)
    raise InputError(f"{size!r} in the shape of {name!r} is not a size, a dim name or ?")
