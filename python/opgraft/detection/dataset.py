"""Joins a COCO file with its images on disk, and its categories with a model's classes."""

import difflib
import functools
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path, PureWindowsPath

import numpy as np
from pycocotools import mask as rle

from opgraft.detection import coco
from opgraft.detection.coco import Annotation, Entry, Id, ImageEntry, normalize_id
from opgraft.detection.frames import Frame
from opgraft.errors import ArgumentError, FileError, MissingFileError, warn
from opgraft.inputs.images import decoding
from opgraft.onnx_model.metadata.detector import Detections
from opgraft.operators.base.arrays import Array
from opgraft.support import files

_MOST_LISTED = 5


def _some(items: Sequence[object]) -> str:
    more = f" and {len(items) - _MOST_LISTED} more" if len(items) > _MOST_LISTED else ""
    return ", ".join(map(repr, items[:_MOST_LISTED])) + more


def _plain(name: str) -> str:
    """Spell "Traffic_Light" and "traffic light" alike."""
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()


def _find_file(folder: Path, name: PureWindowsPath, is_unique: bool) -> Path:
    """A `file_name` often holds a folder of the machine on which it was annotated.

    macOS also writes accented letters in another Unicode form than other systems do.
    """
    texts = [name.as_posix(), name.name] if is_unique else [name.as_posix()]
    spelled = (unicodedata.normalize(form, text) for text in texts for form in ("NFC", "NFD"))
    paths = (folder / text for text in itertools.chain(texts[:1], spelled))
    return next((path for path in paths if path.is_file()), folder / texts[0])


def _find_files(images: Sequence[ImageEntry], folder: Path) -> list[Path]:
    names = [PureWindowsPath(image.file_name) for image in images]  # which reads both separators
    uses = Counter(name.name for name in set(names))
    paths = [_find_file(folder, name, uses[name.name] == 1) for name in names]
    if missing := [str(path) for path in paths if not path.is_file()]:
        raise MissingFileError(
            f"{len(missing)} of {len(paths)} annotated images do not exist: {_some(missing)}; "
            "give `images` the folder in which each file_name is found"
        )
    return paths


