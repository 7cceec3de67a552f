import ctypes
import platform
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

import onnxopt
from benchmarks.run_memory import run_mebibytes
from tests.jagged.bag_cases import (
    KINDS,
    LENGTHS,
    assert_same_numbers,
    bags,
    build,
    load,
    pool,
    reference,
    small_bags,
)
from tests.support import I64_MAX, assert_same

pytestmark = pytest.mark.sampled(5)

EVERY_KIND = pytest.mark.parametrize(("mode", "weighted"), KINDS)
EVERY_DTYPE = pytest.mark.parametrize("dtype", [np.float32, np.float16])
I64_MIN = -I64_MAX - 1


@pytest.mark.parametrize(
    ("mode", "changes", "wanted"),
    [
        ("sum", {}, [[6, -8], [0, 0], [13, -16]]),
        ("sum", {"weights": np.float32([2, 1, 0, -1, 3])}, [[7, -10], [0, 0], [6, -8]]),
        ("mean", {"offsets": [0, 2, 2, 4]}, [[3, -4], [0, 0], [5, -6]]),
        ("max", {}, [[5, -2], [0, 0], [7, -4]]),
    ],
)
def test_an_example_worked_out_by_hand(engine, mode, changes, wanted):
    case = small_bags(**changes)
    assert_same_numbers(pool(engine, case, mode=mode), np.float32(wanted))
    assert_same_numbers(reference(case, mode), np.float32(wanted))


@EVERY_KIND
@EVERY_DTYPE
def test_widths_around_every_vector_and_panel(engine, mode, weighted, dtype):
    run = load(engine, bags([], 1, dtype, weighted), mode=mode)
    for width in [*range(1, 10), 15, 16, 17, 24, 31, 40, 48, 50, 64, 65, 121, 128, 129, 256, 301]:
        case = bags([3, 0, 1, 41, 7], width, dtype, weighted, seed=width)
        assert_same_numbers(run(case), reference(case, mode))


@EVERY_DTYPE
@pytest.mark.parametrize("indices", [np.int32, np.int64])
@pytest.mark.parametrize("offsets", [np.int32, np.int64])
def test_every_combination_of_dtypes(engine, dtype, indices, offsets):
    case = bags([40, 0, 9], 16, dtype, weighted=True)
    case |= {"indices": case["indices"].astype(indices), "offsets": case["offsets"].astype(offsets)}
    assert_same_numbers(pool(engine, case), reference(case))


@EVERY_KIND
@EVERY_DTYPE
def test_many_short_bags_and_a_few_long_ones(engine, mode, weighted, dtype):
    """Enough for several tasks on the CPU, and for pieces of two sizes on the GPU."""
    lengths = np.random.default_rng(0).integers(0, 4, 1200)
    lengths[[0, 5, 6, 700, -1]] = 255, 256, 257, 40_001, 1000
    case = bags(lengths, 8, dtype, weighted)
    assert_same_numbers(pool(engine, case, mode=mode), reference(case, mode))


@EVERY_KIND
@pytest.mark.parametrize("strict", [True, False])
def test_empty_things(engine, mode, weighted, strict):
    run = load(engine, bags([], 1, weighted=weighted), mode=mode, strict=strict)
    for lengths, rows, width in [
        ([], 5, 4),
        ([], 0, 0),
        ([0, 0], 5, 9),
        ([0], 0, 4),
        ([2, 0], 5, 0),
    ]:
        case = bags(lengths, width, weighted=weighted, rows=rows)
        assert_same_numbers(run(case), np.zeros((len(lengths), width), np.float32))


@EVERY_KIND
@EVERY_DTYPE
def test_nan_and_infinity_stay_in_their_bag_and_column(engine, mode, weighted, dtype):
    run = load(engine, bags([], 1, dtype, weighted), mode=mode)
    lists = [[0, 4, 5], [4, 0, 5], [4, 5, 0], [4, 5], [], [1, 4], [2], [2, 4], [1, 2], [0, 1], [5]]
    lists += [[4] * 300 + [0] + [5] * 300, [2] * 300]
    for width in (3, 5, 19):
        case = bags(map(len, lists), width, dtype, weighted)
        case["indices"] = np.int64([index for bag in lists for index in bag])
        case["table"][:3, ::2] = [[np.nan], [np.inf], [-np.inf]]
        assert_same_numbers(run(case), reference(case, mode))


