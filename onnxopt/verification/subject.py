"""A model under test, and the functions that the worker process runs on it."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import EncodeError
from onnx import ModelProto, ValueInfoProto

from onnxopt.errors import RunError
from onnxopt.ir.payload import Vault
from onnxopt.runner.runner import Runner
from onnxopt.runtime.memory import scramble_heap
from onnxopt.runtime.session import Session
from onnxopt.storage.formats import is_text_model
from onnxopt.storage.reader import ModelSource, read_skeleton
from onnxopt.storage.staging import data_files
from onnxopt.storage.writer import Serialized
from onnxopt.units import GIB
from onnxopt.verification import edits

_MOST_PLAIN = GIB
_LOADING = 3  # times its size, what a session may take while it loads


@dataclass(frozen=True)
class Subject:
    source: Path | bytes
    large: bool = False  # too large for a session, so it takes the runner and no edits
    our_ops: bool = False
    op_libraries: tuple[str, ...] = ()
    literal: bool = False  # without onnxruntime's own rewrites
    scrambled: bool = False  # with other contents in the memory that a kernel leaves unwritten
    # See `edits`.
    outputs: Sequence[str] | None = None
    cut: tuple[Sequence[ValueInfoProto], Sequence[str]] | None = None
    seeded: bool = False
    traced: bool = False


def binary(source: ModelSource) -> Path | bytes:
    """As onnxruntime can read it. Raises RunError for a ModelProto past protobuf's limit."""
    try:
        if isinstance(source, ModelProto):
            return source.SerializeToString()
        if not is_text_model(Path(source)):
            return Path(source).absolute()  # a worker that is kept has the folder of an earlier day
        return Serialized(read_skeleton(source, vault := Vault())[0], vault).to_bytes()
    except (EncodeError, ValueError):
        raise RunError("it is over 2 GB in memory; save it with external data") from None


def is_large(size: int) -> bool:
    free = [size * _LOADING]
    with suppress(AttributeError, OSError, ValueError):
        free.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(OSError, ValueError):  # a container's limit, or "max"
        free.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return size > _MOST_PLAIN or min(free) < size * _LOADING


_loaded: list[Session | Runner] = []  # only one model is in memory at a time


def load(subject: Subject | None) -> list[str]:
    """Returns the names of the branches, if they are traced. None only unloads."""
    _loaded.clear()
    scramble_heap(subject is not None and subject.scrambled)
    if subject is None:
        return []
    source, folder, branches = subject.source, None, []
    if subject.large:
        _loaded.append(Runner(source, op_library=subject.op_libraries))
        return []
    files = {} if isinstance(source, bytes) else data_files(source)
    # onnxruntime follows links to data only in part, and not at all for a model in memory.
    linked = isinstance(source, Path) and any(not (source.parent / name).exists() for name in files)
    if subject.outputs is not None or subject.seeded or subject.traced or linked:
        if isinstance(source, bytes):
            model = ModelProto.FromString(source)
        else:
            model = onnx.load(source, "protobuf", load_external_data=False)
        if files:
            folder = Path(os.path.commonpath([path.parent for path in files.values()]))
            edits.relocate(model, {n: str(path.relative_to(folder)) for n, path in files.items()})
        if subject.outputs is not None and subject.cut is not None:
            edits.cut(model, *subject.cut, subject.outputs)
        if subject.outputs is not None:
            edits.retarget(model, subject.outputs)
        if subject.seeded:
            edits.seed(model)
        if subject.traced:
            branches = edits.trace_branches(model)
        source = model.SerializeToString()
        del model
    _loaded.append(
        Session(
            source,
            literal=subject.literal,
            fresh_memory=subject.scrambled,
            data_folder=folder,
            our_ops=subject.our_ops,
            op_libraries=subject.op_libraries,
        )
    )
    return branches


def run(names: list[str], feed: Mapping[str, Any]) -> list[Any]:
    results = _loaded[0].run(names, feed)
    return [result.values() if hasattr(result, "dense_shape") else result for result in results]
