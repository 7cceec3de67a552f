"""Turn a segment into something that runs, and share that between all who need the same."""

import tempfile
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from enum import Enum, auto
from functools import partial
from pathlib import Path

from onnx import ModelProto, TypeProto

from onnxopt.common.errors import OutputError, RunError
from onnxopt.ir import Node, Tensor, Value
from onnxopt.ir.payload import Vault
from onnxopt.ops import groups
from onnxopt.runner import piecewise, weights
from onnxopt.runner.compiled import Compiled, Loaded, PackedColumns, Piecewise, Reloaded
from onnxopt.runner.plan import SegmentSpec
from onnxopt.runner.program import Program
from onnxopt.runner.segment_model import SegmentModel
from onnxopt.runner.tasks import Task, weight_of
from onnxopt.runtime.memory import close_account, open_account, trim_heap, trim_pool
from onnxopt.runtime.paging import PagedWeights
from onnxopt.runtime.segments import LoadOptions, SegmentSession, SessionFactory
from onnxopt.storage.reader import read_skeleton
from onnxopt.storage.writer import Serialized, write_pieces

# Packed segments cannot share sessions, and each session has its own threads.
_MAX_PACKED_THREADS = 2048

Types = Mapping[Value, TypeProto]


class Form(Enum):
    """The form of a compiled segment says where its weights are between runs."""

    STREAMED = auto()  # is fed its weights, and costs the least to compile
    PACKED = auto()  # has its weights packed in a temporary file
    RESIDENT = auto()  # keeps them packed in memory
    WHOLE = auto()  # is resident, and the only segment of its plan

    @property
    def is_resident(self) -> bool:
        return self in (Form.RESIDENT, Form.WHOLE)


