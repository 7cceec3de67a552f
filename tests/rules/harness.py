"""Rule tests as text in, text out.

Graphs are in ONNX's text syntax, with two conveniences for operands. A literal such as `2.0`, `3`
or `[0, -1]` is a float or int64 constant, and `W4x3` is a random weight of that shape (`P4x3` a
positive one). In an expected graph, `W` stands for any constant. Outputs are `y` and `y2`, `y3`.
"""

import ast
import re
from dataclasses import dataclass, field

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import onnxopt
from onnxopt.optimizer.schedule import describe
from tests.properties.random_graphs import SPECIALS
from tests.support import (
    I64_MAX,
    assert_holds,
    assert_same,
    feeds_for,
    model,
    optimized,
    rand,
    session,
    untied_feeds,
)

EXACT = {entry.name: entry.exact for entry in describe()}
SIZES = ((2, 3, 5, 4), (1, 1, 1, 1), (4, 1, 2, 3), (0, 3, 2, 2), (2, 0, 3, 3))
_LITERAL = re.compile(r"(?<!\w)\[[-\d.e, ]*\]|(?<![\w.])-?\d[\d.]*(?:e-?\d+)?(?![\d,]*\])")


def parse(inputs, body, opset=18, **constants):
    def literal(match):
        array = np.array(ast.literal_eval(match[0]))
        constants[name := f"literal{len(constants)}"] = (
            array.astype(np.float32) if "." in match[0] else array.astype(np.int64)
        )
        return name

    body = body.replace("END", str(I64_MAX))
    body = re.sub(r"\([^()]*\)", lambda operands: _LITERAL.sub(literal, operands[0]), body)
    for name in dict.fromkeys(re.findall(r"\b[WP]\d[\dx]*[a-w]?\b", body)):
        array = rand(*map(int, re.findall(r"\d+", name)), seed=len(constants))
        constants[name] = np.abs(array) + np.float32(0.5) if name[0] == "P" else array
    domains = {"com.microsoft": 1} if "com.microsoft" in body else None
    outputs = ", ".join(sorted(set(re.findall(r"\by\d?\b", body))))
    return model(f"({inputs}) => ({outputs}) {{ {body} }}", opset, domains=domains, **constants)


def typed(original):
    """The checker wants a dtype and a rank on each output."""
    arrays = session(original).run(None, next(valid_feeds(original)))
    for info, array in zip(original.graph.output, arrays, strict=True):
        dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
        info.type.CopyFrom(helper.make_tensor_type_proto(dtype, [None] * array.ndim))
    return original


def _rounded(value):
    if isinstance(value, list):
        return [_rounded(item) for item in value]
    return float(f"{value:.5g}") if isinstance(value, float) else value


def structure(subject):
    """Each output as a tree, free of names. An Identity in front of an output does not count."""
    trees = {
        t.name: ("constant", _rounded(numpy_helper.to_array(t).tolist()))
        for t in subject.graph.initializer
    }
    for node in subject.graph.node:
        operands = [trees.get(name, name) for name in node.input]
        attributes = {a.name: _rounded(helper.get_attribute_value(a)) for a in node.attribute}
        for position, name in enumerate(node.output):
            trees[name] = (
                operands[0]
                if node.op_type == "Identity"
                else (node.op_type, position, attributes, *operands)
            )
    return [trees[info.name] for info in subject.graph.output]


def _masked(found, wanted):
    """`found`, with `W` for each constant that `wanted` does not spell out."""
    if wanted == "W" and found[0] == "constant":
        return "W"
    if isinstance(found, tuple) and isinstance(wanted, tuple) and len(found) == len(wanted):
        return tuple(map(_masked, found, wanted))
    return found


def valid_feeds(original, specials=False, sizes=SIZES):
    return accepted(original, feeds_for(original, sizes), specials)


def accepted(original, feeds, specials=False):
    loaded = session(original)
    for feed in feeds:
        for array in feed.values() if specials else ():
            if array.dtype.kind == "f":
                array.flat[: 2 * len(SPECIALS) : 2] = SPECIALS[: (array.size + 1) // 2]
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
            wanted = structure(parse(self.inputs, self.after, self.opset))
            found = list(map(_masked, structure(result), wanted))
            assert found == wanted, onnx.printer.to_text(result.graph)[-2000:]


def each(cases):
    return pytest.mark.parametrize(
        "case", cases, ids=lambda c: c.rule + "-miss" * (c.after is None)
    )
