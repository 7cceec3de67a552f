"""Fit a node to an older version of its op, by comparing the two schemas."""

from collections.abc import Hashable, Iterator, Sequence
from functools import cache

import numpy as np
from onnx import AttributeProto, TypeProto, defs

from onnxopt.fitting.lowering import windows  # noqa: F401 (it adds to the changes)
from onnxopt.fitting.lowering.calls import Call, InexpressibleError
from onnxopt.fitting.lowering.changes import CHANGES, RESTRICTIONS, SAME_MEANING
from onnxopt.ir import Node, Value
from onnxopt.ir.schemas import find_schema, schema_of
from onnxopt.ir.tensor import dtype_name
from onnxopt.ops.standard import type_of

_Formal = defs.OpSchema.FormalParameter
_ATTRIBUTE_NAMES = {"K": "k", "constant_value": "value"}
_FORMER_NAMES = {"Resize": "Upsample", "ScatterElements": "Scatter"}
# A value whose dtype is not known, as behind a custom op, is taken to have one of these.
_USUAL_TYPES = {f"tensor({name})" for name in ("float", "float16", "double", "int32", "int64")}


def older_call(node: Node, version: int) -> Call:
    """Return the node at `version` of its domain, which is its own or the one before.

    Raises InexpressibleError if that takes more than other operands and attributes.
    """
    call, new = Call(node), schema_of(node)
    assert new is not None
    if find_schema(node.op, version) is None:
        call.op = _FORMER_NAMES.get(node.op, node.op)
    old = find_schema(call.op, version)
    if old is None or old.deprecated:
        raise InexpressibleError("does not exist")
    if new.since_version > version:
        if change := CHANGES.get((node.op, new.since_version)):
            change(call)
        elif not keeps_its_meaning(node.op, new.since_version):
            raise InexpressibleError("may mean something else")
        _move_operands(call, old, new)
        _fit_attributes(call, old, new)
    for until, ops, restrict in RESTRICTIONS:
        if version < until and not new.domain and (not ops or call.op in ops):
            restrict(call)
    _fit_ports(call, old)
    _check_types(call, old, new)
    return call


@cache
def keeps_its_meaning(op: str, since: int) -> bool:
    """Return whether a version of an op is listed as harmless, or has only gained dtypes."""

    def text(schema: defs.OpSchema | None) -> Hashable:
        if schema is None or not schema.doc:  # ONNX can be built without its texts
            return object()
        ports = [(p.name, p.option, p.description) for p in (*schema.inputs, *schema.outputs)]
        attributes = [
            (n, str(a.default_value), a.description) for n, a in schema.attributes.items()
        ]
        return tuple(schema.doc.split()), tuple(ports), frozenset(attributes)

    is_listed = op in SAME_MEANING.get(since, ())
    return is_listed or text(find_schema(op, since)) == text(find_schema(op, since - 1))


def _move_operands(call: Call, old: defs.OpSchema, new: defs.OpSchema) -> None:
    """Turn the operands that the older version lacks into its attributes."""
    for position, value in enumerate(call.inputs):
        if value is None or position < old.max_input:
            continue
        formal = _formal(new.inputs, position).name
        if (name := _ATTRIBUTE_NAMES.get(formal, formal)) not in old.attributes:
            raise InexpressibleError(f"has no operand {formal!r}")
        items, kind = call.constant(position), int(old.attributes[name].type)  # type: ignore[call-overload]
        is_list = kind in (AttributeProto.INTS, AttributeProto.FLOATS)
        if kind in (AttributeProto.FLOAT, AttributeProto.FLOATS):
            with np.errstate(over="ignore"):
                if (narrow := np.array(items, np.float32).tolist()) != items:
                    raise InexpressibleError(f"cannot hold {value.name!r} in float32")
            items = narrow
        if not items or (len(items) > 1 and not is_list):
            raise InexpressibleError(f"cannot take {len(items)} numbers as {name!r}")
        call.set(name, items if is_list else items[0])
        call.inputs[position] = None


def _fit_attributes(call: Call, old: defs.OpSchema, new: defs.OpSchema) -> None:
    """Drop the new attributes that have their defaults, and spell out the changed defaults."""
    for name, attribute in new.attributes.items():
        default = attribute.default_value
        if name in old.attributes:
            if default.name and default != old.attributes[name].default_value:
                call.attributes.setdefault(name, default)
        elif name in call.attributes and (value := call.pop(name)) != call.get(name):
            raise InexpressibleError(f"cannot have {name} = {value!r:.40}")
    for name, attribute in old.attributes.items():
        if attribute.required and name not in call.attributes:
            raise InexpressibleError(f"needs the attribute {name!r}")


def _fit_ports(call: Call, old: defs.OpSchema) -> None:
    while len(call.inputs) > old.max_input and call.inputs[-1] is None:
        call.inputs.pop()
    if not old.min_input <= len(call.inputs) <= old.max_input:
        raise InexpressibleError(f"cannot take {len(call.inputs)} operands")
    while len(call.outputs) > old.max_output:
        if (value := call.outputs.pop()) is not None and value.uses:
            raise InexpressibleError(f"has no result {value.name!r}")


def _formal(formals: Sequence[_Formal], position: int) -> _Formal:
    return formals[min(position, len(formals) - 1)]


def ports(call: Call, schema: defs.OpSchema) -> Iterator[tuple[Value, _Formal]]:
    """Go through the operands and the results, each with its place in the schema."""
    for values, formals in ((call.inputs, schema.inputs), (call.outputs, schema.outputs)):
        yield from ((v, _formal(formals, k)) for k, v in enumerate(values) if v is not None)


def _type_name(kind: TypeProto) -> str:
    if kind.HasField("sequence_type"):
        return f"seq({_type_name(kind.sequence_type.elem_type)})"
    if kind.HasField("optional_type"):
        return f"optional({_type_name(kind.optional_type.elem_type)})"
    if kind.HasField("map_type"):
        return f"map({dtype_name(kind.map_type.key_type)},{_type_name(kind.map_type.value_type)})"
    return f"tensor({dtype_name(kind.tensor_type.elem_type)})"


def _check_types(call: Call, old: defs.OpSchema, new: defs.OpSchema) -> None:
    before = dict(ports(Call(call.node), new))
    bound: dict[str, str] = {}
    unknown = []
    for value, formal in ports(call, old):
        if (kind := type_of(value, lambda _: None)) is None:
            unknown.append((value, formal))
            continue
        name = _type_name(kind)
        if "map(" not in name and name not in formal.types:  # no op has gained a map
            raise InexpressibleError(f"takes no {name}")
        if formal.is_homogeneous and bound.setdefault(formal.type_str, name) != name:
            raise InexpressibleError(f"cannot mix {bound[formal.type_str]} and {name}")
    for value, formal in unknown:
        if formal.type_str not in bound and (before[value].types - formal.types) & _USUAL_TYPES:
            raise InexpressibleError(f"needs the dtype of {value.name!r}, which is not known")
