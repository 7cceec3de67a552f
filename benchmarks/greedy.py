"""Print, as JSON, the tokens that optimum decodes greedily with each folder: greedy.py FOLDER...

This runs in optimum's venv, so it imports nothing of the project.
"""

import json
import sys
from typing import Any

import numpy as np
from optimum.onnxruntime import ORTModelForSeq2SeqLM, ORTModelForSpeechSeq2Seq
from transformers import AutoConfig, AutoProcessor, AutoTokenizer

TOKENS, RATE = 24, 16000
PROMPTS = [
    "Translate to German: The train leaves at nine, and we still have to pack our bags.",
    "Why is the sky blue?",
]


def sounds() -> list[Any]:
    """Return two buzzes of three seconds, whose pitch and loudness waver as a voice's do."""
    time = np.arange(3 * RATE) / RATE
    phases = (2 * np.pi * pitch * time + 20 * np.sin(5 * time) for pitch in (110, 190))
    return [
        np.sin(9 * time) ** 2 * sum(np.sin(k * x) / 5 / k for k in range(1, 12)) for x in phases
    ]


def decode(folder: str, merged: bool) -> Any:
    if AutoConfig.from_pretrained(folder).model_type == "whisper":
        kind, processor = ORTModelForSpeechSeq2Seq, AutoProcessor.from_pretrained(folder)
        inputs = {**processor(sounds(), sampling_rate=RATE, return_tensors="pt"), "language": "en"}
    else:
        kind, tokenizer = ORTModelForSeq2SeqLM, AutoTokenizer.from_pretrained(folder)
        inputs = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    model = kind.from_pretrained(folder, use_merged=merged)
    # optimum derives the size of a head from the model's width, which is wrong for Flan-T5.
    if hasattr(model.config, "d_kv"):
        model.decoder.embed_size_per_head = model.config.d_kv
    if model.decoder.is_merged != merged:
        sys.exit(f"{folder}: optimum has loaded another decoder than it was asked for")
    return model.generate(**inputs, min_new_tokens=TOKENS, max_new_tokens=TOKENS).tolist()


if __name__ == "__main__":
    print(json.dumps([[decode(path, merged) for merged in (True, False)] for path in sys.argv[1:]]))
