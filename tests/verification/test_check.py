import numpy as np
import pytest
from onnx import numpy_helper

import onnxopt
from onnxopt.optimizer import transform
from onnxopt.verification.compare import difference
from tests.support import INF, NAN, f32, i64, model, rand


def linear():
    return model("(float[N,8] x) => (float[N,8] y) { t = MatMul(x, w)  y = Tanh(t) }", w=rand(8, 8))


def verdict(original, **options):
    return onnxopt.optimize(original, **options).report["verification"]


def change_a_row(proto):
    weight = rand(8, 8)
    weight[3] *= 1.02
    proto.graph.initializer[0].raw_data = numpy_helper.from_array(weight).raw_data


def break_an_op(proto):
    proto.graph.node[0].op_type = "NoSuchOp"


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (change_a_row, "no rule is at fault: .*output 'y' differs"),
        (break_an_op, "but not the result"),
    ],
)
def test_a_planted_fault_is_caught_and_replaces_nothing(tmp_path, monkeypatch, fault, message):
    export = transform.export_model

    def faulty(ir):
        fault(proto := export(ir))
        return proto

    monkeypatch.setattr(transform, "export_model", faulty)
    (tmp_path / "out.onnx").write_bytes(b"earlier")
    with pytest.raises(onnxopt.VerificationError, match=message):
        onnxopt.optimize(linear(), tmp_path / "out.onnx")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"earlier"]


def test_an_original_that_cannot_load_is_written_but_not_called_checked(tmp_path):
    original = model("(float x) => (float y) { y = custom.Op(x) }", domains={"custom": 1})
    found = onnxopt.optimize(original, tmp_path / "out.onnx").report["verification"]
    assert found["verdict"] == "not_checked"
    assert "cannot load the original" in found["detail"]
    assert (tmp_path / "out.onnx").exists()


def test_sizes_and_values_are_retried_until_the_model_accepts_them():
    original = model(
        """(float[N,L] x, int64[N] k) => (float[N,?,32] y, float[N] z) {
        y = Reshape(x, blocks)  z = Gather(two, k) }""",
        blocks=i64([0, -1, 32]),
        two=rand(2),
    )
    assert verdict(original)["detail"] == "on 4 generated inputs"


def test_an_original_that_accepts_nothing_is_not_called_checked():
    original = model("(float[N] x) => (float[1009] y) { y = Reshape(x, s) }", s=i64([1009]))
    assert verdict(original)["verdict"] == "not_checked"


def test_random_draws_are_made_repeatable_and_compared():
    text = "(float[N] x) => (float[N] y) {{ n = RandomNormalLike(x)  y = {}(x, n) }}"
    assert verdict(model(text.format("Add")))["detail"] == "on 4 generated inputs"
    assert (
        onnxopt.verify(model(text.format("Add")), model(text.format("Sub"))).node == "Sub node 'y'"
    )


def test_outputs_that_stay_random_are_named_and_the_rest_compared():
    text = "(float[N] x) => ({}float[N] noise) {{ y = Neg(x)  noise = Dropout(x, half, on) }}"
    both, alone = (
        model(text.format(y), half=f32(0.5), on=np.array(True)) for y in ("float[N] y, ", "")
    )
    for each in (both, alone):
        each.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 64
    assert verdict(both)["detail"].endswith("random: noise")
    assert verdict(alone)["verdict"] == "not_checked"


@pytest.mark.parametrize("kind", ["bfloat16[N]", "string[N]", "bool[N]", "seq(float[N])"])
def test_inputs_and_outputs_of_other_types_are_checked(kind):
    original = model(f"({kind} x) => ({kind} y) {{ t = Identity(x)  y = Identity(t) }}")
    assert verdict(original)["verdict"] == "agree"


