"""Check that a result meets --avoid-ops, --max-rank and --require-static."""

from collections.abc import Iterable, Iterator
from itertools import islice

from onnx import ModelProto

from onnxopt.analysis.inference import Inference
from onnxopt.analysis.shape_errors import shape_text
from onnxopt.common.errors import InputError, TargetError
from onnxopt.common.options import PORTABLE
from onnxopt.common.text import suggestion, unmet
from onnxopt.fitting.legalization import avoided_nodes, definition
from onnxopt.fitting.rank.step import high_places
from onnxopt.ir import Graph, Model, Value
from onnxopt.ir.importer import node_protos, standard_domain
from onnxopt.ir.schemas import MICROSOFT, domain_of, standard_ops
from onnxopt.jagged.schemas import DOMAIN, JAGGED_OPS, OPS
from onnxopt.ops.facts import Fact, is_static, record
from onnxopt.ops.forms import NoFormError
from onnxopt.ops.standard import fixed_sizes
from onnxopt.ops.table import described_ops
from onnxopt.rewrite.target import Target

_MOST_LISTED = 12


def check_names(target: Target, model: Model) -> None:
    """Raise InputError for an unknown op in --avoid-ops, where a typo would always be met."""
    if not target.avoid_ops:
        return
    present = {
        name for n in model.all_nodes() for name in (n.op, n.proto.op_type, domain_of(n)) if name
    }
    known = {*standard_ops(), *present, *OPS, *JAGGED_OPS, DOMAIN, MICROSOFT, *described_ops()}
    for name in sorted(name for name in target.avoid_ops - known if "::" not in name):
        spelled = [op for op in known if op.lower() == name.lower()]
        hint = f"; did you mean {spelled[0]!r}?" if spelled else suggestion(name, known)
        raise InputError(f"--avoid-ops: neither ONNX nor the model has an op {name!r}{hint}")


def enforce(target: Target, model: Model, exported: ModelProto) -> None:
    """Raise TargetError if a requirement is not met. Inference must be up to date."""
    if target.require_static or target.max_rank is not None:
        _fill_in_declared_shapes(model.graph)
    avoided = list(_avoided_nodes(target, exported, model.graph.opset)) if target.avoid_ops else []
    dynamic = list(_dynamic_places(model)) if target.require_static else []
    high = [] if target.max_rank is None else list(high_places(model.graph, target.max_rank))
    reasons = [unmet("--max-rank", high)] if high else []
    if avoided:
        flag = "--runtime portable or --avoid-ops" if target.runtime == PORTABLE else "--avoid-ops"
        reasons.append(unmet(flag, avoided))
        reasons += islice(_reasons_to_stay(target, model), _MOST_LISTED)
    if dynamic:
        reasons.append(unmet("--require-static", dynamic))
        if not all(map(_is_fixed, model.graph.inputs)):
            reasons.append("--input-shape or --dim fixes an input")
    if reasons:
        raise TargetError(f"nothing was written: {'; '.join(reasons)}", high + avoided + dynamic)


def _avoided_nodes(target: Target, model: ModelProto, opset: int) -> Iterator[str]:
    """Describe each node of an avoided op that is left."""
    roots = [("", model.graph.node), *((f" in {f.name}", f.node) for f in model.functions)]
    local = {f.name for f in model.functions if not standard_domain(f.domain)}
    for where, nodes in roots:
        for node in node_protos(nodes):
            op = "::".join(filter(None, (standard_domain(node.domain), node.op_type)))
            if target.avoids(f"::{op}" if op in local else op, opset):
                yield f"{op} node {node.name or next(iter(node.output), '')!r}{where}"


def _reasons_to_stay(target: Target, model: Model) -> Iterable[str]:
    """Say why the avoided nodes are left, once for each op and reason."""
    found: dict[tuple[str, str], str] = {}
    for node in avoided_nodes(model.graph, target):
        try:
            definition(node, target.avoids)
        except NoFormError as error:
            found.setdefault((node.op, str(error)), f"{node} {error}")
    return found.values()


def _dynamic_places(model: Model) -> Iterator[str]:
    """Describe each place where a shape stops being fixed, but not the many that follow from it."""
    for value in model.graph.inputs:
        if not _is_fixed(value):
            yield f"input {value.name!r} {shape_text(value)}"
    for graph in model.graph.scopes():
        for node in graph.nodes():
            inner = (value for subgraph in node.subgraphs for value in subgraph.inputs)
            found = next((v for v in (*node.results(), *inner) if not _is_fixed(v)), None)
            if found is not None and all(map(_is_fixed, node.operands())):
                yield f"{node}, which makes {found.name!r} {shape_text(found)}"


def _fill_in_declared_shapes(graph: Graph) -> None:
    """Take from the file the shapes that inference lacks, as behind a custom op, and infer on."""
    inference, outputs = Inference(), dict(zip(graph.outputs, graph.declared, strict=True))
    for node in graph.nodes():
        inference.node(node)
        for value in (value for value in node.results() if value.shape is None):
            info = outputs.get(value, value.info)
            if info is not None and is_static(sizes := fixed_sizes(info)):
                record(value, Fact(value.dtype or info.type.tensor_type.elem_type, sizes))


def _is_fixed(value: Value) -> bool:
    if (kind := value.container) is not None:  # a map holds no tensors
        return kind.HasField("map_type") or kind.sequence_type.elem_type.HasField("map_type")
    return is_static(fixed_sizes(value.info) if value.shape is None else value.shape)
