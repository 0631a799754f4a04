"""The page of commands. Typer's own generator cuts sentences short and prints Python's types."""

import inspect
import re
from collections import Counter
from typing import Any, Literal, get_args, get_origin, get_type_hints

import typer

from opgraft.cli.app import app
from tools.reference.markdown import Page

_HEADERS = "Option", "Default", "Meaning"
_INTRODUCTION = """\
# Commands

This page is generated from the texts of `--help` by `make reference`. The same jobs can be done
[from Python](reference.md).

A command exits with 0 on success, with 1 if the job or a comparison fails, and with 2 if the
command line is wrong. [Formats and limits](formats.md#json-reports) describes `--json`."""


def _is_option(parameter: Any) -> bool:
    return bool(parameter.param_type_name == "option")


def _choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for part in get_args(annotation) for choice in _choices(part)]


def _spelling(command: Any, parameter: Any) -> str:
    if not _is_option(parameter):
        return str(parameter.metavar or parameter.name.upper())
    flags = ", ".join(sorted(parameter.opts, key=len) + parameter.secondary_opts)
    if parameter.is_flag:
        return flags
    choices = "|".join(_choices(get_type_hints(command.callback)[parameter.name]))
    return f"{flags} {parameter.metavar or choices or parameter.name.upper()}"


def _default(parameter: Any) -> str:
    if parameter.required:
        return "required"
    if parameter.secondary_opts:
        return f"`{(parameter.opts if parameter.default else parameter.secondary_opts)[0]}`"
    return (
        "" if parameter.default is None or parameter.default is False else f"`{parameter.default}`"
    )


def _rows(page: Page, title: str, command: Any) -> list[tuple[str, str, str]]:
    spellings = {_spelling(command, parameter): parameter for parameter in command.params}
    return [
        (
            f"`{spelling}`",
            _default(parameter),
            page.described(f"{title} {spelling}", parameter.help),
        )
        for spelling, parameter in spellings.items()
    ]


def page(program: typer.Typer = app) -> Page:
    group: Any = typer.main.get_command(program)
    result = Page("commands.md", [_INTRODUCTION])
    tables = {name: _rows(result, name, command) for name, command in group.commands.items()}
    uses = Counter(row for rows in tables.values() for row in rows if row[0].startswith("`-"))
    shared = [row for row, count in uses.items() if count > 1]
    result.add(f"Contents: {', '.join(f'[`{name}`](#{name})' for name in tables)}.")
    result.add("## Shared options", "Every command takes `-h` or `--help`. Several take these:")
    result.add_table(_HEADERS, _rows(result, "opgraft", group) + shared)
    for name, command in group.commands.items():
        needed = [_spelling(command, p).split(", ")[-1] for p in command.params if p.required]
        usage = " ".join(["opgraft", name, *needed, "[OPTIONS]"])
        summary = result.described(name, inspect.cleandoc(command.help or ""))
        result.add(f"## {name}", f"```text\n{usage}\n```", summary)
        result.add_table(_HEADERS, [row for row in tables[name] if row not in shared])
        if flags := [re.findall(r"--[\w-]+", row[0])[0] for row in tables[name] if row in shared]:
            result.add(f"[Shared options](#shared-options): `{'`, `'.join(flags)}`.")
    return result
