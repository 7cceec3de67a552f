"""Alternatives are rules that are only proposed. `--tune` applies one where it measures a gain."""

from onnxopt.alternatives import blocking, phases, tiles
from onnxopt.rewrite.rules import RuleSet

ALTERNATIVES = RuleSet(blocking, phases, tiles)
# These do not keep a NaN or an infinity to the results whose window holds it.
SPREADING = frozenset(rule.name for rule in RuleSet(tiles, phases.COLUMNS))
