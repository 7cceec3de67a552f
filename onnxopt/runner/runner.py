"""The Runner, and its cache of executors."""

import copy
import threading
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError
from onnx import ModelProto, TypeProto

from onnxopt.common.errors import InputError
from onnxopt.common.options import Paths, as_list, library_paths
from onnxopt.common.units import MIB, parse_size
from onnxopt.ir import Value
from onnxopt.ops.standard import type_of
from onnxopt.runner.budget import Ledger
from onnxopt.runner.compiling import Compiler
from onnxopt.runner.executor import Executor, Held
from onnxopt.runner.feeds import accept
from onnxopt.runner.plan import make_plan
from onnxopt.runner.program import Program
from onnxopt.runner.tasks import stored_tensor
from onnxopt.runtime.memory import trim_heap, trim_pool
from onnxopt.runtime.segments import Engine, Provider
from onnxopt.runtime.values import on_host, type_name
from onnxopt.storage.reader import ModelSource

# Free pages that outlast a run. A short run would spend a twentieth of its time faulting them in.
_KEPT_FREE = 12 * MIB


class Port(NamedTuple):
    """An input or output, as onnxruntime's NodeArg describes it."""

    name: str
    type: str
    shape: list[int | str | None]


class CacheInfo(NamedTuple):
    hits: int
    misses: int
    maxsize: int
    currsize: int
    segments: int  # compiled ones that the executors share
    builds: int  # onnxruntime sessions that have been made so far
    resident_bytes: int  # of the budget, that resident weights take


class Runner:
    """Runs a model as `onnxruntime.InferenceSession` does, in less memory.

    `model` is a path, a ModelProto or its bytes. With a `memory_budget`, in bytes or like
    "200MiB", weights stay resident as far as it allows; without one nothing is held longer than
    it is needed. `threads` is onnxruntime's `intra_op_num_threads`, and `cache_size` the number
    of requests whose executors are kept. `op_library` has custom ops.
    Several threads may call `run` at once.
    """

    def __init__(
        self,
        model: ModelSource | bytes,
        providers: Sequence[Provider] | None = None,
        memory_budget: int | str | None = None,
        *,
        threads: int | None = None,
        cache_size: int = 16,
        op_library: Paths | None = None,
    ) -> None:
        budget = None if memory_budget is None else parse_size(memory_budget)
        if not isinstance(cache_size, int) or cache_size < 1:
            raise InputError(f"cache_size must be a whole number from 1 on, not {cache_size!r}")
        engine = Engine(providers, threads, library_paths(op_library))
        source = _parsed(model) if isinstance(model, bytes) else model
        self._program = Program(source, stop_at_data=budget is not None, on_cpu=engine.on_cpu)
        trim_heap()
        self._compiler = Compiler(self._program, engine)
        self._ledger = None if budget is None else Ledger(budget, self._program)
        self._providers = engine.names
        # A dict compares whole keys wherever their hashes are equal.
        self._executors = OrderedDict[tuple[frozenset[Value], frozenset[Value]], Executor]()
        self._lock = threading.Lock()
        self._cache_size, self._hits, self._misses = cache_size, 0, 0

    def run(
        self,
        output_names: Iterable[str] | None,
        feeds: Mapping[str, Any] | None = None,
        run_options: Any = None,
        *,
        input_feed: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        """Any tensor of the main graph may be fetched or fed. None fetches the model's outputs.

        `input_feed` is onnxruntime's name for `feeds`. Raises InputError for a bad request, of
        which BudgetError is one kind, and RunError where a node fails.
        """
        program = self._program
        names = as_list(output_names)
        fetched = [program.value(name, "fetch") for name in names or program.output_names]
        held = self._accept(input_feed if feeds is None else feeds)
        executor = self._executor(frozenset(fetched), frozenset(held))
        held.update(dict.fromkeys(executor.plan.missing))  # optional ones, or it would have failed
        try:
            if self._ledger is None:
                executor.run(held, run_options)
            else:
                executor.run_within(self._ledger, held, run_options)
            taken, results = set(executor.plan.fed), []
            for value in fetched:
                results.append(self._result(value, held, value in taken))
                taken.add(value)
            return results
        finally:
            held.clear()
            if self._ledger is None:
                trim_pool(_KEPT_FREE)

    def get_inputs(self) -> list[Port]:
        return [self._input(value) for value in self._program.inputs if value.stored is None]

    def get_overridable_initializers(self) -> list[Port]:
        return [self._input(value) for value in self._program.inputs if value.stored is not None]

    def get_outputs(self) -> list[Port]:
        program = self._program
        return [_port(name, kind, program.values[name]) for name, kind in program.outputs]

    def get_providers(self) -> list[str]:
        return list(self._providers)

    def cache_info(self) -> CacheInfo:
        with self._lock:
            counts = self._hits, self._misses, self._cache_size, len(self._executors)
        resident = 0 if self._ledger is None else self._ledger.resident_bytes
        return CacheInfo(*counts, len(self._compiler), self._compiler.builds, resident)

    def _input(self, value: Value) -> Port:
        assert value.info is not None
        return _port(self._program.name(value), value.info.type, value)

    def _accept(self, feeds: Mapping[str, Any] | None) -> Held:
        if not isinstance(feeds, Mapping | None):
            raise InputError(f"feeds must map names to arrays, not be a {type(feeds).__name__}")
        values = {name: self._program.value(name, "feed") for name in feeds or ()}
        return {
            values[name]: accept(name, values[name], content)
            for name, content in (feeds or {}).items()
        }

    def _executor(self, fetched: frozenset[Value], fed: frozenset[Value]) -> Executor:
        with self._lock:
            if (executor := self._executors.get((fetched, fed))) is not None:
                self._hits += 1
                self._executors.move_to_end((fetched, fed))
                return executor
            plan = make_plan(self._program, fetched, fed)
            if missing := [
                repr(self._program.name(v)) for v in plan.missing if not _is_optional(v)
            ]:
                raise InputError(f"these inputs are needed but not fed: {', '.join(missing)}")
            self._misses += 1
            executor = self._executors[fetched, fed] = Executor(plan, self._compiler)
            if len(self._executors) > self._cache_size:
                self._executors.popitem(last=False)
            return executor

    def _result(self, value: Value, held: Held, shared: bool) -> Any:
        """What is `shared` or stored is copied, so that the caller may write to any result."""
        if value not in held:
            if (tensor := stored_tensor(value)) is None:
                raise InputError(
                    f"cannot fetch {self._program.name(value)!r}, a sparse initializer"
                )
            return np.array(tensor.numpy())
        content = on_host(held[value])
        return copy.deepcopy(content) if shared else content


def _is_optional(value: Value) -> bool:
    return value.container is not None and value.container.HasField("optional_type")


def _parsed(data: bytes) -> ModelProto:
    try:
        return ModelProto.FromString(data)
    except DecodeError:
        raise InputError("the bytes are not an ONNX model, or a truncated or damaged one") from None


def _port(name: str, declared: TypeProto, value: Value) -> Port:
    inferred = type_of(value, lambda _: None) or declared
    shaped = declared if declared.tensor_type.HasField("shape") else inferred
    shape: list[int | str | None] = [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in shaped.tensor_type.shape.dim
    ]
    return Port(name, type_name(declared) or type_name(inferred), shape)
