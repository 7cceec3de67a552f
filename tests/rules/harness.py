"""Tables of cases for the built-in rules, on top of `onnxopt.testing`.

A case has its inputs and its nodes apart. Its outputs are `y`, `y2` and `y3`.
"""

import re
from dataclasses import dataclass, field

import pytest
from onnx import helper

import onnxopt
from onnxopt import testing
from onnxopt.optimizer.schedule import describe
from onnxopt.testing import SIZES, untied_feeds
from tests.support import (
    I64_MAX,
    assert_holds,
    assert_same,
    feeds_for,
    optimized,
    session,
)

EXACT = {entry.name: entry.exact for entry in describe()}


def parse(inputs, body, opset=18, **constants):
    outputs = ", ".join(sorted(set(re.findall(r"\by\d?\b", body))))
    body = body.replace("END", str(I64_MAX))
    return testing.parse(f"({inputs}) => ({outputs}) {{ {body} }}", opset, constants)


def typed(original):
    """The checker wants a dtype and a rank on each output."""
    arrays = session(original).run(None, next(valid_feeds(original)))
    for info, array in zip(original.graph.output, arrays, strict=True):
        dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
        info.type.CopyFrom(helper.make_tensor_type_proto(dtype, [None] * array.ndim))
    return original


def valid_feeds(original, specials=False, sizes=SIZES):
    return accepted(original, feeds_for(original, sizes, specials))


def accepted(original, feeds):
    loaded = session(original)
    for feed in feeds:
        try:
            loaded.run(None, feed)
        except Exception:  # not a valid input
            continue
        yield feed


@dataclass
class Case:
    """With `after`, the rule must turn `before` into it. Without, it is a near miss.

    That is with dim names trusted. By default, the result must also hold where they differ.
    """

    rule: str
    inputs: str
    before: str
    after: str | None = None
    opset: int = 18
    constants: dict = field(default_factory=dict)
    fusions_hold: bool = True

    def check(self):
        original = typed(parse(self.inputs, self.before, self.opset, **self.constants))
        trusting = {"trust_dim_names": True}
        report = onnxopt.optimize(original, verify=False, **trusting).report
        fired = {entry["name"] for entry in report["passes"] if entry["changes"]}
        assert (self.rule in fired) == (self.after is not None), fired
        exact = all(EXACT[name] for name in fired)
        result = assert_holds(
            original,
            valid_feeds(original, specials=exact),
            exact=exact,
            options=trusting,
            fusions_hold=self.fusions_hold,
        )
        before, after = session(original), session(optimized(original))
        for feed in accepted(original, untied_feeds(original)):
            assert_same(before.run(None, feed), after.run(None, feed))
        if self.after is not None:
            testing.assert_same_structure(result, parse(self.inputs, self.after, self.opset))


def each(cases):
    return pytest.mark.parametrize(
        "case", cases, ids=lambda c: c.rule + "-miss" * (c.after is None)
    )
