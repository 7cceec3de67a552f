"""Traps in If and Loop."""

import numpy as np

from tests.support import (
    assert_holds,
    both_ways,
    f32,
    i64,
    model,
    rand,
    xs,
)


def test_nested_captures():
    """Values used only two scopes down follow Identity removal, CSE and pooling."""
    assert_holds(
        model(
            """(bool c, float[2] x) => (float[2] y, float[2] z) {
        a = Exp(x)  twin = Exp(x)  alias = Identity(twin)  z = Add(a, p)
        y = If(c) <then_branch = t () => (float[2] r) {
            r = If(c) <then_branch = tt () => (float[2] u) { u = Mul(alias, q) },
                       else_branch = te () => (float[2] u) { u = Neg(alias) }> },
          else_branch = e () => (float[2] r) { r = Identity(twin) }> }""",
            p=f32([3, 4]),
            q=f32([3, 4]),
        ),
        both_ways(x=rand(2)),
    )


def test_constant_if_name_clash():
    """Inlining two constant Ifs must rename the locals they both use."""
    assert_holds(
        model(
            """(float[2] x) => (float[2] y) {
        a = If(yes) <then_branch = t () => (float[2] r) <float[2] k = {2, 3}> { n = Mul(x, k)  r = Sin(n) },
                     else_branch = e () => (float[2] r) { r = Abs(x) }>
        b = If(no) <then_branch = t () => (float[2] r) { r = Abs(x) },
                    else_branch = e () => (float[2] r) <float[2] k = {7, 8}> { n = Add(x, k)  r = Cos(n) }>
        y = Sub(a, b) }""",
            yes=np.array(True),
            no=np.array(False),
        ),
        xs((2,)),
    )


def test_loop_zero_trips():
    """A Loop with trip count 0, or a false start condition, returns its initial state."""
    body = "<body = b (int64 i, bool ci, float[2] s) => (bool co, float[2] t) { co = Identity(ci)  t = Exp(s) }>"
    assert_holds(
        model(
            f"""(float[2] x) => (float[2] a, float[2] b) {{
        a = Loop(zero, yes, x) {body}  b = Loop(three, no, x) {body} }}""",
            zero=i64(0),
            three=i64(3),
            yes=np.array(True),
            no=np.array(False),
        ),
        xs((2,)),
    )


def test_loop_constant_inputs_with_capture():
    """A Loop with all-constant inputs is not constant if its body reads a graph input."""
    assert_holds(
        model(
            """(float[2] x) => (float[2] y, float[3,2] steps) {
        y, steps = Loop(n, yes, start) <body = b (int64 i, bool ci, float[2] s) => (bool co, float[2] t, float[2] o) {
            co = Identity(ci)  t = Add(s, x)  o = Identity(t) }> }""",
            n=i64(3),
            yes=np.array(True),
            start=f32([0, 0]),
        ),
        xs((2,)),
    )


def test_if_branches_differ_in_shape():
    """The Shape of an If result is not the shape from just one branch."""
    assert_holds(
        model("""(bool c, float[2] x) => (int64[1] y) {
        v = If(c) <then_branch = t () => (float[2] r) { r = Neg(x) },
                   else_branch = e () => (float[4] r) { r = Concat<axis = 0>(x, x) }>
        y = Shape(v) }"""),
        both_ways(x=rand(2)),
    )
