"""Parse and format sizes in bytes."""

import re

from onnxopt.common.errors import InputError

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(ib?|b)?|b)?")


def parse_size(size: int | str) -> int:
    """Return the number of bytes. `200MB` is decimal; `200MiB` and the bare `200m` are binary."""
    match = _SIZE.fullmatch(str(size).strip().lower())
    if match is None:
        raise InputError(f"{size!r} is not a size; write it like 4096, 64KiB or 1.5MB")
    number, prefix, suffix = match.groups()
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return int(float(number) * (1000 if suffix == "b" else 1024) ** power)


def format_size(size: int) -> str:
    for unit, name in ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if abs(size) >= unit:
            return f"{size / unit:.1f} {name}"
    return f"{size} B"
