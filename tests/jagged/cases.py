"""Inputs for the jagged ops, models that take them, and the results worked out in numpy.

A case is a dict of arrays under the op's input names. One with `indices` is an index select.
"""

import numpy as np
from onnx import helper

from onnxopt import jagged

MOVED = ("lengths", "values", "weights")
FORMS = ("1d", "2d", "variable", "select")
DTYPES = "float32 int64 int32 float16 float64 uint8 int8 int16 uint16 uint32 uint64 bool".split()  # noqa: SIM905


def reference(case):
    lengths, select = case["lengths"], "indices" in case
    cells = np.arange(lengths.size).reshape(lengths.shape)
    if select:
        cells = cells[:, case["indices"]]
    elif "batch_sizes" in case:
        keys = np.split(cells, np.cumsum(case["batch_sizes"])[:-1])
        cells = np.concatenate([cells[:0], *(keys[key] for key in case["permute"])])
    else:
        cells = cells[case["permute"]]
    ends = np.cumsum(lengths.ravel(), dtype=np.int64)
    lists = (np.arange(ends[cell] - lengths.flat[cell], ends[cell]) for cell in cells.ravel())
    rows = np.concatenate([np.arange(0), *lists])
    return [lengths.ravel()[cells], *(case[name][rows] for name in MOVED[1:] if name in case)]


def with_totals(case):
    lengths, values, *_ = reference(case)
    samples = {"total_samples": np.array(lengths.size)} if "batch_sizes" in case else {}
    return {**case, "total": np.array(len(values)), **samples}


def noise(random, shape, dtype):
    """Any bits at all, so NaNs with payloads and -0.0 among them."""
    dtype = np.dtype(dtype)
    data = random.integers(0, 2 if dtype.kind == "b" else 256, (*shape, dtype.itemsize), np.uint8)
    return data.view(dtype).reshape(shape)


def sizes(random, shape, mean):
    """Even, nearly all empty, or with one that outweighs the rest."""
    drawn, style = random.integers(0, 2 * mean + 1, shape), random.integers(3)
    if style == 1:
        drawn *= random.random(shape) < 0.05
    if style == 2 and drawn.size:
        drawn.flat[random.integers(drawn.size)] = random.integers(1000, 9000)
    return drawn


def random_case(seed, form=None):
    random = np.random.default_rng(seed)

    def pick(*options):
        return options[random.integers(len(options))]

    def integers(array):
        return np.asarray(array, pick(np.int32, np.int64))

    form, keys = form or FORMS[seed % 4], pick(0, 1, 2, 5, 26, 1100)
    batch = pick(0, 1, 2) if keys > 100 else pick(0, 1, 3, 70, 600)
    case, shape = {}, (keys,) if form == "1d" else (keys, batch)
    if form == "variable":
        case["batch_sizes"] = integers(sizes(random, keys, batch))
        shape = (case["batch_sizes"].sum(),)
    case["lengths"] = integers(sizes(random, shape, pick(1, 4, 20)))
    choices = batch if form == "select" else keys
    count = pick(0, 1, choices // 2, 2 * choices) if choices else 0
    order = pick(random.permutation(choices), random.integers(0, max(choices, 1), count))
    case["indices" if form == "select" else "permute"] = integers(order)
    for name in MOVED[1 : pick(2, 3)]:
        trailing = pick((), (), (), (3,), (2, 2), (0,))
        case[name] = noise(random, (case["lengths"].sum(), *trailing), pick(*DTYPES))
    totals = with_totals(case)
    return case | {name: totals[name] for name in totals if name not in case and pick(0, 1)}


def small_case(form, **changes):
    """Three keys and ten values, with weights. A change of None removes an input."""
    case = {
        "1d": {"permute": [2, 0, 1], "lengths": [3, 3, 4]},
        "2d": {"permute": [2, 0, 1], "lengths": [[1, 2], [3, 0], [0, 4]]},
        "variable": {"permute": [2, 0, 1], "lengths": [1, 2, 3, 0, 0, 4], "batch_sizes": [1, 3, 2]},
        "select": {"indices": [1, 0], "lengths": [[1, 2], [3, 0], [0, 4]]},
    }[form] | {"values": np.arange(10), "weights": np.arange(10, dtype=np.float32) / 2}
    return {name: np.asarray(data) for name, data in (case | changes).items() if data is not None}


def build(case, opset=18, bodies=True, ranks=True):
    """A model of one node, with every operand an input and every dim dynamic."""

    def info(name, like):
        dtype = helper.np_dtype_to_tensor_dtype(case[like].dtype)
        return helper.make_tensor_value_info(
            name, dtype, [None] * case[like].ndim if ranks else None
        )

    outputs = [info(f"new_{name}", name) for name in MOVED if name in case]
    make = jagged.index_select_node if "indices" in case else jagged.permute_node
    node = make(**{name: name for name in case}, outputs=[output.name for output in outputs])
    graph = helper.make_graph([node], "jagged", [info(name, name) for name in case], outputs)
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])
    jagged.add_bodies(model)
    if not bodies:
        del model.functions[:]
    return model


def assert_same_bits(found, wanted):
    assert [(a.dtype, a.shape) for a in found] == [(a.dtype, a.shape) for a in wanted]
    for ours, theirs in zip(found, wanted, strict=True):
        np.testing.assert_array_equal(ours.ravel().view(np.uint8), theirs.ravel().view(np.uint8))
