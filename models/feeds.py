"""Make inputs like those that each model meets in use, at a small size (0) or a larger (1)."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Feed = dict[str, NDArray[Any]]


def tokens(size: int) -> Feed:
    batch, length = ((1, 12), (3, 40))[size]
    return tokens_of(batch, length, size)


def tokens_of(batch: int, length: int, seed: int = 0) -> Feed:
    """Return ids that every vocabulary has. Rows after the first are padded on the right."""
    ids = np.random.default_rng(seed).integers(1000, 20000, (batch, length))
    lengths = length - 7 * np.arange(batch)
    mask = (np.arange(length) < lengths[:, None]).astype(np.int64)
    return {"input_ids": ids * mask, "attention_mask": mask}


def typed_tokens(size: int) -> Feed:
    return with_types(tokens(size))


def with_types(feed: Feed) -> Feed:
    return {**feed, "token_type_ids": np.zeros_like(feed["input_ids"])}


def texts(padded: bool = True) -> Feed:
    """Return 32 texts of 128 positions. If padded, lengths are log-normal and 45% are real."""
    random = np.random.default_rng(0)
    ids, spread = random.integers(1000, 20000, (32, 128)), random.lognormal(0, 0.52, 32)
    lengths = np.rint(128 * spread / spread.max()) if padded else np.full(32, 128)
    mask = (np.arange(128) < lengths[:, None]).astype(np.int64)
    return with_types({"input_ids": ids * mask, "attention_mask": mask})


@dataclass(frozen=True)
class Decoder:
    """A decoder makes the inputs of a decoding step, whose cache has these sizes."""

    layers: int
    heads: int  # of keys and values
    head_size: int

    def sample(self, size: int) -> Feed:
        return self.step(*((12, 0, 1), (3, 40, 2))[size])

    def step(self, tokens: int, past: int = 0, batch: int = 1) -> Feed:
        """Return new tokens after a cache of `past` positions, or else a prompt."""
        random, shape = np.random.default_rng(0), (batch, self.heads, past, self.head_size)
        return {
            "input_ids": random.integers(1000, 20000, (batch, tokens)),
            "attention_mask": np.ones((batch, past + tokens), np.int64),
            "position_ids": np.tile(np.arange(past, past + tokens), (batch, 1)),
            **{
                f"past_key_values.{layer}.{name}": random.standard_normal(shape, np.float32)
                for layer in range(self.layers)
                for name in ("key", "value")
            },
        }


GPT2, SMOLLM = Decoder(6, 12, 64), Decoder(30, 3, 64)


def phonemes(size: int) -> Feed:
    """Return phoneme ids between Piper's own symbols, and no noise, so that runs agree."""
    spoken = np.random.default_rng(size).integers(14, 60, (8, 30)[size])
    ids = np.array([[1, 0, *np.stack([spoken, np.zeros_like(spoken)], 1).ravel(), 2]], np.int64)
    return {
        "input": ids,
        "input_lengths": np.array([ids.shape[1]], np.int64),
        "scales": np.array([0, 1, 0], np.float32),
    }


def styled_phonemes(size: int) -> Feed:
    """Return Kokoro's phoneme ids with a random voice, since its voices are separate files."""
    random = np.random.default_rng(0)
    return {
        "input_ids": np.array([[0, *random.integers(43, 110, (10, 30)[size]), 0]], np.int64),
        "style": random.standard_normal((1, 256), np.float32) / 100,
        "speed": np.ones(1, np.float32),
    }


def music(size: int) -> Feed:
    """Return windows of two seconds, each with a triad and some noise."""
    seconds = np.arange(43844) / 22050
    roots = 220 * 1.5 ** np.arange((1, 3)[size])[:, None]
    wave = np.mean([np.sin(2 * np.pi * roots * k / 4 * seconds) for k in (4, 5, 6)], axis=0)
    wave += np.random.default_rng(size).normal(0, 0.02, wave.shape)
    return {"serving_default_input_2:0": wave[..., None].astype(np.float32)}


def text_lines(size: int) -> Feed:
    """Return the strips that a recognizer gets from a detector."""
    return page_of(*((1, 48, 160), (6, 48, 320))[size])


def page(size: int) -> Feed:
    batch, height, width = ((1, 96, 160), (2, 256, 320))[size]
    return page_of(batch, height, width, size)


def page_of(batch: int, height: int, width: int, seed: int = 0) -> Feed:
    """Return lines of dark marks on white, since a text detector is silent on plain noise."""
    marks = np.random.default_rng(seed).random((batch, 1, height // 2, width // 2)) < 0.45
    ink = marks.repeat(2, axis=2).repeat(2, axis=3)
    rows, columns = np.ogrid[:height, :width]
    ink &= (rows % 32 >= 10) & (rows % 32 < 24) & (columns % 12 < 9) & (columns % 96 > 11)
    return {"x": np.where(ink, -1, 1).astype(np.float32).repeat(3, axis=1)}


def speech(size: int) -> Feed:
    """Return one window of a voiced sound, at each of the two sample rates that Silero takes."""
    batch, samples, rate = ((1, 576, 16000), (3, 288, 8000))[size]
    pitch = 110 + 40 * np.arange(batch)[:, None]
    phase = 2 * np.pi * pitch * np.arange(samples) / rate
    wave = np.sum([0.2 * np.sin(k * phase) / k for k in range(1, 12)], axis=0)
    return {
        "input": wave.astype(np.float32),
        "state": np.zeros((2, batch, 128), np.float32),
        "sr": np.array(rate, np.int64),
    }


def photos(size: int) -> Feed:
    """Return normalized images that are made of patches of colour."""
    patches = np.random.default_rng(size).standard_normal(((1, 3)[size], 3, 14, 14), np.float32)
    return {"pixel_values": patches.repeat(16, axis=2).repeat(16, axis=3)}
