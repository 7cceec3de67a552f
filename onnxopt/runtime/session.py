"""onnxruntime's CPU provider, quiet, and with one kind of error."""

import ctypes
import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, numpy_helper

from onnxopt.errors import OnnxoptError, one_line
from onnxopt.ir.tensor import Array, bits, byte_size, numpy_dtype, onnx_dtype
from onnxopt.runtime.library import register_library


class RunError(OnnxoptError):
    """onnxruntime refused to load or to run a model."""


class Session:
    def __init__(
        self,
        model: Path | bytes,
        *,
        literal: bool = False,
        data_folder: Path | None = None,
        our_ops: bool = False,
    ) -> None:
        """`literal` runs each node as written, without onnxruntime's own rewrites and prepacking.

        `data_folder` holds the external data of a model that is given as bytes. `our_ops` registers
        the op library, if there is one.
        """
        import onnxruntime

        self._ort = onnxruntime
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.enable_cpu_mem_arena = False
        if literal:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.intra_op_num_threads = 1
            options.add_session_config_entry("session.disable_prepacking", "1")
        if data_folder is not None:
            key = "session.model_external_initializers_file_folder_path"
            options.add_session_config_entry(key, str(data_folder))
        options.add_session_config_entry("session.load_model_format", "ONNX")
        self._quiet = onnxruntime.RunOptions()
        self._quiet.log_severity_level = 4
        with _run_errors():
            if our_ops:
                register_library(options)
            self._session = onnxruntime.InferenceSession(
                model if isinstance(model, bytes) else str(model),
                options,
                providers=["CPUExecutionProvider"],
                enable_fallback=False,
            )

    def run(self, names: list[str], feed: Mapping[str, Any]) -> list[Any]:
        """As `InferenceSession.run`, but also for the dtypes that numpy lacks, such as bfloat16."""
        types = {output.name: output.type for output in self._session.get_outputs()}
        with _run_errors():
            wrapped = {name: self._wrap(value) for name, value in feed.items()}
            foreign = [name for name in names if _is_foreign(types.get(name, ""))]
            usual = [name for name in names if name not in foreign]
            results: dict[str, Any] = {}
            if usual:
                found = self._session.run(usual, wrapped, self._quiet)
                results.update(zip(usual, found, strict=True))
            if foreign:
                wrap = self._ort.OrtValue.ortvalue_from_numpy
                values = {
                    k: wrap(v) if isinstance(v, np.ndarray) else v for k, v in wrapped.items()
                }
                found = self._session.run_with_ort_values(foreign, values, self._quiet)
                results.update(zip(foreign, map(_unwrap, found), strict=True))
        return [results[name] for name in names]

    def _wrap(self, value: Any) -> Any:
        if not isinstance(value, np.ndarray) or value.dtype.isbuiltin != 2:
            return value
        dtype = onnx_dtype(value.dtype)
        if bits(dtype) < 8:
            raise RunError(f"onnxruntime cannot be fed {value.dtype} from Python")
        plain = value.view(f"u{value.itemsize}")
        return self._ort.OrtValue.ortvalue_from_numpy_with_onnx_type(plain, dtype)


def available_providers() -> list[str]:
    import onnxruntime

    return list(onnxruntime.get_available_providers())


def quiet_session(model: bytes, provider: str, our_ops: bool) -> Any:
    """An InferenceSession on `provider`, or None if that cannot start.

    This silences onnxruntime for the whole process, so it is for the command line alone.
    """
    import onnxruntime

    onnxruntime.set_default_logger_severity(4)
    options = onnxruntime.SessionOptions()
    if our_ops:
        register_library(options)
    with redirect_stdout(io.StringIO()):  # where it announces a fallback
        session = onnxruntime.InferenceSession(model, options, providers=[provider])
    session.disable_fallback()
    return session if provider in session.get_providers() else None


@contextmanager
def _run_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # onnxruntime's errors share no narrower base
        raise RunError(one_line(error)) from error


def _is_foreign(type_name: str) -> bool:
    """Whether a type such as `tensor(bfloat16)` is one that numpy lacks."""
    element = type_name.removeprefix("tensor(").removesuffix(")").upper()
    known = element in TensorProto.DataType.keys()  # noqa: SIM118 (not a dict)
    return known and numpy_dtype(TensorProto.DataType.Value(element)).isbuiltin == 2


def _unwrap(value: Any) -> Array:
    dtype, shape = value.element_type(), tuple(value.shape())
    size = byte_size(dtype, shape)
    data = ctypes.string_at(value.data_ptr(), size) if size else b""
    return numpy_helper.to_array(TensorProto(data_type=dtype, dims=shape, raw_data=data))
