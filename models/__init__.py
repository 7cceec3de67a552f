"""Recipes for the models that the demo and the benchmark use. Weights are never stored here."""
