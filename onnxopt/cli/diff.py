from pathlib import Path
from typing import Annotated, Any

from typer import Context, Exit

import onnxopt
from onnxopt.cli import flags
from onnxopt.cli.output import check_report_paths, publish


def diff(
    ctx: Context,
    a: Annotated[Path, flags.model_argument(metavar="A")],
    b: Annotated[Path, flags.model_argument(metavar="B")],
    feed: flags.Feed = None,
    check_shape: flags.CheckShape = None,
    op_library: flags.CheckLibrary = None,
    timeout: flags.Timeout = None,
    json_path: flags.JsonPath = None,
    page_path: flags.PagePath = None,
) -> None:
    """Show the error of each tensor that A and B share, and where it first jumps.

    \b
    Example:
      onnxopt diff float.onnx int8.onnx --feed in.npz --report diff.html
    """
    from onnxopt.cli.debugging import show_diff
    from onnxopt.storage.arrays import source_files

    protected = [a, b, *source_files(feed or ()), *map(Path, op_library or ())]
    check_report_paths(protected, json_path, page_path)
    data = onnxopt.diff(a, b, **flags.api_keywords(ctx))
    publish(data, json_path, show_diff, (page_path, _page) if page_path else None)
    raise Exit(0 if data["verdict"] == "agree" else 1)


def _page(data: dict[str, Any]) -> str:
    from onnxopt.report.pages.diff import diff_page

    return diff_page(data)
