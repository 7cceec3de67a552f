"""Wrap onnxruntime's sessions so that they print nothing and raise only RunError."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from onnx import ModelProto, TensorProto, helper

from onnxopt.common.errors import InputError, RunError
from onnxopt.common.text import one_line
from onnxopt.runtime.cuda import preload_for
from onnxopt.runtime.library import register_library
from onnxopt.runtime.values import as_ort_value, is_foreign, is_numeric, unwrap, wrap_foreign

CPU = "CPUExecutionProvider"


class LibraryError(InputError):
    """A file that was given as an op library cannot be loaded as one."""


def quiet_options(our_ops: bool = False, op_libraries: Sequence[str] = ()) -> Any:
    """Return session options that log nothing. `our_ops` registers our library, if it exists."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.load_model_format", "ONNX")
    if our_ops:
        with run_errors():
            register_library(options)
    for path in op_libraries:
        try:
            with run_errors():
                options.register_custom_ops_library(path)
        except RunError as error:
            raise LibraryError(f"the op library {path} cannot be loaded: {error}") from None
    return options


def as_written(options: Any) -> Any:
    """Turn off onnxruntime's rewrites and prepacking in these options, and return them."""
    import onnxruntime

    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED  # the file's
    options.add_session_config_entry("session.disable_prepacking", "1")
    return options


class BaseSession:
    """This wraps an InferenceSession, and also takes and returns the dtypes that numpy lacks."""

    def __init__(
        self, model: Path | bytes, options: Any, providers: Sequence[Any] = (CPU,)
    ) -> None:
        import onnxruntime

        self._quiet = onnxruntime.RunOptions()
        self._quiet.log_severity_level = 4
        with run_errors():
            source = model if isinstance(model, bytes) else str(model)
            self._session = onnxruntime.InferenceSession(
                source, options, providers=providers, enable_fallback=False
            )
        # These have the type of each output and input, by a name such as `seq(tensor(float))`.
        self.types: dict[str, str] = {o.name: o.type for o in self._session.get_outputs()}
        fed = self._session.get_inputs() + self._session.get_overridable_initializers()
        self.inputs: dict[str, str] = {port.name: port.type for port in fed}
        self._foreign = {name for name, kind in self.types.items() if is_foreign(kind)}

    def run(self, names: list[str], feed: Mapping[str, Any], run_options: Any = None) -> list[Any]:
        options = run_options or self._quiet
        with run_errors():
            wrapped = {name: wrap_foreign(value) for name, value in feed.items()}
            if self._foreign.isdisjoint(names):
                return list(self._session.run(names, wrapped, options))
            # Only tensors can be read from an OrtValue, so anything else takes a run of its own.
            tensors = [name for name in names if is_numeric(self.types[name])]
            others = [name for name in names if name not in tensors]
            values = {name: as_ort_value(value) for name, value in wrapped.items()}
            found = list(map(unwrap, self._session.run_with_ort_values(tensors, values, options)))
            found += self._session.run(others, wrapped, options) if others else []
        results = dict(zip(tensors + others, found, strict=True))
        return [results[name] for name in names]

    def end_profiling(self) -> Path:
        """Return the file of the profile that the options have asked for."""
        return Path(self._session.end_profiling())


class Session(BaseSession):
    """This session runs on the CPU and is meant for a few runs, as in folding and in the check."""

    def __init__(
        self,
        model: Path | bytes,
        *,
        literal: bool = False,
        fresh_memory: bool = False,
        timed: bool = False,
        data_folder: Path | None = None,
        our_ops: bool = False,
        op_libraries: Sequence[str] = (),
    ) -> None:
        """With `literal`, nodes run as written, without onnxruntime's rewrites and prepacking.

        With `fresh_memory`, no tensor takes over another's buffer. A `timed` session has the arena
        that users' sessions have, and one thread, which other programs disturb least.
        `data_folder` holds the external data of a model that is given as bytes.
        """
        options = quiet_options(our_ops, op_libraries)
        options.enable_cpu_mem_arena = timed
        options.enable_mem_pattern = options.enable_mem_reuse = not fresh_memory
        if timed:
            # The pattern's block would come on top of what the first run left in the arena, and
            # slow down the second run. Later runs are as fast without it.
            options.enable_mem_pattern, options.intra_op_num_threads = False, 1
        if literal:
            as_written(options).intra_op_num_threads = 1
        if data_folder is not None:
            key = "session.model_external_initializers_file_folder_path"
            options.add_session_config_entry(key, str(data_folder))
        super().__init__(model, options)


def loads(model: ModelProto | Path, literal: bool = True) -> bool:
    """Return whether onnxruntime can make a `Session` of the model."""
    try:
        Session(model if isinstance(model, Path) else model.SerializeToString(), literal=literal)
    except RunError:
        return False
    return True


def empty_model(opset: int) -> ModelProto:
    """Return a model without nodes, to learn whether an opset loads or a provider starts."""
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, [1])
    graph, imports = helper.make_graph([], "empty", [x], [x]), [helper.make_opsetid("", opset)]
    ir_version = helper.find_min_ir_version_for(imports, ignore_unknown=True)
    return helper.make_model(graph, opset_imports=imports, ir_version=ir_version)


def available_providers() -> list[str]:
    import onnxruntime

    return list(onnxruntime.get_available_providers())


def silence() -> None:
    """Turn off onnxruntime's log for the whole process. Call it only in a process of ours."""
    import onnxruntime

    onnxruntime.set_default_logger_severity(4)


def forbid_fallback(options: Any, provider: str) -> None:
    """Make a session fail unless `provider` runs every node, and load what the provider needs."""
    preload_for([provider])
    if provider != CPU:
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")


def quiet_session(model: bytes, provider: str, our_ops: bool) -> Any:
    """Call `silence`, and return an InferenceSession in which `provider` runs every node."""
    import onnxruntime

    silence()
    options = quiet_options(our_ops)
    forbid_fallback(options, provider)
    return onnxruntime.InferenceSession(model, options, [provider], enable_fallback=False)


@contextmanager
def run_errors() -> Iterator[None]:
    """Turn whatever the block raises into a RunError of one line."""
    try:
        yield
    except Exception as error:  # onnxruntime's errors share no narrower base
        raise RunError(one_line(error)) from error
