"""Reading inputs from NumPy files, and writing outputs to them. Nothing is ever unpickled."""

import math
import tokenize
import zipfile
import zlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from opgraft import files
from opgraft.errors import ArgumentError, FileError
from opgraft.ops.arrays import Array
from opgraft.runtime import array_layout

_DAMAGE = (
    ValueError,
    EOFError,
    OSError,
    SyntaxError,
    RuntimeError,
    zipfile.BadZipFile,
    zlib.error,
    tokenize.TokenError,
)


def _pickled(label: str) -> FileError:
    return FileError(
        f"{label} holds pickled Python objects, which could run code and are never loaded; save "
        "plain arrays with np.savez(path, name=array), text as array.astype(str), and the items "
        "of a sequence under the names name[0], name[1] and so on"
    )


def _read_array(file: IO[bytes], size: int, label: str) -> Array:
    read_header = (
        npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    )
    shape, _, dtype = read_header(file)
    if dtype.hasobject:
        raise _pickled(label)
    # Checked first, because NumPy allocates whatever the header claims.
    if math.prod(shape) * dtype.itemsize > size:
        raise EOFError("it is shorter than its header says")
    file.seek(0)
    return npy.read_array(file, allow_pickle=False)


def read_arrays(path: files.PathLike, name: str | None = None) -> dict[str, Array]:
    """Read an .npz file, or an .npy file as the input `name`."""
    path = files.check_readable(path, "input file")
    try:
        with path.open("rb") as file:
            start = file.read(len(npy.MAGIC_PREFIX))
            file.seek(0)
            if start == npy.MAGIC_PREFIX:
                return {name or path.stem: _read_array(file, path.stat().st_size, str(path))}
            if start[:1] == b"\x80":
                raise _pickled(str(path))
            if start[:2] != b"PK":
                raise FileError(
                    f"{path} is not a NumPy file; write one with np.savez(path, name=array)"
                )
            arrays = {}
            with zipfile.ZipFile(file) as archive:
                array_layout.check_version(archive.comment, path)
                for entry in archive.infolist():
                    if entry.filename.endswith(".pkl"):
                        raise _pickled(str(path))
                    if entry.is_dir() or entry.filename.startswith("__MACOSX/"):
                        continue
                    key = entry.filename.removesuffix(".npy")
                    with archive.open(entry) as member:
                        arrays[key] = _read_array(member, entry.file_size, f"{key!r} in {path}")
            return arrays
    except MemoryError:
        raise FileError(f"{path} does not fit in memory; split it into smaller files") from None
    except _DAMAGE as error:
        raise FileError(
            f"{path} is a truncated or damaged NumPy file ({error}); write it again"
        ) from error


def write_arrays(path: files.PathLike, arrays: Mapping[str, Any]) -> None:
    """Write an .npz file. np.savez would take an output named `file` for its own argument."""
    with files.writing(path) as (file,), zipfile.ZipFile(file, "w") as archive:
        if not all(isinstance(value, np.ndarray) for value in arrays.values()):
            archive.comment = array_layout.COMMENT
        for name, array in array_layout.flatten(arrays):
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array(member, array, allow_pickle=False)


class InputNames(list[str]):
    """The inputs that a model needs. It also takes the `optional` ones."""

    def __init__(self, needed: Iterable[str], optional: Collection[str] = ()) -> None:
        super().__init__(needed)
        self.optional = optional


def _all_names(input_names: Sequence[str]) -> list[str]:
    return [*input_names, *(input_names.optional if isinstance(input_names, InputNames) else ())]


class Sample:
    """The files that hold the inputs of one run."""

    def __init__(self, parts: Sequence[tuple[str | None, Path]]) -> None:
        self.parts = parts
        self.path = parts[0][1]

    def read(self, input_names: Sequence[str]) -> dict[str, Any]:
        arrays: dict[str, Array] = {}
        known = _all_names(input_names)
        # A lone .npy file, or np.savez's unnamed array, can only mean a model's only input.
        needed = input_names or known
        only = needed[0] if len(needed) == 1 else None
        for name, path in self.parts:
            names_itself = len(self.parts) > 1 and path.stem in known
            found = read_arrays(path, name or (None if names_itself else only))
            if only and list(found) == ["arr_0"]:
                found = {only: found["arr_0"]}
            if name and list(found) != [name]:
                raise ArgumentError(f"{path} names its own arrays; leave out '{name}='")
            if twice := arrays.keys() & found.keys():
                raise ArgumentError(
                    f"input {min(twice)!r} is given twice; for many runs, pass a folder"
                )
            arrays |= found
        return array_layout.assemble(arrays, known, self.path)


def _split(argument: str) -> tuple[str | None, Path]:
    # Both names and paths may hold "=", so take the first reading whose file exists.
    readings: list[tuple[str | None, Path]] = [(None, Path(argument))]
    readings += [
        (argument[:i], Path(argument[i + 1 :])) for i, c in enumerate(argument) if c == "="
    ]
    return next((reading for reading in readings if reading[1].exists()), readings[-1])


def find_samples(arguments: Sequence[str], input_names: Sequence[str]) -> tuple[list[Sample], bool]:
    """Read `--inputs` values. Returns the runs, and whether their outputs go into a folder."""
    parts = [_split(argument) for argument in arguments]
    if not any(path.is_dir() for _, path in parts):
        files.protect(*(path for _, path in parts))
        many = len(parts) > 1 and all(
            name is None and path.suffix == ".npz" for name, path in parts
        )
        return [Sample([part]) for part in parts] if many else [Sample(parts)], many
    if len(parts) > 1:
        raise ArgumentError("give either one folder or files as --inputs")
    folder = parts[0][1]
    found = [
        path
        for path in sorted(folder.iterdir())
        if path.suffix.lower() in (".npz", ".npy") and not path.name.startswith(".")
    ]
    if not found:
        raise FileError(f"{folder} holds no .npz or .npy files; check the path")
    files.protect(*found)
    needed, known = (
        {f"{n}.npy" for n in names} for names in (input_names, _all_names(input_names))
    )
    if len(found) > 1 and needed <= {path.name for path in found} <= known:
        return [Sample([(path.stem, path) for path in found])], False
    return [Sample([(None, path)]) for path in found], True


def read_one_sample(arguments: Sequence[str], input_names: Sequence[str]) -> dict[str, Array]:
    samples, _ = find_samples(arguments, input_names)
    if len(samples) > 1:
        raise ArgumentError(
            f"this command takes the inputs of one run, got {len(samples)} files; name one"
        )
    return samples[0].read(input_names)
