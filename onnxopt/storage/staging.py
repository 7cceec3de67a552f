"""Put a model in place so that, at every moment, the output path holds one that is whole."""

import itertools
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from onnxopt.errors import InputError, OutputError
from onnxopt.ir.payload import Vault
from onnxopt.storage import formats, wire
from onnxopt.storage.reader import Origin, read_skeleton
from onnxopt.storage.writer import PROTOBUF_LIMIT, Serialized, write_pieces

# A rename would replace the link to a stream, or the file that the shell has opened for it.
_STREAM = r"/dev/(std(in|out|err)|fd/\d+)|/proc/[^/]+/fd/\d+"


def check_model_destination(
    name: str | os.PathLike[str], external_data: bool | None, read: Iterable[Path]
) -> Path:
    """`read` are the run's other files. Of all that it reads, only the model may be replaced."""
    output = check_destination(name)
    if external_data and (text := formats.output_format(output)):
        raise InputError(f"{output}: the {text} format is written without external data")
    if output.suffix.lower() == ".ort":
        raise InputError(f"{output}: onnxruntime would take it for its own format; name it .onnx")
    for other in read:
        if os.path.realpath(output) == os.path.realpath(other):
            raise InputError(f"{output}: the model would overwrite {other}")
    return output


def check_destination(name: str | os.PathLike[str]) -> Path:
    """Refuse early what could never be written."""
    if not isinstance(name, str | os.PathLike):
        raise InputError(f"the output must be a path, not a {type(name).__name__}")
    output = Path(name)
    try:
        if os.fspath(name) == "-" or re.fullmatch(_STREAM, os.path.abspath(output)):
            raise InputError(f"{name}: this cannot be written to a stream; give a file name")
        if os.fspath(name).endswith(("/", os.sep)):
            raise InputError(f"{name}: a folder; give the output's file name")
        if not output.name.isprintable():
            raise InputError(f"{output}: the file name must be valid, printable text")
        if not output.parent.is_dir():
            raise InputError(f"{output}: the folder {output.parent} does not exist")
        if output.exists() and not output.is_file():
            raise InputError(f"{output}: not a regular file; give the output's file name")
    except OSError as error:
        raise InputError(f"{output}: {error.strerror}") from None
    return output


class Staged:
    """A model written in a hidden folder beside `output`, to be checked and then committed."""

    def __init__(self, folder: Path, output: Path, model: Serialized, origin: Origin) -> None:
        self.path = folder / output.name
        self.data: Path | None = None
        self.size = 0
        self._output, self._model, self._origin = output, model, origin

    def write(self, external: bool) -> None:
        pieces = self._model.embedded()
        if text := formats.output_format(self._output):
            if wire.size_of(pieces) > PROTOBUF_LIMIT:
                raise OutputError(
                    f"{self._output}: too large for the {text} format; write a .onnx file"
                )
            pieces = [formats.as_text(self._model.to_proto(), text)]
        elif external or wire.size_of(pieces) > PROTOBUF_LIMIT:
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
        output, source = self._output, self._origin.path
        if not any(is_data_of(output, name) for name in os.listdir(output.parent)):
            return []
        old = {name: path for name, path in data_files(output).items() if is_data_of(output, name)}
        # A copy that was made as a backup still reads the original's data file.
        others = [path for path in output.parent.glob("*.onnx*") if path.suffix != ".data"]
        others = [path for path in (*others, source) if path and not _is_replaced(path, output)]
        needed = {file for path in others for file in data_files(path).values()}
        return [output.with_name(name) for name, path in old.items() if path not in needed]


def is_data_of(output: Path, name: str) -> bool:
    """Whether that is one of the names that we give to the data of `output`."""
    return re.fullmatch(re.escape(output.name) + r"(\.\d+)?\.data", name) is not None


def data_files(model: Path) -> dict[str, Path]:
    """By location; none if the file is no model that can be read."""
    try:
        files = read_skeleton(model, Vault())[1].data_files
    except InputError:
        return {}
    return {location: file.path for location, file in files.items()}


def _is_replaced(model: Path, output: Path) -> bool:
    return _entry(output) in (_entry(model), Path(os.path.realpath(model)))


@contextmanager
def stage(model: Serialized, output: Path, origin: Origin, external: bool) -> Iterator[Staged]:
    """Write the model aside. Unless it is committed inside the block, nothing has changed after."""
    given = {_entry(origin.path.parent / name) for name in origin.data_files if origin.path}
    if _entry(output) in given | {file.path for file in origin.data_files.values()}:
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
