"""Find how coarsely a model rounds on the way to each of its outputs."""

from collections.abc import Iterator, Sequence

import numpy as np

from onnxopt.ir import Model, Node, Value
from onnxopt.ir.constants import constant_of
from onnxopt.ir.tensor import bits, numpy_dtype
from onnxopt.runner.tasks import stored_tensor, task_of
from onnxopt.verification.compare import NARROW, QUANTIZED, TOLERANCES, is_float
from onnxopt.verification.inputs.dataflow import source_of

_STEPS = 4  # of its dtype: what one rounded number may do to an output


def output_roundings(model: Model, nodes: Sequence[Node]) -> dict[str, float]:
    """Return the relative tolerance that each output needs for the dtypes that lead to it."""
    graph, found = model.graph, {v: _rounding(v, t) for v, t in _float_sources(model, nodes)}
    for node in (n for n in nodes if "QuantizeLinear" in n.op or "DynamicQuantize" in n.op):
        found.update(dict.fromkeys(node.results(), QUANTIZED))
    coarsest = max(found.values(), default=0.0)
    nested = max((x for value, x in found.items() if value.graph is not graph), default=0.0)
    for node in graph.nodes() if coarsest > NARROW else ():
        inside = nested if node.subgraphs or model.callee(node) else 0.0
        own = max([inside, *(found.get(v, 0.0) for v in (*task_of(node).reads, *node.results()))])
        found.update(dict.fromkeys(node.results(), own))
    floor = min(coarsest, TOLERANCES[4])
    outputs = zip(graph.declared, graph.outputs, strict=True)
    return {info.name: max(floor, found.get(value, 0.0)) for info, value in outputs}


def _float_sources(model: Model, nodes: Sequence[Node]) -> Iterator[tuple[Value, int]]:
    """Yield each tensor that brings a float dtype into the model, with that dtype."""
    dtypes = {v: v.info.type.tensor_type.elem_type for v in model.graph.inputs if v.info}
    for graph in model.scopes():
        dtypes |= {v: t.dtype for v in graph.initializers if v.uses and (t := stored_tensor(v))}
    for node in nodes:
        if node.op == "Cast" and "to" in node.attributes:
            dtypes |= dict.fromkeys(node.results(), node.attributes["to"].i)
        elif node.op == "Constant" and "value" in node.attributes:
            dtypes |= dict.fromkeys(node.results(), node.attributes["value"].t.data_type)
    return (
        (v, dtype) for v, dtype in dtypes.items() if bits(dtype) and is_float(numpy_dtype(dtype))
    )


def _rounding(value: Value, dtype: int) -> float:
    tolerance = TOLERANCES[max(2, numpy_dtype(dtype).itemsize)]
    if tolerance > NARROW and all(node.op == "Cast" for node, _ in value.uses):
        constant = constant_of(source_of(value, ("Cast", "Identity")))
        # One number that is only widened again is rounded once, so no errors add up.
        if constant is not None and constant.size == 1:
            step = np.nextafter(one := np.ones((), numpy_dtype(dtype)), one + one)
            return min(tolerance, _STEPS * (float(step) - 1))
    return tolerance
