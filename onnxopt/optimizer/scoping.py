"""Give each model of a folder the flags that fit it."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from onnx import ModelProto

from onnxopt.common import options
from onnxopt.common.errors import InputError
from onnxopt.common.text import suggestion
from onnxopt.fitting.kept import matching
from onnxopt.ir.importer import node_protos
from onnxopt.ir.schemas import standard_ops
from onnxopt.jagged.schemas import OPS
from onnxopt.ops.standard import declared_dims
from onnxopt.optimizer.job import Job
from onnxopt.storage.arrays import read_arrays

T = TypeVar("T")


class Names(NamedTuple):
    """These are the names by which a flag may refer to a part of a model."""

    inputs: frozenset[str]
    outputs: frozenset[str]
    dims: frozenset[str]
    tensors: frozenset[str]  # of the main graph
    nodes: frozenset[str]  # with their ops and tensors, at any depth

    @classmethod
    def of(cls, model: ModelProto) -> "Names":
        graph = model.graph
        inputs = frozenset(info.name for info in graph.input)
        made = (name for node in graph.node for name in node.output)
        roots = (graph.node, *(function.node for function in model.functions))
        nodes = (node for nodes in roots for node in node_protos(nodes))
        return cls(
            inputs,
            frozenset(info.name for info in graph.output),
            frozenset(dim.dim_param for info in graph.input for dim in declared_dims(info.type)),
            inputs | {*made, *(tensor.name for tensor in graph.initializer)},
            frozenset(name for n in nodes for name in (n.name, n.op_type, *n.input, *n.output)),
        )


def scoped_jobs(job: Job, models: Sequence[Names]) -> list[Job]:
    """Return the job for each model. Raise InputError for a name that no model has."""
    wanted, target = job.transform.interface, job.transform.target
    feeds = list(map(_arrays, options.feed_sources(job.settings.feed)))
    shapes = options.parse_shapes(job.settings.check_shape, "--check-shape")
    every = Names(*(frozenset().union(*sets) for sets in zip(*models, strict=True)))
    starts, ends = (
        [] if texts is None else options.split_tensor_names(texts, every.tensors, flag)
        for texts, flag in ((wanted.inputs, "--inputs"), (wanted.outputs, "--outputs"))
    )
    for flag, names, kind, known in (
        ("--input-shape", wanted.shapes, "input", every.inputs | {*starts}),
        ("--dim", wanted.dims, "input dim", every.dims),
        ("--set-input", wanted.values, "input", every.inputs),
        ("--inputs", starts, "tensor", every.tensors),
        ("--outputs", ends, "tensor", every.tensors),
        ("--slice-output", wanted.slices, "output", every.outputs | {*ends}),
        ("--unpad", [target.unpad] if target.unpad else [], "input", every.inputs | {*starts}),
        ("--feed", [name for feed in feeds for name in feed], "input", every.inputs),
        ("--check-shape", shapes, "input", every.inputs),
    ):
        for name in (name for name in names if name not in known):
            raise InputError(f"{flag}: no model has the {kind} {name!r}{suggestion(name, known)}")

    def scoped(own: Names) -> Job:
        inputs, outputs = ([n for n in names if n in own.tensors] for names in (starts, ends))
        fed, foreign = own.inputs | {*inputs}, every.nodes - own.nodes - {*standard_ops(), *OPS}
        kept = target.keep_float32 | target.keep_int8
        patterns = [x for x in kept if matching(x, every.nodes | every.inputs)]
        unmatched = {x for x in patterns if not matching(x, own.nodes | own.inputs)}
        interface = replace(
            wanted,
            shapes=_only(wanted.shapes, fed),
            dims=_only(wanted.dims, own.dims),
            values=_only(wanted.values, own.inputs),
            inputs=inputs or None,
            outputs=outputs or None,
            slices=_only(wanted.slices, outputs or own.outputs),
        )
        fitting = replace(
            target,
            unpad=target.unpad if target.unpad in fed else None,
            keep_float32=target.keep_float32 - unmatched,
            keep_int8=target.keep_int8 - unmatched,
            avoid_ops=target.avoid_ops - foreign,
        )
        settings = replace(
            job.settings,
            feed=[part for feed in feeds if (part := _only(feed, own.inputs))] or None,
            check_shape=_only(shapes, own.inputs) or None,
        )
        transform = replace(job.transform, interface=interface, target=fitting)
        return replace(job, transform=transform, settings=settings)

    return list(map(scoped, models))


def _only(given: Mapping[str, T], names: Collection[str]) -> dict[str, T]:
    return {name: x for name, x in given.items() if name in names}


def _arrays(source: Any) -> Mapping[str, Any]:
    if isinstance(source, Mapping):
        return source
    if not isinstance(source, str | os.PathLike) or os.path.isdir(source):
        raise InputError("the --feed of a folder must name its arrays, as a .npz file does")
    return read_arrays([os.fspath(source)])
