import numpy as np
import pytest
from onnx import helper, numpy_helper

import onnxopt
from onnxopt.ir import Tensor, tensor_index
from onnxopt.ir.payload import Memory, Payload, Vault
from tests.support import (
    NAN,
    assert_holds,
    both_ways,
    f32,
    i64,
    model,
    only,
    ops,
    optimized,
    rand,
    session,
    weights,
)


@pytest.mark.parametrize(
    ("attribute", "array"),
    [
        ("value_float = 2.5", f32(2.5)),
        ("value_floats = [1.0, -0.0]", f32([1, -0.0])),
        ("value_int = -3", i64(-3)),
        ("value_ints = [4, 5]", i64([4, 5])),
        ('value_string = "a"', np.array("a", object)),
        ('value_strings = ["a", "b"]', np.array(["a", "b"], object)),
        ("value = float[2] {1, 2}", f32([1, 2])),
    ],
)
def test_each_form_of_constant_pools_with_an_initializer(attribute, array):
    kind = {"f": "float", "i": "int64", "O": "string"}[array.dtype.kind]
    original = model(
        f"""(bool c) => ({kind}{"[2]" * array.ndim} y) {{ k = Constant<{attribute}>()  y = Where(c, k, w) }}""",
        w=array,
    )
    result = only(original, "pool_constants", feeds=both_ways())
    assert ops(result) == {"Where": 1}
    assert list(weights(result)) == ["w"]


@pytest.mark.parametrize(("size", "stays"), [(4, False), (100_000, True)])
def test_a_sparse_constant_is_made_dense_only_if_small(size, stays):
    original = model(f"(float[1] x) => (float[{size}] y) {{ y = Add(x, k) }}")
    parts = map(numpy_helper.from_array, (f32([5, 7]), i64([1, 3])), ("k", "at"))
    sparse = helper.make_sparse_tensor(*parts, [size])
    original.graph.node.insert(0, helper.make_node("Constant", [], ["k"], sparse_value=sparse))
    assert ops(only(original, "pool_constants"))["Constant"] == stays


def test_equal_nans_pool():
    text = "(float[2] x) => (float[2] a, float[2] b) { a = Add(x, p)  b = Mul(x, q) }"
    assert len(weights(only(model(text, p=f32([NAN, 1]), q=f32([NAN, 1])), "pool_constants"))) == 1


@pytest.mark.parametrize("ir", [3, 10])
def test_constants_of_sibling_branches_pool_in_the_graph_around_them(ir):
    original = model(
        """(bool c, float[2] x) => (float[2] y) { y = If(c) <
        then_branch = t () => (float[2] r) { k = Constant<value = float[2] {2, 3}>()  r = Mul(x, k) },
        else_branch = e () => (float[2] r) { j = Constant<value = float[2] {2, 3}>()  k = Sin(x)  r = Add(k, j) }> }""",
        opset=8,
        ir=ir,
    )
    result = only(original, "pool_constants", feeds=both_ways(x=rand(2)))
    assert len(result.graph.initializer) == len(weights(result)) == 1


TIED = """(int64[N] ids) => (float[N,{rows}] y) {{
    e = Gather(table, ids)  t = Tanh(e)  y = MatMul(t, head) }}"""


@pytest.mark.parametrize("shape", [(300, 40), (64, 64)])
def test_a_transposed_copy_is_derived_from_the_embedding(shape):
    table = rand(*shape)
    original = model(TIED.format(rows=shape[0]), head=table.T, table=table)
    result = only(original, "tie_transposed_weights", "fold_constants")
    assert list(weights(result)) == ["table"]
    assert [list(n.output) for n in result.graph.node if n.op_type == "Transpose"] == [["head"]]


def test_a_transposed_copy_with_one_other_element_stays():
    table = rand(300, 40)
    head = table.T.copy()
    head[39, 298] = np.nextafter(head[39, 298], f32(9))
    original = model(TIED.format(rows=300), head=head, table=table)
    assert len(weights(only(original, "tie_transposed_weights"))) == 2


def test_a_symmetric_matrix_is_not_derived_from_itself():
    table = rand(64, 64) + rand(64, 64).T
    original = model(TIED.format(rows=64), head=table, table=table)
    result = only(original, "pool_constants", "tie_transposed_weights")
    assert len(weights(result)) == 1
    assert "Transpose" not in ops(result)


class Counted(Payload):
    def __init__(self, data):
        self.inner, self.size, self.bytes_read = Memory(data), len(data), 0

    def read(self, offset, length):
        self.bytes_read += length
        return self.inner.read(offset, length)


def counted(arrays):
    return [Tensor(1, array.shape, Counted(array.tobytes())) for array in arrays]


def test_tensors_are_read_no_further_than_it_takes_to_tell_them_apart():
    alone, first, second = tensors = counted([rand(9000), rand(8000), rand(8000, seed=1)])
    known = tensor_index.TensorIndex()
    assert [known.first_equal(tensor) for tensor in tensors] == tensors
    assert alone.payload.bytes_read == 0
    assert max(first.payload.bytes_read, second.payload.bytes_read) < 100


