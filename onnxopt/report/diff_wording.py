"""Put the data of `onnxopt diff` into words, for the terminal and the page alike."""

from onnxopt.common.text import listed
from onnxopt.report import Data

LEADS = {
    "agree": "The models agree:",
    "differ": "The models differ:",
    "not_checked": "Not compared:",
}
FIGURES = ("Error", "Largest", "Cosine", "Worst row")
_MOST_RISES, _LEAST_RISE = 8, 1.05


def figures(tensor: Data) -> list[str]:
    formats = {"error": ".2g", "largest_error": ".2g", "cosine": ".6f", "worst_row": ".6f"}
    return ["" if tensor[key] is None else format(tensor[key], x) for key, x in formats.items()]


def remarks(tensor: Data) -> str:
    words = ["jump" * tensor["is_jump"], "output" * tensor["is_output"], tensor["mismatch"]]
    return ", ".join(filter(None, words))


def inputs_text(data: Data) -> str:
    def described(feed: Data) -> str:
        shapes = listed([f"{name}{shape}" for name, shape in feed["shapes"].items()], 3)
        return f"{feed['source']} input {shapes}".strip()

    return f"On the {listed(list(map(described, data['inputs'])), 3)}"


def is_telling(tensor: Data) -> bool:
    """Return whether a tensor is more than equal integers, as the many shapes of an export are."""
    return bool(tensor["cosine"] is not None or tensor["error"] != 0 or tensor["is_output"])


def steepest_rises(data: Data) -> list[int]:
    """Return the indices, in order, of the tensors that add the most to the error before them."""
    rises = [
        (t["inherited"] - t["error"], index)
        for index, t in enumerate(data["tensors"])
        if t["lasts"] and t["error"] > _LEAST_RISE * t["inherited"] + data["rounding"]
    ]
    return sorted(index for _, index in sorted(rises)[:_MOST_RISES])


def worst_output(data: Data) -> Data | None:
    outputs = (tensor for tensor in data["tensors"] if tensor["is_output"])
    return max(outputs, key=lambda tensor: tensor["error"], default=None)
