"""Write one data file for several models, with each distinct tensor in it once."""

import hashlib
import os
import re
from pathlib import Path

import xxhash

from onnxopt.ir.payload import Bytes, Region
from onnxopt.ir.tensor import Tensor
from onnxopt.ir.tensor_index import TensorIndex
from onnxopt.storage.files import map_file
from onnxopt.storage.writer import Serialized, aligned, write_pieces


def is_shared_data(path: Path) -> bool:
    """Return whether a file is named as `SharedData` names its own."""
    return re.fullmatch(r"weights-[0-9a-f]{16}\.data", path.name) is not None


class SharedData:
    """This file takes one model at a time, which may be written again until it is accepted.

    The file's final name has a digest of its content. So it never replaces another model's data,
    and the same input gives the same name.
    """

    def __init__(self, folder: Path) -> None:
        self.path = folder / f"weights-{os.urandom(8).hex()}.data"
        self.tensors = TensorIndex()  # of the accepted models, which it reads from this file
        self._offsets: dict[Tensor, int] = {}
        self._pending: dict[Tensor, int] = {}
        self._models: list[Path] = []
        self._size = 0

    def write(self, model: Serialized, path: Path) -> int:
        """Write a model in place of the last one that was not accepted.

        Returns how many bytes of this file it uses.
        """
        self._pending, used = {}, dict[int, int]()
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("ab") as file:
            file.truncate(self._size)

            def place(tensor: Tensor) -> int:
                if (twin := self.tensors.find(tensor)) is not None:
                    offset = self._offsets[twin]
                else:
                    end = file.seek(0, os.SEEK_END)
                    file.write(bytes((offset := aligned(end, tensor.nbytes)) - end))
                    file.writelines(tensor.payload.chunks())
                    stored = Region(self, offset, tensor.nbytes)
                    self._pending[Tensor(tensor.dtype, tensor.shape, stored)] = offset
                used[offset] = tensor.nbytes
                return offset

            pieces = model.referring(self.path.relative_to(path.parent).as_posix(), place)
        write_pieces(path, pieces)
        return sum(used.values())

    def accept(self, path: Path) -> None:
        """Keep the model that was written last, and offer its tensors to the next ones."""
        self._offsets |= self._pending
        for tensor in self._pending:
            self.tensors.first_equal(tensor)
        self._size = self.path.stat().st_size
        self._models.append(path)

    def finish(self) -> Path | None:
        """Give the file its name, in the models too. Returns None if no model needs it."""
        if not self._size:
            self.path.unlink(missing_ok=True)
            return None
        os.truncate(self.path, self._size)
        with self.path.open("rb") as file:
            digest = hashlib.file_digest(file, xxhash.xxh3_64)
        named = self.path.with_name(f"weights-{digest.hexdigest()}.data")
        for model in self._models:  # both names have one length, so the protobuf stays valid
            renamed = model.read_bytes().replace(self.path.name.encode(), named.name.encode())
            model.write_bytes(renamed)
        return self.path.rename(named)

    def read(self, offset: int, length: int) -> Bytes:
        with self.path.open("rb") as file:
            file.seek(offset)
            return file.read(length)

    def map(self, offset: int, length: int) -> Bytes:
        with self.path.open("rb") as file:
            return map_file(file, offset, length)
