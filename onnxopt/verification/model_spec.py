"""Describe how a model is to be run, and run it that way in the worker process."""

import gc
import os
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError, EncodeError
from onnx import ModelProto, TensorProto, ValueInfoProto

from onnxopt.common.errors import RunError
from onnxopt.common.indices import Index
from onnxopt.common.units import GIB, MIB
from onnxopt.fitting.batch.request import Batch
from onnxopt.ir.payload import Vault
from onnxopt.ops import groups
from onnxopt.runner.runner import Runner
from onnxopt.runtime.memory import resident_bytes, scramble_heap, trim_heap, trim_pool
from onnxopt.runtime.openvino import OpenVinoSession
from onnxopt.runtime.session import Session
from onnxopt.storage.external_data import data_files
from onnxopt.storage.formats import is_text_model
from onnxopt.storage.reader import ModelSource, read_skeleton
from onnxopt.storage.writer import Serialized
from onnxopt.verification import batches, edits
from onnxopt.verification.in_place import referring_to_itself
from onnxopt.verification.isolation import CrashError, Worker

_LEAST_IN_PLACE, _MOST_PLAIN = 16 * MIB, GIB
_MOST_RUNS = 16  # of the original, for one generated batch
_LOADING = 3  # times its size, what a session may take while it loads


@dataclass(frozen=True)
class ModelSpec:
    """A spec names a model, and the session options and edits that it is loaded with."""

    source: Path | bytes
    large: bool = False  # too large for a session, so it takes the runner and no edits
    our_ops: bool = False
    op_libraries: tuple[str, ...] = ()
    literal: bool = False  # without onnxruntime's own rewrites
    scrambled: bool = False  # with other contents in the memory that a kernel leaves unwritten
    timed: bool = False
    openvino: bool = False  # in place of onnxruntime, to which the options above mostly belong
    slices: Mapping[str, Index] = field(default_factory=dict)  # which numpy takes of the outputs
    batch: Batch | None = None  # which this model takes in several runs
    # The float32 ports that this model may have in float16. Callers only ever see float32 there.
    narrowed: Collection[str] = ()
    # Each of these applies a function of `edits`.
    outputs: Sequence[str] | None = None
    cut: tuple[Sequence[ValueInfoProto], Sequence[str]] | None = None
    seeded: bool = False
    perturbed: bool = False
    traced: bool = False
    undeclared: bool = False
    unrounded: bool = False

    @property
    def is_edited(self) -> bool:
        flags = self.seeded, self.perturbed, self.traced, self.undeclared, self.unrounded
        return self.outputs is not None or any(flags)


def binary(source: ModelSource) -> Path | bytes:
    """Return the model in a form that onnxruntime reads. Raise RunError if it is over 2 GB."""
    try:
        if isinstance(source, ModelProto):
            return source.SerializeToString()
        if not is_text_model(Path(source)):
            return Path(source).absolute()  # a worker that is kept has the folder of an earlier day
        return Serialized(read_skeleton(source, vault := Vault())[0], vault).to_bytes()
    except (EncodeError, ValueError):
        raise RunError("it is over 2 GB in memory; save it with external data") from None


def is_large(size: int) -> bool:
    """Return whether a model of this many bytes is too large for a session."""
    free = [size * _LOADING]
    with suppress(AttributeError, OSError, ValueError):
        free.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(OSError, ValueError):  # a container's limit, or "max"
        free.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return size > _MOST_PLAIN or min(free) < size * _LOADING


def own_feed(spec: ModelSpec, types: Mapping[str, str], feed: Mapping[str, Any]) -> dict[str, Any]:
    """Return the part of a feed that a model with these input types takes, as it takes it."""
    own = {name: feed[name] for name in types if name in feed}
    for name in (n for n in spec.narrowed if n in own and types[n] == "tensor(float16)"):
        own[name] = _converted(own[name], np.float32, np.float16)
    return own


def _converted(content: Any, old: type[np.generic], new: type[np.generic]) -> Any:
    if not isinstance(content, np.ndarray) or content.dtype != old:
        return content
    with np.errstate(over="ignore"):  # the comparison shows what an infinity does
        return content.astype(new)


