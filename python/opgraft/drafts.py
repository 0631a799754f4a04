"""Files that appear whole, and together with those that they belong to."""

import contextlib
import contextvars
import fcntl
import os
import secrets
import stat
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from opgraft.errors import FileError
from opgraft.protection import identity, note_written

LOCK_PATIENCE_SECONDS = 600

_held: contextvars.ContextVar[tuple[object, ...]] = contextvars.ContextVar("held", default=())


def nearest_folder(path: Path) -> Path:
    return next(parent for parent in path.parents if parent.exists())


def _wait_for_lock(descriptor: int, folder: Path) -> None:
    deadline = time.monotonic() + LOCK_PATIENCE_SECONDS
    while time.monotonic() < deadline:
        try:
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.01)
    raise FileError(f"another program keeps {folder} locked; end it, or choose another folder")


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Take turns with other commands. The lock is on the folder itself, so it leaves no file."""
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


class Draft:
    """A file that takes its name, and makes its folder, only when it is complete."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._temporary = nearest_folder(path) / f".opgraft-{secrets.token_hex(8)}.tmp"
        try:
            # A file with no name leaves nothing behind if the process is killed.
            descriptor = os.open(self._temporary.parent, os.O_TMPFILE | os.O_RDWR, 0o666)
        except OSError:
            descriptor = os.open(self._temporary, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o666)
        self.file = os.fdopen(descriptor, "w+b")

    def finish(self) -> None:
        if not self.file.closed:
            self.file.flush()
            with contextlib.suppress(OSError):
                os.fchmod(self.file.fileno(), stat.S_IMODE(self.path.stat().st_mode))
            os.fsync(self.file.fileno())

    def set_aside(self) -> None:
        """Give the finished file a hidden name, which frees its descriptor."""
        if not self.file.closed:
            if not self._temporary.exists():
                # Passing a directory descriptor is what makes Python follow the link in /proc.
                number = self.file.fileno()
                os.link(f"/proc/self/fd/{number}", self._temporary, src_dir_fd=number)
            self.file.close()

    def take_name(self) -> None:
        if self._temporary.exists():
            self._temporary.replace(self.path)
        note_written(self.path)

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self.file.close()
        self._temporary.unlink(missing_ok=True)


def publish(drafts: Sequence[Draft]) -> None:
    """Name the drafts in order. All that can fail for want of space is done before the first."""
    for draft in drafts:
        draft.finish()
    for draft in drafts:
        draft.path.parent.mkdir(parents=True, exist_ok=True)
    with locked(drafts[-1].path.parent) if len(drafts) > 1 else contextlib.nullcontext():
        for draft in drafts:
            draft.set_aside()
        try:
            for draft in drafts:
                draft.take_name()
        except (KeyboardInterrupt, SystemExit):
            for draft in drafts:
                draft.take_name()
            raise
