"""Local rewrites, one file a topic. docs/writing-a-rule.md is the guide."""

from importlib import import_module

from onnxopt.rewrite.rule import RULES

# Importing a topic registers its rules. For one op, rules are tried in this order.
for _topic in (
    "casts",
    "reshapes",
    "transposes",
    "slices",
    "joins",
    "broadcasts",
    "arithmetic",
    "clips",
    "reductions",
    "sequences",
    "jagged",
    "embedding_bags",
    "activations",
    "normalizations",
    "rotary",
    "attention",
    "pads",
    "weights",
    "gemms",
):
    import_module(f"{__name__}.{_topic}")

__all__ = ["RULES"]
