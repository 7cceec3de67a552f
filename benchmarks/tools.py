"""Each tool as a whole process with its default options, and what it made."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from onnx import NodeProto

from models.catalogue import CACHE
from onnxopt.ir.importer import graph_protos
from onnxopt.ir.payload import Vault
from onnxopt.storage.reader import read_skeleton

_ONNXSCRIPT = (
    "import sys, onnx_ir, onnxscript.optimizer as o;"
    "onnx_ir.save(o.optimize(onnx_ir.load(sys.argv[1])), sys.argv[2])"
)
_TRANSFORMERS = (
    "import sys, onnxruntime.transformers.optimizer as o;"
    "o.optimize_model(sys.argv[1], sys.argv[3]).save_model_to_file(sys.argv[2])"
)
CHECKED, TRANSFORMERS = "onnxopt, checked", "transformer optimizer"
COMMANDS = {
    "onnxopt": ["-m", "onnxopt", "optimize", "--no-verify"],
    CHECKED: ["-m", "onnxopt", "optimize", "--require-verified"],
    "onnxslim": ["-m", "onnxslim"],
    "onnxsim": ["-m", "onnxsim"],
    "onnxscript": ["-c", _ONNXSCRIPT],
    "onnxoptimizer": ["-m", "onnxoptimizer"],
    TRANSFORMERS: ["-c", _TRANSFORMERS],  # its one flag is the type of the model
}
PEERS = [tool for tool in COMMANDS if tool not in ("onnxopt", CHECKED, TRANSFORMERS)]


@dataclass
class Run:
    outcome: str  # ok, failed or timeout
    seconds: float
    peak: int
    nodes: int = 0
    weights: int = 0
    size: int = 0


@contextmanager
def scratch() -> Iterator[Path]:
    """A folder on the same disk as the models; /tmp may be memory."""
    CACHE.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        yield Path(folder)


def run(tool: str, model: Path, output: Path, limit: float, flags: Sequence[str] = ()) -> Run:
    with model.open("rb") as file:  # every tool finds the model in the page cache
        while file.read(1 << 24):
            pass
    result = measure(tool, model, output, limit, flags)
    if result.outcome == "ok":
        result.nodes, result.weights, result.size = contents(output)
    return result


def measure(tool: str, model: Path, output: Path, limit: float, flags: Sequence[str] = ()) -> Run:
    """Return the time and the memory that a tool takes for a model or a folder."""
    command = [sys.executable, *COMMANDS[tool], str(model), str(output), *flags]
    parent = [sys.executable, str(Path(__file__).with_name("measure.py")), str(limit)]
    done = subprocess.run([*parent, *command], capture_output=True, text=True, check=True)
    result = Run(**json.loads(done.stdout))
    if result.outcome == "failed":
        print(f"{tool} on {model.name}:", *done.stderr.splitlines()[-1:], file=sys.stderr)
    return result


def run_and_discard(tool: str, model: Path, limit: float) -> Run:
    with scratch() as folder:
        return run(tool, model, folder / "out.onnx", limit)


def contents(path: Path) -> tuple[int, int, int]:
    """Nodes (at every depth, functions inlined, Constant left out), initializers and bytes."""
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
