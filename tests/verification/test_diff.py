import json
import os
import weakref
from unittest import mock

import numpy as np
import onnx
import pytest

import onnxopt
from models import faults
from onnxopt.report.pages.diff import diff_page
from onnxopt.runner.executor import Executor
from onnxopt.verification import diff as diff_module
from onnxopt.verification.model_spec import ModelSpec
from onnxopt.verification.tensor_errors import measure
from tests.support import f32, i64, model, rand
from tests.verification.test_verify import ENDLESS, network

X = {"x": rand(4, 16)}


def graph(body, ports="(float[N,16] x) => (float[N,16] y)", **weights):
    return model(f"{ports} {{ {body} }}", **weights)


def by_name(data):
    return {tensor["name"]: tensor for tensor in data["tensors"]}


def jump(data):
    return None if data["first_jump"] is None else data["tensors"][data["first_jump"]]["name"]


def scaled(factors):
    body = " ".join(f"t{i + 1} = Mul(t{i}, k{i})" for i in range(len(factors)))
    weights = {f"k{i}": f32(factor) for i, factor in enumerate(factors)}
    return graph(f"t0 = Neg(x) {body} y = Neg(t{len(factors)})", **weights)


def test_the_figures_are_those_of_numpy():
    w, other = rand(16, 16), rand(16, 16) + rand(16, 16, seed=1) / 50
    data = onnxopt.diff(*(graph("h = Relu(x) y = MatMul(h, w)", w=v) for v in (w, other)), feed=X)
    a, b = (np.maximum(X["x"], 0).astype(float) @ v for v in (w, other))
    h, y = data["tensors"]
    cosines = (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
    assert (h["name"], h["error"], h["is_jump"], y["is_output"]) == ("h", 0, False, True)
    assert y["error"] == pytest.approx(np.linalg.norm(a - b) / np.linalg.norm(a), rel=0.1)
    assert y["largest_error"] == pytest.approx(np.abs(a - b).max(), rel=1e-3)
    assert y["worst_row"] == pytest.approx(cosines.min(), abs=1e-6)
    assert (data["verdict"], jump(data)) == ("differ", "y")
    assert data["inputs"] == [{"source": "given", "shapes": {"x": [4, 16]}}]
    assert json.loads(json.dumps(data, allow_nan=False)) == data


@pytest.mark.parametrize(
    ("fault", "tensor"), [(faults.weight_row, "m"), (faults.axis, "p"), (faults.epsilon, "n")]
)
def test_a_planted_fault_is_the_first_jump(fault, tensor):
    faulty = network()
    assert fault(faulty)
    data = onnxopt.diff(network(), faulty)
    assert (jump(data), data["inputs"][0]["source"]) == (tensor, "generated")


def test_generated_ids_reach_the_row_that_differs():
    assert jump(onnxopt.diff(network(), network(table_row=41_234))) == "e"


@pytest.mark.parametrize("options", [{}, {"float16": True}])
def test_rounding_is_no_jump(options):
    data = onnxopt.diff(network(), onnxopt.optimize(network(), verify=False, **options).model)
    assert (data["verdict"], jump(data)) == ("agree", None)
    assert data["rounding"] == (4e-3 if options else 1e-4) and "y" in by_name(data)


def test_an_error_that_grows_slowly_has_no_jump():
    data = onnxopt.diff(scaled([1] * 9), scaled([1.00003] * 9), feed=X)
    assert (data["verdict"], jump(data)) == ("differ", None)
    assert "without a jump" in data["detail"] and "'t4'" in data["detail"]


def test_a_second_jump_shows_above_the_first():
    data = onnxopt.diff(scaled([1] * 5), scaled([1, 1.01, 1.01, 1.3, 1]), feed=X)
    assert [t["name"] for t in data["tensors"] if t["is_jump"]] == ["t2", "t4"]
    assert by_name(data)["t4"]["inherited"] == pytest.approx(0.02, rel=0.05)


def test_a_name_of_another_meaning_is_no_jump_and_hides_none():
    data = onnxopt.diff(scaled([2, 0.5, 1]), scaled([0.5, 2, 1]), feed=X)
    assert data["verdict"] == "agree" and data["notes"][-1].endswith("an output: t1")
    assert jump(onnxopt.diff(scaled([2, 0.5, 1]), scaled([0.5, 2, 1.01]), feed=X)) == "t3"


def test_another_shape_counts_only_if_the_error_jumps_behind_it():
    def centered(axis, keepdims):
        body = f"m = ReduceMean<keepdims={keepdims}>(x, axes) y = Sub(x, m)"
        return graph(body, axes=i64([axis]))

    data = onnxopt.diff(centered(0, 1), centered(0, 0), feed=X)
    assert data["verdict"] == "agree" and by_name(data)["m"]["error"] is None
    data = onnxopt.diff(centered(0, 1), centered(1, 1), feed=X)
    assert jump(data) == "m" and "float32[4, 1] instead of float32[1, 16]" in data["detail"]


def test_an_output_of_another_shape_differs():
    a, b = (
        graph(f"y = {op}(x)", "(float[N,16] x) => (float[A,B] y)") for op in ("Neg", "Transpose")
    )
    assert jump(onnxopt.diff(a, b, feed=X)) == "y"


def test_integers_count_by_the_share_that_differs_whatever_their_width():
    def rounded(to, offset):
        body = f"s = Add(x, k) i = Cast<to={to}>(s) y = Cast<to=1>(i)"
        return graph(body, k=f32([offset] + [0] * 15))

    assert by_name(onnxopt.diff(rounded(7, 0), rounded(6, 9), feed=X))["i"]["error"] == 1 / 16
    assert by_name(onnxopt.diff(rounded(7, 0), rounded(1, 0), feed=X))["i"]["error"] is None


@pytest.mark.parametrize("low", [-np.inf, -65504, -1e4])
def test_masks_of_any_depth_are_equal_and_hide_no_error(low):
    def masked(low, factor):
        body = "t = Mul(x, k) s = Add(t, mask) y = Softmax(s)"
        return graph(body, k=f32(factor), mask=f32([0] * 12 + [low] * 4))

    data = onnxopt.diff(masked(np.finfo("f4").min, 1), masked(low, 1.01), feed=X)
    assert by_name(data)["s"]["error"] == pytest.approx(0.01, rel=0.05)


def test_a_new_nan_is_a_jump_and_a_common_one_is_not():
    a, b = graph("h = Abs(x) y = Sqrt(h)"), graph("g = Identity(x) y = Sqrt(g)")
    assert "it has nan instead of" in onnxopt.diff(a, b, feed=X)["detail"].replace("-nan", "nan")
    assert onnxopt.diff(b, b, feed=X)["verdict"] == "agree"


def test_random_ops_get_one_seed_or_are_left_out():
    once = graph("h = Neg(x) r = RandomNormalLike(x) y = Add(h, r)")
    twice = graph("h = Neg(x) r = RandomNormalLike(x) q = RandomNormalLike(x) y = Sum(h, r, q)")
    data = onnxopt.diff(once, once, feed=X)
    assert (data["verdict"], set(by_name(data))) == ("agree", {"h", "r", "y"})
    data = onnxopt.diff(once, twice, feed=X)
    assert (data["verdict"], set(by_name(data))) == ("not_checked", {"h"})
    assert "not compared because they are random: r, y" in data["notes"]


def test_the_branch_that_runs_is_seen_and_a_loop_is_not():
    def nested(k):
        body = """h = If(c) <then_branch = t () => (float[N,16] u) { a = Neg(x) b = Mul(a, k) u = Neg(b) },
                             else_branch = e () => (float[N,16] v) { v = Abs(x) }>
        y = Loop(n, , h) <body = l (int64 i, bool go, float[N,16] s) => (bool on, float[N,16] z) { on = Identity(go) z = Neg(s) }>"""
        return graph(body, "(float[N,16] x, bool c) => (float[N,16] y)", k=f32(k), n=i64(2))

    data = onnxopt.diff(nested(1), nested(2), feed={**X, "c": np.array(True)})
    assert (list(by_name(data)), jump(data)) == (["a", "b", "u", "h", "y"], "b")
    assert data["notes"] == [
        "tensors inside a body are not seen: Loop node 'y'",
        "only one branch has run: If node 'h'",
    ]
    both = [{**X, "c": np.array(c)} for c in (False, True)]
    assert onnxopt.diff(nested(1), nested(2), feed=both[0])["verdict"] == "agree"
    data = onnxopt.diff(nested(1), nested(2), feed=both)
    assert (list(by_name(data)), len(data["notes"])) == (["v", "a", "b", "u", "h", "y"], 1)
    assert [tensor["name"] for tensor in data["tensors"] if tensor["is_jump"]] == ["b"]
    partly = onnxopt.diff(nested(1), nested(2), feed={"c": np.array(True)})
    assert (partly["inputs"][0]["source"], jump(partly)) == ("partly given", "b")


def test_a_clean_branch_on_a_large_input_hides_no_fault_in_the_other():
    def merged(k):
        body = """y = If(c) <then_branch = t () => (float[N,16] u) { a = Mul(x, k) u = Neg(a) },
                             else_branch = e () => (float[N,16] u) { a = Abs(x) u = Neg(a) }>"""
        return graph(body, "(float[N,16] x, bool c) => (float[N,16] y)", k=f32(k))

    feeds = [{"x": rand(1, 16), "c": np.array(True)}, {"x": rand(999, 16), "c": np.array(False)}]
    for feed in (feeds, feeds[::-1]):
        data = onnxopt.diff(merged(1), merged(1.001), feed=feed)
        assert [t["node"] for t in data["tensors"] if t["is_jump"]] == ["Mul node 'a'"]
        assert by_name(data)["y"]["error"] == pytest.approx(0.001, rel=0.01)


def test_models_in_another_order_are_paired():
    a = graph("p = Sin(x) q = Cos(x) r = Tanh(x) y = Sum(p, q, r)")
    b = graph("r = Tanh(x) q = Sin(x) p = Sin(x) y = Sum(p, q, r)")
    errors = {name: t["error"] > 0 for name, t in by_name(onnxopt.diff(a, b, feed=X)).items()}
    assert list(errors.items()) == [("r", False), ("q", True), ("p", False), ("y", True)]


def test_an_output_that_one_model_stores_is_compared():
    ports = "(float[N,16] x) => (float[2] y)"
    computed, stored = graph("y = Neg(w)", ports, w=f32([1, 2])), graph("", ports, y=f32([1, 2]))
    assert (
        jump(onnxopt.diff(computed, stored, feed=X))
        == jump(onnxopt.diff(stored, computed, feed=X))
        == "y"
    )


def test_no_shared_name():
    data = onnxopt.diff(
        graph("y = Neg(x)"), graph("z = Neg(x)", "(float[N,16] x) => (float[N,16] z)")
    )
    assert (data["verdict"], data["tensors"]) == ("not_checked", [])
    assert "share no tensor" in diff_page(data)


def test_other_inputs():
    whole = graph("h = Neg(x) y = Abs(h)")
    cut = graph("y = Abs(h)", "(float[N,16] h) => (float[N,16] y)")
    half = graph("h = Neg(x) y = Abs(h)", "(float16[N,16] x) => (float16[N,16] y)")
    more = graph("h = Mul(x, k) y = Abs(h)", "(float[N,16] x, float k) => (float[N,16] y)")
    assert onnxopt.diff(whole, cut)["verdict"] == onnxopt.diff(whole, half)["verdict"] == "agree"
    assert onnxopt.diff(whole, more, feed={**X, "k": f32(-1)})["verdict"] == "agree"
    with pytest.raises(onnxopt.InputError, match="only the second model has the input 'k'"):
        onnxopt.diff(whole, more)
    assert onnxopt.diff(whole, whole, check_shape="x:7,16")["inputs"][0]["shapes"] == {"x": [7, 16]}


def test_a_failing_node_keeps_what_was_compared_before_it():
    a, b = (
        graph("h = Mul(x, k) y = Reshape(h, s)", k=f32(k), s=i64([-1, n]))
        for k, n in [(1, 16), (2, 7)]
    )
    data = onnxopt.diff(a, b, feed=X)
    assert jump(data) == "h" and "in the second model, Reshape node 'y' failed" in data["failure"]


@pytest.mark.slow
def test_a_hang_and_a_crash_are_errors():
    with pytest.raises(onnxopt.RunError, match="no answer in 2 s"):
        onnxopt.diff(ENDLESS, ENDLESS, feed={"x": f32([1])}, timeout=2)
    with (
        mock.patch.object(diff_module, "measure", crash),
        pytest.raises(onnxopt.RunError, match="crashed"),
    ):
        onnxopt.diff(scaled([1]), scaled([1]), feed=X)


def crash(*_):
    os._exit(3)


def test_each_node_runs_once_and_few_tensors_are_held():
    spec, x = ModelSpec(scaled([1] * 60).SerializeToString()), rand(1 << 14, 16)
    compute, live, counts = Executor.compute, [], []

    def counting(self, segment, compiled, held, options):
        compute(self, segment, compiled, held, options)
        live.extend(weakref.ref(held[value]) for value in segment.outputs)
        counts.append(sum(ref() is not None for ref in live))

    with mock.patch.object(Executor, "compute", counting):
        assert len(measure(spec, spec, [{"x": x}])["tensors"]) == 62
    assert len(counts) == 2 * 62 and max(counts) <= 6


def test_the_page_marks_the_jump_and_keeps_names_as_text(tmp_path):
    a, b = scaled([1] * 600), scaled([1] * 500 + [2] + [1] * 99)
    for each in (a, b):
        each.graph.node[501].output[0] = each.graph.node[502].input[0] = "<script>"
    onnx.save(a, tmp_path / "a.onnx")
    page = diff_page(onnxopt.diff(tmp_path / "a.onnx", b, feed=X))
    assert "First jump, at tensor 501" in page and "Diff of a.onnx and model B" in page
    assert "<script" not in page and "&lt;script&gt;" in page and page.count("<rect") == 400
