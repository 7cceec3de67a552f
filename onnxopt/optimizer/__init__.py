"""Carry out optimize(): read the options and the model, transform, write, check and report."""
