"""Activations, normalizations and rotary embeddings, in the forms that exporters write."""

from tests.rules.harness import Case, each

X = "float[N,M,8] x"
HEADS = "float[N,2,M,8] x, float[1,M,4] f"
GELU, TANH_GELU = "y = Gelu(x)", 'y = Gelu<approximate="tanh">(x)'
CUBIC = "p = Pow(x, 3.0)  q = Mul(p, {})  r = Add(x, q)  s = Mul(r, 0.7978845608)  t = Tanh(s)  a = Add(t, 1.0)  h = Mul(x, 0.5)  y = Mul(h, a)"
RELU6 = "a = Add(x, 3.0)  c = Clip(a, 0.0, 6.0)"
VARIANCE = "m = ReduceMean<axes=[-1]>(x)  d = Sub(x, m)  p = Pow(d, 2.0)  v = ReduceMean<axes=[-1]>(p)  e = Add(v, 0.01)  s = Sqrt(e)"
LAYER_NORM = "y = LayerNormalization<axis=-1, epsilon=0.01>(x, W, W)"
SQUARES = "p = Mul(x, x)  v = ReduceMean(p, [-1])  e = Add(v, 0.01)"
RMS_NORM = "y = RMSNormalization<axis=-1, epsilon=0.01>(x, W)"
TABLES = "g = Concat<axis=-1>(f, {})  c = Cos(g)  s = Sin(g)  cos = Unsqueeze(c, [{axis}])  sin = Unsqueeze(s, [{axis}])"
ROTATE = """a = Slice(x, [0], [4], [3])  b = Slice(x, [4], [END], [3])  n = Neg({})  r = Concat<axis=-1>(n, {})
    u = Mul(x, cos)  v = Mul(r, sin)  y = Add(u, v)"""
HALF_TABLES = "g = Concat<axis=-1>(f, f)  c = Cos(g)  s = Sin(g)  cu = Unsqueeze(c, [{0}])  su = Unsqueeze(s, [{0}])  ch = Slice(cu, [0], [4], [3])  sh = Slice(su, [0], [4], [3])  cos = Squeeze(ch, [{0}])  sin = Squeeze(sh, [{0}])"
KERAS = """r = Reshape(x, [1,-1,8,1])  m = ReduceMean(r, [0,2,3])  d = Sub(r, m)  q = ReduceSumSquare<keepdims=0>(d, [0,2,3])
    v = Div(q, {})  mean = Squeeze(m, [0,2,3])  n = Shape(q)  ones = Expand(1.0, n)  zeros = Expand(0.0, n)
    y = BatchNormalization<epsilon=0.001>(r, ones, zeros, mean, v)"""
PART = "a, b = Split<axis=3>(x, [4,4])  r = RotaryEmbedding(a, c, c)  y = Concat<axis=-1>({})"
NORMALIZE, ROTARY = "recompose_normalization", "recompose_rotary_embedding"

