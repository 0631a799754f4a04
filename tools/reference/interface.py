"""The page of Python names. Griffe reads the source, so no Python version or package changes it."""

import importlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import griffe

from tools.reference.markdown import Page, link

_SOURCE = Path(__file__).parents[2] / "python"
_MODULES = "opgraft", "opgraft.graph", "opgraft.torch"
_RESULTS = (
    "Export",
    "ConvertedModel",
    "KeptNode",
    "Calibration",
    "Manifest",
    "Report",
    "Case",
    "Difference",
    "Layer",
    "Unchecked",
    "TensorSpec",
    "Detections",
    "Evaluation",
    "AveragePrecision",
    "InputConversion",
    "Timing",
    "DeviceArray",
    "Replay",
)
_WIDTH = 100
_INTRODUCTION = """\
# Python reference

This page is generated from the docstrings by `make reference`. The commands have
[a page of their own](commands.md). In shapes, B is the number of images and N the number of boxes
in each. [The operators](operators.md) explains the other letters."""


def _docstring(item: griffe.Object) -> str:
    return item.docstring.value if item.docstring else ""


def _parameters(item: griffe.Function | griffe.Class) -> list[griffe.Parameter]:
    return [parameter for parameter in item.parameters if parameter.name not in ("self", "cls")]


def _signature(name: str, item: griffe.Function | griffe.Class) -> str:
    words = []
    for parameter in _parameters(item):
        if parameter.kind is griffe.ParameterKind.keyword_only and "*" not in words:
            words.append("*")
        if parameter.kind is griffe.ParameterKind.var_keyword:
            words.append(f"**{parameter.name}")
        else:
            words.append(parameter.name + ("" if parameter.required else f"={parameter.default}"))
    returns = f" -> {item.returns}" if isinstance(item, griffe.Function) else ""
    lines = [f"{name}("]
    for word in words:
        if len(lines[-1] + word) > _WIDTH:
            lines[-1:] = lines[-1].rstrip(), "    "
        lines[-1] += f"{word}, "
    return "```py\n" + "\n".join(lines).removesuffix(", ") + f"){returns}\n```"


def _explained(item: griffe.Object) -> set[str]:
    """The names that a docstring lists or quotes, or leaves to a function that it refers to."""
    text = _docstring(item)
    names = set(re.findall(r"^    \**(\w+): ", text, re.M)) | set(re.findall(r"`(\w+)`", text))
    for path in re.findall(r"(?:See|those of)\s+`(opgraft\.[\w.]+)`", text):
        names |= _explained(_find(item.modules_collection, path))
    return names


def _find(modules: griffe.ModulesCollection, path: str) -> griffe.Object:
    found = modules[path]
    target: griffe.Object = found.final_target if found.is_alias else found
    return target


def _add_docstring(page: Page, name: str, item: griffe.Object) -> None:
    if not page.described(name, _docstring(item)) or not item.docstring:
        return
    for section in item.docstring.parse("google", warnings=False, returns_multiple_items=False):
        if isinstance(section, griffe.DocstringSectionParameters):
            rows = [(f"`{entry.name}`", _sentence(entry.description)) for entry in section.value]
            page.add_table(("Argument", "Meaning"), rows)
        elif isinstance(section, griffe.DocstringSectionReturns):
            page.add(f"Returns {section.value[0].description}")
        else:
            page.add(section.value)


def _sentence(text: str) -> str:
    return text if not text or text.endswith(".") else f"{text}."


def _add_callable(page: Page, name: str, item: griffe.Function | griffe.Class) -> None:
    page.add(_signature(name, item))
    _add_docstring(page, name, item)
    explained = _explained(item)
    page.undescribed += [f"{name}({p.name})" for p in _parameters(item) if p.name not in explained]


