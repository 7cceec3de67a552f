"""Find out what this install can do, by trying it."""

import ctypes
from contextlib import suppress

import numpy as np
from onnx import TensorProto, helper

from onnxopt.common.text import one_line
from onnxopt.jagged import add_bodies, permute_node
from onnxopt.report import Data, provenance
from onnxopt.runtime import cuda, library
from onnxopt.runtime.session import CPU, available_providers, empty_model, quiet_session


def examine() -> Data:
    """Return the report of `onnxopt doctor`. Its keys are those of `--json`."""
    versions = provenance.versions()
    providers, path, notes = available_providers(), library.find_library(), []
    if all(name in versions for name in provenance.WHEELS):
        both = " and ".join(provenance.WHEELS)
        notes.append(f"{both} overwrite each other; remove both and install one")
    variant, targets, cpu, gpu = None, "", "not built", "not built"
    if path is None:
        notes.append(
            "there is no op library, so the jagged ops run as the slower functions that a model "
            f"carries; {library.HOW_TO_BUILD}"
        )
    else:
        cpu = _try_permute(CPU, kernel=True)
        with suppress(OSError):  # which `cpu` reports
            variant, targets = (
                _library_string("OnnxoptCpuVariant"),
                _library_string("OnnxoptCudaTargets"),
            )
    if cuda.CUDA not in providers:
        provider = "is not in this onnxruntime"
    elif failure := cuda.start_failure(empty_model(13).SerializeToString()):
        provider = f"did not start: {failure}"
        notes.append(cuda.advice())
    else:
        provider = "ok"
    if targets and provider == "ok":
        gpu = _try_permute(cuda.CUDA, kernel=True)
    elif targets:
        gpu = "built, but not run without the CUDA provider"
    return {
        "versions": versions,
        "providers": providers,
        "cuda_provider": provider,
        "library": path and str(path),
        "cpu_variant": variant,
        "cuda_targets": targets.split(),
        "jagged_ops": {"bodies": _try_permute(CPU, kernel=False), "cpu": cpu, "cuda": gpu},
        "notes": notes,
    }


def _library_string(name: str) -> str:
    function = getattr(library.entry_points(), name)
    function.restype = ctypes.c_char_p
    return str(function().decode())


def _try_permute(provider: str, kernel: bool) -> str:
    """Run a small jagged permute on the kernel or on its function, and say how that went."""
    feed = {"permute": [1, 0], "lengths": [1, 2], "values": [7, 8, 9]}
    inputs, outputs = (
        [helper.make_tensor_value_info(name, TensorProto.INT64, [None]) for name in names]
        for names in (feed, ("new_lengths", "new_values"))
    )
    node = permute_node("permute", "lengths", "values", [info.name for info in outputs])
    graph = helper.make_graph([node], "doctor", inputs, outputs)
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])
    add_bodies(model)
    if kernel:  # then nothing else can answer
        del model.functions[:]
    try:
        session = quiet_session(model.SerializeToString(), provider, kernel)
        results = session.run(None, {name: np.array(data, np.int64) for name, data in feed.items()})
    except Exception as error:  # onnxruntime's errors share no narrower base
        return f"failed: {one_line(error)}"
    right = [result.tolist() for result in results] == [[2, 1], [8, 9, 7]]
    return "ok" if right else "failed: wrong results"