@pytest.mark.parametrize(
    ("expected", "actual", "same"),
    [
        (f32([NAN, INF, 1]), f32([NAN, INF, 1.00001]), True),
        (f32([NAN, 1]), f32([0, 1]), False),
        (f32([INF, 1]), f32([-INF, 1]), False),
        (f32([-3e38, 1]), f32([-3e38, 2]), False),
        (f32([1, 2]), f32([[1, 2]]), False),
        (f32([1]), np.float64([1]), False),
        (i64([10**9]), i64([10**9 + 1]), False),
        ([f32([1])], [f32([1]), f32([1])], False),
        ([{"a": 0.5}], [{"a": 0.5000001}], True),
        ([{"a": 0.5}], [{"b": 0.5}], False),
    ],
)
def test_what_counts_as_the_same_result(expected, actual, same):
    assert (difference(expected, actual) is None) == same


def test_a_model_that_computes_in_float16_gets_that_tolerance():
    original = model(
        "(float[4] x) => (float[4] y) { s = Sqrt(h)  half = Cast<to = 10>(x)  d = Div(half, s)  y = Cast<to = 1>(d) }",
        h=np.float16([48]),
    )
    assert verdict(original)["verdict"] == "agree"


def test_a_mask_over_cache_and_new_tokens_is_fitted():
    original = model(
        """(float[B,past] old, float[B,new] x, float[B,total] mask) => (float[B,total] y) {
        all = Concat<axis = 1>(old, x)  y = Mul(all, mask) }"""
    )
    assert verdict(original)["verdict"] == "agree"


def test_unwritten_memory_in_the_original_is_no_difference():
    """At a height of 1 the odd rows are empty, and onnxruntime joins them all the same."""
    text = """(float[N,H,8] x) => (float[N,?,16] y) { t = Tanh(x)  even = Slice(t, zero, end, one, two)
        odd = Slice(t, one, end, one, two)  both = Concat<axis=2>(even, odd)  y = LAST }"""
    steps = {
        name: np.array([n]) for name, n in {"zero": 0, "one": 1, "two": 2, "end": 99999}.items()
    }
    original = model(text.replace("LAST", "Neg(both)"), **steps)
    feed = [{"x": np.ones((64, height, 8), np.float32)} for height in (1, 2)]
    # Where there is garbage, this one has a number that no garbage is.
    fill = """Identity(filled)  size = Shape<start=1, end=2>(x)  short = Equal(size, one)
        mark = Constant<value_float = 777.0>()  n = Neg(both)  filled = Where(short, mark, n)"""
    found = onnxopt.verify(original, model(text.replace("LAST", fill), **steps), feed=feed)
    assert found and "on 1 given input" in found.detail
    wrong = model(text.replace("LAST", "Abs(both)"), **steps)
    assert onnxopt.verify(original, wrong, feed=feed).verdict == "differ"


def test_an_axis_of_one_takes_only_the_index_zero():
    text = "(float[N] x, int64[E] i, float[E] u) => (float[N] y) { y = ScatterElements(x, i, u) }"
    assert verdict(model(text), dim={"N": 1, "E": 40})["verdict"] == "agree"


class TestNarrowDtypes:
    def verdict(self, tail, factor):
        text = "(float[N,8] x) => (y, z) {{ m = MatMul(x, w)  {} }}"
        a = model(text.format("y = Mul(m, k)  z = Neg(x)"), w=rand(8, 8), k=f32(1.1))
        return onnxopt.verify(a, model(text.format(tail), w=rand(8, 8), k=f32(1.1 * factor)))

    @pytest.mark.parametrize(
        "tail",
        [
            "h = Cast<to=10>(k)  f = Cast<to=1>(h)  y = Mul(m, f)  z = Neg(x)",
            "h = Cast<to=10>(x)  y = Mul(m, k)  z = Neg(x)",
            "h = Cast<to=10>(x)  f = Cast<to=1>(h)  y = Mul(m, k)  z = Neg(f)",
        ],
    )
    def test_one_that_cannot_cause_the_error_does_not_hide_it(self, tail):
        assert [self.verdict(tail, factor).verdict for factor in (1, 1.01)] == ["agree", "differ"]

    def test_the_verdict_names_only_a_bound_that_holds(self):
        tail = "h = Cast<to=10>(m)  f = Cast<to=1>(h)  y = Mul(f, k)  z = Neg(x)"
        close, far = (self.verdict(tail, factor) for factor in (1.01, 1.03))
        assert close and "to 2% for its narrow dtypes" in close.detail
        assert far.relative_error > 0.02 and "to 2%" not in far.detail
