"""Our ops against the real FBGEMM and TorchRec."""

import numpy as np
import pytest

from tests.jagged.cases import assert_same_bits, random_case

pytestmark = pytest.mark.torch
SEEDS = pytest.mark.parametrize("number", range(25))


@pytest.fixture(scope="module")
def torch():
    import fbgemm_gpu  # noqa: F401 (it registers its ops)
    import torch

    return torch


def plain_case(number, form):
    """Within what FBGEMM takes: flat values and weights of the usual dtypes, and int32 indices."""
    case, random = random_case(number, form), np.random.default_rng(number)
    rows, order = len(case["values"]), "indices" if form == "select" else "permute"
    case = {name: case[name] for name in (order, "lengths", "batch_sizes") if name in case}
    case |= {order: case[order].astype(np.int32), "values": random.integers(0, 2**40, rows)}
    return case | ({"weights": random.random(rows, np.float32)} if number % 2 else {})


def operands(torch, case):
    names = ("permute", "lengths", "values", "weights")
    return [torch.from_numpy(case[name]) if name in case else None for name in names]


def arrays(tensors):
    return [tensor.numpy() for tensor in tensors if tensor is not None]


@SEEDS
@pytest.mark.parametrize("form", ["1d", "2d"])
def test_fbgemm_permutes(torch, engine, form, number):
    case = plain_case(number, form)
    op = getattr(torch.ops.fbgemm, f"permute_{form.upper()}_sparse_data")
    assert_same_bits(engine.run(case), arrays(op(*operands(torch, case))))


@SEEDS
def test_fbgemm_permute_of_flat_lengths(torch, engine, number):
    case = next(c for n in range(number * 20, 10**4) if (c := plain_case(n, "2d"))["lengths"].size)
    permute, lengths, *rest = operands(torch, case)
    wanted = torch.ops.fbgemm.permute_2D_sparse_data_input1D(
        permute, lengths.ravel(), rest[0], lengths.shape[1], rest[1]
    )
    lengths, *others = engine.run(case)
    assert_same_bits([lengths.ravel(), *others], arrays(wanted))


@SEEDS
def test_fbgemm_index_select_one_key_at_a_time(torch, engine, number):
    """`keyed_jagged_index_select_dim1` has no CPU kernel, but it is this op on each key."""
    case = next(
        c
        for n in range(number * 20, 10**4)
        if 0 < len((c := plain_case(n, "select"))["lengths"]) < 100 and c["indices"].size
    )
    lengths, indices = torch.from_numpy(case["lengths"]), torch.from_numpy(case["indices"])
    found = engine.run(case)
    for name, ours in zip(("values", "weights"), found[1:], strict=False):
        keys = torch.from_numpy(case[name]).split(lengths.sum(1).tolist())
        parts = [
            torch.ops.fbgemm.jagged_index_select(v[:, None], n, indices)
            for v, n in zip(keys, lengths, strict=True)
        ]
        wanted = [
            torch.stack([part[1] for part in parts]),
            torch.cat([part[0] for part in parts])[:, 0],
        ]
        assert_same_bits([found[0], ours], arrays(wanted))


@SEEDS
@pytest.mark.parametrize("form", ["2d", "variable"])
def test_torchrec_permute(torch, engine, form, number):
    from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

    case = next(
        c
        for n in range(number * 20, 10**4)
        if (c := plain_case(n, form))["lengths"].size and c["permute"].size
    )
    _, lengths, values, weights = operands(torch, case)
    variable = form == "variable"
    batch = (
        {"stride_per_key_per_rank": case["batch_sizes"][:, None].tolist()}
        if variable
        else {"stride": lengths.shape[1]}
    )
    keys = [f"f{i}" for i in range(len(case["batch_sizes"] if variable else lengths))]
    wanted = KeyedJaggedTensor(keys, values, weights, lengths.ravel(), **batch).permute(
        case["permute"].tolist()
    )
    lengths, *others = engine.run(case)
    assert_same_bits(
        [lengths.ravel(), *others],
        arrays([wanted.lengths(), wanted.values(), wanted.weights_or_none()]),
    )
