"""These are the errors that onnxopt raises on purpose."""

from collections.abc import Iterable


class OnnxoptError(Exception):
    """Every error that onnxopt raises on purpose derives from this one."""

    model: str | None = None  # in a folder, the name of the model that it is about

    def __reduce__(self) -> tuple[object, ...]:
        # By default `pickle` calls `__init__` with the message, which some errors would extend.
        return Exception.__new__, (type(self), *self.args), vars(self)


class InputError(OnnxoptError):
    """The model or an option cannot be used. Nothing was written."""


class OpsetError(InputError):
    """The opset cannot be raised as far as was asked, but only to `highest`."""

    def __init__(self, reason: str, highest: int = 0) -> None:
        super().__init__(f"{reason}; the highest opset that works is {highest}")
        self.reason, self.highest = reason, highest


class OutputError(OnnxoptError):
    """The result could not be stored. Any earlier output is still whole."""


class RunError(OnnxoptError):
    """onnxruntime refused to load or to run a model."""


class BudgetError(InputError):
    """A run does not fit its memory budget. It needs at least `least` bytes."""

    def __init__(self, message: str, least: int = 0) -> None:
        super().__init__(message)
        self.least = least


class RuleError(InputError):
    """A rule has raised, built an invalid node or a cycle, or never ends. `rules` has its name."""

    def __init__(self, message: str, rules: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.rules = list(rules)


class TargetError(OnnxoptError):
    """The result would not meet a flag such as --avoid-ops. `offenders` describes each place."""

    def __init__(self, message: str, offenders: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.offenders = list(offenders)


class LoweringError(TargetError):
    """The opset cannot be lowered as far as was asked, but only to `lowest`."""

    def __init__(self, reason: str, offenders: Iterable[str] = (), lowest: int = 0) -> None:
        super().__init__(f"{reason}; the lowest opset that works is {lowest}", offenders)
        self.reason, self.lowest = reason, lowest


class VerificationError(OnnxoptError):
    """The result does not compute what the original does. Nothing was written.

    `offenders` names the tensors at which they were found to differ.
    """

    def __init__(self, message: str, offenders: Iterable[str | None] = ()) -> None:
        super().__init__(message)
        self.offenders = [name for name in offenders if name]
