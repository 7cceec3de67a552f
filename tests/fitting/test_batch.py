"""--input-shape on a model that was exported for one batch size."""

import re

import numpy as np
import onnx
import pytest

import onnxopt
from onnxopt import InputError, VerificationError
from onnxopt.fitting.batch import mending
from onnxopt.testing import assert_same
from tests.rules.harness import parse, typed
from tests.support import f32, ops, optimized, rand, session, shapes


def exported(inputs, body, batch, opset=18, **constants):
    """`#` stands for the batch, and `#6` for six times as much."""

    def filled(text):
        return re.sub(r"#(\d*)", lambda match: str(batch * int(match[1] or 1)), text)

    return typed(parse(filled(inputs), filled(body), opset, **constants))


def assert_batches(inputs, body, batch=1, opset=18, **constants):
    """Compare with runs of the original, without onnxopt's own check. Return the result."""
    original = exported(inputs, body, batch, opset, **constants)
    wanted = shapes(parse(inputs.replace("#", "batch"), "y = Identity(x)").graph.input)
    result = optimized(original, input_shape=wanted)
    onnx.checker.check_model(result, full_check=True)
    old, new = session(original), session(result)
    for count in (1, 3):
        sizes = {"batch": count * batch, "S": 5}
        feed = {n: rand(*[sizes.get(d, d) for d in s], seed=ord(n[0])) for n, s in wanted.items()}
        parts = {n: np.split(x, count, wanted[n].index("batch")) for n, x in feed.items()}
        runs = [old.run(None, {n: parts[n][i] for n in feed}) for i in range(count)]
        found = new.run(None, feed)
        for shape, actual, *each in zip(shapes(result.graph.output).values(), found, *runs, strict=True):  # fmt: skip
            axis = next(axis for axis, size in enumerate(shape) if "batch" in str(size))
            join = np.stack if actual.ndim > each[0].ndim else np.concatenate
            np.testing.assert_allclose(actual, join(each, axis), 1e-4, 1e-5, strict=True)
    return result


WINDOWS = """a = Reshape(x, [#, 2, 2, 2, 2, 3])  b = Transpose<perm=[0,1,3,2,4,5]>(a)  w = Reshape(b, [#4, 4, 3])
    t = Transpose<perm=[0,2,1]>(w)  s = MatMul(w, t)  u = Reshape(s, [#, 4, 4, 4])  m = Add(u, W4x4x4)
    v = Reshape(m, [-1, 4, 4])  p = Softmax(v)  o = MatMul(p, w)  y = Reshape(o, [#, 16, 3])"""
HEADS = """r = Reshape(x, [#5, 6])  q = Gemm(r, W6x6)  h = Reshape(q, [5, #2, 3])  a = Transpose<perm=[1,0,2]>(h)
    b = Transpose<perm=[1,2,0]>(h)  s = MatMul(a, b)  p = Softmax(s)  o = MatMul(p, a)
    t = Transpose<perm=[1,0,2]>(o)  y = Reshape(t, [5, #, 6])"""
