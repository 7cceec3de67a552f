"""Keep a model's facts up to date while the steps of a run change it."""

from onnxopt.analysis.inference import infer_model
from onnxopt.analysis.input_dims import InputDims
from onnxopt.ir import Graph, Model, Node


class Facts:
    """A model's facts stay true through every change, but a change may let more be known."""

    def __init__(self) -> None:
        self.input_dims = InputDims()
        self.only_branches: dict[Node, Graph] = {}  # of the Ifs that can take only one
        self.errors: dict[str, str] = {}  # by op, what a faulty shape rule has raised
        # Whether the model reads a shape that changes if a scalar input is fed as [1].
        self.reads_doubtful_rank = False
        self.are_fresh = self._are_settled = False

    def expire(self) -> None:
        self.are_fresh = self._are_settled = False

    def refresh(self, model: Model) -> None:
        inference = infer_model(model, self.input_dims, for_rewriting=True)
        self.only_branches, self.are_fresh = inference.taken, True
        self.errors |= inference.errors

    def settle(self, model: Model) -> None:
        """Bind the outputs, and keep only what the final graph and its declared inputs show.

        A second run then writes the same shapes.
        """
        if self._are_settled:
            return
        bound = sum(graph.bind_outputs() for graph in model.scopes())
        nodes = model.all_nodes() if any(value.single for value in model.graph.inputs) else None
        vague = [
            n.operand(0) for n in nodes or () if n.op == "Shape" and n.operand(0).shape is None
        ]
        if bound or nodes is not None or self.input_dims.has_learned or not self.are_fresh:
            infer_model(model)
        self.reads_doubtful_rank = any(value.shape is not None for value in vague)
        self.are_fresh, self._are_settled = False, True
