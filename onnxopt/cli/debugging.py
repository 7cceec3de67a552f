"""Print what `diff` and `run --find-nonfinite` have found."""

from onnxopt.cli.console import print_line, print_notes, print_table, print_verdict
from onnxopt.common.text import counted, listed
from onnxopt.report import Data
from onnxopt.report import diff_wording as words

_MOST_LINES = 10


def show_diff(data: Data) -> None:
    tensors = list(enumerate(data["tensors"]))
    if shown := [(index, tensor) for index, tensor in tensors if words.is_telling(tensor)]:
        rows = [
            (i, *words.figures(t), t["op"] or "", t["name"], words.remarks(t)) for i, t in shown
        ]
        print_table((">#", *(f">{title}" for title in words.FIGURES), "Op", "Tensor", ""), rows)
    if len(rises := [tensors[index] for index in words.steepest_rises(data)]) > 1:
        steps = [(i, f"{t['inherited']:.2g}", f"{t['error']:.2g}", t["name"]) for i, t in rises]
        print_table((">#", ">From", ">To", "Steepest rises"), steps)
    print_line(words.inputs_text(data))
    if equal := len(tensors) - len(shown):
        print_line(f"Note: the table leaves out {counted(equal, 'equal tensor')} without floats")
    print_notes(data["notes"])
    if worst := words.worst_output(data):
        how = worst["mismatch"] or f"has an error of {worst['error']:.2g}"
        print_line(f"The worst output, {worst['name']!r}, {how}")
    if data["failure"]:
        print_line(f"Stopped early: {data['failure']}", "red")
    print_verdict(data["verdict"], f"{words.LEADS[data['verdict']]} {data['detail']}")


def show_nonfinite(data: Data) -> None:
    first, others = data["first"], data["others"]
    for origin in others[:_MOST_LINES]:
        print_line(f"Note: {_origin(origin)}. {_fate(origin)}")
    if len(others) > _MOST_LINES:
        print_line(f"Note: --json lists {len(others) - _MOST_LINES:,} more")
    if first is None:
        masks = f", apart from masks in {counted(data['masks'], 'place')}" * bool(data["masks"])
        print_line(f"No NaN or infinity{' does harm' * bool(others)}{masks}", "green")
        return
    print_line(f"Not finite: {_origin(first)}", "red")
    for operand in first["operands"][:_MOST_LINES]:
        span = (
            "" if operand["min"] is None else f"from {operand['min']:.4g} to {operand['max']:.4g}"
        )
        if facts := ", and ".join(filter(None, (span, _counts(operand)))):
            print_line(f"  It reads {operand['tensor']!r}: {facts}")
    print_line(f"  {_fate(first)}")


def _counts(tensor: Data) -> str:
    kinds = {"nan": "NaN", "posinf": "+inf", "neginf": "-inf"}
    return ", ".join(f"{tensor[key]:,} {word}" for key, word in kinds.items() if tensor[key])


def _origin(origin: Data) -> str:
    name, counts = repr(origin["tensor"]), _counts(origin)
    if origin["cause"] in ("feed", "weight"):
        reader = f", and {origin['node']} reads it" if origin["node"] else ""
        return f"the {origin['cause']} {name} holds {counts}{reader}"
    node = f"{'the body of ' * origin['in_body']}{origin['node']}"
    inside = f", inside {origin['inside']}," if origin["inside"] else ""
    dtype = f" ({origin['dtype']})" if origin["dtype"] else ""
    cause = ""
    if origin["cause"] == "mask" and origin["nan"]:
        cause = " from a mask's infinity, as in a row that is wholly masked or a product with 0"
    return f"{node}{inside} makes {counts} in {name}{dtype}{cause}"


def _fate(origin: Data) -> str:
    if origin["reaches"]:
        return f"This reaches {listed(origin['reaches'])}."
    if origin["absorbed_by"]:
        return f"{origin['absorbed_by']} makes finite numbers of this, which may be wrong."
    return "This is discarded, and does no harm."
