"""Test a rule as text in, text out. docs/writing-a-rule.md is the guide.

Graphs are in ONNX's text syntax, with two conveniences for operands. A literal such as `2.0`, `3`
or `[0, -1]` is a float or int64 constant, and `W4x3` is a random weight of that shape (`P4x3` a
positive one). In an expected graph, `W` stands for any constant.
"""

import ast
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, helper, numpy_helper

from onnxopt.common.errors import InputError, RunError
from onnxopt.common.options import library_paths
from onnxopt.ir import Array
from onnxopt.optimizer.pipeline import optimize
from onnxopt.optimizer.schedule import all_rules, describe
from onnxopt.rewrite.rules import RuleSet, RuleSources, Stage
from onnxopt.runtime.session import Session

__all__ = ["assert_rewrites", "assert_unchanged", "parse"]

Feed = dict[str, Array]

# In each feed, the named dims take one row of these sizes, in order of appearance.
SIZES = ((2, 3, 5, 4), (1, 1, 1, 1), (4, 1, 2, 3), (0, 3, 2, 2), (2, 0, 3, 3))
_LONGER_SIZES = (
    (2, 61, 37, 5),
    (1, 130, 17, 9),
    (0, 19, 23, 2),
)  # past the windows of convolutions
SPECIALS = np.array([0.0, -0.0, np.nan, np.inf, -np.inf], np.float32)
_LITERAL = re.compile(r"(?<!\w)\[[-\d.e, ]*\]|(?<![\w.])-?\d[\d.]*(?:e-?\d+)?(?![\d,]*\])")


def assert_rewrites(
    before: str,
    after: str | None,
    rules: RuleSources | None = None,
    *,
    opset: int = 18,
    constants: Mapping[str, Array] | None = None,
    run: bool = True,
    **options: Any,
) -> None:
    """Assert that `before` becomes `after`, computes the same, and stays so in a second run.

    Only `rules` run if any are given, and otherwise all that is built in. Both graphs run at
    several sizes, among them 0 and 1. Exact rules must keep every bit, also of NaN, infinities
    and -0.0. `run=False` is for an op that onnxruntime lacks. Other keywords go to `optimize`.

    An alternative among the `rules` applies wherever it matches. Where its form is too long to
    write out, `after` may be None, which asks only that the rules change something.
    """
    original = parse(before, opset, constants)
    own = [] if rules is None else list(RuleSet(rules))
    options = {"verify": False, "rules": own, "only": [rule.name for rule in own], **options}
    if choices := [{"form": rule.name} for rule in own if rule.stage is Stage.TUNE]:
        options["decisions"] = {"choices": choices}
    result = optimize(original, **options)
    fired = {entry["name"] for entry in result.report["passes"] if entry["changes"]}
    if after is not None:
        assert_same_structure(result.model, parse(after, opset, constants))
    elif fired.isdisjoint(rule.name for rule in own):
        raise AssertionError("the rules have changed nothing")
    exact = all(entry.exact for entry in describe(all_rules(own)) if entry.name in fired)
    feeds = [*feeds_for(original, SIZES + _LONGER_SIZES * bool(choices), exact)]
    feeds += [] if options.get("trust_dim_names") else untied_feeds(original)
    if run:
        _assert_same_results(original, result.model, feeds, exact, options.get("op_library", ()))
    assert_same_structure(optimize(result.model, **options).model, result.model)


def assert_unchanged(text: str, rules: RuleSources | None = None, **keywords: Any) -> None:
    """Assert that the graph is a near miss, which stays as it is."""
    assert_rewrites(text, text, rules, **keywords)


def parse(text: str, opset: int = 18, constants: Mapping[str, Array] | None = None) -> ModelProto:
    """Make a model of a graph such as `(float[N] x) => (y) { y = Mul(x, 2.0) }`."""
    named = dict(constants or {})

    def name_literal(match: re.Match[str]) -> str:
        dtype = np.float32 if "." in match[0] or "e" in match[0] else np.int64
        named[name := f"literal{len(named)}"] = np.array(ast.literal_eval(match[0]), dtype)
        return name

    signature, brace, body = text.partition("{")
    body = re.sub(r"\([^()]*\)", lambda operands: _LITERAL.sub(name_literal, operands[0]), body)
    for name in dict.fromkeys(re.findall(r"\b[WP]\d[\dx]*[a-w]?\b", body)):
        shape = [int(size) for size in re.findall(r"\d+", name)]
        array = np.random.default_rng([len(named), *shape]).standard_normal(shape).astype("f4")
        named[name] = np.abs(array) + np.float32(0.5) if name[0] == "P" else array
    domains = dict.fromkeys(re.findall(r"= *([a-z][\w.]*)\.[A-Z]\w*", body), 1)
    imports = ", ".join(f'"{domain}": {n}' for domain, n in {"": opset, **domains}.items())
    header = f"<ir_version: 10, opset_import: [{imports}]> {'g' * text.lstrip().startswith('(')}"
    try:
        model = onnx.parser.parse_model(f"{header} {signature}{brace}{body}")
    except onnx.parser.ParseError as error:
        raise InputError(f"cannot parse the graph: {error}") from None
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in named.items())
    return model


def assert_same_structure(found: ModelProto, expected: ModelProto) -> None:
    """Assert that each output is the same tree of ops, whatever the names in between."""
    if not _fits(_trees(found), _trees(expected)):
        raise AssertionError(f"the graph has become\n{onnx.printer.to_text(found.graph)[-2000:]}")


