"""Keep the executors of the most recent requests."""

import threading
from collections import OrderedDict
from collections.abc import Callable

from onnxopt.ir import Value
from onnxopt.runner.executor import Executor, Request


class ExecutorCache:
    """This is an LRU cache that, unlike `functools.lru_cache`, a tight budget can shrink."""

    def __init__(self, size: int) -> None:
        self.size, self.hits, self.misses = size, 0, 0
        self._executors = OrderedDict[tuple[frozenset[Value], frozenset[Value]], Executor]()
        self._lock = threading.Lock()  # so that two threads do not plan the same request

    def __len__(self) -> int:
        return len(self._executors)

    def get(self, request: Request, make: Callable[[Request], Executor]) -> Executor:
        key = request.fetched, request.fed
        with self._lock:
            if (executor := self._executors.get(key)) is not None:
                self.hits += 1
                self._executors.move_to_end(key)
                return executor
            self.misses += 1
            executor = self._executors[key] = make(request)
        self.shrink(self.size)
        return executor

    def shrink(self, size: int) -> None:
        with self._lock:
            while len(self._executors) > size:
                self._executors.popitem(last=False)
