from pathlib import Path
from typing import Any

from click import argument

import onnxopt
from onnxopt.cli.completion import rule_names
from onnxopt.cli.console import complain
from onnxopt.cli.flags import (
    FILE,
    FILE_TEXT,
    check_options,
    checking,
    files_option,
    json_option,
    report_option,
    trust_option,
)
from onnxopt.cli.helptext import command, under
from onnxopt.cli.output import check_report_paths, deliver, progress

interface, target = under("Inputs and outputs"), under("Fitting a target")
rewrites, storage = under("Choosing rewrites"), under("Storage")


@command(
    "onnxopt optimize in.onnx out.onnx",
    "onnxopt optimize in.onnx out.onnx --dim batch=1 --report report.html",
    "onnxopt optimize in.onnx out.onnx --float16 --feed in.npz",
)
@argument("model", metavar="IN", type=FILE)
@argument("output", metavar="OUT", type=FILE_TEXT)
@interface("--dim", multiple=True, metavar="NAME=SIZE", help="Fix a named dim: batch=1.")
@interface("--input-shape", multiple=True, metavar="NAME:SIZES", help="Set a shape: x:1,3,224,224.")
@interface(
    "--set-input", multiple=True, metavar="NAME=VALUE", help="Pin an input: sr=16000, x=x.npy."
)
@interface("--inputs", multiple=True, metavar="NAMES", help="Start at these tensors.")
@interface("--outputs", multiple=True, metavar="NAMES", help="Return these tensors, cut the rest.")
@interface("--freeze-inputs", is_flag=True, help="Make constants of inputs with an initializer.")
@trust_option(interface)
@target("--opset", type=int, metavar="N", help="Raise the opset first, to use its newer ops.")
@target("--custom-ops", is_flag=True, help="Use onnxopt's ops for bags and jagged permutes.")
@target("--avoid-ops", multiple=True, metavar="OPS", help="Leave none of these: Gemm,HardSwish.")
@target("--require-static", is_flag=True, help="Write nothing unless every shape is fixed.")
@target("--float16", is_flag=True, help="Convert weights and arithmetic to float16.")
@target(
    "--keep-float32", multiple=True, metavar="NAMES", help="Ops or nodes that --float16 leaves."
)
@rewrites("--exact", is_flag=True, help="Use only rules that keep results bit for bit.")
@files_option(rewrites, "--rules", "A Python file with rules of your own.")
@rewrites(
    "--skip",
    multiple=True,
    metavar="NAME",
    shell_complete=rule_names,
    help="Leave out a pass or rule; see `onnxopt rules`.",
)
@rewrites(
    "--only",
    multiple=True,
    metavar="NAME",
    shell_complete=rule_names,
    help="Run only this pass or rule.",
)
@rewrites("--inline-functions", is_flag=True, help="Replace calls of functions by their bodies.")
@checking("--verify/--no-verify", default=True, help="Compare with the original first (default).")
@checking("--require-verified", is_flag=True, help="Write nothing that could not be checked.")
@check_options
@storage("--max-growth", metavar="SIZE", help="How much folding may add to the file: 0, 10MB.")
@storage(
    "--external-data/--no-external-data",
    default=None,
    help="Put the weights in OUT.data. Default: if IN has external data, or past 2 GB.",
)
@json_option
@report_option
def optimize(
    model: Path, output: str, json_path: Path | None, page_path: Path | None, **keywords: Any
) -> None:
    """Write a smaller model that computes the same. OUT may be IN."""
    from onnxopt.cli.terminal import show_optimization
    from onnxopt.storage.arrays import source_files

    if json_path or page_path:
        read = source_files([*keywords["feed"], *keywords["set_input"]])
        libraries = map(Path, keywords["op_library"] + keywords["rules"])
        check_report_paths(json_path, page_path, model, Path(output), *read, *libraries)
    given = {name: value for name, value in keywords.items() if value != ()}
    with progress() as tell:
        report = onnxopt.optimize(model, output, progress=tell, **given).report
    try:
        deliver(report, json_path, show_optimization, (page_path, _page) if page_path else None)
    finally:
        for warning in report["warnings"]:
            complain("warning", warning)


def _page(report: dict[str, Any]) -> str:
    from onnxopt.report.pages.optimization import optimization_page

    return optimization_page(report)
