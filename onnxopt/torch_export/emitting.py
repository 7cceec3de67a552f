"""Hold the table of translations, and the helpers that they share."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import onnxscript
from onnx import defs

from onnxopt.ir.tensor import dtype_name
from onnxopt.jagged.schemas import DOMAIN, MOVABLE, VERSION, Op

op = onnxscript.opset18  # the exporter converts it to the opset asked for
Tensor = Any  # the exporter's symbolic tensor
Size = Any  # a number, or a scalar tensor
TRANSLATIONS: dict[str, Callable[..., Any]] = {}
_DTYPES = [f"tensor({dtype_name(dtype)})" for dtype in MOVABLE]
_KINDS = defs.OpSchema.AttrType
_ATTRIBUTES = {"mode": _KINDS.STRING, "strict": _KINDS.INT, "key_count": _KINDS.INT}  # or lists
_Translation = TypeVar("_Translation", bound=Callable[..., Any])


def translates(*names: str) -> Callable[[_Translation], _Translation]:
    """Declare the translation of the ops with these names, as they follow `torch.ops.`."""

    def declare(translation: _Translation) -> _Translation:
        TRANSLATIONS.update(dict.fromkeys(names, translation))
        return translation

    return declare


@cache
def exporter_op(ours: Op, results: int) -> Any:
    """Return one of our ops as the exporter calls it, from a schema with `results` outputs."""
    formal = defs.OpSchema.FormalParameter
    optional = defs.OpSchema.FormalParameterOption.Optional
    inputs = [f"operand{position}" for position in range(len(ours.inputs))]
    outputs = [f"result{position}" for position in range(results)]
    schema = defs.OpSchema(
        ours.name,
        DOMAIN,
        VERSION,
        inputs=[formal(name, name.upper(), param_option=optional) for name in inputs],
        outputs=[formal(name, name.upper()) for name in outputs],
        type_constraints=[(name.upper(), _DTYPES, "") for name in (*inputs, *outputs)],
        attributes=[
            defs.OpSchema.Attribute(name, _ATTRIBUTES.get(name, _KINDS.INTS), "", required=False)
            for name in ours.attributes
        ],
    )
    return onnxscript.values.Op(onnxscript.values.Opset(DOMAIN, VERSION), ours.name, schema)


def unused() -> Tensor:
    """Return a placeholder, since the exporter wants a tensor for every output of torch's op."""
    return op.Constant(value_floats=[0.0])


def vector(*sizes: Size) -> Tensor:
    """Return a vector of these sizes."""
    parts = [
        op.Constant(value_ints=[size]) if isinstance(size, int) else op.Reshape(size, [1])
        for size in sizes
    ]
    return op.Concat(*parts, axis=0)
