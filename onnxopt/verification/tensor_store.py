"""Feeds and results wait in a temporary file, so that only those in use take memory."""

import os
import pickle
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from typing import IO, Any

from onnxopt.common.errors import OutputError
from onnxopt.common.units import MIB

_MOST_HELD = 8 * MIB


class StoredTensors(Mapping[str, Any]):
    """This mapping reads a tensor from the store each time that it is looked up."""

    def __init__(self, readers: Mapping[str, Callable[[], Any]]) -> None:
        self._readers = dict(readers)

    def __getitem__(self, name: str) -> Any:
        return self._readers[name]()

    def __delitem__(self, name: str) -> None:
        del self._readers[name]

    def __contains__(self, name: object) -> bool:
        return name in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)


class TensorStore:
    def __init__(self) -> None:
        self._held = 0

    def put(self, tensors: Mapping[str, Any]) -> StoredTensors:
        """Store the tensors. Raise OutputError if the temporary folder has no room."""
        try:
            return StoredTensors({name: self._stored(content) for name, content in tensors.items()})
        except OSError as error:
            raise OutputError(
                f"the check cannot keep its tensors in {tempfile.gettempdir()}: {error.strerror}; "
                "TMPDIR chooses another folder"
            ) from None

    def _stored(self, content: Any) -> Callable[[], Any]:
        if self._held + (size := size_of(content)) <= _MOST_HELD:
            self._held += size
            return lambda: content
        start = self._file.seek(0, os.SEEK_END)
        pickle.dump(content, self._file, pickle.HIGHEST_PROTOCOL)
        self._file.flush()
        return partial(self._read, start)

    def _read(self, start: int) -> Any:
        self._file.seek(start)
        return pickle.load(self._file)

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file


def size_of(content: Any) -> int:
    """Return the bytes of the arrays in a tensor or a sequence."""
    return (
        sum(map(size_of, content)) if isinstance(content, list) else getattr(content, "nbytes", 0)
    )
