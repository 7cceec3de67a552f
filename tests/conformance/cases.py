"""ONNX's node cases, in a form that onnxruntime loads and can be fed."""

import warnings
from dataclasses import dataclass
from functools import cache
from itertools import count

import numpy as np
import onnx
from onnx import TensorProto, defs, numpy_helper

from onnxopt.common.errors import RunError
from onnxopt.runtime.session import Session
from tests.support import graphs, model


@dataclass
class Case:
    name: str
    model: onnx.ModelProto
    feed: dict
    expected: list
    rtol: float
    atol: float


def all_cases():
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings(action="ignore"):  # some cases overflow on purpose
        found = load_model_tests(kind="node")
    for case in found:
        subject = _stamped_down(case.model)
        for inputs, outputs in case.data_sets:
            names = (info.name for info in subject.graph.input)
            feed = dict(zip(names, map(_plain, inputs), strict=True))
            name = case.name.removeprefix("test_")
            yield Case(name, subject, feed, _plain(list(outputs)), case.rtol, case.atol)


def run(subject, feed):
    """Each node as written. Unlike a bare session, this takes the dtypes that numpy lacks."""
    names = [info.name for info in subject.graph.output]
    return Session(subject.SerializeToString(), literal=True).run(names, feed)


def with_constants(case):
    """The model with its tensor inputs as initializers, and what is left to feed."""
    subject, feed = onnx.ModelProto(), dict(case.feed)
    subject.CopyFrom(case.model)
    subject.ir_version = max(subject.ir_version, 4)  # before it, initializers had to be inputs
    del subject.graph.input[:]
    for info in case.model.graph.input:
        if info.type.HasField("tensor_type"):
            tensor = numpy_helper.from_array(feed.pop(info.name), info.name)
            subject.graph.initializer.append(tensor)
        else:
            subject.graph.input.append(info)
    return subject, feed


def assert_close(expected, actual, rtol, atol):
    if expected is None:
        assert actual is None
    elif isinstance(expected, list):
        assert isinstance(actual, list)
        assert len(actual) == len(expected)
        for want, got in zip(expected, actual, strict=True):
            assert_close(want, got, rtol, atol)
    else:
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if "float" in expected.dtype.name:
            if expected.dtype.name == "bfloat16":  # two units in the last place, as ONNX allows
                rtol = max(rtol, 2**-6)
            wide = actual.astype(np.float64), expected.astype(np.float64)
            np.testing.assert_allclose(*wide, rtol=rtol, atol=atol)
        else:
            np.testing.assert_array_equal(actual, expected)


def _plain(value):
    if value is None:
        return None
    if isinstance(value, list):
        return [_plain(item) for item in value]
    array = numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value)
    return array.astype(object) if array.dtype.kind == "U" else array


@cache
def _newest():
    """The highest opset and IR version that the installed onnxruntime loads."""

    def loads(opset, ir):
        try:
            Session(model("(float x) => (float y) { y = Neg(x) }", opset, ir).SerializeToString())
        except RunError:
            return False
        return True

    return (
        next(opset for opset in count(defs.onnx_opset_version(), -1) if loads(opset, 10)),
        next(ir for ir in count(onnx.IR_VERSION, -1) if loads(18, ir)),
    )


def _stamped_down(original):
    """Cases carry the newest versions, which onnxruntime takes up only some months later."""
    subject, (opset, ir) = onnx.ModelProto(), _newest()
    subject.CopyFrom(original)
    subject.ir_version = min(subject.ir_version, ir)
    nodes = [node for graph in graphs(subject.graph) for node in graph.node if not node.domain]
    for entry in subject.opset_import:
        too_new = not entry.domain and entry.version > opset
        if too_new and all(_is_unchanged(node, opset, entry.version) for node in nodes):
            entry.version = opset
    return subject


def _is_unchanged(node, old, new):
    """Apart from new dtypes and ranks, which onnxruntime refuses by itself."""
    if not defs.has(node.op_type, old):
        return False
    before, after = (defs.get_schema(node.op_type, opset) for opset in (old, new))
    # onnxruntime may ignore a mode that it doesn't know. A schema lists them only in prose.
    return _signature(before) == _signature(after) and all(
        a.s.decode() in before.attributes[a.name].description for a in node.attribute if a.s
    )


def _signature(schema):
    defaults = {name: attribute.default_value for name, attribute in schema.attributes.items()}
    return [p.name for p in schema.inputs], [p.name for p in schema.outputs], defaults
