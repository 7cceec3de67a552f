import pytest

from onnxopt.common.units import parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [(0, 0), ("12", 12), ("200MB", 200 * 10**6), ("200 MiB", 200 << 20), ("1.5g", 3 << 29)],
)
def test_sizes(text, size):
    assert parse_size(text) == size
