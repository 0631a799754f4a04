"""Reads a COCO annotation file, as annotation tools and scripts really write it."""

import json
from collections import Counter
from typing import Annotated, Any, TypeVar

import numpy as np
import pydantic
from pycocotools import mask as rle
from pydantic import BaseModel, FiniteFloat, NonNegativeInt

from opgraft.errors import FileError
from opgraft.operators.base.arrays import Array
from opgraft.support import files

Id = int | str
Entry = dict[str, Any]  # an annotation or a result, as pycocotools takes it


def normalize_id(value: object) -> Id:
    """Tables and scripts write one id as 7, 7.0 or "7"."""
    whole, _, fraction = (text := str(value).strip()).partition(".")
    return int(whole) if whole.removeprefix("-").isdecimal() and not fraction.strip("0") else text


_Reference = Annotated[Id, pydantic.BeforeValidator(normalize_id)]


class _Lenient(BaseModel):
    model_config = pydantic.ConfigDict(coerce_numbers_to_str=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_blanks(cls, entry: Any) -> Any:
        if not isinstance(entry, dict):
            return entry
        return {key: value for key, value in entry.items() if value not in (None, "")}


class Category(_Lenient):
    id: _Reference
    name: str = ""
    sigmas: list[Annotated[FiniteFloat, pydantic.Field(gt=0)]] = []  # the spread of each keypoint


class ImageEntry(_Lenient):
    id: int | str  # as it is written, since a result file must repeat it
    file_name: str
    height: NonNegativeInt = 0
    width: NonNegativeInt = 0


class Annotation(_Lenient):
    id: Any = None
    image_id: _Reference
    category_id: _Reference
    bbox: list[FiniteFloat] = []
    area: FiniteFloat | None = None
    iscrowd: bool = False
    segmentation: Any = None
    keypoints: list[FiniteFloat] = []


class _Categories(BaseModel):
    categories: list[Category]


class Annotations(_Categories):
    images: list[ImageEntry]
    annotations: list[Annotation]


_Schema = TypeVar("_Schema", bound=_Categories)


def _check_ids(path: files.PathLike, kind: str, entries: list[Category] | list[ImageEntry]) -> None:
    # An entry that is repeated unchanged, as by merging two files, is harmless.
    distinct = {(normalize_id(entry.id), entry.model_dump_json()) for entry in entries}
    if twice := [key for key, count in Counter(key for key, _ in distinct).items() if count > 1]:
        raise FileError(f"several {kind} in {path} have the id {twice[0]}; give each its own id")


def _read(path: files.PathLike, schema: type[_Schema]) -> _Schema:
    try:
        document = schema.model_validate(json.loads(files.read_text(path, "annotation file")))
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        place = "".join(f"[{part!r}]" for part in first["loc"]) or "the top"
        raise FileError(
            f"{path} is not a COCO annotation file: at {place}, {first['msg'].lower()}; it must be "
            "a JSON object with images, categories and annotations"
        ) from None
    except (ValueError, RecursionError) as error:
        raise FileError(f"{path} is not JSON ({error}); save it as JSON in UTF-8") from None
    _check_ids(path, "categories", document.categories)
    return document


def read_categories(path: files.PathLike) -> dict[Id, str]:
    """Return each category's name by its id. The file needs no images or annotations."""
    document = _read(path, _Categories)
    return {category.id: category.name.strip() for category in document.categories}


def read_annotations(path: files.PathLike) -> Annotations:
    """Read a file in which each annotation belongs to a listed image and category."""
    document = _read(path, Annotations)
    _check_ids(path, "images", document.images)
    known = {
        "image_id": {normalize_id(image.id) for image in document.images},
        "category_id": {category.id for category in document.categories},
    }
    for annotation in document.annotations:
        for field, ids in known.items():
            if (value := getattr(annotation, field)) not in ids:
                raise FileError(
                    f"annotation {annotation.id} in {path} has the {field} {value}, which the file "
                    "does not list; add that entry, or remove the annotation"
                )
    return document


def _decompress(text: str) -> Array:
    """Read COCO's text form. pycocotools can hang on one that does not fit its image."""
    # A character holds five bits of a number, and a sixth that says whether more follow.
    codes = np.frombuffer(text.encode(), np.uint8).astype(np.int64) - ord("0")
    ends = np.flatnonzero((codes & 32) == 0)
    lengths = np.diff(ends, prepend=-1)
    starts = ends + 1 - lengths
    shifts = 5 * (np.arange(len(codes)) - starts.repeat(lengths))
    runs = np.add.reduceat((codes & 31) << shifts, starts)
    runs -= (codes[ends] >> 4 & 1) << 5 * lengths  # the highest bit is the sign
    # From the fourth on, a number is the difference from the last but one.
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    return runs


def _from_runs(shape: dict[str, Any], height: int, width: int) -> Any:
    size, counts = [normalize_id(side) for side in shape["size"]], shape["counts"]
    if size != [height, width]:
        raise ValueError(f"its mask has size {size}, but its image is {[height, width]}")
    runs = _decompress(counts) if isinstance(counts, str) else np.array(counts, np.float64)
    if (runs < 0).any() or (runs % 1).any() or runs.sum() != height * width:
        raise ValueError("its run lengths do not add up to the image's pixels")
    return rle.frPyObjects({"size": size, "counts": runs.astype(int).tolist()}, height, width)


def _from_polygon(polygon: Any, height: int, width: int) -> Any:
    outline = np.array(polygon, np.float64).ravel()
    if outline.size % 2:
        raise ValueError("a polygon has an odd number of coordinates")
    # pycocotools walks along every edge, however far outside the image it goes.
    if not (np.abs(outline) <= 16 * max(height, width)).all():
        raise ValueError("a polygon has a point that is not a number, or is far outside the image")
    # A polygon of fewer than three points has no area, and pycocotools misreads it.
    return rle.frPyObjects([outline.tolist() if outline.size >= 6 else [0] * 6], height, width)[0]


def encode_segmentation(shape: Any, height: int, width: int) -> Any:
    """Return run lengths for polygons, flat or as [x, y] pairs, or for any form of run lengths.

    Raises ValueError, TypeError or LookupError for anything else.
    """
    if not isinstance(shape, list | dict):
        raise ValueError(f"its segmentation {shape!r:.40} holds neither polygons nor run lengths")
    parts: list[Any] = shape if isinstance(shape, list) else [shape]
    if not any(isinstance(p, dict) or np.size(p) > 2 for p in parts):
        parts = [parts]  # the numbers or the points of one polygon
    if len(parts) == 1 and np.size(parts[0]) == 4:  # a rectangle, by two opposite corners
        parts = [np.ravel(parts[0])[[0, 1, 2, 1, 2, 3, 0, 3]]]
    encoded = [
        (_from_runs if isinstance(part, dict) else _from_polygon)(part, height, width)
        for part in parts
    ]
    return encoded[0] if len(encoded) == 1 else rle.merge(encoded)
