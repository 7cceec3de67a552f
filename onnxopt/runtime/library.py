"""Find and register our op library, which exists only if the install could compile it."""

import ctypes
import os
import sys
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxopt.common.errors import OnnxoptError
from onnxopt.runtime.cuda import preload_for

if TYPE_CHECKING:
    from onnx import ModelProto
    from onnxruntime import InferenceSession, SessionOptions

_FILE = "onnxopt_ops.dll" if sys.platform == "win32" else "libonnxopt_ops.so"
HOW_TO_BUILD = "install a C++17 compiler, then install onnxopt again with pip's --no-cache-dir"


@cache
def find_library() -> Path | None:
    # An editable install has two folders for this package: the source, and what was built.
    paths = (Path(folder, _FILE) for folder in sys.modules[str(__package__)].__path__)
    return next((path for path in paths if path.is_file()), None)


@cache
def entry_points() -> ctypes.PyDLL:
    """Load the library for our own calls. They are quick, so they keep Python's global lock."""
    return ctypes.PyDLL(library_path())


def library_path() -> str:
    """Return the file to give to `SessionOptions.register_custom_ops_library`, in any language.

    Raises OnnxoptError if onnxopt was installed without a compiler.
    """
    if (path := find_library()) is None:
        raise OnnxoptError(f"this install has no op library; {HOW_TO_BUILD}")
    return str(path)


def register_library(options: "SessionOptions") -> None:
    """Register the op library, if there is one. Registering it twice is harmless."""
    if find_library() is not None:
        options.register_custom_ops_library(library_path())


def session(
    model: "str | os.PathLike[str] | bytes | ModelProto",
    sess_options: "SessionOptions | None" = None,
    *arguments: Any,
    **keywords: Any,
) -> "InferenceSession":
    """Return an `onnxruntime.InferenceSession`, made from the same arguments, with our kernels.

    The library is registered in `sess_options`. Where it was not built, our ops run as the
    functions that the model carries. If a provider needs CUDA and cuDNN, they are loaded first.
    """
    import onnxruntime

    preload_for(arguments[0] if arguments else keywords.get("providers"))
    options = onnxruntime.SessionOptions() if sess_options is None else sess_options
    register_library(options)
    source = model.SerializeToString() if hasattr(model, "SerializeToString") else model
    return onnxruntime.InferenceSession(source, options, *arguments, **keywords)
