"""The check of a model whose inputs and outputs are float16 where the original has float32."""

import pytest

import onnxopt
from tests.support import model

STEP = """({x}[B,1,4] x, {past}[B,P,4] past) => ({y}[B,?,4] y, {present}[B,?,4] present) {{
    a = Cast<to=1>(x)  p = Cast<to=1>(past)  all = Concat<axis=1>(p, a)  t = {op}(all)
    y = Cast<to={y_to}>(t)  present = Cast<to={present_to}>(all) }}"""


def step(*halves, op="Tanh"):
    kinds = {n: "float16" if n in halves else "float" for n in ("x", "past", "y", "present")}
    codes = {f"{name}_to": 10 if name in halves else 1 for name in kinds}
    return model(STEP.format(op=op, **kinds, **codes))


@pytest.mark.parametrize("halves", [("x",), ("y",), ("x", "past", "y", "present")])
def test_verify_rounds_the_inputs_and_widens_the_outputs(halves):
    verdict = onnxopt.verify(step(), step(*halves))
    assert verdict.verdict == "agree"
    assert "on each model's own cache" in verdict.detail
    assert verdict.detail.endswith(f"has float16 in place of float32 at {', '.join(halves)}")


def test_a_difference_is_still_found_and_located():
    verdict = onnxopt.verify(step(), step("x", "past", "y", "present", op="Sigmoid"))
    assert (verdict.verdict, verdict.tensor) == ("differ", "t")


def test_other_changes_of_type_are_differences():
    assert "in another type than it takes 'past'" in onnxopt.verify(step(), step("past")).detail
    assert "is a tensor(float) instead of" in onnxopt.verify(step("x"), step()).detail
    assert onnxopt.verify(step("y"), step()).verdict == "differ"
