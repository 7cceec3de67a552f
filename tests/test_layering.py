import ast
from functools import cache
from pathlib import Path

import onnxopt

ROOT = Path(onnxopt.__file__).parent
LAYERS = "common ir storage runtime jagged ops analysis rewrite quirks passes rules fitting alternatives runner verification tuning report optimizer testing torch_export cli __main__"


@cache
def imports():
    """Each part of the package, with the dotted name of something that it imports."""
    found = []
    for path in ROOT.rglob("*.py"):
        own = path.relative_to(ROOT).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())) if own != "__init__" else ():
            if isinstance(node, ast.Import | ast.ImportFrom):
                lead = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                found += [(own, f"{lead}{alias.name}".split(".")) for alias in node.names]
    return found


def test_a_package_imports_only_from_those_before_it():
    order = LAYERS.split()
    edges = {(own, name[1]) for own, name in imports() if name[0] == "onnxopt" and name[1:]}
    edges = {(own, other) for own, other in edges if other != "__version__"}
    assert ("cli", "report") in edges
    assert not [(own, other) for own, other in edges if order.index(other) > order.index(own)]


def test_heavy_dependencies_have_one_home():
    def homes(package):
        return {own for own, name in imports() if name[0] == package}

    assert homes("onnxruntime") == {"runtime"}
    assert homes("torch") == homes("onnxscript") == {"torch_export"}


def test_only_public_modules_lie_loose():
    assert {path.stem for path in ROOT.glob("*.py")} == {
        "__init__",
        "__main__",
        "testing",
    }