CASES = [
    Case("recompose_gelu", X, "d = Div(x, 1.4142135)  e = Erf(d)  a = Add(e, 1.0)  m = Mul(x, a)  y = Mul(m, 0.5)", GELU, 20),
    Case("recompose_gelu", X, "d = Mul(0.70710678, x)  e = Erf(d)  h = Mul(e, 0.5)  a = Add(0.5, h)  y = Mul(a, x)", GELU, 20),
    Case("recompose_gelu", X, CUBIC.format(0.044715), TANH_GELU, 20),
    Case(
        "recompose_gelu",
        X,
        "a = Mul(x, 0.7978845608)  b = Mul(x, 0.044715)  c = Mul(b, x)  d = Add(c, 1.0)  e = Mul(a, d)  t = Tanh(e)  f = Add(1.0, t)  g = Mul(f, 0.5)  y = Mul(x, g)",
        TANH_GELU,
        20,
    ),
    Case("recompose_gelu", X, CUBIC.format(0.044715), opset=19),
    Case("recompose_gelu", X, CUBIC.format(0.0447), opset=20),
    Case("recompose_gelu", "float[N] x, float[N] z", "d = Div(z, 1.4142135)  e = Erf(d)  a = Add(e, 1.0)  m = Mul(x, a)  y = Mul(m, 0.5)", opset=20),
    Case("recompose_gelu", "float x", "d = Div(x, 1.4142135)  e = Erf(d)  a = Add(e, [1.0])  m = Mul(x, a)  y = Mul(m, 0.5)", opset=20, fusions_hold=False),
    Case("recompose_hard_sigmoid", X, f"{RELU6}  y = Div(c, 6.0)", "y = HardSigmoid<alpha=0.16666667, beta=0.5>(x)"),
    Case("recompose_hard_sigmoid", X, "m = Mul(x, 0.2)  a = Add(m, 0.5)  y = Clip<min=0.0, max=1.0>(a)", "y = HardSigmoid<alpha=0.2, beta=0.5>(x)", 7),
    Case("recompose_hard_sigmoid", X, f"{RELU6}  m = Mul(x, c)  y = Div(m, 6.0)", "h = HardSigmoid<alpha=0.16666667, beta=0.5>(x)  y = Mul(x, h)", 12),
    Case("recompose_hard_sigmoid", X, f"{RELU6}  y = Div(c, 5.0)"),
    Case("recompose_hard_sigmoid", X, "a = Add(x, 3.0)  c = Clip(a, 1.0, 6.0)  y = Div(c, 6.0)"),
    Case("recompose_hard_swish", X, f"{RELU6}  m = Mul(c, x)  y = Mul(m, 0.16666667)", "y = HardSwish(x)", 14),
    Case("recompose_hard_swish", X, "h = HardSigmoid(x)  y = Mul(x, h)"),
    Case(NORMALIZE, X, f"{VARIANCE}  n = Div(d, s)  g = Mul(n, W8)  y = Add(g, W8a)", LAYER_NORM, 17),
    Case(NORMALIZE, X, f"{VARIANCE}  g = Mul(W8, d)  n = Div(g, s)  y = Add(n, W1x1x8)", LAYER_NORM, 17),
    Case(NORMALIZE, X, f"{VARIANCE}  r = Reciprocal(s)  g = Mul(r, W8)  a = Mul(x, g)  b = Mul(m, g)  c = Sub(W8a, b)  y = Add(a, c)", LAYER_NORM, 17),
    Case(NORMALIZE, X, f"{VARIANCE}  n = Div(d, s)  y = Mul(n, W1x1x1x8)", "n = LayerNormalization<axis=-1, epsilon=0.01>(x, W)  y = Mul(n, W)", 17),
    Case(NORMALIZE, X, f"{SQUARES}  s = Sqrt(e)  r = Div(1.0, s)  n = Mul(x, r)  y = Mul(W8, n)", RMS_NORM, 23),
    Case(NORMALIZE, X, f"{SQUARES}  r = Pow(e, -0.5)  y = Mul(r, x)", RMS_NORM, 23),
    Case(NORMALIZE, X, "p = Pow(x, 2.0)  t = ReduceSum(p, [2])  v = Div(t, 8.0)  e = Add(v, 0.01)  s = Sqrt(e)  y = Div(x, s)", RMS_NORM, 23),
    Case(NORMALIZE, X, f"{VARIANCE}  y = Div(d, s)", opset=16),
    Case(NORMALIZE, X, f"{VARIANCE}  y = Div(x, s)", opset=17),
    Case(NORMALIZE, X, f"{VARIANCE}  y = Div(s, d)", opset=17),
    Case(NORMALIZE, "float[N,8,8] x", f"{VARIANCE.replace('[-1]', '[1]')}  y = Div(d, s)", opset=17),
    Case(NORMALIZE, "float[8,8] x", f"{VARIANCE.replace('[-1]', '[-1], keepdims=0')}  y = Div(d, s)", opset=17),
    Case(NORMALIZE, X, "p = Pow(x, 2.0)  t = ReduceSum(p, [2])  v = Div(t, 7.0)  s = Sqrt(v)  y = Div(x, s)", opset=23),
    Case("batch_to_layer_normalization", X, KERAS.format(8.0), "r = Reshape(x, [1,-1,8,1])  y = LayerNormalization<axis=2, epsilon=0.001>(r, W)"),
    Case("batch_to_layer_normalization", X, KERAS.format(7.0)),
    Case("widen_rotary_embedding", "float[N,2,M,8] x, float[N,M,2] c", PART.format("r, b"), "y = RotaryEmbedding<rotary_embedding_dim=4>(x, c, c)", 23),
    Case("widen_rotary_embedding", "float[N,2,M,8] x, float[N,M,2] c", PART.format("b, r"), opset=23),
    Case("fold_into_normalization", X + ", float[8] g", f"{VARIANCE}  n = Div(d, s)  y = Mul(n, g)", "y = LayerNormalization<axis=-1, epsilon=0.01>(x, g)", 17),
    Case("fold_into_normalization", "float[N,8,8] x", "n = LayerNormalization(x, W8)  y = Add(n, W8x1)"),
    Case("fold_into_normalization", X, "n = RMSNormalization(x, W8)  y = Add(n, W8a)", opset=23),
    Case(
        ROTARY,
        HEADS.replace("[N", "[1"),
        TABLES.format("f", axis=1) + "  " + ROTATE.format("b", "a"),
        HALF_TABLES.format(1) + "  y = RotaryEmbedding(x, cos, sin)",
        23,
    ),
    Case(
        ROTARY,
        "float[1,M,2,8] x, float[1,M,4] f",
        TABLES.format("f", axis=2) + "  " + ROTATE.format("b", "a"),
        HALF_TABLES.format(2) + "  t = Reshape(x, [0,0,16])  r = RotaryEmbedding<num_heads=2>(t, cos, sin)  y = Reshape(r, [0,0,2,8])",
        23,
    ),
    Case(
        ROTARY,
        "float[N,2,M,8] x, float[M,4] c, float[M,4] s",
        """a, b = Split<axis=3, num_outputs=2>(x)  ac = Mul(a, c)  bs = Mul(b, s)  bc = Mul(c, b)  as = Mul(a, s)
        l = Sub(ac, bs)  r = Add(as, bc)  y = Concat<axis=3>(l, r)""",
        """n = Shape<start=0, end=1>(x)  m = Shape<start=2, end=3>(x)  size = Concat<axis=0>(n, m, [1])
        cu = Unsqueeze(c, [0])  su = Unsqueeze(s, [0])  cos = Expand(cu, size)  sin = Expand(su, size)  y = RotaryEmbedding(x, cos, sin)""",
        23,
    ),
    Case(ROTARY, HEADS + ", float[1,M,4] h", TABLES.format("h", axis=1) + "  " + ROTATE.format("b", "a"), opset=23),
    Case(ROTARY, HEADS, TABLES.format("f", axis=1) + "  " + ROTATE.format("a", "b"), opset=23),
]  # fmt: skip


@each(CASES)
def test_rule(case):
    case.check()
