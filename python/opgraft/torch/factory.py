"""Calls the function that `opgraft export FILE.py:FACTORY` names."""

import contextlib
import importlib.machinery
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from opgraft import files
from opgraft.errors import ArgumentError, OpgraftError, choices

_KEYS = ("module", "example_inputs", "dynamic_shapes", "check_inputs")


@contextlib.contextmanager
def _users_code(path: Path, doing: str) -> Iterator[None]:
    try:
        # What it prints must not end up in a JSON report.
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:
        lines = [
            f.lineno
            for f in traceback.extract_tb(error.__traceback__)
            if Path(f.filename) == path.resolve()
        ]
        where = f"{path}:{lines[-1]}" if lines else str(path)
        summary = (str(error).strip().splitlines() or [""])[0]
        raise OpgraftError(
            f"{doing} raised {type(error).__name__}: {summary} (at {where}); fix it there. --debug "
            "shows the traceback"
        ) from error


def _package_root(file: Path) -> Path | None:
    """Return the folder from which the file is imported as part of a package, if it is."""
    root = file.parent
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root = root.parent
    here = Path.cwd()
    # Folders between the project's root and the file need no __init__.py.
    if root == file.parent and root != here and root.is_relative_to(here):
        return here if all(map(str.isidentifier, root.relative_to(here).parts)) else None
    return None if root == file.parent else root


def _import(path: Path) -> Any:
    file = path.resolve()
    root, in_package = _package_root(file), (file.parent / "__init__.py").is_file()
    # As for a script, its neighbours can be imported, and as for `python -m`, the project.
    # A package's own files come last, or its types.py would hide the standard one.
    sys.path.insert(0, str(root if root and in_package else file.parent))
    sys.path += [str(Path.cwd()), str(file.parent)]
    package = ".".join(file.parent.relative_to(root).parts) if root else ""
    with _users_code(path, f"importing {path}"):
        if package and in_package and file.suffix == ".py" and file.stem.isidentifier():
            # The package may import the file too, and both must see the same classes.
            name = package if file.stem == "__init__" else f"{package}.{file.stem}"
            spec = importlib.util.find_spec(package.partition(".")[0])
            if spec and spec.origin and Path(spec.origin).is_relative_to(root or ""):
                return importlib.import_module(name)
        name = f"{package}._opgraft_factory".lstrip(".")
        loader = importlib.machinery.SourceFileLoader(name, str(file))
        spec = importlib.util.spec_from_loader(name, loader, is_package=False)
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        loader.exec_module(module)
    return module


def call_factory(path: files.PathLike, name: str) -> dict[str, Any]:
    """Return the factory's result as keyword arguments of `opgraft.export`."""
    path = files.check_readable(path, "Python file")
    script = _import(path)
    factory = getattr(script, name, None)
    if not callable(factory):
        defined = [
            n
            for n, f in vars(script).items()
            if inspect.isfunction(f) and f.__module__ == script.__name__
        ]
        raise ArgumentError(f"{path} has no function {name!r}; {choices(name, defined)}")
    with _users_code(path, f"{name}()"):
        result = factory()
    if isinstance(result, tuple | list) and len(result) in (2, 3, 4):
        return dict(zip(_KEYS, result, strict=False))
    if isinstance(result, Mapping) and set(_KEYS[:2]) <= result.keys() <= set(_KEYS):
        return dict(result)
    raise ArgumentError(
        f"{name}() must return (module, example_inputs), which dynamic_shapes and check_inputs may "
        f"follow, or a dict with those keys; got {type(result).__name__}"
    )
