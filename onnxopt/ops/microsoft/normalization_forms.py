"""Write onnxruntime's normalizations and Gelus as exporters do, which runtimes recognize."""

import math

from onnx import TensorProto

from onnxopt.ops.forms import Body, expands
from onnxopt.ops.microsoft.quantized_forms import dequantized

_EPSILON = 1e-12


def _divided_by_rms(
    body: Body, x: str, axes: list[int], epsilon: float, dtype: int = TensorProto.FLOAT
) -> tuple[str, str]:
    """Return x divided by the root of its mean square, and that root."""
    two, floor = (body.constant(number, dtype) for number in (2.0, epsilon))
    root = body.Sqrt(body.Add(body.ReduceMean(body.Pow(x, two), axes=axes), floor))
    return body.Div(x, root), root


def _layer_norm(body: Body, x: str, gamma: str, beta: str, epsilon: float) -> str:
    """Normalize the last axis. All operands are float32."""
    centred = body.Sub(x, body.ReduceMean(x, axes=[-1]))
    y, _ = _divided_by_rms(body, centred, [-1], epsilon)
    return body.plus(body.Mul(y, gamma), beta)


@expands("SimplifiedLayerNormalization", stash_type=1)
def simplified(
    body: Body, x: str, scale: str, *, axis: int = -1, epsilon: float = 1e-5
) -> list[str]:
    wide = body.wide_dtype(x)
    axes = list(range(axis if axis < 0 else axis - body.rank(x), 0))
    y, root = _divided_by_rms(body, body.Cast(x, to=wide), axes, epsilon, wide)
    y = body.Mul(body.Cast(y, to=body.dtype(scale)), scale)
    return [y, body.floats(body.Reciprocal(root))]


# The kernels of the next two leave their second and third results unwritten.
@expands("com.microsoft::SkipLayerNormalization")
def skip_layer_norm(
    body: Body,
    x: str,
    skip: str,
    gamma: str,
    beta: str = "",
    bias: str = "",
    *,
    epsilon: float = _EPSILON,
) -> list[str]:
    total, dtype = body.plus(*map(body.floats, (x, skip, bias))), body.dtype(x)
    y = _layer_norm(body, total, body.floats(gamma), body.floats(beta), epsilon)
    return [body.Cast(y, to=dtype), "", "", body.Cast(total, to=dtype)]


@expands("com.microsoft::SkipSimplifiedLayerNormalization")
def skip_simplified(
    body: Body, x: str, skip: str, gamma: str, bias: str = "", *, epsilon: float = _EPSILON
) -> list[str]:
    total, dtype = body.plus(*map(body.floats, (x, skip, bias))), body.dtype(x)
    y, _ = _divided_by_rms(body, total, [-1], epsilon)
    return [body.Mul(body.Cast(y, to=dtype), gamma), "", "", body.Cast(total, to=dtype)]


def _looked_up(
    body: Body, tables: list[str], words: str, positions: str, segments: str
) -> list[str]:
    """Return the rows of the tables of words, positions and segments, with "" for an absent one."""
    ids = words, positions or body.indices(body.size(words, 1)), segments
    return [each and body.Gather(table, each) for table, each in zip(tables, ids, strict=True)]


def _lengths(body: Body, ids: str, mask: str) -> str:
    """Return the number of ones in each row of the mask, or zeros without a mask."""
    zero, one = (body.constant(number, TensorProto.INT32) for number in (0, 1))
    if not mask:
        return body.Expand(zero, body.size(ids))
    return body.ReduceSum(
        body.Cast(body.Equal(mask, one), to=TensorProto.INT32), axes=[1], keepdims=0
    )


@expands("com.microsoft::EmbedLayerNormalization")
def embed_layer_norm(
    body: Body,
    ids: str,
    segment_ids: str,
    words: str,
    positions: str,
    segments: str,
    gamma: str,
    beta: str,
    mask: str = "",
    position_ids: str = "",
    *,
    epsilon: float = _EPSILON,
    mask_index_type: int = 1,  # which says only whether the second result is there
) -> list[str]:
    rows = _looked_up(body, [words, positions, segments], ids, position_ids, segment_ids)
    total, dtype = body.plus(*map(body.floats, rows)), body.dtype(words)
    y = _layer_norm(body, total, body.floats(gamma), body.floats(beta), epsilon)
    return [body.Cast(y, to=dtype), _lengths(body, ids, mask), body.Cast(total, to=dtype)]


@expands("com.microsoft::QEmbedLayerNormalization")
def quantized_embed_layer_norm(
    body: Body, ids: str, segment_ids: str, *operands: str, epsilon: float = _EPSILON
) -> list[str]:
    """The operands are three tables, gamma, beta and the mask, then five scales and zero points."""
    parts = *_looked_up(body, list(operands[:3]), ids, "", segment_ids), *operands[3:5]
    triples = zip(parts, operands[6:11], operands[11:], strict=True)
    *rows, gamma, beta = (x and dequantized(body, x, scale, zero) for x, scale, zero in triples)
    return [
        _layer_norm(body, body.plus(*rows), gamma, beta, epsilon),
        _lengths(body, ids, operands[5]),
    ]


def _gated(body: Body, x: str, curve: str, dtype: int) -> str:
    """Return x (1 + curve) / 2, halved first so that it cannot overflow."""
    half, one = (body.constant(number, dtype) for number in (0.5, 1.0))
    return body.Mul(body.Mul(x, half), body.Add(curve, one))


@expands("com.microsoft::Gelu", "com.microsoft::BiasGelu")
def gelu(body: Body, x: str, bias: str = "") -> str:
    dtype, x = body.dtype(x), body.plus(x, bias)
    return _gated(body, x, body.Erf(body.Div(x, body.constant(math.sqrt(2), dtype))), dtype)


@expands("com.microsoft::FastGelu")
def fast_gelu(body: Body, x: str, bias: str = "") -> str:
    dtype, x = body.dtype(x), body.plus(x, bias)
    three, weight, slope = (
        body.constant(n, dtype) for n in (3.0, 0.044715, math.sqrt(2 / math.pi))
    )
    cubic = body.Add(x, body.Mul(body.Pow(x, three), weight))
    return _gated(body, x, body.Tanh(body.Mul(cubic, slope)), dtype)


@expands("com.microsoft::QuickGelu")
def quick_gelu(body: Body, x: str, *, alpha: float = 1.702) -> str:
    return body.Mul(x, body.Sigmoid(body.Mul(x, body.constant(alpha, body.dtype(x)))))
