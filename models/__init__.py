"""Build or fetch the models of the demo and the benchmark. Weights are never stored here."""