class Compiler:
    """The compiler caches each segment for as long as an executor or the budget holds it."""

    def __init__(self, program: Program, factory: SessionFactory, packs: bool) -> None:
        self.builds = 0  # of sessions
        self.program, self.factory = program, factory
        self._packs = packs and factory.on_cpu and factory.pooled and program.temporary.on_disk
        self._can_write = True
        # Fed quantized weights multiply unrounded activations, which suits a strict comparison.
        self.feeds_quantized = not factory.on_cpu
        self._lock = threading.Lock()
        self._compiled = weakref.WeakValueDictionary[tuple[SegmentSpec, Form], Compiled]()
        self._sessions = weakref.WeakValueDictionary[tuple[bytes, object], SegmentSession]()
        self._paged = weakref.WeakSet[PagedWeights]()

    def __len__(self) -> int:
        return len(self._compiled)

    def packed_bytes(self) -> int:
        """Return the disk space that packed weights take."""
        with self._lock:
            return sum(paged.size for paged in self._paged)

    def get(
        self, spec: SegmentSpec, type_of: Callable[[Value], TypeProto], form: Form = Form.STREAMED
    ) -> Compiled:
        """Return a segment in one form. `type_of` is asked for its inputs' types if it is new."""
        with self._lock:
            if (compiled := self._compiled.get((spec, form))) is None:
                types = {value: type_of(value) for value in spec.inputs}
                compiled = self._compiled[spec, form] = self._compile(spec, types, form)
            return compiled

    def already_packed(self, spec: SegmentSpec) -> Compiled | None:
        return self._compiled.get((spec, Form.PACKED)) if self._paged else None

    def can_pack(self, spec: SegmentSpec) -> bool:
        if not (self._packs and self._can_write) or self.keeps_state(spec):
            return False
        if spec.piecewise:
            sessions = len(piecewise.bands(spec.piecewise))
        else:
            sessions = int(weights.is_quantized(spec) or weights.is_worth_packing(spec))
        threads = (len(self._paged) + sessions) * (self.factory.threads - 1)
        return sessions > 0 and threads <= _MAX_PACKED_THREADS

    def try_get(
        self, spec: SegmentSpec, type_of: Callable[[Value], TypeProto], form: Form
    ) -> Compiled | None:
        """Return a faster form than the streamed one, or None if that cannot be made."""
        try:
            return self.get(spec, type_of, form) if self._can_write else None
        except OutputError:  # the disk is full
            self._can_write = False
        except RunError:
            pass
        return None

    def keeps_state(self, spec: SegmentSpec) -> bool:
        """Return whether a segment must stay one session, as for a seeded random sequence."""
        return any(n.op not in groups.RANDOM or "seed" in n.attributes for n in self._impure(spec))

    def _impure(self, spec: SegmentSpec) -> tuple[Node, ...]:
        return tuple(task.node for task in spec.tasks if task.node in self.program.impure)

    def _compile(self, spec: SegmentSpec, types: Types, form: Form) -> Compiled:
        if form.is_resident:
            return self._load(spec, types, spec.weights, form)
        if (task := spec.piecewise) is not None:
            if form is Form.PACKED:
                return PackedColumns(task, spec.inputs, bands=[*self._bands(task)])
            if task.node.op == "Gather":
                return Piecewise(task, spec.inputs)
            session = self._shared(piecewise.piece_model(task), LoadOptions())
            return Piecewise(task, spec.inputs, session)
        if form is Form.PACKED:
            return self._load(spec, types, weights.packed_weights(spec), form)
        if not self.feeds_quantized and weights.is_quantized(spec) and not self.keeps_state(spec):
            constant = weights.packed_weights(spec)
            return Reloaded(partial(self._load, spec, types, constant, Form.RESIDENT))
        if self.factory.on_cpu and self.program.temporary.on_disk and self._can_write:
            try:
                return self._load(spec, types, weights.rewritten_weights(spec), form)
            except OutputError:
                self._can_write = False
        return self._load(spec, types, (), form)

    def _load(
        self, spec: SegmentSpec, types: Types, constant: Collection[Value], form: Form
    ) -> Loaded:
        """Load a segment that has the `constant` weights, and is fed the others."""
        constant, whole = set(constant), form is Form.WHOLE
        model = SegmentModel(self.program, spec, types, constant, whole or weights.convolves(spec))
        fed = {model.name(v): t for v in spec.weights if v not in constant and (t := weight_of(v))}
        inputs, outputs = [*map(model.name, spec.inputs)], [*map(model.name, spec.outputs)]
        folds = weights.may_fold(spec, constant, holds_fills=whole)
        options, paged = LoadOptions(model.has_our_ops, folds, alone=whole), None
        serialized = Serialized(model.skeleton, self.program.model.vault)
        try:
            if not constant:
                session = self._shared(serialized.to_bytes(), options, self._impure(spec))
                return Loaded(session, inputs, outputs, model.errors, fed)
            with self._written(serialized) as path:
                if form.is_resident:
                    session = self.factory.load(path, options)
                else:
                    # What onnxruntime's optimizer makes lies on the heap, where it cannot be paged.
                    self.factory.save_optimized(path, saved := path.with_name("saved"), options)
                    trim_heap()
                    if form is Form.PACKED:
                        session, paged = self._page_out(saved, options)
                    else:
                        session = self._with_weights_fed(saved, options, fed)
        except RunError as error:
            raise RunError(model.errors.explain(str(error))) from None
        return Loaded(session, inputs, outputs, model.errors, fed, paged)

    def _bands(self, task: Task) -> Iterator[tuple[range, SegmentSession, PagedWeights]]:
        for columns in piecewise.bands(task):
            model = piecewise.band_model(task, columns, vault := Vault())
            with self._written(Serialized(model, vault)) as path:
                band = self._page_out(path, LoadOptions())
            yield columns, *band

    def _shared(
        self, model: bytes, options: LoadOptions, impure: tuple[Node, ...] = ()
    ) -> SegmentSession:
        """Return one session for equal models. `impure` nodes keep state, so they share none."""
        if (session := self._sessions.get((model, impure))) is None:
            session = self._sessions[model, impure] = self.factory.load(model, options)
            self.builds += 1
        return session

    @contextmanager
    def _written(self, model: Serialized) -> Iterator[Path]:
        """Write a model for one session. Its files stay open or mapped, so their names can go."""
        parent = self.program.temporary.path
        try:
            with tempfile.TemporaryDirectory(
                prefix="onnxopt-", dir=parent, ignore_cleanup_errors=True
            ) as folder:
                path, data = Path(folder, "segment"), Path(folder, "weights")
                for file, pieces in zip((path, data), model.external(data.name), strict=True):
                    write_pieces(file, pieces)
                self.builds += 1
                trim_pool()
                yield path
        except OSError as error:
            raise OutputError(f"cannot write to {parent}: {error.strerror}") from None
        trim_pool()
        trim_heap()

    def _page_out(self, path: Path, options: LoadOptions) -> tuple[SegmentSession, PagedWeights]:
        """Load a model, and move the memory that its session took into a file."""
        open_account()
        try:
            session = self.factory.load(path, options, optimized=True)
        finally:
            close_account()
        self._paged.add(paged := PagedWeights(session, path.parent))
        return session, paged

    def _with_weights_fed(
        self, path: Path, options: LoadOptions, fed: dict[str, Tensor]
    ) -> SegmentSession:
        """Load an optimized model with its weights as inputs, and add those to `fed`."""
        skeleton, origin = read_skeleton(path, vault := Vault())
        fed.update(_initializers_to_inputs(skeleton, vault))
        for file in origin:
            file.hold()
        return self.factory.load(Serialized(skeleton, vault).to_bytes(), options, optimized=True)


def _initializers_to_inputs(model: ModelProto, vault: Vault) -> dict[str, Tensor]:
    """Make inputs of a skeleton's large initializers, and return the tensors to feed them."""
    graph, tensors = model.graph, {}
    for position, proto in reversed(list(enumerate(graph.initializer))):
        if proto.raw_data.startswith(Vault.MARK):
            tensor = Tensor(proto.data_type, tuple(proto.dims), vault.redeem(proto.raw_data))
            tensors[proto.name] = tensor
            graph.input.add(name=proto.name, type=tensor.type_proto())
            del graph.initializer[position]
    return tensors
