"""Run a model in OpenVINO, an optional extra, behind the interface of our other sessions."""

import importlib
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import chdir, contextmanager, nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from onnxopt.common.errors import InputError, RunError
from onnxopt.common.text import one_line

# Importing the first sends a usage event through the second. OpenVINO does without both.
_REPORTING = ("openvino.tools.ovc", "openvino_telemetry")
# By default it computes in bfloat16 or float16 where the CPU can, and quantizes activations.
_EXACT = {"EXECUTION_MODE_HINT": "ACCURACY", "INFERENCE_PRECISION_HINT": "f32"}
_SOURCE_LINES = re.compile(r"(Exception from|Check '.*' failed at) \S+:\d+:")
_DTYPES = {"f16": "float16", "f32": "float", "f64": "double"}


def require_openvino() -> None:
    """Raise InputError unless the package is installed. It is not imported."""
    if find_spec("openvino") is None:
        raise InputError(
            "the check in OpenVINO needs the package openvino, which the extra `openvino` installs"
        )


def import_openvino() -> Any:
    """Return the package, imported without the model converter and so without its telemetry."""
    hidden = [name for name in _REPORTING if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        return importlib.import_module("openvino")
    finally:
        for name in hidden:
            del sys.modules[name]


class OpenVinoSession:
    """This session runs on the CPU in full precision. With 0 `threads`, OpenVINO decides.

    `data_folder` holds the external data of a model that is given as bytes. OpenVINO looks for that
    in the working directory, so give it only in a process of ours.
    """

    def __init__(
        self, model: Path | bytes, threads: int = 0, data_folder: Path | None = None
    ) -> None:
        with _errors(), chdir(data_folder) if data_folder else nullcontext():
            core = import_openvino().Core()
            read = core.read_model(model)
            limit = {"INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
            compiled = core.compile_model(read, "CPU", _EXACT | (limit if threads else {}))
            self._request = compiled.create_infer_request()
        self._inputs, self._outputs = (
            {name: port for port in ports for name in port.get_names()}
            for ports in (compiled.inputs, compiled.outputs)
        )
        self.inputs, self.types = (
            {name: _type_name(port) for name, port in ports.items()}
            for ports in (self._inputs, self._outputs)
        )

    def run(self, names: list[str], feed: Mapping[str, Any]) -> list[Any]:
        if missing := [name for name in names if name not in self._outputs]:
            raise RunError(f"OpenVINO has lost the output {missing[0]!r}")
        with _errors():
            found = self._request.infer({self._inputs[n]: np.array(x) for n, x in feed.items()})
            return [found[self._outputs[name]] for name in names]


@contextmanager
def _errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # OpenVINO's errors share no narrower base
        raise RunError(one_line(_SOURCE_LINES.sub("", str(error)) or error)) from error


def _type_name(port: Any) -> str:
    name = port.get_element_type().get_type_name()
    return f"tensor({_DTYPES.get(name, name)})"