class RemoteModel:
    """This runs a model in the worker, in place of the last one, and reloads it after a crash."""

    def __init__(self, worker: Worker, spec: ModelSpec, timeout: float) -> None:
        self._worker, self._spec, self._timeout = worker, spec, timeout
        self._is_loaded, self.load_seconds, self.run_seconds = False, 0.0, 0.0

    def load(self) -> "RemoteModel":
        start = time.monotonic()
        self.branches, self._inputs = self._worker.call(self._timeout, _load, self._spec)
        self._is_loaded, self.load_seconds = True, time.monotonic() - start
        return self

    def run(
        self,
        names: Sequence[str],
        feed: Mapping[str, Any],
        timeout: float | None = None,
        most_bytes: int | None = None,
    ) -> dict[str, Any]:
        """Return the named outputs, ignoring spare inputs. Raise CrashError past a limit."""
        if (batch := self._spec.batch) is None:
            return self._run_once(names, feed, timeout, most_bytes)
        count, runs, seconds = batches.count_samples(batch, feed), [], 0.0
        most = _MOST_RUNS * batch.old
        for each in batches.split_feed(batch, feed):
            # Only sizes that nobody has asked for come with a time limit.
            if timeout and (seconds > timeout or (count > most and count != batch.new)):
                raise RunError("the runs of one batch take too long")
            runs.append(self._run_once(names, each, timeout, most_bytes))
            seconds += self.run_seconds
        self.run_seconds = seconds
        return batches.join_runs(batch, runs, count)

    def _run_once(
        self,
        names: Sequence[str],
        feed: Mapping[str, Any],
        timeout: float | None,
        most_bytes: int | None,
    ) -> dict[str, Any]:
        own = own_feed(self._spec, self._inputs, feed)
        seconds = min(timeout or self._timeout, self._timeout)
        found = self._call(seconds, _run, list(names), own, most_bytes)
        slices, outputs = self._spec.slices, dict(zip(names, found, strict=True))
        for name in (name for name in self._spec.narrowed if name in outputs):
            outputs[name] = _converted(outputs[name], np.float16, np.float32)
        try:
            return outputs | {
                n: np.array(outputs[n][x], outputs[n].dtype, order="C")
                for n, x in slices.items()
                if n in outputs
            }
        except IndexError as error:
            raise RunError(f"--slice-output does not fit: {error}") from None

    def fetch(self, names: Sequence[str], feed: Mapping[str, Any]) -> list[Any]:
        """Return any tensors of the main graph, running only the nodes that they need."""
        return self._call(
            self._timeout,
            _fetch,
            self._spec,
            list(names),
            batches.first_run(self._spec.batch, feed),
        )

    def _call(
        self, timeout: float, function: Callable[..., list[Any]], *arguments: Any
    ) -> list[Any]:
        if not self._is_loaded:
            self.load()
        start = time.monotonic()
        try:
            return self._worker.call(timeout, function, *arguments)
        except CrashError:
            self._is_loaded = False
            raise
        finally:
            self.run_seconds = time.monotonic() - start


# The rest of this file runs in the worker.
_loaded: list[Session | OpenVinoSession | Runner] = []  # one model at a time, but in two forms


def unload() -> None:
    _loaded.clear()
    trim_heap()
    scramble_heap(False)


def load_session(spec: ModelSpec) -> Session | OpenVinoSession:
    """Load a model in place of the last one, and hand its session over."""
    _load(spec)
    session = _loaded.pop()
    assert not isinstance(session, Runner)
    return session


def _load(spec: ModelSpec) -> tuple[list[str], dict[str, str]]:
    """Load a model, and return the names of its traced branches and the types of its inputs."""
    unload()
    scramble_heap(spec.scrambled)
    if spec.large and not spec.openvino:
        _loaded.append(runner := _runner(spec))
        ports = runner.get_inputs() + runner.get_overridable_initializers()
        return [], {port.name: port.type for port in ports}
    session, branches = _session(spec)
    _loaded.append(session)
    trim_heap()
    return branches, session.inputs


