"""Every node case of ONNX that onnxruntime runs, through the optimizer and through the runner.

One test goes over all cases, since naming them would mean generating them at collection.
"""

import re
from dataclasses import replace

import onnx
import pytest

from onnxopt.common.errors import RunError, TargetError
from onnxopt.common.text import one_line
from onnxopt.ops.info import OpInfo
from onnxopt.ops.table import SIMPLER
from tests.conformance.cases import all_cases, assert_close, run, with_constants
from tests.support import ops, optimized, runner

pytestmark = pytest.mark.slow

# Where onnxruntime misses the expected output, its own result is what must be kept.
ONNXRUNTIMES_OWN = {
    r"attention_4d_with_past_and_present_qk_matmul_bias_[34]d_mask_causal": "the scores that it returns are masked with the lowest float instead of -inf",
    r"attention_4d_causal_fp16": "one element is two float16 steps off, and rtol allows only one there",
    r"averagepool_1d_dilations_same_(upper|lower)": "it works out SAME padding without the dilation, and gives one window less",
    r"averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": "a last window that ceil_mode lets overhang is divided by 4 taps an axis, the case's by 5",
    r"dft(_axis|_inverse|_rfft|_irfft)?(_opset19)?|stft(_with_window)?": "its float32 transform leaves up to 3e-4 where the result is 0, and atol is 1e-7",
    r"geglu_tanh_expanded": "1 + tanh cancels in float32 at -4, which leaves a relative error of 2e-3",
    r"(logsoftmax_small_log_probability|sce_small_loss)_float(32|64)_.*": "it takes log(1 + tiny) and gets 0, where the case wants log1p's result at an atol of 0",
    r"training_dropout(_default)?(_mask)?": "the case holds numpy's draws for the seed, and its generator is another",
}


def listed(name):
    return any(re.fullmatch(pattern, name) for pattern in ONNXRUNTIMES_OWN)


def difference(case, compute):
    try:
        assert_close(case.expected, compute(case), case.rtol, case.atol)
    except Exception as error:
        return f"{case.name}: {type(error).__name__}: {one_line(error, 300)}"
    return None


def assert_all_agree(cases, compute):
    failures = [found for case in cases if (found := difference(case, compute))]
    if failures:
        pytest.fail("\n".join([f"{len(failures)} of {len(cases)} fail:", *failures]), pytrace=False)


@pytest.fixture(scope="module")
def everything():
    return list(all_cases())


@pytest.fixture(scope="module")
def cases(everything):
    """Those that onnxruntime runs."""
    found = []
    for case in everything:
        try:
            results = run(case.model, case.feed)
        except RunError:  # no kernel, or an op that is newer than it
            continue
        own = listed(case.name) and difference(case, lambda _, results=results: results)
        found.append(replace(case, expected=results) if own else case)
    return found


def test_most_cases_run(everything, cases):
    assert len(cases) >= max(1400, 0.8 * len(everything))
    assert sum(listed(case.name) for case in cases) <= 0.04 * len(cases)
    inputs = [value for case in cases for value in case.feed.values()]
    kinds = {value.dtype.name if hasattr(value, "dtype") else type(value) for value in inputs}
    assert kinds >= {list, "object", "bfloat16", "float8_e4m3fn", "int4"}
    assert any(i.type.HasField("optional_type") for case in cases for i in case.model.graph.input)


def test_onnxruntime_differs_only_where_listed(cases):
    assert_all_agree(cases, lambda case: run(case.model, case.feed))


def test_optimized(cases):
    assert_all_agree(cases, lambda case: run(optimized(case.model), case.feed))


def test_optimized_with_constant_inputs(cases):
    def compute(case):
        subject, feed = with_constants(case)
        return run(optimized(subject), feed)

    assert_all_agree(cases, compute)


def test_without_the_ops_that_have_simpler_forms(cases):
    """All are avoided at once. A power of integers has a form only for a constant exponent."""
    records = [x for topic in SIMPLER for x in vars(topic).values() if isinstance(x, OpInfo)]
    avoided = sorted(op for record in records for op in record.ops)
    chosen = [
        case
        for case in cases
        if set(avoided) & set(ops(case.model))
        and not re.search("expanded|pow_types_int", case.name)
    ]
    assert len(chosen) > 150
    assert_all_agree(chosen, lambda case: run(optimized(case.model, avoid_ops=avoided), case.feed))


@pytest.mark.parametrize(("opset", "share"), [(13, 0.7), (11, 0.65)])
def test_lowered_or_refused(everything, cases, opset, share):
    """A definition may give what ONNX expects, where onnxruntime's kernel does not."""
    stated = {case.name: case for case in everything}
    newer = [
        c for c in cases if any(not e.domain and e.version > opset for e in c.model.opset_import)
    ]
    lowered = []
    for case in newer:
        try:
            lowered.append(replace(case, model=optimized(case.model, opset=opset)))
        except TargetError as error:
            assert re.search(r" node .*; the lowest opset that works is \d+$", str(error))

    def compute(case):
        assert {e.domain: e.version for e in case.model.opset_import}[""] == opset
        onnx.checker.check_model(case.model, full_check=True)
        return run(case.model, case.feed)

    differing = [case for case in lowered if difference(case, compute)]
    assert_all_agree([replace(stated[case.name], model=case.model) for case in differing], compute)
    assert len(lowered) >= share * len(newer)


def test_runner(cases):
    assert_all_agree(cases, lambda case: runner(case.model).run(None, case.feed))
