"""Run a model a segment at a time, holding each tensor no longer than it is needed."""
