"""`opgraft inspect`."""

from pathlib import Path
from typing import Any

from rich import filesize

from opgraft.cli import options
from opgraft.cli.options import flag
from opgraft.cli.output.display import note, say, table

_ROLES = {"inputs": "input", "defaults": "input with a default", "outputs": "output"}
_MOST_FILES_NAMED = 8


def _fact(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name}={item}" for name, item in value.items() if item not in (None, []))
    return ", ".join(value) if isinstance(value, list) else str(value)


def _typed(tensors: list[dict[str, Any]], named: bool = False) -> str:
    from opgraft.onnx_model.tensors import describe_shape

    def text(tensor: dict[str, Any]) -> str:
        shape = "" if tensor["shape"] is None else f" {describe_shape(tensor['shape'])}"
        return f"{tensor['name']}: " * named + f"{tensor['dtype']}{shape}"

    return ", ".join(map(text, tensors))


def _detector(record: dict[str, Any]) -> dict[str, object]:
    """Put a detector's record into words."""
    kinds = ["boxes", *[f"{record['mask_kind']} masks"] * bool(record["masks"])]
    facts = {
        "detects": ", ".join(kinds + ["keypoints"] * bool(record["keypoints"])),
        "score_threshold": f"{record['score_threshold']:g}",
        "classes": list(record["class_names"]) or record["classes"] or "",
    }
    if image := record["input"]:
        layout = "(B, H, W, C)" if image["channels_last"] else "(B, C, H, W)"
        colours = "BGR" if image["bgr"] else "RGB"
        facts["images"] = f"{image['dtype']} {colours} {layout}, from 0 to {image['white']}"
    return facts


def inspect(
    model: Path = options.MODEL,
    layers: bool = flag("--layers", "Also list every node, with its types and shapes."),
    plugins: list[Path] | None = options.PLUGINS,
    allow_host_code: bool = options.HOST_CODE,
) -> object:
    """Show a model's tensors, operators, weights and opsets, or an engine's manifest."""
    from opgraft.doctor import inspection
    from opgraft.engine.profiles import shape_text
    from opgraft.onnx_model.tensors import describe_shape

    report = inspection.inspect(model, layers, plugins, allow_host_code)
    if (plugins or allow_host_code) and "opset" in report:
        note("warning: --plugin and --allow-host-code have no effect, as they are for engines")
    facts = dict(report)
    facts.pop("size_limits", None)  # as stored; "limits" has them in words
    if record := facts.pop("detections", None):
        facts |= _detector(record)
    facts["stored_images"] = facts.get("stored_images") or ""
    if len(data := facts.get("external_data", ())) > _MOST_FILES_NAMED:
        facts["external_data"] = f"{len(data)} files, from {data[0]} to {data[-1]}"
    weights = facts.pop("weights", {"types": {}})
    if "bytes" in weights:
        facts["weights"] = f"{filesize.decimal(weights['bytes'])}, {weights['elements']:,} elements"
    tables = {
        ("", "tensor", "type", "shape"): [
            (role, t["name"], t.get("type", t["dtype"]), describe_shape(t["shape"]))
            for key, role in _ROLES.items()
            for t in facts.pop(key, ())
        ],
        ("profile", "input", "min", "opt", "max"): [
            (number, name, *map(shape_text, limits.values()))
            for number, profile in enumerate(facts.pop("profiles", ()))
            for name, limits in profile.items()
        ],
        ("operator", "nodes"): list(facts.pop("operators", {}).items()),
        ("weights", "tensors", "elements", "size"): [
            (name, total["tensors"], f"{total['elements']:,}", filesize.decimal(total["bytes"]))
            for name, total in weights["types"].items()
        ],
        ("node", "operator", "implementation", "options"): [
            (n["name"], n["op_type"], n["implementation"], _fact(n["options"]))
            for n in facts.pop("nodes", ())
        ],
        ("node", "operator", "module", "inputs", "outputs"): [
            (
                f"{n['inside']}: {n['name']}" if n["inside"] else n["name"],
                n["op_type"],
                n["module"],
                _typed(n["inputs"]),
                _typed(n["outputs"], named=True),
            )
            for n in facts.pop("layers", ())
        ],
    }
    for name, value in facts.items():
        if text := _fact(value):
            say(f"{name.replace('_', ' ')}: {text}")
    for headers, rows in tables.items():
        if rows:
            say("")
            table(headers, rows)
    return report
