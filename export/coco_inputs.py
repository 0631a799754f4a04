"""A COCO annotation file to MaskTarget's inputs. Needs pycocotools.

python export/coco_inputs.py instances_val2017.json -o batch.npz --images 139 285

Each instance becomes one RoI, its own box. Classes count from 1 in the order of the category ids.
Images are padded to one size, and spare RoIs get class -1, whose weight is 0 in every preset.
Whatever is left out, such as crowd regions, is reported with the annotation's id.
"""

import argparse
import json
import sys
import warnings
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as rle

import opgraft
from opgraft.inputs.files.arrays import write_arrays
from opgraft.support import files, protection

DEFAULT_IMAGES = 2
MOST_PIXELS = 2**33  # of all masks together

Entry = dict[str, Any]
Mask = NDArray[np.uint8]


class Instance(NamedTuple):
    box: tuple[float, float, float, float]
    mask: Mask
    label: int


def _report(message: str) -> None:
    warnings.warn(message, opgraft.OpgraftWarning, stacklevel=2)


def _some(items: Sequence[object]) -> str:
    more = f" and {len(items) - 20} more" if len(items) > 20 else ""
    return ", ".join(map(str, items[:20])) + more


def _key(identifier: object) -> int | str:
    """Tables and scripts write one id as 7, 7.0 or "7"."""
    whole, _, fraction = (text := str(identifier).strip()).partition(".")
    return int(whole) if whole.removeprefix("-").isdecimal() and not fraction.strip("0") else text


def _whole(number: object) -> int:
    if isinstance(key := _key(number), str) or key < 0:
        raise ValueError(f"{number!r:.40} is not a whole number of pixels")
    return key


def _is_crowd(annotation: Entry) -> bool:
    return _key(str(annotation.get("iscrowd")).lower()) not in (0, "false", "none", "")


def _from_runs(shape: Entry, height: int, width: int) -> Mask:
    size, runs = [_whole(side) for side in shape["size"]], shape["counts"]
    if size != [height, width]:
        raise ValueError(f"it has size {size}, but its image is {[height, width]}")
    if isinstance(runs, list):
        if sum(runs := list(map(_whole, runs))) != height * width:
            raise ValueError("its run lengths do not add up to the image's pixels")
        shape = rle.frPyObjects({"size": size, "counts": runs}, height, width)
    else:
        shape = {"size": size, "counts": runs}
    mask = np.asarray(rle.decode(shape), np.uint8)
    # pycocotools leaves the pixels after the last run uninitialised.
    if mask.sum() != rle.area(shape):
        raise ValueError("its run lengths end before the image does")
    return mask


def _from_polygons(polygons: Sequence[Any], height: int, width: int) -> Mask:
    outlines = [np.array(polygon, np.float64).ravel() for polygon in polygons]
    for outline in outlines:
        if outline.size % 2:
            raise ValueError("a polygon has an odd number of coordinates")
        # pycocotools walks every edge, however far outside the image.
        if not (np.abs(outline) <= 16 * max(height, width)).all():
            raise ValueError("a polygon has a point that is no number, or far outside the image")
    if [outline.size for outline in outlines] == [4]:  # a rectangle, by two opposite corners
        outlines = [outlines[0][[0, 1, 2, 1, 2, 3, 0, 3]]]
    # Beside others, a part of one or two points is a speck with no area.
    if not (drawable := [outline.tolist() for outline in outlines if outline.size >= 6]):
        return np.zeros((height, width), np.uint8)
    return np.asarray(rle.decode(rle.merge(rle.frPyObjects(drawable, height, width))), np.uint8)


def decode(annotation: Entry, height: int, width: int) -> Mask:
    """Rasterise polygons, flat or as [x, y] pairs, and run lengths, as a list or compressed."""
    shape = annotation.get("segmentation") or []
    if not isinstance(shape, list | dict):
        raise ValueError(f"its segmentation {shape!r:.40} holds neither polygons nor run lengths")
    parts = shape if isinstance(shape, list) else [shape]
    polygons = [part for part in parts if not isinstance(part, dict)]
    if all(not isinstance(p, list) or (len(p) == 2 and np.ndim(p) == 1) for p in polygons):
        polygons = [polygons]  # the numbers or the points of one polygon
    mask = _from_polygons(polygons, height, width)
    for part in parts:
        if isinstance(part, dict):
            mask |= _from_runs(part, height, width)
    return mask


