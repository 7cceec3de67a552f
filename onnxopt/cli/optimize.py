import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from textwrap import shorten
from typing import Annotated, Any

from typer import Argument, Context, Option

import onnxopt
from onnxopt.cli import flags
from onnxopt.cli.console import print_problem, spinner
from onnxopt.cli.flags import Repeated, checking
from onnxopt.cli.output import check_report_paths, publish


def _complete_rule(incomplete: str) -> Iterator[tuple[str, str]]:
    """Complete the last name in a list with commas, where a dash may stand for an underscore."""
    from rich.markup import escape

    from onnxopt.optimizer.schedule import describe

    *taken, start = incomplete.replace("-", "_").split(",")
    for entry in describe():
        if entry.name.startswith(start) and entry.name not in taken:
            # typer reads a description as markup and wraps it, and fish takes a line for a name.
            yield incomplete + entry.name[len(start) :], escape(shorten(entry.summary, 60))


interface = partial(Option, rich_help_panel="Inputs and outputs")
target = partial(Option, rich_help_panel="Fitting a target")
precision = partial(Option, rich_help_panel="Smaller numbers")
rewrites = partial(Option, rich_help_panel="Choosing rewrites")
storage = partial(Option, rich_help_panel="Storage")
rule_name = partial(rewrites, metavar="NAME", autocompletion=_complete_rule)


def optimize(
    ctx: Context,
    model: Annotated[Path, flags.model_argument(metavar="IN")],
    output: Annotated[str, Argument(metavar="OUT")],  # a Path would drop a final slash
    dim: Annotated[Repeated, interface(metavar="NAME=SIZE", help="Fix a dim: batch=1.")] = None,
    input_shape: Annotated[
        Repeated, interface(metavar="NAME:SIZES", help="Set a shape: x:1,3,224,224.")
    ] = None,
    set_input: Annotated[
        Repeated, interface(metavar="NAME=VALUE", help="Pin an input: sr=16000, x=x.npy.")
    ] = None,
    inputs: Annotated[Repeated, interface(metavar="NAMES", help="Start at these tensors.")] = None,
    outputs: Annotated[
        Repeated, interface(metavar="NAMES", help="Return these tensors, cut the rest.")
    ] = None,
    slice_output: Annotated[
        Repeated, interface(metavar="SLICE", help='Return a part of an output: "logits[:, -1:]".')
    ] = None,
    unpad: Annotated[
        str | None, interface(metavar="MASK", help="Skip the tokens where this input is 0.")
    ] = None,
    freeze_inputs: Annotated[
        bool, interface("--freeze-inputs", help="Make constants of inputs with an initializer.")
    ] = False,
    trust_dim_names: Annotated[
        bool, flags.trust_option(rich_help_panel="Inputs and outputs")
    ] = False,
    runtime: Annotated[str | None, flags.runtime_option(rich_help_panel="Fitting a target")] = None,
    opset: Annotated[
        int | None, target(metavar="N", help="Convert to this opset, higher or lower.")
    ] = None,
    custom_ops: Annotated[
        bool, target("--custom-ops", help="Use onnxopt's ops for bags and jagged permutes.")
    ] = False,
    avoid_ops: Annotated[
        Repeated, target(metavar="OPS", help="Leave none of these: Gemm,HardSwish.")
    ] = None,
    max_rank: Annotated[
        int | None, target(metavar="N", help="Leave no tensor with more axes than this.")
    ] = None,
    require_static: Annotated[
        bool, target("--require-static", help="Write nothing unless every shape is fixed.")
    ] = False,
    quantize: Annotated[
        str | None, precision(metavar="KIND", help="Store weights as int8, int4 or float16.")
    ] = None,
    float16: Annotated[
        bool, precision("--float16", help="Convert weights and arithmetic to float16.")
    ] = False,
    float16_io: Annotated[
        bool, precision("--float16-io", help="Like --float16, with float16 inputs and outputs.")
    ] = False,
    keep_float32: Annotated[
        Repeated, precision(metavar="NAMES", help="Ops, nodes or weights to leave: lm_head*.")
    ] = None,
    keep_int8: Annotated[
        Repeated, precision(metavar="NAMES", help="Those that get int8 in place of int4.")
    ] = None,
    min_cosine: Annotated[
        float | None, precision(metavar="X", help="The least accuracy of each output: 0.99.")
    ] = None,
    search_time: Annotated[
        float | None, precision(metavar="SECONDS", help="Limit the search for layers to leave.")
    ] = None,
    exact: Annotated[
        bool, rewrites("--exact", help="Use only rules that keep results bit for bit.")
    ] = False,
    rules: Annotated[Repeated, rewrites(metavar="FILE", help="Add a Python file's rules.")] = None,
    skip: Annotated[Repeated, rule_name(help="Skip a pass or rule; see `onnxopt rules`.")] = None,
    only: Annotated[Repeated, rule_name(help="Run only this pass or rule.")] = None,
    inline_functions: Annotated[
        bool, rewrites("--inline-functions", help="Replace calls of functions by their bodies.")
    ] = False,
    verify: Annotated[bool, checking(help="Compare with the original first.")] = True,
    require_verified: Annotated[
        bool, checking("--require-verified", help="Write nothing that could not be checked.")
    ] = False,
    feed: flags.Feed = None,
    check_shape: flags.CheckShape = None,
    rtol: flags.Rtol = None,
    atol: flags.Atol = None,
    op_library: flags.CheckLibrary = None,
    timeout: flags.Timeout = None,
    max_growth: Annotated[
        str | None, storage(metavar="SIZE", help="How much folding may add to the file: 0, 10MB.")
    ] = None,
    external_data: Annotated[
        bool | None,
        storage(
            help="Put the weights in OUT.data. Default: if IN has external data, or past 2 GB."
        ),
    ] = None,
    json_path: flags.JsonPath = None,
    page_path: flags.PagePath = None,
) -> None:
    """Write a faster model that computes the same. IN may be a folder, and OUT may be IN.

    \b
    Examples:
      onnxopt optimize in.onnx out.onnx
      onnxopt optimize in.onnx out.onnx --dim batch=1 --report report.html
      onnxopt optimize encoder.onnx out.onnx --unpad attention_mask
      onnxopt optimize in.onnx out.onnx --quantize int8 --feed in.npz
    """
    from onnxopt.cli.terminal import show_folder, show_optimization
    from onnxopt.storage.arrays import source_files

    is_folder = model.is_dir()
    if json_path or page_path:
        arrays = source_files([*(feed or ()), *(set_input or ())])
        files = map(Path, [output, *(op_library or ()), *(rules or ())])
        members = _members(model, Path(output)) if is_folder else []
        check_report_paths([model, *files, *arrays, *members], json_path, page_path)
    with spinner() as progress, redirect_stdout(sys.stderr):  # a user's rule may print
        report = onnxopt.optimize(
            model, output, progress=progress, **flags.api_keywords(ctx)
        ).report
    try:
        show = show_folder if is_folder else show_optimization
        publish(report, json_path, show, (page_path, _page) if page_path else None)
    finally:
        for warning in report["warnings"]:
            print_problem("warning", warning)


def _page(report: dict[str, Any]) -> str:
    from onnxopt.report.pages.optimization import folder_page, optimization_page

    return (folder_page if "models" in report else optimization_page)(report)


def _members(folder: Path, output: Path) -> list[Path]:
    """Return the models of a folder and of its result, and the files that those go with."""
    from onnxopt.storage.folders import list_folder

    listing = list_folder(folder)
    return [root / name for root in (folder, output) for name in (*listing.models, *listing.others)]
