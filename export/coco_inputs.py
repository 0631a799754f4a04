"""A COCO annotation file to MaskTarget's inputs.

python export/coco_inputs.py instances_val2017.json -o batch.npz --images 139 285

Each instance becomes one RoI, its own box. Classes count from 1 in the order of the category ids.
Images are padded to one size, and spare RoIs get class -1, whose weight is 0 in every preset.
Whatever is left out, such as crowd regions, is reported with the annotation's id.
"""

import argparse
import json
import sys
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as rle

import opgraft
from opgraft.detection.coco import encode_segmentation, normalize_id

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


def _is_crowd(annotation: Entry) -> bool:
    return normalize_id(str(annotation.get("iscrowd")).lower()) not in (0, "false", "none", "")


def decode(annotation: Entry, height: int, width: int) -> Mask:
    """Rasterise polygons, flat or as [x, y] pairs, and run lengths, as a list or compressed."""
    shape = annotation.get("segmentation") or []
    return np.asarray(rle.decode(encode_segmentation(shape, height, width)), np.uint8)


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
    categories = {normalize_id(category["id"]): category for category in dataset["categories"]}
    if keep_ids:
        if named := [key for key in categories if isinstance(key, str)]:
            raise opgraft.ArgumentError(f"category id {named[0]!r} is no number; drop --keep-ids")
        return {key: int(key) for key in categories}
    # Some tools list the background, or the parent of all categories, as an unused category 0.
    name = str(categories.get(0, {}).get("name"))
    parents = {category.get("supercategory") for key, category in categories.items() if key != 0}
    used = {
        normalize_id(annotation.get("category_id"))
        for annotation in dataset.get("annotations") or []
    }
    if 0 not in used and (name in parents or name.strip("_").lower() == "background"):
        categories.pop(0, None)
    ordered = sorted(categories, key=lambda key: (isinstance(key, str), key))
    return {key: index for index, key in enumerate(ordered, 1)}


def _choose_images(dataset: Entry, image_ids: Sequence[Any]) -> list[Entry]:
    images: dict[int | str, list[Entry]] = defaultdict(list)
    for image in dataset["images"]:
        images[normalize_id(image["id"])].append(image)
    chosen = list(map(normalize_id, image_ids)) or list(images)[:DEFAULT_IMAGES]
    if not chosen:
        raise opgraft.ArgumentError("the file lists no images; export it again with some")
    for key in chosen:
        if key not in images:
            raise opgraft.ArgumentError(f"the file has no image with id {key}; check --images")
        if any(image != images[key][0] for image in images[key]):
            raise opgraft.ArgumentError(f"several images have the id {key}; give each its own")
    annotations = dataset.get("annotations") or []
    if strays := [
        a.get("id") for a in annotations if normalize_id(a.get("image_id")) not in images
    ]:
        _report(
            f"left out, as the file has no image with their image_id: annotation {_some(strays)}"
        )
    return [images[key][0] for key in chosen]


def _size(image: Entry) -> tuple[int, int]:
    height, width = sides = [normalize_id(image.get(side)) for side in ("height", "width")]
    if isinstance(height, str) or isinstance(width, str) or min(height, width) < 1:
        raise opgraft.ArgumentError(f"image {image['id']} has the size {sides}; give its true one")
    return height, width


def _instances(
    image: Entry, annotations: Sequence[Entry], labels: dict[int | str, int]
) -> list[Instance]:
    instances, blank, size = [], [], _size(image)
    for annotation in annotations:
        try:
            if (category := normalize_id(annotation["category_id"])) not in labels:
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
        by_image[normalize_id(annotation.get("image_id"))].append(annotation)
    chosen = [by_image[normalize_id(image["id"])] for image in images]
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


def _save(path: Path, arrays: dict[str, Any], source: Path) -> None:
    """The file appears whole or not at all."""
    if path.exists() and path.samefile(source):
        raise opgraft.ArgumentError(f"{source} would be lost; name another output than {path}")
    if path.exists() and not path.is_file():
        raise opgraft.ArgumentError(f"{path} is not a regular file; name another output")
    (path := path.resolve()).parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        np.savez(unfinished := Path(folder, "inputs.npz"), **arrays)
        unfinished.replace(path)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Write MaskTarget's inputs for some COCO images.")
    parser.add_argument("annotations", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--images", nargs="+", default=(), help="image ids; default: the first two")
    parser.add_argument("--crowds", action="store_true", help="keep crowd regions")
    parser.add_argument("--keep-ids", action="store_true", help="use the category ids as classes")
    given = parser.parse_args(arguments)
    try:
        document = json.loads(given.annotations.read_bytes())
        with warnings.catch_warnings(record=True) as reports:
            warnings.simplefilter("ignore")
            warnings.simplefilter("always", opgraft.OpgraftWarning)
            inputs = coco_inputs(
                document, given.images, crowds=given.crowds, keep_ids=given.keep_ids
            )
        _save(given.output, inputs, given.annotations)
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
