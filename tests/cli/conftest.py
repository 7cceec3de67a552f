import os

import onnx
import pytest

from models.demo import build
from tests import support


@pytest.fixture
def cli(tmp_path):
    """Runs the command beside `in.onnx`, whatever the colour settings of whoever runs the tests."""
    onnx.save(build(), tmp_path / "in.onnx")
    plain = {name: value for name, value in os.environ.items() if "COLOR" not in name}

    def run(*arguments, env=None, **options):
        return support.cli(tmp_path, *arguments, env={**plain, **(env or {})}, **options)

    return run
