"""Make a Python function the definition of an op, and refuse each node that it does not cover.

A form takes a `Body`, then the names of the operands, with "" for one that is left out, and then
the attributes as keywords. Its signature thus lists all that it handles. It returns the names of
the results, with "" for one that it does not make.

A form under `@expands` may write avoided ops, which are replaced in their turn. One under `@spells`
never does: it chooses among ways with `Body.first_of`, or is refused. So no expansion can loop.
"""

import inspect
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import ml_dtypes
from onnx import (
    IR_VERSION,
    FunctionProto,
    TensorProto,
    ValueInfoProto,
    checker,
    helper,
    shape_inference,
)

from onnxopt.common.text import one_line
from onnxopt.ir import Array, Node, Value
from onnxopt.ir.arguments import operand_names
from onnxopt.ir.dims import Shape
from onnxopt.ir.schemas import NEWEST_OPSET, find_schema
from onnxopt.ir.tensor import dtype_name, is_float, numpy_dtype
from onnxopt.jagged.writing import END, Operand, Writer
from onnxopt.ops.info import Avoids, OpInfo
from onnxopt.ops.standard import type_of

Form = Callable[..., str | Sequence[str]]


class NoFormError(Exception):
    """A node cannot be written in simpler ops. The text completes a sentence about the node."""


class _LowOpsetError(Exception):
    """The form may exist at a higher opset."""


class _AvoidedError(NoFormError):
    def __init__(self, ops: Iterable[str]) -> None:
        self.ops = list(dict.fromkeys(ops))
        super().__init__(f"needs {' or '.join(self.ops)}, which the target lacks too")


class Body(Writer):
    """This writer knows the node that it replaces. An operand named "" is absent.

    An operand that is a Python float becomes a constant of the dtype `working`. An argument such
    as `starts` is a keyword in every opset.
    """

    def __init__(self, node: Node, opset: int, avoids: Avoids | None = None) -> None:
        super().__init__(opset)
        self.node, self._avoids = node, avoids
        self.operands = {f"i{k}": value for k, value in enumerate(node.inputs) if value}
        self.working: int = TensorProto.FLOAT

    def _add(self, op: str, *operands: Operand | float, **attributes: Any) -> str:
        if self._avoids is not None and op != "Constant":
            if find_schema(op, self.opset) is None:
                raise _LowOpsetError
            if op != "Identity" and (op == self.node.op or self._avoids(op)):
                raise _AvoidedError([op])
        given = [attributes.pop(name, "") for name in operand_names(op, self.opset)]
        while given and given[-1] == "":
            given.pop()
        every = (*operands, *given)
        return super()._add(
            op, *(self.literal(x) if isinstance(x, float) else x for x in every), **attributes
        )

    def integers(self, values: Any) -> str:
        return self.constant(values)

    def literal(self, number: float) -> str:
        return self.constant(number if self.is_float else int(number), self.working)

    @property
    def is_float(self) -> bool:
        return is_float(self.working)

    @property
    def largest(self) -> float:
        """Return the largest finite number of the working dtype, which must be a float."""
        return float(ml_dtypes.finfo(numpy_dtype(self.working)).max)  # type: ignore[no-untyped-call]

    def first_of(self, *ways: Callable[[], str] | None) -> str:
        """Write the first way that the target and the opset allow. None stands for no way."""
        errors: list[Exception] = []
        for way in filter(None, ways):
            count, constants, working = len(self.nodes), dict(self._constants), self.working
            try:
                return way()
            except (NoFormError, _LowOpsetError) as error:
                errors.append(error)
                del self.nodes[count:]
                self._constants, self.working = constants, working
        avoided = (op for error in errors if isinstance(error, _AvoidedError) for op in error.ops)
        lacking = [op for op in avoided if op != self.node.op]
        others = [error for error in errors if not isinstance(error, _AvoidedError)]
        low = [error for error in errors if isinstance(error, _LowOpsetError)]
        raise [*low, *reversed(others), _AvoidedError(lacking)][0]

    def cast(self, name: str, source: int, to: int) -> str:
        return name if source == to else self.Cast(name, to=to)

    def widened(self, operand: str) -> str:
        """Return a float operand in float32 or float64, which becomes the working dtype."""
        if not is_float(self.dtype(operand)):
            raise NoFormError(f"has no form for {dtype_name(self.dtype(operand))}")
        self.working = self.wide_dtype(operand)
        return self.worked(operand)

    def worked(self, operand: str) -> str:
        """Return an operand in the working dtype."""
        return operand and self.cast(operand, self.dtype(operand), self.working)

    def narrowed(self, name: str, like: str) -> str:
        """Take a value from the working dtype to that of an operand."""
        return self.cast(name, self.working, self.dtype(like))

    def known(self, operand: str) -> Array | None:
        """Return the content of an operand, if it is a constant."""
        const = self.operands[operand].const
        return const.numpy() if const is not None and const.is_real else None

    def needs(self, opset: int) -> None:
        if self.opset < opset:
            raise _LowOpsetError

    def dtype(self, operand: str) -> int:
        if not (value := self.operands[operand]).dtype:
            raise NoFormError(f"needs the dtype of {value.name!r}, which is not known")
        return value.dtype

    def wide_dtype(self, operand: str) -> int:
        """Return the dtype of a float operand, but no narrower one than float32."""
        is_double = self.dtype(operand) == TensorProto.DOUBLE
        return TensorProto.DOUBLE if is_double else TensorProto.FLOAT

    def shape(self, operand: str) -> Shape:
        if (value := self.operands[operand]).shape is None:
            if value.single:  # it is declared a scalar
                return ()
            raise NoFormError(f"needs the rank of {value.name!r}, which is not known")
        return value.shape

    def rank(self, operand: str) -> int:
        return len(self.shape(operand))

    def fixed(self, operand: str, axis: int) -> int:
        """Return the size of an axis, which must be known."""
        if not isinstance(size := self.shape(operand)[axis], int):
            raise NoFormError(
                f"needs a fixed size of axis {axis} of {self.operands[operand].name!r}"
            )
        return size

    def several(self, op: str, count: int, *operands: str) -> list[str]:
        """Write an op with `count` results."""
        self._add(op, *operands)
        self.nodes[-1].output.extend(next(self._names) for _ in range(count - 1))
        return list(self.nodes[-1].output)

    def floats(self, name: str) -> str:
        return name and self.Cast(name, to=TensorProto.FLOAT)

    def number(self, value: float) -> str:
        return self.constant(float(value), TensorProto.FLOAT)

    def plus(self, first: str, *others: str) -> str:
        """Add up the terms that are present."""
        for term in filter(None, others):
            first = self.Add(first, term) if first else term
        return first

    def part(self, name: str, axis: int, start: int, end: int = END, step: int = 1) -> str:
        return self.Slice(name, [start], [end], [axis], [step])

    def joined(self, *sizes: str | list[int]) -> str:
        return self.Concat(*sizes, axis=0)

    def indices(self, size: str) -> str:
        return self.Range(0, self.scalar(size), 1)


