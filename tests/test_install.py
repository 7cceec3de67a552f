"""Installs of the real project, each into a fresh venv outside the checkout.

The conditions are combined so that the library is compiled once:

    From       Compilers             Build backend  Python   Dependencies  onnxruntime
    the sdist  C++, and a bad nvcc   oldest         this     newest        default, then plain
    its wheel                                       oldest   oldest        plain
    a git URL  none                  newest         this     newest        default
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from tests.jagged import bag_cases, cases
from tests.support import model, ops

pytestmark = pytest.mark.install

ROOT = Path(__file__).parents[1]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
LIBRARY = "onnxopt/runtime/libonnxopt_ops.so"

# What work leaves in a clone, and no distribution may hold.
LITTER = [
    ".hypothesis/examples/0",
    ".mypy_cache/3.11/cache.db",
    ".venv/pyvenv.cfg",
    "build/customops/gpu_check",
    "in.npz",
    "model.safetensors",
    "models/cache/bert/weights",
    "onnxopt/__pycache__/errors.cpython-311.pyc",
    "onnxopt/out.onnx",
    "out.onnx.data",
]

# The tests that lean most on each dependency, as far as they fit into about a minute.
SLICE = [
    "tests/cli/test_commands.py",
    "tests/cli/test_shell.py",
    "tests/fitting",
    "tests/hazards",
    "tests/ir",
    "tests/jagged/test_building.py",
    "tests/jagged/test_embedding_bag.py",
    "tests/jagged/test_ops.py",
    "tests/jagged/test_optimizing.py",
    "tests/passes",
    "tests/quirks/test_barriers.py",
    "tests/rewrite/test_own_rules.py",
    "tests/report",
    "tests/rules",
    "tests/runner/test_packing.py",
    "tests/runner/test_requests.py",
    "tests/runner/test_running.py::test_tensors_stay_on_the_device_between_segments",
    "tests/runtime",
    "tests/storage",
    "tests/verification/test_check.py",
]
LEFT_OUT = [
    "emulated",  # would take another compilation
    "test_the_guide_shows_a_real_rule",  # reads the package's sources
    # The oldest onnxruntime reduces an empty tensor despite noop_with_empty_axes, so it is wrong
    # about the original.
    "remove_single_sum1",
    # On an empty tensor it also overlooks a negative axis, and its TopK divides by zero.
    "(test_a_lowered_op_computes_the_same and (ReduceMax or ReduceL1 or ArgMax or TopK))",
    "(test_each_kind_of_op and (reduction or top))",
    # The oldest onnx converts these to opset 13 wrongly, which only the check then notices.
    "(test_ops_whose_form_changed and Hardmax)",
    "(test_a_node_without_an_equal and tf_half_pixel_for_nn)",
]

RUN = """
import sys, numpy as np, onnxopt
results = onnxopt.session(sys.argv[1]).run(None, dict(np.load("in.npz")))
np.savez("out.npz", *results)
"""


def run(*command, cwd=None, **variables):
    """Returns the output. Nothing that could lead back to the checkout is passed on."""
    ours = ("GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE", "PYTEST_", "PYTHONPATH", "ONNXOPT_")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    inherited.pop("PYTHONDONTWRITEBYTECODE", None)  # or each process would compile numpy anew
    done = subprocess.run(
        command, cwd=cwd, env=inherited | variables, capture_output=True, text=True
    )
    if done.returncode:
        words = " ".join(map(str, command))
        pytest.fail(f"{words} exited with {done.returncode}:\n{done.stdout}{done.stderr}", False)
    return done.stdout


@dataclass
class Venv:
    folder: Path

    @classmethod
    def create(cls, folder, python=sys.executable):
        run(python, "-m", "venv", folder)
        return cls(folder)

    def run(self, program, *arguments, cwd=None, **variables):
        return run(self.folder / "bin" / program, *arguments, cwd=cwd or self.folder, **variables)

    def install(self, *arguments, **variables):
        self.run("pip", "install", "--quiet", "--no-compile", *arguments, **variables)

    def doctor(self):
        return json.loads(self.run("onnxopt", "doctor", "--json", "-"))

    def package_files(self):
        (package,) = self.folder.glob("lib/python*/site-packages/onnxopt")
        (record,) = package.parent.glob("onnxopt-*.dist-info/RECORD")
        paths = (line.split(",")[0] for line in record.read_text().splitlines())
        return {path for path in paths if not path.startswith(("../", record.parent.name))}


def floor(specifiers):
    floors = [specifier.version for specifier in specifiers if specifier.operator == ">="]
    assert len(floors) == 1, f"pyproject.toml must give one floor with >=, not '{specifiers}'"
    return floors[0]


def oldest(requirements):
    """Markers are dropped, so that plain onnxruntime can stand in for the GPU wheel."""
    parsed = (each for each in map(Requirement, requirements) if each.name != "onnxruntime-gpu")
    return [f"{each.name}=={floor(each.specifier)}" for each in parsed]


def find_python(version, folder):
    for name in (sys.executable, f"python{version}"):
        if path := shutil.which(name):  # which may be a shim with no such version behind it
            said = subprocess.run([path, "--version"], capture_output=True, text=True).stdout
            if said.startswith(f"Python {version}."):
                return path
    if not shutil.which("micromamba"):
        pytest.fail(f"the oldest Python is needed: put python{version} or micromamba on the PATH")
    run("micromamba", "create", "--yes", "-p", folder, "-c", "conda-forge", f"python={version}")
    return folder / "bin/python"


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    yield folder
    shutil.rmtree(folder)  # pytest would keep these gigabytes for three runs


@pytest.fixture(scope="module")
def repository(work):
    """The files as they are now, whether or not the checkout has committed them or has a .git."""
    folder = work / "repository.git"
    alone = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    git = ["git", "--git-dir", folder, "--work-tree", ROOT]
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    run("git", "init", "--bare", folder, **alone)
    run(*git, "add", "--all", cwd=ROOT, **alone)
    run(*git, *author, "commit", "--message", "Copy", cwd=ROOT, **alone)
    return folder


@pytest.fixture(scope="module")
def sources(repository):
    return set(run("git", "--git-dir", repository, "ls-files", "-z").split("\0")[:-1])


@pytest.fixture(scope="module")
def package(sources):
    return {path for path in sources if path.startswith("onnxopt/")}


@pytest.fixture(scope="module")
def clone(work, repository):
    run("git", "clone", repository, work / "clone")
    for path in (work / "clone" / name for name in LITTER):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("litter")
    return work / "clone"


@pytest.fixture(scope="module")
def sdist(work, clone):
    run(sys.executable, "-m", "build", "--sdist", "--outdir", work / "dist", clone, cwd=work)
    (path,) = work.glob("dist/*.tar.gz")
    return path


@pytest.fixture(scope="module")
def compiling(work):
    """The variables for a build of the sdist. With one cache, pip compiles it only once."""
    pins = work / "backend.txt"
    pins.write_text("\n".join(oldest(PYPROJECT["build-system"]["requires"])))
    return {
        "CUDACXX": shutil.which("false"),
        "PIP_CACHE_DIR": str(work / "cache"),
        "PIP_BUILD_CONSTRAINT": str(pins),
        "PIP_CONSTRAINT": str(pins),  # which older pips apply to the build instead
    }


@pytest.fixture(scope="module")
def wheel(work, sdist, compiling):
    pip = [sys.executable, "-m", "pip"]
    run(*pip, "wheel", "--no-deps", "--wheel-dir", work / "dist", sdist, cwd=work, **compiling)
    (path,) = work.glob("dist/*.whl")
    return path


@pytest.fixture(scope="module")
def oldest_venv(work, wheel):
    version = floor(SpecifierSet(PYPROJECT["project"]["requires-python"]))
    venv = Venv.create(work / "oldest", find_python(version, work / "python"))
    pins = oldest(PYPROJECT["project"]["dependencies"])
    venv.install("--only-binary", ":all:", *pins, "hypothesis", "pytest", "pytest-xdist")
    venv.install("--no-deps", wheel)
    return venv


def assert_works(venv, folder, kernels):
    """Returns what `doctor` says. Kernels get models without bodies, so nothing else can answer."""
    twice = "(float[n,3] x) => (float[n,3] y) { a = Transpose(x)  b = Transpose(a)  y = Relu(b) }"
    onnx.save(model(twice), folder / "in.onnx")
    said = venv.run("onnxopt", "optimize", "in.onnx", "out.onnx", "--json", "-", cwd=folder)
    assert json.loads(said)["verification"]["verdict"] == "agree"
    assert ops(onnx.load(folder / "out.onnx")) == {"Relu": 1}

    permute, bags = cases.small_case("2d"), bag_cases.small_bags()
    for build, feed, wanted in (
        (cases.build, permute, cases.reference(permute)),
        (bag_cases.build, bags, [bag_cases.reference(bags)]),
    ):
        onnx.save(build(feed, bodies=not kernels), folder / "jagged.onnx")
        np.savez(folder / "in.npz", **feed)
        venv.run("python", "-c", RUN, "jagged.onnx", cwd=folder)
        with np.load(folder / "out.npz") as results:
            for found, expected in zip(results.values(), wanted, strict=True):
                np.testing.assert_allclose(found, expected, atol=1e-12, strict=True)

    data = venv.doctor()
    cpu = "ok" if kernels else "not built"
    assert data["jagged_ops"] == {"bodies": "ok", "cpu": cpu, "cuda": "not built"}
    return data


def test_the_sdist_holds_the_sources_and_no_weights(sdist, sources):
    with tarfile.open(sdist) as archive:
        sizes = {member.name.split("/", 1)[1]: member.size for member in archive if member.isfile()}
    assert set(sizes) == sources | {"PKG-INFO"}
    assert not set(sizes) & set(LITTER)
    assert {name: size for name, size in sizes.items() if size > 500_000} == {}


def test_the_wheel_holds_the_package_and_the_library_alone(wheel, package):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if not name.endswith("/")}
        (about,) = (archive.read(name).decode() for name in names if name.endswith("/WHEEL"))
    assert {name for name in names if ".dist-info/" not in name} == package | {LIBRARY}
    assert "onnxopt/py.typed" in names
    assert "-py3-none-" in wheel.name and not wheel.name.endswith("-any.whl")
    (backend,) = oldest(PYPROJECT["build-system"]["requires"])
    assert f"Generator: {backend.replace('==', ' ')}" in about


def test_from_the_sdist_with_an_nvcc_that_does_not_work(work, sdist, compiling, tmp_path):
    venv = Venv.create(work / "from-sdist")
    venv.install(sdist, **compiling)
    data = assert_works(venv, tmp_path, kernels=True)
    assert [Path(data["library"])] == list(venv.folder.glob(f"lib/*/site-packages/{LIBRARY}"))
    said = venv.run("python", "-c", "import onnxopt; print(onnxopt.library_path())")
    assert said.strip() == data["library"]

    # The swap that docs/installing.md gives.
    venv.run("pip", "uninstall", "--yes", "onnxruntime", "onnxruntime-gpu")
    venv.install("onnxruntime")
    data = assert_works(venv, tmp_path, kernels=True)
    assert "CUDAExecutionProvider" not in data["providers"]


def test_from_a_git_url_without_a_compiler(work, repository, package, tmp_path):
    venv, tools = Venv.create(work / "from-git"), work / "tools"
    tools.mkdir()
    (tools / "git").symlink_to(shutil.which("git"))
    venv.install(
        f"git+{repository.as_uri()}",
        PATH=str(tools),
        CXX="",
        CC="",
        CMAKE_ARGS="-DCMAKE_FIND_USE_CMAKE_SYSTEM_PATH=OFF",
        PIP_CACHE_DIR=str(work / "cache"),
    )
    assert venv.package_files() == package
    data = assert_works(venv, tmp_path, kernels=False)
    assert data["library"] is None
    assert any("install a C++17 compiler" in note for note in data["notes"])
    ask = "import onnxopt\ntry: onnxopt.library_path()\nexcept onnxopt.OnnxoptError as e: print(e)"
    assert "no op library" in venv.run("python", "-c", ask)


def test_from_the_wheel_with_the_oldest_versions_and_plain_onnxruntime(oldest_venv, tmp_path):
    data = assert_works(oldest_venv, tmp_path, kernels=True)
    assert "onnxruntime-gpu" not in data["versions"]
    assert data["notes"] == []


def test_the_tests_pass_with_the_oldest_versions(oldest_venv, clone, tmp_path):
    # Without the package's sources beside them, the tests can only import what was installed.
    folder = shutil.copytree(clone, tmp_path / "tests", ignore=shutil.ignore_patterns("onnxopt"))
    options = ["-q", "--tb=short", "--numprocesses=2", "--dist=worksteal", "--junitxml=result.xml"]
    chosen = ["--graphs=12", "-k", f"not ({' or '.join(LEFT_OUT)})", *SLICE]
    oldest_venv.run("pytest", *options, *chosen, cwd=folder)
    counts = ElementTree.parse(folder / "result.xml").find("testsuite").attrib
    assert int(counts["skipped"]) < 0.05 * int(counts["tests"])
