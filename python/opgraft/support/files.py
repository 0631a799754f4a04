"""Reading files with clear errors, and writing them whole or not at all.

No output replaces an input: a `job` remembers every file that `check_readable` passes, and
`writing` refuses them all. So a writer never lists its inputs, and cannot leave one out.
"""

import codecs
import contextlib
import contextvars
import errno
import fcntl
import io
import os
import secrets
import shutil
import stat
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, Self

from opgraft.errors import ArgumentError, FileError, MissingFileError

PathLike = str | os.PathLike[str]
Stamps = dict[str, tuple[int, int]]  # the size and the time of change, by absolute path

LOCK_TIMEOUT_SECONDS = 600
_LFS_POINTER = b"version https://git-lfs"
_MAX_OPEN_FILES = 32

_held: contextvars.ContextVar[tuple[object, ...]] = contextvars.ContextVar("held", default=())


def real_path(path: Path) -> Path:
    """Unlike `Path.resolve`, this leaves a loop of links for the next system call to report."""
    return Path(os.path.realpath(path))


def identity(path: Path) -> tuple[int, int] | None:
    """Return the device and inode, which all links to a file share, or None for no file."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def same_file(a: Path, b: Path) -> bool:
    return real_path(a) == real_path(b) or identity(a) == (identity(b) or ())


class _Job:
    def __init__(self) -> None:
        self.written: set[Path] = set()
        self.searches: list[Callable[[], Iterable[Path]]] = []
        self._inputs: dict[Path | tuple[int, int] | None, Path] = {}

    def add(self, path: Path) -> None:
        if (real := real_path(path)) not in self.written:
            self._inputs.setdefault(real, path)
            self._inputs[identity(path) or real] = path

    def input_at(self, path: Path) -> Path | None:
        if (found := identity(path)) is None:
            return None
        while self.searches:
            for referred in self.searches.pop()():
                self.add(referred)
        # Compare again, because the inode of a deleted file is soon reused.
        candidates = self._inputs.get(real_path(path)), self._inputs.get(found)
        return next((known for known in candidates if known and same_file(known, path)), None)


_current: contextvars.ContextVar[_Job | None] = contextvars.ContextVar("job", default=None)


@contextlib.contextmanager
def job() -> Iterator[None]:
    """Forbid overwriting any file that is read inside. A nested job is part of the outer one."""
    token = _current.set(_current.get() or _Job())
    try:
        yield
    finally:
        _current.reset(token)


def protect(*paths: str | os.PathLike[str]) -> None:
    """Count files among the job's inputs although it may never open them."""
    if current := _current.get():
        for path in paths:
            current.add(Path(path))


def protect_found(search: Callable[[], Iterable[Path]]) -> None:
    """Protect files that are costly to list. `search` runs only if a file is to be replaced."""
    if current := _current.get():
        current.searches.append(search)


def _nearest_folder(path: Path) -> Path:
    return next(parent for parent in path.parents if parent.exists())


def _wait_for_lock(descriptor: int, folder: Path) -> None:
    deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        try:
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.01)
    raise FileError(f"another program keeps {folder} locked; end it, or choose another folder")


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Lock a folder against other commands. No lock file is needed or left behind."""
    with contextlib.ExitStack() as stack:
        if (key := identity(folder)) not in _held.get():
            # Some cluster file systems have no locks, and must still be written to.
            with contextlib.suppress(OSError):
                descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
                stack.callback(os.close, descriptor)
                _wait_for_lock(descriptor, folder)
                # Closing is not enough if a forked child has the descriptor too.
                stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
            stack.callback(_held.reset, _held.set((*_held.get(), key)))
        yield


class PendingFile:
    """A file that gets its name, and its folder, only when it is complete."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._temporary = _nearest_folder(path) / f".opgraft-{secrets.token_hex(8)}.tmp"
        try:
            # A file with no name leaves nothing behind if the process is killed.
            descriptor = os.open(self._temporary.parent, os.O_TMPFILE | os.O_RDWR, 0o666)
        except OSError:
            descriptor = os.open(self._temporary, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o666)
        self.file = os.fdopen(descriptor, "w+b")

    def sync(self) -> None:
        """Write the file to disk, with the permissions of the file that it will replace."""
        if not self.file.closed:
            self.file.flush()
            with contextlib.suppress(OSError):
                os.fchmod(self.file.fileno(), stat.S_IMODE(self.path.stat().st_mode))
            os.fsync(self.file.fileno())

    def close(self) -> None:
        """Keep the file under its temporary name, which frees its descriptor."""
        if not self.file.closed:
            if not self._temporary.exists():
                # Passing a directory descriptor is what makes Python follow the link in /proc.
                number = self.file.fileno()
                os.link(f"/proc/self/fd/{number}", self._temporary, src_dir_fd=number)
            self.file.close()

    def rename(self) -> None:
        if self._temporary.exists():
            self._temporary.replace(self.path)
        if current := _current.get():
            current.written.add(real_path(self.path))  # which is no input, even if it is read back

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(OSError):
            self.file.close()
        self._temporary.unlink(missing_ok=True)