def _fields(item: griffe.Class) -> Iterator[tuple[str, str, str]]:
    """A field is described by the comment that ends its line, and a property by its docstring."""
    for name, member in item.attributes.items():
        if name.startswith("_"):
            continue
        if member.lines[0].lstrip().startswith(f"{name}: "):
            yield name, str(member.annotation), member.lines[-1].partition("  # ")[2]
        elif member.docstring:
            yield name, str(member.annotation), _docstring(member)


def _add_class(page: Page, name: str, item: griffe.Class, *, is_result: bool) -> None:
    # A dataclass holds results, and is never made by a user.
    if is_result or "__init__" not in item.members or "dataclass" in item.labels:
        _add_docstring(page, name, item)
    else:
        _add_callable(page, name, item)
    rows = [
        (f"`{field}`", f"`{kind}`", _sentence(page.described(f"{name}.{field}", meaning)))
        for field, kind, meaning in _fields(item)
    ]
    page.add_table(("Attribute", "Type", "Meaning"), rows)
    for method in item.members.values():
        if not isinstance(method, griffe.Function) or method.name.startswith("_"):
            continue
        # A result's undocumented methods are for opgraft's own use, and extra_repr is for PyTorch.
        if method.docstring or not (is_result or method.name == "extra_repr"):
            page.add(f"#### {item.name}.{method.name}")
            _add_callable(page, f"{item.name}.{method.name}", method)


def _classes(module: griffe.Object) -> Iterator[griffe.Class]:
    for member in module.members.values():
        if isinstance(member, griffe.Class):
            yield member
        elif isinstance(member, griffe.Module):
            yield from _classes(member)


def _is_exception(item: griffe.Object) -> bool:
    return item.is_class and item.module.path == "opgraft.errors"


def _add_exceptions(page: Page, classes: Sequence[griffe.Object]) -> None:
    rows = []
    for item in sorted(classes, key=lambda item: item.lineno or 0):
        assert isinstance(item, griffe.Class)
        kind = item.members.get("kind")
        word = f"`{kind.value}`".replace("'", "") if isinstance(kind, griffe.Attribute) else ""
        bases = ", ".join(f"`{base}`" for base in item.bases)
        meaning = page.described(item.name, _docstring(item))
        rows.append((f"`opgraft.{item.name}`", bases, word, meaning))
    page.add("## Exceptions")
    page.add_table(("Class", "Bases", "`kind`", "Meaning"), rows)


def page(source: Path = _SOURCE) -> Page:
    package = griffe.load("opgraft", search_paths=[source], allow_inspection=False)
    modules = package.modules_collection
    result = Page("reference.md", [_INTRODUCTION])
    contents = {
        module: {
            f"{module}.{n}": _find(modules, f"{module}.{n}")
            for n in importlib.import_module(module).__all__
        }
        for module in _MODULES
    }
    exceptions = [item for item in contents["opgraft"].values() if _is_exception(item)]
    sections = [*map(link, _MODULES), "[the results](#results)", "[the exceptions](#exceptions)"]
    result.add(f"Contents: {', '.join(sections)}.")
    first_names: dict[str, str] = {}
    for module, everything in contents.items():
        items = {name: item for name, item in everything.items() if not _is_exception(item)}
        result.add(f"## {module}", _docstring(modules[module]), ", ".join(map(link, items)))
        for name, item in items.items():
            result.add(f"### {name}")
            if (first := first_names.setdefault(item.path, name)) != name:
                result.add(f"This is another name for {link(first)}.")
            elif isinstance(item, griffe.Class):
                _add_class(result, name, item, is_result=False)
            else:
                assert isinstance(item, griffe.Function), name
                _add_callable(result, name, item)
    result.add("## Results", "The functions above return these. You do not make them yourself.")
    classes = list(_classes(modules[package.name]))
    for name in _RESULTS:
        (item,) = (found for found in classes if found.name == name)
        result.add(f"### {item.name}")
        _add_class(result, item.name, item, is_result=True)
    _add_exceptions(result, exceptions)
    return result
