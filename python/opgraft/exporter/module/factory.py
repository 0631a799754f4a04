"""Calls the function that `opgraft export` names, with the arguments of `--arg`."""

import ast
import contextlib
import functools
import importlib.machinery
import importlib.util
import inspect
import itertools
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from inspect import Parameter
from pathlib import Path
from types import ModuleType
from typing import Any

import onnx
import pydantic
from google.protobuf.message import DecodeError

from opgraft.errors import ArgumentError, FileError, OpgraftError, check_choice, choices
from opgraft.exporter import errors
from opgraft.support import files


@contextlib.contextmanager
def running(source: str, doing: str) -> Iterator[None]:
    """Run the user's code, and report its failure with the line at which it happened."""
    command_line, sys.argv = sys.argv, [source]  # for a script that parses its own
    try:
        # What it prints must not end up in a JSON report.
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:
        where = errors.place_of(error).replace(f" at {Path.cwd()}/", " at ") or f" at {source}"
        summary = (str(error).strip().splitlines() or [""])[0]
        raise OpgraftError(
            f"{doing} raised {type(error).__name__}: {summary} ({where.strip()}); fix it there. "
            "`opgraft --debug` shows the traceback"
        ) from error
    finally:
        sys.argv = command_line


def _folders_of(package: str) -> list[Path] | None:
    """Return where `import package` would look for its modules, or None if it would fail."""
    with contextlib.suppress(ValueError):  # a module that has no spec
        if spec := importlib.util.find_spec(package):
            return [Path(folder).resolve() for folder in spec.submodule_search_locations or ()]
    return None


def _is_imported_by_name(folder: Path) -> bool:
    """A checkout often has the name of the package inside it, or of an installed one."""
    found = _folders_of(folder.name)
    return not (folder / folder.name).is_dir() if found is None else folder in found


