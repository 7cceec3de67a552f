"""Optimize every model of a folder, with the weights that they have in common stored once."""

import gc
import os
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from onnxopt.common.errors import InputError, OnnxoptError
from onnxopt.common.text import listed
from onnxopt.fitting.float16.ports import link_of
from onnxopt.fitting.float16.ranges import FLOAT
from onnxopt.ir.payload import Vault
from onnxopt.ir.tensor import LARGE
from onnxopt.optimizer.job import Job, Tell
from onnxopt.optimizer.result import Result
from onnxopt.optimizer.scoping import Names, scoped_jobs
from onnxopt.report.folders import folder_report
from onnxopt.storage.destinations import check_folders
from onnxopt.storage.files import InputFile, check_unchanged
from onnxopt.storage.folder_staging import StagedMember, stage_folder
from onnxopt.storage.folders import data_folders, entry_of, list_folder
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
) -> Result:
    """Optimize each model. The files in `protected` are read, and must not be overwritten."""
    start, kept = time.perf_counter(), set[str]()
    # Each model chooses the types of its own ports, so the first attempt may leave a mismatch.
    while isinstance(report := _attempt(job, source, output, protected, tell, kept), set):
        kept |= report
    if kept:
        reason = "since another model has float32 where it feeds or reads them"
        report["notes"].append(
            f"--float16-io left these ports in float32, {reason}: {listed(sorted(kept), 8)}"
        )
    named = {choice.model for choice in job.transform.choices if choice.model is not None}
    if absent := sorted(named - {each["name"] for each in report["models"]}):
        report["warnings"].append(f"--decisions names what the folder lacks: {listed(absent)}")
    return Result(report | {"seconds": time.perf_counter() - start}, None)


def _attempt(
    job: Job, source: Path, output: Path, protected: Collection[Path], tell: Tell, kept: set[str]
) -> dict[str, Any] | set[str]:
    """Return the report. Or write nothing, and return the ports that must be `kept` as well."""
    try:
        is_in_place = source.resolve() == output.resolve()
        listing = list_folder(source, None if is_in_place else output)
        check_folders(source, output, listing)
    except (OSError, RuntimeError) as error:  # the latter is a loop of links
        raise InputError(f"{output}: {getattr(error, 'strerror', error)}") from None
    survey = _Survey()
    for name in listing.models:  # so that a bad model is found before any work is done
        with _naming(name, source):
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
        jobs, wide = scoped_jobs(job, survey.names), []
        for name, own, names in zip(listing.models, jobs, survey.names, strict=True):
            shared, external = data[places[name]], job.external_data
            if external is None and sharers[places[name]] > 1:
                external = True
            target, ports = own.transform.target, names.inputs | names.outputs
            transform = replace(
                own.transform,
                target=replace(target, keep_float32=target.keep_float32 | (ports & kept)),
                model=source / name,
                scratch=staged.scratch,
                choices=tuple(
                    x for x in own.transform.choices if x.model in (None, name.as_posix())
                ),
                stored=shared.tensors if external else None,
            )
            with _naming(name, source):
                done = replace(own, transform=transform, external_data=external).run(
                    _Member(output / name, staged.tree / name, shared),
                    lambda step, name=name: tell(f"{name}: {step}"),  # type: ignore[misc]
                )
            reports[name], read = done.report, read + done.read
            wide.append(done.float32_ports)
            del done
            gc.collect()  # a graph is full of cycles
        if job.transform.target.float16_io and (more := survey.mismatched_ports(wide) - kept):
            return more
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
    )


class _Survey:
    """A survey holds what must be known of all models before the first is optimized."""

    def __init__(self) -> None:
        self.names: list[Names] = []
        self.marks: dict[Path, set[Hashable]] = {}  # equal for equal or transposed weights
        self.data_files: set[Path] = set()
        self.sizes: dict[Path, int] = {}
        self._float32_ports: list[set[str]] = []

    def add(self, folder: Path, name: Path) -> None:
        skeleton, origin = read_skeleton(path := folder / name, vault := Vault())
        self.names.append(Names.of(skeleton))
        ports = (*skeleton.graph.input, *skeleton.graph.output)
        self._float32_ports.append({x.name for x in ports if x.type.tensor_type.elem_type == FLOAT})
        stored = (vault.redeem(tensor.raw_data) for tensor in skeleton.graph.initializer)
        self.marks[name] = {(x.size, bytes(x.read(0, 2))) for x in stored if x.size >= LARGE}
        self.data_files |= {entry_of(path.parent / location) for location in origin.data_files}
        self.sizes |= {file.path: file.size for file in origin}

    def mismatched_ports(self, wide: Sequence[Collection[str]]) -> set[str]:
        """Return the float16 ports that their names link to a float32 port of another model.

        `wide` has the ports of each result that are still float32.
        """
        links = defaultdict[str, list[tuple[int, str]]](list)
        for index, names in enumerate(self._float32_ports):
            for name in names:
                links[link_of(name)].append((index, name))
        found = set[str]()
        for ports in links.values():
            makers = {index for index, name in ports if name in self.names[index].outputs}
            readers = {index for index, name in ports if name in self.names[index].inputs}
            is_passed_on = makers and readers and len(makers | readers) > 1
            if is_passed_on and any(name in wide[index] for index, name in ports):
                found.update(name for index, name in ports if name not in wide[index])
        return found


@contextmanager
def _naming(name: Path, source: Path) -> Iterator[None]:
    """Let an error say which model it is about."""
    try:
        yield
    except OnnxoptError as error:
        error.model = name.as_posix()
        if not str(error).startswith(str(source / name)):
            error.args = (f"{source / name}: {error}",)
        raise