@EVERY_DTYPE
@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_sums_start_from_positive_zero(engine, mode, dtype):
    case = small_bags(table=np.full((4, 9), -0.0, dtype), offsets=[0, 1, 1, 5])
    assert_same_numbers(pool(engine, case, mode=mode), np.zeros((3, 9), dtype))


@pytest.mark.parametrize("width", [1, 4, 16])
@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_float16_is_rounded_once(engine, mode, width):
    """In float16 the ones would be lost, and the sum of the second bag overflows."""
    table = np.float16([[2048], [1], [60000], [6e-8]]).repeat(width, 1)
    case = small_bags(table=table, indices=[0, 1, 1, 1, 1, 2, 2, 3, 3, 3], offsets=[0, 5, 7, 10])
    wanted = {"sum": [2052, np.inf, 1.8e-7], "mean": [410.5, 60000, 6e-8]}[mode]
    assert_same_numbers(pool(engine, case, mode=mode), np.float16(wanted)[:, None].repeat(width, 1))


@EVERY_KIND
@pytest.mark.parametrize("strict", [True, False])
def test_what_lies_outside_every_bag_is_not_looked_at(engine, mode, weighted, strict):
    case = bags([30, 4, 0, 300, 50], 8, weighted=weighted)
    case["offsets"] = case["offsets"][1:-1]
    for outside in (slice(30), slice(-50, None)):
        case["indices"][outside] = I64_MAX
        if weighted:
            case["weights"][outside] = np.nan
    assert_same_numbers(pool(engine, case, mode=mode, strict=strict), reference(case, mode))


def test_without_a_bag_nothing_is_checked(engine):
    assert pool(engine, small_bags(indices=[99], offsets=[-7])).shape == (0, 2)


@EVERY_KIND
def test_loose_offsets_and_indices_are_read_as_slice_and_gather_read_them(engine, mode, weighted):
    case = bags([700], 12, weighted=weighted)
    case["indices"][::2] -= 50
    run = load(engine, case, mode=mode, strict=False)
    for offsets in [
        [0, -1, 700, 701],
        [5, 2, 9, 9, -695, 3],
        [I64_MIN, I64_MAX, I64_MIN, -701, 1],
        [0, 3 * 10**9, 5, 2**31, -3 * 10**9, 9] * 3,
        [0, 700] * 8,  # more pieces than the GPU sets room aside for
        np.random.default_rng(0).integers(-800, 800, 40),
    ]:
        case["offsets"] = np.int64(offsets)
        assert_same_numbers(run(case), reference(case, mode))


# What is changed, whether the op is strict, and a kernel's message.
IN_THE_DATA = [
    ({"indices": [0, 4, 3, 9, 1]}, True, r"indices\[1\] is 4, out of range for 4 rows"),
    ({"indices": [0, 2, 3, 1, -1]}, True, r"indices\[4\] is -1, out of range for 4 rows"),
    ({"indices": [0, 2, 2**32, 1, 1]}, True, r"indices\[2\] is 4294967296"),
    ({"indices": np.int32([-4, 2, -5, 1, 1])}, False, r"indices\[2\] is -5, out of range"),
    ({"indices": [0, 2, 3, 4, 1]}, False, r"indices\[3\] is 4, out of range"),
    ({"indices": [I64_MIN, 2, 3, 1, 1]}, False, r"indices\[0\] is -9223372036854775808"),
    ({"indices": [0] * 900 + [4] + [0] * 99, "offsets": [0, 1000]}, True, r"indices\[900\] is 4"),
    ({"indices": [0] * 30_000 + [4], "offsets": [0, 9000, 20_000, 30_001]}, True, r"indices\[30000\] is 4"),
    ({"table": np.zeros((0, 2), np.float32)}, True, r"indices\[0\] is 0, out of range for 0 rows"),
    ({"table": np.zeros((3, 0), np.float32)}, True, r"indices\[2\] is 3, out of range for 3 rows"),
    ({"table": np.zeros((3, 0), np.float32)}, False, r"indices\[2\] is 3, out of range for 3 rows"),
    ({"offsets": [-1, 2, 2, 5]}, True, r"offsets\[0\] is -1, out of range for 5 indices"),
    ({"offsets": [0, 2, 2, 6]}, True, r"offsets\[3\] is 6, out of range for 5 indices"),
    ({"offsets": [6, 6]}, True, r"offsets\[0\] is 6, out of range for 5 indices"),
    ({"offsets": [0, I64_MAX, I64_MIN, 5]}, True, r"offsets\[1\] is 9223372036854775807"),
    ({"offsets": np.int32([0, 3, 2, 5])}, True, r"offsets\[2\] is 2, but offsets\[1\] is 3"),
    ({"offsets": [0, 3, 2], "table": np.zeros((4, 0), np.float32)}, True, r"offsets\[2\] is 2"),
]  # fmt: skip
IN_THE_SHAPES = [
    ({"table": np.float32([1, 2, 3, 4])}, r"table must be 2-D, but has shape \[4\]"),
    ({"table": np.zeros((4, 2, 2), np.float32)}, "table must be 2-D"),
    ({"indices": [[0], [2], [3], [1], [1]]}, r"indices must be 1-D, but has shape \[5, 1\]"),
    ({"offsets": [[0, 5]]}, "offsets must be 1-D"),
    ({"offsets": 0}, "offsets must be 1-D"),
    ({"offsets": np.int64([])}, "offsets must be 1-D and not empty"),
    ({"weights": np.ones(6, np.float32)}, "weights must be 1-D and as long as indices"),
    ({"weights": np.ones((5, 1), np.float32)}, "weights must be 1-D and as long as indices"),
]


