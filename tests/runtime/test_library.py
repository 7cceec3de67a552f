"""`onnxopt.session` and `library_path` bring the op library into onnxruntime."""

import onnx
import onnxruntime
import pytest

import onnxopt
from onnxopt.runtime import library
from tests.jagged.cases import assert_same_bits, build, reference, small_case
from tests.support import session

pytestmark = pytest.mark.skipif(
    library.find_library() is None, reason="the op library was not built"
)


def test_session_takes_any_source_and_options_twice(tmp_path):
    case, options = small_case("2d"), onnxruntime.SessionOptions()
    subject, path = build(case, bodies=False), tmp_path / "model.onnx"
    onnx.save(subject, path)
    for source in (subject, subject.SerializeToString(), path, str(path)):
        loaded = onnxopt.session(source, options, providers=["CPUExecutionProvider"])
        assert_same_bits(loaded.run(None, case), reference(case))
    with pytest.raises(Exception, match="JaggedPermute"):
        session(subject)


def test_session_takes_options_in_which_the_user_has_registered_the_library():
    case, options = small_case("2d"), onnxruntime.SessionOptions()
    options.register_custom_ops_library(onnxopt.library_path())
    assert_same_bits(
        onnxopt.session(build(case, bodies=False), options).run(None, case), reference(case)
    )
