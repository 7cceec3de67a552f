"""Make rules of functions, and gather them into sets from modules and files."""

import functools
import inspect
import os
import pkgutil
import runpy
import sys
import threading
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from enum import IntEnum
from pathlib import Path
from types import ModuleType
from typing import Any

from onnx import defs

from onnxopt.common.errors import InputError
from onnxopt.common.text import one_line, suggestion
from onnxopt.ir import Node, Value
from onnxopt.ir.schemas import standard_ops
from onnxopt.rewrite.builder import Builder

# For the root's first result; for each of its results; or for values anywhere after it.
Replacement = Value | list[Value] | dict[Value, Value] | None
Apply = Callable[[Node, Builder], Replacement]

_LOADING = threading.RLock()


class Stage(IntEnum):
    """A stage says when a rule runs. It starts once the earlier ones find nothing more."""

    SIMPLIFY = 1  # no-ops and chains, which bring the graph into a normal form
    RECOMPOSE = 2  # groups of nodes into one standard op
    FUSE = 3  # arithmetic into weights, which would otherwise take those groups apart
    TUNE = 4  # an alternative, which applies only where --tune has measured it to be faster


@dataclass(frozen=True)
class Rule:
    """A rule is what `@rule` makes of a function."""

    name: str
    summary: str
    ops: tuple[str, ...]
    exact: bool
    stage: Stage
    apply: Apply
    behind: Collection[str] = ()

    def __call__(self, node: Node, graph: Builder) -> Replacement:
        return self.apply(node, graph)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle it by name, as a function is, for a process pool."""
        return pkgutil.resolve_name, (f"{self.apply.__module__}:{self.apply.__qualname__}",)

    @property
    def file(self) -> str:
        return inspect.getfile(inspect.unwrap(self.apply))

    @functools.cached_property
    def topic(self) -> str:
        return "alternatives" if self.stage is Stage.TUNE else Path(self.file).stem


def rule(
    *ops: str, exact: bool, stage: Stage = Stage.SIMPLIFY, behind: Collection[str] = ()
) -> Callable[[Apply], Rule]:
    """Make a function a rule for nodes of these ops. Nothing is registered anywhere.

    `exact` promises the same bits from onnxruntime's CPU kernels. `behind` saves time: it promises
    that the rule matches only where one of those ops makes an operand.
    """
    if not ops or not all(isinstance(op, str) for op in ops):
        raise InputError('a rule needs the names of its ops, as in @rule("Add", exact=True)')

    for op in (op for op in ops if "::" not in op and not defs.has(op)):
        hint = (
            suggestion(op.capitalize(), standard_ops())
            or '; write another domain\'s as "domain::Op"'
        )
        raise InputError(f"ONNX has no op {op!r}{hint}")

    def make(apply: Apply) -> Rule:
        summary = (apply.__doc__ or "").strip().partition("\n")[0]
        return Rule(apply.__name__, summary, ops, exact, Stage(stage), apply, behind)

    return make


_Source = Rule | ModuleType | str | os.PathLike[str]
RuleSources = _Source | Iterable[_Source]


class RuleSet:
    """A set holds rules with distinct names. For one node, they are tried in its order."""

    def __init__(self, *sources: RuleSources) -> None:
        """Take rules, and all that modules or Python files hold. Raises InputError."""
        self._by_name: dict[str, Rule] = {}
        for found in (found for source in sources for found in _rules_in(source)):
            first = self._by_name.setdefault(found.name, found)
            if first is not found and not _is_loaded_twice(first, found):
                raise InputError(f"two rules are named {found.name!r}; rename yours")

    def __iter__(self) -> Iterator[Rule]:
        return iter(self._by_name.values())

    @property
    def files(self) -> list[Path]:
        """Return the source files of the rules."""
        return list(map(Path, dict.fromkeys(rule.file for rule in self)))

    def __contains__(self, name: str) -> bool:
        return name in self._by_name


def _is_loaded_twice(first: Rule, second: Rule) -> bool:
    a, b = (getattr(inspect.unwrap(rule.apply), "__code__", None) for rule in (first, second))
    return a is not None and a == b and os.path.samefile(first.file, second.file)


def guarded(own: Rule) -> Rule:
    """Return the rule with a check that it leaves its node as it was, which no trace would show."""

    @functools.wraps(own.apply)
    def apply(node: Node, graph: Builder) -> Replacement:
        before = node.op, list(node.inputs), list(node.outputs), node.proto.SerializeToString()
        found = own.apply(node, graph)
        if before != (node.op, node.inputs, node.outputs, node.proto.SerializeToString()):
            raise ValueError("it changes the node in place; build a new one with like=node")
        return found

    return replace(own, apply=apply)


def _rules_in(source: object) -> list[Rule]:
    if isinstance(source, Rule):
        return [source]
    if isinstance(source, ModuleType):
        return _rules_among(vars(source), source.__name__)
    if isinstance(source, str | os.PathLike):
        return _rules_among(_run_file(Path(source)), os.fspath(source))
    if isinstance(source, Iterable):
        return [found for each in source for found in _rules_in(each)]
    raise InputError(f"{source!r} is no rule; mark a function with @onnxopt.rule, or give a file")


def _rules_among(names: Mapping[str, Any], origin: str) -> list[Rule]:
    if found := [x for x in names.values() if isinstance(x, Rule)]:
        return found
    raise InputError(f"{origin} holds no rule; mark a top-level function with @onnxopt.rule")


def _run_file(path: Path) -> dict[str, Any]:
    """Run a file and return its globals. As a script can, it may import the modules beside it."""
    with _LOADING:  # since runpy and we change the interpreter's state for a moment
        sys.path.insert(0, folder := str(path.absolute().parent))
        try:
            return runpy.run_path(str(path))
        except (Exception, SystemExit) as error:
            cause = explain(error, str(path))
            raise InputError(f"cannot load the rules in {path}: {cause}") from error
        finally:
            sys.path.remove(folder)


def explain(error: BaseException, file: str) -> str:
    """Describe an exception in one line, with the innermost line of `file` that led to it."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == file]
    place = f" ({Path(file).name}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {one_line(error)}{place}"
