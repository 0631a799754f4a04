"""The demo's own inputs: a few drawn shapes, and proposals around them."""

from collections.abc import Mapping

import matplotlib
import numpy as np
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from opgraft.operators.base.arrays import Array
from opgraft.support import files

_IMAGES, _ROWS, _COLUMNS, _ROIS = 2, 2, 3, 128
_HEIGHT, _WIDTH = 800, 1216
_PICTURE_ROWS, _PICTURE_COLUMNS = 2, 3
_BACKGROUND = (0.1, 0.11, 0.14)


def _shape(kind: int, x: Array, y: Array) -> Array:
    """A shape of radius 1 around the origin."""
    radius, angle = np.hypot(x, y), np.arctan2(x, -y)
    outlines = (
        lambda: radius < 0.7 + 0.3 * np.cos(5 * angle),
        lambda: (radius < 1) & (radius > 0.55),
        lambda: (y < 0.8) & (np.abs(x) < (y + 1) / 1.8),
        lambda: (radius < 1) & (np.hypot(x - 0.45, y + 0.2) > 0.75),
        lambda: (np.minimum(abs(x), abs(y)) < 0.3) & (np.maximum(abs(x), abs(y)) < 1),
        lambda: radius < 0.35 + 0.65 * np.abs(np.cos(2 * angle)),
    )
    return np.asarray(outlines[kind % len(outlines)]())


def draw_inputs(seed: int = 0) -> dict[str, Array]:
    rng = np.random.default_rng(seed)
    instances = _ROWS * _COLUMNS
    masks = np.zeros((_IMAGES, instances, _HEIGHT, _WIDTH), np.uint8)
    boxes = np.zeros((_IMAGES, instances, 4))
    y, x = np.ogrid[:_HEIGHT, :_WIDTH]
    for image, index in np.ndindex(_IMAGES, instances):
        cell = np.array([(index % _COLUMNS + 0.5) / _COLUMNS, (index // _COLUMNS + 0.5) / _ROWS])
        centre, radius = cell * (_WIDTH, _HEIGHT) + rng.uniform(-40, 40, 2), rng.uniform(70, 150)
        across, down = (x - centre[0]) / radius, (y - centre[1]) / radius
        masks[image, index] = _shape(index + image, across, down)
        boxes[image, index] = *(centre - radius), *(centre + radius)
    matches = np.tile(np.arange(_ROIS) % instances, (_IMAGES, 1))
    chosen = np.take_along_axis(boxes, matches[..., None], axis=1)
    jitter = rng.uniform(-0.12, 0.12, chosen.shape) * (chosen[..., 2:3] - chosen[..., :1])
    rois = (chosen + jitter).astype(np.float32)
    return {"rois": rois, "gt_masks": masks, "matches": matches, "cls_targets": matches + 1}


def _pick_rois(masks: Array, rois: Array, matches: Array) -> list[int]:
    """One RoI for each of the largest instances."""
    first: dict[int, int] = {}
    for roi, match in enumerate(matches.tolist()):
        if 0 <= match < len(masks) and np.isfinite(rois[roi]).all():
            first.setdefault(match, roi)
    largest = sorted(first, key=lambda match: -np.count_nonzero(masks[match]))
    return sorted(first[match] for match in largest[: _PICTURE_ROWS * _PICTURE_COLUMNS])


def draw(path: files.PathLike, inputs: Mapping[str, Array], targets: Array) -> None:
    masks, rois, matches = (inputs[name][0] for name in ("gt_masks", "rois", "matches"))
    picked = _pick_rois(masks, rois, matches)
    colours = [matplotlib.colormaps["tab10"](index)[:3] for index in (0, 1, 2, 3, 4, 9)]
    canvas = np.full((*masks.shape[1:], 3), _BACKGROUND, np.float32)
    canvas[masks.any(axis=0)] = 0.35
    for roi, colour in zip(picked, colours, strict=False):
        canvas[masks[matches[roi]] > 0] = colour

    figure = Figure(figsize=(11, 4), layout="constrained")
    left, right = figure.subfigures(1, 2, squeeze=False)[0]
    left.suptitle("Ground-truth masks and proposed boxes")
    right.suptitle(f"Mask targets, {targets.shape[-2]} × {targets.shape[-1]}")
    scene = left.subplots()
    scene.imshow(canvas)
    scene.set_axis_off()
    scene.autoscale(False)
    panels = right.subplots(_PICTURE_ROWS, _PICTURE_COLUMNS).ravel()
    for panel in panels:
        panel.set_axis_off()
    for roi, colour, panel in zip(picked, colours, panels, strict=False):
        x1, y1, x2, y2 = rois[roi].tolist()
        scene.add_patch(Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, edgecolor="white"))
        scene.text(x1, y1, f" {roi}", color="white", va="bottom", clip_on=True)
        shades = LinearSegmentedColormap.from_list("", [_BACKGROUND, colour])
        panel.imshow(targets[0, roi, 0], cmap=shades, vmin=0, interpolation="nearest")
        panel.set_title(f"RoI {roi}, class {inputs['cls_targets'][0, roi]}", fontsize=9)
    with files.writing(path) as (file,):
        figure.savefig(file, format="png", dpi=100)
