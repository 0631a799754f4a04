"""`opgraft inspect`."""

from typing import Any

from opgraft.cli import options
from opgraft.cli.display import print_json, say, table

_ROLES = {"inputs": "input", "defaults": "input with a default", "outputs": "output"}
_MOST_FILES_NAMED = 8


def _pairs(values: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in values.items() if value is not None)


def _fact(value: object) -> str:
    if isinstance(value, dict):
        return _pairs(value)
    return ", ".join(value) if isinstance(value, list) else str(value)


def inspect(model: options.Model, json: options.Json = False) -> None:
    """Show a model's or an engine's tensors, size limits, profiles and nodes."""
    from opgraft.engine.profiles import shape_text
    from opgraft.graph.tensors import describe_shape
    from opgraft.runtime import inspection

    facts = inspection.inspect(model)
    if json:
        return print_json(facts)
    facts.pop("size_limits", None)  # as stored; "limits" has them in words
    if len(data := facts.get("external_data", ())) > _MOST_FILES_NAMED:
        facts["external_data"] = f"{len(data)} files, from {data[0]} to {data[-1]}"
    tables = {
        ("", "tensor", "type", "shape"): [
            (role, t["name"], t.get("type", t["dtype"]), describe_shape(t["shape"]))
            for key, role in _ROLES.items()
            for t in facts.pop(key, ())
        ],
        ("profile", "input", "min", "opt", "max"): [
            (number, name, *map(shape_text, limits.values()))
            for number, profile in enumerate(facts.pop("profiles"))
            for name, limits in profile.items()
        ],
        ("node", "operator", "implementation", "options"): [
            (n["name"], n["op_type"], n["implementation"], _pairs(n["options"]))
            for n in facts.pop("nodes")
        ],
    }
    for name, value in facts.items():
        if text := _fact(value):
            say(f"{name.replace('_', ' ')}: {text}")
    for headers, rows in tables.items():
        if rows:
            say("")
            table(headers, rows)
