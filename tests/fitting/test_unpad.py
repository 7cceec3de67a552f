"""--unpad computes only the real tokens, and whatever padding they depend on."""

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import quantize_dynamic

import onnxopt
from onnxopt.fitting.unpad import flags
from tests.rules.harness import parse
from tests.support import optimized, plain_session, rand, session

pytestmark = pytest.mark.sampled(7)

INPUTS = "float[B,S,32] x, int64[B,S] mask"
ADDED = """m = Cast<to=1>(mask)  n = Sub(1.0, m)  o = Mul(n, -10000.0)  bias = Unsqueeze(o, [1, 2])
    masked = Add(scores, bias)"""
CHOSEN = """m = Equal(mask, 0)  n = Unsqueeze(m, [1, 2])  masked = Where(n, -1e30, scores)"""
# As transformers writes it, by indices into the flat mask, and causal.
GATHERED = """sizes = Shape(x)  b = Gather(sizes, 0)  s = Gather(sizes, 1)
    rows = Range(0, b, 1)  steps = Range(0, s, 1)  starts = Mul(rows, s)
    r = Unsqueeze(starts, [1, 2, 3])  places = Add(r, steps)
    m = Cast<to=9>(mask)  flat = Reshape(m, [-1])  seen = Gather(flat, places)
    column = Unsqueeze(steps, [1])  earlier = LessOrEqual(steps, column)  both = And(seen, earlier)
    bias = Where(both, 0.0, -3e38)  masked = Add(scores, bias)"""
UNMASKED = "masked = Identity(scores)"
MASKS = {
    "right": [[1, 1, 1, 1, 1, 1], [1, 1, 0, 0, 0, 0], [1, 0, 0, 0, 0, 0]],
    "left": [[1, 1, 1, 1, 1, 1], [0, 0, 0, 0, 1, 1], [0, 0, 0, 0, 0, 1]],
    "holes": [[1, 0, 1, 0, 0, 1], [0, 1, 0, 1, 1, 0]],
    "an empty row": [[1, 1, 1, 0, 0, 0], [0, 0, 0, 0, 0, 0]],
    "no token": [[0, 0, 0]],
    "no padding": [[1, 1, 1], [1, 1, 1]],
}


def layer(masking=ADDED, head="y = Identity(h)", inputs=INPUTS, opset=18):
    body = f"""
        e = MatMul(x, W32x32e)  q = MatMul(e, W32x32a)  k = MatMul(e, W32x32b)
        v = MatMul(e, W32x32c)
        q4 = Reshape(q, [0, 0, 2, 16])  qt = Transpose<perm=[0,2,1,3]>(q4)
        k4 = Reshape(k, [0, 0, 2, 16])  kt = Transpose<perm=[0,2,3,1]>(k4)
        v4 = Reshape(v, [0, 0, 2, 16])  vt = Transpose<perm=[0,2,1,3]>(v4)
        products = MatMul(qt, kt)  scores = Mul(products, 0.0002)  {masking}
        p = Softmax(masked)  a = MatMul(p, vt)  at = Transpose<perm=[0,2,1,3]>(a)
        merged = Reshape(at, [0, 0, 32])  g = MatMul(merged, W32x32d)  sum = Add(g, e)
        h = LayerNormalization(sum, W32)  {head}"""
    return parse(inputs, body, opset)


def feed_for(mask):
    mask = np.array(mask, np.int64)
    return {"x": rand(*mask.shape, 32), "mask": mask}


def unpadded(original, **options):
    """The result, with 0 at the padding of each output of three axes, and all else as it was."""
    result = optimized(original, unpad="mask", **options)
    before = session(original)
    for after in (session(result), plain_session(result)):
        for feed in map(feed_for, MASKS.values()):
            for expected, actual in zip(before.run(None, feed), after.run(None, feed), strict=True):
                if expected.ndim == 3:
                    expected = np.where(feed["mask"][..., None], expected, np.float32(0))
                np.testing.assert_allclose(actual, expected, 1e-3, 1e-3, strict=True)
    return result


