"""Write the inferred types and shapes into the result."""

from onnxopt.analysis.annotate import annotate_outputs, annotate_values
from onnxopt.analysis.inference import infer_model
from onnxopt.ir import Model
from onnxopt.passes.context import Context
from onnxopt.quirks.barriers import misjudged_results
from onnxopt.quirks.declarations import misleading_values, new_residuals, respell


def declare_outputs(model: Model, context: Context) -> int:
    """The outputs get the types and shapes that the new inputs give them."""
    context.facts.settle(model)
    # A size that follows only from a scalar's declaration has no barrier to restate it.
    if any(value.shape == () for value in model.graph.inputs) and any(
        map(misjudged_results, model.all_nodes())
    ):
        infer_model(model, for_rewriting=True)
    annotate_outputs(model)
    return 0


def annotate_shapes(model: Model, context: Context) -> int:
    """The inferred types and shapes are written as value_info."""
    declare_outputs(model, context)
    nodes = model.graph.all_nodes()
    unstated = misleading_values(nodes, context.facts.reads_doubtful_rank)
    residuals = [value for value in new_residuals(nodes) if value not in unstated]
    annotate_values(model, unstated)
    if context.target.is_for_onnxruntime:
        respell(residuals)
    return 0
