"""Define what optimize() returns, and complete its report with the files that it has handled."""

import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from onnx import ModelProto

from onnxopt.common.errors import InputError
from onnxopt.report import Data, rendering
from onnxopt.report.destinations import check_writable, protected_files, write_report
from onnxopt.report.provenance import Arguments, describe_files, files_read, provenance
from onnxopt.storage.files import InputFile, SpillingVault
from onnxopt.storage.reader import read_skeleton
from onnxopt.storage.writer import Serialized
from onnxopt.tuning.decisions import decisions_text


class Result:
    """This is what `optimize` returns. `report` is the plain data behind `--json`."""

    def __init__(self, report: Data, serialized: Serialized | InputFile | None) -> None:
        self.report, self._serialized = report, serialized

    def __getstate__(self) -> dict[str, Any]:
        """Embed a model that was not written, since it may lie in files that only we hold."""
        if isinstance(self._serialized, Serialized):
            return {"report": self.report, "model": self.model, "_serialized": None}
        is_on_disk = self._serialized is not None
        return {name: x for name, x in vars(self).items() if name != "model" or not is_on_disk}

    @cached_property
    def model(self) -> ModelProto:
        """This is the optimized model with all its weights, built when it is first asked for."""
        if isinstance(self._serialized, Serialized):
            return self._serialized.to_proto()
        if self._serialized is None:
            raise InputError("a folder has no one model; `report['models']` has the path of each")
        file, vault = self._serialized, SpillingVault()
        try:
            skeleton, _ = read_skeleton(file.path, vault)
        finally:
            file.open().close()  # raises if something else has been written there since
        return Serialized(skeleton, vault).to_proto()


def run_and_report(
    run: Callable[[], Result],
    arguments: Arguments,
    parsed_paths: Arguments,
    page: str | os.PathLike[str] | None,
    digests: bool,
) -> Result:
    """Call `run`, add the provenance to its report, and write the page and the decisions.

    `parsed_paths` has the files of those arguments that may have come as iterators or as objects.
    """
    named = {**arguments, **parsed_paths}
    if (saved := named.get("save_decisions")) is not None:
        others = protected_files({**named, "save_decisions": None})
        saved = check_writable(saved, "--save-decisions", others)
    path = None if page is None else check_writable(page, "the HTML report", protected_files(named))
    read = describe_files(files_read(named) if digests else [])  # before the output replaces them
    result = run()
    written = _files_written(result.report)
    if saved is not None:
        write_report(saved, decisions_text(result.report))
        written.append(saved)
    if digests:
        result.report |= provenance(arguments, read, describe_files(written))
    if path is not None:
        write_report(path, rendering.optimization_page(result.report))
    return result


def _files_written(report: Data) -> list[Path]:
    outputs = (model["output"] for model in report.get("models", [report]))
    files = [Path(name) for x in outputs for name in (x["path"], x["data_path"]) if name]
    return [*files, *(Path(report["output"]["path"], name) for name in report.get("copied", ()))]
