import ctypes
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest

from benchmarks.run_memory import run_mebibytes
from onnxopt.ir.tensor import onnx_dtype
from tests.jagged.cases import (
    DTYPES,
    FORMS,
    assert_same_bits,
    build,
    noise,
    random_case,
    reference,
    small_case,
    with_totals,
)  # fmt: skip

pytestmark = pytest.mark.sampled(5)

BY_HAND = {
    "1d": ([4, 3, 3], [6, 7, 8, 9, 0, 1, 2, 3, 4, 5]),
    "2d": ([[0, 4], [1, 2], [3, 0]], [6, 7, 8, 9, 0, 1, 2, 3, 4, 5]),
    "variable": ([0, 4, 1, 2, 3, 0], [6, 7, 8, 9, 0, 1, 2, 3, 4, 5]),
    "select": ([[2, 1], [0, 3], [4, 0]], [1, 2, 0, 3, 4, 5, 6, 7, 8, 9]),
}


@pytest.mark.parametrize("form", FORMS)
def test_an_example_worked_out_by_hand(engine, form):
    lengths, values = BY_HAND[form]
    for results in (engine.run(small_case(form)), reference(small_case(form))):
        assert [r.tolist() for r in results] == [lengths, values, [v / 2 for v in values]]


@pytest.mark.sampled(19)
def test_random_cases_match_numpy(engine, seed):
    case = random_case(seed)
    assert_same_bits(engine.run(case), reference(case))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("form", ["variable", "select"])
def test_every_dtype_as_values_and_as_weights(engine, form, dtype):
    random = np.random.default_rng(0)
    case = small_case(
        form, values=noise(random, (10,), dtype), weights=noise(random, (10, 3), dtype)
    )
    assert_same_bits(engine.run(case), reference(case))


@pytest.mark.parametrize(
    "name", ["bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
)
def test_dtypes_that_numpy_lacks(engine, name):
    dtype, random = np.dtype(getattr(ml_dtypes, name)), np.random.default_rng(0)
    case = small_case("2d", values=noise(random, (10,), dtype), weights=noise(random, (10,), dtype))
    model = build(case, opset=21)
    if engine.name == "body" and "float8" in name:  # Gather does not take them
        with pytest.raises(Exception, match="float8"):
            engine.session(model)
        return
    wrap = onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type
    feed = {
        key: wrap(array.view(f"u{array.itemsize}"), onnx_dtype(array.dtype))
        for key, array in case.items()
    }
    found = engine.session(model).run_with_ort_values(None, feed)
    for value, wanted in zip(found, reference(case), strict=True):
        assert ctypes.string_at(value.data_ptr(), wanted.nbytes) == wanted.tobytes()


@pytest.mark.parametrize("opset", [11, 12, 13, 17, 19, 21, 24])
@pytest.mark.parametrize("form", FORMS)
def test_a_model_with_bodies_is_valid_and_runs_everywhere(engine, form, opset):
    case = with_totals(small_case(form))
    model = build(case, opset)
    onnx.checker.check_model(model, full_check=True)
    assert_same_bits(engine.session(model).run(None, case), reference(case))


def test_the_kernel_wins_over_the_body(kernel):
    case = small_case("2d", permute=[0, 3])
    with pytest.raises(Exception, match=r"JaggedPermute: permute\[1\] is 3"):
        kernel.session(build(case)).run(None, case)


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_work_that_spans_many_tasks(engine, form):
    """Enough lengths, segments and bytes for each step of the CPU's kernel to be split."""
    random = np.random.default_rng(1)
    shape = {"2d": (7, 20_000), "select": (2, 70_000)}.get(form, (140_000,))
    lengths = random.integers(0, 5, shape, np.int32)
    lengths.flat[[5, 70_001]] = 1_700_001
    case = {"lengths": lengths, "values": noise(random, (lengths.sum(),), "int32")}
    if form == "variable":
        case["batch_sizes"] = np.array([0, 32_768, 0, 0, 100_000, 1, 7_231, 0])
    choices = shape[1] if form == "select" else len(case.get("batch_sizes", lengths))
    case["indices" if form == "select" else "permute"] = random.permutation(choices)
    assert_same_bits(engine.run(case), reference(case))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")
@pytest.mark.parametrize("indices", ["permute", "indices"])
def test_a_body_takes_two_integers_for_each_row_however_skewed_the_lists(indices):
    lengths = np.ones((64, 64), int)
    lengths[3, 5] = 2**21
    case = {indices: np.arange(64)[::-1], "lengths": lengths, "values": np.arange(lengths.sum())}
    assert run_mebibytes(build(case), case) < 2 * 16 + 8


def test_one_session_serves_several_threads(engine):
    cases = [
        small_case("2d", permute=np.random.default_rng(i).integers(0, 3, i)) for i in range(16)
    ]
    loaded = engine.session(build(cases[0]))
    with ThreadPoolExecutor(4) as pool:
        for case, found in zip(cases, pool.map(lambda c: loaded.run(None, c), cases), strict=True):
            assert_same_bits(found, reference(case))


@pytest.mark.slow
def test_a_total_past_int32(kernel):
    if os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 8 << 30:
        pytest.skip("needs 8 GiB of memory")
    size, repeats = (1 << 24) + 3, 129
    values = noise(np.random.default_rng(0), (size + 2,), "uint8")
    case = {
        "permute": np.int32([1] * repeats + [0]),
        "lengths": np.int32([2, size]),
        "values": values,
    }
    lengths, found = kernel.run(case)
    assert lengths.tolist() == [size] * repeats + [2]
    assert len(found) == size * repeats + 2 > 2**31
    assert all(np.array_equal(row, values[2:]) for row in found[:-2].reshape(repeats, size))
    assert found[-2:].tolist() == values[:2].tolist()


def test_sums_of_int32_lengths_pass_int32(kernel):
    """Rows of no width make room for them."""
    most = 2**31 - 1
    case = {
        "permute": np.int32([1, 1]),
        "lengths": np.int32([[1, 0], [most, most]]),
        "values": np.empty((2 * most + 1, 0), np.float32),
    }
    assert kernel.run(case)[1].shape == (4 * most, 0)


def test_sources_past_int32(cpu_kernel):
    """The long list is never read, so its zeros take no memory."""
    random = np.random.default_rng(0)
    short = random.integers(0, 50, 200)
    tail = noise(random, (short.sum(),), "uint8")
    values = np.zeros(2**31 + len(tail), np.uint8)
    values[2**31 :] = tail
    order = random.permutation(len(short))
    found = cpu_kernel.run({"permute": order + 1, "lengths": np.r_[2**31, short], "values": values})
    assert_same_bits(found, reference({"permute": order, "lengths": short, "values": tail}))


@pytest.mark.parametrize("mean", [3, 15, 30, 70, 200, 3000])
def test_lists_of_every_width_that_the_cpu_moves_at_once(cpu_kernel, mean):
    """Single bytes give every alignment, and a few tasks' worth makes their shares meet."""
    random = np.random.default_rng(mean)
    lengths = random.geometric(1 / (mean + 1), 1_000_000 // (mean + 16)) - 1
    case = {
        "permute": random.permutation(len(lengths)),
        "lengths": lengths,
        "values": noise(random, (lengths.sum(),), "uint8"),
    }
    assert_same_bits(cpu_kernel.run(case), reference(case))
