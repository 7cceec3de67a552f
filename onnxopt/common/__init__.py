"""Every package may use these errors, units and option parsers, which do not import onnx."""
