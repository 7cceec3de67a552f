"""onnxruntime's kernels bear out the shapes and dtypes of its own ops."""

import pytest
from onnx import helper

from onnxopt.analysis.costs import multiply_adds
from onnxopt.analysis.effects import Effects
from onnxopt.analysis.inference import infer_model
from onnxopt.ops.facts import is_static
from onnxopt.ops.microsoft.signatures import KNOWN
from onnxopt.storage.reader import read_model
from tests.analysis.oracle import check_facts
from tests.ops.microsoft.cases import CASES, X, case

each_case = pytest.mark.parametrize("each", CASES, ids=lambda each: each.op)


def inferred(original):
    ir, _ = read_model(original)
    assert not infer_model(ir).errors
    (node,) = ir.graph.nodes()
    return node


@each_case
def test_fixed_operands_give_fixed_shapes(each):
    values, runs = check_facts(each.model(), [{}])
    assert runs == 1
    known = [f"y{i}" for i, mark in enumerate(each.results) if mark == "y"]
    assert all(is_static(values[name].shape) for name in known)
    node = inferred(each.model())
    assert isinstance(multiply_adds(node), int) and Effects().is_pure(node)


@each_case
def test_symbolic_operands_give_true_shapes(each):
    fed = {i: x for i, x in enumerate(each.arrays) if x is not None and x.dtype.kind in "biuf"}
    if each.op.endswith(("NBits", "EmbedLayerNormalization")):  # whose weights need fixed sizes
        fed = {i: x for i, x in fed.items() if i not in range(2, 7)}
    values, runs = check_facts(each.model(symbolic=fed), [{f"x{i}": x for i, x in fed.items()}])
    assert runs == 1 and values["y0"].shape is not None


@each_case
def test_a_damaged_node_breaks_no_rule(each):
    for i, x in enumerate(each.arrays):
        for damaged in (None, x if x is None else x.ravel()[:1].sum(), x if x is None else x[None]):
            multiply_adds(inferred(each.model([*each.arrays[:i], damaged, *each.arrays[i + 1 :]])))
    for name in each.attributes:
        for value in (0, -7, "text"):
            changed = each._replace(attributes={**each.attributes, name: value})
            multiply_adds(inferred(changed.model()))


def test_every_known_op_has_a_case():
    assert {op.rpartition("::")[2] for op in KNOWN.ops} == {each.op for each in CASES}


@pytest.mark.parametrize(
    "each",
    [
        case("Gelu", X, lanes=0, of_a_later_release=1),
        case("Gelu", X, X, lanes=0),
        case("QuickGelu", X, alpha=1, lanes=0),
        case("MatMulNBits", X, X, X, K=16, block_size=16, lanes=0),
        case("SkipLayerNormalization", X, X, (16,), results="---y", lanes=0),
    ],
)
def test_nothing_is_said_of_an_unknown_form(each):
    node = inferred(each.model())
    assert node.results()[0].shape is None and not Effects().is_pure(node)


def test_a_local_function_keeps_its_own_meaning():
    original = case("Gelu", X, lanes=0).model()
    body = [helper.make_node("Transpose", ["x"], ["y"])]
    function = helper.make_function("com.microsoft", "Gelu", "x", "y", body, original.opset_import)
    original.functions.append(function)
    assert inferred(original).output.shape == X[::-1]


@pytest.mark.parametrize(
    ("op", "count"),
    [
        ("MatMulNBits", 3 * 4 * 16 * 6),
        ("FusedGemm", 3 * 4 * 5),
        ("Attention", 3 * 4 * (16 * 48 + 2 * 4 * 16)),
        ("MultiHeadAttention", 2 * 3 * 5 * 4 * 16),
        ("GroupQueryAttention", 2 * 3 * 4 * 4 * 64),
        ("SkipLayerNormalization", 0),
    ],
)
def test_multiply_adds(op, count):
    first = next(each for each in CASES if each.op == op)
    assert multiply_adds(inferred(first.model())) == count