def refusal(engine, from_kernel):
    """A body can only fail in one of its nodes, whose words are onnxruntime's."""
    return pytest.raises(
        Exception, match=f"EmbeddingBag: {from_kernel}" if engine.library else "ONNXRuntimeError"
    )


@pytest.mark.parametrize(("changes", "strict", "message"), IN_THE_DATA)
def test_bad_data_is_named_and_the_session_goes_on(engine, changes, strict, message):
    bad = small_bags(**changes)
    good = {name: array.astype(bad[name].dtype) for name, array in small_bags().items()}
    run = load(engine, bad, strict=strict)
    with refusal(engine, message):
        run(bad)
    assert_same_numbers(run(good), reference(good))


@pytest.mark.parametrize(("changes", "message"), IN_THE_SHAPES)
def test_bad_shapes_are_named(engine, changes, message):
    case = small_bags(**changes)
    run = load(engine, case, ranks=False)
    with refusal(engine, message):
        run(case)


def with_attributes(case, **attributes):
    """Past the checks of `embedding_bag_node`."""
    model = build(case, bodies=False)
    del model.graph.node[0].attribute[:]
    model.graph.node[0].attribute.extend(helper.make_attribute(*a) for a in attributes.items())
    return model


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"mode": "min"}, "mode is 'min', but must be 'sum', 'mean' or 'max'"),
        ({"mode": ""}, "mode is '', but must be"),
        ({"mode": 1}, "mode must be a string"),
        ({"strict": 2}, "strict is 2, but must be 0 or 1"),
        ({"strict": "no"}, "strict must be an int"),
    ],
)
def test_a_bad_attribute_is_refused_when_the_session_is_made(kernel, attributes, message):
    with refusal(kernel, message):
        kernel.session(with_attributes(small_bags(), **attributes))


def test_without_attributes_it_is_a_strict_sum(kernel):
    case = small_bags()
    session = kernel.session(with_attributes(case))
    assert_same_numbers(session.run(None, case)[0], reference(case))
    with refusal(kernel, r"indices\[0\] is -1"):
        session.run(None, small_bags(indices=[-1] * 5))


@pytest.mark.parametrize("mode", ["mean", "max"])
def test_weights_need_mode_sum(kernel, mode):
    case = small_bags(weights=np.ones(5, np.float32))
    with refusal(kernel, "weights need mode 'sum'"):
        kernel.session(with_attributes(case, mode=mode)).run(None, case)


@pytest.mark.sampled(13)
@EVERY_KIND
@EVERY_DTYPE
@pytest.mark.parametrize("opset", [11, 13, 15, 17, 18, 24])
def test_a_model_with_bodies_is_valid_and_runs_everywhere(engine, opset, dtype, mode, weighted):
    case = bags([3, 0, 9, 1], 5, dtype, weighted)
    model = build(case, opset, mode=mode)
    if dtype == np.float16 and opset < 15 and not engine.library:  # there is no CastLike yet
        with pytest.raises(Exception, match=r"[Tt]ype"):
            engine.session(model)
        return
    if dtype == np.float32 or opset >= 15:
        onnx.checker.check_model(model, full_check=True)
    assert_same_numbers(engine.session(model).run(None, case)[0], reference(case, mode))


def test_the_kernel_wins_over_the_body(kernel):
    case = small_bags(offsets=[0, 6])
    with refusal(kernel, r"offsets\[1\] is 6"):
        kernel.session(build(case)).run(None, case)


