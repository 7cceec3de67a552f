"""Divide a sweep between `make test` and `make test-slow`."""

import pytest


def sampled(values, every):
    """Parameters for one argument, of which all are slow but the first of each `every`."""
    return [
        pytest.param(value, marks=pytest.mark.slow) if index % every else value
        for index, value in enumerate(values)
    ]
