"""Export PyTorch and TorchRec models to our ops. docs/torchrec.md is the guide.

No other package imports torch.
"""

import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from importlib import import_module
from typing import Any

from onnxopt.common.errors import InputError, OnnxoptError
from onnxopt.jagged import bodies
from onnxopt.jagged.schemas import OPS, is_ours

__all__ = ["export", "translation_table"]

try:
    import torch
    from onnxscript import ir
except ImportError as error:
    raise OnnxoptError(f"{error}; exporting needs `pip install 'onnxopt[torch]'`") from error

from onnxopt.torch_export import bags, failures, lists, permutes  # noqa: F401 (they fill the table)
from onnxopt.torch_export.emitting import TRANSLATIONS


def translation_table() -> dict[Any, Callable[..., Any]]:
    """Return the `custom_translation_table` for `torch.onnx.export(dynamo=True)`.

    That exporter drops all local functions, so its file needs our op library until
    `onnxopt.optimize` has added them. `export` writes them at once.
    """
    with suppress(ImportError):  # importing registers FBGEMM's ops, if it is installed
        import_module("fbgemm_gpu")
    table = {}
    for name, translate in TRANSLATIONS.items():
        namespace, packet, overload = name.split(".")
        with suppress(AttributeError):
            table[getattr(getattr(getattr(torch.ops, namespace), packet), overload)] = translate
    return table


def export(
    model: Any,
    args: tuple[Any, ...],
    f: str | os.PathLike[str],
    *,
    external_data: bool = True,
    custom_translation_table: dict[Any, Callable[..., Any]] | None = None,
    **keywords: Any,
) -> None:
    """Call `torch.onnx.export` with our translations. The file also runs without our library.

    Some of TorchRec's modules are replaced by twins during the call, so no other thread may use
    the model meanwhile. Raises InputError if an op has no translation.
    """
    saving = {
        "include_initializers": keywords.get("export_params", True),
        "keep_initializers_as_inputs": keywords.get("keep_initializers_as_inputs", False),
    }
    if not keywords.pop("dynamo", True):
        raise InputError("only the dynamo exporter takes translations; leave out dynamo=False")
    table = {**translation_table(), **(custom_translation_table or {})}
    try:
        with _twins_in(model):
            program = torch.onnx.export(
                model, args, dynamo=True, custom_translation_table=table, **keywords
            )
    except torch.onnx.OnnxExporterError as error:
        if (short := failures.explain(error)) is None:
            raise
        raise short from None
    permutes.add_totals(program.model)
    _add_bodies(program.model)
    program.save(f, external_data=external_data, **saving)


def _twins_in(model: Any) -> AbstractContextManager[None]:
    if "torchrec" not in sys.modules or not isinstance(model, torch.nn.Module):
        return nullcontext()
    from onnxopt.torch_export.twins import swapped

    return swapped(model)


def _add_bodies(model: Any) -> None:
    """Do what `jagged.add_bodies` does in the exporter's IR, so that no weight is copied."""
    for node in ir.traversal.RecursiveGraphIterator(model.graph):
        if is_ours(node.domain, node.op_type):
            ours, proto = OPS[node.op_type], ir.serde.serialize_node(node)
            variant = ours.variant(proto, proto.input, proto.output, node.name)
            node.overload = bodies.overload(variant)
            if node.op_identifier() not in model.functions:
                function = bodies.function(ours, variant, model.opset_imports[""])
                model.functions[node.op_identifier()] = ir.serde.deserialize_function(function)
                model.ir_version = max(model.ir_version, bodies.IR_VERSION)
