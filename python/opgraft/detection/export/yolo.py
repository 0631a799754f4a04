"""Makes a detector of an ONNX file with a raw YOLO head: letterboxing, decoding and FixedNms."""

import ast
import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from pydantic import PositiveInt, TypeAdapter, conint

from opgraft.detection.export.settings import Classes, Share, checked_settings, read_class_names
from opgraft.detection.inputs import sample_photographs
from opgraft.errors import ArgumentError
from opgraft.inputs.images.decoding import resized, with_channels
from opgraft.inputs.images.options import read_resize
from opgraft.onnx_model import editing, tensors
from opgraft.onnx_model.metadata import versioned
from opgraft.onnx_model.metadata.detector import KEY, UINT8_INPUT, Detections
from opgraft.onnx_model.passes import opset
from opgraft.operators import yolo_head
from opgraft.operators.base import nodes
from opgraft.operators.base.arrays import Array
from opgraft.operators.base.writer import FLOAT, INT64, Value, Writer
from opgraft.verification.runnable import Runnable

_SETTING_TYPES = {
    "score_thresh": Share,
    "nms_thresh": Share,
    "detections_per_img": PositiveInt,
    "size": Any,
    "boxes_axis": conint(ge=1, le=2),
}
_DEFAULTS = {"score_thresh": 0.05, "nms_thresh": 0.7, "detections_per_img": 300}
_NAMES = TypeAdapter[Any](dict[int, Any] | list[Any])
_GREY = 114.0  # the padding that YOLO models are trained with
_RAW_HEAD = "export the network again, with its raw head for detection and no NMS"


def _metadata(model: ir.Model, key: str) -> Any:
    """YOLO's exporters write Python's literals."""
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
        return ast.literal_eval(model.metadata_props.get(key, "").strip())
    return None


def _class_names(model: ir.Model, classes: Classes) -> list[str]:
    """Their number decides whether the head has an objectness column, so it must be right."""
    given, stored = list(read_class_names(classes)), []
    with contextlib.suppress(ValueError, KeyError):
        names = _NAMES.validate_python(_metadata(model, "names"))
        stored = [str(names[label]) for label in range(len(names))]
    if given and stored and len(given) != len(stored):
        raise ArgumentError(
            f"`classes` has {len(given)} names, but the file has {len(stored)} classes; give one "
            "name for each"
        )
    if not (given or stored):
        raise ArgumentError(
            "the file does not name its classes, so its head is ambiguous: it may or may not have "
            "an objectness column; give the names in `classes`"
        )
    return given or stored


def _input_shape(model: ir.Model, size: Any) -> list[int]:
    """Return a shape at which the network runs. Only its batch may vary in the detector."""
    specs = tensors.input_specs(model)
    batch, channels, *sides = specs[0].shape or (0, 0) if len(specs) == 1 else (0, 0)
    if len(sides) != 2 or channels not in (1, 3) or specs[0].dtype.kind != "f":
        given = ", ".join(f"{spec.type_text} {spec.shape_text}" for spec in specs)
        raise ArgumentError(
            f"a YOLO network takes floats (batch, 3, height, width), but this takes {given}; "
            f"{_RAW_HEAD}"
        )
    own: Any = sides if all(isinstance(side, int) for side in sides) else _metadata(model, "imgsz")
    if not (size := read_resize(size or own)):
        raise ArgumentError(
            "the file leaves its size open; give the one that it was trained at in `settings`, "
            "such as size=640"
        )
    shape = [batch if isinstance(batch, int) else 1, channels, *size]
    if not specs[0].accepts(shape):
        raise ArgumentError(f"the network takes only {specs[0].shape_text}; leave out the size")
    return shape


def _try_head(model: ir.Model, shape: list[int]) -> tuple[str, Array]:
    """Return the head's name, and its values for a photograph. Files often omit its shape."""
    pixels = with_channels(resized(sample_photographs()[0], *shape[2:]), shape[1], [])
    (spec,) = tensors.input_specs(model)
    images = np.broadcast_to(pixels.transpose(2, 0, 1) / 255, shape).astype(spec.dtype)
    outputs = Runnable(model).run({spec.name: images})
    # Some exporters add each level's values, with five axes, before they are decoded.
    heads = [(name, values) for name, values in outputs.items() if values.ndim != 5]
    if len(heads) != 1 or heads[0][1].ndim != 3:
        shapes = ", ".join(str(values.shape) for values in outputs.values())
        raise ArgumentError(f"a YOLO head is one output with three axes, not {shapes}; {_RAW_HEAD}")
    return heads[0]


def _columns_axis(head: Array, classes: int, boxes_axis: int | None, size: Sequence[int]) -> int:
    """Find the axis with a box's four numbers, perhaps its objectness, and each class's score."""
    axes = [n for n in (1, 2) if n != boxes_axis and head.shape[n] - classes in (4, 5)]
    if not axes:
        raise ArgumentError(
            f"for {classes} classes, a box has {classes + 4} numbers, or {classes + 5} with "
            f"objectness, but the head is {head.shape}; give the right `classes`, or {_RAW_HEAD}"
        )
    if len(axes) > 1:
        raise ArgumentError(
            f"the head {head.shape} is ambiguous; name the axis that counts the boxes in "
            "`settings`, as boxes_axis=1 or boxes_axis=2"
        )
    columns = np.moveaxis(head, axes[0], 0)
    if (columns[4:] < 0).any() or (columns[4:] > 1).any() or columns[:2].max() < min(size) / 16:
        raise ArgumentError(
            "the head does not give boxes in pixels and scores from 0 to 1; export the network "
            "again, with the last step of its head, which decodes them"
        )
    return axes[0]


