import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper

import onnxopt
from onnxopt import InputError, VerificationError
from onnxopt.ir.payload import CHUNK, Mapped, Memory, Transposed
from tests.properties import random_graphs
from tests.rules.harness import parse, typed
from tests.support import INF, NAN, interface, model, ops, optimized, rand, session, weights

X = "float[N,4] x"
HALF, FLOAT = TensorProto.FLOAT16, TensorProto.FLOAT


def converted(original, **options):
    result = onnxopt.optimize(original, float16=True, require_verified=True, **options)
    assert interface(result.model) == interface(original)
    assert [o.type.tensor_type.elem_type for o in result.model.graph.output] == [
        o.type.tensor_type.elem_type for o in original.graph.output
    ]
    onnx.checker.check_model(result.model, full_check=True)
    return result


def in_float32(result):
    """The ops, but for Cast, that still give float32."""
    graph = result.model.graph
    types = {i.name: i.type.tensor_type.elem_type for i in (*graph.value_info, *graph.output)}
    return [n.op_type for n in graph.node if types[n.output[0]] == FLOAT and n.op_type != "Cast"]


def test_keeping_matmul_keeps_the_gemm_that_it_has_become():
    original = typed(parse(X, "m = MatMul(x, W4x8)  a = Add(m, W8)  y = Relu(a)"))
    assert in_float32(converted(original)) == []
    assert "Gemm" in in_float32(converted(original, keep_float32="MatMul"))


def test_weights_and_arithmetic_are_converted_between_two_casts():
    result = converted(
        typed(parse(X, "m = MatMul(x, W4x8)  r = Relu(m)  n = MatMul(r, W8x3)  y = Add(n, W3)"))
    )
    assert (ops(result.model)["Cast"], in_float32(result)) == (2, [])
    assert {name: array.dtype for name, array in weights(result.model).items()} == dict.fromkeys(["W4x8", "W8x3", "W3"], np.float16)  # fmt: skip
    verdict = result.report["verification"]
    assert 1e-5 < verdict["relative_error"] < 5e-3
    assert f"the largest error is {verdict['error']:.2g}" in verdict["detail"]
    assert ops(converted(result.model).model) == ops(result.model)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("body", "kept"),
    [
        ("s = Pow(m, 2.0)  v = ReduceMean(s, [1])  e = Add(v, 1.0e-12)  r = Sqrt(e)  d = Div(m, r)  y = Tanh(d)", ["MatMul", "Pow", "ReduceMean", "Add", "Sqrt", "Div"]),
        ("e = Exp(m)  s = Add(e, 1.0)  l = Log(s)  y = Tanh(l)", ["Exp", "Add", "Log"]),
        ("a = Abs(m)  e = Add(a, 1.0e-9)  l = Log(e)  y = Tanh(l)", ["MatMul", "Abs", "Add", "Log"]),
        ("n = Size(x)  f = Cast<to=1>(n)  s = Sin(f)  y = Mul(m, s)", ["Sin"]),
        ("u = Unsqueeze(m, [0, 1])  y = Resize(u, , [1.0, 1.0, 1.0, 2.0])", []),
        ("t = Transpose(x)  y = Det(W2x2)  y2 = Concat<axis=0>(t, t)  y3 = Neg(m)", ["Transpose", "Concat"]),
        ("q = QuantizeLinear(m, 0.1)  d = DequantizeLinear(q, 0.1)  a = Neg(d)  y = Tanh(a)", ["MatMul", "DequantizeLinear", "Neg"]),
        ('i = Reshape([0], [1, 1])  y = ScatterND<reduction="add">(m, i, W1x4)', ["ScatterND"]),
        ("t = Tanh(m)  y = Div(t, 1000000.0)", ["MatMul", "Tanh", "Div"]),
        ("t = Tanh(m)  y = BatchNormalization(t, W4, W4, W4, [1.0e9, 1.0, 1.0, 1.0])", ["BatchNormalization"]),
        ("i = ArgMax(x)  j = Neg(i)  f = Cast<to=1>(j)  a = Mul(f, 0.3)  s = Sin(a)  y = Mul(m, s)", ["Mul", "Sin"]),
        ("g = com.microsoft.Gelu(m)  y = Identity(g)", ["MatMul", "Gelu"]),
    ],
)  # fmt: skip
def test_what_stays_in_float32(body, kept):
    original = typed(parse(X, f"m = MatMul(x, W4x4)  {body}", 16 if "Reduce" not in body else 18))
    assert in_float32(converted(original)) == kept


