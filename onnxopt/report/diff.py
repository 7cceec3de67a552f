"""Define diff(), which compares two models tensor by tensor and may write the page of that."""

import os

from onnxopt.common.options import Feeds, Paths, Shapes, library_paths
from onnxopt.report import Data, rendering
from onnxopt.report.destinations import check_writable, protected_files, write_report
from onnxopt.storage.reader import ModelSource
from onnxopt.verification.diff import compare_tensors
from onnxopt.verification.verdict import Settings


def diff(
    a: ModelSource,
    b: ModelSource,
    *,
    feed: Feeds | None = None,
    check_shape: Shapes | None = None,
    op_library: Paths | None = None,
    timeout: float | None = None,
    report: str | os.PathLike[str] | None = None,
) -> Data:
    """Compare each tensor of `b` with the one of the same name in `a`, and return plain data.

    Each model is a path or a ModelProto, and the keywords are the flags of `onnxopt diff`. Raises
    InputError for a bad model or feed, and RunError if nothing can be run or onnxruntime crashes.
    """
    libraries, page = library_paths(op_library), None
    settings = Settings(feed=feed, op_library=libraries, timeout=timeout, check_shape=check_shape)
    if report is not None:
        protected = protected_files({"a": a, "b": b, "feed": feed, "op_library": libraries})
        page = check_writable(report, "the HTML report", protected)
    data = compare_tensors(a, b, settings)
    if page is not None:
        write_report(page, rendering.diff_page(data))
    return data
