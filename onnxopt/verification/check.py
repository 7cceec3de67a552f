"""Run the original and the result in plain onnxruntime, one after the other."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx
from google.protobuf.message import EncodeError
from onnx import GraphProto, ModelProto, ValueInfoProto

from onnxopt.errors import RunError
from onnxopt.ir.importer import graph_protos
from onnxopt.runtime.session import Session
from onnxopt.verification.compare import difference
from onnxopt.verification.inputs import PLANS, STYLES, Feed, NoInputError, make_feed
from onnxopt.verification.jagged_inputs import JaggedInput

_TRIALS = 2
# A coin toss can come out the same a few times, so a cheap model is asked many times.
_MOST_REPEATS, _REPEAT_SECONDS = 32, 0.3


@dataclass(frozen=True)
class Verdict:
    verdict: Literal["agree", "differ", "not_checked", "skipped"]
    detail: str


@dataclass(frozen=True)
class Signature:
    """The result's interface, which the user may have changed from the original's."""

    inputs: Sequence[ValueInfoProto]  # those that must be fed
    outputs: Sequence[str]
    cut_inputs: Sequence[ValueInfoProto] = ()  # those that only the original needs
    changed: bool = False
    may_be_random: bool = False
    tolerance: float = 0.0  # the least, whatever the dtype of an output
    jagged: Sequence[JaggedInput] = ()
    portable: bool = True  # whether the original runs without our op library


@dataclass(frozen=True)
class _Trial:
    feed: Feed
    expected: dict[str, Any]  # the outputs that the original reproduces


def check(original: Path | ModelProto, result: Path, signature: Signature) -> Verdict:
    try:
        reference = _open_original(original, signature)
    except (RunError, EncodeError, ValueError) as error:
        return Verdict("not_checked", f"onnxruntime cannot load the original: {error}")
    obstacles: list[str] = []
    trials = list(_trials(reference, signature, obstacles))
    del reference  # only one of the two is in memory at a time
    try:
        session = Session(result, our_ops=not signature.portable)
    except RunError as error:
        return Verdict("differ", f"onnxruntime loads the original but not the result: {error}")
    if not trials:
        return Verdict("not_checked", f"the result loads, but {obstacles[0]}")
    for trial in trials:
        feed = {info.name: trial.feed[info.name] for info in signature.inputs}
        try:
            actual = session.run(list(trial.expected), feed)
        except RunError as error:
            return Verdict("differ", f"the result fails on {_describe(feed)}: {error}")
        for (name, expected), found in zip(trial.expected.items(), actual, strict=True):
            if how := difference(expected, found, signature.tolerance):
                return Verdict("differ", f"on {_describe(feed)}, output {name!r} {how}")
    detail = f"on {len(trials)} generated input{'s' * (len(trials) > 1)}"
    if random := [n for n in signature.outputs if all(n not in t.expected for t in trials)]:
        detail += f"; not compared because they are random: {', '.join(random)}"
    return Verdict("agree", detail)


def _open_original(original: Path | ModelProto, signature: Signature) -> Session:
    if not signature.changed:
        source = original if isinstance(original, Path) else original.SerializeToString()
        return Session(source, our_ops=not signature.portable)
    # Edited with protobuf alone, so that a fault in our IR cannot be on both sides.
    model, folder = ModelProto(), None
    if isinstance(original, Path):
        model, folder = onnx.load(original, "protobuf", load_external_data=False), original.parent
    else:
        model.CopyFrom(original)
    _forget_shapes(model.graph)
    present = {info.name for info in model.graph.output}
    model.graph.output.extend(ValueInfoProto(name=n) for n in signature.outputs if n not in present)
    return Session(model.SerializeToString(), data_folder=folder, our_ops=not signature.portable)


def _forget_shapes(graph: GraphProto) -> None:
    """So that the original takes the sizes that the user has chosen."""
    for info in (*graph.input, *graph.output, *graph.value_info):
        for dim in info.type.tensor_type.shape.dim:
            dim.Clear()
    for node in graph.node:
        for attribute in node.attribute:
            for subgraph in graph_protos(attribute):
                _forget_shapes(subgraph)


def _trials(reference: Session, signature: Signature, obstacles: list[str]) -> Iterator[_Trial]:
    """Inputs that the original accepts. Why others would not do is added to `obstacles`."""
    names, found = list(dict.fromkeys(signature.outputs)), 0
    for style in STYLES:
        for plan in PLANS:
            try:
                inputs = [*signature.inputs, *signature.cut_inputs]
                feed = make_feed(inputs, plan, style, signature.jagged)
                expected = dict(zip(names, reference.run(names, feed), strict=True))
                if signature.may_be_random:
                    _drop_random(reference, feed, expected)
            except NoInputError as error:
                obstacles.append(str(error))
                continue
            except RunError as error:
                obstacles.append(f"the original runs on none of the generated inputs: {error}")
                continue
            if not expected:
                obstacles.insert(0, "all outputs of the original are random")
                break
            yield _Trial(feed, expected)
            found += 1
            if found == _TRIALS:
                return


def _drop_random(reference: Session, feed: Feed, expected: dict[str, Any]) -> None:
    deadline = time.monotonic() + _REPEAT_SECONDS
    for _ in range(_MOST_REPEATS):
        names = list(expected)
        for name, again in zip(names, reference.run(names, feed), strict=True):
            if difference(expected[name], again):
                del expected[name]
        if not expected or time.monotonic() > deadline:
            return


def _describe(feed: Feed) -> str:
    arrays = {name: value for name, value in feed.items() if isinstance(value, np.ndarray)}
    return ", ".join(f"{n}{list(array.shape)}" for n, array in arrays.items()) or "its inputs"
