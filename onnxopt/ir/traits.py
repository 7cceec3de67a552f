"""What the passes need to know about ops, in one place."""

from functools import cache

from onnx import defs

from onnxopt.ir.graph import Graph
from onnxopt.ir.node import Node

# The newest standard opset that these tables and the rules were checked against.
NEWEST_OPSET = min(29, defs.onnx_opset_version())
BATCHED_GEMM_OPSET = 29  # from which Gemm takes a first operand of any rank

RANDOM = frozenset(
    {
        "Bernoulli",
        "Multinomial",
        "RandomNormal",
        "RandomNormalLike",
        "RandomUniform",
        "RandomUniformLike",
    }
)
# With two operands, and bit for bit. Min and Max are not here: they tell -0.0 from 0.0 by order.
COMMUTATIVE = frozenset(
    {"Add", "And", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Equal", "Mul", "Or", "Sum", "Xor"}
)
# Runtimes recognise quantized ops by these nodes around them, so each stays where it is.
QUANTIZATION = frozenset({"DequantizeLinear", "DequantizePacked", "QuantizeLinear"})
# The same elements in the same order, under another shape.
RESHAPING = frozenset({"Flatten", "Reshape", "Squeeze", "Unsqueeze"})
# The size of the result depends on the data, but is bounded by the size of the operands.
SELECTING = frozenset({"Compress", "NonZero", "Unique"})
# Our own, which `onnxopt.jagged` defines.
JAGGED_PERMUTE, EMBEDDING_BAG = "ai.onnxopt::JaggedPermute", "ai.onnxopt::EmbeddingBag"
PERMUTING = (JAGGED_PERMUTE, "ai.onnxopt::KeyedJaggedIndexSelect")
JAGGED = (*PERMUTING, EMBEDDING_BAG)
# The doc string of a Reshape that is there for onnxruntime's sake; see `quirks/barriers.py`.
BARRIER_NOTE = "Keeps onnxruntime from rewriting the nodes around it wrongly."


def ops(names: str) -> frozenset[str]:
    return frozenset(names.split())


# Element by element, with one operand.
UNARY = ops("""
    Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu
    HardSigmoid HardSwish IsInf IsNaN LeakyRelu Log Mish Neg Not Reciprocal Relu Round Selu Shrink
    Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu""")
# Element by element, with operands that broadcast against each other.
BROADCASTING = ops("""
    Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less
    LessOrEqual Max Mean Min Mod Mul Or Pow Sub Sum Where Xor""")
PREDICATES = ops("Equal Greater GreaterOrEqual IsInf IsNaN Less LessOrEqual")
# Elementwise ops with one right answer, whichever of a kernel's loops an element goes through.
CORRECTLY_ROUNDED = PREDICATES | ops("""
    Abs Add And BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast Ceil Div Floor Mul Neg Not
    Or Round Sub Xor""")
REDUCTIONS = ops("""
    ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare""")

_PURE_DOMAINS = ("", "ai.onnx.ml")
# Ops there may draw random numbers, but none acts on the outside world.
_EFFECT_FREE_DOMAINS = (*_PURE_DOMAINS, "com.microsoft")


def domain_of(node: Node) -> str:
    return node.op.rpartition("::")[0]


@cache
def find_schema(op: str, opset: int) -> defs.OpSchema | None:
    domain, mark, op_type = op.rpartition("::")
    if mark and not domain:  # a local function in the standard domain
        return None
    try:
        return defs.get_schema(op_type, opset, domain)
    except (defs.SchemaError, TypeError):
        return None


@cache
def standard_ops() -> frozenset[str]:
    """Of every opset, and of every domain that ONNX defines."""
    return frozenset(found.name for found in defs.get_all_schemas_with_history())


def schema(node: Node) -> defs.OpSchema | None:
    return find_schema(node.op, node.graph.opsets.get(domain_of(node), 0))


def is_jagged(node: Node) -> bool:
    """Another version of our domain may mean something else by these names."""
    return node.op in JAGGED and node.graph.opsets.get(domain_of(node)) == 1


def is_barrier(node: Node | None) -> bool:
    return node is not None and node.op == "Reshape" and node.proto.doc_string == BARRIER_NOTE


def commutes(node: Node) -> bool:
    # Before opset 7 only the second operand could be broadcast.
    return node.op in COMMUTATIVE and len(node.inputs) == 2 and node.graph.opset >= 7


def is_training_dropout(node: Node) -> bool:
    """Whether a Dropout may drop anything."""
    if node.graph.opset < 7:
        return not node.get("is_test", 0)
    mode = node.input(2)
    return mode is not None and (mode.const is None or bool(mode.const.numpy().any()))


class Effects:
    """Answers for one model; what is found out about a function or a subgraph is remembered."""

    def __init__(self) -> None:
        self._pure: dict[Graph, bool] = {}
        self._removable: dict[Graph, bool] = {}

    def is_pure(self, node: Node) -> bool:
        """Whether equal operands always give equal results. Unknown ops are not pure."""
        if node.op in RANDOM or (node.op == "Dropout" and is_training_dropout(node)):
            return False
        known = schema(node) is not None and domain_of(node) in _PURE_DOMAINS
        if (known and not node.subgraphs) or is_jagged(node):
            return True
        bodies = _bodies(node, known)
        if bodies is None:
            return False
        for body in bodies:
            if body not in self._pure:
                self._pure[body] = all(map(self.is_pure, body.nodes()))
        return all(self._pure[body] for body in bodies)

    def is_removable(self, node: Node) -> bool:
        """Whether it may go when nothing reads it. A custom op may be there to log or assert."""
        known = domain_of(node) in _EFFECT_FREE_DOMAINS and node.graph.model.callee(node) is None
        bodies = _bodies(node, known or is_jagged(node))
        if bodies is None:
            return False
        for body in bodies:
            if body not in self._removable:
                self._removable[body] = all(map(self.is_removable, body.nodes()))
        return all(self._removable[body] for body in bodies)


def _bodies(node: Node, known: bool) -> tuple[Graph, ...] | None:
    """The graphs that the node runs, or None when there is no telling what it does."""
    if known:
        return node.subgraphs
    function = node.graph.model.callee(node)
    return None if function is None else (function, *node.subgraphs)
