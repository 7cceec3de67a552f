"""Show the error of every tensor that two models share, and where it first jumps."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from onnxopt.common.errors import RunError
from onnxopt.common.options import library_paths
from onnxopt.common.text import counted, listed
from onnxopt.common.units import GIB
from onnxopt.ir.collector import collector_paused
from onnxopt.jagged.linking import take_bodies
from onnxopt.storage.files import check_unchanged, suspecting_changes
from onnxopt.storage.reader import ModelSource, read_model
from onnxopt.verification.inputs.pairing import suit_both
from onnxopt.verification.inputs.signature import Signature, read_signature
from onnxopt.verification.inputs.sizes import LONG_PROMPTS, PartialShapes
from onnxopt.verification.inputs.user_feeds import read_feeds, read_shapes
from onnxopt.verification.isolation import worker
from onnxopt.verification.model_spec import ModelSpec, RemoteModel, binary
from onnxopt.verification.search import Search
from onnxopt.verification.tensor_errors import Data, measure
from onnxopt.verification.tensor_store import TensorStore
from onnxopt.verification.verdict import Settings

_SECONDS, _SECONDS_PER_GIB = 600, 600


def compare_tensors(a: ModelSource, b: ModelSource, settings: Settings) -> Data:
    """Return the data of `onnxopt diff`."""
    feed, check_shape = settings.feed, settings.check_shape
    with collector_paused():
        (first, origin), (second, other) = read_model(a), read_model(b)
        take_bodies(first)
        take_bodies(second)
        signature, theirs = read_signature(first), read_signature(second)
    del first, second
    _merge(signature, theirs)
    given, requested = list(read_feeds(feed, signature)), read_shapes(check_shape, signature)
    size, files = max(origin.size, other.size), [*origin, *other]
    seconds = settings.timeout or _SECONDS + _SECONDS_PER_GIB * size // GIB
    spec = ModelSpec(binary(a), large=True, op_libraries=library_paths(settings.op_library))
    seeded = bool(signature.draws) and signature.draws == theirs.draws
    with suspecting_changes(files), worker(settings.is_light(size)) as remote:
        search = _InputSearch(RemoteModel(remote, spec, seconds), signature, TensorStore())
        feeds = [search.completed(each) for each in given]
        if requested or not given:
            feeds += search.generated(requested)
        spec = replace(spec, seeded=seeded)
        arguments = spec, replace(spec, source=binary(b)), feeds
        found = remote.call(seconds * len(feeds), measure, *arguments)
    check_unchanged(files)
    if seeded:
        found["notes"].append("the random ops of both models have the same seed")
    inputs = [_described(feed, own) for feed, own in zip(feeds, [*given, {}, {}], strict=False)]
    paths = [os.fspath(x) if isinstance(x, str | os.PathLike) else None for x in (a, b)]
    return {"a": paths[0], "b": paths[1], **_conclusion(found), "inputs": inputs, **found}


def _merge(ours: Signature, theirs: Signature) -> None:
    """Make the first model's signature give inputs that suit both, as `verify` does."""
    suit_both(ours, theirs)
    ours.hints.takes_large_numbers = False  # the errors are to be those of a typical input
    known = {info.name for info in (*ours.inputs, *ours.optional)}
    ours.optional = [*ours.optional, *(info for info in theirs.inputs if info.name not in known)]


class _InputSearch(Search):
    """This looks for single inputs, where a check wants many."""

    def completed(self, given: Mapping[str, Any]) -> Data:
        """Return the user's feed, with generated values for any inputs that it lacks."""
        if all(info.name in given for info in self._inputs):
            return dict(given)
        self._start()
        self._user_feed(1, given)
        return self._latest()

    def generated(self, requested: PartialShapes) -> list[Data]:
        """Return an input of the requested shapes, or else of a realistic size if that runs.

        A merged decoder gets a prompt and a step, since each takes one of its two branches.
        """
        self._start()
        if requested:
            self._requested(requested)
            return [self._latest()]
        self._small(0)
        decoder = self._hints.decoder if self.trials else None
        if decoder and decoder.switch and (prompt := self._prompt(decoder, LONG_PROMPTS)):
            self._steps(decoder, prompt)
            if self.trials[-1] is not prompt:
                return [dict(prompt.feed), self._latest()]
        if self.trials:
            self._realistic()
        return [self._latest()]

    def _start(self) -> None:
        self.trials, self.insensitive = [], set()
        if not self._remote.load_seconds:
            self._remote.load()
        self._renew_patience()

    def _latest(self) -> Data:
        if not self.trials:
            raise RunError(self.failure)
        return dict(self.trials[-1].feed)


def _described(feed: Mapping[str, Any], given: Mapping[str, Any]) -> Data:
    source = "given" if feed.keys() == given.keys() else "partly given" if given else "generated"
    shapes = {name: list(x.shape) for name, x in feed.items() if isinstance(x, np.ndarray)}
    return {"source": source, "shapes": shapes}


def _conclusion(found: Data) -> Data:
    """Return the `verdict`, its `detail`, and the index of the `first_jump`."""
    tensors, rounding = found["tensors"], found["rounding"]
    compared = [tensor for tensor in tensors if tensor["error"] is not None]
    first = next((index for index, tensor in enumerate(tensors) if tensor["is_jump"]), None)
    beyond = [tensor for tensor in compared if tensor["error"] > rounding]
    lasting = [tensor for tensor in beyond if tensor["lasts"] or tensor["is_output"]]
    if others := [tensor["name"] for tensor in tensors if tensor["error"] is None]:
        found["notes"].append(f"not compared, for another shape or type: {listed(others)}")
    if passing := [t["name"] for t in beyond if not (t["lasts"] or t["is_output"])]:
        found["notes"].append(f"the error does not last up to an output: {listed(passing)}")
    if first is not None:
        tensor, verdict = tensors[first], "differ"
        how = (
            f"it {tensor['mismatch']}"
            if tensor["mismatch"]
            else f"from {tensor['inherited']:.2g} to {tensor['error']:.2g}"
        )
        detail = f"the error first jumps at {_place(tensor)}: {how}"
    elif lasting:
        verdict = "differ"
        detail = f"the error grows without a jump, and passes {rounding:g} at {_place(lasting[0])}"
    elif found["failure"]:
        verdict, detail = "not_checked", "the error does not jump before a run fails"
    elif not compared:
        verdict, detail = "not_checked", "the models share no tensor that can be compared"
    else:
        within, total = len(compared) - len(beyond), counted(len(compared), "shared tensor")
        verdict = "agree" if any(tensor["is_output"] for tensor in compared) else "not_checked"
        detail = f"{within:,} of {total} within rounding ({rounding:g}), "
        detail += (
            "with every output that is compared"
            if verdict == "agree"
            else "but no output is compared"
        )
    return {"verdict": verdict, "detail": detail, "first_jump": first}


def _place(tensor: Data) -> str:
    return (
        f"{tensor['name']!r}, made by {tensor['node']}" if tensor["node"] else repr(tensor["name"])
    )
