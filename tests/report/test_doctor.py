"""`onnxopt doctor` tries the jagged ops on their functions and on the kernels."""

import json

import pytest

import onnxopt
from onnxopt.report import doctor
from onnxopt.runtime import library
from tests.support import cli


@pytest.mark.skipif(library.find_library() is None, reason="the op library was not built")
def test_doctor_tries_the_kernels():
    done = cli(".", "doctor", "--json", "-")
    assert (done.returncode, done.stderr) == (0, "")
    data = json.loads(done.stdout)
    assert data["library"] == onnxopt.library_path()
    assert (data["jagged_ops"]["bodies"], data["jagged_ops"]["cpu"]) == ("ok", "ok")


def test_doctor_reports_a_library_that_does_not_load(monkeypatch, tmp_path):
    (tmp_path / "broken.so").write_text("not a library")
    monkeypatch.setattr(library, "find_library", lambda: tmp_path / "broken.so")
    states = doctor.examine()["jagged_ops"]
    assert states["bodies"] == "ok"
    assert states["cpu"].startswith("failed") and "broken.so" in states["cpu"]
