"""The decorator that makes a function a rule."""

from collections.abc import Callable

from onnxopt.rewrite.driver import Apply, Rule, Stage

RULES: list[Rule] = []


def rule(*ops: str, exact: bool, stage: Stage = Stage.SIMPLIFY) -> Callable[[Apply], Apply]:
    """`exact` promises the same bits from onnxruntime's CPU kernels. The name is permanent."""

    def register(apply: Apply) -> Apply:
        topic = apply.__module__.rpartition(".")[2]
        RULES.append(Rule(apply.__name__, topic, ops, exact, stage, apply))
        return apply

    return register