def test_tensors_with_equal_samples_are_not_compared_pair_by_pair():
    tensors = counted(np.eye(300, 2000, dtype=np.float32))
    known = tensor_index.TensorIndex()
    assert [known.first_equal(tensor) for tensor in tensors] == tensors
    assert max(tensor.payload.bytes_read for tensor in tensors) < 3 * 8000


def test_equal_bytes_decide_when_every_hash_collides(monkeypatch):
    monkeypatch.setattr(tensor_index, "_sample", lambda _: b"")
    monkeypatch.setattr(tensor_index, "digest", lambda _: 0)
    tensors = [Tensor.from_array(rand(999, seed=seed), Vault()) for seed in (0, 1, 2, 1, 0)]
    known = tensor_index.TensorIndex()
    assert [tensors.index(known.first_equal(tensor)) for tensor in tensors] == [0, 1, 2, 1, 0]


def test_constants_that_decide_a_shape_stay_where_onnx_can_read_them():
    resize = 'e{0} = Constant<value = float[0] {{}}>()  s{0} = Constant<value_ints = [1, 1, 4, 4]>()  {0} = Resize<mode = "{1}">(x, , e{0}, s{0})'
    original = model(
        f"""(bool c, float[1,1,2,2] x) => (float[1,1,4,4] y) {{ {resize.format("z", "nearest")}
        y = If(c) <then_branch = a () => (float[1,1,4,4] p) {{ {resize.format("p", "linear")} }},
                   else_branch = b () => (float[1,1,4,4] q) {{ q = Neg(z) }}> }}"""
    )
    assert len(weights(only(original, "pool_constants", feeds=both_ways(x=rand(1, 1, 2, 2))))) == 4


def test_quantized_weights_are_not_tied():
    table = (rand(128, 96) * 9).astype(np.int8)
    text = "(float s) => (float[128,96] a, float[96,128] b) { a = DequantizeLinear(w, s)  b = DequantizeLinear(v, s) }"
    assert len(weights(only(model(text, w=table, v=table.T), "tie_transposed_weights"))) == 2


HEAD = """(int64[B,S] ids) => (float[?,?,?] y) {{
    e = Gather(table, ids)  t = Tanh(e)  {weight}  y = MatMul(t, w) }}"""
TOKENS = [{"ids": np.ones(shape, np.int64)} for shape in ((2, 3), (1, 1), (0, 3), (2, 0))]


@pytest.mark.slow
@pytest.mark.parametrize("weight", ["w = Identity(head)", "w = Transpose(table)"])
def test_a_large_tied_embedding_is_read_without_a_transpose(weight):
    table = rand(8192, 32)
    original = model(HEAD.format(weight=weight), table=table, head=table.T)
    result = assert_holds(original, TOKENS)
    assert [name for name, array in weights(result).items() if array.size > 8] == ["table"]
    assert (ops(result)["Gemm"], ops(result)["Transpose"]) == (1, 0)
    halved = onnxopt.optimize(original, float16=True, require_verified=True).model
    assert [array.dtype for array in weights(halved).values() if array.size > 8] == [np.float16]


def test_before_opset_14_a_tied_embedding_keeps_its_transpose_for_empty_sequences():
    original = model(HEAD.format(weight="w = Transpose(table)"), opset=13, table=rand(8192, 32))
    assert "Gemm" not in ops(assert_holds(original, TOKENS))


def test_a_slice_moves_in_front_of_a_tied_embedding_before_its_rows_are_merged():
    text = """(float[B,S,32] x, int64[3] sizes, int64[N] ids) => (float[?,?,?] y, float[N,32] e) {
        e = Gather(table, ids)  t = Reshape(x, sizes)  w = Transpose(table)  y = MatMul(t, w) }"""
    result = optimized(model(text, table=rand(8192, 32)), slice_output="y[:, -1:]")
    order = [node.op_type for node in result.graph.node]
    assert order.index("Slice") < order.index("Gemm")


def test_a_slice_also_moves_in_front_of_a_tied_embedding_that_is_a_gemm_already():
    text = """(float[B,S,32] x, float[B,S,32] z, int64[N] ids) => (float[?,?,?] y, float[N,32] e) {
        e = Gather(table, ids)  a = Add(x, z)  steps = Shape<start=1, end=2>(x)
        sizes = Concat<axis=0>(any, steps, width)  t = Reshape(a, sizes)
        w = Transpose(table)  y = MatMul(t, w) }"""
    original = model(text, table=rand(8192, 32), any=i64([-1]), width=i64([32]))
    result = optimized(optimized(original), slice_output="y[:, -1:]")
    order = [node.op_type for node in result.graph.node]
    assert order.index("Slice") < order.index("Gemm")
    feed = {"x": rand(2, 5, 32), "z": rand(1, 5, 32), "ids": i64([0])}
    whole, part = (session(each).run(["y"], feed)[0] for each in (original, result))
    np.testing.assert_allclose(part, whole[:, -1:], 1e-4, 1e-4, strict=True)
