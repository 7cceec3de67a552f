"""Choose the input shapes of a count, and describe the count as the plain data of `--json`."""

import math
from collections.abc import Iterator
from itertools import islice

from onnxopt.ir import Model
from onnxopt.ops.facts import is_static
from onnxopt.ops.standard import fixed_sizes
from onnxopt.report import Data
from onnxopt.report.arithmetic import (
    Amount,
    Arithmetic,
    Shapes,
    count_arithmetic,
    may_multiply,
    total,
)

_MOST_ATTEMPTS = 4
_HEAVIEST = 10


def count_without_a_run(model: Model) -> tuple[Data, Arithmetic]:
    """Return the workload and its count. Open dims get sizes that the check would also try."""
    shapes = {v.name: fixed_sizes(v.info) for v in model.graph.inputs if v.stored is None}
    fixed = {name: shape for name, shape in shapes.items() if is_static(shape)}
    if len(fixed) == len(shapes):
        return workload(fixed, "fixed"), count_arithmetic(model, fixed)
    if not may_multiply(model):
        return workload({}, "assumed"), Arithmetic({})
    attempts = []
    for assumed in islice(_realistic_shapes(model), _MOST_ATTEMPTS):
        attempts.append((workload(assumed, "assumed"), count_arithmetic(model, assumed)))
        if attempts[-1][1].runs:
            return attempts[-1]
    return attempts[0]


def _realistic_shapes(model: Model) -> Iterator[Shapes]:
    # Imported only now, since most unchecked runs on a small model do without them.
    from onnxopt.verification.inputs import sizes
    from onnxopt.verification.inputs.signature import read_signature

    signature, seen = read_signature(model), []
    tensors = {info.name for info in signature.inputs if info.type.HasField("tensor_type")}
    for sizing in (*sizes.realistic(signature.inputs, signature.hints), sizes.SIZINGS[-1]):
        shapes = sizes.lay_out(signature.inputs, signature.hints, sizing).shapes
        if shapes not in seen:
            seen.append(shapes)
            yield {name: shape for name, shape in shapes.items() if name in tensors}


def workload(shapes: Shapes, source: str) -> Data:
    return {"shapes": {name: list(shape) for name, shape in shapes.items()}, "source": source}


def describe_total(arithmetic: Arithmetic) -> Data:
    amounts = arithmetic.amounts
    unbounded = {kind.op for kind, amount in amounts.items() if amount.high == math.inf}
    return {**_count(total(amounts.values())), "uncounted": sorted(unbounded)}


def describe_in_detail(arithmetic: Arithmetic) -> Data:
    """Return the total, and its parts by op and by the heaviest groups of like nodes."""
    amounts, by_op = arithmetic.amounts, dict[str, Amount]()
    for kind, amount in amounts.items():
        by_op[kind.op] = by_op.get(kind.op, Amount()).plus(amount)
    whole = total(amounts.values())

    def weight(amount: Amount) -> float:
        """Weigh by the upper bounds if all have one, as the total is then stated too."""
        return amount.high if whole.high < math.inf else amount.low

    def part(amount: Amount) -> Data:
        share = weight(amount) / weight(whole) if weight(amount) else None
        return {"nodes": amount.nodes, **_count(amount), "share": share}

    ops = sorted(by_op, key=lambda op: -weight(by_op[op]))
    heaviest = sorted(amounts, key=lambda kind: -weight(amounts[kind]))[:_HEAVIEST]
    return {
        **describe_total(arithmetic),
        "ops": [{"op": op, **part(by_op[op])} for op in ops],
        "heaviest": [
            {**kind._asdict(), "first": amounts[kind].first, **part(amounts[kind])}
            for kind in heaviest
        ],
    }


def _count(amount: Amount) -> Data:
    return {
        "multiply_adds": amount.low if amount.low == amount.high else None,
        "at_least": amount.low,
        "at_most": None if amount.high == math.inf else amount.high,
    }
