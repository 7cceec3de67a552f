import gc
import time
from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option

from onnxopt.cli.flags import JsonPath, ModelPath, Quiet, Repeated, destination, op_library_option
from onnxopt.cli.output import output_of


def run(
    ctx: Context,
    model: ModelPath,
    feed: Annotated[Repeated, Option(metavar="FILE", help="Read in.npz, or NAME=file.npy.")] = None,
    fetch: Annotated[
        Repeated, Option(metavar="NAMES", help="Return these tensors, not the outputs.")
    ] = None,
    out: Annotated[
        Path | None, Option(parser=destination, metavar="FILE", help="Write the results as .npz.")
    ] = None,
    memory_budget: Annotated[
        str | None, Option(metavar="SIZE", help="Stay within it, above the imports: 200MiB.")
    ] = None,
    provider: Annotated[
        Repeated, Option(metavar="NAME", help="An onnxruntime provider; default CPU.")
    ] = None,
    threads: Annotated[
        int | None, Option(min=1, metavar="N", help="By default, one for each core.")
    ] = None,
    op_library: Annotated[Repeated, op_library_option()] = None,
    find_nonfinite: Annotated[
        bool,
        Option("--find-nonfinite", help="Name the first node that makes a NaN or an infinity."),
    ] = False,
    json_path: JsonPath = None,
    quiet: Quiet = False,
) -> None:
    """Run a model in little memory, and report the time and the peak.

    \b
    Examples:
      onnxopt run model.onnx --feed in.npz --out out.npz --memory-budget 200MiB
      onnxopt run model.onnx --feed in.npz --find-nonfinite
    """
    from onnxopt.cli.terminal import show_run
    from onnxopt.common.options import split_tensor_names
    from onnxopt.report.destinations import check_writable
    from onnxopt.report.provenance import files_named
    from onnxopt.runner.nonfinite import run_watched
    from onnxopt.runner.runner import Runner
    from onnxopt.runtime.memory import resident_bytes
    from onnxopt.runtime.session import silence
    from onnxopt.storage import arrays

    feed, provider, op_library = feed or [], provider or [], op_library or []
    output = output_of(ctx)
    if out is not None:
        check_writable(out, "the results", files_named(output.options))
    silence()  # which imports onnxruntime, and that is not the run's memory
    gc.enable()  # a run makes garbage
    before, start = resident_bytes(), time.perf_counter()
    feeds = arrays.read_arrays(feed)
    runner = Runner(model, provider, memory_budget, threads=threads, op_library=op_library)
    providers = runner.get_providers()
    for name in (name for name in provider if name not in providers):
        output.warn(f"{name} could not start, so {providers[0]} runs the model")
    names = list(dict.fromkeys(port.name for port in runner.get_outputs()))
    if fetch:
        names = split_tensor_names(fetch, runner.tensor_names(), "--fetch")
    loaded = time.perf_counter()
    found, nonfinite = (
        run_watched(runner, names, feeds) if find_nonfinite else (runner.run(names, feeds), None)
    )
    results = dict(zip(names, found, strict=True))
    done, after = time.perf_counter(), resident_bytes()
    if out is not None:
        arrays.write_arrays(out, results)
    data = {
        "results": [{"name": name, "type": _type_text(r)} for name, r in results.items()],
        "providers": providers,
        "load_seconds": loaded - start,
        "run_seconds": done - loaded,
        "peak_bytes": after[1] - before[0] if before and after else None,
        "import_bytes": before and before[0],
        "out": out and str(out),
        "nonfinite": nonfinite,
    }
    output.publish(data, show_run, failed=bool(nonfinite and nonfinite["first"]))


def _type_text(result: Any) -> str:
    if isinstance(result, list | dict):
        return f"{'sequence' if isinstance(result, list) else 'map'} of {len(result)}"
    return "none" if result is None else f"{result.dtype}{list(result.shape)}"
