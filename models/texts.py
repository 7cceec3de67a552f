"""Take real English text from the topics of Python's own `help()`, which needs no download."""

import re
from pydoc_data.topics import topics

import numpy as np

from models.feeds import Feed


def paragraphs() -> list[str]:
    """Return the distinct paragraphs of prose, without code and grammar."""
    blocks = (block for name in sorted(topics) for block in topics[name].split("\n\n"))
    prose = (block for block in blocks if len(block) > 200 and re.match(r"[A-Z][a-z ]", block))
    return list(dict.fromkeys(" ".join(block.split()) for block in prose))


def sentences(count: int) -> list[str]:
    """Return the first sentences of paragraphs from all over the text."""
    found = paragraphs()
    return [text.split(". ")[0] for text in found[:: len(found) // count][:count]]


def tokenized(repository: str, *texts: list[str]) -> Feed:
    """Return one padded batch. A second list of texts makes pairs."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(repository)
    batch = tokenizer(*texts, padding=True, truncation=True, max_length=128, return_tensors="np")
    return {name: np.asarray(array, np.int64) for name, array in batch.items()}


def windows(repository: str, count: int, length: int) -> list[Feed]:
    """Return `count` runs of `length` tokens of running text, from all over it."""
    from transformers import AutoTokenizer

    ids = AutoTokenizer.from_pretrained(repository)("\n\n".join(paragraphs()), verbose=False)
    starts = np.linspace(0, len(ids["input_ids"]) - length, count, dtype=int)
    return [{"input_ids": np.array([ids["input_ids"][i : i + length]], np.int64)} for i in starts]
