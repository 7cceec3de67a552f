import os
import subprocess
import sys

import onnx
import pytest

from models.demo import build


@pytest.fixture
def cli(tmp_path):
    """Runs the command beside `in.onnx`, whatever the colour settings of whoever runs the tests."""
    onnx.save(build(), tmp_path / "in.onnx")
    plain = {name: value for name, value in os.environ.items() if "COLOR" not in name}

    def run(*arguments, env=None, **options):
        return subprocess.run(
            [sys.executable, "-m", "onnxopt", *arguments],
            cwd=tmp_path,
            env={**plain, **(env or {})},
            text=True,
            **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options},
        )

    return run
