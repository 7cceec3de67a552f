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
from onnxopt.runner.plan import Interface
from onnxopt.runner.program import Program
from onnxopt.runner.sizes import Sizes
from onnxopt.runner.tasks import Task, mapped, weight_of
from onnxopt.runner.writing import Legend, Written
from onnxopt.runtime.memory import trim_heap, trim_pool
from onnxopt.runtime.segments import Engine, Needs, SegmentSession
from onnxopt.runtime.values import on_host, parse_type
from onnxopt.storage.reader import read_skeleton
from onnxopt.storage.writer import Serialized, write_pieces

# If their weights are constant, onnxruntime folds their neighbours in and picks a faster layout.
_CONVOLUTIONS = ("Conv", "ConvTranspose")
# It leaves the weights of these as they are.
_AS_STORED = ("Gather", "Gemm", "MatMul", "MatMulInteger")
# A session would hold a mask or a fill for good. Past this size, it is computed in each run.
_MOST_FOLDED = MIB // 4


class Compiled(Protocol):
    def run(self, inputs: list[Any], run_options: Any) -> list[Any]: ...

    def output_type(self, position: int) -> TypeProto: ...


@dataclass
class _Piecewise:
    task: Task
    inputs: tuple[Value, ...]
    multiplier: SegmentSession | None  # None for a lookup

    def run(self, inputs: list[Any], run_options: Any) -> list[Any]:
        given = dict(zip(self.inputs, map(on_host, inputs), strict=True))
        try:
            if self.multiplier is None:
                return [piecewise.look_up(self.task, given)]
            gemm = partial(self.multiplier.run_into, run_options=run_options)
            return [piecewise.multiply(self.task, given, gemm)]
        except (RunError, ValueError) as error:
            raise RunError(f"{self.task.node} failed: {error}") from None

    def output_type(self, position: int) -> TypeProto:
        weight = piecewise.large_weight(self.task)
        assert weight is not None
        return helper.make_tensor_type_proto(weight.dtype, None)


@dataclass
class _Session:
    session: SegmentSession
    inputs: list[str]
    outputs: list[str]
    legend: Legend
    weights: dict[str, Tensor] = field(default_factory=dict)

    def run(self, inputs: list[Any], run_options: Any) -> list[Any]:
        feed = dict(zip(self.inputs, inputs, strict=True))
        feed.update((name, mapped(tensor)) for name, tensor in self.weights.items())
        try:
            return self.session.run(self.outputs, feed, run_options)
        except RunError as error:
            message = self.legend.explain(str(error))
        # Raised out here, and without the feed, so that the error keeps no tensors alive.
        del feed, inputs
        raise RunError(message)

    def output_type(self, position: int) -> TypeProto:
        return parse_type(self.session.types[self.outputs[position]])


def rewritten_weights(interface: Interface, engine_on_cpu: bool = True) -> set[Value]:
    """Those that onnxruntime is given as constants once, to save them in its own layout."""
    if not engine_on_cpu or not any(task.node.op in _CONVOLUTIONS for task in interface.tasks):
        return set()
    tasks = (t for t in interface.tasks if t.node.op not in _AS_STORED and not t.node.subgraphs)
    return {value for task in tasks for value in task.reads}.intersection(interface.weights)


def folded_bytes(interface: Interface, weights: Collection[Value]) -> int:
    """What onnxruntime computes on loading, and keeps, if it has these weights as constants."""
    varying = {*interface.inputs, *interface.weights}.difference(weights)
    sizes, total = Sizes(), 0
    for task in interface.tasks:
        if varying.isdisjoint(task.reads):
            total += sum(map(sizes, task.writes))
        else:
            varying.update(task.writes)
    return total


