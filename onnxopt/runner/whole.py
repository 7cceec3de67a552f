"""Run all of a request as one resident session, where the budget has room for that.

A small model runs in less time than planning takes. So a run is planned for feeds that are as large
as any before, and the allocator holds later runs to the same reservation.
"""

import math
import weakref
from collections.abc import Collection
from itertools import chain, islice
from operator import attrgetter, le
from typing import Any, NamedTuple

import numpy as np

from onnxopt.ir.tensor import numpy_dtype
from onnxopt.runner import budget
from onnxopt.runner.budget import Need
from onnxopt.runner.compiled import Compiled, Loaded
from onnxopt.runner.compiling import Compiler, Form
from onnxopt.runner.executor import Executor, Held, Request
from onnxopt.runner.ledger import BudgetLedger, Reservation
from onnxopt.runner.plan import Outline, Plan, make_plan
from onnxopt.runner.sizes import Sizes, bytes_of
from onnxopt.runtime.memory import close_account, open_account, trim_heap, trim_pool

_shape_of, _dtype_of = attrgetter("shape"), attrgetter("dtype")


class _Envelope(NamedTuple):
    """An envelope has a `need` that covers all feeds whose `extent` is nowhere larger."""

    fed: tuple[object, ...] = ()  # in the order of the extent
    extent: tuple[int, ...] = ()  # the dims of each array, and the bytes of anything else
    need: Need = Need(0, None)


class _Shortcut(NamedTuple):
    """A shortcut has what it takes to hand one request's feeds straight to the session."""

    request: Request
    inputs: list[str]  # the session's names, in the request's order
    outputs: list[str]
    dtypes: list[np.dtype[Any]]


def whole_executor(plan: Plan, compiler: Compiler, ledger: BudgetLedger) -> "WholeExecutor | None":
    """Return an executor if the request leads from inputs to outputs, and its weights fit."""
    program = compiler.program
    usual = plan.fed <= {*program.inputs} and plan.fetched <= {*program.model.graph.outputs}
    if not (usual and plan.segments and compiler.factory.pooled):
        return None
    outline = Outline(program.tasks, [range(len(program.tasks))], (), shapes_hold=True)
    whole = WholeExecutor(make_plan(program, plan.fetched, plan.fed, outline), compiler, ledger)
    if compiler.keeps_state(whole.plan.segments[0].spec):
        return None
    return whole if sum(whole.footprint) < ledger.room else None