def expands(
    *ops: str, since: int = 11, passes: Collection[str] = (), closed: bool = False, **settled: Any
) -> Callable[[Form], OpInfo]:
    """Make a form the definition of these ops, from opset `since` on.

    `passes` names the attributes that the form takes as `**keywords`. A node may also have the
    `settled` attributes, but only with the values given here. A `closed` form writes no avoided op.
    """

    def describe(form: Form) -> OpInfo:
        def expand(node: Node, avoids: Avoids) -> FunctionProto:
            operands, attributes = _arguments(node, form, passes, settled)
            return _written(
                node,
                lambda body: form(body, *operands, **attributes),
                since,
                avoids if closed else None,
            )

        return OpInfo(ops, expand=expand)

    return describe


def spells(*ops: str, **settled: Any) -> Callable[[Form], OpInfo]:
    """Make a form the definition of these ops from opset 7 on, in only ops that the target has."""
    return expands(*ops, since=7, closed=True, **settled)


def _written(node: Node, form: Form, since: int, avoids: Avoids | None) -> FunctionProto:
    """Write the form at the node's opset, or else find the lowest opset that would do."""
    fault = ""
    for opset in range(max(node.graph.opset, since), NEWEST_OPSET + 1):
        try:
            results = form(body := Body(node, opset, avoids))
            outputs = [results] if isinstance(results, str) else list(results)
            for position, name in enumerate(outputs):
                if name in body.operands or (name and name in outputs[:position]):
                    outputs[position] = body.Identity(name)
            _check(body)
        except (_LowOpsetError, checker.ValidationError, shape_inference.InferenceError) as error:
            fault = one_line(error)
            continue
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise NoFormError(f"is not valid: {one_line(error)}") from error
        for position, value in enumerate(node.outputs):
            if value is not None and value.uses and not any(outputs[position : position + 1]):
                raise NoFormError(f"has no form for its result {value.name!r}")
        if opset > node.graph.opset:
            raise NoFormError(f"needs --opset {opset}")
        inputs = [f"i{position}" for position in range(len(node.inputs))]
        return FunctionProto(name=node.proto.op_type, input=inputs, output=outputs, node=body.nodes)
    raise NoFormError(f"has no form at any opset: {fault}")


def _arguments(
    node: Node, form: Form, passes: Collection[str], settled: dict[str, Any]
) -> tuple[list[str], dict[str, Any]]:
    """Return the operands and attributes to call a form with, if it handles them all."""
    signature = inspect.getfullargspec(form)
    names = [f"i{position}" if value else "" for position, value in enumerate(node.inputs)]
    handled = len(names) if signature.varargs else len(signature.args) - 1
    extra: Value | None = next(filter(None, node.inputs[handled:]), None)
    if extra is not None:
        raise NoFormError(f"has no form with its operand {extra.name!r}")
    attributes = {name: node.get(name) for name in node.attributes}
    for name in sorted(attributes.keys() - {*signature.kwonlyargs, *passes}):
        if (value := attributes.pop(name)) != settled.get(name):
            raise NoFormError(f"has no form with {name!r} set to {value!r:.40}")
    return names[:handled], attributes


def _check(body: Body) -> None:
    """Raise one of ONNX's errors unless its opset has each op, with these attributes and dtypes."""
    inputs = [
        ValueInfoProto(name=n, type=type_of(v, lambda _: None))
        for n, v in body.operands.items()
        if body.dtype(n)
    ]
    context = checker.C.CheckerContext()
    context.ir_version, context.opset_imports = IR_VERSION, {"": body.opset}
    graph = helper.make_graph([], "form", inputs, [])
    for proto in body.nodes:
        if proto.op_type == "Constant":  # which takes only floats before opset 9, but is lifted
            graph.initializer.append(proto.attribute[0].t)
            graph.initializer[-1].name = proto.output[0]
        else:
            checker.check_node(proto, context)
            graph.node.append(proto)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", body.opset)])
    shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
