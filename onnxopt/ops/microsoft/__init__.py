"""Describe the ops that onnxruntime defines beside those of ONNX."""
