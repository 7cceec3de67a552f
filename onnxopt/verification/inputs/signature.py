"""Read what the check needs to know off a model's graph, before any pass has run."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from onnx import AttributeProto, TensorProto, ValueInfoProto

from onnxopt.analysis.effects import Effects
from onnxopt.analysis.inference import infer_model
from onnxopt.common.indices import Index
from onnxopt.fitting.batch.request import Batch
from onnxopt.ir import Array, Graph, Model, Node, Value
from onnxopt.ir.constants import constant_of
from onnxopt.ir.schemas import domain_of
from onnxopt.ir.tensor import LARGE
from onnxopt.ops import groups
from onnxopt.ops.microsoft.attention import GROUPED
from onnxopt.ops.standard import declared_dims
from onnxopt.runner.tasks import task_of
from onnxopt.verification.compare import NARROW
from onnxopt.verification.inputs.caches import Decoder, find_decoder
from onnxopt.verification.inputs.categories import Column, find_columns
from onnxopt.verification.inputs.dataflow import PASS_THROUGH, source_of
from onnxopt.verification.inputs.jagged import JaggedInput
from onnxopt.verification.inputs.jagged_roles import find_jagged_inputs
from onnxopt.verification.inputs.landmarks import Landmark, find_landmarks
from onnxopt.verification.inputs.roles import Roles, find_roles
from onnxopt.verification.rankings import Ranking, find_rankings
from onnxopt.verification.rounding import output_roundings

_SHAPE_KEEPERS = ("Add", "Cast", "Div", "Identity", "Mul", "Sub")
_CONVOLVING = ("Conv", "ConvInteger", "ConvTranspose", "Pool", "Resize", "STFT")
_MEASURING = ("DynamicQuantizeLinear", "com.microsoft::DynamicQuantizeMatMul")
_MOST_WORDS = 1000


@dataclass
class Hints:
    """Hints tell which values a model accepts, and which make a difference to it."""

    roles: Roles = field(default_factory=Roles)
    landmarks: list[Landmark] = field(default_factory=list)
    rows: dict[str, list[int]] = field(default_factory=dict)  # that ids must reach, by table
    words: list[str] = field(default_factory=list)  # the model's own strings
    widths: dict[str, tuple[int, int]] = field(default_factory=dict)  # an axis, and its only size
    ranks: dict[str, int] = field(default_factory=dict)
    thresholds: dict[int, list[float]] = field(default_factory=dict)  # of trees, by feature
    takes_large_numbers: bool = True  # which could overflow a narrow dtype, or saturate it
    convolves: bool = False  # so that its inputs may be images or sounds
    trusts_dim_names: bool = False
    is_ordinary: bool = False  # whether inputs are to be like real ones, and not to find faults
    unpadded: str | None = None  # the mask of --unpad, which gets padding of every kind
    jagged: Sequence[JaggedInput] = ()
    columns: Sequence[Column] = ()
    decoder: Decoder | None = None
    length: int | None = None  # of a signal that fills the model's table of positions


@dataclass
class Signature:
    """A signature lists the inputs and outputs of a model, and what the check knows of them."""

    inputs: Sequence[ValueInfoProto]  # those that must be fed
    optional: Sequence[ValueInfoProto]  # those that have an initializer
    outputs: Sequence[str]
    dtypes: Mapping[str, int]  # of the inputs and outputs, or 0
    hints: Hints
    roundings: Mapping[str, float]  # the relative tolerance that each output needs
    draws: Mapping[str, int]  # standard random ops, by kind
    random_outputs: frozenset[str]  # outputs that depend on those
    varying: frozenset[str]  # outputs that depend on the contents of the inputs
    rankings: frozenset[Ranking]
    has_unknown_ops: bool  # which may be random too
    has_branches: bool
    weights: int  # in bytes
    measures_ranges: bool  # to quantize tensors as it runs
    narrows_factors: bool  # as a MatMulNBits may, to multiply faster
    narrows_in_runner: bool  # where it does so only with a weight that is too small to be fed
    # For a result with other inputs than the original's:
    pinned: Mapping[str, Array] = field(default_factory=dict)  # what only the original is fed
    order: Sequence[str] = ()  # of the inputs, the pinned ones among them
    inner: Sequence[ValueInfoProto] = ()  # the original's tensors that the result is fed
    slices: Mapping[str, Index] = field(default_factory=dict)  # that it has of the outputs
    narrowed: Collection[str] = ()  # the float32 ports that it may have in float16
    batch: Batch | None = None  # that it takes in place of the original's
    later_rounding: float = 0.0  # that of a step which is checked after the others

    @property
    def rounding(self) -> float:
        return max(self.roundings.values(), default=0.0)

    def ports_of(self, *dtypes: int) -> list[str]:
        return [name for name, own in self.dtypes.items() if own in dtypes]


def read_signature(model: Model) -> Signature:
    graph, effects = model.graph, Effects()
    nodes = model.all_nodes()
    draws = Counter(node.op.removesuffix("Like") for node in nodes if node.op in groups.RANDOM)
    drawn: set[Value] = set()
    for node in graph.nodes() if draws else ():
        if not effects.is_pure(node) or not drawn.isdisjoint(task_of(node).reads):
            drawn.update(node.results())
    leaves = (node for node in nodes if not node.subgraphs and not model.callee(node))
    inputs = [value for value in graph.inputs if value.info is not None]
    hints, roundings = _hints(model, nodes), output_roundings(model, nodes)
    hints.takes_large_numbers = all(rounding < NARROW for rounding in roundings.values())
    varying = varying_values(graph)
    narrowing = list(filter(_narrows_its_factor, nodes))
    factors = (constant_of(value) for node in narrowing for value in node.operands()[1:2])
    tensors = (constant_of(value) for scope in model.scopes() for value in scope.values())
    ports = [*map(_copy, inputs), *graph.declared]
    return Signature(
        inputs=[_copy(value) for value in inputs if value.stored is None],
        optional=[_copy(value) for value in inputs if value.stored is not None],
        outputs=list(dict.fromkeys(info.name for info in graph.declared)),
        dtypes={info.name: info.type.tensor_type.elem_type for info in ports},
        hints=hints,
        roundings=roundings,
        draws=draws,
        random_outputs=frozenset(value.name for value in graph.outputs if value in drawn),
        varying=frozenset(
            info.name for info, v in zip(graph.declared, graph.outputs, strict=True) if v in varying
        ),
        rankings=frozenset(find_rankings(graph)),
        has_unknown_ops=any(n.op not in groups.RANDOM and not effects.is_pure(n) for n in leaves),
        has_branches=any(node.op == "If" for node in nodes),
        measures_ranges=any(node.op in _MEASURING for node in graph.nodes()),
        narrows_factors=bool(narrowing),
        narrows_in_runner=any(t is not None and t.nbytes < LARGE for t in factors),
        weights=sum(tensor.nbytes for tensor in tensors if tensor is not None),
    )


def varying_values(graph: Graph) -> set[Value]:
    """Return the tensors that depend on the contents of the inputs, not just on their shapes."""
    varying = {value for value in graph.inputs if value.stored is None}
    for node in graph.nodes():
        if not varying.isdisjoint(data_operands(node)):
            varying.update(node.results())
    return varying


def data_operands(node: Node) -> Sequence[Value]:
    """Return the operands on whose contents the node's results depend."""
    reads = task_of(node).reads
    if node.op in ("Shape", "Size") or (node.op in ("Sub", "Xor") and len(reads) == 1):
        return ()
    factors = (constant_of(value) for value in reads if node.op == "Mul")
    if any(t is not None and t.size == 1 and t.is_real and not t.numpy().any() for t in factors):
        return ()
    return reads


