"""Only this package imports onnxruntime, and not before it is first asked to run something."""
