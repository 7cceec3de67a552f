import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from textwrap import shorten
from typing import Annotated

from typer import Argument, Context, Option

import onnxopt
from onnxopt.cli import flags
from onnxopt.cli.console import spinner
from onnxopt.cli.flags import Repeated, checking
from onnxopt.cli.output import output_of


def _complete_rule(incomplete: str) -> Iterator[tuple[str, str]]:
    """Complete the last name in a list with commas, where a dash may stand for an underscore."""
    from rich.markup import escape

    from onnxopt.optimizer.schedule import describe

    *taken, start = incomplete.replace("-", "_").split(",")
    for entry in describe():
        if entry.name.startswith(start) and entry.name not in taken:
            # typer reads a description as markup and wraps it, and fish takes a line for a name.
            yield incomplete + entry.name[len(start) :], escape(shorten(entry.summary, 60))


_FASTER, _TARGET = "Faster", "Fit to a target"
faster = partial(Option, rich_help_panel=_FASTER)
smaller = partial(Option, rich_help_panel="Smaller")
target = partial(Option, rich_help_panel=_TARGET)
rewrites = partial(Option, rich_help_panel="Choosing rewrites")
rule_name = partial(rewrites, metavar="NAME", autocompletion=_complete_rule)


def optimize(
    ctx: Context,
    model: Annotated[Path, flags.model_argument(metavar="IN")],
    output: Annotated[str, Argument(metavar="OUT")],  # a Path would drop a final slash
    tune: Annotated[
        bool, faster("--tune", help="Time other forms of convolutions here, and keep the fastest.")
    ] = False,
    tune_seconds: Annotated[
        float | None, faster(metavar="SECONDS", help="Limit --tune. Default: 100.")
    ] = None,
    threads: Annotated[
        int | None, faster(metavar="N", help="Tune for this many. Default: the runtime's.")
    ] = None,
    save_decisions: Annotated[
        Path | None, faster(metavar="FILE", help="Write the choices of --tune as JSON.")
    ] = None,
    decisions: Annotated[
        Path | None, faster(metavar="FILE", help="Apply saved choices, with no timing.")
    ] = None,
    slice_output: Annotated[
        Repeated, faster(metavar="SLICE", help='Return a part of an output: "logits[:, -1:]".')
    ] = None,
    unpad: Annotated[
        str | None, faster(metavar="MASK", help="Skip the tokens where this input is 0.")
    ] = None,
    custom_ops: Annotated[
        bool, faster("--custom-ops", help="Use onnxopt's ops for bags and jagged permutes.")
    ] = False,
    set_input: Annotated[
        Repeated, faster(metavar="NAME=VALUE", help="Pin an input: sr=16000, x=x.npy.")
    ] = None,
    freeze_inputs: Annotated[
        bool, faster("--freeze-inputs", help="Make constants of inputs with an initializer.")
    ] = False,
    trust_dim_names: Annotated[bool, flags.trust_option(rich_help_panel=_FASTER)] = False,
    quantize: Annotated[
        str | None, smaller(metavar="KIND", help="Store weights as int8, int4 or float16.")
    ] = None,
    float16: Annotated[
        bool, smaller("--float16", help="Convert weights and arithmetic to float16.")
    ] = False,
    float16_io: Annotated[
        bool, smaller("--float16-io", help="Like --float16, with float16 inputs and outputs.")
    ] = False,
    keep_float32: Annotated[
        Repeated, smaller(metavar="NAMES", help="Ops, nodes or weights to leave: lm_head*.")
    ] = None,
    keep_int8: Annotated[
        Repeated, smaller(metavar="NAMES", help="Those that get int8 in place of int4.")
    ] = None,
    min_cosine: Annotated[
        float | None, smaller(metavar="X", help="The least accuracy of each output: 0.99.")
    ] = None,
    search_time: Annotated[
        float | None, smaller(metavar="SECONDS", help="Limit the search for layers to leave.")
    ] = None,
    inputs: Annotated[Repeated, smaller(metavar="NAMES", help="Start at these tensors.")] = None,
    outputs: Annotated[
        Repeated, smaller(metavar="NAMES", help="Return these tensors, cut the rest.")
    ] = None,
    max_growth: Annotated[
        str | None, smaller(metavar="SIZE", help="How much the file may grow: 0, 10MB.")
    ] = None,
    runtime: Annotated[str | None, flags.runtime_option(rich_help_panel=_TARGET)] = None,
    opset: Annotated[
        int | None, target(metavar="N", help="Convert to this opset, higher or lower.")
    ] = None,
    dim: Annotated[Repeated, target(metavar="NAME=SIZE", help="Fix a dim: batch=1.")] = None,
    input_shape: Annotated[
        Repeated, target(metavar="NAME:SIZES", help="Set a shape: x:1,3,224,224.")
    ] = None,
    require_static: Annotated[
        bool, target("--require-static", help="Write nothing unless every shape is fixed.")
    ] = False,
    avoid_ops: Annotated[
        Repeated, target(metavar="OPS", help="Leave none of these: Gemm,HardSwish.")
    ] = None,
    max_rank: Annotated[
        int | None, target(metavar="N", help="Leave no tensor with more axes than this.")
    ] = None,
    inline_functions: Annotated[
        bool, target("--inline-functions", help="Replace calls of functions by their bodies.")
    ] = False,
    external_data: Annotated[
        bool | None,
        target(help="Put the weights in OUT.data. Default: if IN has external data, or past 2 GB."),
    ] = None,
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
    exact: Annotated[
        bool, rewrites("--exact", help="Use only rules that keep results bit for bit.")
    ] = False,
    rules: Annotated[Repeated, rewrites(metavar="FILE", help="Add a Python file's rules.")] = None,
    skip: Annotated[Repeated, rule_name(help="Skip a pass or rule; see `onnxopt rules`.")] = None,
    only: Annotated[Repeated, rule_name(help="Run only this pass or rule.")] = None,
    json_path: flags.JsonPath = None,
    report: flags.PagePath = None,
    quiet: flags.Quiet = False,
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
    from onnxopt.report import rendering

    out = output_of(ctx)
    # A user's rule may print, and stdout may be meant for a report.
    with spinner(out.is_quiet) as progress, redirect_stdout(sys.stderr):
        data = onnxopt.optimize(**out.options, progress=progress, digests=out.wants_json).report
    try:
        out.publish(
            data,
            show_folder if "models" in data else show_optimization,
            rendering.optimization_page,
        )
    finally:
        for warning in data["warnings"]:
            out.warn(warning)
