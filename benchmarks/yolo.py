"""From a YOLO head's raw values to detections, with no network before it."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch
from torchvision.ops import batched_nms

import opgraft
from benchmarks import peers
from benchmarks.measuring import Result, Workload, check_agreement, faster, race
from opgraft.onnx_model import editing
from opgraft.onnx_model.io import serde, storage
from opgraft.operators.base.arrays import Array

_SIDE, _BOXES, _CLASSES = 640, 8400, 80
_OBJECTS, _BOXES_PER_OBJECT = 10, 12
_LEAST_SCORE, _IOU, _MOST = 0.25, 0.7, 300
_HEAD = f"float[1, {4 + _CLASSES}, {_BOXES}] head"


def _head() -> Array:
    """Each object is found by a crowd of boxes. All other scores are low."""
    rng = np.random.default_rng(0)
    head = rng.uniform(0, 0.01, (4 + _CLASSES, _BOXES)).astype(np.float32)
    head[:2], head[2:4] = rng.uniform(120, 520, (2, _BOXES)), rng.uniform(80, 200, (2, _BOXES))
    for crowd in rng.choice(_BOXES, (_OBJECTS, _BOXES_PER_OBJECT), replace=False):
        head[:4, crowd] = head[:4, crowd[:1]] + rng.uniform(-2, 2, (4, len(crowd)))
        head[4 + rng.integers(_CLASSES), crowd] = rng.uniform(0.3, 0.95, len(crowd))
    return head[None]


def _parsed(text: str, **weights: Any) -> onnx.ModelProto:
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> g {text}')
    for name, values in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(values), name))
    return model


def ours_from_the_head(head: Array, path: Path) -> None:
    """Convert a network that always gives this head, and then make the head an input."""
    text = f"""(float[1, 3, {_SIDE}, {_SIDE}] x) => ({_HEAD}) {{
        darkest = ReduceMin<keepdims = 0>(x)
        nothing = Sub(darkest, darkest)
        head = Add(stored, nothing)
    }}"""
    options: dict[str, Any] = {"classes": list(map(str, range(_CLASSES))), "verify": False}
    settings = {"score_thresh": _LEAST_SCORE, "nms_thresh": _IOU, "detections_per_img": _MOST}
    opgraft.convert(_parsed(text, stored=head), path, detector="yolo", settings=settings, **options)
    model = storage.load_model(path)
    (last,) = (node for node in model.graph if node.outputs[0].name == "head")
    model.graph.inputs.append(given := ir.val("given", ir.DataType.FLOAT, ir.Shape(head.shape)))
    last.outputs[0].replace_all_uses_with(given)
    editing.remove_unused(model)
    opgraft.convert(serde.to_proto(model), path, target="cpu", verify=False)


def _in_onnx() -> onnx.ModelProto:
    text = f"""({_HEAD}) => (float[?] scores, float[?, 4] boxes, int64[?, 3] kept) {{
        columns, by_class = Split<axis = 1>(head, parts)
        all = Transpose<perm = [0, 2, 1]>(columns)
        kept = NonMaxSuppression<center_point_box = 1>(all, by_class, most, iou, least)
        scores = GatherND(by_class, kept)
        places = Gather<axis = 1>(kept, without_class)
        boxes = GatherND(all, places)
    }}"""
    limits = {"most": [_MOST], "iou": np.float32(_IOU), "least": np.float32(_LEAST_SCORE)}
    return _parsed(text, parts=[4, _CLASSES], without_class=[0, 2], **limits)


def _in_pytorch(head: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """As YOLO's own code does, it looks for the best class only where a score is high enough."""
    rows = head[0].T[head[0, 4:].amax(0) > _LEAST_SCORE]
    scores, labels = rows[:, 4:].max(1)
    centres, halves = rows[:, :2], rows[:, 2:4] / 2
    boxes = torch.cat([centres - halves, centres + halves], 1)
    kept = batched_nms(boxes, scores, labels, _IOU)[:_MOST]
    return boxes[kept], scores[kept], labels[kept]


def to_detections(work: Workload) -> Iterator[Result]:
    torch.set_num_threads(work.threads)
    head = _head()
    with tempfile.TemporaryDirectory() as folder:
        ours_from_the_head(head, path := Path(folder, "ours.onnx"))
        session = peers.file_session(path, work.threads)
    feed = {"images": np.zeros((1, _SIDE, _SIDE, 3), np.uint8), "given": head}
    ours, pytorch = partial(session.run, None, feed), partial(_in_pytorch, torch.from_numpy(head))
    standard = partial(peers.session(_in_onnx(), work.threads).run, None, {"head": head})
    expected = [tensor.numpy() for tensor in pytorch()]
    check_agreement([rows[0, :_OBJECTS] for rows in ours()[:3]], expected, 1e-3)
    check_agreement([np.sort(standard()[0])[::-1]], expected[1:2])
    own, *others = race(ours, pytorch, standard, rounds=9)
    head_case = f"A YOLO head of {_BOXES:,} boxes and {_CLASSES} classes to detections"
    yield faster(f"{head_case}, against the same steps in PyTorch", (own, others[0]), 5)
    yield faster("The same, against ONNX's NonMaxSuppression", (own, others[1]), 5)


CASES = (to_detections,)
