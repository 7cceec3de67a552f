"""A chain in which each link opens up the next takes as many rounds as a short one."""

import pytest

import onnxopt
from onnxopt.testing import parse
from tests.support import assert_holds, ops

CHAINS = {
    "cse": ("a0 = Relu(x)  t0 = Relu(x)", "a{j} = Sin(a{i})  m{i} = Where(c, a{i}, t{i})  t{j} = Sin(m{i})"),
    "cse of new constants": (
        "a0 = Relu(x)  t0 = Relu(x)",
        "s{i} = Sin(a{i})  a{j} = Mul(s{i}, 6.0)  m{i} = Where(c, a{i}, t{i})  r{i} = Sin(m{i})  h{i} = Mul(r{i}, 2.0)  t{j} = Mul(h{i}, 3.0)",
    ),
    "inference": (
        "t0 = Relu(x)",
        "s{i} = Sin(t{i})  q{i} = SplitToSequence<axis={k}>(s{i}, 2)  t{j} = ConcatFromSequence<axis={k}>(q{i})",
    ),
    "folding": ("t0 = Sin(W4x4)", "m{i} = Where(c, t{i}, t{i})  t{j} = Cos(m{i})"),
    "branches": (
        "t0 = Sin(z)  k0 = Abs(1)  n = Cast<to=7>(z)",
        """m{i} = Where(yes, k{i}, n)  p{i} = Greater(m{i}, 0)  k{j} = If<
        then_branch = a () => (u{i}) {{ u{i} = Add(m{i}, 1) }}, else_branch = b () => (v{i}) {{ v{i} = Neg(n) }}>(p{i})
        f{i} = Cast<to=1>(k{j})  t{j} = Pow(f{i}, t0)""",
    ),
}  # fmt: skip


def chain(name, length):
    start, link = CHAINS[name]
    links = "  ".join(link.format(i=i, j=i + 1, k=i % 2) for i in range(length))
    body = (
        f"yes = Less(0, 1)  z = ReduceSum<keepdims=0>(x)  {start}  {links}  y = Add(x, t{length})"
    )
    return parse(f"(float[4,4] x, bool[4,4] c) => (float[4,4] y) {{ {body} }}")


@pytest.mark.parametrize("name", CHAINS)
def test_the_rounds_do_not_grow_with_the_chain(name):
    short, long = [], []
    onnxopt.optimize(chain(name, 3), verify=False, progress=short.append)
    onnxopt.optimize(chain(name, 30), verify=False, progress=long.append)
    assert len(long) <= len(short)
    assert not {"Where", "If", "SplitToSequence"} & set(ops(assert_holds(chain(name, 10))))