class Compiler:
    """What it makes lives as long as an executor, or the budget, holds it."""

    def __init__(self, program: Program, engine: Engine) -> None:
        self.builds = 0  # of sessions
        self._program, self._engine = program, engine
        self._lock = threading.Lock()
        self._compiled = weakref.WeakValueDictionary[tuple[Interface, bool], Compiled]()
        self._sessions = weakref.WeakValueDictionary[tuple[bytes, object], SegmentSession]()

    def __len__(self) -> int:
        return len(self._compiled)

    def get(
        self, interface: Interface, type_of: Callable[[Value], TypeProto], resident: bool = False
    ) -> Compiled:
        """A `resident` segment owns its weights, packed for speed, as any other session does."""
        with self._lock:
            if (compiled := self._compiled.get((interface, resident))) is None:
                types = {value: type_of(value) for value in interface.inputs}
                compiled = self._compile(interface, types, resident)
                self._compiled[interface, resident] = compiled
            return compiled

    def _compile(
        self, interface: Interface, types: Mapping[Value, TypeProto], resident: bool
    ) -> Compiled:
        weights = {value: tensor for value in interface.weights if (tensor := weight_of(value))}
        if (task := interface.piecewise) is not None and not resident:
            model = piecewise.multiplier(task)
            return _Piecewise(
                task, interface.inputs, self._shared(model, Needs()) if model else None
            )
        rewritten = rewritten_weights(interface, self._engine.on_cpu)
        constant: Collection[Value] = weights if resident else rewritten
        convolves = any(task.node.op in _CONVOLUTIONS for task in interface.tasks)
        written = Written(self._program, interface, types, constant, convolves)
        fed = {
            written.name(value): tensor
            for value, tensor in weights.items()
            if value not in constant
        }
        inputs, outputs = (
            [*map(written.name, values)] for values in (interface.inputs, interface.outputs)
        )
        needs = Needs(written.has_our_ops, folds=folded_bytes(interface, ()) <= _MOST_FOLDED)
        try:
            if not constant:
                model = Serialized(written.skeleton, self._program.model.vault).to_bytes()
                impure = tuple(t.node for t in interface.tasks if t.node in self._program.impure)
                session = self._shared(model, needs, impure)
                return _Session(session, inputs, outputs, written.legend, fed)
            # Its files stay open or mapped, so their names can go at once.
            with tempfile.TemporaryDirectory(
                prefix="onnxopt-", ignore_cleanup_errors=True
            ) as folder:
                session, saved = self._with_constants(written, needs, Path(folder), resident)
        except RunError as error:
            raise RunError(written.legend.explain(str(error))) from None
        except OSError as error:
            raise OutputError(
                f"cannot write to {tempfile.gettempdir()}: {error.strerror}"
            ) from None
        trim_pool()
        trim_heap()
        return _Session(session, inputs, outputs, written.legend, fed | saved)

    def _shared(self, model: bytes, needs: Needs, impure: tuple[Node, ...] = ()) -> SegmentSession:
        """A random op keeps its generator in its session, so that belongs to its node alone."""
        if (session := self._sessions.get((model, impure))) is None:
            session = self._sessions[model, impure] = self._engine.load(model, needs)
            self.builds += 1
        return session

    def _with_constants(
        self, written: Written, needs: Needs, folder: Path, resident: bool
    ) -> tuple[SegmentSession, dict[str, Tensor]]:
        """Also returns the weights that onnxruntime has rewritten, which it must now be fed."""
        path, data, saved = (folder / name for name in ("segment", "weights", "optimized"))
        pieces = Serialized(written.skeleton, self._program.model.vault).external(data.name)
        write_pieces(path, pieces[0])
        write_pieces(data, pieces[1])
        self.builds += 1
        if resident:
            return self._engine.load(path, needs), {}
        self._engine.save_optimized(path, saved, needs)
        skeleton, origin = read_skeleton(saved, vault := Vault())
        weights = _initializers_to_inputs(skeleton, vault)
        for file in (origin.file, *origin.data_files.values()):
            if file is not None:
                file.hold()
        model = Serialized(skeleton, vault).to_bytes()
        return self._engine.load(model, needs, optimized=True), weights


def _initializers_to_inputs(model: ModelProto, vault: Vault) -> dict[str, Tensor]:
    graph, weights = model.graph, {}
    for position, proto in reversed(list(enumerate(graph.initializer))):
        if proto.raw_data.startswith(Vault.MARK):
            tensor = Tensor(proto.data_type, tuple(proto.dims), vault.redeem(proto.raw_data))
            weights[proto.name] = tensor
            graph.input.add(name=proto.name, type=tensor.type_proto())
            del graph.initializer[position]
    return weights