SIZED = "s = Shape(x)  n = Slice(s, [0], [1])  l = Slice(s, [1], [2])"


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize(
    ("inputs", "body"),
    [
        ("float[#,4,4,3] x", WINDOWS),
        ("float[5,#,6] x", HEADS),
        ("float[#,3,4] x", "c = Expand(W1x1x4, [#, 1, 4])  y = Concat<axis=1>(c, x)"),
        ("float[#,1,4] x", "y = Expand(x, [#, 3, 4])"),
        ("float[#,3,4] x", "c = Expand(W3x4, [#, 3, 4])  y = Add(x, c)"),
        ("float[#,3,4] x", "c = Tile(W3x4, [#, 1])  r = Reshape(x, [#3, 4])  y = Add(r, c)"),
        ("float[#,2,3,3] x", 'y = Resize<mode="linear">(x, , , [#, 2, 5, 6])'),
        ("float[#,2,3,3] x", "r = Resize(x, , [1.0, 1.0, 2.0, 2.0])  y = ConvTranspose(r, W2x3x2x2)"),
        ("float[#,3,4] x", "y = Slice(x, [0, 1], [#, 3])"),
        ("float[#,4] x", "c = CastLike(2, x)  s = SplitToSequence<axis=1>(x, 2)  a = SequenceAt(s, 1)  y = Mul(a, c)"),
        ("float[#,3,4] x", "n = Neg(x)  y = com.microsoft.SkipLayerNormalization(x, n, W4, W4b)"),
        ("float[#,4] x", "s = Slice(x, [0], [1], [1])  n = Range(0, #, 1)  u = Reshape(n, [#, 1, 1])  e = Expand([2], [#, 1, 1])  i = Concat<axis=2>(u, e)  y = ScatterND(x, i, s)"),
        ("float[#,3,1] x", "s = Squeeze(x, [2])  y = Flatten(s)"),
        ("float[4,#,3] x", "h = Expand(W1x1x2, [1, #, 2])  y, y2 = LSTM<hidden_size=2>(x, W1x8x3, W1x8x2, , , h, h)"),
        ("float[#,3] x", "n = Neg(x)  c = Concat<axis=0>(x, n)  m = MatMul(c, W3x2)  a, b = Split(m, [#, #])  y = Sub(a, b)"),
        ("float[#,3] x", "t = Tile(x, [3, 1])  m = Add(t, W3)  a = Slice(m, [#], [#2])  y = Sub(a, x)"),
        ("float[#,3,4] x", "i = ArgMax<axis=1, keepdims=0>(x)  j = Slice(i, [0], [1], [1])  n = Range(0, #, 1)  u = Unsqueeze(n, [1])  c = Concat<axis=-1>(u, j)  y = GatherND(x, c)"),
        ("float[#,3] x", "i = ArgMax<axis=1, keepdims=0>(x)  n = Range(0, #3, 3)  j = Add(i, n)  f = Flatten<axis=2>(x)  y = Gather(f, j)"),
        ("float[#,S,4] x", f"{SIZED}  t = Concat<axis=0>(n, l, [2, 2])  r = Reshape(x, t)  y = Softmax<axis=1>(r)"),
        ("float[#,S,4] x", "r = Reshape(x, [-1, 4])  g = Gemm(r, W4x2)  y = Reshape(g, [#, -1, 2])"),
        ("float[#,S] x", f"{SIZED}  c = ConstantOfShape<value=float[1]{{2}}>(s)  y = Concat<axis=1>(c, x)"),
        ("float[#,S] x", "n = Size(x)  c = Cast<to=1>(n)  y = Div(x, c)"),
        ("float[#,2,3] x, float[2,#] z", "t = Transpose(z)  u = Reshape(t, [#, 2, 1])  y = Mul(x, u)"),
    ],
)  # fmt: skip
def test_a_batch_is_followed(inputs, body, batch):
    assert_batches(inputs, body, batch)


@pytest.mark.parametrize(
    ("inputs", "body"),
    [
        ("float[#,4,1,1] x", "s = Squeeze(x)  m = MatMul(s, W4x3)  y = Softmax<axis=0>(m)  y2 = ArgMax<keepdims=0>(m)"),
        ("float[#,3,4] x", "g = Gather(x, 0)  t = Transpose(g)  c = Concat<axis=0>(t, W1x3)  s = Slice(c, [1], [4])  y = ReduceSum(s)"),
        ("float[#,3,4] x", "g = Squeeze(x, [0])  m = Gemm(g, W4x2)  y = Unsqueeze(m, [0])"),
        ("float[#,4] x", "s = Squeeze(x, [0])  a = Add(s, W2x4)  y = Mul(a, x)"),
        ("float[#,4] x", "s = Squeeze(x, [0])  v, i = TopK(s, [2])  y = Gather(s, i)"),
        ("float[#,3,4] x", "t = Reshape(x, [3, 1, 4])  y = GRU<hidden_size=2>(t, W1x6x4, W1x6x2)"),
        ("float[#,1,4] x", "e = Expand(x, [3, 2, 4])  y = Softmax(e)"),
        ("float[#,2,3] x, float[#,1,3] z", "r = Reshape(x, [2, 1, 3])  y = Add(r, z)"),
        ("float[#,4] x", "s = Slice(x, [0], [1], [1])  i = Reshape([0], [1, 1])  e = Expand(s, [1, 4])  y = ScatterND(x, i, e)"),
        ("float[#,2,3] x", "i = Reshape([0, 1, 0, 0], [1, 2, 2])  y = GatherND(x, i)"),
    ],
)  # fmt: skip
def test_a_batch_of_one_may_lose_its_axis_or_change_its_place(inputs, body):
    assert_batches(inputs, body)


