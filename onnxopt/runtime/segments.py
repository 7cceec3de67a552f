"""Make the sessions for a runner's segments, which take turns and share their memory."""

import ctypes
import os
import sys
import weakref
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any, NamedTuple

from onnxopt.common.errors import InputError
from onnxopt.common.text import suggestion
from onnxopt.ir import Array
from onnxopt.runtime.cuda import DEVICES, preload_for
from onnxopt.runtime.memory import share_allocator, starting_workers
from onnxopt.runtime.session import (
    CPU,
    BaseSession,
    available_providers,
    empty_model,
    quiet_options,
    run_errors,
)
from onnxopt.runtime.values import as_ort_value, fits_numpy, is_ort_value, wrap_foreign

Provider = str | tuple[str, dict[str, Any]]

_UNSOUND_OPTIMIZERS = (
    "CommonSubexpressionElimination",  # merges Splits into different numbers of parts
    "MatmulTransposeFusion",  # is wrong where the other operand is a vector
    "Pad_Fusion",  # fails on empty tensors, as does the next
    "ReshapeFusion",
)


class LoadOptions(NamedTuple):
    """These are the choices in which the sessions of one runner differ."""

    our_ops: bool = False  # whether our op library is registered
    folds: bool = True  # whether constants are computed on loading
    alone: bool = False  # whether no other session runs after it


class SessionFactory:
    """A factory checks a runner's providers, threads and op libraries, and applies them."""

    def __init__(
        self, providers: Sequence[Provider] | None, threads: int | None, op_libraries: Sequence[str]
    ) -> None:
        self._op_libraries = op_libraries
        if op_libraries:
            quiet_options(op_libraries=op_libraries)  # so that a bad one is refused at once
        if not isinstance(providers, Sequence | None):
            raise InputError(f"providers must be a list of names, not a {type(providers).__name__}")
        self._providers = [providers] if isinstance(providers, str) else list(providers or [CPU])
        self.names = [entry if isinstance(entry, str) else entry[0] for entry in self._providers]
        known = available_providers()
        for name in self.names:
            if name not in known:
                hint = suggestion(str(name), known) or f"; it has {', '.join(known)}"
                raise InputError(f"this onnxruntime has no provider {name!r}{hint}")
        if threads is not None and (not isinstance(threads, int) or threads < 1):
            raise InputError(f"threads must be a whole number from 1 on, not {threads!r}")
        self._threads = threads or 0
        self.threads = threads or os.cpu_count() or 1  # at most
        with run_errors():
            self.pooled = share_allocator()
        if self.names != [CPU]:
            started = _providers_that_start(self._providers)
            requested = dict(zip(self.names, self._providers, strict=True))
            self.names, self._providers = started, [requested.get(name, name) for name in started]
        self.on_cpu = set(self.names) == {CPU}

    def load(
        self, model: Path | bytes, wanted: LoadOptions, optimized: bool = False
    ) -> "SegmentSession":
        import onnxruntime

        options = self._options(wanted)
        if optimized:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        return SegmentSession(model, options, self._providers)

    def save_optimized(self, model: Path, target: Path, wanted: LoadOptions) -> None:
        """Save a model as onnxruntime would run it here, with its weights in a file beside it."""
        options = self._options(wanted)
        options.intra_op_num_threads = 1
        options.optimized_model_filepath = str(target)
        key = "session.optimized_model_external_initializers_file_name"
        options.add_session_config_entry(key, f"{target.name}.data")
        options.add_session_config_entry("session.disable_prepacking", "1")
        BaseSession(model, options)

    def _options(self, wanted: LoadOptions) -> Any:
        import onnxruntime

        options = quiet_options(wanted.our_ops, self._op_libraries)
        options.intra_op_num_threads = self._threads
        # Our order, and each tensor freed after its last use instead of being kept for a later one.
        if not wanted.alone:  # onnxruntime's own order is faster, where memory is to spare
            options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
        options.enable_mem_pattern = options.enable_mem_reuse = False
        disabled = ";".join(_UNSOUND_OPTIMIZERS + (() if wanted.folds else ("ConstantFolding",)))
        options.add_session_config_entry("optimization.disable_specified_optimizers", disabled)
        # Each session has threads of its own, which must not spin while the next one runs. With
        # onnxruntime's global pool, the program could no longer make a default session.
        options.add_session_config_entry("session.force_spinning_stop", str(int(not wanted.alone)))
        options.add_session_config_entry("session.use_env_allocators", "1")
        return options