def _narrows_its_factor(node: Node) -> bool:
    return node.op == "com.microsoft::MatMulNBits" and node.get("accuracy_level", 0) not in (0, 1)


def _copy(value: Value) -> ValueInfoProto:
    assert value.info is not None
    info = ValueInfoProto(name=value.name, type=value.info.type)
    for dim in (dim for dim in declared_dims(info.type) if not isinstance(dim.dim_param, str)):
        dim.Clear()  # its name is not UTF-8
    return info


def _hints(model: Model, nodes: Sequence[Node]) -> Hints:
    hints, inputs = Hints(jagged=find_jagged_inputs(model, nodes)), set(model.graph.inputs)
    hints.columns, hints.roles = list(find_columns(model, nodes)), find_roles(model)
    hints.convolves = any(node.op.endswith(_CONVOLVING) for node in nodes)
    hints.trusts_dim_names = model.trusts_dim_names
    hints.decoder = find_decoder(model.graph, hints.roles)
    hints.length = _length_of_positions(nodes) if hints.convolves else None
    hints.landmarks = _landmarks(model, hints)
    words: dict[bytes, None] = {}
    if any(node.op == GROUPED for node in nodes):
        infer_model(model, for_rewriting=True)
    for node in nodes:
        if node.op in ("Conv", "Gemm", "MatMul"):
            _note_width(node, inputs, hints)
        elif node.op == GROUPED:
            _note_head_size(node, inputs, hints)
        elif node.op == "Equal":
            for value, other in (node.operands(), node.operands()[::-1]):
                if source_of(value, PASS_THROUGH) in inputs and (tensor := constant_of(other)):
                    is_text = tensor.dtype == TensorProto.STRING
                    words.update(dict.fromkeys(tensor.to_proto("").string_data if is_text else ()))
        elif node.op == "TfIdfVectorizer" or domain_of(node) == "ai.onnx.ml":
            splits = zip(
                node.get("nodes_featureids", ()), node.get("nodes_values", ()), strict=False
            )
            for feature, threshold in splits:
                hints.thresholds.setdefault(feature, []).append(threshold)
            lists = (a for a in node.proto.attribute if a.type == AttributeProto.STRINGS)
            for attribute in (
                a for a in lists if not a.name.startswith(("class", "nodes", "values"))
            ):
                words.update(dict.fromkeys(attribute.strings[:_MOST_WORDS]))
    hints.words = [word.decode(errors="replace") for word in words]
    return hints


