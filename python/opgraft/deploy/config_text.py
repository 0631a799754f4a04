"""Changes fields of a protobuf text file, and leaves its other lines and comments as they are."""

import re
from collections.abc import Iterator
from typing import Any

from google.protobuf import text_format

_TOKEN = re.compile(r"""#[^\n]*|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|[\w.+-]+|\S""", re.DOTALL)
_NESTING = {"{": 1, "[": 1, "<": 1, "}": -1, "]": -1, ">": -1}


def to_text(message: Any) -> str:
    return text_format.MessageToString(message, use_short_repeated_primitives=True)


def _fields(text: str) -> Iterator[tuple[str, int, int]]:
    """Yield the name, start and end of each top-level field of a text that parses."""
    name, start, end, depth, has_value = "", 0, 0, 0, False
    for token in _TOKEN.finditer(text):
        word = token[0]
        if word[0] == "#":
            continue
        if not depth and (word[0].isalpha() or word[0] == "_") and (has_value or not name):
            if name:
                yield name, start, end
            name, start, has_value = word, token.start(), False
        elif word != ":":
            depth, has_value = depth + _NESTING.get(word, 0), True
        end = token.end()
    if name:
        yield name, start, end


def _field_text(message: Any, name: str) -> str:
    alone = type(message)()
    alone.CopyFrom(message)
    for field, _ in message.ListFields():
        if field.name != name:
            alone.ClearField(field.name)
    return to_text(alone)


def rewrite(text: str, before: Any, after: Any) -> str:
    """Turn `text`, which parses as `before`, into one that parses as `after`."""
    names = dict.fromkeys(field.name for m in (after, before) for field, _ in m.ListFields())
    changed = {
        name: new
        for name in names
        if (new := _field_text(after, name)) != _field_text(before, name)
    }
    missing, pieces, position = dict(changed), [], 0
    for name, start, end in _fields(text):
        if name in changed:
            new = missing.pop(name, "").rstrip("\n")
            pieces += [text[position:start], new]
            position = end + (not new and text.startswith("\n", end))
    text = "".join([*pieces, text[position:]])
    if missing and not text.endswith("\n"):
        text += "\n"
    return text + "".join(missing.values())
