import onnx
import pytest

import onnxopt
from tests.support import f32, model, ops, rand, session, shapes, weights


def two_inputs():
    return model(
        """(float[batch,3] x, float[batch,n] z) => (float[batch,2] y, float[batch,n] other) {
        hidden = MatMul(x, w)  y = Relu(hidden)  other = Neg(z) }""",
        w=rand(3, 2),
    )


def checked(original, **options):
    result = onnxopt.optimize(original, **options)
    assert result.report["verification"]["verdict"] == "agree"
    onnx.checker.check_model(result.model, full_check=True)
    return result.model


@pytest.mark.parametrize(
    "options",
    [
        {"dim": "batch=4"},
        {"dim": {"batch": 4}},
        {"input_shape": "x:4,3"},
        {"input_shape": ["x:4x3", "z=[4, ?]"]},
        {"input_shape": {"x": (4, 3)}},
    ],
)
def test_a_fixed_dim_reaches_every_input_and_output_that_names_it(options):
    graph = checked(two_inputs(), **options).graph
    assert shapes(graph.input) == {"x": [4, 3], "z": [4, "n"]}
    assert shapes(graph.output) == {"y": [4, 2], "other": [4, "n"]}


def test_a_fixed_size_can_be_changed_and_what_followed_from_it_is_renewed():
    original = model(
        "(float[1,8] x) => (float[1,16] y) <float[1,8] t> { t = Relu(x)  y = Concat<axis = 1>(t, x) }"
    )
    assert shapes(checked(original, input_shape="x:n,5").graph.output) == {"y": ["n", 10]}


def test_outputs_cut_the_rest_away():
    result = checked(two_inputs(), outputs="hidden")
    assert ops(result) == {"MatMul": 1}
    assert shapes(result.graph.input) == {"x": ["batch", 3]}
    assert shapes(result.graph.output) == {"hidden": ["batch", 2]}


def test_any_tensor_can_be_an_output_in_the_order_given():
    graph = checked(two_inputs(), outputs=["other,w", "x", "y"]).graph
    assert [info.name for info in graph.output] == ["other", "w", "x", "y"]


def test_a_cut_of_a_model_with_external_data_is_checked(tmp_path):
    onnx.save(two_inputs(), tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    assert ops(checked(tmp_path / "m.onnx", outputs="hidden")) == {"MatMul": 1}


def test_overridable_initializers_fold_only_when_frozen():
    original = model(
        "(float[2] x, float[2] w) => (float[2] y) { n = Exp(w)  y = Add(x, n) }", w=f32([0, 0])
    )
    (note,) = onnxopt.optimize(original).report["notes"]
    assert "--freeze-inputs" in note
    with pytest.raises(onnxopt.InputError, match="has an initializer"):
        onnxopt.optimize(original, input_shape="w:5")
    frozen = checked(original, freeze_inputs=True)
    assert ([i.name for i in frozen.graph.input], list(weights(frozen))) == (["x"], ["n"])
    assert session(frozen).run(None, {"x": f32([1, 2])})[0].tolist() == [2, 3]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outputs": "hiden"}, "did you mean 'hidden'"),
        ({"outputs": []}, "at least one"),
        ({"dim": "bach=1"}, "its inputs have batch, n"),
        ({"dim": "batch=-1"}, "write it like batch=1"),
        ({"input_shape": "y:1,2"}, "its inputs are x, z"),
        ({"input_shape": "x:1,2,3"}, "has 2 dims, as .* node .* expects, not 3"),
        ({"input_shape": "x:1.5,3"}, "not a size"),
        ({"input_shape": "x"}, "write it like"),
        ({"input_shape": "x:1,3", "dim": "batch=2"}, "disagree"),
        ({"max_growth": "lots"}, "not a size"),
        ({"skip": "fold_constant"}, "did you mean 'fold_constants'"),
    ],
)
def test_options_that_cannot_work_are_refused(options, message):
    with pytest.raises(onnxopt.InputError, match=message):
        onnxopt.optimize(two_inputs(), **options)


def test_dims_that_are_all_called_none_are_not_fixed_together():
    text = "(float[None] x, float[None] z) => (float[None] y) { y = Concat<axis = 0>(x, z) }"
    graph = checked(model(text), input_shape="x:4").graph
    assert shapes([*graph.input, *graph.output]) == {"x": [4], "z": ["None"], "y": ["None"]}
