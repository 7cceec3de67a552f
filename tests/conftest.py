import pytest

pytest.register_assert_rewrite(
    "tests.support",
    "tests.shapes.oracle",
    "tests.rules.harness",
    "tests.jagged.cases",
    "tests.runner.checker",
)


def pytest_addoption(parser):
    parser.addoption("--graphs", type=int, default=200, help="how many random graphs to try")


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(metafunc.config.getoption("graphs")))
