"""Change a model's interface where --input-shape may ask for another batch than the export's."""

from collections.abc import Callable
from dataclasses import replace

from onnx import TensorProto

from onnxopt.analysis.inference import infer_model
from onnxopt.common.errors import InputError
from onnxopt.common.text import listed
from onnxopt.fitting.batch.mending import change_batch
from onnxopt.fitting.batch.places import BatchError
from onnxopt.fitting.batch.request import Batch, requested_batch
from onnxopt.fitting.interface import InterfaceChange, InterfaceOptions, change_interface
from onnxopt.ir import Model, dims
from onnxopt.ops.facts import is_static, known_items
from onnxopt.ops.standard import fixed_sizes
from onnxopt.optimizer.schedule import unfolding_schedule
from onnxopt.optimizer.steps import run_schedule
from onnxopt.passes.cleanup import remove_dead_code
from onnxopt.passes.context import Budget, Context
from onnxopt.rewrite.trace import Trace

Changed = tuple[Model, InterfaceChange, Batch | None]
_MARK = "onnxopt.batch"  # the name of the dim while its uses are looked for


def change_interface_and_batch(
    model: Model, read: Callable[[], Model], wanted: InterfaceOptions
) -> Changed:
    """Apply the options to `model`, or to another copy of it that `read` returns.

    An axis that is not named as a batch may be a sequence, whose elements do read each other. It is
    therefore only declared anew where that is all that it needs, or all that can be done.
    """
    ported = model
    if wanted.inputs is not None and wanted.shapes:
        cuts = InterfaceOptions(inputs=wanted.inputs, outputs=wanted.outputs)
        change_interface(ported := read(), cuts)
    if (batch := requested_batch(ported, wanted)) is None:
        return model, change_interface(model, wanted), None
    axis = next(f"axis {port.axis} of {name!r}" for name, port in batch.inputs.items())
    runs = not batch.is_certain and _runs(read(), wanted, batch)
    if runs and _may_be_a_sequence(read(), wanted, batch):
        return model, change_interface(model, wanted), None
    try:
        change = change_interface(model, batch.sized(wanted, batch.old))
        batch = _rebatched(model, wanted, batch)
    except InputError as error:
        if runs:
            change = change_interface(model := read(), wanted)
            change.notes.append(f"{axis} was only declared anew, and not taken as a batch: {error}")
            return model, change, None
        if not isinstance(error, BatchError):
            raise
        raise InputError(f"{axis} can only be {batch.old}: {error}") from None
    if not batch.is_certain:
        change.notes.append(f"{axis} was taken as a batch, whose samples do not read each other")
    fed = (value for value in model.graph.inputs if value.stored is None and value.uses)
    if shared := [value.name for value in fed if value.name not in batch.inputs]:
        change.notes.append(
            f"all samples share these inputs, unless --input-shape gives them the batch too: "
            f"{listed(shared)}"
        )
    if grown := [name for name, port in batch.outputs.items() if port.is_new]:
        change.notes.append(f"these outputs have a new first axis for the batch: {listed(grown)}")
    return model, change, batch


def _rebatched(model: Model, wanted: InterfaceOptions, batch: Batch) -> Batch:
    context = Context(budget=Budget(None))
    run_schedule(unfolding_schedule(), model, context, Trace(None), lambda _: None)
    if isinstance(batch.new, str) and batch.new in wanted.dims:
        batch = replace(batch, new=wanted.dims[batch.new])
    outputs = change_batch(model, batch)
    remove_dead_code(model, context)
    model.graph.bind_outputs()
    return replace(batch, outputs=outputs)


def _runs(model: Model, wanted: InterfaceOptions, batch: Batch) -> bool:
    """Return whether inference sees no reason why the model should not take another size as is."""
    size = batch.new if isinstance(batch.new, int) else 2 * batch.old
    try:
        change_interface(model, batch.sized(wanted, size))
    except InputError:
        return False
    return True


def _may_be_a_sequence(model: Model, wanted: InterfaceOptions, batch: Batch) -> bool:
    """Return whether the size has another name, may be that of another input, or is counted."""
    others = (v for v in model.graph.inputs if v.name not in {*wanted.shapes, *wanted.values})
    if isinstance(batch.new, str) or not all(is_static(fixed_sizes(v.info)) for v in others):
        return True
    shapes = {name: list(shape) for name, shape in wanted.shapes.items()}
    for name, port in batch.inputs.items():
        shapes[name][port.axis] = _MARK
    change_interface(model, replace(wanted, shapes=shapes))
    infer_model(model)
    return any(
        atom.name == _MARK
        for node in model.all_nodes()
        if node.op == "Range" or (node.op == "Cast" and node.get("to") == TensorProto.FLOAT)
        for value in node.operands()
        if (items := known_items(value)) is not None and items.size == 1
        for atom in dims.atoms_in(items.item())
    )
