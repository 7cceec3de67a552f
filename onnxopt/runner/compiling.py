"""Turn a segment into something that runs, and share that between all who need the same."""

import tempfile
import threading
import weakref
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from onnx import ModelProto, TypeProto, helper

from onnxopt.common.errors import OutputError, RunError
from onnxopt.common.units import MIB
from onnxopt.ir import Node, Tensor, Value
from onnxopt.ir.payload import Vault
from onnxopt.runner import piecewise
from onnxopt.runner.plan import SegmentSpec
from onnxopt.runner.program import Program
from onnxopt.runner.segment_model import ErrorTranslator, SegmentModel
from onnxopt.runner.sizes import Sizes
from onnxopt.runner.tasks import Task, mapped, weight_of
from onnxopt.runtime.memory import trim_heap, trim_pool
from onnxopt.runtime.segments import LoadOptions, SegmentSession, SessionFactory
from onnxopt.runtime.values import on_host, parse_type
from onnxopt.storage.reader import read_skeleton
from onnxopt.storage.writer import Serialized, write_pieces

# If their weights are constant, onnxruntime folds their neighbours in and picks a faster layout.
_CONVOLUTIONS = ("Conv", "ConvTranspose")
# It leaves the weights of these as they are.
_AS_STORED = ("Gather", "Gemm", "MatMul", "MatMulInteger")
# A session would hold a mask or a fill for good. Past this size, it is computed in each run.
_MAX_FOLDED = MIB // 4


class Compiled(Protocol):
    def run(self, inputs: list[Any], run_options: Any) -> list[Any]: ...

    def output_type(self, position: int) -> TypeProto: ...


@dataclass
class _Piecewise:
    task: Task
    inputs: tuple[Value, ...]
    multiplier: SegmentSession | None  # None for a lookup

    def run(self, inputs: list[Any], run_options: Any) -> list[Any]:
        arrays = dict(zip(self.inputs, map(on_host, inputs), strict=True))
        try:
            if self.multiplier is None:
                return [piecewise.look_up(self.task, arrays)]
            gemm = partial(self.multiplier.run_into, run_options=run_options)
            return [piecewise.multiply(self.task, arrays, gemm)]
        except (RunError, ValueError) as error:
            raise RunError(f"{self.task.node} failed: {error}") from None

    def output_type(self, position: int) -> TypeProto:
        return helper.make_tensor_type_proto(piecewise.large_tensor(self.task).dtype, None)


@dataclass
class _Session:
    session: SegmentSession
    inputs: list[str]
    outputs: list[str]
    errors: ErrorTranslator
    weights: dict[str, Tensor] = field(default_factory=dict)

    def run(self, inputs: list[Any], run_options: Any) -> list[Any]:
        feed = dict(zip(self.inputs, inputs, strict=True))
        feed.update((name, mapped(tensor)) for name, tensor in self.weights.items())
        try:
            return self.session.run(self.outputs, feed, run_options)
        except RunError as error:
            message = self.errors.explain(str(error))
        # Raised out here, and without the feed, so that the error keeps no tensors alive.
        del feed, inputs
        raise RunError(message)

    def output_type(self, position: int) -> TypeProto:
        return parse_type(self.session.types[self.outputs[position]])


def _convolves(spec: SegmentSpec) -> bool:
    return any(task.node.op in _CONVOLUTIONS for task in spec.tasks)


def rewritten_weights(spec: SegmentSpec) -> set[Value]:
    """Return the weights that onnxruntime is given once, to save them in its own layout."""
    if not _convolves(spec):
        return set()
    tasks = (t for t in spec.tasks if t.node.op not in _AS_STORED and not t.node.subgraphs)
    return {value for task in tasks for value in task.reads}.intersection(spec.weights)


def folded_bytes(spec: SegmentSpec, weights: Collection[Value]) -> int:
    """Return the bytes that onnxruntime computes on loading if these weights are constants."""
    varying = {*spec.inputs, *spec.weights}.difference(weights)
    sizes, total = Sizes(), 0
    for task in spec.tasks:
        if varying.isdisjoint(task.reads):
            total += sum(map(sizes, task.writes))
        else:
            varying.update(task.writes)
    return total


