"""Run two models on the same inputs and compare what comes out."""
