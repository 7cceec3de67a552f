"""Make initializers of constants, and store each of them once."""

from onnx import TensorProto, helper

from onnxopt.ir import Graph, Model, Node, Tensor, Value
from onnxopt.ir.arguments import has_arguments
from onnxopt.ir.constants import SMALL_GROWTH, constant_of
from onnxopt.ir.tensor import LARGE
from onnxopt.ops import groups
from onnxopt.passes.context import Context
from onnxopt.rewrite.builder import Builder
from onnxopt.rewrite.rules import Apply

# Large enough that folding's default budget would never write the copy out again.
_SMALLEST_TIED = 2 * SMALL_GROWTH


def lift_constants(model: Model, _context: Context) -> int:
    """Constant nodes become initializers, where quantizers look for weights."""
    lifted = 0
    for node in model.all_nodes():
        if node.op == "Constant" and (tensor := constant_of(node.output)):
            (graph := node.graph).make_constant(node.output, tensor)
            graph.remove(node)
            # In a function they are written as nodes again, so nothing has changed.
            lifted += graph.owner is not None or graph is model.graph
    return lifted


def pool_constants(model: Model, context: Context) -> int:
    """Constants of equal dtype, shape and bytes are stored once, across all scopes."""
    pooled = 0
    for root in model.roots():
        kept: dict[tuple[Tensor, Graph], Value] = {}
        for value in _constants(root):
            assert value.const is not None
            scope = value.graph if value.graph is root or _decides_a_shape(value) else root
            keeper = kept.setdefault((context.tensors.first_equal(value.const), scope), value)
            if keeper is not value and not value.is_output:
                _make_visible(keeper, value.graph)
                value.graph.replace(value, keeper)
                value.graph.drop_initializer(value)
                pooled += 1
    return pooled


def operand_pooler(context: Context) -> Apply:
    """Return the follow-up that pools a node's equal operands, which rules compare by identity."""

    def pool(node: Node, _: Builder) -> dict[Value, Value]:
        local = {v: v.const for v in node.operands() if v.const and v.graph is node.graph}
        kept: dict[Tensor, Value] = {}
        found = {}
        for value in sorted(local, key=lambda value: -len(value.uses)):
            keeper = kept.setdefault(context.tensors.first_equal(local[value]), value)
            if keeper is not value and not value.is_output:
                found[value] = keeper
        return found

    return pool


def _decides_a_shape(value: Value) -> bool:
    """Return whether ONNX's inference reads a constant, which it cannot in an outer graph."""
    assert value.const is not None
    return value.const.nbytes < LARGE and any(
        node.op in ("ConstantOfShape", "Range")
        or (position and (node.op in ("OneHot", "Resize", "Upsample") or has_arguments(node.op)))
        for node, position in value.uses
    )


def _can_be_tied(value: Value) -> bool:
    tensor = value.const
    if tensor is None or not tensor.is_transposable or tensor.nbytes < _SMALLEST_TIED:
        return False
    # Transpose has taken each new dtype only some opsets after it was introduced.
    plain = tensor.is_numeric or tensor.dtype == TensorProto.BFLOAT16
    return plain and not any(node.op in groups.QUANTIZATION for node, _ in value.uses)


def tie_transposed_weights(model: Model, context: Context) -> int:
    """A matrix that is also stored transposed is stored once, behind a Transpose."""
    tied = 0
    for root in () if context.target.avoids("Transpose") else model.roots():
        matrices = {
            context.tensors.first_equal(value.const): value
            for value in _constants(root)
            if value.const and _can_be_tied(value)
        }
        for tensor in list(matrices):
            if tensor not in matrices:
                continue
            if tensor not in context.transposes:
                context.transposes[tensor] = context.tensors.find(tensor.transposed())
            twin = context.transposes[tensor]
            if twin is not None and twin is not tensor and twin in matrices:
                # Runtimes can feed a product from a transposed operand, but not a row lookup.
                keeper, copy = sorted(
                    (matrices.pop(tensor), matrices.pop(twin)), key=_only_multiplied
                )
                if not copy.is_output:
                    context.unfoldable.add(_derive_by_transpose(copy, keeper))
                    tied += 1
    return tied


def share_transposed_weights(model: Model, context: Context) -> int:
    """A matrix that another model of the folder stores transposed is read through a Transpose."""
    stored, shared = context.stored, 0
    if stored is None or context.target.avoids("Transpose"):
        return 0
    for value in filter(_can_be_tied, _constants(model.graph)):
        assert value.const is not None
        if value.is_output or stored.find(value.const) is not None:
            continue
        if (twin := stored.find(value.const.transposed())) is not None:
            _derive_by_transpose(value, value.graph.add_constant(twin, f"{value.name}/transposed"))
            shared += 1
    return shared


def _only_multiplied(value: Value) -> bool:
    return all(node.op in ("MatMul", "Gemm") for node in value.users())


def _derive_by_transpose(copy: Value, keeper: Value) -> Node:
    graph = copy.graph
    _make_visible(keeper, graph)
    perm = helper.make_attribute("perm", [1, 0])
    node = graph.add_node("Transpose", [keeper], [copy.name], graph.first_reader(copy), [perm])
    node.output.name = copy.name
    graph.replace(copy, node.output)
    graph.drop_initializer(copy)
    return node


def _constants(root: Graph) -> list[Value]:
    """Return the constants, outer scopes first, except those that a subgraph returns."""
    return [
        value
        for graph in root.scopes()
        for value in graph.initializers
        if value.const is not None and (graph is root or not value.is_output)
    ]


def _make_visible(constant: Value, graph: Graph) -> None:
    if constant.graph is not graph and constant.graph not in (around := graph.lineage()):
        next(outer for outer in constant.graph.lineage() if outer in around).adopt(constant)
