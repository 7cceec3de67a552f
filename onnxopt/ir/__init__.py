"""A thin index over ONNX protos: what we don't understand stays in them and survives."""

from onnxopt.ir.graph import Graph, Model
from onnxopt.ir.node import Node, Value
from onnxopt.ir.tensor import Array, Tensor

__all__ = ["Array", "Graph", "Model", "Node", "Tensor", "Value"]
