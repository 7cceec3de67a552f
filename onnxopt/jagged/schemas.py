"""These are the signatures of the jagged ops, which customops/src/ort/library.cc repeats."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from onnx import AttributeProto, NodeProto, TensorProto, helper

from onnxopt.common.errors import InputError
from onnxopt.ir import Node, Value
from onnxopt.ir.tensor import dtype_name

DOMAIN, VERSION = "ai.onnxopt", 1
# A permuting op has an output for each of these inputs, which follow its indices.
MOVED = ("lengths", "values", "weights")
# The dtypes that both the kernels and the bodies of the permuting ops take.
_INTEGERS = [f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)]
MOVABLE = tuple(
    map(TensorProto.DataType.Value, ("BOOL", *_INTEGERS, "FLOAT16", "BFLOAT16", "FLOAT", "DOUBLE"))
)
MODES = ("sum", "mean", "max")
LENIENT = "lenient"  # in a variant, for strict=0
# Of BatchedEmbeddingBag: where its tables begin, their dtypes by their bits, and the bytes of a
# quantized row's scale and bias.
FIRST_TABLE, ROW_HEADER = 3, 4
TABLE_DTYPES: dict[int, int] = {
    32: TensorProto.FLOAT,
    16: TensorProto.FLOAT16,
    8: TensorProto.UINT8,
    4: TensorProto.UINT8,
}

Names = Sequence[object]  # of inputs or outputs; an absent one is falsy


@dataclass(frozen=True)
class Op:
    """An op checks a node against its signature, and names the node's variant."""

    name: str
    inputs: tuple[str, ...]  # the first three are required
    attributes: ClassVar[tuple[str, ...]] = ()

    def variant(self, proto: NodeProto, inputs: Names, outputs: Names, node: str) -> list[str]:
        """Return what sets a node apart from the op's plainest form, such as optional inputs.

        Raises InputError unless the node fits the signature.
        """
        present = [name for name, value in zip(self.inputs, inputs, strict=False) if value]
        if len(inputs) > len(self.inputs) or present[:3] != list(self.inputs[:3]):
            wanted = f"{', '.join(self.inputs[:3])} and optionally {', '.join(self.inputs[3:])}"
            raise InputError(f"{node} must have the inputs {wanted}")
        return present[3:]

    def parameters(self, variant: Sequence[str]) -> list[str]:
        """Return the inputs of a variant's function.

        It has no more than it reads, so that it cannot take a call meant for another overload.
        """
        last = max((i for i, name in enumerate(self.inputs) if name in variant), default=2)
        return list(self.inputs[: last + 1])


def _are_exactly(count: int, outputs: Names) -> bool:
    return len(outputs) >= count and all(outputs[:count]) and not any(outputs[count:])


@dataclass(frozen=True)
class Permuting(Op):
    """Such an op reorders lists. Its variant names the optional inputs that are there."""

    axis: int  # of `lengths`, along which the indices choose

    def variant(self, proto: NodeProto, inputs: Names, outputs: Names, node: str) -> list[str]:
        options = super().variant(proto, inputs, outputs, node)
        if "total_samples" in options and "batch_sizes" not in options:
            raise InputError(f"{node} has total_samples, which needs batch_sizes")
        moved = MOVED[: 2 + ("weights" in options)]
        if not _are_exactly(len(moved), outputs):
            raise InputError(f"{node} must have one output each for {', '.join(moved)}")
        return options


class Pooling(Op):
    """This is EmbeddingBag. Its variant names the weights and any attribute off its default."""

    attributes = ("mode", "strict")

    def variant(self, proto: NodeProto, inputs: Names, outputs: Names, node: str) -> list[str]:
        options = super().variant(proto, inputs, outputs, node)
        if not _are_exactly(1, outputs):
            raise InputError(f"{node} must have one output")
        if any(a.name not in self.attributes or a.ref_attr_name for a in proto.attribute):
            raise InputError(f"{node} takes only the attributes mode and strict, with fixed values")
        present = {a.name: helper.get_attribute_value(a) for a in proto.attribute}
        mode = next((m for m in MODES if m.encode() == present.get("mode", b"sum")), None)
        strict = present.get("strict", 1)
        if mode is None or type(strict) is not int or strict not in (0, 1):
            raise InputError(f"{node} must have a mode of sum, mean or max, and strict 0 or 1")
        if options and mode != "sum":
            raise InputError(f"{node} has weights, which need the mode sum")
        return [*options, *[mode] * (mode != "sum"), *[LENIENT] * (not strict)]


class Layout(NamedTuple):
    """A layout holds the attributes of a BatchedEmbeddingBag."""

    key_count: int
    keys: Sequence[int]  # this and the next two for each feature
    tables: Sequence[int]
    modes: Sequence[int]
    bits: Sequence[int]  # for each table

    @classmethod
    def of(cls, variant: Sequence[str]) -> "Layout":
        return cls(*json.loads(variant[-1]))


