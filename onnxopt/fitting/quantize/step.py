"""Define the steps of --quantize, which choose a form for each weight."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from onnxopt.common.errors import InputError
from onnxopt.common.text import counted
from onnxopt.fitting.kept import OriginalNames, best_name, kept_names
from onnxopt.fitting.legalization import PACKED_PRODUCT
from onnxopt.fitting.opsets import check_kernels, quantizing_objection, raise_opset
from onnxopt.fitting.quantize import forms
from onnxopt.fitting.quantize.codes import BLOCK, INT4, INT8, INT8_PAIRS, Grid
from onnxopt.fitting.quantize.weights import Weight, find_weights
from onnxopt.fitting.tables import is_only_pooled, repoint
from onnxopt.ir import Model
from onnxopt.ir.schemas import MICROSOFT, standard_ops
from onnxopt.jagged.schemas import BATCHED_BAG_OP
from onnxopt.ops import groups
from onnxopt.passes.context import Context, Layer
from onnxopt.rewrite.replacing import prune
from onnxopt.rewrite.target import Target

_FIRST_OPSETS = {"int8": 11, "int4": 11, "float16": 6}
_SMALLEST_TABLE = 1e-3  # below which a row's scale, a float16, has too few digits
_BLOCKED_OPSET = 21  # from which DequantizeLinear has blocks and 4-bit codes


def prepare_opset(model: Model, context: Context, original: OriginalNames) -> int:
    """Raise the opset to the one that the forms need, unless the user has chosen it."""
    target, old = context.target, model.graph.opset
    assert target.quantize is not None
    wanted = _FIRST_OPSETS[target.quantize]
    if target.quantize == "int4" and target.opset is None and old < _BLOCKED_OPSET:
        # onnxruntime refuses some quantized models at that opset.
        is_float = all(node.op not in groups.QUANTIZATION for node in model.all_nodes())
        if is_float and _needs_blocks(model, context, original):
            with suppress(InputError):
                check_kernels(model, _BLOCKED_OPSET)
                wanted = _BLOCKED_OPSET
    if old >= wanted and (reason := quantizing_objection(target.quantize, old)):
        raise InputError(f"{reason}; choose a lower one with --opset")
    if not 0 < old < wanted:
        return 0
    flag = f"--quantize {target.quantize}"
    if target.opset is not None:
        raise InputError(f"{flag} needs opset {wanted} or later, and --opset is {target.opset}")
    try:
        changed = raise_opset(model, replace(context, target=replace(target, opset=wanted)))
    except InputError as error:
        raise InputError(f"{flag} needs opset {wanted}, but {error}") from None
    context.notes.append(f"{flag} raised the opset from {old} to {wanted}, which its ops need")
    return changed + 1


def quantize(model: Model, context: Context, original: OriginalNames) -> int:
    """Store the weights in fewer bits, and return their number.

    Inference must be up to date. `original` has the names that nodes had before any pass.
    """
    target, kind = context.target, context.target.quantize
    assert kind is not None
    kept, wide = _kept(model, context, original)
    weights = find_weights(model, kind, kept, context.memo)
    had_domain = MICROSOFT in model.graph.opsets
    narrow = {w.value for w in weights if kind == "int4" and _takes_int4(w) and not w.names & wide}
    in_int4 = [weight for weight in weights if weight.value in narrow]
    is_standard = model.graph.opset >= _BLOCKED_OPSET and _fits_standard_ops(in_int4, context)
    activations = forms.Activations()
    # A form renames the results that the next weights' names come from.
    context.layers += [_layer(weight, original) for weight in weights]
    restored, tables = 0, {}
    for weight in weights:
        table_bits = _table_bits(weight, "int8" if weight.names & wide else kind, target)
        restored += weight.is_read_whole and not table_bits
        if table_bits:
            tables[weight.value] = forms.narrow_table(weight, table_bits)
        elif kind == "float16":
            forms.Float16(weight, target).apply()
        elif weight.value in narrow:
            form = forms.StandardInt4 if is_standard else forms.Int4
            form(weight, target, weight.codes(INT4), activations).apply()
        else:
            forms.Int8(weight, target, weight.codes(_int8_grid(weight)), activations).apply()
    repoint(tables, target)
    prune(list(tables))
    _explain(context, weights, restored, MICROSOFT in model.graph.opsets and not had_domain)
    return len(weights)


def _explain(context: Context, weights: Sequence[Weight], restored: int, adds_domain: bool) -> None:
    """Add the notes for the report. `restored` counts the weights that are read in floats."""
    target, kind = context.target, context.target.quantize
    flag = f"--quantize {kind}"
    if not weights:
        context.notes.append(f"{flag} found no weight that it could round")
    if kind != "float16" and restored:
        context.notes.append(
            f"{flag} stores {counted(restored, 'weight')} in int8 but computes in floats with "
            "them, as for convolutions: the file is smaller, and those layers are as fast as before"
        )
    if adds_domain and not target.avoids(PACKED_PRODUCT):
        context.notes.append(
            f"{flag} added the domain {MICROSOFT} for MatMulNBits, which only onnxruntime runs; "
            f"--avoid-ops {MICROSOFT} writes standard ops, which onnxruntime may run slower"
        )


def _kept(model: Model, context: Context, original: OriginalNames) -> tuple[set[str], set[str]]:
    """Return the names that --keep-float32 means, and those that --keep-int8 does."""
    target = context.target
    kept = kept_names("--keep-float32", target.keep_float32, model, context, original)
    wide = kept_names("--keep-int8", target.keep_int8, model, context, original)
    return kept, wide


def _needs_blocks(model: Model, context: Context, original: OriginalNames) -> bool:
    """Return whether some product would get int4 in standard ops, if the opset had them.

    Keeping a layer never makes this true, since the search for layers at fault must not bring an
    opset that the check without rounding has not seen.
    """
    weights, kept = find_weights(model, "int4", (), context.memo), set[str]()
    # Later passes may still make a name that a pattern means, so no note or error is due yet.
    with suppress(InputError):
        kept.update(*_kept(model, replace(context, notes=[]), original))
    rounded = [weight for weight in weights if weight.names.isdisjoint(kept)]
    return _fits_standard_ops(weights, context) and _fits_standard_ops(rounded, context)


def _layer(weight: Weight, original: OriginalNames) -> Layer:
    """Describe the weight for the search for layers to keep, under the name that says most.

    A product is better known by its node's name than by the one that an exporter has made up.
    """
    (node, _), *others = weight.readers
    # TensorFlow names a node like its op, and that name would keep all such nodes.
    is_own = not others and node.op not in ("Gather", BATCHED_BAG_OP)
    is_own &= node.proto.name not in standard_ops()
    name = best_name([weight.value.name, node.proto.name * is_own], original)
    return Layer(name, weight.names, weight.tensor.nbytes)


def _table_bits(weight: Weight, kind: str, target: Target) -> int | None:
    """Return the bits for a table that only bags read, or None for any other weight."""
    if len(weight.tensor.shape) != 2 or not is_only_pooled(weight.value, target):
        return None
    if kind == "float16":
        return 16
    if weight.profile.peaks.max() < _SMALLEST_TABLE:
        return None
    width = weight.tensor.shape[1]
    return 4 if kind == "int4" and width >= BLOCK and width % 2 == 0 else 8


def _int8_grid(weight: Weight) -> Grid:
    """Return the grid. A table gets that of a product, so that a folder's models can share it."""
    return INT8_PAIRS if weight.products or weight.lookups else INT8


def _takes_int4(weight: Weight) -> bool:
    """Return whether the weight gets int4 and not int8. A table of sines would lose too much."""
    is_sinusoid = not weight.products and 0.999 < weight.profile.peaks.max() <= 1
    return not (weight.is_read_whole or is_sinusoid) and weight.matrix.shape[1] >= BLOCK


def _fits_standard_ops(weights: Sequence[Weight], context: Context) -> bool:
    """Return whether every product reaches the fast kernel through a DequantizeLinear.

    The models of a folder must all have one layout to share their weights.
    """
    multiplied = [weight for weight in weights if weight.products and _takes_int4(weight)]
    if context.stored is not None or context.target.avoids("DequantizeLinear") or not multiplied:
        return False
    return all(len(w.readers) == 1 and w.products[0].graph is w.value.graph for w in multiplied)
