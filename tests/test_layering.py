import ast
from pathlib import Path

import onnxopt

ROOT = Path(onnxopt.__file__).parent
LAYERS = "errors units options ir storage runtime jagged shapes passes rules schedule runner verification report requirements transform judging delivery pipeline torch_export cli"


def test_a_package_imports_only_from_those_before_it():
    order, edges = LAYERS.split(), set()
    for path in ROOT.rglob("*.py"):
        own = path.relative_to(ROOT).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if (
                isinstance(node, ast.ImportFrom)
                and node.module.startswith("onnxopt.")
                and own in order
            ):
                edges.add((own, node.module.split(".")[1]))
    assert ("cli", "report") in edges
    assert not [(own, other) for own, other in edges if order.index(other) > order.index(own)]