def _landmarks(model: Model, hints: Hints) -> list[Landmark]:
    """Return the landmarks of the inputs, except those of masks and of jagged lengths."""
    settled = {name for name, role in hints.roles.of.items() if role == "mask"}
    settled.update(name for j in hints.jagged for role, name in j.fed.items() if role != "values")
    inputs = (v for v in model.graph.inputs if v.stored is None and v.name not in settled)
    found = (landmark for value in inputs for landmark in find_landmarks(value))
    return [x for x in found if x.kind != "range" or x.name not in hints.roles.lookups]


def _length_of_positions(nodes: Sequence[Node]) -> int | None:
    """Return the rows of the first matrix that is added to a signal, times the strides before."""
    for node in (node for node in nodes if node.op == "Add" and len(node.inputs) == 2):
        table = constant_of(source_of(node.operand(1), PASS_THROUGH))
        if table is not None and len(table.shape) > 1 and min(table.shape[-2:]) > 1:
            length, layer = table.shape[-2], node.operand(0).producer
            while layer is not None:
                length *= layer.get("strides", [1])[-1]
                computed = (x.producer for x in layer.operands() if constant_of(x) is None)
                layer = next(computed, None)
            return length
    return None


def _note_width(layer: Node, inputs: Collection[Value], hints: Hints) -> None:
    """Note the channels or features that a first weight fixes, though they may be left dynamic."""
    value, weight = source_of(layer.operand(0), _SHAPE_KEEPERS), constant_of(layer.operand(1))
    if value not in inputs or weight is None or len(weight.shape) < 2 or layer.get("transA"):
        return
    if layer.op == "Conv":
        hints.widths[value.name] = 1, weight.shape[1] * layer.get("group", 1)
        hints.ranks[value.name] = len(weight.shape)
    else:
        hints.widths[value.name] = -1, weight.shape[-1 if layer.get("transB") else -2]


def _note_head_size(attention: Node, inputs: Collection[Value], hints: Hints) -> None:
    """Note the last dim of a cache, which onnxruntime's model builder leaves dynamic."""
    for past, present in zip(attention.inputs[3:5], attention.outputs[1:], strict=False):
        size = present.shape[-1] if present and present.shape else None
        if past is not None and past in inputs and isinstance(size, int):
            hints.widths[past.name] = -1, size
