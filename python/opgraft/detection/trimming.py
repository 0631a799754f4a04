"""Loads a detector without the work whose results `predict` would throw away."""

import functools
import weakref
from typing import Any

import numpy as np
import onnx_ir as ir

from opgraft.onnx_model import editing
from opgraft.onnx_model.metadata.detector import KEY, Detections, read_detections
from opgraft.operators.base import nodes
from opgraft.runtime.loader import engine_path, load, load_edited
from opgraft.runtime.model import Model
from opgraft.runtime.ort.model import OrtModel
from opgraft.support import files

# The last trimmed copy of each loaded model, by its `min_score`. None: there was nothing to trim.
_copies = weakref.WeakKeyDictionary[Model, dict[float, Model | None]]()


def _origin(value: ir.Value | None) -> ir.Value | None:
    """Look through the casts that a change of precision adds."""
    while value and (node := value.producer()) and node.op_type in ("Cast", "Identity"):
        value = node.inputs[0]
    return value


def _producer(value: ir.Value | None, op_type: str, domain: str = "") -> ir.Node | None:
    node = origin.producer() if (origin := _origin(value)) else None
    return node if node and (node.domain, node.op_type) == (domain, op_type) else None


def _cut_pasting(model: ir.Model, record: Detections, outputs: dict[str, ir.Value]) -> bool:
    """Return the crops in place of the pasted masks."""
    paste = _producer(outputs.get(record.masks or ""), "PasteMasks", nodes.DOMAIN)
    if not paste or _origin(paste.inputs[1]) is not _origin(outputs[record.boxes]):
        return False
    pasted, cast = outputs[record.masks or ""], ir.node("Cast", paste.inputs[:1], {"to": 1})
    model.graph.append(cast)
    (crops,) = cast.outputs
    crops.type, crops.shape = ir.TensorType(ir.DataType.FLOAT), ir.Shape([None] * 4)
    model.graph.outputs[model.graph.outputs.index(pasted)] = crops
    crops.name, pasted.name = pasted.name, crops.name
    editing.remove_unused(model)
    model.metadata_props[KEY] = record.model_copy(update={"mask_kind": "crops"}).model_dump_json()
    return True


def _raise_threshold(record: Detections, outputs: dict[str, ir.Value], min_score: float) -> bool:
    """Drop low scores in NMS, before the heads run. They could only have suppressed lower ones."""
    scores = outputs[record.scores]
    nms = _producer(outputs[record.counts], "FixedNms", nodes.DOMAIN)
    padded = _producer(scores, "Where")
    gathered = padded and _producer(padded.inputs[2], "GatherElements")
    # A module around the detector may have changed the scores since.
    if not (nms and gathered and _origin(gathered.inputs[0]) is _origin(nms.inputs[1])):
        return False
    lowest = (scores.dtype or ir.DataType.FLOAT).numpy().type(min_score)
    threshold = float(np.nextafter(lowest, type(lowest)(-1)))  # NMS keeps what is above it
    if threshold <= nms.attributes.get_float("score_threshold", -np.inf):
        return False
    nms.attributes["score_threshold"] = ir.AttrFloat32("score_threshold", threshold)
    return True


def _trim(min_score: float, model: ir.Model) -> bool:
    outputs = {editing.name(value): value for value in model.graph.outputs}
    record = read_detections(model.metadata_props, outputs)
    if record is None:
        return False
    return _raise_threshold(record, outputs, min_score) | _cut_pasting(model, record, outputs)


def load_trimmed(path: files.PathLike, min_score: float, **options: Any) -> Model:
    """`options` are those of `load`. An engine cannot be changed."""
    if engine_path(path):
        return load(path, **options)
    options.pop("allow_host_code", None)
    return load_edited(path, functools.partial(_trim, min_score), **options)


def trimmed(model: Model, min_score: float) -> Model:
    """Return a copy of a loaded model, if that saves work on masks or keypoints."""
    record = model.detections
    if not (isinstance(model, OrtModel) and record and (record.masks or record.keypoints)):
        return model
    if min_score not in (known := _copies.get(model, {})):
        copy = model.edited(functools.partial(_trim, min_score))
        known = _copies[model] = {min_score: None if copy is model else copy}
    return known[min_score] or model