@pytest.mark.parametrize("opset", [7, 9, 11])
def test_old_opsets(opset):
    cut = "Slice<starts=[0,1], ends=[1,3]>(c)" if opset < 10 else "Slice(c, [0, 1], [1, 3])"
    body = (
        f"c = Concat<axis=1>(W1x2, x)  s = {cut}  q = Squeeze<axes=[0]>(s)  y = Softmax<axis=0>(q)"
    )
    assert_batches("float[#,3] x", body, opset=opset)


@pytest.mark.parametrize(("inputs", "body"), [("float[#,4,4,3] x", WINDOWS), ("float[5,#,6] x", HEADS)])  # fmt: skip
def test_it_adds_no_node_and_every_shape_names_the_batch(inputs, body):
    result = assert_batches(inputs, body)
    assert ops(result) <= ops(exported(inputs, body, 1))
    for shape in shapes([*result.graph.value_info, *result.graph.output]).values():
        (size,) = (size for size in shape if isinstance(size, str))
        assert size.endswith("batch")


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize(
    ("batch", "body", "reason"),
    [
        (1, "[it] y = Softmax<axis=0>(x)", r"Softmax node 'it' mixes the samples of 'x' \[1, 4\]"),
        (1, "[it] m = ReduceMean(x)  y = Sub(x, m)", "'it' mixes"),
        (1, "t = Transpose(x)  [it] y = MatMul(x, t)", "'it' mixes"),
        (1, "[it] y = Concat<axis=0>(x, W1x4)", "'it' mixes"),
        (1, "[it] y, s, z = DynamicQuantizeLinear(x)", "'it' mixes"),
        (1, "[it] y = NonZero(x)", "'it' is not known to keep the samples apart"),
        (1, "[it] r = RandomNormal<shape=[1,4]>()  y = Add(x, r)", "'it' draws random numbers"),
        (2, "[it] y = Gather(x, 0)", "'it' mixes"),
        (2, "[it] y = Gather(x, [1, 0])", "'it' mixes"),
        (2, "i = Reshape([1, 0, 0, 1], [2, 2])  [it] y = GatherND(x, i)", "'it' mixes"),
        (2, "i = Reshape([0, 1, 1, 2], [2, 2])  [it] y = ScatterND(x, i, W2)", "'it' is not known"),
        (2, "[it] y = Slice(x, [1], [2])", "'it' mixes"),
        (3, "[it] y = Reshape(x, [2, 6])", "'it' mixes"),
        (2, "[it] y = Add(x, W2x4)", "'it' reads 'W2x4' .* something else for each sample"),
    ],
)
def test_a_model_that_mixes_its_samples_is_refused(tmp_path, batch, body, reason, verify):
    original = exported("float[#,4] x", body, batch)
    with pytest.raises(InputError, match=f"axis 0 of 'x' can only be {batch}: .*{reason}"):
        onnxopt.optimize(original, tmp_path / "out.onnx", input_shape="x:batch,4", verify=verify)
    assert not list(tmp_path.iterdir())


def test_a_constant_that_is_equal_for_all_samples_shrinks_to_one():
    result = assert_batches("float[#,3] x", "y = Add(x, c)", 2, c=f32([[1, 2, 3]] * 2))
    assert ops(result) == {"Add": 1}


def test_bounds_in_int32():
    body = "y = Slice(x, b, e)  s = Squeeze(x, [0])  y2 = Slice(s, b, e)"
    assert_batches("float[#,4,4] x", body, b=np.int32([0, 1]), e=np.int32([1, 3]))


FOLDED = "r = Reshape(x, [#, 2, 2])  y = Softmax(r)"


def checked(original, **options):
    result = onnxopt.optimize(original, require_verified=True, **options)
    onnx.checker.check_model(result.model, full_check=True)
    return shapes([*result.model.graph.input, *result.model.graph.output]), result.report


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("batch", "options", "size"),
    [
        (1, {"input_shape": "x:batch,4"}, "batch"),
        (8, {"input_shape": "x:N,4"}, "N"),
        (1, {"input_shape": "x:rows,4"}, "rows"),
        (1, {"input_shape": "x:?,4"}, 0),
        (2, {"input_shape": "x:5,4"}, 5),
        (8, {"input_shape": "x:1,4", "require_static": True}, 1),
        (1, {"input_shape": "x:batch,4", "opset": 21, "float16": True}, "batch"),
    ],
)
def test_the_check_compares_with_runs_of_the_original(batch, options, size):
    found, report = checked(exported("float[#,4] x", FOLDED, batch), **options)
    assert found == {"x": [size, 4], "y": [size, 2, 2]}
    assert f"against runs of the original on {batch}" in report["verification"]["detail"]


