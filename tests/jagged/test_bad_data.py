import ctypes
import re

import numpy as np
import pytest
from onnx import parser

from tests.jagged.cases import assert_same_bits, build, reference, small_case
from tests.support import I64_MAX

# The form, what is changed, and the messages of a kernel and of a body.
IN_THE_DATA = [
    ("1d", {"permute": [0, 3, 1]}, r"permute\[1\] is 3, out of range for 3 keys", "out of range"),
    ("2d", {"permute": [-1]}, r"permute\[0\] is -1, out of range", "out of range"),
    ("2d", {"permute": [2**32]}, "is 4294967296, out of range", "out of range"),
    ("variable", {"permute": [0, 0, 3]}, r"permute\[2\] is 3", "out of range"),
    ("select", {"indices": [0, 2]}, r"indices\[1\] is 2, out of range for 2 samples", "out of range"),
    ("select", {"indices": [-2]}, r"indices\[0\] is -2", "out of range"),
    ("1d", {"lengths": [7, -1, 4]}, r"lengths\[1\] is -1, which is negative", "lengths is negative"),
    ("2d", {"lengths": [[1, 2], [4, -1], [0, 4]], "permute": [0]}, r"lengths\[3\] is -1", "lengths is negative"),
    ("2d", {"lengths": np.int32([[1, 2], [4, -1], [0, 4]])}, r"lengths\[3\] is -1", "lengths is negative"),
    ("1d", {"lengths": [3, 3, 5]}, "lengths sum to 11, but there are 10 values", "do not sum"),
    ("select", {"lengths": [[1, 2], [3, 0], [0, 3]]}, "lengths sum to 9, but there are 10", "do not sum"),
    ("1d", {"lengths": [I64_MAX, I64_MAX, 12]}, "sum of lengths overflows", "do not sum"),
    ("2d", {"lengths": [[2**62] * 4 + [10]], "permute": [0]}, "sum of lengths overflows", "do not sum"),
    ("variable", {"batch_sizes": [1, 3, 3]}, "batch_sizes sum to 7, but there are 6 lengths", "do not sum"),
    ("variable", {"batch_sizes": [8, -4, 2]}, r"batch_sizes\[1\] is -4", "batch_sizes is negative"),
    ("variable", {"batch_sizes": [I64_MAX, I64_MAX, 8]}, "sum of batch_sizes overflows", "do not sum"),
    ("2d", {"total": 11}, "total is 11, but the output has 10 values", "total is wrong"),
    ("select", {"total": 9}, "total is 9, but the output has 10 values", "total is wrong"),
    ("variable", {"total_samples": 5}, "total_samples is 5, but the output has 6 lengths", "total_samples is wrong"),
]  # fmt: skip
# A kernel sees these without reading the device's memory.
IN_THE_SHAPES = [
    ("2d", {"total": -1}, "total is -1, which is negative", "total is wrong"),
    ("2d", {"total": [10, 10]}, "total must be one number", "Reshape"),
    ("2d", {"total": 2**62}, "overflows|total is 4611686018427387904", "total is wrong"),
    ("2d", {"weights": np.zeros(9)}, "weights must be as long as values", "as long as values"),
    ("2d", {"permute": [[0, 1]]}, r"permute must be 1-D, but has shape \[1, 2\]", "wrong rank"),
    ("2d", {"lengths": [[[10]]], "permute": [0]}, "lengths must be 1-D or 2-D", "wrong rank"),
    ("select", {"lengths": [3, 3, 4]}, "lengths must be 2-D", "wrong rank|Gather"),
    ("variable", {"lengths": [[1, 2, 3], [0, 0, 4]]}, "lengths must be 1-D where", "wrong rank"),
    ("1d", {"values": 1, "weights": None}, "values must be at least 1-D", "Gather"),
]


@pytest.mark.parametrize("sized", [False, True])
@pytest.mark.parametrize(("form", "changes", "from_kernel", "from_body"), IN_THE_DATA)
def test_bad_data_is_named_or_marked(engine, form, changes, from_kernel, from_body, sized, capfd):
    totals = {"total": 10, "total_samples": 6 if form == "variable" else None} if sized else {}
    case = small_case(form, **totals | changes)
    if engine.marks_faults(case):
        lengths, values, weights = engine.run(case)
        assert len(values) == len(weights) == case["total"]
        assert (lengths == -1).all() and not (values.any() or weights.any())
        ctypes.CDLL(None).fflush(None)
        (warning,) = capfd.readouterr().out.splitlines()
        changed = "an index" if "out of range" in from_body else next(iter(changes))
        assert re.match(rf"onnxopt: (JaggedPermute|KeyedJaggedIndexSelect): {changed} ", warning)
        return
    with pytest.raises(Exception, match=from_kernel if engine.library else from_body):
        engine.run(case)


def test_a_bag_fails_on_the_lengths_of_a_permute_that_did_not_wait(kernel):
    model = parser.parse_model("""
        <ir_version: 10, opset_import: ["": 18, "ai.onnxopt": 1]>
        pooled (int64[P] permute, int64[K] lengths, int64[N] values, int64 total, float[R,D] table) => (float[P,D] y)
            <int64 axis = {0}, int64[1] zero = {0}> {
            sizes, ids = ai.onnxopt.JaggedPermute(permute, lengths, values, "", "", total)
            ends = CumSum(sizes, axis)
            offsets = Concat<axis=0>(zero, ends)
            y = ai.onnxopt.EmbeddingBag(table, ids, offsets)
        }""")
    feed = small_case("1d", weights=None, total=10, table=np.ones((10, 1), np.float32))
    loaded = kernel.session(model)
    with pytest.raises(Exception, match=r"lengths sum to 11|offsets\[1\] is -1"):
        loaded.run(None, feed | {"lengths": np.array([3, 3, 5])})
    assert loaded.run(None, feed)[0].tolist() == [[4], [3], [3]]


@pytest.mark.parametrize(("form", "changes", "from_kernel", "from_body"), IN_THE_SHAPES)
def test_bad_shapes_are_named(engine, form, changes, from_kernel, from_body):
    with pytest.raises(Exception, match=from_kernel if engine.library else from_body):
        engine.run(small_case(form, **changes), ranks=False)


def test_an_index_is_checked_even_without_keys(engine):
    case = small_case(
        "select", lengths=np.zeros((0, 2), int), values=np.zeros(0), weights=None, indices=[2]
    )
    with pytest.raises(Exception, match="out of range"):
        engine.run(case)


def test_an_output_too_long_for_int64_is_refused(kernel):
    case = small_case(
        "1d", permute=[0] * 4, lengths=[2**61], values=np.empty((2**61, 0), np.uint8), weights=None
    )
    with pytest.raises(Exception, match="number of output values overflows"):
        kernel.run(case)


def test_strings_are_refused(cpu_kernel):
    with pytest.raises(Exception, match="values must have a dtype of a fixed number of bytes"):
        cpu_kernel.run(small_case("1d", values=np.array(list("abcdefghij"), object)))


def test_a_weights_output_needs_its_input(kernel):
    case = small_case("2d")
    model = build(case, bodies=False)
    del model.graph.node[0].input[3]
    with pytest.raises(Exception, match="weights output, but no such input"):
        kernel.session(model).run(None, case)


def test_a_session_goes_on_after_an_error(engine):
    case = small_case("variable")
    loaded = engine.session(build(case))
    with pytest.raises(Exception, match="out of range"):
        loaded.run(None, case | {"permute": np.array([9])})
    assert_same_bits(loaded.run(None, case), reference(case))
