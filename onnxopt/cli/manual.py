"""Generate the manual's list of rules: `python -m onnxopt.cli.manual > docs/rules.md`."""

import itertools

from onnxopt.optimizer.schedule import describe

_HEAD = """# Passes and rules

`make docs` generates this page from the source. `--skip` and `--only` take these names. `--exact` \
uses only those marked exact.
"""


def rules_page() -> str:
    lines = [_HEAD]
    for topic, entries in itertools.groupby(describe(), lambda entry: entry.topic):
        lines += [
            f"## {topic.capitalize()}",
            "",
            "| Name | Exact | What it does |",
            "|---|---|---|",
        ]
        for entry in entries:
            summary = entry.summary.replace("*", r"\*")
            lines.append(f"| `{entry.name}` | {'yes' if entry.exact else 'no'} | {summary} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(rules_page(), end="")