class WholeExecutor(Executor):
    """This executor has one segment, which stays loaded until the ledger evicts it."""

    def __init__(self, plan: Plan, compiler: Compiler, ledger: BudgetLedger) -> None:
        super().__init__(plan, compiler)
        spec = plan.segments[0].spec
        # With the feeds that it does not read, the session can check all of them.
        inputs = (v for v in compiler.program.inputs if v in plan.fed or v in spec.inputs)
        self._spec, self._ledger = spec._replace(inputs=tuple(inputs)), ledger
        self.footprint = budget.resident_footprint(spec, compiler.program, compiler.factory.threads)
        self._loaded: weakref.ref[Compiled] | None = None  # the ledger owns it
        self._failed = False
        self._envelope = _Envelope()
        self._shortcut: _Shortcut | None = None

    def try_run(self, held: Held, run_options: Any) -> bool:
        """Run the plan, or return False if it must run in segments."""
        ledger, most = self._ledger, self._ledger.room - self.footprint.kept
        # To load it again for each small run among large ones would be slower than segments.
        if self._failed or (self._loaded is not None and self._loaded() is None):
            return False
        envelope = self._widened(held, self._envelope)
        if envelope.need.size > most:  # a long run and a wide one need not fit as one
            envelope = self._widened(held, _Envelope())
        while envelope.need.size <= most:
            reservation = Reservation(envelope.need.size, alone=False)
            try:
                ledger.enter(reservation)
                if (compiled := self._load(held)) is None:
                    return False
                _trim(ledger, envelope.need)
                refusal = self.compute_within(
                    envelope.need.allowance, self._spec, compiled, held, run_options
                )
            finally:
                ledger.leave(reservation)
            if refusal is None:
                self._envelope = envelope
                return True
            envelope = envelope._replace(need=envelope.need.grown(refusal.wanted, most))
        return False

    def try_shortcut(
        self, request: Request, arrays: Collection[Any], run_options: Any
    ) -> list[Any] | None:
        """Hand the feeds to the session unchecked. On any fault return None, and `run` names it."""
        envelope, shortcut, ledger = self._envelope, self._shortcut, self._ledger
        if shortcut is None or shortcut.request is not request:
            if (shortcut := self._shortcut_for(request)) is None:
                return None
            self._shortcut = shortcut
        if envelope.fed != request.feeds or {*map(type, arrays)} != {np.ndarray}:
            return None
        if [*map(_dtype_of, arrays)] != shortcut.dtypes:  # onnxruntime overlooks the byte order
            return None
        extent = [*chain.from_iterable(map(_shape_of, arrays))]
        if len(extent) != len(envelope.extent) or not all(map(le, extent, envelope.extent)):
            return None
        reservation = Reservation(envelope.need.size, alone=False)
        try:
            ledger.enter(reservation)
            if not isinstance(loaded := self._loaded and self._loaded(), Loaded):
                return None
            _trim(ledger, envelope.need)
            open_account(envelope.need.allowance)
            feed = dict(zip(shortcut.inputs, arrays))  # noqa: B905 (it is slower with `strict`)
            return loaded.session.run_unchecked(shortcut.outputs, feed, run_options)
        finally:
            close_account()
            ledger.leave(reservation)

    def _shortcut_for(self, request: Request) -> _Shortcut | None:
        loaded, spec = self._loaded and self._loaded(), self._spec
        if not isinstance(loaded, Loaded) or not loaded.session.takes_arrays or self.plan.missing:
            return None
        if len(request.fetches) != len(spec.outputs) or request.fetched != {*spec.outputs}:
            return None  # some are copies
        names = dict(zip(spec.inputs + spec.outputs, loaded.inputs + loaded.outputs, strict=True))
        inputs, outputs = ([names[v] for v in side] for side in (request.feeds, request.fetches))
        return _Shortcut(request, inputs, outputs, [numpy_dtype(v.dtype) for v in request.feeds])

    def _load(self, held: Held) -> Compiled | None:
        if self._loaded is not None:
            return self._loaded()

        def build() -> Compiled | None:
            compiled = self._try_compile(self._spec, held, Form.WHOLE)
            self._failed = compiled is None
            return compiled

        compiled = self._ledger.keep((self._spec, Form.WHOLE), self.footprint, build)
        self._loaded = None if compiled is None else weakref.ref(compiled)
        return compiled

    def _widened(self, held: Held, last: _Envelope) -> _Envelope:
        """Return an envelope that covers these feeds as well as those of the `last`."""
        extent = list[int]()
        for content in held.values():
            extent += content.shape if _is_numeric_array(content) else [bytes_of(content)]
        if last.fed != tuple(held) or len(extent) != len(last.extent) or not last.need.size:
            last = _Envelope(tuple(held), tuple(extent))
        elif all(map(le, extent, last.extent)):
            return last
        largest, fed_bytes = tuple(map(max, extent, last.extent)), 0
        sizes = Sizes(threads=self._compiler.factory.threads)
        remaining = iter(largest)
        for value, content in held.items():
            if _is_numeric_array(content):
                sizes.bind(value.shape or (), shape := [*islice(remaining, content.ndim)])
                fed_bytes += content.itemsize * math.prod(shape)
            else:
                fed_bytes += next(remaining)
        # Twice, since onnxruntime copies a feed that is not in C's order.
        outside = 2 * fed_bytes + budget.copied_bytes(self.plan, sizes)
        need = budget.kernels_need(self._spec, sizes, 0)
        inside = max(need.share * need.size, last.need.size - last.need.outside + need.heap)
        need = need._replace(size=outside + inside, outside=outside + need.heap)
        return _Envelope(last.fed, largest, need)


def _trim(ledger: BudgetLedger, need: Need) -> None:
    """Give back what earlier runs have freed, where this one might not fit beside it."""
    trim_pool(ledger.free + need.results)
    if need.heap > ledger.free:
        trim_heap()


def _is_numeric_array(content: Any) -> bool:
    return type(content) is np.ndarray and not content.dtype.hasobject
