"""What the optimizer knows about our ops."""

import numpy as np
import onnx
import pytest

import onnxopt
from onnxopt import jagged
from tests.jagged.cases import (
    FORMS,
    assert_same_bits,
    build,
    random_case,
    reference,
    small_case,
    with_totals,
)
from tests.rules.harness import parse
from tests.support import assert_holds, ops, optimized, session, weights

pytestmark = pytest.mark.sampled(5)

FIXED = "int64[3,B] lengths, int64[N] values, float[N] weights"
VARIABLE = "int64[L] lengths, int64[N] values, float[N] weights, int64[3] batch_sizes"
X = "lengths, values, weights"


def graph(inputs, body, opset=18):
    """`P` and `S` stand for our ops. Returns the model and a feed."""
    body = body.replace("P(", "ai.onnxopt.JaggedPermute(").replace(
        "S(", "ai.onnxopt.KeyedJaggedIndexSelect("
    )
    subject = parse(inputs, body, opset)
    jagged.add_bodies(subject)
    case = small_case("variable" if "[L] lengths" in inputs else "2d")
    feed = {info.name: case[info.name] for info in subject.graph.input}
    for info, array in zip(subject.graph.output, session(subject).run(None, feed), strict=True):
        dtype = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        info.type.CopyFrom(onnx.helper.make_tensor_type_proto(dtype, [None] * array.ndim))
    return subject, feed


def orders(inputs, body):
    """The indices of each jagged node that is left; None where they are not constant."""
    subject, feed = graph(inputs, body)
    result = assert_holds(subject, [feed], exact=True)
    constants = {name: array.tolist() for name, array in weights(result).items()}
    return [constants.get(node.input[0]) for node in result.graph.node if node.domain]


@pytest.mark.parametrize(
    ("inputs", "body", "left"),
    [
        (FIXED, f"y, y2, y3 = P([0, 1, 2], {X})", []),
        (VARIABLE, "y, y2 = P([0, 1, 2], lengths, values, , batch_sizes)", []),
        (FIXED.replace("B", "2"), f"y, y2, y3 = S([0, 1], {X})", []),
        (FIXED, "y, y2 = P([0, 1], lengths, values)", [[0, 1]]),
        (FIXED, "y, y2 = S([0, 1], lengths, values)", [[0, 1]]),
        (FIXED.replace("3", "K"), "y, y2 = P([0, 1, 2], lengths, values)", [[0, 1, 2]]),
        (FIXED, f"a, b, c = P([2, 0, 1], {X})  y, y2, y3 = P([1, 1, 0], a, b, c)", [[0, 0, 2]]),
        (FIXED, f"a, b, c = P([2, 0, 1], {X})  y, y2, y3 = P([1, 2, 0], a, b, c)", []),
        (FIXED, f"a, b, c = P([2, 0], {X})  y, y2 = P([0], a, b, , , 4)", [[2]]),
        (FIXED, f"a, b, c = P([2, 0], {X})  y, y2 = P([], a, b)", [[]]),
        (FIXED, f"a, b, c = S([1, 0, 0], {X})  y, y2, y3 = S([2, 0], a, b, c)", [[0, 1]]),
        (FIXED, f"a, b, y3 = P([2, 0, 1], {X})  y, y2 = P([1], a, b)", [[2, 0, 1], [0]]),
        (FIXED, f"a, b, c = P([2, 0, 1], {X})  y, y2 = S([1], a, b)", [[2, 0, 1], [1]]),
        (FIXED, f"a, b, c = P([2, 0, 1], {X})  y, y2, y3 = P([1], a, b, weights)", [[2, 0, 1], [1]]),
        (FIXED, f"a, b, c = P([2, 0, 1], {X})  y, y2, y3 = P([1], a, c, b)", [[2, 0, 1], [1]]),
        (FIXED + ", int64[3] permute", "a, b = P(permute, lengths, values)  y, y2 = P([1], a, b)", [None, [1]]),
        (VARIABLE, "a, b = P([2, 0, 1], lengths, values, , batch_sizes)  s = Gather(batch_sizes, [2, 0, 1])  y, y2 = P([2, 0], a, b, , s)", [[1, 2]]),
        (VARIABLE, "a, b = P([2, 0, 1], lengths, values, , [1, 3, 2])  y, y2 = P([2, 0], a, b, , [2, 1, 3], 9, 5)", [[1, 2]]),
        (VARIABLE, "a, b = P([2, 0, 1], lengths, values, , batch_sizes)  y, y2 = P([2, 0], a, b, , batch_sizes)", [[2, 0, 1], [2, 0]]),
        (VARIABLE, "a, b = P([2, 0, 1], lengths, values, , [1, 3, 2])  y, y2 = P([2, 0], a, b, , [1, 3, 2])", [[2, 0, 1], [2, 0]]),
        (VARIABLE, "a, b = P([2, 0, 1], lengths, values, , batch_sizes)  y, y2 = P([2, 0], a, b)", [[2, 0, 1], [2, 0]]),
        (FIXED, "a, y = P([2, 0], lengths, values)  y2, b = P([2, 0], lengths, values)", [[2, 0]]),
        (FIXED, "a, b = P([2, 0], lengths, values)  y = Neg(values)", []),
    ],
)  # fmt: skip
def test_permutes_merge_or_go(inputs, body, left):
    assert orders(inputs, body) == left


