"""Reads what a user says about a detector: its class names and its settings."""

import csv
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pydantic

from opgraft.detection.coco import Id, read_categories
from opgraft.errors import ArgumentError, FileError, choices
from opgraft.support import files

Classes = Sequence[str] | files.PathLike
Share = pydantic.confloat(ge=0, le=1)

UNUSED = "N/A"  # torchvision's name for a label that COCO skips
_NO_NAME = re.compile(r"^(# .*|sep=.)$", re.MULTILINE)  # a comment, or the line that Excel adds


def _by_label(categories: Mapping[Id, str], count: int, background: str | None) -> list[str]:
    """A category's id is its label if the highest ones are equal. Otherwise their order counts."""
    numbers = sorted(key for key in categories if isinstance(key, int))
    if not numbers or len(numbers) < len(categories):
        return list(categories.values())
    if numbers[0] >= 0 and numbers[-1] == count - 1:
        return [
            categories.get(n, background if background and not n else UNUSED) for n in range(count)
        ]
    return [categories[key] for key in numbers]


def read_class_names(given: Classes, count: int = 0, background: str | None = None) -> Any:
    """Take names, a COCO file, a JSON list, or a file with the names in one column or one row.

    `count` is the model's number of labels, if known. `background` names a label 0 that is none.
    """
    if not isinstance(given, str | os.PathLike):
        return given
    lines = files.read_text(given, "file of class names").splitlines()
    text, suffix = _NO_NAME.sub("", "\n".join(lines)).strip(), Path(given).suffix.lower()
    if text.startswith("{"):
        names = _by_label(read_categories(given), count, background)
    elif suffix == ".json" or (text.startswith("[") and text.endswith("]")):
        try:
            names = json.loads(text)
        except ValueError as error:
            raise FileError(f"{given} is not a JSON list of names ({error}); correct it") from None
    elif (lines := text.splitlines())[1:] and suffix != ".csv":
        names = [line.strip() for line in lines if line.strip()]
    else:
        rows = csv.reader(lines, delimiter=max(",;\t", key=text.count), skipinitialspace=True)
        table = list(filter(None, ([cell.strip() for cell in row if cell.strip()] for row in rows)))
        if len(table) > 1 and any(len(row) > 1 for row in table):
            raise FileError(f"{given} has several columns; keep only the one with the class names")
        names = [cell for row in table for cell in row]
    if not (names and isinstance(names, list)) or not all(
        isinstance(name, str) and name for name in names
    ):
        raise FileError(f"{given} does not name every class; write one name on each line")
    return names


def checked_settings(
    model: str, settings: Mapping[str, Any], types: Mapping[str, Any]
) -> dict[str, Any]:
    checked = {}
    for key, value in settings.items():
        if key not in types:
            meant = f"box_{key}" if f"box_{key}" in types else key  # and not the proposals'
            raise ArgumentError(f"{model} has no setting {key!r}; {choices(meant, types)}")
        try:
            checked[key] = pydantic.TypeAdapter(types[key]).validate_python(value)
        except pydantic.ValidationError as error:
            why = error.errors()[0]["msg"].lower()
            raise ArgumentError(f"the setting {key} cannot be {value!r}: {why}") from None
    return checked