def _trees(model: ModelProto) -> tuple[Any, ...]:
    """Return each output as nested tuples of the ops, attributes and constants behind it."""
    trees: dict[str, Any] = {
        tensor.name: ("constant", _rounded(numpy_helper.to_array(tensor).tolist()))
        for tensor in model.graph.initializer
    }
    for node in model.graph.node:
        operands = [trees.get(name, name) for name in node.input]
        named = sorted(node.attribute, key=lambda attribute: attribute.name)
        attributes = tuple((a.name, _rounded(helper.get_attribute_value(a))) for a in named)
        for position, name in enumerate(node.output):
            trees[name] = (node.domain, node.op_type, position, attributes, *operands)
            if node.op_type == "Identity" and name in (info.name for info in model.graph.output):
                trees[name] = operands[0]  # it only gives an output its name
    return tuple(trees.get(info.name, info.name) for info in model.graph.output)


def _rounded(value: Any) -> Any:
    if isinstance(value, list):
        return [_rounded(item) for item in value]
    if isinstance(value, onnx.GraphProto):
        return _trees(ModelProto(graph=value))
    return f"{value:.5g}" if isinstance(value, float) else value


def _fits(found: Any, wanted: Any) -> bool:
    """Compare two trees. A value with several readers is a shared subtree, and is compared once."""
    pending, seen = [(found, wanted)], set[tuple[int, int]]()
    while pending:
        a, b = pending.pop()
        if not isinstance(a, tuple) or not isinstance(b, tuple):
            if not (a[0] == "constant" if b == "W" else a == b):
                return False
        elif len(a) != len(b):
            return False
        elif (id(a), id(b)) not in seen:
            seen.add((id(a), id(b)))
            pending += zip(a, b, strict=True)
    return True


def feeds_for(
    model: ModelProto, sizes: Iterable[Sequence[int]] = SIZES[:3], specials: bool = False
) -> Iterator[Feed]:
    """Yield random inputs for each row of sizes, with NaN and the like if `specials` is set."""
    stored = {tensor.name for tensor in model.graph.initializer}
    for row in sizes:
        random, named, feed = np.random.default_rng(row), dict[str, int](), {}
        for info in (info for info in model.graph.input if info.name not in stored):
            tensor = info.type.tensor_type
            shape = [
                dim.dim_value
                if dim.HasField("dim_value")
                else named.setdefault(dim.dim_param, row[len(named) % len(row)])
                for dim in tensor.shape.dim
            ]
            dtype = np.dtype(helper.tensor_dtype_to_np_dtype(tensor.elem_type))
            whole = random.integers(0, 2 if dtype.kind == "b" else 3, shape)
            draw = random.standard_normal(shape) if dtype.kind == "f" else whole
            array = feed[info.name] = np.array(draw, dtype)
            if specials and dtype.kind == "f":
                array.flat[: 2 * len(SPECIALS) : 2] = SPECIALS[: (array.size + 1) // 2]
        yield feed


def untied_feeds(model: ModelProto) -> Iterator[Feed]:
    """Yield inputs in which each dim in turn is 1 where the others are 3, and the reverse."""
    untied = ModelProto(graph=onnx.GraphProto(input=model.graph.input))
    untied.graph.initializer.extend(onnx.TensorProto(name=t.name) for t in model.graph.initializer)
    dims = [d for i in untied.graph.input for d in i.type.tensor_type.shape.dim if d.dim_param]
    for position, dim in enumerate(dims):
        dim.dim_param = f"d{position}"
    places, pairs = range(len(dims)), ((1, 3), (3, 1))
    rows = [[a if i == k else b for i in places] for k in places for a, b in pairs]
    return feeds_for(untied, rows)


def _assert_same_results(
    original: ModelProto, result: ModelProto, feeds: list[Feed], exact: bool, libraries: Any
) -> None:
    before, after = (
        Session(model.SerializeToString(), literal=True, op_libraries=library_paths(libraries))
        for model in (original, result)
    )
    names, runs = [info.name for info in original.graph.output], []
    for feed in feeds:
        with suppress(RunError):  # only what the original accepts counts
            runs.append((feed, before.run(names, feed)))
    if not runs:
        raise AssertionError("the original runs on none of the generated inputs")
    for feed, expected in runs:
        try:
            assert_same(expected, after.run(names, feed), exact)
        except (AssertionError, RunError) as error:
            raise AssertionError(f"the result differs on {feed}:\n{error}") from None


def assert_same(expected: Any, actual: Any, exact: bool = False) -> None:
    """Assert that two results agree up to rounding, or with `exact` up to the sign of a zero."""
    if isinstance(expected, dict):
        np.testing.assert_equal(list(actual), list(expected))
        expected, actual = (np.array(list(mapping.values())) for mapping in (expected, actual))
    if isinstance(expected, list):
        for wanted, found in zip(expected, actual, strict=True):
            assert_same(wanted, found, exact)
    elif expected.dtype.kind == "f" and not exact:
        rtol = 1e-2 if expected.itemsize == 2 else 1e-4
        np.testing.assert_allclose(actual, expected, rtol, rtol / 10, strict=True)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)
        if expected.dtype.kind == "f":
            zero = expected == 0
            np.testing.assert_array_equal(np.signbit(actual[zero]), np.signbit(expected[zero]))
