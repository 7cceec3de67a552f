"""Rules are local rewrites, with one file for each topic. docs/writing-a-rule.md is the guide."""

from importlib import import_module

from onnxopt.rewrite.rules import RuleSet

# For one node, rules are tried in this order.
_TOPICS = """
    casts reshapes transposes slices joins broadcasts arithmetic clips reductions sequences jagged
    embedding_bags batched_bags activations normalizations rotary attention repeats pads weights
    gemms"""

BUILT_IN = RuleSet(import_module(f"{__name__}.{topic}") for topic in _TOPICS.split())