def _providers_that_start(providers: Sequence[Provider]) -> list[str]:
    """Return the providers that start. onnxruntime warns of the others, as for any session."""
    import onnxruntime

    preload_for(providers)
    model = empty_model(13).SerializeToString()
    with run_errors(), redirect_stdout(sys.stderr):
        return list(onnxruntime.InferenceSession(model, providers=providers).get_providers())


class SegmentSession(BaseSession):
    """This session leaves its results on the device, and can write one into a given array."""

    def __init__(self, model: Path | bytes, options: Any, providers: Sequence[Provider]) -> None:
        with starting_workers():
            super().__init__(model, options, providers)
        _alive.add(self)
        first = self._session.get_providers()[0]  # one that could not start is not listed
        returns_arrays = all(map(fits_numpy, self.types.values()))
        self.takes_arrays = returns_arrays and all(map(fits_numpy, self.inputs.values()))
        self._device = DEVICES.get(first) if returns_arrays else None
        settings = self._session.get_provider_options().get(first, {})
        self._device_id = int(settings.get("device_id", 0))

    def run(self, names: list[str], feed: Mapping[str, Any], run_options: Any = None) -> list[Any]:
        """Run the session. On a device, the results are OrtValues that stay in its memory."""
        if self._device is None or not all(map(_can_be_bound, feed.values())):
            return super().run(names, feed, run_options)
        import onnxruntime

        with run_errors():
            binding = self._session.io_binding()
            inputs = {name: as_ort_value(wrap_foreign(value)) for name, value in feed.items()}
            for name, value in inputs.items():
                binding.bind_ortvalue_input(name, value)
            for name in names:
                binding.bind_output(name, self._device, self._device_id)
            self._session.run_with_iobinding(binding, run_options or self._quiet)
            # Before onnxruntime 1.30, `get_outputs` gives references into what is cleared below.
            outputs = binding.get_outputs_as_ortvaluevector()
            results = [onnxruntime.OrtValue(outputs[index]) for index in range(len(names))]
            # Each result keeps the binding alive, and through it would keep all the others.
            binding.clear_binding_inputs()
            binding.clear_binding_outputs()
        return results

    def run_unchecked(
        self, names: list[str], feed: dict[str, Array], run_options: Any
    ) -> list[Any] | None:
        """Run a session that `takes_arrays`, converting nothing. Return None if that fails."""
        with suppress(Exception):  # onnxruntime's errors share no narrower base
            results: list[Any] = self._session.run(names, feed, run_options or self._quiet)
            return results
        return None

    def run_into(self, feed: Mapping[str, Array], result: Array, run_options: Any = None) -> None:
        """Run a model that has one output, and write that output into a contiguous array."""
        with run_errors():
            binding = self._session.io_binding()
            values = [as_ort_value(array) for array in (*feed.values(), result)]
            for name, value in zip(feed, values, strict=False):
                binding.bind_ortvalue_input(name, value)
            binding.bind_ortvalue_output(next(iter(self.types)), values[-1])
            self._session.run_with_iobinding(binding, run_options or self._quiet)


_alive = weakref.WeakSet[SegmentSession]()


def _abandon_sessions() -> None:
    """Keep a forked child from ending its sessions, which would wait for threads that it lacks."""
    for session in _alive:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_sessions)


def _can_be_bound(value: Any) -> bool:
    return is_ort_value(value) or (hasattr(value, "dtype") and value.dtype.kind not in "OSU")
