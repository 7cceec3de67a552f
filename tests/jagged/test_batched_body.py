"""BatchedEmbeddingBag without the library: its function, its signature and its shape."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import onnxopt
from onnxopt import InputError
from onnxopt.jagged import add_bodies, batched_bag_node
from tests.support import plain_session, rand


def table(rows, width, bits, seed=0):
    """What is stored, and the numbers that it stands for."""
    if bits > 8:
        stored = rand(rows, width, seed=seed).astype(f"f{bits // 8}")
        return stored, stored.astype(np.float32)
    codes = np.random.default_rng(seed).integers(0, 2**bits, (rows, width), np.uint8)
    header = (rand(rows, 2, seed=seed) * np.logspace(-7, 2, rows)[:, None]).astype("<f2")
    packed = codes if bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4
    scale, bias = header.astype(np.float32).T[..., None]
    return np.hstack([header.view(np.uint8), packed]), codes * scale + bias


def build(stored, opset=18, weights=None, **layout):
    names = [f"table{i}" for i in range(len(stored))]
    types = {"ids": 7, "offsets": 6, **({"weights": 1} if weights else {})}
    graph = helper.make_graph(
        [batched_bag_node("ids", "offsets", names, "y", weights=weights, **layout)],
        "bags",
        [helper.make_tensor_value_info(name, dtype, [name]) for name, dtype in types.items()],
        [helper.make_tensor_value_info("y", 1, [None, None])],
        list(map(numpy_helper.from_array, stored, names)),
    )
    built = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])
    add_bodies(built)
    return built


BITS, KEYS, TABLES = [32, 16, 8, 4], [2, 0, 0, 3, 2], [3, 2, 1, 0, 3]
STORED, NUMBERS = zip(*map(table, [20] * 4, [3, 5, 7, 6], BITS), strict=True)
LAYOUT = {"key_count": 4, "bits": BITS, "keys": KEYS, "feature_tables": TABLES}


@pytest.mark.parametrize("opset", [11, 18, 23])
@pytest.mark.parametrize("weighted", [False, True])
def test_against_numpy(opset, weighted):
    modes = ["sum"] * 5 if weighted else ["max", "mean", "sum", "max", "sum"]
    built = build(STORED, opset, "weights" if weighted else None, modes=modes, **LAYOUT)
    onnx.checker.check_model(built, full_check=True)
    session, random = plain_session(built), np.random.default_rng(0)
    for batch, longest in (0, 1), (1, 4), (3, 1), (30, 5), (2, 20_000):
        offsets = np.cumsum([0, *random.integers(0, longest, 4 * batch)]).astype(np.int32)
        ids, factors = random.integers(0, 20, offsets[-1]), random.random(offsets[-1], np.float32)
        blocks = [np.zeros((batch, NUMBERS[t].shape[1])) for t in TABLES]
        for block, key, t, mode in zip(blocks, KEYS, TABLES, modes, strict=True):
            rows = NUMBERS[t][ids].astype(float) * (factors[:, None] if weighted else 1)
            for b in range(batch):
                if len(bag := rows[offsets[key * batch + b] : offsets[key * batch + b + 1]]):
                    block[b] = getattr(bag, mode)(axis=0)
        feed = {"ids": ids, "offsets": offsets, **({"weights": factors} if weighted else {})}
        np.testing.assert_allclose(session.run(None, feed)[0], np.hstack(blocks), 1e-3, 1e-4)


@pytest.mark.parametrize(
    ("ids", "offsets"),
    [([20], [0, 1, 1, 1, 1]), ([-1], [0, 1, 1, 1, 1]), ([0], [0, 2, 2, 2, 2]), ([0], [0, 1, 1, 1])],
)
def test_bad_data_fails(ids, offsets):
    session = plain_session(build(STORED, **LAYOUT))
    with pytest.raises(Exception, match=r"out of|as many bags"):
        session.run(None, {"ids": np.array(ids), "offsets": np.array(offsets, np.int32)})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"key_count": 3}, "keys from 0 to 2"),
        ({"keys": [0]}, "for each feature"),
        ({"bits": [32, 16, 8, 2]}, "bits of 32, 16, 8 or 4"),
        ({"feature_tables": [0, 1, 2, 3, 4]}, "tables from 0 to 3"),
        ({"modes": ["min"] * 5}, "sum, mean or max"),
        ({"modes": ["max"] * 5, "weights": "weights"}, "need the mode sum"),
    ],
)
def test_a_bad_layout_is_refused(change, message):
    with pytest.raises(InputError, match=message):
        build(STORED, **LAYOUT | change)


def test_the_shape_is_known_and_the_op_can_be_avoided():
    options = {"dim": {"offsets": 13, "ids": 9}, "verify": False}
    result = onnxopt.optimize(build(STORED, **LAYOUT), require_static=True, **options).model
    assert [dim.dim_value for dim in result.graph.output[0].type.tensor_type.shape.dim] == [3, 27]
    plain = onnxopt.optimize(result, avoid_ops="ai.onnxopt", verify=False).model
    feed = {"ids": np.arange(9), "offsets": np.arange(13, dtype=np.int32) * 3 // 4}
    assert not plain.functions
    np.testing.assert_allclose(
        *(plain_session(m).run(None, feed)[0] for m in (plain, result)), 1e-6
    )
