"""Share one budget between the runs in flight and the sessions that are kept between runs."""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from onnxopt.common.errors import BudgetError
from onnxopt.common.units import MIB, format_size
from onnxopt.runner.budget import Footprint, Need, least_budget
from onnxopt.runner.compiled import Compiled
from onnxopt.runner.compiling import Form
from onnxopt.runner.plan import SegmentSpec
from onnxopt.runtime.memory import trim_heap, trim_pool

_RECENT_RUNS = 16
_size_of = attrgetter("size")

Key = tuple[SegmentSpec, Form]


@dataclass(eq=False, slots=True)
class Reservation:
    """A reservation has the bytes that one run may use. No other starts while it runs `alone`."""

    size: int
    alone: bool


class _Kept(NamedTuple):
    compiled: Compiled
    size: int


class BudgetLedger:
    """The ledger divides the `room`, which is the budget less the runner's own overhead.

    Runs reserve theirs in turn. Sessions are kept in what is left, and evicted when a run needs it.
    """

    def __init__(self, budget: int, overhead: int) -> None:
        self._budget, self._overhead = budget, overhead
        self.room = self._unkept = budget - overhead
        self.cached = 0  # what the plans and streamed sessions of earlier requests take
        self._changed = threading.Condition(threading.Lock())
        self._waiting, self._running = deque[Reservation](), list[Reservation]()
        self._kept: dict[Key, _Kept] = {}  # the oldest first
        self._recent = deque([0], _RECENT_RUNS)  # the sizes of reservations

    @property
    def free(self) -> int:
        return self._unkept - sum(map(_size_of, self._running)) - self.cached

    def resident_bytes(self) -> int:
        with self._changed:
            return self._kept_bytes(Form.RESIDENT, Form.WHOLE)

    def check(self, need: Need, final: bool, place: str = "") -> None:
        """Raise BudgetError if the need is too large. It is `final` if no step can need more."""
        if need.size > self.room:
            least = least_budget(need, self._overhead)
            place = place or ("its end" if need.node is None else repr(need.node))
            more = "" if final else "; later sizes depend on data, and may need more"
            raise BudgetError(
                f"the memory budget of {format_size(self._budget)} is too small: this run needs "
                f"{least // MIB}MiB, at {place}{more}",
                least,
            )

    def enter(self, reservation: Reservation) -> None:
        """Reserve a run's bytes, once all the runs that came earlier have theirs.

        Call `leave` even if this is interrupted.
        """
        with self._changed:
            if self._running or self._waiting:
                self._waiting.append(reservation)
                try:
                    self._changed.wait_for(lambda: self._may_start(reservation))
                finally:
                    self._waiting.remove(reservation)
                    self._changed.notify_all()
            self._running.append(reservation)
            self._evict(0)

    def leave(self, reservation: Reservation) -> None:
        with self._changed:
            if reservation in self._running:
                self._running.remove(reservation)
                self._recent.append(reservation.size)
            if self._waiting:
                self._changed.notify_all()

    def grow(self, reservation: Reservation, size: int) -> bool:
        """Reserve `size` bytes in all. Return False if other runs are in the way."""
        with self._changed:
            if (more := size - reservation.size) > 0:
                if more > self.free and len(self._running) > 1:
                    return False
                reservation.size = size
                self._evict(0)
            return True

    def kept(self, key: Key) -> Compiled | None:
        """Return a session that is being kept, or None."""
        entry = self._kept.get(key)
        return entry and entry.compiled

    def keep(
        self, key: Key, footprint: Footprint, build: Callable[[], Compiled | None]
    ) -> Compiled | None:
        """Build a session and keep it, if there is room for it and for the recent runs.

        A packed one takes far less than a resident one, so it may evict those.
        """
        with self._changed:
            if (found := self.kept(key)) is not None:
                return found
            evictable = self._kept_bytes(Form.RESIDENT) if key[1] is Form.PACKED else 0
            # Room is left for the largest recent run, or two sizes would load and evict in turns.
            awaited = max(max(self._recent) - sum(map(_size_of, self._running)), 0)
            wanted = footprint.kept + max(footprint.loading, awaited)
            if wanted > self.free + evictable:
                return None
            self._evict(wanted)
            if (compiled := build()) is not None:
                self._kept[key] = _Kept(compiled, footprint.kept)
                self._unkept -= footprint.kept
            return compiled

    def discard(self, key: Key) -> None:
        with self._changed:
            if (entry := self._kept.pop(key, None)) is not None:
                self._unkept += entry.size

    def _may_start(self, reservation: Reservation) -> bool:
        if self._waiting[0] is not reservation:
            return False
        alone = reservation.alone or any(other.alone for other in self._running)
        return not self._running or (not alone and reservation.size <= self.free)

    def _kept_bytes(self, *forms: Form) -> int:
        return sum(entry.size for (_, form), entry in self._kept.items() if form in forms)

    def _evict(self, free: int) -> None:
        """Free this many bytes. What is the cheapest to load again, for its size, goes first."""
        if self.free < free and self._kept:
            order = (Form.RESIDENT, Form.WHOLE, Form.PACKED)
            for key in sorted(self._kept, key=lambda key: order.index(key[1])):
                if self.free < free:
                    self._unkept += self._kept.pop(key).size
            trim_pool()
            trim_heap()
