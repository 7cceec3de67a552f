"""The cache of executors, and requests that fail."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import onnxopt
from onnxopt.ir import Value
from tests.runner.test_running import BOTH, CHAIN, X, Z, tapped
from tests.support import assert_same, model, rand, runner, session


class TestCache:
    def test_the_same_group_is_a_hit_in_any_order(self):
        loaded = runner(CHAIN, 1)
        a, y = loaded.run(["a", "y"], {"x": X, "z": Z})
        builds = loaded.cache_info().builds
        assert_same([y, a, y], loaded.run(("y", "a", "y"), {"z": Z, "x": X}), exact=True)
        assert loaded.cache_info()[:4] == (1, 1, 16, 1)
        loaded.run(["b"], {"x": X})
        assert loaded.cache_info()[:4] == (1, 2, 16, 2)
        assert loaded.cache_info().builds == builds

    def test_equal_hashes_do_not_share_an_executor(self, monkeypatch):
        monkeypatch.setattr(Value, "__hash__", lambda _: 1)
        loaded = runner(CHAIN)
        assert_same([X @ rand(32, 32)], loaded.run(["a"], {"x": X}))
        assert_same([np.maximum(X, 0)], loaded.run(["b"], {"a": X}))
        assert_same([np.maximum(X @ rand(32, 32), 0)], loaded.run(["b"], {"x": X}))
        assert loaded.cache_info().misses == 3

    def test_the_least_recently_used_goes_with_its_segments(self):
        loaded = runner(CHAIN, cache_size=2)
        for name in "abacab":
            loaded.run([name], {"x": X, "z": Z})
        assert loaded.cache_info()[:5] == (2, 4, 2, 2, 2)

    def test_equal_layers_share_a_session(self):
        layers = " ".join(f"t{i + 1} = MatMul(t{i}, w{i})" for i in range(6))
        source = model(
            f"(float[3,32] t0) => (t6) {{ {layers} }}",
            **{f"w{i}": rand(32, 32, seed=i) / 6 for i in range(6)},
        )
        loaded = runner(source, 1)
        assert_same(session(source).run(None, {"t0": X}), loaded.run(None, {"t0": X}))
        assert loaded.cache_info()[4:6] == (6, 1)

    @pytest.mark.parametrize("budget", [None, "1GiB"])
    def test_threads_run_at_once(self, budget):
        loaded = runner(CHAIN, 1, cache_size=2, memory_budget=budget)
        requests = [
            (["abcy"[i % 4]], {"x": rand(i, 32), "z": rand(i, 32, seed=1)}) for i in range(100)
        ]
        with ThreadPoolExecutor(8) as pool:
            results = list(pool.map(lambda request: loaded.run(*request), requests))
        theirs = tapped(CHAIN, "abcy")
        for request, found in zip(requests, results, strict=True):
            assert_same(theirs.run(*request), found)
        assert sum(loaded.cache_info()[:2]) == 100


@pytest.mark.parametrize(
    ("names", "inputs", "message"),
    [
        (["yy"], {"x": X}, r"cannot fetch 'yy'.*did you mean 'y'\?"),
        (None, {"xx": X, "z": Z}, r"cannot feed 'xx'.*did you mean 'x'\?"),
        (None, {"x": X}, "needed but not fed: 'z'"),
        (["a"], {"x": X.astype(float)}, "feed 'x' is float64, but the model takes float32"),
        (["a"], {"x": X[:, :5]}, r"feed 'x' has shape \[3, 5\], but the model takes \[N, 32\]"),
        (["b"], {"a": X[0]}, r"feed 'a' has shape \[32\]"),
        (["a"], {"x": None}, "feed 'x' must be a numpy array, not a NoneType"),
        (["a"], {"x": [[1], [1, 2]]}, "feed 'x' cannot be made an array"),
        (["a"], [X], "feeds must map names to arrays"),
    ],
)
def test_a_bad_request_is_named(names, inputs, message):
    with pytest.raises(onnxopt.InputError, match=message):
        runner(CHAIN).run(names, inputs)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"providers": ["CPUExecutionProvidr"]}, "did you mean"), ({"memory_budget": "lots"}, "not a size"), ({"threads": 0}, "threads"), ({"cache_size": 0}, "cache_size")],
)  # fmt: skip
def test_a_bad_option_is_named(options, message):
    with pytest.raises(onnxopt.InputError, match=message):
        runner(CHAIN, **options)


@BOTH
def test_a_failing_kernel_is_named_and_the_runner_goes_on(segment_nodes):
    loaded = runner(CHAIN, segment_nodes)
    with pytest.raises(onnxopt.RunError, match=r"^Add node 'c' failed: .*broadcast"):
        loaded.run(None, {"x": X, "z": rand(2, 32)})
    assert_same(session(CHAIN).run(None, {"x": X, "z": Z}), loaded.run(None, {"x": X, "z": Z}))


@pytest.mark.parametrize("budget", [None, "1GiB"])
@pytest.mark.parametrize(
    "node",
    [
        'com.microsoft.BiasGelu("", x)',
        "com.microsoft.FusedMatMul()",
        'com.microsoft.MatMulNBits<K="many">(x, x, x)',
    ],
)
def test_an_invalid_node_is_left_for_onnxruntime_to_name(node, budget):
    text = f"(float[4] x) => (float[4] y) {{ y = {node} }}"
    loaded = runner(model(text, domains={"com.microsoft": 1}), memory_budget=budget)
    with pytest.raises(onnxopt.RunError, match="failed"):
        loaded.run(None, {"x": rand(4)})


def test_an_unknown_op_fails_only_the_requests_that_need_it():
    loaded = runner(
        model("(float[2] x) => (y) { a = Neg(x)  y = acme.Magic(a) }", domains={"acme": 1})
    )
    with pytest.raises(onnxopt.RunError, match="Magic"):
        loaded.run(None, {"x": rand(2)})
    assert_same([-rand(2)], loaded.run(["a"], {"x": rand(2)}))