@pytest.mark.parametrize("name", ["Tanh", "squash", "t"])
def test_keep_float32_takes_an_op_a_node_or_a_tensor(name):
    original = typed(parse(X, "m = MatMul(x, W4x4)  [squash] t = Tanh(m)  y = MatMul(t, W4x2)"))
    assert in_float32(converted(original, keep_float32=name)) == ["Tanh"]


def test_nothing_is_converted_for_nothing():
    result = converted(
        typed(parse("float[N,4] x, bool[N,1] b", "f = Cast<to=1>(b)  y = Concat<axis=1>(x, f)"))
    )
    assert result.report["notes"] == ["--float16 found nothing that it could convert"]


def test_bad_options():
    original = typed(parse(X, "[copy] i = Identity(x)  [squash] y = Tanh(i)"))
    for options, message in [
        ({"float16": True, "keep_float32": "sqash"}, "did you mean 'squash'"),
        ({"keep_float32": "Tanh"}, "needs --float16"),
        ({"float16": True, "exact": True}, "--exact rules it out"),
    ]:
        with pytest.raises(InputError, match=message):
            optimized(original, **options)
    assert "optimized away" in converted(original, keep_float32="copy").report["notes"][0]


def test_a_feed_that_cannot_be_measured_is_refused_without_the_check():
    original = model("(int64[N] i) => (float[N,8] y) { y = Gather(w, i) }", w=rand(8, 8))
    with pytest.raises(InputError, match="cannot run on --feed"):
        optimized(original, float16=True, feed={"i": np.array([8])})


def test_too_large_an_error_is_refused_if_no_weight_can_be_converted():
    original = typed(parse(X, "m = MatMul(x, W4x4)  y = Tanh(m)"))
    with pytest.raises(VerificationError, match=r"--float16 changes the results.*every weight"):
        onnxopt.optimize(original, float16=True, rtol=1e-6)


def test_the_model_is_measured_again_once_a_rule_is_left_out(monkeypatch):
    culprits = iter(["recompose_attention", "--float16"])
    monkeypatch.setattr("onnxopt.optimizer.commit.find_culprit", lambda *_: next(culprits))
    body = """q = MatMul(x, W4x4)  k = Transpose<perm=[0,1,3,2]>(q)  s = MatMul(q, k)  p = Softmax(s)
        y = MatMul(p, q)"""
    original = typed(parse("float[1,2,3,4] x", body))
    with pytest.raises(VerificationError, match="--float16 changes the results"):
        onnxopt.optimize(original, float16=True, opset=23, rtol=1e-6)


@pytest.mark.slow
def test_rounding_counts_only_on_the_declared_shapes():
    body = """h = MatMul(x, W32x2000)  a = Shape<end=1>(x)  b = Shape(z)  d = Sub(a, b)  f = Cast<to=1>(d)
        gain = Mul(f, 300.0)  k = Mul(h, gain)  y = Tanh(k)  y2 = Neg(h)"""
    result = converted(typed(parse("float[N,32] x, float[N] z", body)))
    assert weights(result.model)["W32x2000"].dtype == np.float16
    original = typed(parse("float[N,32] x, float[N] z", body.replace("Sub", "Add")))
    with pytest.raises(VerificationError, match="--float16 changes the results"):
        converted(original, search_time=0)


def test_a_weight_keeps_its_notes():
    original = typed(parse(X, "m = MatMul(x, W4x4)  y = MatMul(m, W4x300)"))
    for tensor in original.graph.initializer:
        tensor.doc_string = f"about {tensor.name}"
        tensor.metadata_props.add(key="source", value=tensor.name)
        original.graph.value_info.add(name=tensor.name, doc_string="declared")
    graph = converted(original).model.graph
    assert {(t.data_type, t.doc_string, t.metadata_props[0].value) for t in graph.initializer} == {
        (HALF, f"about {name}", name) for name in ("W4x4", "W4x300")
    }
    assert {i.name for i in graph.value_info if i.doc_string} == {"W4x4", "W4x300"}


def test_a_cast_goes_on_the_devices_of_its_neighbour():
    original = typed(parse(X, "m = MatMul(x, W4x4)  y = Tanh(m)", 21))
    original.ir_version = 11
    original.configuration.add(name="two", num_devices=2)
    for stage, node in enumerate(original.graph.node):
        placed = node.device_configurations.add(configuration_id="two", pipeline_stage=stage)
        placed.sharding_spec.add(tensor_name=("x", "y")[stage], device=[0, 1])
    nodes = converted(original).model.graph.node
    assert [(n.op_type, n.device_configurations[0].pipeline_stage) for n in nodes] == [
        ("Cast", 0), ("MatMul", 0), ("Tanh", 1), ("Cast", 1)
    ]  # fmt: skip
    for node in nodes:
        sharded = {spec.tensor_name for spec in node.device_configurations[0].sharding_spec}
        names = {*node.input, *node.output}
        assert sharded == names if node.op_type == "Cast" else len(sharded & names) == 1


