"""Inference of types and shapes."""