def computed_tokens(result, mask):
    (rows,) = (node.output[0] for node in result.graph.node if node.op_type == "NonZero")
    return onnxopt.Runner(result).run([rows], feed_for(mask))[0].size


@pytest.mark.parametrize("masking", [ADDED, CHOSEN, GATHERED], ids=["add", "where", "gather"])
@pytest.mark.parametrize("opset", [None, 23])
def test_only_real_tokens_are_computed(masking, opset):
    result = unpadded(layer(masking), opset=opset)
    assert computed_tokens(result, MASKS["right"]) == 9
    assert computed_tokens(result, MASKS["left"]) == 9 + 2  # and the first of each sequence


@pytest.mark.parametrize(
    "head",
    [
        "y = Gather<axis=1>(h, 0)",
        "y = Gather<axis=1>(h, 0)  y2 = Identity(h)",
        "c = ReduceSum(mask, [1])  last = Sub(c, 1)  y = GatherND<batch_dims=1>(h, last)",
        "f = Cast<to=1>(mask)  w = Unsqueeze(f, [2])  z = Mul(h, w) "
        "y = ReduceSum<keepdims=0>(z, [1])",
        "f = Cast<to=1>(mask)  w = Unsqueeze(f, [1])  z = MatMul(w, h)  y = Squeeze(z, [1])",
        "f = Cast<to=9>(mask)  w = Unsqueeze(f, [2])  z = Where(w, h, -1e9) "
        "y = ReduceMax<keepdims=0>(z, [1])",
    ],
    ids=["first", "first and all", "last", "mean", "product", "max"],
)
def test_pooling_keeps_its_value_even_where_it_reads_padding(head):
    assert computed_tokens(unpadded(layer(head=head)), MASKS["right"]) == 9
    assert "not in more" not in str(
        onnxopt.optimize(layer(head=head), unpad="mask").report["notes"]
    )


@pytest.mark.parametrize(
    ("head", "op"),
    [
        ("y = ReduceMean<keepdims=0>(h, [1])", "ReduceMean"),
        (
            "t = Transpose<perm=[0,2,1]>(h)  c = Conv<pads=[1,1]>(t, W32x32x3) "
            "u = Transpose<perm=[0,2,1]>(c)  y = MatMul(u, W32x32f)",
            "Conv",
        ),
        ("m0 = ReduceMean(h, [0])  y = Sub(h, m0)", "ReduceMean"),
    ],
    ids=["mean", "convolution", "batch"],
)
def test_what_lets_padding_reach_real_positions_stays_dense_and_is_named(head, op):
    unpadded(original := layer(head=head))
    report = onnxopt.optimize(original, unpad="mask").report
    assert f"padding may reach real positions in {op}" in str(report["notes"] + report["warnings"])


def test_a_mask_too_weak_to_hide_the_padding_has_it_computed():
    result = unpadded(layer(ADDED.replace("-10000.0", "-5.0")))
    assert computed_tokens(result, MASKS["right"]) == 18


def test_a_nan_stays_in_its_own_sequence():
    feed = feed_for(MASKS["left"])
    feed["x"][0] = np.nan
    (found,) = session(optimized(layer(), unpad="mask")).run(None, feed)
    assert np.isnan(found).any(axis=(1, 2)).tolist() == [True, False, False]


def test_a_model_that_ignores_the_mask_gets_a_warning():
    result = onnxopt.optimize(layer(UNMASKED), unpad="mask")
    (warning,) = result.report["warnings"]
    assert warning.startswith("--unpad gains nothing: no attention")


