"""A timing cache file that several builds may share at once."""

from pathlib import Path
from typing import Any

from opgraft import files, protection
from opgraft.errors import FileError


def _read(config: Any, path: Path) -> Any:
    with files.explaining_write_errors(path):
        data = path.read_bytes() if path.exists() else b""
    return config.create_timing_cache(data)


def _unusable(path: Path) -> FileError:
    return FileError(
        f"{path} is not a timing cache for this TensorRT version and GPU; delete it or name another"
    )


def attach(config: Any, path: Path) -> Any:
    """Give the configuration the cache, and return it. Writes are atomic, so this takes no lock."""
    files.check_writable(path)
    cache = _read(config, path)
    if cache is None or not config.set_timing_cache(cache, False):
        raise _unusable(path)
    return cache


def save(config: Any, path: Path) -> None:
    """Merge this build's timings with what other builds have written meanwhile."""
    folder = protection.real_path(path).parent
    with files.explaining_write_errors(path):
        folder.mkdir(parents=True, exist_ok=True)
    with files.locked(folder):
        merged = _read(config, path)
        if merged is None or not merged.combine(config.get_timing_cache(), False):
            raise _unusable(path)
        files.write_bytes(path, memoryview(merged.serialize()))
