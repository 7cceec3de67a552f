"""--unpad keeps every real position, however a model mixes its tokens."""

import re

import numpy as np
import onnx
import pytest
from hypothesis import note

import onnxopt
from tests.properties.effort import share_of
from tests.properties.token_graphs import TokenGrowth
from tests.support import session

pytestmark = pytest.mark.slow

PADDINGS = {
    "right": lambda places, counts: places < counts,
    "left": lambda places, counts: places[::-1] < counts,
    "holes": lambda places, counts: (places + counts) % 3 > 0,
    "an empty row": lambda places, counts: (places < counts) & (counts != counts[-1:]),
    "none": lambda places, counts: places < counts + len(places),
    "all": lambda places, counts: places < 0 * counts,
}
SIZES = [{"b": b, "s": s} for b, s in ((1, 8), (3, 1), (1, 1), (4, 5), (0, 8), (3, 0))]
SIZES += [{"p": 0}, {"other.b": 1}, {"other.s": 1}, {"mask.b": 1}]


class PaddedGrowth(TokenGrowth):
    def grown(self):
        layers = [self.attend, *self.random_layers(self.random.randint(1, 4), 0.3)]
        self.random.shuffle(layers)
        x = self.stack([self.row_linear, *layers])
        if self.chance(0.5) and (y := self.attempt(self.random.choice(self.named("pool_")), x)):
            self.outputs[y] = "bd"
        if "bd" not in self.outputs.values() or self.chance(0.3):
            self.outputs.update([self.layouts(x)])
        return self.model({})

    def padded(self, sizes, padding):
        feed = self.feed(sizes)
        rows, length = feed["mask"].shape
        counts = self.numbers.integers(1, max(length, 2), (rows, 1))
        feed["mask"] = PADDINGS[padding](np.arange(length), counts).astype(feed["mask"].dtype)
        return feed

    def feeds(self):
        yield from (self.padded({}, padding) for padding in PADDINGS)
        yield from (self.padded(sizes, self.pick("left", "right", "holes")) for sizes in SIZES)
        if not self.is_rounded:  # NaN has no integer
            feed = self.padded({}, self.pick("left", "right"))
            feed["x"][1] = np.nan
            yield feed


def real_positions(mask, axes, shape):
    """Return where an output is real, given a letter for each of its axes."""
    real = np.ones(shape, bool)
    for axis, letter in enumerate(axes):
        if letter == "m":
            real &= mask[:, mask.shape[1] - shape[0] // max(len(mask), 1) :].reshape(-1, 1)
        elif letter in "st":
            view = np.moveaxis(real, (axes.index("b"), axis), (-2, -1))
            view &= mask[:, max(mask.shape[1] - shape[axis], 0) :]
    return real


def as_promised(wanted, found, axes, feed):
    """Return an output of the original with zeros at the padding."""
    mask = feed["mask"] != 0
    if len(mask) != len(feed["x"]):  # it does not say which tokens are real
        return np.where(found == 0, 0, wanted)
    real = real_positions(mask, axes, wanted.shape)
    if axes in ("bhtd", "bhss", "bhst"):  # a cache keeps its past, and scores have two sequences
        real |= found != 0
    return np.where(real, wanted, 0)


def packs_soundly(choices):
    """Return whether the model was packed."""
    growth = PaddedGrowth(choices)
    original = growth.grown()
    note(onnx.printer.to_text(original.graph))
    rules = growth.pick({}, {}, {"only": ["remove_dead_code"]})
    note(str(rules))
    result = onnxopt.optimize(original, verify=False, unpad="mask", **rules)
    notes, loaded = result.report["notes"], session(result.model, reuse=False)
    note(str(notes))
    zeroed = re.findall(r"v\d+", "".join(x for x in notes if x.startswith("padded positions")))
    for feed, expected in growth.valid_runs(original, growth.feeds()):
        note(str({name: x.shape for name, x in feed.items()} | {"real": feed["mask"].tolist()}))
        outputs = zip(growth.outputs.items(), expected, loaded.run(None, feed), strict=True)
        for (name, axes), wanted, found in outputs:
            np.testing.assert_equal(found.shape, wanted.shape, name)
            # The note names only the first four.
            if name in zeroed or (len(zeroed) == 4 and np.any((found == 0) & (wanted != 0))):
                wanted = as_promised(wanted, found, axes, feed)
            np.testing.assert_allclose(found, wanted, 0, growth.tolerance(wanted), err_msg=name)
    return any("skips the padding" in text for text in notes)


def test_real_positions_keep_their_values():
    assert share_of(packs_soundly, 0.4) > 0.5
