"""A damaged file is read as protobuf reads it, or refused with one of our own errors."""

from contextlib import suppress
from functools import cache

import numpy as np
import pytest
from google.protobuf.message import DecodeError, Message
from hypothesis import given
from hypothesis import strategies as st
from onnx import ModelProto, TensorProto, helper, numpy_helper

import onnxopt
from onnxopt.ir.payload import Vault
from onnxopt.storage import wire
from onnxopt.storage.reader import read_model, read_skeleton
from tests.properties.effort import effort
from tests.properties.random_graphs import random_graph
from tests.support import i64, model, rand

TYPED_FIELDS = ("float_data", "double_data", "int32_data", "int64_data", "uint64_data")
TEXT = """
(float[n, 16] x, bool c) => (float[n, 16] y, float[?] z, string[?] t) {
    k = Constant<value = float[1] {0}>()
    m = MatMul(x, raw)
    a = Add(m, small)
    b = If(c) <
        then_branch = yes () => (float[n, 16] p) { p = MatMul(a, inner) },
        else_branch = no () => (float[n, 16] q) { j = Constant<value = float[1] {0}>() q = MatMul(a, j) }
    >
    d = local.Scale<by = 2.0>(b)
    w = Transpose<perm = [1, 0]>(typed)
    e = MatMul(d, w)
    y = MatMul(e, k)
    f = Cast<to = 1>(doubles)
    g = Gather(f, integers)
    z = Reshape(g, flat)
    t = Identity(strings)
}
<domain: "local", opset_import: ["": 18]>
Scale <by> (u) => (v) { s = Constant<value_float: float = @by>() v = Mul(u, s) }
"""


def every_kind_of_tensor():
    """On either side of 1 KiB, raw and typed, in initializers, attributes and subgraphs."""
    subject = model(
        TEXT,
        domains={"local": 1},
        raw=rand(16, 16),
        small=rand(16),
        flat=i64([-1]),
        typed=helper.make_tensor("", TensorProto.FLOAT, [16, 16], rand(256)),
        doubles=helper.make_tensor("", TensorProto.DOUBLE, [128], rand(128)),
        integers=helper.make_tensor("", TensorProto.INT64, [2, 64], -1 - np.arange(128)),
        strings=np.array(["text" * 100] * 3, object),
    )
    yes, no = (attribute.g for attribute in subject.graph.node[3].attribute)
    yes.initializer.append(numpy_helper.from_array(rand(16, 16, seed=1), "inner"))
    for seed, graph in enumerate((subject.graph, no), 2):
        graph.node[0].attribute[0].t.CopyFrom(numpy_helper.from_array(rand(16, 16, seed=seed)))
    return subject


@cache
def sound(index):
    return (random_graph(index) if index else every_kind_of_tensor()).SerializeToString()


def spans(data, start=0, end=None, message=ModelProto.DESCRIPTOR, around=()):
    """For each field at every depth: its place, and the places of the fields that hold it."""
    for number, _, *place in wire.fields(data, start, len(data) if end is None else end):
        yield (*around, (number, *place))
        if inner := message.fields_by_number[number].message_type:
            yield from spans(data, *place[1:], inner, (*around, (number, *place)))


@cache
def paths(index):
    return list(spans(sound(index)))


def spliced(data, path, new):
    """With the last field of `path` replaced, and the lengths around it put right."""
    _, start, _, end = path[-1]
    for number, head, content, stop in reversed(path[:-1]):
        new = b"".join(wire.field(number, [data[content:start], new, data[end:stop]]))
        start, end = head, stop
    return data[:start] + new + data[end:]


