import gc
import time
from pathlib import Path

from click import IntRange, argument, option

from onnxopt.cli.console import complain
from onnxopt.cli.flags import FILE, SIDE_FILE, files_option, json_option, op_library_option
from onnxopt.cli.helptext import command
from onnxopt.cli.output import check_json_path, check_side_file, deliver


@command("onnxopt run model.onnx --feed in.npz --out out.npz --memory-budget 200MiB")
@argument("model", type=FILE)
@files_option(option, "--feed", "Inputs: in.npz, or NAME=file.npy.")
@option("--fetch", multiple=True, metavar="NAME", help="Any tensor; by default the outputs.")
@option("--out", type=SIDE_FILE, metavar="FILE", help="Write the results as .npz.")
@option("--memory-budget", metavar="SIZE", help="Stay within it, above the imports: 200MiB.")
@option("--provider", multiple=True, metavar="NAME", help="An onnxruntime provider; default CPU.")
@option("--threads", type=IntRange(1), metavar="N", help="By default, one for each core.")
@op_library_option(option)
@json_option
def run(
    model: Path,
    feed: tuple[str, ...],
    fetch: tuple[str, ...],
    out: Path | None,
    memory_budget: str | None,
    provider: tuple[str, ...],
    threads: int | None,
    op_library: tuple[str, ...],
    json_path: Path | None,
) -> None:
    """Run a model in little memory, and report the time and the peak."""
    from onnxopt.cli.terminal import show_run
    from onnxopt.report.summary import describe_result
    from onnxopt.runner.runner import Runner
    from onnxopt.runtime.memory import resident_bytes
    from onnxopt.runtime.session import silence
    from onnxopt.storage import arrays

    kept = [model, *arrays.source_files(feed), *map(Path, op_library)]
    check_side_file(out, "the results", *kept)
    check_json_path(json_path, *kept, *filter(None, [out]))
    silence()  # which imports onnxruntime, and that is not the run's memory
    gc.enable()  # a run makes garbage
    before, start = resident_bytes(), time.perf_counter()
    feeds = arrays.read_arrays(feed)
    runner = Runner(model, provider, memory_budget, threads=threads, op_library=op_library)
    providers = runner.get_providers()
    for name in (name for name in provider if name not in providers):
        complain("warning", f"{name} could not start, so {providers[0]} runs the model")
    names = list(dict.fromkeys(fetch or (port.name for port in runner.get_outputs())))
    loaded = time.perf_counter()
    results = dict(zip(names, runner.run(names, feeds), strict=True))
    done, after = time.perf_counter(), resident_bytes()
    if out is not None:
        arrays.write_arrays(out, results)
    data = {
        "results": [{"name": name, "type": describe_result(r)} for name, r in results.items()],
        "providers": providers,
        "load_seconds": loaded - start,
        "run_seconds": done - loaded,
        "peak_bytes": after[1] - before[0] if before and after else None,
        "import_bytes": before and before[0],
        "out": out and str(out),
    }
    deliver(data, json_path, show_run)
