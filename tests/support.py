"""Build models from ONNX's text syntax, and judge results without onnxopt's own check."""

from collections import Counter
from functools import lru_cache
from unittest import mock

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

import onnxopt
from onnxopt.runner import partition

I64_MAX, I64_MIN = 2**63 - 1, -(2**63)
NAN, INF = float("nan"), float("inf")


def model(text, opset=18, ir=10, domains=None, **initializers):
    """Parse a graph; keyword arguments (arrays or TensorProtos) become initializers."""
    imports = ", ".join(f'"{d}": {v}' for d, v in {"": opset, **(domains or {})}.items())
    name = "g " if text.lstrip().startswith("(") else ""
    parsed = onnx.parser.parse_model(f"<ir_version: {ir}, opset_import: [{imports}]> {name}{text}")
    for name, value in initializers.items():
        tensor = value if isinstance(value, TensorProto) else numpy_helper.from_array(value)
        parsed.graph.initializer.append(tensor)
        parsed.graph.initializer[-1].name = name
    return parsed


def f32(value):
    return np.array(value, np.float32)


def i64(value):
    return np.array(value, np.int64)


def rand(*shape, seed=0):
    return f32(np.random.default_rng([seed, *shape]).standard_normal(shape))


def xs(*shapes):
    """One feed of a random `x` per shape."""
    return [{"x": rand(*shape, seed=99)} for shape in shapes]


def both_ways(**feed):
    """The same feed with the condition `c` true, then false."""
    return [{"c": np.array(value), **feed} for value in (True, False)]


def batch_norm_weights(channels):
    s, b, m, v = (rand(channels, seed=10 + k) for k in range(4))
    return {"s": s, "b": b, "m": m, "v": np.abs(v) + f32(0.5)}


def session(source):
    """Runs each node as written."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    options.add_session_config_entry("session.disable_prepacking", "1")
    data = source.SerializeToString() if isinstance(source, onnx.ModelProto) else str(source)
    return onnxruntime.InferenceSession(data, options, providers=["CPUExecutionProvider"])


def plain_session(source):
    """As users load it, with onnxruntime's own optimizations."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    data = source.SerializeToString()
    return onnxruntime.InferenceSession(data, options, providers=["CPUExecutionProvider"])


@lru_cache(2)
def _loaded(data):
    return plain_session(onnx.load_from_string(data))


def run_plain(data, feed):
    """For a worker process, which is given the same two models by turns."""
    return _loaded(data).run(None, feed)


def runner(source, segment_nodes=400, **options):
    """With few nodes in a segment, even a small model's tensors pass between sessions."""
    with mock.patch.object(partition, "_SEGMENT_NODES", segment_nodes):
        return onnxopt.Runner(source, **{"threads": 1} | options)


def optimized(original, **options):
    """With the built-in check off, so that a wrong pass cannot hide behind it."""
    result = onnxopt.optimize(original, verify=False, **options)
    assert not [text for text in result.report["warnings"] if "shape rule" in text]
    return result.model


def graphs(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs(attribute.g)


def ops(result):
    """How often each op occurs, at every depth."""
    return Counter(node.op_type for graph in graphs(result.graph) for node in graph.node)


def weights(result):
    every = (tensor for graph in graphs(result.graph) for tensor in graph.initializer)
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in every}


def feeds_for(original, sizes=((2, 3, 5, 4), (1, 1, 1, 1), (4, 1, 2, 3))):
    """Random inputs; the named dims take each row of `sizes` in order of appearance."""
    stored = {tensor.name for tensor in original.graph.initializer}
    for row in sizes:
        random, named, feed = np.random.default_rng(row), {}, {}
        for info in (info for info in original.graph.input if info.name not in stored):
            tensor = info.type.tensor_type
            shape = [
                named.setdefault(dim.dim_param, row[len(named) % len(row)])
                if dim.dim_param
                else dim.dim_value
                for dim in tensor.shape.dim
            ]
            dtype = np.dtype(helper.tensor_dtype_to_np_dtype(tensor.elem_type))
            whole = random.integers(0, 2 if dtype.kind == "b" else 3, shape)
            draw = random.standard_normal(shape) if dtype.kind == "f" else whole
            feed[info.name] = np.asarray(draw).astype(dtype)
        yield feed


def untied_feeds(original):
    """Dims of one name differ: each in turn is 1 where the others are 3, and the reverse."""
    untied = onnx.ModelProto(graph=onnx.GraphProto(input=original.graph.input))
    untied.graph.initializer.extend(TensorProto(name=t.name) for t in original.graph.initializer)
    dims = [d for i in untied.graph.input for d in i.type.tensor_type.shape.dim if d.dim_param]
    for position, dim in enumerate(dims):
        dim.dim_param = f"d{position}"
    places = range(len(dims))
    return feeds_for(
        untied, [[a if i == k else b for i in places] for k in places for a, b in ((1, 3), (3, 1))]
    )


def assert_same(expected, actual, exact=False):
    if isinstance(expected, dict):
        assert list(expected) == list(actual)
        expected, actual = (np.array(list(mapping.values())) for mapping in (expected, actual))
    if isinstance(expected, list):
        for want, got in zip(expected, actual, strict=True):
            assert_same(want, got, exact)
        return
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind == "f" and not exact:
        tolerance = 1e-2 if expected.itemsize == 2 else 1e-4
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance / 10)
        return
    np.testing.assert_array_equal(actual, expected)
    if expected.dtype.kind == "f":
        zero = expected == 0
        np.testing.assert_array_equal(np.signbit(actual[zero]), np.signbit(expected[zero]))


def interface(subject):
    weight_names = {t.name for t in subject.graph.initializer} if subject.ir_version < 4 else ()
    inputs = [info for info in subject.graph.input if info.name not in weight_names]
    outputs = [(o.name, o.type.WhichOneof("value")) for o in subject.graph.output]
    return inputs, outputs


def assert_holds(original, feeds=None, *, exact=False, keeps=(), options=None, fusions_hold=True):
    """Optimize, and check all that every result must satisfy. Returns the result.

    The runner must agree on the original too, so every case here is also one of its tests.
    `fusions_hold` is false where onnxruntime's own, which the runner uses, change the result.
    """
    options, untouched = options or {}, original.SerializeToString()
    result = optimized(original, **options)
    assert original.SerializeToString() == untouched
    assert interface(result) == interface(original)
    for field in ("metadata_props", "doc_string", "domain", "model_version", "producer_name"):
        assert getattr(result, field) == getattr(original, field)
    if "max_growth" not in options:
        assert result.ByteSize() <= 2 * original.ByteSize() + 65536
    assert set(keeps) <= set(ops(result))
    onnx.checker.check_model(result, full_check=True)
    before, after = session(original), session(result)
    runners = [runner(original, segment_nodes=1), *([runner(original)] if fusions_hold else [])]
    for feed in feeds_for(original) if feeds is None else feeds:
        expected = before.run(None, feed)
        assert_same(expected, after.run(None, feed), exact)
        for each in runners:
            assert_same(expected, each.run(None, feed))
    assert optimized(result, **options) == result, "a second run changed the model"
    return result


def only(original, *names, feeds=None, **options):
    """The result of the named passes alone, which must not change a bit of the outputs."""
    return assert_holds(original, feeds, exact=True, options={"only": names, **options})