def cached_layer(head="y = MatMul(a, W32x32c)"):
    body = f"""k = MatMul(x, W32x32a)  y2 = Concat<axis=1>(past, k)  q = MatMul(x, W32x32b)
        kt = Transpose<perm=[0,2,1]>(y2)  products = MatMul(q, kt)  scores = Mul(products, 0.001)
        {ADDED.replace("[1, 2]", "[1]")}  p = Softmax(masked)  a = MatMul(p, y2)  {head}"""
    return parse("float[B,S,32] x, float[B,P,32] past, int64[B,T] mask", body)


def test_the_past_of_a_cache_passes_through_and_its_new_padding_is_zero():
    original = cached_layer()
    mask = np.array([[0, 1, 1, 1, 0], [1, 0, 0, 1, 1]])
    feed = {"x": rand(2, 3, 32), "past": rand(2, 2, 32), "mask": mask}
    y, cache = session(original).run(None, feed)
    y[mask[:, 2:] == 0] = cache[:, 2:][mask[:, 2:] == 0] = 0
    found = session(optimized(original, unpad="mask")).run(None, feed)
    np.testing.assert_allclose(found[0], y, 1e-3, 1e-3)
    np.testing.assert_allclose(found[1], cache, 1e-3, 1e-3)


def test_the_report_of_a_decoder_is_for_new_tokens_that_are_half_padding():
    original, shapes = cached_layer("y = MatMul(a, W32x4096)"), ["x:1,131,32", "past:1,117,32"]
    counts = onnxopt.optimize(original, unpad="mask", check_shape=shapes).report["arithmetic"]
    assert 0.45 < counts["after"]["multiply_adds"] / counts["before"]["multiply_adds"] < 0.6


def test_a_dynamically_quantized_model_is_unpadded_and_checked_without_its_rounding(tmp_path):
    path = tmp_path / "int8.onnx"
    onnx.save(optimized(layer()), tmp_path / "float.onnx")
    quantize_dynamic(tmp_path / "float.onnx", path, extra_options={"MatMulConstBOnly": True})
    result = onnxopt.optimize(path, unpad="mask")
    assert "rounding of dynamic quantization" in result.report["verification"]["detail"]
    assert computed_tokens(result.model, MASKS["right"]) == 9


def test_the_check_finds_a_real_token_that_was_dropped(monkeypatch):
    def without_last(self):
        return self._graph.Pad(self._graph.Pad(real(self), pads=[0, 0, 0, -1]), pads=[0, 0, 0, 1])

    real = flags.Flags._real
    monkeypatch.setattr(flags.Flags, "_real", without_last)
    with pytest.raises(onnxopt.VerificationError, match="--unpad changes the results"):
        onnxopt.optimize(layer(), unpad="mask")


@pytest.mark.parametrize(
    ("original", "options", "message"),
    [
        (layer(), {"unpad": "masks"}, "did you mean 'mask'"),
        (layer(), {"unpad": "x"}, r"shape \[batch, length\]"),
        (layer(), {"unpad": "mask", "exact": True}, "--exact rules it out"),
        (layer(), {"unpad": "mask", "require_static": True}, "--require-static rules it out"),
        (layer(CHOSEN.replace("mask, 0", "mask, 1")), {"unpad": "mask"}, "0 at the padding"),
        (parse(INPUTS, "y = Tanh(x)", 10), {"unpad": "mask"}, "--opset 11"),
    ],
)
def test_a_mask_that_cannot_serve_is_refused(original, options, message):
    with pytest.raises(onnxopt.InputError, match=message):
        onnxopt.optimize(original, **options)


def test_the_report_names_the_flags_that_would_help():
    original = layer(head="y = MatMul(h, W32x4096)")
    notes = onnxopt.optimize(original, verify=False).report["notes"]
    assert [note.partition("--no-verify ")[2] for note in notes] == [
        "--unpad mask",
        "--slice-output 'y[:, -1:]'",
    ]
    flagged = onnxopt.optimize(original, verify=False, unpad="mask", slice_output="y[:, -1:]")
    assert not [note for note in flagged.report["notes"] if "onnxopt optimize" in note]


