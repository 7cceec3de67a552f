"""Word names, counts, figures and other libraries' errors for a message."""

import difflib
import math
import re
from collections.abc import Collection, Iterable, Sequence


def abridged(names: Sequence[str], most: int) -> list[str]:
    """Return the first names, and a count in place of any others."""
    more = len(names) - most
    return [*names[:most], f"and {more:,} more"] if more > 0 else list(names)


def listed(names: Sequence[str], most: int = 4) -> str:
    """Return a phrase such as "a, b and 3 more"."""
    return " ".join([", ".join(names[:most]), *abridged(names, most)[most:]])


def unmet(flag: str, offenders: Sequence[str]) -> str:
    """Return the phrase that names what keeps a model from meeting a flag."""
    return f"{flag} cannot be met by {listed(offenders, 12)}"


def counted(number: int, noun: str) -> str:
    """Return a phrase such as "1 step" or "2,000 steps"."""
    return f"{number:,} {noun}{'s' * (number != 1)}"


def suggestion(name: str, known: Iterable[str]) -> str:
    """Return the end of a message about a mistyped name, with any near matches."""
    near = difflib.get_close_matches(name, list(known))
    return f"; did you mean {' or '.join(map(repr, near))}?" if near else ""


def no_such_port(kind: str, name: str, ports: Collection[str]) -> str:
    """Return the message for an input or an output that the model does not have."""
    hint = suggestion(name, ports) or f"; its {kind}s are {listed(list(ports), 12)}"
    return f"the model has no {kind} {name!r}{hint}"


def one_line(error: BaseException | str, limit: int = 400) -> str:
    """Cut another library's error down to fit in one of ours."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= limit else f"{text[: limit // 2]} ... {text[-limit // 2 :]}"


def printable(text: str) -> str:
    """Escape the control characters in a name from a model, which a terminal would obey."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def without_tense(port: str) -> str:
    """Return a name without words such as `past` and `present`, to pair a cache's two ports."""
    return re.sub(
        r"key_values|past|present|new|next|updated|(in|out)(put)?|[\W_]", "", port.lower()
    )


def cosine_text(cosine: float) -> str:
    """Write a cosine with enough digits to show how far it is below 1."""
    digits = math.ceil(-math.log10(1 - cosine)) + 2 if cosine < 1 else 0
    return f"{cosine:.{min(max(digits, 4), 9)}f}" if digits else "1"
