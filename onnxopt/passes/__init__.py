"""Whole-graph work. Each pass takes a model and returns how many changes it made."""
