"""Reads inputs from NumPy files, and writes outputs to them. Nothing is ever unpickled.

In an .npz file, a sequence `y` is the arrays `y[0]`, `y[1]` and so on, or one array whose rows are
its items. A map is an array of records with the fields `key` and `value`. An empty optional is
left out.
"""

import math
import re
import zipfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from opgraft.errors import FileError, OpgraftError
from opgraft.operators.base.arrays import Array, widened
from opgraft.support import files

_VERSION = 1
_COMMENT = b"opgraft values %d" % _VERSION
_FIELDS = ("key", "value")
_ITEM = re.compile(r"(.*)\[([0-9]{1,9})\]", re.DOTALL)


def _records(keys: list[Any], values: list[Any]) -> Array:
    return np.asarray(np.rec.fromarrays([keys, values], formats=None, names=_FIELDS))


def _array(value: Any) -> Array:
    if isinstance(value, dict):
        return _records(list(value), list(value.values()))
    if not isinstance(value, np.ndarray):
        raise FileError(
            f"an .npz file cannot hold a {type(value).__name__}; run the model with opgraft.load"
        )
    # The format stores text only as fixed-width strings.
    return value.astype(str) if value.dtype == object else widened(value)


def _entries(name: str, value: Any) -> Iterator[tuple[str, Array]]:
    if not isinstance(value, list):
        yield name, _array(value)
    elif not value:
        yield name, np.empty(0)
    elif all(isinstance(item, dict) and len(item) == len(value[0]) for item in value):
        # A classifier gives one map per row, of which there may be millions.
        yield name, _records([list(m) for m in value], [list(m.values()) for m in value])
    else:
        yield from ((f"{name}[{index}]", _array(item)) for index, item in enumerate(value))


def _value(array: Array) -> Any:
    if array.dtype.names != _FIELDS or not array.ndim:
        return array
    return dict(array.tolist()) if array.ndim == 1 else [_value(row) for row in array]


def owner(key: str, names: Collection[str]) -> str | None:
    """Return the input or output that a stored array belongs to: `y` for both `y` and `y[0]`."""
    if key in names:
        return key
    return item[1] if (item := _ITEM.fullmatch(key)) and item[1] in names else None


def assemble(arrays: Mapping[str, Array], names: Collection[str], path: Path) -> dict[str, Any]:
    """Rebuild the sequences and maps among the inputs with these names."""
    values: dict[str, Any] = {}
    sequences: dict[str, dict[int, Any]] = {}
    for key, array in arrays.items():
        if key not in names and (item := _ITEM.fullmatch(key)) and item[1] in names:
            sequences.setdefault(item[1], {})[int(item[2])] = _value(array)
        else:
            values[key] = _value(array)
    for name, items in sequences.items():
        if name in values or max(items) >= len(items):
            raise FileError(
                f"{path} does not hold the sequence {name!r} in order; save its items as "
                f"{name}[0], {name}[1] and so on, with no gap and nothing called {name!r}"
            )
        values[name] = [items[index] for index in range(len(items))]
    return values


def _pickled(label: str) -> FileError:
    return FileError(
        f"{label} holds pickled Python objects, which could run code and are never loaded; save "
        "plain arrays with np.savez, each under the name of its tensor. Save text as "
        "array.astype(str), and the items of a sequence x under the names x[0], x[1] and so on"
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


def _read_archive(path: Path) -> Iterator[tuple[str, Array]]:
    with zipfile.ZipFile(path) as archive:
        version = re.match(rb"opgraft values ([0-9]{1,9})\b", archive.comment)
        if version and int(version[1]) > _VERSION:
            raise FileError(f"{path} was written by a later release; upgrade opgraft")
        for entry in archive.infolist():
            if entry.filename.endswith(".pkl"):
                raise _pickled(str(path))
            if not (entry.is_dir() or entry.filename.startswith("__MACOSX/")):
                key = entry.filename.removesuffix(".npy")
                with archive.open(entry) as member:
                    yield key, _read_array(member, entry.file_size, f"{key!r} in {path}")


def read_arrays(path: files.PathLike, name: str | None = None) -> dict[str, Array]:
    """Read an .npz file, or an .npy file as the input `name`."""
    path = files.check_readable(path, "input file")
    try:
        with path.open("rb") as file:
            start = file.peek()
            if start.startswith(npy.MAGIC_PREFIX):
                return {name or path.stem: _read_array(file, path.stat().st_size, str(path))}
        if start.startswith(b"PK"):
            return dict(_read_archive(path))
    except OpgraftError:
        raise
    except MemoryError:
        raise FileError(f"{path} does not fit in memory; split it into smaller files") from None
    except Exception as error:  # zipfile, zlib and NumPy's parser each raise other types
        raise FileError(
            f"{path} is a truncated or damaged NumPy file ({error}); write it again"
        ) from error
    if start.startswith(b"\x80"):
        raise _pickled(str(path))
    raise FileError(
        f"{path} is not a NumPy file; write one with np.savez, and give each array the name of its "
        "tensor"
    )


def write_arrays(path: files.PathLike, arrays: Mapping[str, Any], note: bytes = b"") -> None:
    """Write an .npz file. np.savez would take an output named `file` for its own argument."""
    with files.writing(path) as (file,), zipfile.ZipFile(file, "w") as archive:
        plain = all(isinstance(value, np.ndarray) for value in arrays.values())
        archive.comment = note if plain else b"\n".join([_COMMENT, note]).strip()
        for name, value in arrays.items():
            for key, array in () if value is None else _entries(name, value):
                if key != name and key in arrays:
                    raise FileError(
                        f"an .npz file cannot hold both the sequence {name!r} and {key!r}; rename "
                        "one of these outputs"
                    )
                with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                    npy.write_array(member, array, allow_pickle=False)