def corners(annotation: Entry) -> tuple[float, float, float, float]:
    box = np.array(annotation["bbox"], np.float64)
    if box.shape != (4,) or not np.isfinite(box).all():
        raise ValueError(f"its bbox {annotation['bbox']} is not four finite numbers")
    x, y, w, h = box.tolist()
    # A box that was dragged up or to the left has a negative side.
    return min(x, x + w), min(y, y + h), max(x, x + w), max(y, y + h)


def _box(annotation: Entry, mask: Mask) -> tuple[float, float, float, float]:
    rows, columns = (np.flatnonzero(mask.any(axis)).tolist() for axis in (1, 0))
    extent = columns[0], rows[0], columns[-1] + 1, rows[-1] + 1
    if annotation.get("bbox") in (None, [], [0, 0, 0, 0]):
        return extent
    box = corners(annotation)
    slack = 3 + np.tile(np.subtract(extent[2:], extent[:2]), 2) / 4
    visible = np.clip(box, 0, np.tile(mask.shape[::-1], 2))
    if (np.abs(visible - extent) > slack).any():
        _report(
            f"annotation {annotation.get('id')} has the bbox {annotation['bbox']}, but its mask "
            f"spans {list(extent)} as x1, y1, x2, y2; a bbox is x, y, width and height in pixels"
        )
    return box


def _labels(dataset: Entry, keep_ids: bool) -> dict[int | str, int]:
    categories = {_key(category["id"]): category for category in dataset["categories"]}
    if keep_ids:
        if named := [key for key in categories if isinstance(key, str)]:
            raise opgraft.ArgumentError(f"category id {named[0]!r} is no number; drop --keep-ids")
        return {key: int(key) for key in categories}
    # Some tools list the background, or the parent of all categories, as an unused category 0.
    name = str(categories.get(0, {}).get("name"))
    parents = {category.get("supercategory") for key, category in categories.items() if key != 0}
    used = {_key(annotation.get("category_id")) for annotation in dataset.get("annotations") or []}
    if 0 not in used and (name in parents or name.strip("_").lower() == "background"):
        categories.pop(0, None)
    ordered = sorted(categories, key=lambda key: (isinstance(key, str), key))
    return {key: index for index, key in enumerate(ordered, 1)}


def _choose_images(dataset: Entry, image_ids: Sequence[Any]) -> list[Entry]:
    images: dict[int | str, list[Entry]] = defaultdict(list)
    for image in dataset["images"]:
        images[_key(image["id"])].append(image)
    chosen = list(map(_key, image_ids)) or list(images)[:DEFAULT_IMAGES]
    if not chosen:
        raise opgraft.ArgumentError("the file lists no images; export it again with some")
    for key in chosen:
        if key not in images:
            raise opgraft.ArgumentError(f"the file has no image with id {key}; check --images")
        if any(image != images[key][0] for image in images[key]):
            raise opgraft.ArgumentError(f"several images have the id {key}; give each its own")
    annotations = dataset.get("annotations") or []
    if strays := [a.get("id") for a in annotations if _key(a.get("image_id")) not in images]:
        _report(
            f"left out, as the file has no image with their image_id: annotation {_some(strays)}"
        )
    return [images[key][0] for key in chosen]


def _size(image: Entry) -> tuple[int, int]:
    height, width = sides = [_key(image.get(side)) for side in ("height", "width")]
    if isinstance(height, str) or isinstance(width, str) or min(height, width) < 1:
        raise opgraft.ArgumentError(f"image {image['id']} has the size {sides}; give its true one")
    return height, width


