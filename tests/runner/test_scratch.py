"""The planned scratch of a node bounds what its kernel is measured to take."""

import multiprocessing
import random
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from onnxopt.common.units import MIB
from onnxopt.runner.program import Program
from onnxopt.runner.sizes import Sizes, bytes_of
from onnxopt.runner.tasks import task_of
from onnxopt.runtime.memory import resident_bytes, trim_heap
from tests.properties.heavy_graphs import RECIPES, Data, call, graph_of, random_call
from tests.support import f32, i64, model

THREADS = 2
SCORES = [1, 512, 128]
# For each of these, the plan is also no more than twice too high.
TYPICAL = [
    call("Attention", *[[1, 8, 512, 16]] * 3, is_causal=1),
    call("ms.Attention", SCORES, [128, 384], [384], Data((1, 512), "int32", 2), num_heads=8),
    call("ms.MultiHeadAttention", SCORES, SCORES, SCORES, num_heads=8, unidirectional=1),
    call("ms.MultiHeadAttention", *[[4, 1024, 128]] * 3, num_heads=2),
    call("Einsum", [4, 512, 8, 16], [4, 128, 8, 16], equation="bihd,bjhd->bhij"),
    call("Einsum", [32, 64], [16, 64], [64, 64], equation="ij,kl,jl->ik"),
    call("LSTM", [128, 64, 32], [2, 256, 32], [2, 256, 64], hidden_size=64, direction="bidirectional"),
    call("Conv", [1, 32, 256, 256], np.ones((32, 32, 3, 3), "f")),
    call("ConvTranspose", [1, 16, 128, 128], [16, 16, 3, 3]),
    call("ConvInteger", Data((1, 16, 256, 256), "uint8"), Data((4, 16, 3, 3), "uint8")),
    call("Softmax", [1024, 1024], axis=0),
    call("Where", Data((1024, 1024), "bool"), [1024, 1024], [1024, 1024]),
    call("TopK", [1 << 20], i64([1 << 20]), results=2),
    call("Unique", [1 << 17]),
    call("ScatterND", [1 << 20], Data((1 << 20, 1), "int64"), [1 << 20]),
    call("GridSample", [1, 1, 8, 8], [1, 512, 512, 2]),
    call("MatMul", [200_000, 2, 2], [200_000, 2, 2]),
    call("Det", [1000, 1000]),
    call("Resize", [1, 1, 2, 30_000], None, f32([1, 1, 2, 2]), mode="cubic"),
    call("Resize", [1, 1, 512, 512], None, f32([1, 1, 0.5, 2]), mode="cubic"),
    call("Resize", [1, 512, 512, 3], None, f32([1, 2, 2, 1]), mode="cubic"),
    call("DFT", [1, 100_000, 1]),
    call("Resize", [1, 8, 512, 512], None, f32([1, 1, 0.5, 0.5]), mode="linear", antialias=1),
]  # fmt: skip


def planned(source, threads=THREADS):
    *_, node = Program(source, stop_at_data=False).model.graph.nodes()
    return Sizes(threads=threads).scratch_bytes(task_of(node))


def taken(source, feed):
    """Return how far a second run raises the memory of the process, less its results."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = THREADS, 4
    options.enable_cpu_mem_arena = options.enable_mem_pattern = options.enable_mem_reuse = False
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    feed = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x) for name, x in feed.items()}
    session.run_with_ort_values(None, feed)
    trim_heap()
    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    before = resident_bytes()[0]
    results = session.run_with_ort_values(None, feed)
    return resident_bytes()[1] - before - bytes_of(results)


def fresh_process():
    """Return a process whose malloc gives each large block back at once."""
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")
        pool.submit(int).result()
    return pool


@pytest.fixture(scope="module")
def compare():
    if sys.platform != "linux":
        pytest.skip("reads /proc")
    with fresh_process() as pool:

        def taken_and_planned(one, is_close=False):
            source, feed = graph_of([one])
            arguments, plan = (taken, source.SerializeToString(), feed), planned(source)
            real = pool.submit(*arguments).result()
            if not real - MIB <= plan <= 2 * real + 2 * MIB and (is_close or real > plan):
                with fresh_process() as clean:  # earlier cases have left holes in the heap
                    real = clean.submit(*arguments).result()
            return real, plan

        yield taken_and_planned


@pytest.mark.slow
@pytest.mark.parametrize("one", TYPICAL, ids=lambda one: one.op)
def test_the_plan_is_close(compare, one):
    real, plan = compare(one, is_close=True)
    assert real - MIB <= plan <= 2 * real + 2 * MIB


# The budget itself counts the float32 weights of MatMulNBits.
@pytest.mark.sampled(11)
@pytest.mark.parametrize("op", [op for op in RECIPES if op != "ms.MatMulNBits"])
def test_the_plan_is_a_bound(compare, op):
    if op == "ms.GroupQueryAttention" and onnxruntime.__version__.startswith("1.27."):
        pytest.skip("the plan is for the flash attention of later versions")
    real, plan = compare(one := random_call(op, random.Random(op), 1 << 20))
    assert real - MIB <= plan, one


def test_each_thread_that_has_a_row_sorts_one():
    source, _ = graph_of([call("TopK", [3, 1000], i64([1000]), results=2)])
    assert [planned(source, threads) for threads in (1, 2, 8)] == [8000, 16000, 24000]


@pytest.mark.parametrize(
    "text",
    [
        "(float[N,M] x) => (y) { y = Softmax<axis=0>(x) }",
        "(float[4,4] x) => (y) { y = Softmax<axis=5>(x) }",
        '(float[4,4] x) => (y) { y = Einsum<equation="ijk,i">(x, x) }',
        "(float[4] x) => (y) { y = com.microsoft.MultiHeadAttention(x) }",
    ],
)
def test_unknown_sizes_and_invalid_nodes_are_left_to_the_run(text):
    assert planned(model(text, domains={"com.microsoft": 1})) == 0


def test_what_malloc_gives_adds_to_the_peak_of_the_rest():
    source = model("""(float[1000] x, bool c) => (y, z) {
        y = If(c) <then_branch = a () => (p) { p = NonZero(x) },
                   else_branch = b () => (q) { q = NonZero(x) }>
        z = Concat<axis=0>(x, x, x, x) }""")
    program, sizes = Program(source, stop_at_data=False), Sizes()
    assert sizes.heap_bytes(program.tasks) == 8000
    assert sizes.peak_bytes(program.tasks, program.model.graph.outputs)[0] == 16000 + 8000


def test_strings_and_maps_count_with_their_contents():
    texts = np.array([str(index) * 10_000 for index in range(10)], object)
    assert 100_000 < bytes_of(texts) < 102_000
    assert 100_000 < bytes_of([dict.fromkeys(texts, 0.5)]) < 102_000
