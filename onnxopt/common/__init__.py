"""Errors, units and options, which every package needs and which need no onnx."""