@pytest.mark.parametrize(
    ("body", "shapes"),
    [
        (f"y, y2, y3 = P([2, 0, 1], {X})", [[3, "B"], ["N"], ["N"]]),
        ("y, y2 = P([2, 2, 1], lengths, values)", [[3, "B"], [None]]),
        ("y, y2 = P([2], lengths, values, , , 4)", [[1, "B"], [4]]),
        ("y, y2 = S([1], lengths, values)", [[3, 1], [None]]),
    ],
)
def test_shapes_are_inferred(body, shapes):
    subject, feed = graph(FIXED, body)
    result = assert_holds(subject, [feed], exact=True, options={"trust_dim_names": True})
    found = [
        [
            d.dim_value or (d.dim_param if d.dim_param in ("B", "N") else None)
            for d in o.type.tensor_type.shape.dim
        ]
        for o in result.graph.output
    ]
    assert found == shapes


@pytest.mark.parametrize(
    "options", [{}, {"inline_functions": True}, {"opset": 21}, {"only": "remove_dead_code"}]
)
@pytest.mark.parametrize("form", FORMS)
def test_the_op_and_its_body_stay(form, options):
    case = with_totals(small_case(form))
    result = assert_holds(build(case, opset=11), [case], exact=True, options=options)
    assert ops(result).total() == 1
    assert result.functions == build(case, options.get("opset", 11)).functions


@pytest.mark.parametrize("number", range(24))
def test_annotated_models_run_on_every_engine(engine, number):
    case = random_case(number)
    assert_same_bits(engine.session(optimized(build(case))).run(None, case), reference(case))


def test_a_model_without_bodies_gains_them(cpu_kernel):
    case = small_case("variable")
    result = onnxopt.optimize(build(case, bodies=False))
    assert result.report["verification"]["verdict"] == "agree"
    assert result.report["output"]["nodes"] == 1
    assert_same_bits(session(result.model).run(None, case), reference(case))


def test_another_version_of_the_domain_is_left_alone():
    subject, _ = graph(FIXED, "y, y2 = P([0, 1, 2], lengths, values)")
    subject.opset_import[-1].version = 2
    result = optimized(subject)
    assert (ops(result)["JaggedPermute"], len(result.functions)) == (1, 1)


def test_strings_get_a_note():
    subject = build(small_case("1d", values=np.array(list("abcdefghij"), object)))
    assert "moves strings" in onnxopt.optimize(subject).report["notes"][0]


def test_a_malformed_node_is_named():
    subject = build(small_case("2d"))
    del subject.graph.node[0].input[2:]
    with pytest.raises(
        onnxopt.InputError, match=r"JaggedPermute node 'new_lengths' must have the inputs"
    ):
        optimized(subject)


def test_an_index_out_of_range_is_not_merged_away():
    subject, feed = graph(FIXED, "a, b = P([2, 0, 1], lengths, values)  y, y2 = P([1], a, b)")
    subject.graph.initializer[1].CopyFrom(onnx.numpy_helper.from_array(np.int64([-1]), "literal1"))
    with pytest.raises(Exception, match="out of range"):
        session(optimized(subject)).run(None, feed)


@pytest.mark.parametrize(
    "subject",
    [
        *(build(with_totals(small_case(form))) for form in FORMS),
        graph(FIXED.replace("3", "K"), "y, y2 = P([2, 2, 0], lengths, values)")[0],
        graph(VARIABLE, "y, y2 = P([2, 0], lengths, values, , [1, 3, 2])")[0],
        graph(VARIABLE, "k = Reshape(lengths, [3, -1])  y, y2 = P([2, 0], k, values)")[0],
        graph(
            FIXED.replace("3", "K"),
            "y, y2 = P([0], lengths, values)  y3, y4 = P([2, 0, 1], lengths, values)",
        )[0],
        graph(FIXED, "a, b = P([2, 0], lengths, values)  y, y2 = S([1, 1], a, b)")[0],
        graph(FIXED, "y, y2 = P([2, 0, 1], lengths, values, , , 10)")[0],
    ],
    ids=lambda _: "",
)
def test_the_check_makes_inputs_that_the_ops_accept(subject):
    assert onnxopt.optimize(subject).report["verification"]["verdict"] == "agree"


@pytest.mark.parametrize(
    ("inputs", "body", "overload"),
    [
        (FIXED, f"y, y2, y3 = P([2, 0, 1], {X})", "weights,total"),
        (VARIABLE, f"y, y2, y3 = P([2, 0, 1], {X}, batch_sizes)", "weights,batch_sizes,total,total_samples"),
        (FIXED, f"y, y2, y3 = P([2, 0, 0], {X})", "weights"),
    ],
)  # fmt: skip
def test_totals_are_passed_where_each_key_is_taken_once(inputs, body, overload):
    subject, feed = graph(inputs, body)
    result = assert_holds(subject, [feed], exact=True)
    assert [node.overload for node in result.graph.node if node.domain] == [overload]
