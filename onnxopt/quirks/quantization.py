"""Refuse an opset at which onnxruntime can no longer load a quantized model."""

import tempfile
from pathlib import Path

from onnx import TensorProto

from onnxopt.common.errors import OpsetError
from onnxopt.ir import Model
from onnxopt.ops import groups
from onnxopt.runtime.session import loads
from onnxopt.storage.reader import Origin
from onnxopt.storage.staging import stage
from onnxopt.storage.writer import Serialized

_TYPED_QUANTIZATION_OPSET = 21


def may_not_load(model: Model, old_opset: int, opset: int) -> bool:
    """Return whether raising the opset takes signed quantizations to where they may be refused."""
    if not old_opset < _TYPED_QUANTIZATION_OPSET <= opset:
        return False
    nodes = model.all_nodes()
    standard = (node for node in nodes if node.op in groups.QUANTIZATION and "::" not in node.op)
    ports = (value for node in standard for value in (node.operand(0), node.output))
    return any(value.dtype == TensorProto.INT8 and value.producer for value in ports)


def check_quantized(model: Model, result: Serialized, old_opset: int) -> None:
    """Raise OpsetError if onnxruntime cannot load the result because its opset was raised.

    From opset 21, onnxruntime adds nodes around signed quantizations that it then refuses. Where
    it does so depends on how it moves other nodes, so only loading the result can tell.
    """
    if not may_not_load(model, old_opset, model.graph.opset):
        return
    with (
        tempfile.TemporaryDirectory() as folder,
        stage(result, Path(folder, "model.onnx"), Origin(), False) as staged,
    ):
        # If it does not load as written either, the cause is another, such as a custom op.
        if not loads(staged.path, literal=False) and loads(staged.path):
            raise OpsetError(
                "this onnxruntime cannot load the model's int8 QuantizeLinear and DequantizeLinear "
                f"at opset {model.graph.opset}",
                _TYPED_QUANTIZATION_OPSET - 1,
            )