def _letterboxed(op: Writer, frames: Value, size: Value, shape: list[int]) -> Value:
    """Fit frames of this size into the middle of a grey image of the network's shape."""
    canvas = op.value(shape[2:])
    sides, margins, _ = yolo_head.letterbox(op, size, canvas)
    sizes = op.Concat(op.Shape(frames, end=1), sides, shape[1:2], axis=0)
    images = op.Resize(frames.to(FLOAT), None, None, sizes, mode="linear")
    pads = op.Concat([0], margins, [0, 0], canvas - sides - margins, [0], axis=0)
    images = op.Transpose(op.Pad(images, pads, _GREY), perm=[0, 3, 1, 2]) / 255.0
    return op.Reshape(images, [0, *shape[1:]])  # so that runtimes know the size


def _join(model: ir.Model, added: ir.Graph, network_input: ir.Value, prepared: ir.Value) -> None:
    """Give the model the nodes, the input and the outputs of `added`."""
    graph, editor = model.graph, editing.Editor(model)
    inputs, written, outputs = list(added.inputs), list(added), list(added.outputs)
    added.inputs.clear()
    added.outputs.clear()
    added.remove(written)
    network_input.replace_all_uses_with(prepared)
    graph.inputs.remove(network_input)
    taken = {value.name for value in (*inputs, *outputs)}
    for value in [value for value in editing.all_values(model) if value.name in taken]:
        value.name = editor.fresh(editing.name(value))
    graph.inputs.extend(inputs)
    graph.extend(written)
    graph.outputs[:] = outputs
    graph.sort()
    editing.remove_unused(model)
    nodes.write_standard_forms(model)


def recipe_of(source: ir.Model, classes: Classes, given: Mapping[str, Any]) -> dict[str, Any]:
    """The file stores this, so that `verify` can make the detector of its original again."""
    settings = _DEFAULTS | checked_settings("YOLO", given, _SETTING_TYPES)
    if KEY in source.metadata_props:
        raise ArgumentError("the model is a detector already; leave out `detector`")
    # These heads can have the very shape of a raw one, such as that with an angle for objectness.
    if (task := source.metadata_props.get("task", "detect")) != "detect":
        raise ArgumentError(f"a YOLO model for the task {task!r} is not supported, only 'detect'")
    if _metadata(source, "end2end") or "'nms': True" in source.metadata_props.get("args", ""):
        raise ArgumentError(f"the model already chooses its detections; {_RAW_HEAD}")
    return {"classes": _class_names(source, classes), "settings": settings}


def from_recipe(source: ir.Model, recipe: Mapping[str, Any]) -> ir.Model:
    """Return a copy that takes uint8 frames of any size, and has a detector's outputs."""
    recipe = recipe_of(source, list(recipe.get("classes", ())), recipe.get("settings", {}))
    names, settings = recipe["classes"], recipe["settings"]
    model = opset.at_opset(editing.normalized(source, keep_plugins=True), nodes.MIN_OPSET)
    shape = _input_shape(model, settings.get("size"))
    head_name, values = _try_head(model, shape)
    axis = _columns_axis(values, len(names), settings.get("boxes_axis"), shape[2:])

    op, (images,) = Writer("yolo/"), (v for v in model.graph.inputs if not v.is_initializer())
    assert images.dtype is not None and images.shape is not None
    head = next(value for value in model.graph.outputs if value.name == head_name)
    frames = op.input(UINT8_INPUT.name)
    size = op.Shape(frames, start=1, end=3)
    prepared = _letterboxed(op, frames, size, shape).to(images.dtype)
    options = {
        "axis": axis,
        "first_class": values.shape[axis] - len(names),
        "iou_threshold": float(settings["nms_thresh"]),
        "max_outputs": settings["detections_per_img"],
        "score_threshold": float(settings["score_thresh"]),
    }
    inputs = op.value(head).to(FLOAT), size, op.value(shape[2:])
    found = boxes, scores, labels, counts = yolo_head.around_fixed_nms(options, op, *inputs)

    batch = images.shape[0] if isinstance(images.shape[0], int) else "batch"
    rows = batch, settings["detections_per_img"]
    for value, dtype, extents in (
        (frames, ir.DataType.UINT8, (batch, "height", "width", shape[1])),
        (boxes, FLOAT, (*rows, 4)),
        (scores, FLOAT, rows),
        (labels, INT64, rows),
        (counts, INT64, (batch,)),
    ):
        value.raw.type, value.raw.shape = ir.TensorType(dtype), ir.Shape(extents)
    added = op.finish(found, yolo_head.RECORD.description.output_names, model.opset_imports[""])
    _join(model, added, images, prepared.raw)
    model.metadata_props.pop(versioned.SOURCE_KEY, None)  # that file has other outputs
    model.metadata_props[KEY] = Detections(
        input=UINT8_INPUT,
        score_threshold=settings["score_thresh"],
        class_names=tuple(names),
        classes=len(names),
        background=False,
    ).model_dump_json()
    tensors.record_example_shapes(model, {UINT8_INPUT.name: [shape[0], *shape[2:], shape[1]]})
    return model
