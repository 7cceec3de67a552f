"""Optimize every model of a folder, with the weights that they have in common stored once."""

import gc
import os
import time
from collections import Counter
from collections.abc import Collection, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from onnxopt.common.errors import InputError, OnnxoptError
from onnxopt.ir.payload import Vault
from onnxopt.ir.tensor import LARGE
from onnxopt.optimizer.job import Job, Tell
from onnxopt.optimizer.scoping import Names, scoped_jobs
from onnxopt.report.folders import folder_report
from onnxopt.storage.files import InputFile, check_unchanged
from onnxopt.storage.folder_staging import StagedMember, stage_folder
from onnxopt.storage.folders import check_folders, data_folders, entry_of, list_folder
from onnxopt.storage.reader import Origin, read_skeleton
from onnxopt.storage.shared_data import SharedData
from onnxopt.storage.writer import Serialized


@dataclass(frozen=True)
class _Member:
    """This is the destination of one model of the folder."""

    path: Path
    staged: Path
    shared: SharedData

    def stage(
        self, model: Serialized, _origin: Origin, external: bool
    ) -> AbstractContextManager[StagedMember]:
        return nullcontext(StagedMember(self.staged, model, self.shared, external))


def optimize_folder(
    job: Job, source: Path, output: Path, protected: Collection[Path], tell: Tell
) -> dict[str, Any]:
    """Return the report. The files in `protected` are read, and must not be overwritten."""
    start = time.perf_counter()
    try:
        is_in_place = source.resolve() == output.resolve()
        listing = list_folder(source, None if is_in_place else output)
        check_folders(source, output, listing)
    except (OSError, RuntimeError) as error:  # the latter is a loop of links
        raise InputError(f"{output}: {getattr(error, 'strerror', error)}") from None
    survey = _Survey()
    for name in listing.models:  # so that a bad model is found before any work is done
        survey.add(source, name)
    others = [name for name in listing.others if entry_of(source / name) not in survey.data_files]
    copied = [] if is_in_place else others
    for name in (*listing.models, *copied):
        if any(os.path.realpath(output / name) == os.path.realpath(path) for path in protected):
            raise InputError(f"{output / name}: the folder would overwrite this file of the flags")
    places = data_folders(survey.marks, output)
    sharers, reports, read = Counter(places.values()), {}, list[InputFile]()
    with stage_folder(output) as staged:
        data = {folder: SharedData(staged.tree / folder) for folder in sharers}
        for name, own in zip(listing.models, scoped_jobs(job, survey.names), strict=True):
            shared, external = data[places[name]], job.external_data
            if external is None and sharers[places[name]] > 1:
                external = True
            transform = replace(
                own.transform,
                model=source / name,
                scratch=staged.scratch,
                stored=shared.tensors if external else None,
            )
            with _naming(name, source):
                done = replace(own, transform=transform, external_data=external).run(
                    _Member(output / name, staged.tree / name, shared),
                    lambda step, name=name: tell(f"{name}: {step}"),  # type: ignore[misc]
                )
            reports[name], read = done.report, read + done.read
            del done
            gc.collect()  # a graph is full of cycles
        tell("copying")
        for name in copied:
            staged.copy(source / name, name)
        files = {folder: path for folder, x in data.items() if (path := x.finish()) is not None}
        final = {folder: output / path.relative_to(staged.tree) for folder, path in files.items()}
        for name, report in reports.items():
            if report["output"]["data_path"] is not None:
                report["output"]["data_path"] = str(final[places[name]])
        stored = sum(
            p.stat().st_size for p in (*files.values(), *(staged.tree / n for n in reports))
        )
        staged.commit(listing.models, lambda: check_unchanged(read))
    return folder_report(
        reports,
        {"path": str(source), "bytes": sum(survey.sizes.values())},
        {"path": str(output), "bytes": stored, "data_paths": list(map(str, final.values()))},
        copied,
        [] if is_in_place else listing.skipped,
        time.perf_counter() - start,
    )


class _Survey:
    """A survey holds what must be known of all models before the first is optimized."""

    def __init__(self) -> None:
        self.names: list[Names] = []
        self.marks: dict[Path, set[Hashable]] = {}  # equal for equal or transposed weights
        self.data_files: set[Path] = set()
        self.sizes: dict[Path, int] = {}

    def add(self, folder: Path, name: Path) -> None:
        skeleton, origin = read_skeleton(path := folder / name, vault := Vault())
        self.names.append(Names.of(skeleton))
        stored = (vault.redeem(tensor.raw_data) for tensor in skeleton.graph.initializer)
        self.marks[name] = {(x.size, bytes(x.read(0, 2))) for x in stored if x.size >= LARGE}
        self.data_files |= {entry_of(path.parent / location) for location in origin.data_files}
        self.sizes |= {file.path: file.size for file in origin}


@contextmanager
def _naming(name: Path, source: Path) -> Iterator[None]:
    """Let an error say which model it is about."""
    try:
        yield
    except OnnxoptError as error:
        if not str(error).startswith(str(source / name)):
            error.args = (f"{source / name}: {error}",)
        raise
