"""A model under test, and the functions that the worker process runs on it."""

import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import EncodeError
from onnx import ModelProto, ValueInfoProto

from onnxopt.common.errors import RunError
from onnxopt.common.units import GIB
from onnxopt.ir.payload import Vault
from onnxopt.runner.runner import Runner
from onnxopt.runtime.memory import resident_bytes, scramble_heap
from onnxopt.runtime.session import Session
from onnxopt.storage.formats import is_text_model
from onnxopt.storage.reader import ModelSource, read_skeleton
from onnxopt.storage.staging import data_files
from onnxopt.storage.writer import Serialized
from onnxopt.verification import edits

_MOST_PLAIN = GIB
_LOADING = 3  # times its size, what a session may take while it loads


@dataclass(frozen=True)
class ModelSpec:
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
    undeclared: bool = False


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


_loaded: list[Session | Runner] = []  # only one model is in memory at a time, but in both forms


def load(subject: ModelSpec | None) -> tuple[list[str], list[str]]:
    """Returns the names of any traced branches, and of the inputs. None only unloads."""
    _loaded.clear()
    scramble_heap(subject is not None and subject.scrambled)
    if subject is None:
        return [], []
    source, folder, branches = subject.source, None, []
    if subject.large:
        _loaded.append(runner := Runner(source, op_library=subject.op_libraries))
        return [], [
            port.name for port in runner.get_inputs() + runner.get_overridable_initializers()
        ]
    files = {} if isinstance(source, bytes) else data_files(source)
    # onnxruntime follows links to data only in part, and not at all for a model in memory.
    linked = isinstance(source, Path) and any(not (source.parent / name).exists() for name in files)
    if (
        subject.outputs is not None
        or subject.seeded
        or subject.traced
        or subject.undeclared
        or linked
    ):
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
        if subject.undeclared:
            edits.forget_declarations(model)
        if subject.seeded:
            edits.seed(model)
        if subject.traced:
            branches = edits.trace_branches(model)
        source = model.SerializeToString()
        del model
    _loaded.append(
        session := Session(
            source,
            literal=subject.literal,
            fresh_memory=subject.scrambled or subject.literal,
            data_folder=folder,
            our_ops=subject.our_ops,
            op_libraries=subject.op_libraries,
        )
    )
    return branches, session.inputs


def run(names: list[str], feed: Mapping[str, Any], most_bytes: int | None = None) -> list[Any]:
    with _memory_limit(most_bytes):
        results = _loaded[0].run(names, feed)
    return [result.values() if hasattr(result, "dense_shape") else result for result in results]


def fetch(subject: ModelSpec, names: list[str], feed: Mapping[str, Any]) -> list[Any]:
    """Inner tensors of the model that is loaded."""
    if not isinstance(runner := _loaded[-1], Runner):
        _loaded.append(runner := runner_for(subject))
    return run_in(runner, names, feed)


def runner_for(subject: ModelSpec) -> Runner:
    source: Any = subject.source
    if subject.seeded:
        is_bytes = isinstance(source, bytes)
        source = onnx.load_from_string(source) if is_bytes else onnx.load(source, "protobuf")
        edits.seed(source)
    return Runner(source, op_library=subject.op_libraries, cache_size=1)


def run_in(runner: Runner, names: Sequence[str], feed: Mapping[str, Any]) -> list[Any]:
    """With as much of the feed as the model has tensors for."""
    return runner.run(names, {n: x for n, x in feed.items() if n in runner._program.values})


@contextmanager
def _memory_limit(most_bytes: int | None) -> Iterator[None]:
    """Ends the process if it grows by more than that."""
    if most_bytes is None or (before := resident_bytes()) is None:
        yield
        return
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.02):
            if (resident_bytes() or before)[0] > before[0] + most_bytes:
                os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()