@pytest.mark.slow
def test_heads_are_found_when_a_reshape_takes_the_length_of_the_mask():
    """torch.export reads each size off any input that it knows to have it."""
    original = layer(
        "rows = Shape<end=1>(x)  steps = Shape<start=1>(mask) "
        "target = Concat<axis=0>(rows, steps, [-1, 16]) "
        "q5 = Reshape<allowzero=1>(q, target)  k5 = Reshape<allowzero=1>(k, target) "
        f'more = Einsum<equation="bqhd,bkhd->bhqk">(q5, k5)  small = Mul(more, 0.0002) '
        f"both = Add(scores, small)  {ADDED.replace('scores', 'both')}"
    )
    assert computed_tokens(unpadded(original), MASKS["right"]) == 9
    assert "not in more" not in str(onnxopt.optimize(original, unpad="mask").report["notes"])


def test_scores_may_be_picked_by_relative_position():
    """The sizes of the table are read off the queries, so they are made anew."""
    original = layer(
        "sizes = Shape(qt)  s = Gather(sizes, 2)  steps = Range(0, s, 1) "
        "column = Unsqueeze(steps, [1])  apart = Sub(column, steps)  near = Clip(apart, 0, 7) "
        "wanted = Shape(scores)  places = Expand(near, wanted)  table = MatMul(qt, W16x8) "
        "picked = GatherElements<axis=3>(table, places)  small = Mul(picked, 0.001) "
        f"both = Add(scores, small)  {ADDED.replace('scores', 'both')}"
    )
    assert computed_tokens(unpadded(original), MASKS["right"]) == 9
    assert "not in more" not in str(onnxopt.optimize(original, unpad="mask").report["notes"])


@pytest.mark.parametrize("same", ["Identity(v)", "Expand(v, each)"])
def test_the_nan_guard_of_a_fused_attention_reads_no_padding(same):
    body = f"""q = MatMul(x, W32x32a)  k = MatMul(x, W32x32b)  v = MatMul(x, W32x32c)
        {ADDED.partition("masked")[0]}  sizes = Shape<start=1, end=2>(x)
        square = Concat<axis=0>(sizes, sizes)  full = Expand(bias, square)
        a = Attention<q_num_heads=2, kv_num_heads=2, scale=0.001>(q, k, v, full)
        to = Shape(mask)  each = Concat<axis=0>(to, [1])  twin = {same}
        zeros = Sub(v, twin)  row = ReduceSum(zeros, [1])  bad = IsNaN(a)  y = Where(bad, row, a)"""
    result = onnxopt.optimize(parse(INPUTS, body, 23), unpad="mask")
    assert "not in more" not in str(result.report["notes"])
    assert computed_tokens(result.model, MASKS["right"]) == 9


def test_heads_may_be_merged_into_the_batch():
    """This is the form of torch.nn.MultiheadAttention, whose sequence comes first."""
    body = """t = Transpose<perm=[1,0,2]>(x)  e = MatMul(t, W32x32a)  h = Reshape(e, [6, -1, 16])
        q = Transpose<perm=[1,0,2]>(h)  k = Transpose<perm=[1,2,0]>(h)  products = MatMul(q, k)
        scores = Mul(products, 0.001)  m = Equal(mask, 0)  n = Where(m, -1e30, 0.0)
        n4 = Reshape(n, [0, 1, 1, 6])  each = Expand(n4, [1, 2, 1, 1])
        bias = Reshape(each, [-1, 1, 6])  masked = Add(scores, bias)  p = Softmax(masked)
        a = MatMul(p, q)  at = Transpose<perm=[1,0,2]>(a)  flat = Reshape(at, [-1, 32])
        g = MatMul(flat, W32x32b)  z = Reshape(g, [6, -1, 32])  y = Transpose<perm=[1,0,2]>(z)"""
    original = parse("float[B,6,32] x, int64[B,6] mask", body)
    result, feed = optimized(original, unpad="mask"), feed_for(MASKS["holes"])
    expected = session(original).run(None, feed)[0] * feed["mask"][..., None]
    np.testing.assert_allclose(session(result).run(None, feed)[0], expected, 1e-3, 1e-3)
    assert computed_tokens(result, MASKS["right"]) == 9