def _commit(pending: Sequence[PendingFile]) -> None:
    """Rename the files in order. Every step that a full disk can stop comes before that."""
    for file in pending:
        file.sync()
    for file in pending:
        file.path.parent.mkdir(parents=True, exist_ok=True)
    with locked(pending[-1].path.parent) if len(pending) > 1 else contextlib.nullcontext():
        for file in pending:
            file.close()
        try:
            for file in pending:
                file.rename()
        except (KeyboardInterrupt, SystemExit):
            # Files that belong together must not be left half old and half new.
            for file in pending:
                file.rename()
            raise


def as_path(path: object, what: str) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"the {what} must be given as a path, got {type(path).__name__}")
    return Path(path)


def check_readable(path: PathLike, what: str) -> Path:
    """Return the path of a regular file that is neither empty nor a Git LFS pointer.

    From then on it is an input of the current job, which may not replace it.
    """
    path = as_path(path, what)
    try:
        # Checked before opening, since opening a pipe would wait for a writer.
        if not stat.S_ISREG(path.stat().st_mode):
            kind = "a folder" if path.is_dir() else "not a regular file"
            raise FileError(f"{path} is {kind}; give the path of the {what} itself")
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
    except FileNotFoundError:
        raise MissingFileError(f"the {what} {path} does not exist; check the path") from None
    except OSError as error:
        raise FileError(f"cannot read the {what} {path}: {error.strerror}") from error
    if not start:
        raise FileError(f"the {what} {path} is empty; write or copy it again")
    if start == _LFS_POINTER:
        raise FileError(f"{path} is a Git LFS pointer, not the {what}; run `git lfs pull`")
    protect(path)
    return path


def read_text(path: PathLike, what: str) -> str:
    """Read a text file in UTF-8, or in UTF-16 with a byte-order mark, as Windows saves it."""
    data = check_readable(path, what).read_bytes()
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    with contextlib.suppress(UnicodeDecodeError):
        # UTF-16 without the mark, and UTF-32, can decode to text that is full of zeros.
        if "\0" not in (text := data.decode("utf-16" if is_utf16 else "utf-8-sig")):
            return text
    raise FileError(f"the {what} {path} is not text in UTF-8; save it again in that encoding")


def check_all_readable(paths: PathLike | Iterable[PathLike], what: str) -> list[Path]:
    listed = [paths] if isinstance(paths, str | os.PathLike) else paths
    return [check_readable(path, what) for path in listed]


@contextlib.contextmanager
def explaining_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "free some space" if full else "choose a place that you can write to"
        raise FileError(f"cannot write {path}: {error.strerror or error}; {remedy}") from error


def check_place(path: Path) -> None:
    """Refuse a destination that cannot be written, whether or not it is an input."""
    with explaining_write_errors(path):
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            if not stat.S_ISREG(path.stat().st_mode):
                raise FileError(
                    f"cannot write {path}: it is a folder or a device; give a file name"
                )
            # The permission bits count too, because root is allowed to write to any file.
            if not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK)):
                raise FileError(
                    f"cannot write {path}: it is write-protected; choose another output, or allow "
                    "it with `chmod u+w`"
                )
        folder = _nearest_folder(real_path(path))
        if not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
            raise PermissionError(errno.EACCES, f"{folder} is not a writable folder")


