"""Finds the input files that a user names, and groups them into runs."""

import contextlib
import os
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from opgraft.errors import ArgumentError, FileError, choices
from opgraft.inputs.files.arrays import owner, read_arrays
from opgraft.inputs.images import decoding
from opgraft.operators.base.arrays import Array
from opgraft.support import files

Part = tuple[str | None, Path]  # a file, and the input that the user gave it to

_ARRAY_SUFFIXES = (".npz", ".npy")


def is_image(path: Path) -> bool:
    """Judge by the suffix. A file with no known suffix is judged by its first bytes."""
    if path.suffix.lower() in _ARRAY_SUFFIXES:
        return False
    if path.suffix.lower() in decoding.image_suffixes():
        return True
    with contextlib.suppress(FileError), decoding.open_image(path):
        return True
    return False


@dataclass(frozen=True, eq=False)
class Sample:
    """The files that hold the inputs of one run."""

    parts: Sequence[Part]
    name: str  # that of its results, less `.npz`

    @property
    def path(self) -> Path:
        return self.parts[0][1]

    def results_in(self, folder: Path) -> Path:
        return folder / f"{self.name}.npz"


def read_part(part: Part, needed: Sequence[str], known: Sequence[str]) -> dict[str, Array]:
    """A file's one array goes to the input that the user named, or else to the only one."""
    (name, path), likely = part, needed or known
    only = likely[0] if len(likely) == 1 else None
    found = read_arrays(path, name or only)
    owners = {key: owner(key, known) for key in found}
    if name and (own := {key: found[key] for key in found if name in (key, owners[key])}):
        return own
    if len(found) == 1 and (target := name or (None if any(owners.values()) else only)):
        return {target: next(iter(found.values()))}
    if name:
        raise ArgumentError(
            f"{path} holds {len(found)} arrays and none is called {name!r}; save that one alone "
            "with np.save, and give that file"
        )
    if unknown := [key for key in found if not owners[key]]:
        raise ArgumentError(
            f"the model has no input {unknown[0]!r}; {choices(unknown[0], known)}. Save only such "
            "arrays, each under its input's name, or give each to `inputs` as NAME=FILE.npy"
        )
    return found


def _split(argument: str) -> Part:
    # Both names and paths may hold "=", so take the first reading whose file exists.
    readings: list[Part] = [(None, Path(argument))]
    readings += [
        (argument[:i], Path(argument[i + 1 :])) for i, c in enumerate(argument) if c == "="
    ]
    return next((reading for reading in readings if reading[1].exists()), readings[-1])


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def _raise(error: OSError) -> None:
    raise FileError(f"cannot read the folder {error.filename}: {error.strerror}") from error


def _files_below(folder: Path) -> Iterator[Path]:
    """List a folder and its subfolders in order. Each is entered once, since links may loop."""
    entered: set[str] = set()
    for parent, folders, names in os.walk(folder, onerror=_raise, followlinks=True):
        if (real := os.path.realpath(parent)) in entered:
            folders.clear()
            continue
        entered.add(real)
        folders[:] = sorted(name for name in folders if not _is_hidden(name))
        yield from (Path(parent, name) for name in sorted(names) if not _is_hidden(name))


def images_below(folder: Path, also: Collection[str] = ()) -> list[Path]:
    """List the images in a folder and its subfolders, and the files with the suffixes `also`."""
    suffixes = decoding.image_suffixes().union(also)
    return [
        path
        for path in _files_below(folder)
        if path.suffix.lower() in suffixes or (not path.suffix and is_image(path))
    ]


def find_images(path: files.PathLike, video_suffixes: Collection[str] = ()) -> list[Path]:
    """Return the file itself, or the images and such videos in a folder and its subfolders."""
    path = Path(path)
    if found := images_below(path, video_suffixes) if path.is_dir() else [path]:
        return found
    wanted = "images or videos" if video_suffixes else "images"
    raise FileError(f"{path} holds no {wanted}; check the path")


def _contents(folder: Path, expects_images: bool) -> list[Path]:
    arrays = [
        path
        for path in sorted(folder.iterdir())
        if path.suffix.lower() in _ARRAY_SUFFIXES and not (path.is_dir() or _is_hidden(path.name))
    ]
    # If the model takes no images, pictures beside its arrays are probably plots.
    images = images_below(folder) if expects_images or not arrays else []
    if found := arrays + images:
        return found
    raise FileError(f"{folder} holds no .npz or .npy files and no images; check the path")


def _per_run_parts(parts: Sequence[Part], known: Sequence[str]) -> list[Part]:
    """Pick the parts that each give separate runs. The other parts are used in every run."""
    if all(name is None and path.suffix == ".npz" for name, path in parts):
        return list(parts)
    return [
        (name, path)
        for name, path in parts
        if path.is_dir()
        or (name is None and (len(known) == 1 or (is_image(path) and path.stem not in known)))
    ]


def _sample(parts: Sequence[Part], known: Sequence[str], name: str | None = None) -> Sample:
    """Among several files, one that is called after an input is given to it."""
    stems = known if len(parts) > 1 else ()
    named = [
        (given or (path.stem if path.stem in stems and path.suffix != ".npz" else None), path)
        for given, path in parts
    ]
    return Sample(named, name or parts[0][1].stem)


def find_samples(
    arguments: Sequence[str], needed: Sequence[str], known: Sequence[str], expects_images: bool
) -> tuple[list[Sample], bool]:
    """Read each PATH or NAME=PATH. Returns the runs, and whether their results need a folder."""
    parts = [_split(argument) for argument in arguments]
    files.protect(*(path for _, path in parts))
    varying = _per_run_parts(parts, known)
    if len(varying) < 2 and not any(path.is_dir() for _, path in varying):
        return [_sample(sorted(parts, key=lambda part: not is_image(part[1])), known)], False
    if len({name for name, _ in varying}) > 1:
        raise ArgumentError(
            "only one input can come from a folder; save the inputs of each run in one .npz file, "
            "and give the folder of those files"
        )
    found = [
        (name, file, file.relative_to(path) if file is not path else Path(path.name))
        for name, path in varying
        for file in (_contents(path, expects_images) if path.is_dir() else [path])
    ]
    files.protect_found(lambda: (file for _, file, _ in found))
    shared = [part for part in parts if part not in varying]
    stems = {file.stem for _, file, _ in found if file.suffix != ".npz"}
    if len(parts) == 1 and 1 < len(found) == len(stems) and {*needed} <= stems <= {*known}:
        return [_sample([(file.stem, file) for _, file, _ in found], known)], False
    uses = Counter(place.with_suffix("") for _, _, place in found)
    samples = []
    for name, file, place in found:
        # cat.jpg and cat.png must not share their results.
        stem = place.with_suffix("")
        result = place if uses[stem] > 1 and is_image(file) else stem
        samples.append(_sample([(name, file), *shared], known, str(result)))
    return samples, True
