"""EmbeddingBag against torch.nn.functional.embedding_bag."""

import numpy as np
import pytest

from tests.jagged.bag_cases import KINDS, bags, pool

pytestmark = pytest.mark.torch


@pytest.mark.parametrize(("mode", "weighted"), KINDS)
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("width", [1, 16, 50, 64, 128])
def test_torch_pools_alike(engine, width, dtype, mode, weighted):
    import torch

    random = np.random.default_rng(width)
    case = bags([0, *random.integers(0, 40, 60), 600, 0], width, dtype, weighted, rows=1000)
    case["table"] = random.standard_normal((1000, width)).astype(dtype)
    # In float32, which is what our sums are held in.
    given = {name: torch.from_numpy(array) for name, array in case.items()}
    wanted = torch.nn.functional.embedding_bag(
        given["indices"],
        given["table"].float(),
        given["offsets"],
        mode=mode,
        per_sample_weights=given["weights"].float() if weighted else None,
        include_last_offset=True,
    )
    found = pool(engine, case, mode=mode)
    assert found.dtype == dtype
    np.testing.assert_allclose(found, wanted.numpy(), rtol=np.finfo(dtype).eps, atol=1e-4)
