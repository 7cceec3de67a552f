"""On long sums and beside large offsets, a result is about as accurate as its original.

Each chain of nodes is also computed in float64 by numpy, which gives the error of both.
"""

import random

import numpy as np
import onnx
import pytest
from hypothesis import assume, given, note
from hypothesis import strategies as st

from onnxopt.testing import parse
from tests.properties.effort import effort
from tests.properties.random_graphs import Growth
from tests.support import f32, optimized, plain_session, rand

SHAPES = [(1, 700, 900, 3), (2, 7, 7, 512), (1, 16, 16, 16), (1, 1, 3, 200_000), (300, 2, 2, 64)]
# The mean and the spread of the input. Photos have large even areas.
DATA = [(0, 1), (200 / 255, 0), (15.9, 1e-3), (1, 1e-4), (1000, 1), (3e6, 50), (0, 1e-6)]
THIRD = f32([[1 / 3], [0.3]])


class Chain(Growth):
    OPSETS = (13, 18, 23)

    def __init__(self, choices):
        super().__init__(choices, choices.randrange(1 << 30))
        mean, spread = self.pick(*DATA)
        self.x = f32(mean + spread * self.normal(*self.pick(*SHAPES)))
        self.last, self.exact = "x", self.x.astype(np.float64)
        for _ in range(self.random.randint(2, 5)):
            self.pick(self.reduce, self.standardize, self.scale, self.layer, self.norm)()
        self.original = self.model({self.last: self.exact.ndim})
        shape = [self.pick(size, size, f"d{axis}") for axis, size in enumerate(self.x.shape)]
        del self.original.graph.input[:]
        self.original.graph.input.append(onnx.helper.make_tensor_value_info("x", 1, shape))

    def apply(self, op, function, constant):
        self.last, self.exact = self.node(op, self.last, constant), function(self.exact, constant)

    def reduce(self):
        op, function = self.pick(("ReduceMean", np.mean), ("ReduceSum", np.sum))
        for _ in range(min(self.pick(1, 2, 2), self.exact.ndim - 2)):
            self.last = self.node(op, self.last, axes=[-2], keepdims=0)
            self.exact = function(self.exact, axis=-2)

    def standardize(self):
        centre = self.exact.reshape(-1, self.exact.shape[-1]).mean(axis=0)
        self.apply("Sub", np.subtract, f32(self.pick(centre, centre.mean())))
        self.apply("Div", np.divide, f32(self.exact.std() or 1))

    def scale(self):
        self.apply("Mul", np.multiply, f32(self.pick(0.1, 3, 1e-5, 1e4)))

    def layer(self):
        width = self.exact.shape[-1]
        weight = self.normal(width, 8) / f32(width**0.5)
        if self.random.random() < 0.7:
            self.last = self.node("Flatten", self.last, axis=-1)
            self.exact = self.exact.reshape(-1, width)
            self.last, self.exact = self.node("Gemm", self.last, weight), self.exact @ weight
        else:
            self.apply("MatMul", np.matmul, weight)

    def norm(self):
        x, exact = self.last, self.exact
        if self.random.random() < 0.5:
            x = self.node("Sub", x, self.node("ReduceMean", x, axes=[-1]))
            exact = exact - exact.mean(-1, keepdims=True)
        variance = self.node("ReduceMean", self.node("Mul", x, x), axes=[-1])
        self.last = self.node("Div", x, self.node("Sqrt", self.node("Add", variance, f32(1e-5))))
        self.exact = exact / np.sqrt(np.square(exact).mean(-1, keepdims=True) + 1e-5)

    def error_of(self, model):
        (found,) = plain_session(model).run(None, {"x": self.x})
        return np.abs(found - self.exact).max()


@pytest.mark.slow
@effort(0.5)
@given(st.randoms(use_true_random=True))
def test_the_error_stays_at_the_level_of_the_original(choices):
    chain = Chain(choices)
    note(f"{chain.x.shape} {chain.x.mean()} {onnx.printer.to_text(chain.original.graph)[-1500:]}")
    level, scale = chain.error_of(chain.original), np.abs(chain.exact).max()
    assume(level <= scale / 2)  # else the original has not one right digit to keep
    assert chain.error_of(optimized(chain.original)) <= 20 * level + 2e-5 * scale


@pytest.mark.parametrize(
    ("body", "exact"),
    [
        ("a = MatMul(x, d)  y = Div(a, 60.0)", lambda x: (x[:, :1] - x[:, 1:]) / 60),
        ("a = Gemm(x, d)  y = BatchNormalization(a, [1.0], [0.0], [0.0], [3600.0])", lambda x: (x[:, :1] - x[:, 1:]) / 60),
        ("a = MatMul(x, eye)  s = Sub(a, 15.0)  y = Gemm(s, third)", lambda x: (x - 15) @ THIRD),
    ],
)  # fmt: skip
def test_a_layer_whose_products_are_exact_keeps_the_digits_of_a_raw_input(body, exact):
    constants = {"d": f32([[1], [-1]]), "eye": f32(np.eye(2)), "third": THIRD}
    centre, spread = (15, 1e-4) if "eye" in body else (1e7, 20)
    x = f32(centre + spread * rand(50, 2))
    result = optimized(parse(f"(float[N,2] x) => (y) {{ {body} }}", constants=constants))
    expected = exact(x.astype(np.float64))
    (found,) = plain_session(result).run(None, {"x": x})
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


def test_a_scale_stays_out_of_weights_whose_results_lose_a_large_offset():
    chain = Chain(random.Random(21539))
    assert [node.op_type for node in chain.original.graph.node][:3] == ["Mul", "MatMul", "Sub"]
    assert chain.error_of(optimized(chain.original)) <= 2 * chain.error_of(chain.original)


def test_a_normalization_of_a_raw_input_keeps_its_form_in_front_of_a_long_mean():
    chain = Chain(random.Random(1781118982))
    assert chain.x.mean() > 1e6 and chain.original.opset_import[0].version >= 17
    assert chain.error_of(optimized(chain.original)) <= 20 * chain.error_of(chain.original)
