"""Keep one input of a check together with what the original makes of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from onnxopt.verification.inputs.generate import Recipe
from onnxopt.verification.inputs.sizes import Layout
from onnxopt.verification.tensor_store import StoredTensors


@dataclass(eq=False)
class Trial:
    """A trial is one input that the original accepts, together with the outputs for it."""

    recipe: Recipe
    layout: Layout
    label: str
    feed: StoredTensors  # with the tensors at which the result is cut
    expected: StoredTensors  # the outputs that are not random
    informative: set[str]  # those of them that are more than empty or NaN
    kinds: dict[str, str]  # of all outputs
    seconds: float
    size: int  # of the inputs and outputs, in bytes
    # The random outputs, as they are once the random ops have a seed.
    seeded: StoredTensors = field(default_factory=lambda: StoredTensors({}))
    is_user_feed: bool = False
    is_large: bool = False  # so that rounding has had more room to grow
    defies_declaration: bool = False  # which onnxruntime may not survive
    is_shape_probe: bool = False  # only there to defy the declaration
    is_discarded: bool = False  # since the original only seemed to accept it
    # Other contents in the same shapes, and how far they move each insensitive output.
    resampled_feed: StoredTensors | None = None
    variation: dict[str, float] = field(default_factory=dict)
    # In a step of a decoder, the earlier trial and its output that each cache comes from.
    fed_back: "dict[str, tuple[Trial, str]]" = field(default_factory=dict)

    @property
    def is_degenerate(self) -> bool:
        return bool(self.expected) and not self.informative

    def output(self, name: str) -> Any:
        return (self.seeded if name in self.seeded else self.expected)[name]

    def discard(self) -> None:
        self.is_discarded, self.expected, self.seeded = True, StoredTensors({}), StoredTensors({})

    def feed_after(self, outputs: "Mapping[Trial, Mapping[str, Any]]") -> dict[str, Any]:
        """Return the feed with the caches that one model has returned on the earlier trials."""
        sources = self.fed_back.items()
        own = {past: outputs[t][name] for past, (t, name) in sources if name in outputs.get(t, ())}
        return {name: own[name] if name in own else self.feed[name] for name in self.feed}
