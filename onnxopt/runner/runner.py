"""The Runner takes requests, and keeps an executor for each of the recent ones."""

import os
import weakref
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError
from onnx import ModelProto, TypeProto

from onnxopt.common.errors import InputError
from onnxopt.common.options import Paths, as_list, library_paths
from onnxopt.common.units import parse_size
from onnxopt.ir import Value
from onnxopt.ops.standard import type_of
from onnxopt.runner import budget
from onnxopt.runner.bounded import BoundedExecutor
from onnxopt.runner.cache import ExecutorCache
from onnxopt.runner.compiling import Compiler
from onnxopt.runner.executor import Executor, Request
from onnxopt.runner.ledger import BudgetLedger
from onnxopt.runner.plan import make_plan
from onnxopt.runner.program import Program
from onnxopt.runtime.memory import trim_heap
from onnxopt.runtime.segments import Provider, SessionFactory
from onnxopt.runtime.values import type_name
from onnxopt.storage.reader import ModelSource


class Port(NamedTuple):
    """A port describes an input or output, as onnxruntime's NodeArg does."""

    name: str
    type: str
    shape: list[int | str | None]


class CacheInfo(NamedTuple):
    """These are the counts of `functools.lru_cache` for requests, and what the cache holds."""

    hits: int
    misses: int
    maxsize: int | None
    currsize: int
    segments: int  # compiled ones that the executors share
    builds: int  # onnxruntime sessions that have been made so far
    resident_bytes: int  # what resident weights take of the budget
    packed_bytes: int  # what packed weights take in temporary files


class Runner:
    """A Runner runs a model as `onnxruntime.InferenceSession` does, in less memory.

    `model` is a path, a ModelProto or its bytes. With a `memory_budget`, in bytes or like
    "200MiB", weights stay resident as far as it allows; without one nothing is held longer than
    it is needed. `threads` is onnxruntime's `intra_op_num_threads`, and `cache_size` the number
    of requests whose executors are kept. `op_library` has custom ops. With `pack`, weights that
    are not resident are packed into temporary files once a request is repeated.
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
        pack: bool = True,
    ) -> None:
        self._budget = None if memory_budget is None else parse_size(memory_budget)
        if not isinstance(cache_size, int) or cache_size < 1:
            raise InputError(f"cache_size must be a whole number from 1 on, not {cache_size!r}")
        factory = SessionFactory(providers, threads, library_paths(op_library))
        source = _parsed(model) if isinstance(model, bytes) else model
        bounded = self._budget is not None
        self._program = Program(source, stop_at_data=bounded, on_cpu=factory.on_cpu)
        trim_heap()
        self._factory, self._cache_size, self._pack = factory, cache_size, pack
        self._request = lru_cache(cache_size)(partial(_request, self._program))
        self._start()
        _runners.add(self)

    def _start(self) -> None:
        """Begin with no sessions and no runs, as a forked child must too."""
        self._compiler, self._ledger = Compiler(self._program, self._factory, self._pack), None
        if self._budget is not None:
            overhead = budget.overhead(self._program, self._factory.threads)
            self._ledger = BudgetLedger(self._budget, overhead)
        self._cache = ExecutorCache(self._cache_size)

    def _executor(self, request: Request) -> Executor:
        plan = make_plan(self._program, request.fetched, request.fed)
        if self._ledger is None:
            return Executor(plan, self._compiler)
        return BoundedExecutor(plan, self._compiler, self._ledger, self._cache)

    def run(
        self,
        output_names: Iterable[str] | None,
        feeds: Mapping[str, Any] | None = None,
        run_options: Any = None,
        *,
        input_feed: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        """Run the model. Any tensor of the main graph may be fetched or fed.

        None fetches the outputs, and `input_feed` is onnxruntime's name for `feeds`. A bad request
        raises InputError, of which BudgetError is one kind, and a node that fails raises RunError.
        """
        feeds = _mapping(input_feed if feeds is None else feeds)
        request = self._request(tuple(as_list(output_names)), tuple(feeds))
        executor = self._cache.get(request, self._executor)
        if (found := executor.try_shortcut(request, feeds.values(), run_options)) is not None:
            return found
        held = executor.accept(feeds)
        try:
            executor.run(held, run_options)
            taken, results = set(executor.plan.fed), []
            for value in request.fetches:
                results.append(executor.result(value, held, value in taken))
                taken.add(value)
            return results
        finally:
            held.clear()

    def tensor_names(self) -> Collection[str]:
        """Return the names that may be fetched or fed."""
        return self._program.values.keys()

    def get_inputs(self) -> list[Port]:
        return [self._input(value) for value in self._program.inputs if value.stored is None]

    def get_overridable_initializers(self) -> list[Port]:
        return [self._input(value) for value in self._program.inputs if value.stored is not None]

    def get_outputs(self) -> list[Port]:
        program = self._program
        return [_port(name, kind, program.values[name]) for name, kind in program.outputs]

    def get_providers(self) -> list[str]:
        return list(self._factory.names)

    def cache_info(self) -> CacheInfo:
        counts = self._cache.hits, self._cache.misses, self._cache.size, len(self._cache)
        resident = 0 if self._ledger is None else self._ledger.resident_bytes()
        compiler = self._compiler
        return CacheInfo(*counts, len(compiler), compiler.builds, resident, compiler.packed_bytes())

    def _input(self, value: Value) -> Port:
        assert value.info is not None
        return _port(self._program.name(value), value.info.type, value)


_runners = weakref.WeakSet[Runner]()


def _restart_runners() -> None:
    for runner in _runners:
        runner._start()


if hasattr(os, "register_at_fork"):  # after the hook that abandons their sessions
    os.register_at_fork(after_in_child=_restart_runners)


def _mapping(feeds: Mapping[str, Any] | None) -> Mapping[str, Any]:
    if feeds is not None and not isinstance(feeds, (dict, Mapping)):  # a dict is quicker to tell
        raise InputError(f"feeds must map names to arrays, not be a {type(feeds).__name__}")
    return feeds or {}


def _request(program: Program, fetches: tuple[str, ...], feeds: tuple[str, ...]) -> Request:
    fetched = tuple(program.value(name, "fetch") for name in fetches or program.output_names)
    fed = tuple(program.value(name, "feed") for name in feeds)
    return Request(fetched, fed, frozenset(fetched), frozenset(fed))


def _parsed(data: bytes) -> ModelProto:
    try:
        return ModelProto.FromString(data)
    except DecodeError:
        raise InputError("the bytes are not an ONNX model, or a truncated or damaged one") from None


def _port(name: str, declared: TypeProto, value: Value) -> Port:
    """Describe a port by its declared type, and by inference where that says nothing."""
    inferred = type_of(value, lambda _: None) or declared
    shaped = declared if declared.tensor_type.HasField("shape") else inferred
    shape: list[int | str | None] = [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in shaped.tensor_type.shape.dim
    ]
    return Port(name, type_name(declared) or type_name(inferred), shape)