def _instances(
    image: Entry, annotations: Sequence[Entry], labels: dict[int | str, int]
) -> list[Instance]:
    instances, blank, size = [], [], _size(image)
    for annotation in annotations:
        try:
            if (category := _key(annotation["category_id"])) not in labels:
                raise ValueError(f"its category {category} is missing from the categories")
            if (mask := decode(annotation, *size)).any():
                instances.append(Instance(_box(annotation, mask), mask, labels[category]))
            else:
                blank.append(annotation.get("id"))
        except (LookupError, TypeError, ValueError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise opgraft.ArgumentError(
                f"annotation {annotation.get('id')} of image {image['id']} is unusable: {cause}; "
                "correct or remove it"
            ) from error
    if blank:
        _report(
            f"left out of image {image['id']}, as their segmentation is missing or covers no "
            f"pixel: annotation {_some(blank)}"
        )
    return instances


def _annotations(dataset: Entry, images: Sequence[Entry], crowds: bool) -> list[list[Entry]]:
    everything = dataset.get("annotations") or []
    if everything and not crowds and all(map(_is_crowd, everything)):
        crowds = True
        _report(
            "every annotation is marked as a crowd, as CVAT marks painted masks, so all are kept"
        )
    by_image = defaultdict(list)
    for annotation in everything:
        by_image[_key(annotation.get("image_id"))].append(annotation)
    chosen = [by_image[_key(image["id"])] for image in images]
    if not crowds and (ids := [a.get("id") for own in chosen for a in own if _is_crowd(a)]):
        _report(f"left out as crowd regions, which --crowds keeps: annotation {_some(ids)}")
    if not any(chosen):
        _report("these images have no annotations; choose others with --images")
    return [[a for a in own if crowds or not _is_crowd(a)] for own in chosen]


def coco_inputs(
    dataset: Entry, image_ids: Sequence[Any] = (), *, crowds: bool = False, keep_ids: bool = False
) -> dict[str, NDArray[Any]]:
    images, labels = _choose_images(dataset, image_ids), _labels(dataset, keep_ids)
    annotations = _annotations(dataset, images, crowds)
    height, width = map(max, zip(*map(_size, images), strict=True))
    if len(images) * max(map(len, annotations)) * height * width > MOST_PIXELS:
        raise opgraft.ArgumentError(
            f"masks of {height}x{width} for these images take over {MOST_PIXELS >> 30} GiB; "
            "choose fewer with --images"
        )
    instances = [_instances(*pair, labels) for pair in zip(images, annotations, strict=True)]
    used = {instance.label for own in instances for instance in own}
    if moved := [f"{key} is class {n}" for key, n in labels.items() if n in used and n != key]:
        _report(f"classes count from 1, unless you pass --keep-ids: category {_some(moved)}")

    count = max(map(len, instances))
    rois = np.zeros((len(images), count, 4), np.float32)
    masks = np.zeros((len(images), count, height, width), np.uint8)
    matches, classes = np.full((2, len(images), count), -1, np.int64)
    for b, own in enumerate(instances):
        for n, (box, mask, label) in enumerate(own):
            rois[b, n], matches[b, n], classes[b, n] = box, n, label
            masks[b, n, : mask.shape[0], : mask.shape[1]] = mask
    return {"rois": rois, "gt_masks": masks, "matches": matches, "cls_targets": classes}


@protection.job()
def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Write MaskTarget's inputs for some COCO images.")
    parser.add_argument("annotations", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--images", nargs="+", default=(), help="image ids; default: the first two")
    parser.add_argument("--crowds", action="store_true", help="keep crowd regions")
    parser.add_argument("--keep-ids", action="store_true", help="use the category ids as classes")
    given = parser.parse_args(arguments)
    try:
        document = json.loads(
            files.check_readable(given.annotations, "annotation file").read_bytes()
        )
        with warnings.catch_warnings(record=True) as reports:
            warnings.simplefilter("ignore")
            warnings.simplefilter("always", opgraft.OpgraftWarning)
            inputs = coco_inputs(
                document, given.images, crowds=given.crowds, keep_ids=given.keep_ids
            )
        write_arrays(given.output, inputs)
    except (opgraft.OpgraftError, OSError) as error:
        sys.exit(f"error: {error}")
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        sys.exit(
            f"error: {given.annotations} is not a COCO instances file ({cause:.200}); it must be "
            "JSON, in UTF-8 or UTF-16, with images, categories and annotations"
        )
    for report in reports:
        print(f"warning: {report.message}", file=sys.stderr)


if __name__ == "__main__":
    main()
