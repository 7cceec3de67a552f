"""A model in the worker process, as the check sees it."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from onnxopt.verification import model_spec
from onnxopt.verification.isolation import CrashError, Worker
from onnxopt.verification.model_spec import ModelSpec

Results = dict[str, Any]


class Remote:
    """It takes the place of the model before it, and is loaded again after a crash."""

    def __init__(self, worker: Worker, model: ModelSpec, timeout: float) -> None:
        self._worker, self._model, self._timeout = worker, model, timeout
        start = time.monotonic()
        self.branches, self._inputs = worker.call(timeout, model_spec.load, model)
        self.load_seconds, self.run_seconds = time.monotonic() - start, 0.0
        self._lost = False

    def run(
        self,
        names: Sequence[str],
        feed: Mapping[str, Any],
        timeout: float | None = None,
        most_bytes: int | None = None,
    ) -> Results:
        """Of `feed`, the model takes what it has inputs for. Raises CrashError past a limit."""
        own = {name: feed[name] for name in self._inputs if name in feed}
        found = self._call(
            min(timeout or self._timeout, self._timeout),
            model_spec.run,
            list(names),
            own,
            most_bytes,
        )
        return dict(zip(names, found, strict=True))

    def fetch(self, names: Sequence[str], feed: Mapping[str, Any]) -> list[Any]:
        """Any tensors of the main graph. Only the nodes that they need are run."""
        return self._call(self._timeout, model_spec.fetch, self._model, list(names), dict(feed))

    def _call(self, timeout: float, function: Any, *arguments: Any) -> list[Any]:
        if self._lost:
            self._worker.call(self._timeout, model_spec.load, self._model)
        self._lost, start = False, time.monotonic()
        try:
            return list(self._worker.call(timeout, function, *arguments))
        except CrashError:
            self._lost = True
            raise
        finally:
            self.run_seconds = time.monotonic() - start
