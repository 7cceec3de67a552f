"""Make the inputs of a decoder as generation does: a prompt, and then one token at a time.

Like the roles, these are guesses. The check drops a step that the original refuses.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ValueInfoProto

from onnxopt.ir import Array
from onnxopt.ir.tensor import bits
from onnxopt.ops.standard import declared_dims, fixed_sizes
from onnxopt.verification.inputs.caches import Decoder
from onnxopt.verification.inputs.generate import Feed
from onnxopt.verification.inputs.signature import Hints
from onnxopt.verification.inputs.sizes import Layout
from onnxopt.verification.tensor_store import size_of

_ENCODER = re.compile("encoder|cross", re.IGNORECASE)


def _fits(info: ValueInfoProto, shape: Sequence[int]) -> bool:
    """Return whether a shape has the rank and the fixed dims of an input."""
    fixed = fixed_sizes(info)
    return fixed is None or (
        len(fixed) == len(shape) and all(x in (None, n) for x, n in zip(fixed, shape, strict=True))
    )


class Generation:
    """A generation derives its inputs from a first one, which has the shapes of `layout`."""

    def __init__(
        self, inputs: Sequence[ValueInfoProto], hints: Hints, decoder: Decoder, layout: Layout
    ) -> None:
        self._decoder, self._roles, self._shapes = decoder, hints.roles.of, layout.shapes
        self._infos = {info.name: info for info in inputs}
        # What belongs to an encoder stays as it is while the decoder goes on.
        self._own = [
            info.name
            for info in inputs
            if bits(info.type.tensor_type.elem_type)
            and self._roles.get(info.name) != "cache"
            and info.name not in (decoder.switch, *decoder.presents)
            and not any(map(_ENCODER.search, _labels(info)))
        ]
        axes = {name: self._token_axis(name) for name in self._own if layout.tokens}
        self._tokens = {n: i for n, i in axes.items() if i and self._shapes[n][i] == layout.tokens}

    def _token_axis(self, name: str) -> int | None:
        role, rank = self._roles.get(name), len(self._shapes[name])
        if self._is_position(name):
            return -1 if rank else None
        if role == "length" or rank < 2 + (role == "mask"):
            return None
        return -1 if rank == 2 else -2

    def _is_position(self, name: str) -> bool:
        # Positions that choose rows of a table look just like ids, but for their name.
        is_named = "pos" in name.lower() and len(self._shapes[name]) < 3
        return is_named or (self._roles.get(name) == "position" and "type" not in name.lower())

    def prompt(self, feed: Feed, keeps_to_names: bool) -> Feed:
        """Return `feed` with positions from 0 on, and for the branch that reads no cache."""
        feed, decoder = dict(feed), self._decoder
        for name in filter(self._is_position, self._tokens):
            feed[name] = _counting_from(np.zeros_like(feed[name]), feed[name].shape[-1])
        if decoder.switch is None:
            return feed
        feed[decoder.switch] = np.full_like(feed[decoder.switch], not decoder.with_cache)
        # That branch also makes the cache of the encoder's states, so optimum feeds an empty one.
        for name in () if keeps_to_names else decoder.presents:
            dims = enumerate(fixed_sizes(self._infos[name]) or ())
            if (axis := max((i for i, size in dims if size is None), default=0)) and feed[
                name
            ].size:
                feed[name] = feed[name].take([], axis)
        return feed

    def presents(self, outputs: Mapping[str, Any]) -> dict[str, str]:
        """Return the outputs that can be fed back, by cache. An empty one is only a placeholder."""
        pairs = self._decoder.presents.items()
        return {past: name for past, name in pairs if name in outputs and size_of(outputs[name])}

    def step(
        self, first: Mapping[str, Any], last: Mapping[str, Any], caches: Feed, number: int
    ) -> Feed | None:
        """Return the input that follows `last`, or None if the fixed dims leave no room for it.

        The new tokens are some of those of the `first` input, which the model is known to accept.
        """
        feed, count = {**last, **caches}, 1
        if (switch := self._decoder.switch) is not None:
            feed[switch] = np.full_like(feed[switch], self._decoder.with_cache)
        for name, axis in self._tokens.items():
            count = max(count, _fixed_size(self._infos[name], axis))
        for name, axis in self._tokens.items():
            if self._is_position(name):
                feed[name] = _counting_from(last[name] + 1, count)
            else:
                feed[name] = first[name].take(np.arange(count) - number, axis, mode="wrap")
        sizes = (zip(x.shape, last[name].shape, strict=False) for name, x in caches.items())
        cached = next((new for pairs in sizes for new, old in pairs if new != old), None)
        for name in self._own:
            role, content = self._roles.get(name), feed[name]
            if role == "mask" and content.shape[-1:] == (cached,):
                visible = np.full(
                    (*content.shape[:-1], count), content.max(initial=0), content.dtype
                )
                feed[name] = np.concatenate([content, visible], -1)
            elif role == "length":
                feed[name] = np.asarray(content + count)
        changed = (name for name in (*caches, *self._own))
        return feed if all(_fits(self._infos[n], feed[n].shape) for n in changed) else None


def _labels(info: ValueInfoProto) -> list[str]:
    return [info.name, *(dim.dim_param for dim in declared_dims(info.type))]


def _fixed_size(info: ValueInfoProto, axis: int) -> int:
    dims = list(declared_dims(info.type))
    return dims[axis].dim_value if dims else 0


def _counting_from(starts: Array, count: int) -> Array:
    """Return `count` positions in each row, from the row's last element of `starts` on."""
    return np.asarray(starts[..., -1:] + np.arange(count), starts.dtype)
