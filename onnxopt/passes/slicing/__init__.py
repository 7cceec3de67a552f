"""Move a Slice or a Gather toward the inputs, so that only what it takes is computed."""
