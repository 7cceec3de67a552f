"""Inputs for EmbeddingBag, models that take them, and the results worked out in numpy.

A case is a dict of arrays under the op's input names.
"""

import numpy as np
from onnx import helper

from onnxopt import jagged

# The mode, and whether there are weights.
KINDS = [("sum", False), ("sum", True), ("mean", False), ("max", False)]
# The standard ops pool these in one block, in several, one by one, and in chunks.
LENGTHS = {
    "short": [3, 0, 1, 7] * 5,
    "ones": [1] * 50,
    "all empty": [0] * 20,
    "many": [*range(41)] * 13,
    "long": [300, 0, 500] * 3,
    "skewed": [2, 0, 20_000, 1] + [1] * 20,
}


def reference(case, mode="sum"):
    """Python's slices and numpy's indices are those of strict=0."""
    table, offsets = case["table"], case["offsets"].tolist()
    pooled = np.zeros((len(offsets) - 1, table.shape[1]), np.float32)
    with np.errstate(all="ignore"):
        for bag, positions in enumerate(map(slice, offsets, offsets[1:])):
            rows = table[case["indices"][positions]].astype(np.float32)
            if "weights" in case:
                rows *= case["weights"][positions, None]
            if len(rows):
                pooled[bag] = rows.max(0) if mode == "max" else rows.sum(0) + np.float32(0)
                pooled[bag] /= len(rows) if mode == "mean" else 1
        return pooled.astype(table.dtype)


def bags(lengths, width, dtype=np.float32, weighted=False, seed=0, rows=50):
    """The numbers are so coarse that sums are exact in float32 in any order, but not in float16."""
    random = np.random.default_rng(seed)
    offsets = np.cumsum([0, *lengths], dtype=np.int64)
    case = {
        "table": (random.integers(-512, 513, (rows, width)) / 8).astype(dtype),
        "indices": random.integers(0, max(rows, 1), offsets[-1]),
        "offsets": offsets,
    }
    if weighted:
        case["weights"] = (random.integers(-8, 9, offsets[-1]) / 4).astype(dtype)
    return case


def small_bags(**changes):
    """Three bags, of which the second is empty, over four rows."""
    case = {
        "table": np.float32([[1, -2], [3, -4], [5, -6], [7, -8]]),
        "indices": [0, 2, 3, 1, 1],
        "offsets": [0, 2, 2, 5],
    }
    return {name: np.asarray(data) for name, data in (case | changes).items()}


def build(case, opset=18, bodies=True, ranks=True, **attributes):
    """A model of one node, with every operand an input and every dim dynamic."""

    def info(name, like):
        dtype = helper.np_dtype_to_tensor_dtype(like.dtype)
        return helper.make_tensor_value_info(name, dtype, [None] * like.ndim if ranks else None)

    node = jagged.embedding_bag_node(**{name: name for name in case}, output="pooled", **attributes)
    inputs = [info(name, array) for name, array in case.items()]
    graph = helper.make_graph([node], "bags", inputs, [info("pooled", case["table"])])
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])
    jagged.add_bodies(model)
    if not bodies:
        del model.functions[:]
    return model


def load(engine, case, threads=3, **options):
    """A function from cases like this one to results. A kernel gets a model without bodies."""
    session = engine.session(build(case, bodies=not engine.library, **options), threads)
    return lambda feed: session.run(None, feed)[0]


def pool(engine, case, **options):
    return load(engine, case, **options)(case)


def assert_same_numbers(found, wanted):
    """To the bit, but any NaN stands for any other."""
    np.testing.assert_array_equal(found, wanted, strict=True)
    zeros = wanted == 0
    np.testing.assert_array_equal(np.signbit(found[zeros]), np.signbit(wanted[zeros]))
