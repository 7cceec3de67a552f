"""Run a plan within a memory budget.

The plan says what a run reserves, and the allocator holds the kernels to that. If it refuses one,
the reservation grows and the segment runs again, until the budget has no more to give.
"""

import weakref
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from typing import Any

from onnxopt.common.units import MIB
from onnxopt.runner import budget
from onnxopt.runner.budget import Footprint, Forecast, Need, held_bytes
from onnxopt.runner.cache import ExecutorCache
from onnxopt.runner.compiled import Compiled
from onnxopt.runner.compiling import Compiler, Form
from onnxopt.runner.executor import Executor, Held, Request
from onnxopt.runner.ledger import BudgetLedger, Reservation
from onnxopt.runner.plan import Plan
from onnxopt.runner.sizes import Sizes
from onnxopt.runner.weights import weight_bytes
from onnxopt.runner.whole import whole_executor
from onnxopt.runtime.memory import trim_heap, trim_pool


class _CrowdedError(Exception):
    """A run needs more than it has reserved, and other runs have the rest."""


class BoundedExecutor(Executor):
    """This executor keeps as many segments resident as fit beside a run, and packs the others."""

    def __init__(
        self, plan: Plan, compiler: Compiler, ledger: BudgetLedger, cache: ExecutorCache
    ) -> None:
        super().__init__(plan, compiler)
        self._ledger, self._cache = ledger, weakref.proxy(cache)
        self._per_request = budget.request_bytes(compiler.program, compiler.factory.threads)
        self._learned_size = 0  # of a reservation that had to grow beyond the forecast
        self._forecast: tuple[object, Forecast] | None = None  # for the last sizes of the feeds
        self._footprints: dict[tuple[int, Form], Footprint | None] = {}
        self._whole = whole_executor(plan, compiler, ledger)

    def try_shortcut(
        self, request: Request, arrays: Collection[Any], run_options: Any
    ) -> list[Any] | None:
        whole = self._whole
        return None if whole is None else whole.try_shortcut(request, arrays, run_options)

    def run(self, held: Held, run_options: Any) -> None:
        if self._whole is not None and self._whole.try_run(held, run_options):
            return
        self._runs_to_packing -= 1
        feeds = dict(held)
        with suppress(_CrowdedError):
            self._attempt(held, run_options, alone=False)
            return
        held.clear()
        held.update(feeds)
        self._attempt(held, run_options, alone=True)

    def _attempt(self, held: Held, run_options: Any, alone: bool) -> None:
        """Run all segments. Raises _CrowdedError if it must start again, `alone`."""
        sizes = Sizes(threads=self._compiler.factory.threads)
        ledger, fed_bytes = self._ledger, held_bytes(held.values())
        for value, content in held.items():
            sizes.learn(value, content)
        key, last = (dict(sizes.symbols), dict(sizes.seen), fed_bytes), self._forecast
        if last is None or last[0] != key:
            last = self._forecast = key, budget.forecast(self.plan, sizes, fed_bytes)
            self._learned_size = 0
        peak, needs, certain = last[1]
        ledger.check(peak, certain)
        reservation = Reservation(max(peak.size, self._learned_size), alone or not certain)
        # Other requests have plans and sessions of their own.
        self._cache.shrink(1 + (ledger.room - reservation.size) // self._per_request)
        ledger.cached = max(len(self._cache) - 1, 0) * self._per_request
        try:
            ledger.enter(reservation)
            for index, segment in enumerate(self.plan.segments):
                spec, need = segment.spec, needs[index]
                if not certain:
                    need = budget.segment_need(spec, sizes, held_bytes(held.values()), held)
                    self._claim(reservation, need)
                self._run_segment(index, need, reservation, held, run_options)
                for value in () if certain else spec.outputs:
                    sizes.learn(value, held[value])
                for value in segment.releases:
                    del held[value]
                if need.heap > MIB or spec.piecewise:
                    trim_heap()  # a kernel's tables and numpy's copies come from the heap
                if not certain:
                    self._claim(reservation, Need(held_bytes(held.values()), spec.tasks[-1].node))
        finally:
            ledger.leave(reservation)
            trim_pool(ledger.free - held_bytes(held.values()))

    def _run_segment(
        self, index: int, need: Need, reservation: Reservation, held: Held, run_options: Any
    ) -> None:
        """Run one segment, and try again with more room for as long as the allocator refuses."""
        spec, ledger, may_keep = self.plan.segments[index].spec, self._ledger, True
        planned = 0 if spec.piecewise else weight_bytes(spec.weights)  # of `need.outside`
        for following in self.plan.segments[index + 1 : index + 2]:
            if packed := ledger.kept((following.spec, Form.PACKED)):
                packed.read_ahead()
        while True:
            trim_pool(reservation.size + ledger.free - need.size + need.results)
            idle = reservation.size - need.outside + planned
            compiled = self._choose(index, held, idle, may_keep)
            # Packed weights may be larger than the plan has them.
            outside = need.outside + max(compiled.paged_bytes - planned, 0)
            size = reservation.size + (ledger.free if reservation.alone else 0)
            granted = need._replace(size=size, outside=outside)
            refusal = self.compute_within(granted.allowance, spec, compiled, held, run_options)
            if refusal is None:
                return
            del compiled  # so that it can be evicted
            grown, may_keep = granted.grown(refusal.wanted, ledger.room), False
            if grown.size > ledger.room and outside > need.outside:
                ledger.discard((spec, Form.PACKED))
                self._footprints[index, Form.PACKED] = None
                continue
            ledger.check(grown, False, refusal.place)
            self._learned_size = grown.size
            self._claim(reservation, grown)

    def _claim(self, reservation: Reservation, need: Need) -> None:
        """Grow a reservation to cover a need, at the cost of other requests' plans if need be."""
        self._ledger.check(need, final=False)
        if need.size + self._ledger.cached > self._ledger.room:
            self._cache.shrink(1)
            self._ledger.cached = 0
        if not self._ledger.grow(reservation, need.size):
            raise _CrowdedError

    def _choose(self, index: int, held: Held, idle: int, may_keep: bool) -> Compiled:
        """Return the fastest form that fits. `idle` bytes of the reservation can serve loading."""
        spec, ledger = self.plan.segments[index].spec, self._ledger
        is_due = {
            Form.RESIDENT: weight_bytes(spec.weights) <= ledger.free,
            Form.PACKED: self._runs_to_packing <= 0,
        }
        for form in is_due if spec.weights else ():
            if (kept := ledger.kept((spec, form))) is not None:
                return kept
            if may_keep and is_due[form] and (size := self._footprint(index, form)):
                footprint = Footprint(size.kept, max(size.loading - idle, 0))
                build = partial(self._build, index, held, form)
                if (kept := ledger.keep((spec, form), footprint, build)) is not None:
                    return kept
        return self._compiled_at(index, held)

    def _build(self, index: int, held: Held, form: Form) -> Compiled | None:
        if (compiled := self._try_compile(self.plan.segments[index].spec, held, form)) is None:
            self._footprints[index, form] = None
        return compiled

    def _footprint(self, index: int, form: Form) -> Footprint | None:
        """Return what a segment takes in a form, or None if it cannot have that form."""
        if (index, form) not in self._footprints:
            spec, compiler, found = self.plan.segments[index].spec, self._compiler, None
            if form is Form.PACKED and compiler.can_pack(spec):
                found = budget.packed_footprint(spec, compiler.factory.threads)
            elif form is Form.RESIDENT and not compiler.keeps_state(spec):
                found = budget.resident_footprint(spec, compiler.program, compiler.factory.threads)
            self._footprints[index, form] = found
        return self._footprints[index, form]
