"""These are the forms in which a segment runs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from onnx import TypeProto, helper

from onnxopt.common.errors import RunError
from onnxopt.ir import Array, Tensor, Value
from onnxopt.runner import piecewise
from onnxopt.runner.reading import check_source, mapped
from onnxopt.runner.segment_model import ErrorTranslator
from onnxopt.runner.tasks import Task
from onnxopt.runtime.paging import PagedWeights
from onnxopt.runtime.segments import SegmentSession
from onnxopt.runtime.values import on_host, parse_type


class Compiled(ABC):
    """A compiled segment turns the contents of its spec's inputs into those of its outputs."""

    paged_bytes = 0  # of packed weights, which are in memory while it runs

    @abstractmethod
    def run(self, inputs: list[Any], run_options: Any) -> list[Any]: ...

    @abstractmethod
    def output_type(self, position: int) -> TypeProto: ...

    def read_ahead(self) -> None:  # noqa: B027 (most forms have nothing to read)
        """Start to fetch the weights from the disk, since the segment is next to run."""


@dataclass(eq=False)
class Loaded(Compiled):
    """This is a session, with the weights that it is fed and those that are paged out of it."""

    session: SegmentSession
    inputs: list[str]
    outputs: list[str]
    errors: ErrorTranslator
    weights: dict[str, Tensor] = field(default_factory=dict)
    paged: PagedWeights | None = None

    def __post_init__(self) -> None:
        self.paged_bytes = self.paged.size if self.paged else 0

    def run(self, inputs: list[Any], run_options: Any) -> list[Any]:
        feed = dict(zip(self.inputs, inputs, strict=True))
        for name, tensor in self.weights.items():
            feed[name] = mapped(tensor)
        try:
            return self.session.run(self.outputs, feed, run_options)
        except RunError as error:
            message = self.errors.explain(str(error))
        finally:
            if self.paged:
                self.paged.drop()
            for tensor in self.weights.values():
                check_source(tensor)
        # Raised out here, and without the feed, so that the error keeps no tensors alive.
        del feed, inputs
        raise RunError(message)

    def output_type(self, position: int) -> TypeProto:
        return parse_type(self.session.types[self.outputs[position]])

    def read_ahead(self) -> None:
        if self.paged:
            self.paged.read_ahead()


class Reloaded(Compiled):
    """This is a session that needs its weights as constants, so it is loaded for each run."""

    def __init__(self, load: Callable[[], Loaded]) -> None:
        self._load, self._types = load, list[TypeProto]()

    def run(self, inputs: list[Any], run_options: Any) -> list[Any]:
        loaded = self._load()
        self._types = self._types or [*map(loaded.output_type, range(len(loaded.outputs)))]
        return loaded.run(inputs, run_options)

    def output_type(self, position: int) -> TypeProto:
        return self._types[position]


@dataclass(eq=False)
class Piecewise(Compiled):
    """This is a lookup, or with a `session` a product, that maps its weight in pieces."""

    task: Task
    inputs: tuple[Value, ...]
    session: SegmentSession | None = None

    def run(self, inputs: list[Any], run_options: Any) -> list[Any]:
        arrays = dict(zip(self.inputs, map(on_host, inputs), strict=True))
        try:
            if self.task.node.op == "Gather":
                return [piecewise.look_up(self.task, arrays)]
            return [piecewise.multiply(self.task, arrays, partial(self._fill, run_options))]
        except (RunError, ValueError) as error:
            raise RunError(f"{self.task.node} failed: {error}") from None
        finally:
            check_source(piecewise.large_tensor(self.task))

    def _fill(self, run_options: Any, matrix: Array, result: Array) -> None:
        assert self.session is not None
        gemm = partial(self.session.run_into, run_options=run_options)
        piecewise.multiply_by_rows(self.task, gemm, matrix, result)

    def output_type(self, position: int) -> TypeProto:
        return helper.make_tensor_type_proto(piecewise.large_tensor(self.task).dtype, None)


@dataclass(eq=False)
class PackedColumns(Piecewise):
    """This is a large product with a packed session for each band of the result's columns."""

    bands: Sequence[tuple[range, SegmentSession, PagedWeights]] = ()

    def __post_init__(self) -> None:
        self.paged_bytes = max(paged.size for _, _, paged in self.bands)

    def _fill(self, run_options: Any, matrix: Array, result: Array) -> None:
        feed = {"x": np.ascontiguousarray(matrix)}
        for index, (columns, session, paged) in enumerate(self.bands):
            for _, _, following in self.bands[index + 1 : index + 2]:
                following.read_ahead()
            try:
                result[:, columns.start : columns.stop] = session.run(["y"], feed, run_options)[0]
            finally:
                paged.drop()

    def read_ahead(self) -> None:
        self.bands[0][2].read_ahead()
