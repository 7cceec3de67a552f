"""What onnxopt knows about each op, with the rule that infers its results."""
