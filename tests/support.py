"""Build models from ONNX's text syntax, and judge results without onnxopt's own check."""

import subprocess
import sys
import tempfile
from collections import Counter
from functools import lru_cache
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, numpy_helper

import onnxopt
from onnxopt.runner import partition
from onnxopt.testing import assert_same, feeds_for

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


def xs(*each):
    """One feed of a random `x` per shape."""
    return [{"x": rand(*shape, seed=99)} for shape in each]


def both_ways(**feed):
    """The same feed with the condition `c` true, then false."""
    return [{"c": np.array(value), **feed} for value in (True, False)]


def batch_norm_weights(channels):
    s, b, m, v = (rand(channels, seed=10 + k) for k in range(4))
    return {"s": s, "b": b, "m": m, "v": np.abs(v) + f32(0.5)}


def session(source, reuse=True):
    """Runs each node as written."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    options.enable_mem_reuse = reuse
    options.add_session_config_entry("session.disable_prepacking", "1")
    data = source.SerializeToString() if isinstance(source, onnx.ModelProto) else str(source)
    return onnxruntime.InferenceSession(data, options, providers=["CPUExecutionProvider"])


def plain_session(source):
    """As users load it, with onnxruntime's own optimizations."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    data = source.SerializeToString() if isinstance(source, onnx.ModelProto) else str(source)
    return onnxruntime.InferenceSession(data, options, providers=["CPUExecutionProvider"])


def fused(source, level="EXTENDED"):
    """The model that onnxruntime runs, after its own optimizations of that level."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(
        onnxruntime.GraphOptimizationLevel, f"ORT_ENABLE_{level}"
    )
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = str(Path(folder, "fused.onnx"))
        onnxruntime.InferenceSession(source.SerializeToString(), options, ["CPUExecutionProvider"])
        return onnx.load(options.optimized_model_filepath)


def cli(folder, *arguments, **options):
    """Run the command in a process of its own, and capture what it prints."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
    return subprocess.run([sys.executable, "-m", "onnxopt", *arguments], cwd=folder, **options)


def contents(folder):
    """The bytes of each file, at every depth."""
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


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


def shapes(infos):
    return {
        i.name: [d.dim_param or d.dim_value for d in i.type.tensor_type.shape.dim] for i in infos
    }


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
