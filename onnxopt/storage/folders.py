"""List the files of a folder of models, and choose where their shared data goes."""

import os
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from onnxopt.common.errors import InputError


@dataclass
class Listing:
    """A listing has the files of a folder, by their paths relative to it."""

    models: list[Path] = field(default_factory=list)
    others: list[Path] = field(default_factory=list)
    skipped: list[Path] = field(default_factory=list)  # hidden folders, such as .git


def is_model(path: Path) -> bool:
    """Return whether a name ends in .onnx. macOS keeps a file's attributes in `._model.onnx`."""
    return path.suffix.lower() == ".onnx" and not path.name.startswith("._")


def list_folder(folder: Path, output: Path | None = None) -> Listing:
    """List all files but those of `output`. Links are followed, for the Hugging Face cache."""
    listing = Listing()
    try:
        for path in _walk(folder, [folder.resolve()], output and output.resolve(), listing.skipped):
            (listing.models if is_model(path) else listing.others).append(path.relative_to(folder))
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}") from None
    listing.skipped = [path.relative_to(folder) for path in listing.skipped]
    if not listing.models:
        raise InputError(f"{folder}: the folder holds no .onnx file")
    return listing


def _walk(
    folder: Path, around: list[Path], output: Path | None, skipped: list[Path]
) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".onnxopt-") or (real := Path(os.path.realpath(path))) == output:
            continue
        if path.is_file():
            yield path
        elif not path.is_dir():
            raise InputError(
                f"{path}: {'not a regular file' if path.exists() else 'a broken link'}"
            )
        elif path.name.startswith(".") or path.name == "__MACOSX":
            skipped.append(path)
        elif any(outer.is_relative_to(real) for outer in around):
            raise InputError(f"{path}: a link to a folder that holds it")
        else:
            yield from _walk(path, [*around, real], output, skipped)


def data_folders(weights: Mapping[Path, Collection[Hashable]], output: Path) -> dict[Path, Path]:
    """Return the folder of each model's data file, given a key for each of its weights.

    Runtimes read data only from a model's own folder or below it, and through no link. So a model
    can share the file of a folder further down, and models in sibling folders share nothing.
    """
    keys = defaultdict[Path, set[Hashable]](set)
    for model, own in weights.items():
        keys[model.parent].update(own)

    def can_serve(below: Path, folder: Path) -> bool:
        """Return whether `below` is in reach of `folder`, with over a tenth of its weights."""
        if not (below.is_relative_to(folder) and str(below).isprintable()):
            return False
        direct = (output / folder).resolve() / below.relative_to(folder)
        is_direct = direct == (output / below).resolve()
        return is_direct and 10 * len(keys[below] & keys[folder]) > len(keys[folder])

    places: dict[Path, Path] = {}
    for folder in sorted(keys, key=lambda path: (-len(path.parts), path)):
        places[folder] = next((x for x in places.values() if can_serve(x, folder)), folder)
    return {model: places[model.parent] for model in weights}


def entry_of(path: Path) -> Path:
    """Return the directory entry that a rename onto `path` replaces: a link, not its target."""
    return path.parent.resolve() / path.name
