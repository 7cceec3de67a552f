"""Indices flip at near ties, so a floor holds their scores in their place."""

import numpy as np
import pytest

import onnxopt
from onnxopt.verification.reference import Reference
from tests.support import i64, model, rand

W, X = rand(32, 500), {"x": rand(64, 32)}
NOISY = W + np.random.default_rng(1).normal(0, 0.07 * W.std(), W.shape).astype("f")
ARGMAX = "y = Identity(s)  i = ArgMax<axis=1>(s)"


def ranked(nodes, w):
    head = "(float[N,32] x) => (float[N,?] y, int64[N,?] i)"
    return model(f"{head} {{ s = MatMul(x, w)  {nodes} }}", w=w, k=i64([5]))


@pytest.mark.parametrize("nodes", [ARGMAX, "y = Identity(s)  p = Softmax(s)  v, i = TopK(p, k)"])
def test_the_indices_of_held_scores_are_measured_but_not_held(nodes):
    found = onnxopt.verify(ranked(nodes, W), ranked(nodes, NOISY), feed=X, min_cosine=0.99)
    assert found and found.accuracy["i"].top1 < 0.99
    assert onnxopt.verify(ranked(nodes, W), ranked(nodes, -W), feed=X, min_cosine=0.99).tensor


@pytest.mark.parametrize(
    ("first", "second"),
    [("y, i = TopK(s, k)",) * 2, (ARGMAX, ARGMAX.replace("ArgMax", "ArgMin"))],
)
def test_indices_are_held_without_their_scores_or_if_picked_another_way(first, second):
    found = onnxopt.verify(ranked(first, W), ranked(second, NOISY), feed=X, min_cosine=0.99)
    assert (found.verdict, found.tensor) == ("differ", "i")


@pytest.mark.parametrize(("table", "searches"), [(W, 1), (NOISY, 2)])
def test_models_that_agree_are_searched_once(monkeypatch, table, searches):
    text, made, new = (
        "(int64[N] x) => (float[N,500] y) { y = Gather(t, x) }",
        [],
        Reference._new_search,
    )
    monkeypatch.setattr(Reference, "_new_search", lambda *a: made.append(a) or new(*a))
    found = onnxopt.verify(model(text, t=W), model(text, t=table))
    assert len(made) == searches and 0.99 < found.accuracy["y"].cosine <= 1
