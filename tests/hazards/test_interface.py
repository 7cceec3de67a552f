"""Traps for the interface and the metadata."""

from onnx import helper

from tests.support import assert_holds, f32, model, rand, xs


def test_overridable_initializer():
    """An initializer that is also an input (IR >= 4) is a default: not folded, not pooled."""
    assert_holds(
        model(
            """(float[2] x, float[2] w) => (float[2] y) {
        n = Neg(w)  t = Mul(x, n)  y = Add(t, twin) }""",
            w=f32([1, 2]),
            twin=f32([1, 2]),
        ),
        [{"x": rand(2)}, {"x": rand(2), "w": f32([10, 20])}],
    )


def test_duplicate_nodes_are_outputs():
    """Equal nodes that are graph outputs keep both names, in order."""
    assert_holds(
        model("""(float[N] x) => (float[N] z, float[N] a, float[N] m) {
        a = Relu(x)  z = Relu(x)  m = Identity(a) }"""),
        xs((2,), (5,)),
    )


def test_input_straight_to_output():
    """An input reaching outputs only through no-ops keeps its name, and so do they."""
    assert_holds(
        model("""(float[N] x) => (float[N] a, float[N] b) {
        a = Identity(x)  t = Cast<to = 1>(x)  b = Dropout(t) }"""),
        xs((1,), (4,)),
    )


def test_unused_inputs():
    """Inputs that are unused, or unused after shape folding, can still be fed."""
    assert_holds(
        model("""(float[3] spare, float[2,3] like, float[6] x) => (float[2,3] y) {
        s = Shape(like)  y = Reshape(x, s) }"""),
        [{"spare": rand(3), "like": rand(2, 3), "x": rand(6)}],
    )


def test_model_metadata():
    """metadata_props, doc_string, domain and model_version survive."""
    m = model("(float[2] x) => (float[2] y) { t = Identity(x)  y = Relu(t) }")
    helper.set_model_props(m, {"labels": "cat,dog", "stride": "32"})
    m.doc_string, m.domain, m.model_version = "a model card", "org.example", 7
    assert_holds(m, xs((2,)))


def test_an_output_takes_its_name_from_a_result_that_it_no_longer_is():
    text = "(float[N,4] x) => (int64[1] a, int64[1] b) { s = Shape(x)  a, b = Split<num_outputs=2>(s) }"
    assert_holds(model(text))
