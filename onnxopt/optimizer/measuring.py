"""Run a model on the check's inputs, and note the range of each of its tensors for --float16."""

from dataclasses import dataclass
from itertools import chain

from onnxopt.analysis.measurement import Measurement
from onnxopt.common.errors import RunError
from onnxopt.fitting.float16.probes import READINGS, Probes
from onnxopt.ir import Model
from onnxopt.ir.exporter import export_model
from onnxopt.jagged import linking
from onnxopt.optimizer.checking import ResultCheck
from onnxopt.optimizer.transform import Transform
from onnxopt.storage.writer import Serialized
from onnxopt.verification import edits


@dataclass(frozen=True)
class RangeMeasurer:
    """This is the `Context.measure` of a run whose steps need the ranges of tensors."""

    check: ResultCheck
    transform: Transform

    @property
    def caches(self) -> dict[str, str]:
        decoder = self.check.reference.signature.hints.decoder
        return decoder.presents if decoder else {}

    def __call__(self, model: Model) -> list[Measurement]:
        """Return a measurement for each input, or none unless the model runs on all of them."""
        names = {value.name for value in model.graph.inputs}
        feeds = ({n: x for n, x in feed.items() if n in names} for feed in self.check.feeds())
        if (first := next(feeds, None)) is None:
            return []
        skeleton = export_model(model)
        probes = Probes(model, skeleton)
        linking.write_bodies(model, skeleton)
        edits.seed(skeleton)
        with self.transform.written_aside(Serialized(skeleton, model.vault)) as path:
            try:
                readings = self.check.run(path, READINGS, chain([first], feeds))
            except RunError:
                return []
        return list(map(probes.read, readings))