@EVERY_KIND
def test_rounding_does_not_depend_on_the_threads(kernel, mode, weighted):
    random = np.random.default_rng(0)
    case = bags([*random.integers(0, 40, 300), 5000], 72, weighted=weighted)
    case["table"] = random.standard_normal(case["table"].shape, np.float32)
    first, *others = (pool(kernel, case, threads=threads, mode=mode) for threads in (1, 2, 5))
    np.testing.assert_allclose(first, reference(case, mode), rtol=1e-4, atol=1e-3)
    for other in others:
        assert_same_numbers(other, first)


def test_one_session_serves_several_threads(engine):
    cases = [bags([i, 3 * i, 500], 8, seed=i) for i in range(8)]
    with ThreadPoolExecutor(4) as threads:
        for case, found in zip(cases, threads.map(load(engine, cases[0]), cases), strict=True):
            assert_same_numbers(found, reference(case))


def test_a_table_past_int32(kernel):
    """Its pages are never touched, but for the two rows."""
    table = np.zeros((2**25 + 1, 64), np.float16)
    table[[0, -1]] = [[1], [2]]
    case = small_bags(table=table, indices=np.int32([2**25, 0]), offsets=[0, 1, 2])
    assert pool(kernel, case).tolist() == [[2] * 64, [1] * 64]


@pytest.mark.skipif(platform.system() != "Linux", reason="reads /proc/cpuinfo")
def test_the_best_variant_for_this_cpu_is_chosen(cpu_kernel):
    flags = set(Path("/proc/cpuinfo").read_text().split())
    wanted = "neon" if platform.machine() == "aarch64" else "portable"
    if flags >= {"avx2", "fma", "f16c"}:
        wanted = "avx512" if "avx512f" in flags else "avx2"
    variant = ctypes.CDLL(str(cpu_kernel.library)).OnnxoptCpuVariant
    variant.restype = ctypes.c_char_p
    assert variant().decode() == wanted


@pytest.mark.sampled(13)
@EVERY_KIND
@EVERY_DTYPE
@pytest.mark.parametrize("lengths", LENGTHS.values(), ids=LENGTHS)
def test_every_distribution_of_lengths(engine, lengths, mode, weighted, dtype):
    case = bags(lengths, 40, dtype, weighted)
    case["table"][:3, ::2] = [[np.nan], [np.inf], [-np.inf]]
    case["table"][:, 1] = -0.0 if mode == "max" else 0.0
    case["table"][:3, 0] = 1
    assert_same_numbers(pool(engine, case, mode=mode), reference(case, mode))


@EVERY_KIND
@pytest.mark.parametrize("opset", [11, 12, 13, 18])
def test_every_distribution_at_every_opset_with_unknown_ranks(engine, opset, mode, weighted):
    run = load(engine, bags([], 1, weighted=weighted), opset=opset, ranks=False, mode=mode)
    for lengths in ([], *LENGTHS.values()):
        case = bags(lengths, 4, weighted=weighted)
        assert_same_numbers(run(case), reference(case, mode))


def test_rows_wider_than_a_block(engine):
    for lengths in ([], [3, 0, 1] * 3):
        case = bags(lengths, 2**18 + 1, rows=4)
        assert_same_numbers(pool(engine, case), reference(case))


@pytest.mark.slow
@pytest.mark.skipif(platform.system() != "Linux", reason="the peak is read from /proc")
@pytest.mark.parametrize(
    ("lengths", "width", "mode", "weighted"),
    [
        ([30] * 20_000, 32, "sum", True),
        ([1000] * 500, 64, "mean", False),
        ([500_000] + [1] * 2000, 64, "max", False),
        ([2000, 5] * 8, 8192, "sum", False),
    ],
    ids=["short", "long", "skewed", "wide"],
)
def test_the_body_holds_few_rows_at_a_time(lengths, width, mode, weighted):
    """All the rows together take 60 MiB or more."""
    case = bags(lengths, width, weighted=weighted)
    assert run_mebibytes(build(case, mode=mode), case) < 24


def test_a_model_with_the_body_of_the_first_release(engine):
    case = bags([3, 0, 9, 1] * 3, 5)
    stored = build(case, mode="mean", strict=False)
    body = Path(__file__).with_name("released_mean_bag.txt").read_text()
    stored.functions[0].CopyFrom(onnx.parser.parse_function(body))
    result = onnxopt.optimize(stored, feed=case, require_verified=True).model
    assert result.functions == build(case, mode="mean", strict=False).functions != stored.functions
    for subject in (stored, result):
        assert_same([reference(case, "mean")], engine.session(subject).run(None, case))