def check_writable(path: PathLike, *sources: PathLike) -> None:
    """Refuse a destination that cannot be written, or is an input of the job or one of `sources`.

    Call this before a long job, so that it does not fail at its end.
    """
    path = as_path(path, "output")
    # Resolved, since a path through a missing folder and back out of it still names a file.
    real = real_path(path)
    named = (Path(source) for source in sources if same_file(real, Path(source)))
    current = _current.get()
    if source := next(named, None) or (current and current.input_at(real)):
        alias = "" if path == source else f" ({source})"
        raise ArgumentError(
            f"this would replace an input, or a file that an input refers to: {path}{alias} is "
            "also an input and would be lost; choose another output"
        )
    check_place(path if os.path.lexists(path) or not real.exists() else real)


def check_outputs(*paths: PathLike) -> None:
    """Check the destinations of one job, which must also differ from each other."""
    seen: dict[Path, PathLike] = {}
    for path in paths:
        check_writable(path)
        if (real := real_path(Path(path))) in seen:
            raise ArgumentError(
                f"the outputs {seen[real]} and {path} are the same file; give each its own name"
            )
        seen[real] = path


@contextlib.contextmanager
def writing(*paths: PathLike) -> Iterator[list[BinaryIO]]:
    """Open files that replace `paths`, in order, once all of them are safely on disk."""
    check_outputs(*paths)
    with explaining_write_errors(Path(paths[0])), contextlib.ExitStack() as stack:
        targets = [real_path(Path(path)) for path in paths]
        pending = [stack.enter_context(PendingFile(path)) for path in targets]
        yield [each.file for each in pending]
        _commit(pending)


def write_bytes(path: PathLike, data: bytes | memoryview) -> None:
    with writing(path) as (file,):
        file.write(data)


def write_together(contents: Mapping[Path, bytes | Path]) -> None:
    """Write any number of files as `writing` does, each from bytes or as a copy of another."""
    check_outputs(*contents)
    _write_all({real_path(path): content for path, content in contents.items()})


def replace_input(path: Path, data: bytes, kept: Path) -> None:
    """The one way to write over an input: its bytes go to the new file `kept` first.

    If `path` is a symbolic link, the link is replaced and its target stays as it is.
    """
    check_place(path)
    check_writable(kept)
    with locked(path.parent):
        if os.path.lexists(kept):
            raise FileError(f"another command has just written {kept}; run this one again")
        entry = real_path(path.parent) / path.name
        _write_all({real_path(kept): path, entry: data}, like=path)


def _write_all(contents: Mapping[Path, bytes | Path], like: Path | None = None) -> None:
    """New files take the permissions of `like`."""
    pending: list[PendingFile] = []
    with contextlib.ExitStack() as stack:
        for path, content in contents.items():
            with explaining_write_errors(path):
                pending.append(new := stack.enter_context(PendingFile(path)))
                if like:
                    os.fchmod(new.file.fileno(), stat.S_IMODE(like.stat().st_mode))
                with io.BytesIO(content) if isinstance(content, bytes) else content.open("rb") as f:
                    shutil.copyfileobj(f, new.file)
                if len(pending) > _MAX_OPEN_FILES:
                    new.sync()
                    new.close()
        if pending:
            with explaining_write_errors(pending[-1].path):
                _commit(pending)


def relative_to_file(source: Path | None, other: Path) -> str | None:
    """Return how `other` names `source`, so that the two can be moved together."""
    if source is None:
        return None
    return os.path.relpath(source.parent.resolve() / source.name, other.resolve().parent)


def stamps(paths: Iterable[PathLike]) -> Stamps:
    found = {os.path.realpath(path): Path(path).stat() for path in paths if Path(path).exists()}
    return {path: (status.st_size, status.st_mtime_ns) for path, status in found.items()}


def check_unchanged(earlier: Stamps) -> None:
    for path, stamp in earlier.items():
        if stamp not in stamps([path]).values():
            raise FileError(
                f"{path} has changed or gone since the model was loaded, and this copy of the "
                "model needs it; call opgraft.load in this process"
            )


def cache_folder(*names: str) -> Path | None:
    """Return a folder in the user's cache, or None where nothing can be written."""
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    try:
        folder = Path(home, "opgraft", *names).expanduser()
        folder.mkdir(0o700, parents=True, exist_ok=True)  # an engine holds the model's weights
    except (OSError, RuntimeError):
        return None
    return folder if os.access(folder, os.W_OK) else None
