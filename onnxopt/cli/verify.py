import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from click import argument

import onnxopt
from onnxopt.cli.flags import FILE, check_options, checking, json_option, trust_option
from onnxopt.cli.helptext import command
from onnxopt.cli.output import check_json_path, deliver


@command("onnxopt verify original.onnx converted.onnx --feed in.npz")
@argument("a", type=FILE)
@argument("b", type=FILE)
@check_options
@trust_option(checking)
@json_option
def verify(a: Path, b: Path, json_path: Path | None, **keywords: Any) -> None:
    """Tell whether B computes what A does. The exit status is 0 only if they agree."""
    from onnxopt.cli.terminal import show_verdict
    from onnxopt.storage.arrays import source_files

    check_json_path(
        json_path, a, b, *source_files(keywords["feed"]), *map(Path, keywords["op_library"])
    )
    verdict = onnxopt.verify(a, b, **keywords)
    deliver(asdict(verdict), json_path, show_verdict)
    sys.exit(0 if verdict else 1)