class AnnotatedImages:
    def __init__(self, annotations: files.PathLike, images: files.PathLike) -> None:
        document = coco.read_annotations(annotations)
        self._path, self._annotations = annotations, document.annotations
        self._images = {normalize_id(image.id): image for image in document.images}
        # pycocotools sorts them too, and the order decides between equal scores.
        order = sorted(self._images, key=lambda key: (isinstance(key, str), key))
        self.images = [self._images[key] for key in order]
        self.categories = {category.id: category for category in document.categories}
        self._annotated = {a.category_id for a in self._annotations if not a.iscrowd}
        if not self._annotated:
            raise FileError(
                f"{annotations} has no annotations but crowd regions, which do not count; give a "
                "file with objects whose iscrowd is 0"
            )
        paths = _find_files(self.images, files.as_path(images, "folder of images"))
        self._files = {image.id: path for image, path in zip(self.images, paths, strict=True)}
        files.protect(*paths)

    @functools.cached_property
    def _ignores_exif(self) -> bool:
        """Tools differ in whether they turn an image. The listed sizes show what this one did."""
        for entry in self.images:
            with decoding.open_image(self._files[entry.id]) as image:
                image.load()
                size, turn = image.size, decoding.exif_turn(image)
                if entry.width and turn is not None and image.transpose(turn).size != size:
                    return (entry.width, entry.height) == size
        warn("some images have an EXIF orientation; their annotations are taken to be upright")
        return False

    def _pixels(self, entry: ImageEntry) -> Array:
        with decoding.open_image(path := self._files[entry.id]) as image:
            upright = decoding.rgb_pixels(image)
            is_turned = decoding.exif_turn(image) is not None
            stored = decoding.rgb_pixels(image, upright=False) if is_turned else None
        listed = (entry.height, entry.width)
        fitting = [
            pixels
            for pixels in (upright, stored)
            if pixels is not None and (0 in listed or pixels.shape[:2] == listed)
        ]
        if not fitting:
            raise FileError(
                f"{path} has the height and width {upright.shape[:2]}, but {self._path} lists "
                f"{listed}; give the images that were annotated, at that size"
            )
        return fitting[-1] if len(fitting) > 1 and self._ignores_exif else fitting[0]

    def frames(self) -> Iterator[Frame]:
        return (Frame(self._pixels(entry), self._files[entry.id]) for entry in self.images)

    def has(self, part: str) -> bool:
        return any(getattr(annotation, part) for annotation in self._annotations) or part == "bbox"

    def _entry(self, annotation: Annotation, part: str) -> Entry:
        image = self._images[annotation.image_id]
        if not (image.height and image.width):
            image.height, image.width = self._pixels(image).shape[:2]
        size, mask, box = (image.height, image.width), None, annotation.bbox
        if annotation.segmentation and (part != "bbox" or not any(box)):
            mask = coco.encode_segmentation(annotation.segmentation, *size)
            box = box if any(box) else rle.toBbox(mask).tolist()
        if len(box) != 4:
            raise ValueError("its bbox is not x, y, width and height")
        # A box that was dragged up or to the left has a negative side.
        x, y, width, height = box
        box = [min(x, x + width), min(y, y + height), abs(width), abs(height)]
        area = annotation.area or (box[2] * box[3] if mask is None else float(rle.area(mask)))
        entry = {
            "image_id": image.id,
            "category_id": annotation.category_id,
            "bbox": box,
            "area": abs(area),
            "iscrowd": int(annotation.iscrowd),
            "keypoints": annotation.keypoints,
            "num_keypoints": np.count_nonzero(annotation.keypoints[2::3]),
        }
        if part == "segmentation" and mask is None:
            # With only a box, the object is neither missed nor a false positive.
            return entry | {part: rle.frPyObjects(np.array([box]), *size)[0], "iscrowd": 1}
        return entry | {"segmentation": mask}

    def ground_truth(self, part: str) -> list[Entry]:
        """Return the annotations as pycocotools needs them for one kind of AP."""
        entries = []
        for annotation in self._annotations:
            try:
                entries.append(self._entry(annotation, part))
            except (LookupError, TypeError, ValueError) as error:
                cause = f"{error} is missing" if isinstance(error, KeyError) else error
                raise FileError(
                    f"annotation {annotation.id} in {self._path} is unusable: {cause}; correct or "
                    "remove it"
                ) from error
        if part == "segmentation" and (
            ids := [a.id for a in self._annotations if not a.segmentation]
        ):
            warn(f"the mask AP leaves out annotations with no segmentation: {_some(ids)}")
        return entries

    def keypoint_sigmas(self, count: int, of_people: Array) -> Array:
        """Return how far each of a model's `count` keypoints may be off, relative to the object."""
        if wrong := [a for a in self._annotations if len(a.keypoints) not in (0, 3 * count)]:
            raise ArgumentError(
                f"the model gives {count} keypoints, but annotation {wrong[0].id} has "
                f"{len(wrong[0].keypoints) / 3:g}; give the annotations for this model"
            )
        stated = {tuple(c.sigmas) for c in self.categories.values() if c.sigmas}
        if len(stated) > 1 or any(len(sigmas) != count for sigmas in stated):
            raise FileError(f"the categories in {self._path} must share one list of {count} sigmas")
        if stated or count == len(of_people):
            return np.array(stated.pop()) if stated else of_people
        warn(
            f"COCO's sigmas are for 17 keypoints, so their mean, {of_people.mean():.3f}, is used; "
            'to choose others, add a list "sigmas" to the category'
        )
        return np.full(count, of_people.mean())

    def distinct_names(self) -> dict[Id, str]:
        """Name each category that has objects."""
        names = {k: c.name or str(k) for k, c in self.categories.items() if k in self._annotated}
        uses = Counter(names.values())
        return {key: name if uses[name] == 1 else f"{name} ({key})" for key, name in names.items()}

    def _has_names(self, record: Detections) -> bool:
        return bool(record.class_names) and any(c.name for c in self.categories.values())

    def _numbers_do_not_fit(self, cause: str) -> ArgumentError:
        return ArgumentError(
            f"without names, the model's labels must be the category ids in {self._path}, but "
            f"{cause}; export the model with its class names, and give each category a name"
        )

    def check_labels(self, record: Detections, confident: Sequence[int]) -> None:
        """Labels that are no category show that model and file count their classes differently."""
        if not self._has_names(record) and (strays := set(confident) - self.categories.keys()):
            raise self._numbers_do_not_fit(f"the model finds the label {min(strays)}")

    def match_categories(self, record: Detections) -> dict[int, Id]:
        """Return the category of each label that has one."""
        if self._has_names(record):
            return self._match_names(record)
        for key in self._annotated:
            if isinstance(key, str) or not record.background <= key < (record.classes or np.inf):
                raise self._numbers_do_not_fit(f"the model has no class {key!r}")
        return {key: key for key in self.categories if isinstance(key, int)}

    def _match_names(self, record: Detections) -> dict[int, Id]:
        matched: dict[int, Id] = {}
        classes = dict(itertools.islice(enumerate(record.class_names), record.background, None))
        by_name: dict[str, list[Id]] = {}
        for key, category in self.categories.items():
            by_name.setdefault(_plain(category.name), []).append(key)
        for label, name in classes.items():
            # Roboflow lists an unused parent category, which may have the name of a real one.
            alike = by_name.get(_plain(name), [])
            alike = [key for key in alike if key in self._annotated] or alike[:1]
            exact = [key for key in alike if self.categories[key].name == name]
            if len(alike := exact or alike) > 1 and label not in alike:
                raise ArgumentError(
                    f"the categories {_some(alike)} in {self._path} are all called {name!r}; give "
                    "each its own name"
                )
            if alike:
                matched[label] = label if len(alike) > 1 else alike[0]
        self._check_unmatched(matched, [n for label, n in classes.items() if label not in matched])
        return matched

    def _check_unmatched(self, matched: dict[int, Id], spare_classes: list[str]) -> None:
        keys = self._annotated - set(matched.values())
        names = sorted(self.categories[key].name for key in keys)
        for name in names:
            if close := difflib.get_close_matches(name, spare_classes, n=1, cutoff=0.8):
                raise ArgumentError(
                    f"the model has no class {name!r}; if it means {close[0]!r}, rename that "
                    f"category in {self._path}, and otherwise remove it"
                )
        if keys == self._annotated:
            raise ArgumentError(
                f"no category in {self._path} ({_some(names)}) is a class of the model "
                f"({_some(spare_classes)}); give them the same names"
            )
        if names:
            warn(f"the model has no class {_some(names)}, so the AP of those categories is 0")
