"""Put a folder of models in place, all of them or none."""

import operator
import os
import shutil
import stat
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import reduce
from pathlib import Path

from onnxopt.common.errors import InputError
from onnxopt.storage import wire
from onnxopt.storage.external_data import data_files, possible_readers, unused_data
from onnxopt.storage.folders import entry_of, is_model
from onnxopt.storage.shared_data import SharedData, is_shared_data
from onnxopt.storage.workspace import Workspace, inherit_mode, set_mode, sync, workspace
from onnxopt.storage.writer import PROTOBUF_LIMIT, Serialized, write_pieces


class StagedMember:
    """This is one model in a staged folder. Its commit only makes it part of that folder."""

    def __init__(self, path: Path, model: Serialized, shared: SharedData, external: bool) -> None:
        self.path, self._shared = path, shared
        self.data: Path | None = None
        path.parent.mkdir(parents=True, exist_ok=True)
        pieces = [] if external else model.embedded()
        if external or wire.size_of(pieces) > PROTOBUF_LIMIT:
            used = shared.write(model, path)
            self.data, self.size = shared.path if used else None, used + path.stat().st_size
        else:
            write_pieces(path, pieces)
            self.size = path.stat().st_size

    def commit(self) -> None:
        if self.data is not None:
            self._shared.accept(self.path)


class StagedFolder:
    """A staged folder keeps all files in `tree`, until the last model has been checked."""

    def __init__(self, space: Workspace, output: Path) -> None:
        self.scratch, self.tree = space.folder, space.folder / "tree"
        self._space, self._output = space, output
        self.tree.mkdir()

    def copy(self, source: Path, name: Path) -> None:
        (self.tree / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            file = source.open("rb")
        except OSError as error:
            raise InputError(f"{source}: {error.strerror}") from None
        with file, (self.tree / name).open("wb") as copy:
            shutil.copyfileobj(file, copy)
        set_mode(self.tree / name, source.stat().st_mode | stat.S_IWUSR)

    def commit(self, models: Collection[Path], last_check: Callable[[], None]) -> None:
        """Replace the output's files. `last_check` may raise, and then nothing has changed."""
        output = self._output
        with self._space.output_lock():
            last_check()
            if not os.path.lexists(output):
                self.tree.rename(output)
                return
            staged = (
                path.relative_to(self.tree) for path in self.tree.rglob("*") if path.is_file()
            )
            # Data comes before the models that use it, so that each model is whole at any moment.
            names = sorted(staged, key=lambda name: (is_model(name), name))
            replaced = {
                entry_of(path.parent / location)
                for path in (output / name for name in models)
                for location in data_files(path)
            }
            self._replace(names)
            with suppress(OSError):  # the output is whole by now; the rest is tidying
                self._remove_unused_data(replaced, {entry_of(output / name) for name in names})

    def _replace(self, names: list[Path]) -> None:
        """Rename each file into place, and put the old ones back if that fails."""
        earlier = {name: self._prepare(index, name) for index, name in enumerate(names)}
        # The weights are as private as the most private of the models.
        modes = [(self.tree / name).stat().st_mode for name in names if is_model(name)]
        for name in filter(is_shared_data, names):
            set_mode(self.tree / name, reduce(operator.and_, modes))
        folders = sorted(
            {f for name in names for f in name.parents if not (self._output / f).exists()}
        )
        try:
            for folder in folders:
                (self._output / folder).mkdir()
            for name in names:
                (self.tree / name).replace(self._output / name)
        except BaseException:
            for name in (name for name in reversed(names) if not (self.tree / name).exists()):
                if (backup := earlier[name]) is not None:
                    backup.replace(self._output / name)
                else:
                    (self._output / name).unlink()
            for folder in reversed(folders):
                with suppress(OSError):
                    (self._output / folder).rmdir()
            raise

    def _prepare(self, index: int, name: Path) -> Path | None:
        """Make a staged file ready to replace an earlier one, and return a backup of that."""
        staged, target = self.tree / name, self._output / name
        sync(staged)
        if not os.path.lexists(target):
            return None
        if is_shared_data(name):  # its name vouches for the same content
            return target
        backup = self.scratch / f"earlier-{index}"
        try:
            os.link(target, backup, follow_symlinks=False)
        except OSError:
            shutil.copy2(target, backup, follow_symlinks=False)
        inherit_mode(staged, target)
        return backup

    def _remove_unused_data(self, replaced: set[Path], written: set[Path]) -> None:
        """Remove the data of the replaced models and of killed runs, unless a model uses it."""
        folders = {path.parent for path in written if is_shared_data(path)}
        beside = (path for folder in folders for path in folder.glob("weights-*"))
        data = replaced | set(filter(is_shared_data, beside))
        data = {path for path in data - written if path.is_relative_to(self._output.resolve())}
        for path in unused_data(data, possible_readers(data)):
            path.unlink(missing_ok=True)


@contextmanager
def stage_folder(output: Path) -> Iterator[StagedFolder]:
    """Open a staged folder. Unless it is committed inside the block, nothing has changed after."""
    # An output that exists may be a mount of its own, or the only place that we may write to.
    beside = output / "models" if output.is_dir() else output
    with workspace(beside, output) as space:
        yield StagedFolder(space, output)
