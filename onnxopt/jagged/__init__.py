"""Build models with the ops of domain `ai.onnxopt`, which docs/jagged.md describes."""

from onnxopt.jagged.bodies import add_bodies
from onnxopt.jagged.nodes import (
    batched_bag_node,
    embedding_bag_node,
    index_select_node,
    permute_node,
)

__all__ = [
    "add_bodies",
    "batched_bag_node",
    "embedding_bag_node",
    "index_select_node",
    "permute_node",
]
