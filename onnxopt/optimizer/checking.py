"""Check an optimized model, whose inputs and outputs may not be the original's any more."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnx import TensorProto

from onnxopt.common.errors import InputError
from onnxopt.fitting.interface import CANNOT_RUN, InterfaceOptions
from onnxopt.fitting.legalization import dequantized_bytes
from onnxopt.ir import Model
from onnxopt.jagged.linking import has_kernels
from onnxopt.ops.facts import is_static
from onnxopt.ops.standard import declared_dims, fixed_sizes
from onnxopt.optimizer.transform import Input, Output, Transform
from onnxopt.verification.comparison import Comparison
from onnxopt.verification.inputs.generate import Feed
from onnxopt.verification.inputs.signature import Signature, read_signature
from onnxopt.verification.isolation import Worker
from onnxopt.verification.model_spec import is_large
from onnxopt.verification.padding import Padding
from onnxopt.verification.reference import Candidate, Reference
from onnxopt.verification.verdict import Settings


class ResultCheck:
    """This compares results with the original. Make it before a step changes `source`."""

    def __init__(
        self, worker: Worker, transform: Transform, source: Input, settings: Settings
    ) -> None:
        self._worker, self._transform, self._source = worker, transform, source
        self._settings, self._same_draws = settings, True
        self._size = source.origin.size + dequantized_bytes(source.ir, transform.target)
        interface, part = transform.interface, read_signature(source.ir)
        self._part = self._adjusted(part)
        # What the cut has left out may not take the new batch.
        alone = interface.cuts and source.batch is not None
        is_fed_whole = interface.cuts and not alone
        signature = self._adjusted(self._fed_as_a_whole(part)) if is_fed_whole else self._part
        shapes = (fixed_sizes(info) for info in signature.inputs)
        self._is_fixed = interface.sets_sizes and not interface.cuts and all(map(is_static, shapes))
        self._may_cut = bool(signature.inner) and not is_large(self._size)
        retargeted = interface.sets_sizes or interface.cuts
        self._reference = self._reference_for(signature, retargeted, cut=alone)

    @property
    def reference(self) -> Reference:
        return self._reference

    def feeds(self) -> Iterator[Feed]:
        """Yield the user's inputs and generated ones, as far as the original accepts them.

        They fit the model that `Transform.read` returns. There are none if the original cannot run.
        """
        if not self._settings.feed and (refusal := self._reference.refusal()):
            self._handle_refusal(refusal)
        names = [info.name for info in (*self._part.inputs, *self._part.optional)]
        for feed in self._reference.feeds():
            yield {name: feed[name] for name in names if name in feed}

    def require_feeds(self) -> None:
        """Raise InputError if the original fails on one of the user's inputs."""
        if self._settings.feed and (refusal := self._reference.refusal()):
            raise InputError(f"the original cannot run on --feed: {refusal}")

    def run(self, path: Path, output: str, feeds: Iterable[Feed]) -> list[Any]:
        return self._reference.run(path, output, feeds)

    def compare(self, path: Path, output: Output) -> Comparison:
        """Compare a written result. Raises InputError if the user's shapes or values cannot run."""
        if not self._settings.feed and (refusal := self._reference.refusal()):
            self._handle_refusal(refusal)
        # Branches that fixed inputs have ruled out are no gap in the check.
        branches = any(node.op == "If" for node in output.source.ir.all_nodes())
        traced = branches or not self._transform.interface.sets_sizes
        return Comparison(self._reference, self.candidate(path, output), traced)

    def candidate(self, path: Path, output: Output) -> Candidate:
        mask = self._transform.target.unpad
        padding = None if mask is None else Padding(mask, output.context.padded_outputs)
        return Candidate(path, self._same_draws, has_kernels(output.source.ir), padding)

    def _handle_refusal(self, refusal: str) -> None:
        """Raise InputError if the flags keep the original from running, or try only the cut."""
        feeds = [trial.layout.shapes for trial in self._reference.trials]
        for name, axis, size in self._source.change.freed_dims if feeds else ():
            if all(name in feed and feed[name][axis] == size for feed in feeds):
                raise InputError(f"axis {axis} of {name!r} can only be {size}: {refusal}")
        if not feeds and self._may_cut:  # no input of the whole gives the sizes that the cut has
            self._reference = self._reference_for(self._part, retargeted=True, cut=True)
            self._may_cut, self._same_draws = False, True
        elif not feeds and self._is_fixed:
            as_it_came = self._reference_for(read_signature(self._read(InterfaceOptions())), False)
            if as_it_came.trials:
                raise InputError(f"{CANNOT_RUN}: {refusal}")

    def _adjusted(self, signature: Signature) -> Signature:
        if rounding := max(contract.rounding for contract in self._transform.contracts.values()):
            signature.later_rounding = rounding
            signature.hints.takes_large_numbers = False
        signature.batch = self._source.batch
        signature.hints.unpadded = self._transform.target.unpad
        if self._transform.target.float16_io:  # an output at a cut has no type yet
            signature.narrowed = signature.ports_of(TensorProto.FLOAT, TensorProto.UNDEFINED)
        change, slices = self._source.change, self._transform.interface.slices
        return replace(signature, pinned=change.pinned, order=change.feed_order, slices=slices)

    def _reference_for(
        self, signature: Signature, retargeted: bool, cut: bool = False
    ) -> Reference:
        return Reference(
            self._worker,
            self._transform.model,
            self._size,
            signature,
            self._settings,
            portable=self._source.portable,
            retargeted=retargeted,
            cut=cut,
        )

    def _read(self, interface: InterfaceOptions) -> Model:
        return replace(self._transform, interface=interface).read().ir

    def _fed_as_a_whole(self, part: Signature) -> Signature:
        """Return the signature by which the whole original runs, and feeds the cut model."""
        wanted, change = self._transform.interface, self._source.change
        own = {value.name for value in change.original_inputs}
        shapes = {name: shape for name, shape in wanted.shapes.items() if name in own}
        whole = read_signature(
            self._read(replace(wanted, shapes=shapes, inputs=None, outputs=None, slices={}))
        )
        for dim in (dim for info in whole.inputs for dim in declared_dims(info.type)):
            if dim.dim_param in change.fixed_dims:
                dim.dim_value = change.fixed_dims[dim.dim_param]
        inner = [info for info in part.inputs if info.name not in own]
        # A seeded copy of the original would draw other numbers in front of the cut.
        self._same_draws = not inner or whole.draws == part.draws
        return replace(
            part, inputs=whole.inputs, optional=whole.optional, hints=whole.hints, inner=inner
        )
