"""The sizes and contents that the check feeds, and the differences that only they show."""

import numpy as np

from onnxopt.judging import Judge
from onnxopt.passes.context import Target
from onnxopt.passes.interface import Interface
from onnxopt.transform import Transform
from onnxopt.verification.isolation import worker
from onnxopt.verification.verdict import Settings
from tests.support import model, rand


def test_the_feeds_of_a_cut_model_are_the_users_and_generated_ones():
    source = model("(float[N,4] x) => (float[N,4] y) { t = Neg(x)  y = Abs(t) }")
    transform = Transform(source, None, Interface(inputs=["t"]), Target(), None, False)
    with worker(keep=True) as remote:
        judge = Judge(remote, transform, transform.read(), Settings({"x": rand(11, 4)}))
        given, *generated = judge.feeds()
    np.testing.assert_array_equal(given["t"], -rand(11, 4))
    assert [list(feed) for feed in generated] == [["t"]] * 4