def test_the_check_sees_samples_that_are_mixed_up(monkeypatch):
    def reshaped(self, x, shape, old, new):
        return self.reshaped(x, shape, new)

    monkeypatch.setattr(mending.Layout, "moved", reshaped)
    body = "t = Reshape(x, [3, 1, 4])  y = GRU<hidden_size=2>(t, W1x6x4, W1x6x2)"
    with pytest.raises(VerificationError, match="output 'y' differs"):
        checked(exported("float[#,3,4] x", body, 1), input_shape="x:batch,3,4")


def test_outputs_with_a_merged_axis_a_new_one_or_none():
    body = "y = Reshape(x, [6, 2])  t = Transpose<perm=[1,0,2]>(x)  y2 = Reshape(t, [3, 4])  y3 = Squeeze(x)  y4 = Identity(W2)"
    found, report = checked(exported("float[#,3,4] x", body, 1), input_shape="x:batch,3,4")
    assert list(found.values())[1:] == [["6*batch", 2], ["3*batch", 4], ["batch", 3, 4], [2]]
    assert "these outputs have a new first axis for the batch: y3" in report["notes"]


@pytest.mark.parametrize("size", ["rows", 3, "?"])
def test_an_axis_that_is_not_named_as_a_batch_may_be_a_sequence(size):
    positions = (
        "s = Shape(x)  n = Gather(s, 0)  r = Range(0, n, 1)  p = Gather(W9x4, r)  y = Add(x, p)"
    )
    for body in ("y = Softmax<axis=0>(x)", positions):
        result = optimized(exported("float[#,4] x", body, 1), input_shape=f"x:{size},4")
        feed = {"x": rand(3, 4)}
        assert_same(session(parse("float[3,4] x", body)).run(None, feed), session(result).run(None, feed))  # fmt: skip


def test_an_input_without_the_batch_is_shared():
    inputs, body = "float[#,4] x, float[#,2] z", "y = Concat<axis=1>(x, z)"
    found, report = checked(exported(inputs, body, 1), input_shape="x:batch,4")
    assert found == {"x": ["batch", 4], "z": [1, 2], "y": ["batch", 6]}
    assert any("all samples share these inputs" in note for note in report["notes"])
    with pytest.raises(InputError, match=r"reads 'z' .* give it to --input-shape"):
        optimized(exported(inputs, body, 2), input_shape="x:batch,4")
    with pytest.raises(InputError, match="only one batch"):
        optimized(exported(inputs, body, 2), input_shape=["x:batch,4", "z:batch2,2"])


@pytest.mark.parametrize(("shape", "size"), [("x:batch,4", "batch"), (["x:3,4", "z:3,4"], 3)])
def test_an_input_whose_batch_was_left_open_joins(shape, size):
    original = exported(
        "float[#,4] x, float[batch,4] z", "a = Add(x, z)  y = Reshape(a, [1, 2, 2])", 1
    )
    assert checked(original, input_shape=shape)[0]["y"] == [size, 2, 2]


def test_a_fixed_batch_that_is_not_the_first_axis():
    original = exported("float[5,#,6] x", HEADS, 2)
    assert checked(original, input_shape="x:5,batch,6", dim="batch=3")[0]["y"] == [5, 3, 6]


def test_cuts_and_slices_come_first():
    original = exported(
        "float[#,4] x", "a = Neg(x)  r = Reshape(a, [1, 2, 2])  y = Softmax<axis=0>(r)", 1
    )
    found, _ = checked(original, input_shape="x:batch,4", outputs="r", slice_output="r[:, -1]")
    assert found == {"x": ["batch", 4], "r": ["batch", 2]}
    found, _ = checked(original, input_shape="a:batch,4", inputs="a", outputs="r")
    assert found == {"a": ["batch", 4], "r": ["batch", 2, 2]}


def test_a_feed_has_the_new_batch():
    _, report = checked(exported("float[#,4] x", FOLDED, 2), input_shape="x:batch,4", feed={"x": rand(5, 4)})  # fmt: skip
    assert "on 1 given input, in batches of 5 " in report["verification"]["detail"]


