"""The ops of domain `ai.onnxopt`, for those who build models. docs/jagged.md describes them."""

from onnxopt.jagged.nodes import add_bodies, embedding_bag_node, index_select_node, permute_node

__all__ = ["add_bodies", "embedding_bag_node", "index_select_node", "permute_node"]