class Batched(Op):
    """This is BatchedEmbeddingBag, with an input for each table. Its variant ends in a layout."""

    attributes = Layout._fields

    def variant(self, proto: NodeProto, inputs: Names, outputs: Names, node: str) -> list[str]:
        tables = inputs[FIRST_TABLE:]
        if not (tables and all(inputs[:2]) and all(tables) and _are_exactly(1, outputs)):
            raise InputError(
                f"{node} must have indices, offsets, optional weights and tables, and one output"
            )
        kinds = {a.name: a.type for a in proto.attribute if not a.ref_attr_name}
        wanted = dict.fromkeys(self.attributes, AttributeProto.INTS)
        if kinds != wanted | {"key_count": AttributeProto.INT}:
            raise InputError(f"{node} must have just the attributes {', '.join(self.attributes)}")
        layout = Layout(**{a.name: helper.get_attribute_value(a) for a in proto.attribute})
        if not 0 < len(layout.keys) == len(layout.tables) == len(layout.modes):
            raise InputError(f"{node} must have a key, a table and a mode for each feature")
        if len(layout.bits) != len(tables) or not {*layout.bits} <= TABLE_DTYPES.keys():
            raise InputError(f"{node} must have bits of 32, 16, 8 or 4 for each table")
        counts = {"keys": layout.key_count, "tables": len(tables), "modes": len(MODES)}
        for name, count in counts.items():
            if not all(0 <= entry < count for entry in getattr(layout, name)):
                raise InputError(f"{node} must have {name} from 0 to {count - 1}")
        if inputs[2] and any(layout.modes):
            raise InputError(f"{node} has weights, which need the mode sum")
        return [*["weights"] * bool(inputs[2]), json.dumps(layout)]

    def parameters(self, variant: Sequence[str]) -> list[str]:
        count = len(Layout.of(variant).bits)
        return [*self.inputs[:FIRST_TABLE], *(f"table{i}" for i in range(count))]


PERMUTE = Permuting(
    "JaggedPermute", ("permute", *MOVED, "batch_sizes", "total", "total_samples"), 0
)
INDEX_SELECT = Permuting("KeyedJaggedIndexSelect", ("indices", *MOVED, "total"), 1)
EMBEDDING_BAG = Pooling("EmbeddingBag", ("table", "indices", "offsets", "weights"))
BATCHED_BAG = Batched("BatchedEmbeddingBag", ("indices", "offsets", "weights", "tables"))
OPS = {op.name: op for op in (PERMUTE, INDEX_SELECT, EMBEDDING_BAG, BATCHED_BAG)}


# The same ops as `Node.op` names them.
JAGGED_OPS = [f"{DOMAIN}::{name}" for name in OPS]
PERMUTE_OP, INDEX_SELECT_OP, EMBEDDING_BAG_OP, BATCHED_BAG_OP = JAGGED_OPS
PERMUTING_OPS = PERMUTE_OP, INDEX_SELECT_OP


def is_jagged(node: Node) -> bool:
    """Return whether the node is one of ours. Another version of our domain may mean another op."""
    return node.op in JAGGED_OPS and node.graph.opsets.get(DOMAIN) == VERSION


def is_ours(domain: str, name: str) -> bool:
    """Return whether a proto's domain and name are those of a jagged op or its function."""
    return domain == DOMAIN and name in OPS


def permuting_op(node: Node) -> Permuting | None:
    op = OPS[node.proto.op_type] if is_jagged(node) else None
    return op if isinstance(op, Permuting) else None


def variant_of(node: Node) -> list[str]:
    return OPS[node.proto.op_type].variant(node.proto, node.inputs, node.outputs, repr(node))


def layout_of(node: Node) -> Layout:
    return Layout.of(variant_of(node))


def check_tables(batch: Node) -> None:
    """Raise InputError for a stored table that is not what its bits say.

    The function cannot ask for a dtype, and would read such a table as something else.
    """
    for number, bits in enumerate(layout_of(batch).bits):
        table, least = batch.operand(FIRST_TABLE + number).const, ROW_HEADER * (bits <= 8)
        if table is None:
            continue
        if table.dtype != TABLE_DTYPES[bits] or len(table.shape) != 2 or table.shape[1] < least:
            wanted = f"a matrix of {dtype_name(TABLE_DTYPES[bits])}"
            wanted += f" with at least {least} columns" if least else ""
            raise InputError(f"{batch!r} has {bits} bits for table {number}, which needs {wanted}")


def mode_of(bag: Node) -> int:
    """Return the number of an EmbeddingBag's mode."""
    variant = variant_of(bag)
    return next((number for number, mode in enumerate(MODES) if mode in variant), 0)


def operand(node: Node, name: str) -> Value | None:
    """Return a jagged node's input by name, or None if the node or its op has no such input."""
    inputs = OPS[node.proto.op_type].inputs
    return node.input(inputs.index(name)) if name in inputs else None