def _package_depth(file: Path) -> int:
    """Count the folders above a file that are its packages. Not all need an __init__.py."""
    named, depth = set(), 0
    for node in ast.walk(ast.parse(file.read_bytes(), str(file))):
        if isinstance(node, ast.Import):
            named |= {alias.name.partition(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            named |= set() if node.level else {(node.module or "").partition(".")[0]}
            depth = max(depth, node.level)
    folders = list(itertools.takewhile(lambda folder: folder.name.isidentifier(), file.parents))
    for height, folder in enumerate(folders, 1):
        if height >= depth and folder.name in named and _is_imported_by_name(folder):
            return height
    marked = [(folder / "__init__.py").is_file() for folder in folders]
    while any(marked[depth : depth + 1]):
        depth += 1
    depth = min(depth, len(folders))
    if depth and not marked[depth - 1] and Path.cwd() in file.parents[depth : len(folders) + 1]:
        return file.parents.index(Path.cwd())
    return depth


def _import_file(file: Path) -> ModuleType:
    # As for a script, its neighbours can be imported, and as for `python -m`, the project.
    # Inside a package they come last, or its types.py would hide the standard one.
    in_package = (file.parent / "__init__.py").is_file()
    sys.path.insert(len(sys.path) if in_package else 0, str(file.parent))
    sys.path.append(str(Path.cwd()))
    root = file.parents[_package_depth(file)]
    sys.path.insert(0, str(root))
    parts = file.parent.relative_to(root).parts
    if parts and root / parts[0] not in (_folders_of(parts[0]) or ()):
        # Its name is taken, as `code` and `test` are, so only relative imports can reach it.
        alias = importlib.machinery.ModuleSpec("_opgraft_package", None, is_package=True)
        alias.submodule_search_locations = [str(root / parts[0])]
        sys.modules[alias.name] = importlib.util.module_from_spec(alias)
        parts = (alias.name, *parts[1:])
    elif parts and file.suffix == ".py" and file.stem.isidentifier():
        # The package may import the file too, and both must see the same classes.
        own = () if file.stem == "__init__" else (file.stem,)
        return importlib.import_module(".".join([*parts, *own]))
    name = ".".join([*parts, "_opgraft_factory"])
    loader = importlib.machinery.SourceFileLoader(name, str(file))
    spec = importlib.util.spec_from_loader(name, loader, is_package=False)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def _import_source(source: str) -> ModuleType:
    """Import a file by its path, or a module by its dotted name."""
    importlib.invalidate_caches()
    is_dotted = all(part.isidentifier() for part in source.split("."))
    if not is_dotted or source.endswith(".py") or Path(source).is_file():
        file = files.check_readable(source, "Python file").resolve()
        with running(source, f"importing {source}"):
            return _import_file(file)
    sys.path.insert(0, str(Path.cwd()))
    sys.path.append(str(Path.cwd() / "src"))
    with running(source, f"importing {source}"):
        try:
            module = importlib.import_module(source)
        except ModuleNotFoundError as error:
            if not f"{source}.".startswith(f"{error.name}."):
                raise
            missing = error.name
        else:
            files.protect(*filter(None, [module.__file__]))
            return module
    raise FileError(
        f"there is no module {missing} in {Path.cwd()} or among the installed packages; run this "
        "in the project's root folder, or give the path of the file"
    )


_IN_ORDER = ("module", "example_inputs", "dynamic_shapes", "check_inputs")
_KEYS = (*_IN_ORDER, "translations", "standard_forms", "opset")
_WORDS = {"true": True, "false": False, "none": None}


def as_written(text: str) -> Any:
    """Read a number, a list and the like as Python would. Anything else is text."""
    with contextlib.suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return ast.literal_eval(text)
    return _WORDS.get(text.lower(), text)


def _declared_type(factory: Callable[..., Any], parameter: Parameter) -> Any:
    declared = parameter.annotation
    if isinstance(declared, str):
        try:
            declared = eval(declared, vars(inspect.getmodule(factory)))
        except Exception:  # it names what only a type checker imports
            declared = Parameter.empty
    if declared not in (Parameter.empty, Any):
        return declared
    if parameter.default is None or parameter.default is Parameter.empty:
        return None
    # A default of 1 does not say that 0.5 is wrong.
    return int | float if type(parameter.default) is int else type(parameter.default)


def _value(name: str, text: str, declared: Any) -> Any:
    if text.startswith("~/"):  # which not every shell expands after a "="
        text = str(Path(text).expanduser())
    files.protect(text)  # it may name a checkpoint, which the output must not replace
    written = as_written(text)
    if declared is None:
        return written
    try:
        adapter = pydantic.TypeAdapter(declared)
    except pydantic.PydanticSchemaGenerationError:
        return written
    for candidate in (None, text) if written is None else (text, written):
        with contextlib.suppress(pydantic.ValidationError):
            return adapter.validate_python(candidate)
    kind = declared.__name__ if isinstance(declared, type) else declared
    raise ArgumentError(f"--arg {name} must be of type {kind}, got {text!r}")


def _bind(factory: Callable[..., Any], name: str, texts: Mapping[str, str]) -> Callable[[], Any]:
    parameters = inspect.signature(factory).parameters.values()
    spread = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
    known = {p.name: p for p in parameters if p.kind not in spread}
    if all(p.kind is not p.VAR_KEYWORD for p in parameters):
        for given in texts:
            check_choice(f"{name}() has no argument", given, known)
    if missing := [n for n, p in known.items() if p.default is p.empty and n not in texts]:
        flags = " ".join(f"--arg {argument}=VALUE" for argument in missing)
        raise ArgumentError(f"{name}() needs {' and '.join(missing)}; pass {flags}")
    types = {n: _declared_type(factory, p) for n, p in known.items() if n in texts}
    values = {given: _value(given, text, types.get(given)) for given, text in texts.items()}
    positional = [values.pop(n, p.default) for n, p in known.items() if p.kind is p.POSITIONAL_ONLY]
    return functools.partial(factory, *positional, **values)


def _keywords(result: Any, name: str) -> dict[str, Any]:
    if isinstance(result, tuple | list) and 2 <= len(result) <= len(_IN_ORDER):
        return dict(zip(_IN_ORDER, result, strict=False))
    if not (isinstance(result, Mapping) and result.keys() >= set(_KEYS[:2])):
        raise ArgumentError(
            f"{name}() must return (module, example_inputs), which dynamic_shapes and check_inputs "
            f"may follow, or a dict with those keys; got {type(result).__name__}"
        )
    for key in result:
        if key not in _KEYS:
            advice = "name libraries with --plugin" if key == "plugins" else choices(key, _KEYS)
            raise ArgumentError(f"{name}() returns the unknown key {key!r}; {advice}")
    return dict(result)


def check_replaceable(output: Path) -> None:
    """A factory may read any file, so its export replaces only a model that opgraft wrote."""
    files.check_writable(output)
    existing = files.real_path(output)
    if not existing.exists() or not existing.stat().st_size:
        return
    with contextlib.suppress(DecodeError):
        model = onnx.load(existing, "protobuf", load_external_data=False)
        if any(os.fsdecode(entry.key).startswith("opgraft.") for entry in model.metadata_props):
            return
    raise ArgumentError(
        f"{output} is not an earlier export of opgraft, so it may be an input, such as the "
        "module's weights or code, and would be lost; choose another output, or delete it first"
    )


def call_factory(source: str, name: str, arguments: Mapping[str, str]) -> dict[str, Any]:
    """Return the factory's result as keyword arguments of `opgraft.export`.

    `source` is a file or a module's name. Each of `arguments` is read as its parameter's type.
    """
    module = _import_source(source)
    factory: Any = module
    for part in name.split("."):
        factory = getattr(factory, part, None)
    if not callable(factory):
        functions = {n: f for n, f in vars(module).items() if inspect.isfunction(f)}
        defined = [n for n, f in functions.items() if f.__module__ == module.__name__]
        raise ArgumentError(f"{source} has no function {name!r}; {choices(name, defined)}")
    call = _bind(factory, name, arguments)
    with running(source, f"{name}()"):
        result = call()
    return _keywords(result, name)