def _session(spec: ModelSpec) -> tuple[Session | OpenVinoSession, list[str]]:
    source, folder, branches = spec.source, None, list[str]()
    if isinstance(source, bytes):
        if spec.is_edited:
            source, branches = _edited(spec, ModelProto.FromString(source))
        return _opened(spec, source, None), branches
    files = data_files(source)
    is_weighty = not files and source.stat().st_size >= _LEAST_IN_PLACE
    if is_weighty and not (spec.timed or spec.openvino):  # timing shows what users' sessions take
        with suppress(RunError, DecodeError):  # only the file as it is decides that it cannot load
            skeleton, branches = _edited(spec, referring_to_itself(real := source.resolve()))
            return _opened(spec, skeleton, real.parent), branches
    # onnxruntime follows links to data only in part, and not at all for a model in memory.
    if spec.is_edited or not all((source.parent / name).exists() for name in files):
        model = onnx.load(source, "protobuf", load_external_data=False)
        if files:
            folder = Path(os.path.commonpath([path.parent for path in files.values()]))
            edits.relocate(model, {n: str(path.relative_to(folder)) for n, path in files.items()})
        source, branches = _edited(spec, model)
        del model
    return _opened(spec, source, folder), branches


def _edited(spec: ModelSpec, model: ModelProto) -> tuple[bytes, list[str]]:
    """Return the model after the spec's edits, and the names of its traced branches."""
    if spec.outputs is not None and spec.cut is not None:
        edits.cut(model, *spec.cut, spec.outputs)
    if spec.outputs is not None:
        edits.retarget(model, spec.outputs)
    if spec.undeclared:
        edits.forget_declarations(model)
    if spec.unrounded:
        edits.unround(model)
    if spec.seeded:
        edits.seed(model)
    if spec.perturbed:
        edits.perturb_lookups(model)
    branches = edits.trace_branches(model) if spec.traced else []
    return model.SerializeToString(), branches


def _opened(
    spec: ModelSpec, source: Path | bytes, data_folder: Path | None
) -> Session | OpenVinoSession:
    if spec.openvino:
        return OpenVinoSession(source, int(spec.timed), data_folder)
    return Session(
        source,
        literal=spec.literal,
        fresh_memory=spec.scrambled or spec.literal,
        timed=spec.timed,
        data_folder=data_folder,
        our_ops=spec.our_ops,
        op_libraries=spec.op_libraries,
    )


def _run(names: list[str], feed: Mapping[str, Any], most_bytes: int | None = None) -> list[Any]:
    with _memory_limit(most_bytes):
        results = _loaded[0].run(names, feed)
    return [result.values() if hasattr(result, "dense_shape") else result for result in results]


def _fetch(spec: ModelSpec, names: list[str], feed: Mapping[str, Any]) -> list[Any]:
    if not isinstance(runner := _loaded[-1], Runner):
        _loaded.append(runner := runner_for(spec))
    return run_in(runner, names, feed)


def fetch_alone(spec: ModelSpec, names: list[str], feed: Mapping[str, Any]) -> list[Any]:
    """Return tensors of the main graph without loading a session of the whole model."""
    unload()
    try:
        return run_in(runner_for(spec), names, feed)
    finally:  # or the runner's memory would lie under the next model's
        gc.collect()
        trim_pool()


def _runner(spec: ModelSpec, **options: Any) -> Runner:
    """Return a runner that packs nothing, and leaves the activations of its products unrounded."""
    runner = Runner(spec.source, op_library=spec.op_libraries, pack=False, **options)
    runner._compiler.feeds_quantized = True
    return runner


def runner_for(spec: ModelSpec) -> Runner:
    """Load a model. Any seeds are set afterwards, so that its weights can stay on disk."""
    runner = _runner(spec, cache_size=1)
    for node in runner._program.model.all_nodes() if spec.seeded else ():
        if node.op in groups.RANDOM and "seed" not in node.attributes:
            node.set_attribute(onnx.helper.make_attribute("seed", 1.0))
    return runner


def feed_in(runner: Runner, feed: Mapping[str, Any]) -> dict[str, Any]:
    """Return those parts of the feed that the model has tensors for, in its own precision."""
    values = runner._program.values
    own = {name: content for name, content in feed.items() if name in values}
    for name in (name for name in own if values[name].dtype == TensorProto.FLOAT16):
        own[name] = _converted(own[name], np.float32, np.float16)
    return own


def run_in(runner: Runner, names: Sequence[str], feed: Mapping[str, Any]) -> list[Any]:
    return runner.run(names, feed_in(runner, feed))


@contextmanager
def _memory_limit(most_bytes: int | None) -> Iterator[None]:
    """End the process if it grows by more than `most_bytes`."""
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
