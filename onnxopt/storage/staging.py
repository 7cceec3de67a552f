"""Put a model in place so that, at every moment, the output path holds one that is whole."""

import itertools
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from onnxopt.common.errors import InputError, OutputError
from onnxopt.ir.payload import Vault
from onnxopt.storage import text, wire
from onnxopt.storage.external_data import data_files, is_data_of, possible_readers, unused_data
from onnxopt.storage.files import InputFile, check_unchanged, stamp
from onnxopt.storage.folders import entry_of
from onnxopt.storage.reader import Origin, read_skeleton
from onnxopt.storage.workspace import Workspace, workspace
from onnxopt.storage.writer import PROTOBUF_LIMIT, Serialized, write_pieces


class Staged:
    """A staged model waits in a hidden folder beside `output` to be checked and committed."""

    def __init__(self, space: Workspace, output: Path, model: Serialized, origin: Origin) -> None:
        self.path = space.folder / output.name
        self.data: Path | None = None
        self.size = 0
        self._space, self._output, self._model, self._origin = space, output, model, origin
        self._usual = output.with_name(f"{output.name}.data")

    def write(self, external: bool) -> None:
        pieces = self._model.embedded()
        if text_format := text.format_of(self._output):
            if wire.size_of(pieces) > PROTOBUF_LIMIT:
                raise OutputError(
                    f"{self._output}: too large for the {text_format} format; write a .onnx file"
                )
            pieces = [text.as_text(self._model.to_proto(), self._output, text_format)]
        elif external or wire.size_of(pieces) > PROTOBUF_LIMIT:
            pieces, data = self._model.external(self._usual.name)
            if data:
                self.data = self.path.with_name(self._usual.name)
                write_pieces(self.data, data)
                self.size = wire.size_of(data)
        write_pieces(self.path, pieces)
        self.size += wire.size_of(pieces)

    def commit(self) -> None:
        """Replace the output. The one rename of the model's file switches from old to new."""
        with self._space.output_lock() as locked:
            self._space.take_over_killed_runs()
            self._remove_unused_data(locked)
            self._space.record([_identity(path) for path in self._data_of_output()])
            try:
                if self.data is None:
                    check_unchanged(self._origin)
                    self._space.install(self.path, self._output)
                else:
                    self._install_with_data(self.data)
                # Without a lock, another run might yet remove what it saw under the usual name.
                if locked and self.data is not None and self.data != self._usual:
                    with suppress(OSError):  # the output is whole by now; the rest is tidying
                        self._move_data_to_usual_name(self.data)
                self._model.committed = InputFile(self._output)
            finally:
                if self._remove_unused_data(locked):
                    self._space.forget()

    def _install_with_data(self, data: Path) -> None:
        """Install the model with its data under a free name, since the old model needs its own."""
        numbered = (self._usual.with_suffix(f".{n}.data") for n in itertools.count(1))
        target = next(filter(self._claim, itertools.chain([self._usual], numbered)))
        model = self.path
        if target != self._usual:
            model = self.path.with_name(f"{self.path.name}.new")
            write_pieces(model, self._model.external(target.name)[0])
        check_unchanged(self._origin)
        self._install_pair(model, data, target)

    def _move_data_to_usual_name(self, data: Path) -> None:
        """Move the data to `OUT.data` by copying it, since onnx.load refuses hard links."""
        self._remove_unused_data(locked=True)
        if self._claim(self._usual):
            copy = shutil.copyfile(data, self.path.with_name(self._usual.name))
            self._install_pair(self.path, copy, self._usual)

    def _claim(self, path: Path) -> bool:
        """Reserve a name with an empty file, which needs neither locks nor links."""
        if os.path.lexists(path):
            return False
        self._space.record([_claim_entry(path)])  # in case of a kill before the next record
        try:
            path.touch(exist_ok=False)
        except FileExistsError:
            return False
        self._space.record([_identity(path)])
        return True

    def _install_pair(self, model: Path, data: Path, target: Path) -> None:
        self._space.record([_identity(data)])
        size = model.stat().st_size + data.stat().st_size
        self._space.install(data, target)
        self._space.install(model, self._output)
        self.data, self.size = target, size

    def _data_named_files(self) -> list[Path]:
        """Return the files beside the output that have a name which we give to its data."""
        folder = self._output.parent
        paths = (folder / name for name in os.listdir(folder) if is_data_of(self._output, name))
        return [path for path in paths if path.is_file()]

    def _data_of_output(self) -> list[Path]:
        """Return the data files that the present output uses, if they have one of our names."""
        paths = self._data_named_files()
        used = set(map(os.path.normpath, data_files(self._output) if paths else ()))
        return [path for path in paths if path.name in used]

    def _remove_unused_data(self, locked: bool) -> bool:
        """Remove the journal's data files that no model uses, and return whether that worked.

        Their use is read from the disk, so this is safe wherever a commit was cut short.
        """
        try:
            journal = self._space.entries()
            ours = [
                path
                for path in self._data_named_files()
                if _identity(path) in journal
                or (locked and _claim_entry(path) in journal and not path.stat().st_size)
            ]
            for path in self._unused(ours):
                path.unlink(missing_ok=True)
        except (OSError, InputError):
            return False
        return True

    def _unused(self, paths: list[Path]) -> list[Path]:
        """Return the paths that no model uses. An unreadable output raises InputError."""
        output = self._output
        used = set()
        if paths and output.exists():
            used = {file.path for file in read_skeleton(output, Vault())[1]}
        if used.issuperset(path.resolve() for path in paths):
            return []
        # A copy that was made as a backup still reads the original's data file.
        others = (*possible_readers(paths), self._origin.path)
        return unused_data(paths, [x for x in others if x and not _is_replaced(x, output)], used)


def _identity(path: Path) -> str:
    """Return a file's entry in a journal, which no later file of the same name shares."""
    return str(stamp(path.stat()))


def _claim_entry(path: Path) -> str:
    return f"claim {path.name}"


def _is_replaced(model: Path, output: Path) -> bool:
    """Return whether a commit to `output` replaces this model, or the file that it links to."""
    return entry_of(output) in (entry_of(model), Path(os.path.realpath(model)))


@contextmanager
def stage(model: Serialized, output: Path, origin: Origin, external: bool) -> Iterator[Staged]:
    """Write the model aside. Unless it is committed inside the block, nothing has changed after."""
    named = {entry_of(origin.path.parent / name) for name in origin.data_files if origin.path}
    if entry_of(output) in named | {file.path for file in origin.data_files.values()}:
        raise InputError(f"{output} holds the input's weights; choose another name for the output")
    with workspace(output) as space:
        staged = Staged(space, output, model, origin)
        staged.write(external)
        yield staged
