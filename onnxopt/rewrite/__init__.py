"""This package applies rules. What this module exports is public, for users' own rules."""

from onnxopt.ir.arguments import argument
from onnxopt.ops.facts import fits_into, static, symbolic
from onnxopt.ops.random import is_training_dropout
from onnxopt.rewrite.algebra import multiplied_out, peel
from onnxopt.rewrite.builder import Builder
from onnxopt.rewrite.matching import (
    axis_of,
    either_order,
    other_operand,
    permutation,
    rank,
    same_shape,
    scalar,
    single_use_producer,
    sole_user,
    source,
    uniform,
)
from onnxopt.rewrite.rules import Rule, Stage, rule

__all__ = [
    "Builder",
    "Rule",
    "Stage",
    "argument",
    "axis_of",
    "either_order",
    "fits_into",
    "is_training_dropout",
    "multiplied_out",
    "other_operand",
    "peel",
    "permutation",
    "rank",
    "rule",
    "same_shape",
    "scalar",
    "single_use_producer",
    "sole_user",
    "source",
    "static",
    "symbolic",
    "uniform",
]
