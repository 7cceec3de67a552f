"""Run each tool as a whole process with its default options, and describe what it made."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from math import inf
from pathlib import Path
from typing import NamedTuple, TypeVar

from onnx import NodeProto

from models import stress
from models.catalogue import ALL_MODELS, CACHE
from onnxopt.common.units import GIB, MIB
from onnxopt.ir.importer import graph_protos
from onnxopt.ir.payload import Vault
from onnxopt.storage.reader import read_skeleton

T = TypeVar("T")
U = TypeVar("U")

# With an opset, it also gets the fusions that torch's exporter asks of it.
_ONNXSCRIPT = """
import sys, onnx_ir, onnxscript.optimizer
model = onnx_ir.load(sys.argv[1])
if sys.argv[3:]:
    from onnxscript import version_converter
    from onnxscript.rewriter import onnx_fusions
    version_converter.convert_version(model, int(sys.argv[4]), fallback=True)
    onnx_fusions.fuse(onnxscript.optimizer.optimize(model))
onnx_ir.save(onnxscript.optimizer.optimize(model), sys.argv[2])
"""
_TRANSFORMERS = (
    "import sys, onnxruntime.transformers.optimizer as o;"
    "o.optimize_model(sys.argv[1], sys.argv[3]).save_model_to_file(sys.argv[2])"
)
OURS, CHECKED, SLIM, TRANSFORMERS = "onnxopt", "checked", "onnxslim", "transformer optimizer"
COMMANDS = {
    OURS: ["-m", "onnxopt", "optimize", "--no-verify"],
    CHECKED: ["-m", "onnxopt", "optimize", "--require-verified"],
    SLIM: ["-m", "onnxslim"],
    "onnxsim": ["-m", "onnxsim"],
    "onnxscript": ["-c", _ONNXSCRIPT],
    "onnxoptimizer": ["-m", "onnxoptimizer"],
    TRANSFORMERS: ["-c", _TRANSFORMERS],  # its one flag is the type of the model
}
PEERS = [tool for tool in COMMANDS if tool not in (OURS, CHECKED, TRANSFORMERS)]
OPSET_FLAGS = {OURS: "--opset", "onnxsim": "--target-opset", "onnxscript": "--opset"}

_LIMIT = 300
_MOST_MEMORY = 7 * GIB  # that a peer takes on any of the models


@dataclass
class Run:
    outcome: str  # ok, failed or timeout
    seconds: float
    peak: int  # of all its processes together
    warns: bool = False
    nodes: int = 0
    weights: int = 0
    size: int = 0

    def if_ok(self, figure: float) -> float:
        return figure if self.outcome == "ok" else inf

    @property
    def peak_mib(self) -> float:
        return self.if_ok(self.peak / MIB)


class Job(NamedTuple):
    """A job is one tool with its flags, on one model of the catalogue."""

    tool: str
    model: str
    flags: tuple[str, ...] = ()


class Made(NamedTuple):
    run: Run
    path: Path


_made: dict[Job, Made] = {}


@contextmanager
def scratch() -> Iterator[Path]:
    """Yield a folder on the same disk as the models, since /tmp may be memory."""
    with _new_folder() as folder:
        yield Path(folder)


def _new_folder() -> "tempfile.TemporaryDirectory[str]":
    CACHE.mkdir(exist_ok=True)
    return tempfile.TemporaryDirectory(dir=CACHE)


_lasting_folder = cache(_new_folder)  # which is removed when the process ends


def made(job: Job) -> Made:
    """Return the run of a job and its file, which all sections share."""
    if job not in _made:
        path = Path(tempfile.mkdtemp(dir=_lasting_folder().name), "out.onnx")
        _made[job] = Made(run(job.tool, ALL_MODELS[job.model].path(), path, flags=job.flags), path)
        for file in path.parent.iterdir():
            with file.open("rb+") as handle:  # or it would be written back while another is timed
                os.fsync(handle.fileno())
    return _made[job]


def make_all(jobs: Iterable[Job]) -> None:
    """Do jobs whose time does not count, so that `made` has them ready."""
    _lasting_folder()
    side_by_side(made, list(dict.fromkeys(jobs)))


def side_by_side(function: Callable[[T], U], items: Iterable[T]) -> list[U]:
    """Map work that is not timed over two threads, if there is memory for two peers."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with ThreadPoolExecutor(2 if memory > 2 * _MOST_MEMORY else 1) as pool:
        return list(pool.map(function, items))


@cache
def weighty_model() -> Path:
    """Return `external 48`, which has 3 GiB of weights."""
    stress.external(48, path := Path(_lasting_folder().name, "external.onnx"))
    return path


def run(
    tool: str, model: Path, output: Path, limit: float = _LIMIT, flags: Sequence[str] = ()
) -> Run:
    with model.open("rb") as file:  # every tool finds the model in the page cache
        while file.read(1 << 24):
            pass
    result = measure(tool, model, output, limit, flags)
    if result.outcome == "ok":
        result.nodes, result.weights, result.size = contents(output)
    return result


def measure(
    tool: str, model: Path, output: Path, limit: float = _LIMIT, flags: Sequence[str] = ()
) -> Run:
    """Return the time and the memory that a tool takes for a model or a folder."""
    command = [sys.executable, *COMMANDS[tool], str(model), str(output), *flags]
    parent = [sys.executable, str(Path(__file__).with_name("measure.py")), str(limit)]
    done = subprocess.run([*parent, *command], capture_output=True, text=True, check=True)
    result = Run(**json.loads(done.stdout), warns="warning:" in done.stderr)
    if result.outcome == "failed":
        print(f"{tool} on {model.name}:", *done.stderr.splitlines()[-1:], file=sys.stderr)
    return result


def run_and_discard(
    tool: str, model: Path, limit: float = _LIMIT, flags: Sequence[str] = ()
) -> Run:
    with scratch() as folder:
        return run(tool, model, folder / "out.onnx", limit, flags)


def contents(path: Path) -> tuple[int, int, int]:
    """Return the nodes, the initializers and the bytes of a model.

    Nodes count at every depth, with functions inlined and Constant left out.
    """
    model, origin = read_skeleton(path, Vault())
    bodies = {(f.domain, f.name, f.overload): f.node for f in model.functions}

    def count(nodes: Iterable[NodeProto]) -> int:
        total = 0
        for node in nodes:
            body = bodies.get((node.domain, node.op_type, node.overload))
            total += node.op_type != "Constant" if body is None else count(body)
            total += sum(count(graph.node) for a in node.attribute for graph in graph_protos(a))
        return total

    return count(model.graph.node), len(model.graph.initializer), origin.size
