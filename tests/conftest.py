import compileall
import gc
import sys
from collections import Counter
from functools import cache
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import HealthCheck, Phase, settings

import onnxopt

pytest.register_assert_rewrite(
    "tests.support",
    "tests.analysis.oracle",
    "tests.rules.harness",
    "tests.fitting.quantize.cases",
    "tests.jagged.cases",
    "tests.runner.checker",
    "tests.conformance.cases",
)

# Each property takes a multiple of `max_examples`; see tests/properties/effort.py.
_COMMON = {
    "deadline": None,
    "suppress_health_check": [HealthCheck.too_slow],
    "print_blob": True,
    # The examples come from a seed, and a smaller seed gives no simpler example.
    "phases": [Phase.explicit, Phase.reuse, Phase.generate],
}
settings.register_profile("ci", max_examples=100, derandomize=True, database=None, **_COMMON)
# "default" is named because hypothesis would otherwise inherit from "ci" on a CI machine.
settings.register_profile("fuzz", settings.get_profile("default"), max_examples=3000, **_COMMON)
settings.load_profile("ci")  # --hypothesis-profile is applied later


def pytest_addoption(parser):
    parser.addoption("--graphs", type=int, default=200, help="how many random graphs to try")
    parser.addoption("--require-gpu", action="store_true", help="fail if GPU tests cannot run")


def pytest_configure(config):
    """Containers often turn bytecode off, and each of hundreds of processes then compiles anew."""
    sys.dont_write_bytecode = False
    if not hasattr(config, "workerinput"):
        compileall.compile_dir(Path(onnxopt.__file__).parent, quiet=2)


@cache
def _why_gpu_tests_cannot_run():
    from onnxopt.report.doctor import examine

    found = examine()
    if found["cuda_provider"] != "ok":
        return "; ".join([f"the CUDA provider {found['cuda_provider']}", *found["notes"]])
    return None if found["cuda_targets"] else "the op library was built without CUDA"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := _why_gpu_tests_cannot_run()):
        if item.config.getoption("require_gpu"):
            pytest.exit(f"the GPU tests did not run: {reason}", returncode=1)
        pytest.skip(reason)


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(metafunc.config.getoption("graphs")))


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    """Mark the cases that `sampled(n)` leaves out. A prime n varies each stacked parameter."""
    counts = Counter()
    for item in items:
        marks = {mark.name for mark in item.iter_markers()}
        if "sampled" in marks and not marks & {"gpu", "slow"}:
            test, (step,) = (
                (item.parent, item.originalname),
                item.get_closest_marker("sampled").args,
            )
            if counts[test] % step:
                item.add_marker("slow")
            counts[test] += 1


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk the thousands of tests


@pytest.fixture(autouse=True, scope="session")
def sound_after_every_rewrite():
    """Only in small graphs, since a check takes as long as a pass."""
    from onnxopt.rewrite import Builder

    commit = Builder.commit

    def checked(builder, *arguments):
        relieved = commit(builder, *arguments)
        if len(builder.graph.model.names) < 300:
            builder.graph.lineage()[-1].check()
        return relieved

    with mock.patch.object(Builder, "commit", checked):
        yield
