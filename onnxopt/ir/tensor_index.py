"""Find out which tensors are equal. Each is hashed lazily and at most once."""

from collections.abc import Hashable

import xxhash

from onnxopt.ir.tensor import LARGE, Tensor, bits

_SAMPLES = 12


class TensorIndex:
    """The index is a tree of buckets: by dtype and shape, by a sample, and then by a digest.

    A tensor that is alone in its bucket is not read any further. A hash only proposes: in the
    end, equality of the bytes decides. So 0.0 and -0.0 differ, and NaN equals the same NaN.
    """

    def __init__(self) -> None:
        self._first: dict[Tensor, Tensor] = {}
        # None marks a bucket that has been split by the next key.
        self._buckets: dict[Hashable, Tensor | None] = {}
        self._leaves: dict[Hashable, list[Tensor]] = {}

    def first_equal(self, tensor: Tensor) -> Tensor:
        """Return the first tensor entered here that equals `tensor`, which is entered if new."""
        first = self._first.get(tensor)
        if first is None:
            first = self._first[tensor] = self._enter(tensor)
        return first

    def find(self, tensor: Tensor) -> Tensor | None:
        """Return the first tensor that equals a large one, which is not entered itself."""
        key: Hashable = (tensor.dtype, tensor.shape)
        for refine in (_sample, digest):
            if key not in self._buckets:
                return None
            if (only := self._buckets[key]) is not None:
                alike = refine is digest or _sample(only) == _sample(tensor)
                return only if alike and only.payload.equals(tensor.payload) else None
            key = (key, refine(tensor))
        return _equal_among(self._leaves.get(key, []), tensor)

    def _enter(self, tensor: Tensor) -> Tensor:
        if (size := tensor.payload.size) < LARGE:
            whole = tensor.dtype, tensor.shape, bytes(tensor.payload.read(0, size))
            return self._buckets.setdefault(whole, tensor) or tensor
        key: Hashable = (tensor.dtype, tensor.shape)
        for refine in (_sample, digest):
            only = self._buckets.setdefault(key, tensor)
            if only is tensor:
                return tensor
            if only is not None:
                # Equal samples nearly always mean a repeat, and comparing beats hashing twice.
                if refine is digest and only.payload.equals(tensor.payload):
                    return only
                self._buckets[key] = None
                if refine is _sample:
                    self._buckets[key, _sample(only)] = only
                else:
                    self._leaves[key, digest(only)] = [only]
            key = (key, refine(tensor))
        leaf = self._leaves.setdefault(key, [])
        if (equal := _equal_among(leaf, tensor)) is None:
            leaf.append(tensor)
        return equal or tensor


def _equal_among(candidates: list[Tensor], tensor: Tensor) -> Tensor | None:
    return next((known for known in candidates if known.payload.equals(tensor.payload)), None)


def _sample(tensor: Tensor) -> bytes:
    item = max(1, bits(tensor.dtype) // 8)
    count = tensor.nbytes // item
    # An irrational step, so that the samples of a matrix don't line up in one column.
    positions = (int(count * (step * 0.6180339887 % 1)) for step in range(_SAMPLES))
    return b"".join(tensor.payload.read(position * item, item) for position in positions)


def digest(tensor: Tensor) -> int:
    state = xxhash.xxh3_128()
    for chunk in tensor.payload.chunks():
        state.update(chunk)
    return state.intdigest()
