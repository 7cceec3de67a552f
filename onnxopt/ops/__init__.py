"""This package holds what onnxopt knows about each op, and the rule that infers its results."""
