"""The IR is a thin index over ONNX protos. What it does not understand survives in them."""

from onnxopt.ir.graph import Graph, Model
from onnxopt.ir.node import Node, Value
from onnxopt.ir.tensor import Array, Tensor

__all__ = ["Array", "Graph", "Model", "Node", "Tensor", "Value"]