def test_the_weights_of_an_attention_may_be_sliced():
    head = "w = Slice(p, [0], [1], [2])  b = MatMul(w, vt)  y = Flatten(b)"
    result = unpadded(layer(head=head), skip="move_slices")
    assert computed_tokens(result, MASKS["right"]) == 9


def test_the_check_tries_a_sequence_without_a_real_token(monkeypatch):
    monkeypatch.setattr(flags.Flags, "_attended", lambda self, _: self._number(0))
    with pytest.raises(onnxopt.VerificationError, match="--unpad changes the results"):
        onnxopt.optimize(layer(CHOSEN, "y = Gather<axis=1>(h, 0)"), unpad="mask")


@pytest.mark.slow
def test_a_second_run_says_that_the_work_is_done():
    report = onnxopt.optimize(optimized(layer(), unpad="mask"), unpad="mask").report
    assert "already picks the real tokens" in str(report["warnings"])


def test_an_input_that_masks_no_attention_gets_a_warning():
    head = "f = Cast<to=1>(mask)  w = Unsqueeze(f, [2])  y = Add(h, w)"
    report = onnxopt.optimize(layer(UNMASKED, head), unpad="mask").report
    assert "no attention is masked by that input" in str(report["warnings"])


def test_no_gain_is_promised_where_the_model_appends_tokens_to_the_mask():
    masking = ADDED.replace(
        "m = Cast<to=1>(mask)", "l = Pad(mask, [0, 0, 0, 2], 1) m = Cast<to=1>(l)"
    )
    report = onnxopt.optimize(
        layer(masking, inputs="float[B,8,32] x, int64[B,6] mask"), unpad="mask"
    ).report
    assert "--unpad gains nothing" in str(report["warnings"])


@pytest.mark.parametrize("other", ["h", "z"], ids=["once", "squared"])
def test_pooling_by_attention_keeps_its_mask(other):
    """The masked scores and the weighted tokens have a row for each token, and yet stay dense."""
    head = f"""f = Cast<to=9>(mask)  real = Unsqueeze(f, [2])  s = MatMul(h, W32x1)
        t = Mul(s, 0.02)  u = Where(real, t, -1e9)  w = Softmax<axis=1>(u)  z = Mul(w, h)
        both = Mul(z, {other})  y = ReduceSum<keepdims=0>(both, [1])"""
    assert computed_tokens(unpadded(layer(head=head)), MASKS["right"]) == 9


def test_an_output_in_front_of_all_products_has_zeros_too():
    original = layer(head="y2 = Tanh(x)  y = Add(h, y2)")
    notes = onnxopt.optimize(original, unpad="mask").report["notes"]
    assert "padded positions are 0 in y, y2" in notes


@pytest.mark.parametrize("shape", [(3, 0), (0, 3), (0, 0)])
def test_an_empty_batch_keeps_its_shape(shape):
    body = """p = MatMul(x, W32x32)  m = Cast<to=1>(mask)  w = Unsqueeze(m, [2])  y = Mul(p, w)
        h = MatMul(p, W32x32a)  first = Slice(h, [0], [1], [1])  y2 = ReduceSum(first, [1])"""
    original, feed = parse(INPUTS, body), feed_for(np.zeros(shape))
    result = optimized(original, unpad="mask")
    assert "NonZero" in (node.op_type for node in result.graph.node)
    np.testing.assert_equal(session(result).run(None, feed), session(original).run(None, feed))


def test_the_rank_is_limited_afterwards():
    unpadded(layer(), max_rank=3)