@pytest.mark.parametrize(
    "body",
    [
        "t = Transpose<perm=[0,2,1]>(x)  y = Flatten(t)",
        "t = Transpose<perm=[0,2,1]>(x)  y = Flatten<axis=2>(t)",
        f"{SIZED}  c = Concat<axis=0>(n, [2], l, [3])  y = Reshape<allowzero=1>(x, c)",
        f"{SIZED}  c = Concat<axis=0>(n, l, [2, 3])  y = Reshape(x, c)",
    ],
)
def test_a_sequence_may_still_be_empty(body):
    original = exported("float[#,S,6] x", body, 1, 18 if "allowzero" in body else 11)
    (one,) = session(original).run(None, {"x": rand(1, 0, 6)})
    result = optimized(original, input_shape="x:batch,S,6")
    assert session(result).run(None, {"x": rand(3, 0, 6)})[0].shape == (
        3 * len(one),
        *one.shape[1:],
    )


@pytest.mark.parametrize("opset", [7, 11, 18])
@pytest.mark.parametrize(
    ("inputs", "body"),
    [
        ("float[#,6,S] x", "s = Gather(x, 0)  y = Reshape(s, [6, 0, 1])"),
        ("float[#,6,S] x", "s = Gather(x, 0)  y = Flatten(s)"),
        ("float[#,S,S] x", "s = Gather(x, 0)  y = Flatten(s)"),
        ("float[#,2,S,S] x", "t = Transpose<perm=[1,0,2,3]>(x)  y = Gather<axis=1>(t, 0)"),
        ("float[#,S,S] x", "s = Gather(x, 0)  h = Shape(s)  k = Tile(W1x1, h)  y = Concat<axis=0>(s, k)"),
    ],
)  # fmt: skip
def test_a_batch_moves_within_an_empty_tensor(inputs, body, opset):
    original = exported(inputs, body, 1, opset)
    (declared,) = shapes(original.graph.input).values()
    result = optimized(original, input_shape={"x": ["batch", *declared[1:]]})
    for length in (0, 2):
        x = rand(3, *[length if size == "S" else size for size in declared[1:]])
        (actual,) = session(result).run(None, {"x": x})
        runs = [session(original).run(None, {"x": sample[None]})[0] for sample in x]
        join = np.stack if actual.ndim > runs[0].ndim else np.concatenate
        np.testing.assert_array_equal(actual, join(runs), strict=True)


def test_a_long_chain_of_nodes_is_the_same_for_all_samples():
    chain = " ".join(f"c{i + 1} = Sin(c{i})" for i in range(400))
    body = f"s = Shape(x)  c0 = ConstantOfShape(s)  {chain}  y = Add(x, c400)"
    assert_batches("float[#,S] x", body, 2)


@pytest.mark.parametrize("size", [3, "rows"])
def test_a_baked_size_beside_a_dynamic_one_is_not_just_declared_anew(size):
    body = "r = Reshape(x, [1, 0, 2, 3])  y = "
    result = optimized(
        exported("float[1,S,6] x", body + "Softmax<axis=1>(r)", 1), input_shape=f"x:{size},S,6"
    )
    assert session(result).run(None, {"x": rand(3, 5, 6)})[0].shape == (3, 5, 2, 3)
    with pytest.raises(InputError, match="mixes the samples"):
        optimized(exported("float[1,S,6] x", body + "ReduceMax(r)", 1), input_shape=f"x:{size},S,6")


@pytest.mark.parametrize(
    ("body", "opset"),
    [
        ("y = Gemm(W1x3, W3x4, x)", 18),
        ("y = LayerNormalization(W1x4, x, x)", 18),
        ("y = RMSNormalization(W1x4, x)", 23),
        ("y = Sum(x, W1x4)", 7),
        ("c = Gather(x, 0)  y = Max(c, W4)", 7),
    ],
)
def test_an_operand_that_cannot_broadcast_is_repeated(body, opset):
    assert_batches("float[#,4] x", body, 1, opset)


def test_a_bound_cannot_differ_between_samples():
    with pytest.raises(InputError, match="Clip"):
        optimized(exported("float[#] x", "n = Neg(x)  y = Clip(x, n)", 1), input_shape="x:batch")


def test_a_sample_of_the_wrong_size_does_not_pass_for_several():
    original = exported("float[#,2,4,4] x", "r = Relu(x)  y = Reshape(r, [#, 32])", 1)
    result = session(optimized(original, input_shape="x:batch,2,H,W"))
    assert result.run(None, {"x": rand(3, 2, 4, 4)})[0].shape == (3, 32)
    with pytest.raises(Exception, match="cannot be reshaped"):
        result.run(None, {"x": rand(1, 2, 8, 4)})
