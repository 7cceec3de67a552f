"""`make picture`: optimize a real model, and draw the head of its report for the README."""

import re
import sys
from pathlib import Path
from typing import Any

from markupsafe import escape

import onnxopt
from models import feeds
from models.catalogue import MODELS
from onnxopt.report import wording

_COMMAND = "onnxopt optimize minilm.onnx fast.onnx --unpad attention_mask --quantize int8"
_MARGIN, _CARD, _GAP = 20, 190, 12
_WIDTH = 2 * _MARGIN + 4 * _CARD + 3 * _GAP
_STYLE = """
  text { font-size: 14px; font-family: system-ui, sans-serif; fill: #59636e; }
  .page { fill: #fff; stroke: #d9dee4; } .panel { fill: #f4f6f8; }
  .command { font-family: ui-monospace, monospace; fill: #1c2229; }
  .figure { font-size: 26px; font-weight: 600; fill: #1c2229; }
  .good { fill: #1a7f37; font-weight: 600; }
"""


def _text(x: int, y: int, words: str, kind: str = "plain") -> str:
    return f'<text x="{x}" y="{y}" class="{kind}">{escape(words)}</text>'


def _card(x: int, label: str, before: str, after: str, change: str) -> list[str]:
    before, after = (re.sub(r" ±.*", "", figure) for figure in (before, after))
    return [
        f'<rect x="{x}" y="54" width="{_CARD}" height="116" rx="6" class="panel"/>',
        _text(x + 16, 78, label),
        _text(x + 16, 110, after, "figure"),
        _text(x + 16, 134, f"from {before}"),
        _text(x + 16, 155, change),
    ]


def draw(report: dict[str, Any]) -> str:
    """Return an SVG with the cards of the report's page, its input and its verdict."""
    check = report["verification"]
    cosine = min(output["strict_cosine"] for output in check["accuracy"].values())
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="240" '
        f'viewBox="0 0 {_WIDTH} 240">',
        f"<style>{_STYLE}</style>",
        f'<rect x="0.5" y="0.5" width="{_WIDTH - 1}" height="239" rx="8" class="page"/>',
        _text(_MARGIN, 34, f"$ {_COMMAND}", "command"),
    ]
    rows = [row for row in wording.figures(report) if row[0] != "Nodes"]
    for index, row in enumerate(rows):
        parts += _card(_MARGIN + index * (_CARD + _GAP), *row)
    verdict = f"Checked: original and result {check['verdict']}, to a cosine of {cosine:.3f}"
    parts.append(_text(_MARGIN, 198, verdict, "good"))
    parts.append(_text(_MARGIN, 221, wording.conditions(report)[0]))
    return "\n".join([*parts, "</svg>\n"])


def main(target: Path) -> None:
    result = onnxopt.optimize(
        MODELS["minilm"].path(),
        unpad="attention_mask",
        quantize="int8",
        feed=feeds.texts(),
        require_verified=True,
    )
    target.write_text(draw(result.report), encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
