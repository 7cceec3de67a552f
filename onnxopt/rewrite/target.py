"""What the result must be fit for, as plain data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    """What the user wants of the result, beyond its inputs and outputs."""

    opset: int | None = None  # if the user has asked for one, and so for its ops
    custom_ops: bool = False  # whether rules may bring in our own ops
    avoid_ops: frozenset[str] = frozenset()
    require_static: bool = False
    float16: bool = False
    keep_float32: frozenset[str] = frozenset()

    def avoids(self, op: str) -> bool:
        """An op of another domain goes by its full name or by its bare one."""
        return bool(self.avoid_ops) and not self.avoid_ops.isdisjoint((op, op.rpartition("::")[2]))
