"""A detector written by hand, whose right answers are known. It needs no PyTorch.

It finds one object for each of red, green and blue: the box around the pixels in which that channel
is above a quarter. The score is the channel's largest value, and the keypoints are two corners.
"""

import json
from pathlib import Path

import numpy as np
from PIL import Image

from tests.helpers import models

NAMES = ("background", "red", "green", "blue")
# Not symmetric, so that a mask that is flipped or transposed is noticed.
CROP = np.tril(np.ones((4, 4), np.float32))[::-1] * np.float32([0.9, 0.9, 0.8, 0.3])

_BODY = """
    bright = Greater(x, quarter)
    on = Cast<to = 1>(bright)
    columns = ReduceMax<keepdims = 0>(on, two)
    rows = ReduceMax<keepdims = 0>(on, three)
    left = ArgMax<axis = 2>(columns)
    top = ArgMax<axis = 2>(rows)
    right = ArgMax<axis = 2, select_last_index = 1>(columns)
    bottom = ArgMax<axis = 2, select_last_index = 1>(rows)
    ends = Concat<axis = 2>(left, top, right, bottom)
    float_ends = Cast<to = 1>(ends)
    all_boxes = Add(float_ends, grow)
    all_scores = ReduceMax<keepdims = 0>(x, sides)
    batch_and_3 = Shape(all_scores)
    all_labels = Expand(each_label, batch_and_3)
    kept, counts = opgraft.FixedNms<max_outputs = 3, iou_threshold = 0.5, score_threshold = 0.25>(
        all_boxes, all_scores, all_labels
    )
    padding = Less(kept, zero)
    places = Max(kept, zero)
    places_3d = Unsqueeze(places, two)
    boxes = GatherND<batch_dims = 1>(all_boxes, places_3d)
    labels = GatherElements<axis = 1>(all_labels, places)
    kept_scores = GatherElements<axis = 1>(all_scores, places)
    scores = Where(padding, nothing, kept_scores)
    crops_shape = Concat<axis = 0>(batch_and_3, crop_size)
    size = Shape<start = 2>(x)
"""
_PASTE = "crops = Expand(crop, crops_shape) masks = opgraft.PasteMasks{}(crops, boxes, size)"
_MASKS = {
    None: ("", ""),
    "crops": (", float[b, 3, 4, 4] masks", "masks = Expand(crop, crops_shape)"),
    "soft": (", float[b, 3, h, w] masks", _PASTE.format("")),
    "binary": (", bool[b, 3, h, w] masks", _PASTE.format("<output_type = 9>")),
}
_KEYPOINTS = (
    ", float[b, 3, 2, 3] keypoints",
    "points = Reshape(boxes, pairs) keypoints = Pad(points, one_more, visible)",
)
_WEIGHTS = {
    "quarter": np.float32(0.25),
    "white": np.float32(255),
    "nothing": np.float32(0),
    "visible": np.float32(1),
    "zero": 0,
    "two": [2],
    "three": [3],
    "sides": [2, 3],
    "each_label": [1, 2, 3],
    "crop": CROP,
    "crop_size": [4, 4],
    "pairs": [0, 0, 2, 2],
    "one_more": [0] * 7 + [1],
}


def save(
    path="m.onnx",
    masks="crops",
    uint8=True,
    size="h, w",
    batch="b",
    shift=0,
    keypoints=False,
    **more,
):
    """With a float input, the record is of version 1, as the first release wrote it."""
    record = {"masks": masks and "masks", "mask_kind": masks or "soft", "mask_size": 4}
    record |= {"class_names": NAMES, "format_version": 1 + uint8}
    given, first = f"float[{batch}, 3, {size}]", "x = Identity(images)"
    if uint8:
        record["input"] = {"dtype": "uint8", "channels_last": True, "white": 255}
        given = f"uint8[{batch}, {size}, 3]"
        first = "f = Cast<to = 1>(images) t = Transpose<perm = [0, 3, 1, 2]>(f) x = Div(t, white)"
    extras = [_MASKS[masks]]
    if keypoints:
        extras.append(_KEYPOINTS)
        record["keypoints"] = "keypoints"
    outputs, last = (" ".join(part) for part in zip(*extras, strict=True))
    text = f"""({given} images) => (
        float[b, 3, 4] boxes, float[b, 3] scores, int64[b, 3] labels, int64[b] counts {outputs}
    ) {{ {first} {_BODY} {last} }}"""
    weights = _WEIGHTS | {"grow": np.float32([shift, 0, 1 + shift, 1])}
    model = models.parse(text, **{name: w for name, w in weights.items() if name in text})
    model.metadata_props.add(key="opgraft.detections", value=json.dumps(record | more))
    return models.save(model, path)


BOXES = {"green": (30, 4, 50, 20), "red": (6, 10, 22, 34), "blue": (40, 26, 56, 38)}
LEVELS = {"green": 255, "red": 204, "blue": 102}  # so the scores are 1, 0.8 and 0.4


def scene(path=None, height=40, width=60, shift=0, **options):
    """Draw the three objects, and save them if there is a path."""
    pixels = np.zeros((height, width, 3), np.uint8)
    for name, (left, top, right, bottom) in BOXES.items():
        pixels[top:bottom, left + shift : right + shift, NAMES.index(name) - 1] = LEVELS[name]
    if path:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path, **options)
    return pixels


def confident_boxes(shift=0):
    return np.float32([BOXES["green"], BOXES["red"]]) + np.float32([shift, 0, shift, 0])
