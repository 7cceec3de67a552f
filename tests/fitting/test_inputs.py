"""--set-input, --inputs, and shapes that cannot work."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import onnxopt
from onnxopt import InputError
from tests.rules.harness import parse, typed
from tests.support import assert_same, model, ops, rand, session, shapes, weights

BRANCHING = """(float[N,2] x, int64 rate) => (float[N,2] y) { limit = Constant<value_int = 16000>()  c = Equal(rate, limit)
    y = If(c) <then_branch = t () => (float[N,2] a) { a = Relu(x) }, else_branch = e () => (float[N,2] b) { b = Neg(x) }> }"""


def checked(original, **options):
    result = onnxopt.optimize(original, require_verified=True, **options)
    assert result.report["warnings"] == []
    onnx.checker.check_model(result.model, full_check=True)
    return result


def inputs(result):
    return shapes(result.model.graph.input)


@pytest.mark.parametrize(("value", "op"), [("rate=16000", "Relu"), ({"rate": 8000}, "Neg")])
def test_what_depends_on_a_pinned_input_folds_away(value, op):
    result = checked(model(BRANCHING), set_input=value)
    assert (ops(result.model), list(inputs(result))) == ({op: 1}, ["x"])
    assert result.report["verification"]["unrun_branches"] == []


@pytest.mark.parametrize(
    ("kind", "text", "wanted"),
    [
        ("bool", "True", True),
        ("bool[1]", "false", [False]),
        ("int64", "9007199254740993", 9007199254740993),
        ("int32[2]", "1e3", [1000, 1000]),
        ("float[3]", ".5, -inf, 2", [0.5, -np.inf, 2]),
        ("float[N]", "[0.25]", [0.25]),
        ("float16[2,2]", "[[1,2],[3,4]]", [[1, 2], [3, 4]]),
        ("uint8[1,2]", "1,2", [[1, 2]]),
        ("string", "en=US", "en=US"),
        ("string[2]", '["A", "b"]', ["A", "b"]),
    ],
)
def test_literals(kind, text, wanted):
    result = checked(
        model(f"({kind} p, float x) => ({kind} y, float z) {{ y = Identity(p)  z = Neg(x) }}"),
        set_input=f"p={text}",
    )
    assert session(result.model).run(["y"], {"x": rand()})[0].tolist() == wanted


def test_a_file_also_fixes_the_dims_that_it_shares(tmp_path):
    np.save(tmp_path / "mask.npy", np.float64([[1, 0, 1]]))
    original = model("(float[B,S] x, float[B,S] mask) => (float[B,S] y) { y = Mul(x, mask) }")
    result = checked(original, set_input=f"mask={tmp_path / 'mask.npy'}")
    assert inputs(result) == {"x": [1, 3]}
    assert weights(result.model)["mask"].dtype == np.float32


def test_an_overridable_initializer_can_be_pinned():
    original = model("(float[2] x, float[2] w) => (float[2] y) { y = Mul(x, w) }", w=rand(2))
    assert weights(checked(original, set_input={"w": [3, 4]}).model)["w"].tolist() == [3, 4]


def test_real_data_may_hold_the_pinned_input(tmp_path):
    original = model(BRANCHING.replace("float[N,2] x, int64 rate", "int64 rate, float[N,2] x"))
    for position, array in enumerate((np.array(8000), rand(3, 2))):
        (tmp_path / f"input_{position}.pb").write_bytes(
            numpy_helper.from_array(array).SerializeToString()
        )
    report = checked(original, set_input="rate=16000", feed=tmp_path).report
    assert report["verification"]["detail"] == "on 1 given input"


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("rat=1", "did you mean 'rate'"),
        ("rate", "write it like sr=16000"),
        ("rate=1.5", "does not fit its int64"),
        ("rate=nan", "does not fit its int64"),
        ("rate=99999999999999999999", "does not fit its int64"),
        ("rate=fast", "cannot read 'fast'"),
        ("rate=", "cannot read ''"),
        ("rate=1,2", r"has shape \[2\], but the model takes \[\]"),
        ("x=1", r"has shape \[\], but the model takes \[N, 2\]"),
        ("x=[[1,2],[3]]", "does not fit its float"),
        ("x=[[1e99,2]]", "does not fit its float"),
        ("x=missing.npy", "missing.npy: No such file"),
        (["rate=1", "rate=2"], "two values"),
    ],
)
def test_a_bad_value_is_refused(value, message):
    with pytest.raises(InputError, match=message):
        onnxopt.optimize(model(BRANCHING), set_input=value)


LAYERS = typed(
    parse(
        "int64[B,S] ids, float[B,S] mask",
        """rows = Gather(W3x4, ids)  [first] hidden = MatMul(rows, W4x6)  left, right = Split<axis=2>(hidden, [2, 4])
        m = Unsqueeze(mask, [2])  masked = Mul(right, m)  last = Tanh(masked)
        size = Shape(ids)  y = Reshape(last, [0, -1])  y2 = Exp(left)""",
    )
)


def test_a_cut_reproduces_the_whole_models_tensor():
    result = checked(LAYERS, inputs="hidden", outputs="last")
    assert inputs(result) == {"hidden": ["B", "S", 6], "mask": ["B", "S"]}
    assert result.report["notes"] == [
        "inputs that these outputs don't need were removed: ids",
        "these inputs are still needed beside --inputs, and stay: mask",
    ]
    feed = {"ids": np.array([[0, 2, 1]]), "mask": rand(1, 3)}
    hidden, last = onnxopt.Runner(LAYERS).run(["hidden", "last"], feed)
    assert_same([last], session(result.model).run(None, {"hidden": hidden, "mask": feed["mask"]}))


def test_a_node_stays_for_its_other_result():
    result = checked(LAYERS, inputs="right")
    assert list(inputs(result)) == ["right", "ids", "mask"]
    feed = {"ids": np.array([[1]]), "mask": rand(1, 1), "right": np.zeros((1, 1, 4), "f")}
    assert not session(result.model).run(["y"], feed)[0].any()


def test_a_new_input_takes_a_shape():
    result = checked(
        LAYERS, inputs="hidden", outputs="y", input_shape="hidden:4,11,6", require_static=True
    )
    assert inputs(result) == {"hidden": [4, 11, 6], "mask": [4, 11]}


def test_a_weight_an_input_and_an_output_can_be_named():
    result = checked(LAYERS, inputs="W4x6,mask,rows", outputs="rows,hidden")
    assert list(inputs(result)) == ["W4x6", "mask", "rows"]
    assert "the outputs do not depend on these --inputs: mask" in result.report["notes"]


def test_a_subgraph_reads_the_new_input_and_what_is_random_in_front_does_not_matter():
    text = (
        BRANCHING.replace("{ limit", "{ r = RandomNormalLike(x)  limit")
        .replace("Relu(x)", "Relu(r)")
        .replace("Neg(x)", "Neg(r)")
    )
    assert list(inputs(checked(model(text), inputs="r", set_input="rate=16000"))) == ["r"]


def test_the_check_of_a_cut_can_fail(monkeypatch):
    from onnxopt.fitting import cutting

    def swapped(old, names):
        new = as_input(old, names)
        next(iter(new.users()[0].output.uses))[0].proto.op_type = "Sigmoid"
        return new

    as_input = cutting._as_input
    monkeypatch.setattr(cutting, "_as_input", swapped)
    with pytest.raises(onnxopt.VerificationError):
        onnxopt.optimize(LAYERS, inputs="right", outputs="last")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("hiden", "did you mean 'hidden'"),
        ("first", "node of that name makes 'hidden'"),
        (",", "at least one"),
    ],
)
def test_a_mistyped_name(name, message):
    with pytest.raises(InputError, match=message):
        onnxopt.optimize(LAYERS, inputs=name)


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize(
    ("body", "shape", "op"),
    [
        ("y = Conv(r, W2x3x3x3)", "1,4,8,8", "Conv"),
        ("y = Conv(r, W2x3x3x3)", "n,4,h,w", "Conv"),
        ("y = Conv(r, W2x3x3x3)", "1,3,2,8", "Conv"),
        ("y = Conv(r, W2x3x3x3)", "1,3,8", "Relu"),
        ("y = ConvTranspose(r, W3x2x1x1)", "1,2,8,8", "ConvTranspose"),
        ("f = Flatten(r)  y = Gemm<transB=1>(f, W2x12)", "1,3,3,3", "Gemm"),
        ("y = MatMul(r, W4x2)", "1,3,4,5", "MatMul"),
        ("y = BatchNormalization(r, W3, W3, W3, P3)", "1,4,2,2", "BatchNormalization"),
        ("y = Reshape(r, [-1, 5])", "1,3,2,2", "Reshape"),
        ("y = Gather<axis=1>(r, 2)", "1,2,2,2", "Gather"),
        ("y, y2 = Split<axis=1>(r, [1, 2])", "1,4,2,2", "Split"),
        ("p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r)  u = Resize(p, , [1.0,1.0,2.0,2.0])  y = Concat<axis=1>(r, u)", "1,3,5,4", "Concat"),
    ],
)  # fmt: skip
def test_a_shape_that_cannot_work_is_refused(tmp_path, body, shape, op, verify):
    original = parse("float[N,C,H,W] x", f"r = Relu(x)  {body}")
    with pytest.raises(InputError, match=f"{op} node '"):
        onnxopt.optimize(original, tmp_path / "out.onnx", input_shape=f"x:{shape}", verify=verify)
    assert not list(tmp_path.iterdir())


def test_what_only_a_run_shows_is_refused_by_the_check():
    original = model(
        "(float[N,K] x) => (float[N,2] y, int64[N,2] i) { [top] y, i = TopK(x, k) }",
        k=np.array([2]),
    )
    with pytest.raises(InputError, match=r"cannot run with these inputs: .*top"):
        onnxopt.optimize(original, input_shape="x:3,1")


@pytest.mark.parametrize(
    ("body", "options", "op"),
    [
        ("y = LayerNormalization(x, W8)", {"dim": "S=4"}, "LayerNormalization"),
        (
            "s = Shape(x)  n = Gather(s, 1)  r = Range(0, n, 1)  y = Gather(W512x2, r)",
            {"dim": "S=600"},
            "Gather",
        ),
        ("y, y2 = TopK(x, k)", {"dim": "S=4", "set_input": "k=9"}, "TopK"),
    ],
)
def test_sizes_that_cannot_work_beside_a_dynamic_batch(body, options, op):
    with pytest.raises(InputError, match=f"{op} node"):
        onnxopt.optimize(parse("float[B,S] x, int64[1] k", body), verify=False, **options)


def test_a_dim_becomes_dynamic_only_if_the_model_lets_it():
    assert inputs(checked(typed(parse("float[1,4] x", "y = Neg(x)")), input_shape="x:n,4")) == {
        "x": ["n", 4]
    }
    with pytest.raises(InputError, match=r"axis 1 of 'x' can only be 4: .*fold"):
        onnxopt.optimize(
            parse("float[1,4] x", "[fold] y = Reshape(x, [1, 2, 2])"), input_shape="x:1,n"
        )


def test_one_number_fills_a_shape_that_is_set_too():
    original = typed(parse("float[N] x, float[N] z", "y = Add(x, z)"))
    assert weights(checked(original, set_input="x=2", dim="N=3").model)["x"].tolist() == [2, 2, 2]


def test_a_cut_whose_size_no_generated_image_gives():
    original = typed(
        parse(
            "float[N,1,H,W] x, float p",
            "a = Conv<strides=[2,2]>(x, W2x1x1x1)  b = Mul(a, p)  y = Relu(b)",
        )
    )
    result = checked(original, inputs="a", input_shape="a:1,2,19,21", set_input="p=2")
    assert inputs(result) == {"a": [1, 2, 19, 21]}


def test_a_cut_at_an_unknown_rank_gets_a_warning():
    original = typed(parse("float[N,4] x", "s = Squeeze(x)  y = Neg(s)"))
    assert "rank of s could not" in onnxopt.optimize(original, outputs="s").report["warnings"][0]
