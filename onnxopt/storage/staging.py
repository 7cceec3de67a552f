"""Put a model in place so that, at every moment, the output path holds one that is whole."""

import itertools
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from onnxopt.errors import InputError, OutputError
from onnxopt.ir.payload import Vault
from onnxopt.storage import wire
from onnxopt.storage.reader import Origin, read_skeleton
from onnxopt.storage.writer import PROTOBUF_LIMIT, Serialized, write_pieces


def check_destination(output: Path) -> None:
    """Refuse early what could never be written."""
    try:
        if not output.parent.is_dir():
            raise InputError(f"{output}: the folder {output.parent} does not exist")
        if output.exists() and not output.is_file():
            raise InputError(f"{output}: not a regular file; give the output's file name")
    except OSError as error:
        raise InputError(f"{output}: {error.strerror}") from None


class Staged:
    """A model written in a hidden folder beside `output`, to be checked and then committed."""

    def __init__(self, folder: Path, output: Path, model: Serialized, origin: Origin) -> None:
        self.path = folder / output.name
        self.data: Path | None = None
        self.size = 0
        self._output, self._model, self._origin = output, model, origin

    def write(self, external: bool) -> None:
        pieces = self._model.embedded()
        if external or wire.size_of(pieces) > PROTOBUF_LIMIT:
            names = (f"{self._output.name}.{n}.data" for n in itertools.count(1))
            name = next(filter(self._is_free, itertools.chain([self._usual_name], names)))
            pieces, data = self._model.external(name)
            if data:
                self.data = self.path.with_name(name)
                write_pieces(self.data, data)
                self.size = wire.size_of(data)
        write_pieces(self.path, pieces)
        self.size += wire.size_of(pieces)

    def commit(self) -> None:
        """Two renames are not atomic, so new data goes under a free name until it is in use."""
        replaced = self._replaced_data()
        if self.data is not None:
            self.data = self._install(self.data, self._output.with_name(self.data.name))
        self._install(self.path, self._output)
        with suppress(OSError):  # the output is whole by now; the rest is tidying
            for path in replaced:
                path.unlink()
            if self.data is not None and self._is_free(self._usual_name):
                self._rename_data(self.data)

    @property
    def _usual_name(self) -> str:
        return f"{self._output.name}.data"

    def _is_free(self, name: str) -> bool:
        return not os.path.lexists(self._output.with_name(name))

    def _rename_data(self, data: Path) -> None:
        """Move the data to its usual name, so that a rerun gives the same files."""
        usual = data.with_name(self._usual_name)
        pieces = self._model.external(usual.name)[0]
        write_pieces(self.path, pieces)
        os.link(data, usual)
        self.size += wire.size_of(pieces) - self._output.stat().st_size
        self._install(self.path, self._output)
        data.unlink()
        self.data = usual

    def _install(self, staged: Path, target: Path) -> Path:
        if self._output.exists():
            # Without this, a power cut could leave the new name on blocks never written. A new
            # output has no earlier content to lose, and is spared the wait.
            with staged.open("rb+") as file:
                os.fsync(file.fileno())
            if not self._output.is_symlink():
                shutil.copymode(self._output, staged)
        return staged.replace(target)

    def _replaced_data(self) -> list[Path]:
        """The data files that belong to the old output, and to no model that we know of."""
        output = self._output
        ours = re.compile(re.escape(output.name) + r"(\.\d+)?\.data")
        if not output.exists() or not any(map(ours.fullmatch, os.listdir(output.parent))):
            return []
        try:
            old = read_skeleton(output, Vault())[1].data_files
        except InputError:
            return []
        needed = set() if self._replaces_input() else _data_paths(self._origin)
        return [
            output.with_name(location)
            for location, file in old.items()
            if ours.fullmatch(location) and file.path not in needed
        ]

    def _replaces_input(self) -> bool:
        source = self._origin.path
        return source is not None and _entry(self._output) in (_entry(source), source.resolve())


@contextmanager
def stage(model: Serialized, output: Path, origin: Origin, external: bool) -> Iterator[Staged]:
    """Write the model aside. Unless it is committed inside the block, nothing has changed after."""
    given = {_entry(origin.path.parent / name) for name in origin.data_files if origin.path}
    if _entry(output) in given | _data_paths(origin):
        raise InputError(f"{output} holds the input's weights; choose another name for the output")
    try:
        with tempfile.TemporaryDirectory(prefix=".onnxopt-", dir=output.parent) as folder:
            staged = Staged(Path(folder), output, model, origin)
            staged.write(external)
            yield staged
    except OSError as error:
        raise OutputError(f"cannot write {output}: {error.strerror}") from None


def _entry(path: Path) -> Path:
    """The directory entry that a rename onto `path` replaces: a link itself, not its target."""
    return path.parent.resolve() / path.name


def _data_paths(origin: Origin) -> set[Path]:
    return {file.path for file in origin.data_files.values()}