class Compiler:
    """The compiler caches each segment for as long as an executor or the budget holds it."""

    def __init__(self, program: Program, factory: SessionFactory) -> None:
        self.builds = 0  # of sessions
        self._program, self._factory = program, factory
        self._lock = threading.Lock()
        self._compiled = weakref.WeakValueDictionary[tuple[SegmentSpec, bool], Compiled]()
        self._sessions = weakref.WeakValueDictionary[tuple[bytes, object], SegmentSession]()

    def __len__(self) -> int:
        return len(self._compiled)

    def get(
        self, spec: SegmentSpec, type_of: Callable[[Value], TypeProto], resident: bool = False
    ) -> Compiled:
        """Compile a segment. A `resident` one owns its weights and packs them for speed."""
        with self._lock:
            if (compiled := self._compiled.get((spec, resident))) is None:
                types = {value: type_of(value) for value in spec.inputs}
                compiled = self._compile(spec, types, resident)
                self._compiled[spec, resident] = compiled
            return compiled

    def _compile(
        self, spec: SegmentSpec, types: Mapping[Value, TypeProto], resident: bool
    ) -> Compiled:
        if (task := spec.piecewise) is not None and not resident:
            gemm = piecewise.multiplier(task)
            session = self._shared(gemm, LoadOptions()) if gemm else None
            return _Piecewise(task, spec.inputs, session)
        constant = set(spec.weights)
        if not resident:
            constant = rewritten_weights(spec) if self._factory.on_cpu else set()
        model = SegmentModel(self._program, spec, types, constant, with_dims=_convolves(spec))
        fed = {model.name(v): t for v in spec.weights if v not in constant and (t := weight_of(v))}
        inputs, outputs = [*map(model.name, spec.inputs)], [*map(model.name, spec.outputs)]
        options = LoadOptions(model.has_our_ops, folds=folded_bytes(spec, ()) <= _MAX_FOLDED)
        try:
            if not constant:
                data = Serialized(model.skeleton, self._program.model.vault).to_bytes()
                impure = tuple(t.node for t in spec.tasks if t.node in self._program.impure)
                session = self._shared(data, options, impure)
                return _Session(session, inputs, outputs, model.errors, fed)
            # Its files stay open or mapped, so their names can go at once.
            with tempfile.TemporaryDirectory(
                prefix="onnxopt-", ignore_cleanup_errors=True
            ) as folder:
                session, saved = self._with_constants(model, options, Path(folder), resident)
        except RunError as error:
            raise RunError(model.errors.explain(str(error))) from None
        except OSError as error:
            raise OutputError(
                f"cannot write to {tempfile.gettempdir()}: {error.strerror}"
            ) from None
        trim_pool()
        trim_heap()
        return _Session(session, inputs, outputs, model.errors, fed | saved)

    def _shared(
        self, model: bytes, options: LoadOptions, impure: tuple[Node, ...] = ()
    ) -> SegmentSession:
        """Return one session for equal models. `impure` nodes keep state, so they share none."""
        if (session := self._sessions.get((model, impure))) is None:
            session = self._sessions[model, impure] = self._factory.load(model, options)
            self.builds += 1
        return session

    def _with_constants(
        self, model: SegmentModel, options: LoadOptions, folder: Path, resident: bool
    ) -> tuple[SegmentSession, dict[str, Tensor]]:
        """Return a session, and the weights that onnxruntime has rewritten and must be fed."""
        path, data, saved = (folder / name for name in ("segment", "weights", "optimized"))
        pieces = Serialized(model.skeleton, self._program.model.vault).external(data.name)
        write_pieces(path, pieces[0])
        write_pieces(data, pieces[1])
        self.builds += 1
        if resident:
            return self._factory.load(path, options), {}
        self._factory.save_optimized(path, saved, options)
        skeleton, origin = read_skeleton(saved, vault := Vault())
        weights = _initializers_to_inputs(skeleton, vault)
        for file in origin:
            file.hold()
        optimized = Serialized(skeleton, vault).to_bytes()
        return self._factory.load(optimized, options, optimized=True), weights


def _initializers_to_inputs(model: ModelProto, vault: Vault) -> dict[str, Tensor]:
    graph, weights = model.graph, {}
    for position, proto in reversed(list(enumerate(graph.initializer))):
        if proto.raw_data.startswith(Vault.MARK):
            tensor = Tensor(proto.data_type, tuple(proto.dims), vault.redeem(proto.raw_data))
            weights[proto.name] = tensor
            graph.input.add(name=proto.name, type=tensor.type_proto())
            del graph.initializer[position]
    return weights
