"""The errors that opgraft raises. Each message names the cause and the remedy."""

import difflib
import importlib
import warnings
from collections.abc import Iterable
from types import ModuleType


class OpgraftError(Exception):
    """Base of every error that opgraft raises. `kind` is the word that `--json` has for it."""

    kind = "failed"


class ArgumentError(OpgraftError, ValueError):
    """An argument, option or input tensor is wrong."""

    kind = "argument"


class FileError(OpgraftError):
    """A file cannot be read or written, or is not what it should be."""

    kind = "file"


class MissingFileError(FileError):
    """A file that is needed does not exist."""

    kind = "missing_file"


class DependencyError(OpgraftError, ImportError):
    """An optional package or library is missing."""

    kind = "dependency"


class MismatchError(OpgraftError):
    """Two implementations disagree."""

    kind = "mismatch"


class RunError(OpgraftError):
    """A model was loaded, and then failed to run on the given inputs."""


class MissingKernelError(OpgraftError):
    """The runtime has no kernel for a node with these types."""


class OpgraftWarning(UserWarning):
    """Something was done differently than asked, and the result is still right."""


def warn(message: str, stacklevel: int = 3) -> None:
    warnings.warn(message, OpgraftWarning, stacklevel=stacklevel)


def reworded(error: OpgraftError, message: str) -> OpgraftError:
    """Return a new error of the same kind, with no traceback that could keep arrays alive."""
    own: type[OpgraftError] = next(c for c in type(error).__mro__ if c.__module__ == __name__)
    return own(message)


def about(path: object, error: object) -> str:
    """Return an error's message, with the file's name in front unless it is already there."""
    return str(error) if str(path) in str(error) else f"{path}: {error}"


def choices(given: object, known: Iterable[str]) -> str:
    """Return the end of a message about an unknown name: the nearest name, and all of them."""
    names = list(known)
    close = difflib.get_close_matches(str(given), names, n=1)
    guess = f"did you mean {close[0]!r}? " if close else ""
    return f"{guess}The choices are: {', '.join(names) or 'none'}"


def check_choice(problem: str, given: object, known: Iterable[str]) -> None:
    """Refuse a name that is not known. `problem` starts the message, as "unknown device" does."""
    if given not in (names := list(known)):
        raise ArgumentError(f"{problem} {given!r}; {choices(given, names)}")


def listed(names: Iterable[str], most: int = 4) -> str:
    """Return the first few names, and how many more there are."""
    found = list(names)
    return ", ".join(found[:most]) + (f" and {len(found) - most} more" if found[most:] else "")


def require(module: str, remedy: str) -> ModuleType:
    """Import an optional dependency."""
    try:
        return importlib.import_module(module)
    except (ImportError, OSError) as error:
        raise DependencyError(f"cannot import {module} ({error}); {remedy}") from error


def install_extra(extra: str) -> str:
    """pip sees that opgraft is installed, from whatever source, and adds only the extra."""
    return f'install it with `pip install "opgraft[{extra}]"`'