def test_an_opset_whose_cast_cannot_run_is_refused():
    original = model("g (float[2,4] x) => (float[2,4] y) { y = MatMul(x, w) }", 5, w=rand(4, 4))
    with pytest.raises(InputError, match="needs opset 6 or later"):
        optimized(original, float16=True)


def test_subgraphs_functions_and_odd_outputs():
    original = model(
        """g (float[N,4] x, bool c, float[4] bias) => (float[N,4] y, float[N,4] m, float[N,4] x, float[4,4] w, float[?] filled, float[N,4] z) {
            m = MatMul(x, w)  f = local.F(m)  size = Shape<end=1>(m)  filled = ConstantOfShape(size)  two = Constant<value_int = 2>()
            y = If(c) <then_branch = t () => (float[N,4] a) { a = MatMul(f, w) }, else_branch = e () => (float[N,4] b) { b = Add(x, bias) }>
            z = Loop(two, "", f) <body = l (int64 i, bool p, float[N,4] s) => (bool q, float[N,4] next) { q = Identity(p)  next = Add(s, m) }> }
        <domain: "local", opset_import: ["": 18]> F (i) => (o) { o = Tanh(i) }""",
        domains={"local": 1},
        w=rand(4, 4),
        bias=rand(4),
    )
    result = converted(original)
    assert sorted(array.dtype.name for array in weights(result.model).values() if array.ndim == 2) == ["float16", "float32"]  # fmt: skip
    assert "Tanh" not in in_float32(result)


def test_weights_are_converted_in_pieces():
    special = [INF, -INF, NAN, -65504, -0.0, 1e-10]
    matrix = rand(700, 1001)
    matrix.flat[: len(special)] = special
    wanted = matrix.astype("e")
    source = Memory(matrix.tobytes())
    for payload, array in ((source, wanted), (Transposed(source, 700, 1001), wanted.T)):
        half, data = (
            Mapped(payload, 4, 2, lambda x: x.view(np.float32).astype(np.float16)),
            array.tobytes(),
        )
        chunks = list(half.chunks())
        assert (b"".join(chunks), len(chunks[0])) == (data, CHUNK)
        assert half.read(3, 1000) == data[3:1003]


def test_a_large_weight_goes_through_files(tmp_path):
    table = rand(3000, 300)
    onnx.save(
        model("(int64[N] i) => (float[N,300] y) { y = Gather(t, i) }", t=table),
        tmp_path / "in.onnx",
    )
    onnxopt.optimize(tmp_path / "in.onnx", tmp_path / "out.onnx", float16=True, external_data=True)
    (tensor,) = onnx.load(tmp_path / "out.onnx").graph.initializer
    np.testing.assert_array_equal(numpy_helper.to_array(tensor), table.astype("e"), strict=True)


@pytest.mark.sampled(29)
@pytest.mark.parametrize("number", range(60))
def test_a_random_graph_still_loads_and_keeps_its_types(number):
    original = random_graphs.random_graph(number)
    result = optimized(original, float16=True)
    onnx.checker.check_model(result, full_check=True)
    assert [o.type for o in session(result).get_outputs()] == [
        o.type for o in session(original).get_outputs()
    ]


@pytest.mark.parametrize("scale", ["u = Identity(t)", "u = Mul(t, 0.3)"])
def test_a_transposed_batch_in_front_of_a_product_does_not_crash_onnxruntime(scale):
    body = f"""all = LSTM<hidden_size=2>(x, W1x8x4, W1x8x2)  h = Squeeze(all, [1])
        t = Transpose<perm=[1,0,2]>(h)  {scale}  y = MatMul(u, W2x5)"""
    result = converted(typed(parse("float[T,N,4] x", body)))
    assert in_float32(result) == ["Transpose"]


def test_reading_a_size_or_a_rank_order_is_no_reason_for_a_cast():
    body = "y = MatMul(x, W4x3)  y2 = Shape(z)  y3 = ArgMax(z)  y4 = Shape(x)"
    once = converted(typed(parse(f"{X}, float[M] z", body))).model
    assert ops(once)["Cast"] == 2
    assert optimized(once, float16=True) == once
