"""The only package that imports onnxruntime, which it does when first asked to run something."""
