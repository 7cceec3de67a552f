"""A product with a repeated operand keeps its result, wherever and however it is repeated."""

import numpy as np
import onnx
import pytest
from hypothesis import event, given, note
from hypothesis import strategies as st

from onnxopt import optimize
from tests.properties.effort import effort
from tests.rules.harness import accepted, parse
from tests.support import assert_same, optimized, plain_session, rand, session

pytestmark = pytest.mark.slow


def listed(items):
    return f"[{','.join(map(str, items))}]"


def target(name, sizes):
    """Compute a list of sizes, each a number or an axis of an input, as exporters do."""
    parts = [f"{name}{i}" if isinstance(s, tuple) else listed([s]) for i, s in enumerate(sizes)]
    picks = (
        f"{name}{i} = Gather({size[0]}_shape, [{size[1]}])"
        for i, size in enumerate(sizes)
        if isinstance(size, tuple)
    )
    return f"{'  '.join(picks)}  {name} = Concat<axis=0>({', '.join(parts)})"


def repetition(random, shape, axis, times):
    """Make `r` of `x`, with `times` as much along an axis. Some of these only look like copies."""
    count, form = shape[axis], random.choice(["Concat", "Gather", "Tile", *["Reshape"] * 5])
    if form == "Concat":
        parts = random.choices(["x", "negated"], [9, 1], k=times)
        return f"negated = Neg(x)  r = Concat<axis={axis}>({', '.join(parts)})"
    if form == "Gather":
        indices = random.choice([np.repeat, np.tile])(range(count), times).tolist()
        indices = random.sample(indices, len(indices)) if random.random() < 0.2 else indices
        return f"r = Gather<axis={axis}>(x, {listed(indices)})"
    if form == "Tile":
        return f"r = Tile(x, {listed(times if i == axis else 1 for i in range(len(shape)))})"
    place = random.choice([axis, axis + 1, axis + 1, random.randrange(len(shape) + 1)])
    sizes = [
        size if isinstance(size, int) else (random.choice(["x", "x", "twin"]), i)
        for i, size in enumerate(shape)
    ]
    op = random.choice(["Expand", "Expand", "Tile"])
    wide = list(sizes) if op == "Expand" and random.random() < 0.7 else [1] * len(shape)
    wide.insert(place, times)
    sizes[axis] = count * times
    if random.random() < 0.3:
        sizes[random.randrange(len(sizes))] = -1
    return f"""x_shape = Shape(x)  twin_shape = Shape(twin)  {target("wide", wide)}
        {target("merged", sizes)}  u = Unsqueeze(x, [{place}])  e = {op}(u, wide)
        r = Reshape<allowzero={int(-1 not in sizes and random.random() < 0.5)}>(e, merged)"""


def product(random):
    """Return a model, and the shapes of its inputs with a letter for each free size."""
    rank, times = random.randint(3, 5), random.randint(2, 3)
    shape = [random.choice([1, 2, 3, letter, letter]) for letter in "ABCDE"[:rank]]
    axis = random.choice([rank - 3, random.randrange(rank)])
    shape[axis] = random.randint(1, 3)
    body, last = repetition(random, shape, axis, times), "r"
    sizes = [size * times if i == axis else size for i, size in enumerate(shape)]
    for step in range(random.randint(0, 3)):
        perm = random.choice(
            [[*range(rank - 2), rank - 1, rank - 2], random.sample(range(rank), rank)]
        )
        node = random.choice(
            ["Mul(@, 0.5)", "Div(@, 3.0)", *[f"Transpose<perm={listed(perm)}>(@)"] * 2]
        )
        sizes = [sizes[i] for i in perm] if "perm" in node else sizes
        body, last = f"{body}  s{step} = {node.replace('@', last)}", f"s{step}"
    batch = [random.choice([size] * 6 + [1, "F"]) for size in sizes[random.random() < 0.1 : -2]]
    free = random.choice([1, 2, "G"])
    if random.random() < 0.7:
        other, operands = [*batch, free, sizes[-2]], f"other, {last}"
    else:
        other, operands = [*batch, sizes[-1], free], f"{last}, other"
    body += f"  p = MatMul({operands})  y = {random.choice(['Neg(p)', 'Mul(p, 0.25)'])}"
    shapes = {"x": shape, "twin": shape, "other": other}
    inputs = ", ".join(f"float{listed(sizes)} {name}" for name, sizes in shapes.items())
    return parse(inputs, body, random.choice([14, 18])), shapes


def feeds(random, shapes, tied):
    """Sizes are small and often 0. Unless `tied`, those of one name sometimes differ."""
    for _ in range(40):
        named = {letter: random.choice([0, 1, 2, 3, 3]) for letter in "ABCDEG"}
        named["F"] = random.choice([1, 2, 3, 4, 6, 9])

        def size(dim, named=named):
            differs = not tied and random.random() < 0.2
            return dim if isinstance(dim, int) else random.randrange(3) if differs else named[dim]

        yield {name: rand(*map(size, shape), seed=len(name)) for name, shape in shapes.items()}


@effort(2)
@given(st.randoms(use_true_random=True), st.booleans())
def test_products_of_repeated_operands(random, tied):
    original, shapes = product(random)
    note(onnx.printer.to_text(original))
    result = optimize(original, verify=False, trust_dim_names=tied)
    changes = {entry["name"]: entry["changes"] for entry in result.report["passes"]}
    event(f"rewritten: {bool(changes.get('multiply_without_repeat'))}")
    before, after, fused = session(original), session(result.model), plain_session(result.model)
    for feed in accepted(original, feeds(random, shapes, tied)):
        note(str({name: array.shape for name, array in feed.items()}))
        expected = before.run(None, feed)
        assert_same(expected, after.run(None, feed))
        if all(array.size for array in feed.values()):
            assert_same(expected, fused.run(None, feed))
    assert optimized(result.model, trust_dim_names=tied) == result.model
