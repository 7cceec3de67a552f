"""Build models with the ops of domain `ai.onnxopt`, which docs/jagged.md describes."""

from onnxopt.jagged.nodes import add_bodies, embedding_bag_node, index_select_node, permute_node

__all__ = ["add_bodies", "embedding_bag_node", "index_select_node", "permute_node"]