def damage(index, random):
    """Aimed at the fields, since blind damage lands in weights or breaks the outermost length."""
    data, path = sound(index), random.choice(paths(index))
    number, head, content, stop = path[-1]
    old, form = data[head:stop], random.randrange(10)
    if form == 0:
        return data[: random.choice([head, content, random.randrange(len(data))])]
    if form <= 2:
        changed = bytearray(data)
        for _ in range(random.choice([1, 1, 2, 4])):
            _, head, content, stop = random.choice(paths(index))[-1]
            at = random.randrange(head, min(stop, content + 8))
            flipped = data[at] ^ 1 << random.randrange(8)
            changed[at] = random.choice([flipped, flipped, 0, 0x80, 0xFF, random.randrange(256)])
        return bytes(changed)
    if form == 3:
        return spliced(data, path, random.choice([b"", old * 2]))
    if form == 4:  # the same content as another field
        return spliced(data, path, bytes([random.randrange(1, 16) << 3 | old[0] & 7]) + old[1:])
    if form == 5:
        return spliced(data, path, old + random.randbytes(random.randint(1, 4)))
    if form == 6:
        return spliced(data, path, old[: random.randrange(len(old))])
    if old[0] & 7 == 0:
        numbers = [bytes([random.randrange(30)]), b"\xff" * 9 + b"\x01", b"\x80" * 5 + b"\x01"]
        return spliced(data, path, data[head:content] + random.choice(numbers))
    # Another field's content; that of a like one still parses, and so reaches the passes.
    alike = [p[-1] for p in paths(index) if [f[0] for f in p[-2:]] == [f[0] for f in path[-2:]]]
    _, other, content, stop = random.choice(alike)
    empty = b"".join(wire.field(number, []))
    return spliced(data, path, random.choice([data[other:stop], old + data[other:stop], empty]))


DAMAGED = st.builds(damage, st.just(0) | st.integers(1, 40), st.randoms(use_true_random=True))


def tensors(message):
    if isinstance(message, TensorProto):
        yield message
        return
    for member, value in message.ListFields():
        if member.message_type is not None:
            for inner in [value] if isinstance(value, Message) else value:
                yield from tensors(inner)


def assert_read_as_protobuf_does(path):
    """A tensor that was left in the file comes back as raw data, whichever field held it."""
    vault = Vault()
    skeleton, _ = read_skeleton(path, vault)
    try:
        expected = ModelProto.FromString(path.read_bytes())
    except DecodeError:
        pytest.fail("a file that protobuf refuses was read")
    for ours, theirs in zip(tensors(skeleton), tensors(expected), strict=True):
        if ours.raw_data.startswith(Vault.MARK):
            ours.raw_data = b"".join(vault.redeem(ours.raw_data).chunks())
            if not theirs.raw_data:
                theirs.raw_data = raw_form(theirs)
            for name in (*TYPED_FIELDS, "data_location"):  # beside raw data, these mean nothing
                theirs.ClearField(name)
    assert skeleton == expected


def raw_form(tensor):
    """Data that does not fit its type is refused only later, by `read_model`."""
    try:
        return numpy_helper.to_array(tensor).tobytes()
    except (ValueError, TypeError, KeyError):
        return np.array(tensor.float_data, "f4").tobytes() + np.array(tensor.double_data).tobytes()


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("damaged") / "model.onnx"


@pytest.mark.parametrize("index", [0, 1])
def test_the_sound_files_are_read_and_optimized(path, index):
    path.write_bytes(sound(index))
    assert_read_as_protobuf_does(path)
    assert onnxopt.optimize(path).report["verification"]["verdict"] == "agree"


@pytest.mark.slow
@effort(8)
@given(data=DAMAGED)
def test_the_scanner_agrees_with_protobuf_or_refuses(path, data):
    path.write_bytes(data)
    with suppress(onnxopt.InputError):
        assert_read_as_protobuf_does(path)
        read_model(path)


@pytest.mark.slow
@effort(8)
@given(data=DAMAGED)
def test_optimize_works_or_raises_one_of_our_errors(path, data):
    path.write_bytes(data)
    with suppress(onnxopt.OnnxoptError):
        assert onnxopt.optimize(path, verify=False).model.HasField("graph")


@pytest.mark.parametrize("inline", [False, True])
def test_each_field_in_turn_starting_with_a_byte_that_is_not_utf8(path, inline):
    """Protobuf hands out such a string as bytes, and refuses to take those back."""
    data = sound(0)
    for *_, (_, _, content, stop) in paths(0):
        if content < stop:
            path.write_bytes(data[:content] + b"\xff" + data[content + 1 :])
            with suppress(onnxopt.OnnxoptError):
                onnxopt.optimize(path, verify=False, inline_functions=inline)
