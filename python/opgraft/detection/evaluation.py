"""`opgraft.evaluate`: a detector's average precision on annotated images, by pycocotools."""

import contextlib
import difflib
import functools
import io
import itertools
import re
import statistics
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from opgraft.detection import coco
from opgraft.detection.coco import Annotation, Entry, Id, ImageEntry, normalize_id
from opgraft.detection.frames import Frame, read_ahead
from opgraft.detection.inference import open_predictor
from opgraft.detection.prediction import Prediction
from opgraft.errors import ArgumentError, FileError, MissingFileError, listed, warn
from opgraft.inputs.images import decoding
from opgraft.onnx_model.metadata.detector import Detections
from opgraft.operators.base.arrays import Array
from opgraft.runtime.model import Model
from opgraft.support import files

_FIELDS = {"bbox": "box_ap", "segmentation": "mask_ap", "keypoints": "keypoint_ap"}


@dataclass(frozen=True)
class AveragePrecision:
    """COCO's AP, from 0 to 1. It is None where the model or the annotations lack that part."""

    box_ap: float | None = None  # of the boxes
    mask_ap: float | None = None  # of the masks
    keypoint_ap: float | None = None  # of the keypoints

    def drop_to(self, other: "AveragePrecision") -> float:
        """Return the largest loss of AP. A part that `other` lacks is lost entirely."""
        pairs = ((getattr(self, name), getattr(other, name)) for name in _FIELDS.values())
        return max((own - (theirs or 0) for own, theirs in pairs if own is not None), default=0.0)


@dataclass(frozen=True)
class Evaluation(AveragePrecision):
    """What `evaluate` returns: the AP over all classes, and more."""

    per_class: dict[str, AveragePrecision] = field(default_factory=dict)  # by category name
    images: int = 0  # how many there were
    ms_per_image: float = 0  # the median time of the model
    results: list[Entry] = field(default_factory=list, repr=False)  # COCO's result file


def _some(items: Sequence[object]) -> str:
    return listed(map(repr, items), 5)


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


def _find_files(images: Iterable[ImageEntry], folder: Path) -> dict[Id, Path]:
    names = {image.id: PureWindowsPath(image.file_name) for image in images}  # for both separators
    uses = Counter(name.name for name in set(names.values()))
    paths = {key: _find_file(folder, name, uses[name.name] == 1) for key, name in names.items()}
    if missing := [str(path) for path in paths.values() if not path.is_file()]:
        raise MissingFileError(
            f"{len(missing)} of {len(paths)} annotated images do not exist: {_some(missing)}; "
            "give `images` the folder in which each file_name is found"
        )
    return paths


def _coco_results(found: Prediction, image: Id, categories: dict[int, Id]) -> list[Entry]:
    """A detection whose label has no category is left out."""
    boxes, masks, entries = found.boxes.astype(np.float64), found.rle(), []
    boxes[:, 2:] -= boxes[:, :2]
    for row, label in enumerate(found.labels.tolist()):
        entry: Entry = {"image_id": image, "category_id": categories.get(label)}
        entry |= {"bbox": boxes[row].tolist(), "score": float(found.scores[row])}
        if masks is not None:
            entry["segmentation"] = masks[row]
        if found.keypoints is not None:
            entry["keypoints"] = found.keypoints[row].ravel().tolist()
        entries.append(entry)
    return [entry for entry in entries if entry["category_id"] is not None]


class Dataset:
    """A COCO file with its images on disk, on which any number of models can be evaluated."""

    def __init__(self, annotations: files.PathLike, images: files.PathLike) -> None:
        document = coco.read_annotations(annotations)
        self._path, self._annotations = annotations, document.annotations
        listed = {normalize_id(image.id): image for image in document.images}
        # pycocotools sorts them too, and the order decides between equal scores.
        order = sorted(listed, key=lambda key: (isinstance(key, str), key))
        self._images = {key: listed[key] for key in order}
        self._categories = {category.id: category for category in document.categories}
        self._annotated = {a.category_id for a in self._annotations if not a.iscrowd}
        if not self._annotated:
            raise FileError(
                f"{annotations} has no annotations but crowd regions, which do not count; give a "
                "file with objects whose iscrowd is 0"
            )
        self._files = _find_files(self._images.values(), files.as_path(images, "folder of images"))
        files.protect(*self._files.values())

    @functools.cached_property
    def _ignores_exif(self) -> bool:
        """Tools differ in whether they turn an image. The listed sizes show what this one did."""
        for entry in self._images.values():
            with decoding.open_image(self._files[entry.id]) as image:
                image.load()
                size, turn = image.size, decoding.exif_turn(image)
                if entry.width and turn is not None and image.transpose(turn).size != size:
                    return (entry.width, entry.height) == size
        warn("some images have an EXIF orientation; their annotations are taken to be upright")
        return False

    def _pixels(self, entry: ImageEntry) -> Array:
        with decoding.open_image(path := self._files[entry.id]) as image:
            image.load()
            ways = [True] if decoding.exif_turn(image) is None else [True, False]
            read = [decoding.rgb_pixels(image, upright=upright) for upright in ways]
        listed = (entry.height, entry.width)
        fitting = [pixels for pixels in read if 0 in listed or pixels.shape[:2] == listed]
        if not fitting:
            raise FileError(
                f"{path} has the height and width {read[0].shape[:2]}, but {self._path} lists "
                f"{listed}; give the images that were annotated, at that size"
            )
        return fitting[-1] if len(fitting) > 1 and self._ignores_exif else fitting[0]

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

    def _ground_truth(self, part: str) -> list[Entry]:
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
        unmasked = [a.id for a in self._annotations if not a.segmentation]
        if part == "segmentation" and unmasked:
            warn(f"the mask AP leaves out annotations with no segmentation: {_some(unmasked)}")
        return entries

    def _keypoint_sigmas(self, count: int, of_people: Array) -> Array:
        """Return how far each of a model's `count` keypoints may be off, relative to the object."""
        if wrong := [a for a in self._annotations if len(a.keypoints) not in (0, 3 * count)]:
            raise ArgumentError(
                f"the model gives {count} keypoints, but annotation {wrong[0].id} has "
                f"{len(wrong[0].keypoints) / 3:g}; give the annotations for this model"
            )
        stated = {tuple(c.sigmas) for c in self._categories.values() if c.sigmas}
        if len(stated) > 1 or any(len(sigmas) != count for sigmas in stated):
            raise FileError(f"the categories in {self._path} must share one list of {count} sigmas")
        if stated or count == len(of_people):
            return np.array(stated.pop()) if stated else of_people
        warn(
            f"COCO's sigmas are for 17 keypoints, so their mean, {of_people.mean():.3f}, is used; "
            'to choose others, add a list "sigmas" to the category'
        )
        return np.full(count, of_people.mean())

    def _numbers_do_not_fit(self, cause: str) -> ArgumentError:
        return ArgumentError(
            f"without names, the model's labels must be the category ids in {self._path}, but "
            f"{cause}; export the model with its class names, and give each category a name"
        )

    def _match_numbers(self, record: Detections) -> dict[int, Id]:
        for key in self._annotated:
            if isinstance(key, str) or not record.background <= key < (record.classes or np.inf):
                raise self._numbers_do_not_fit(f"the model has no class {key!r}")
        return {key: key for key in self._categories if isinstance(key, int)}

    def _match_names(self, record: Detections) -> dict[int, Id]:
        """Return the category of each label that has one."""
        matched: dict[int, Id] = {}
        classes = dict(itertools.islice(enumerate(record.class_names), record.background, None))
        by_name: dict[str, list[Id]] = {}
        for key, category in self._categories.items():
            by_name.setdefault(_plain(category.name), []).append(key)
        for label, name in classes.items():
            # Roboflow lists an unused parent category, which may have the name of a real one.
            alike = by_name.get(_plain(name), [])
            alike = [key for key in alike if key in self._annotated] or alike[:1]
            exact = [key for key in alike if self._categories[key].name == name]
            if len(alike := exact or alike) > 1 and label not in alike:
                raise ArgumentError(
                    f"the categories {_some(alike)} in {self._path} are all called {name!r}; give "
                    "each its own name"
                )
            if alike:
                matched[label] = label if len(alike) > 1 else alike[0]

        spare_classes = [name for label, name in classes.items() if label not in matched]
        keys = self._annotated - set(matched.values())
        names = sorted(self._categories[key].name for key in keys)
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
        return matched

    def _indexed(self, entries: list[Entry]) -> Any:
        """pycocotools needs ids that it can sort, so it gets each one's place in its list."""
        images = {image.id: number for number, image in enumerate(self._images.values())}
        categories = {key: number for number, key in enumerate(self._categories)}
        index = COCO()
        index.dataset = {
            "images": [vars(image) | {"id": images[image.id]} for image in self._images.values()],
            "categories": [{"id": number} for number in categories.values()],
            # It takes the id 0 for "no match". A result's area has no part in the main figure.
            "annotations": [{"area": 0, **entry, "id": n} for n, entry in enumerate(entries, 1)],
        }
        for entry in index.dataset["annotations"]:
            entry["image_id"] = images[entry["image_id"]]
            entry["category_id"] = categories[entry["category_id"]]
        index.createIndex()
        return index

    def _precisions(self, part: str, truth: list[Entry], results: list[Entry]) -> dict[Id, float]:
        """Return the AP of each category that has objects."""
        with contextlib.redirect_stdout(io.StringIO()):
            kind = "segm" if part == "segmentation" else part
            job = COCOeval(self._indexed(truth), self._indexed(results), kind)
            # Only the main figure is needed: objects of all sizes, and the longest list.
            job.params.areaRng, job.params.maxDets = job.params.areaRng[:1], job.params.maxDets[-1:]
            if part == "keypoints" and results:
                count = len(results[0][part]) // 3
                job.params.kpt_oks_sigmas = self._keypoint_sigmas(count, job.params.kpt_oks_sigmas)
            job.evaluate()
            job.accumulate()
        means = job.eval["precision"].mean(axis=(0, 1, 3, 4)).tolist()
        return {key: mean for key, mean in zip(self._categories, means, strict=True) if mean >= 0}

    def evaluate(
        self, model: Any, progress: Callable[[int, int], None] | None = None, **options: Any
    ) -> Evaluation:
        """`model` is a path, a `Model` or behaves like one. `options` are those of `load`."""
        images, results, seconds = self._images.values(), list[Entry](), list[float]()
        with open_predictor(model, 0.0, **options) as predictor:
            record = predictor.record
            has_names = record.class_names and any(c.name for c in self._categories.values())
            categories = self._match_names(record) if has_names else self._match_numbers(record)
            truths = {"bbox": self._ground_truth("bbox")}
            for part, output in (("segmentation", record.masks), ("keypoints", record.keypoints)):
                if output and any(getattr(annotation, part) for annotation in self._annotations):
                    truths[part] = self._ground_truth(part)
            frames = (Frame(self._pixels(image), self._files[image.id]) for image in images)
            prepared = read_ahead(map(predictor.prepare, frames))
            for image, frame in zip(images, prepared, strict=True):
                found = predictor.predict(frame)
                # Labels that are no category show that model and file count differently.
                strays = set(found.labels[found.scores >= 0.5].tolist()) - categories.keys()
                if strays and not has_names:
                    raise self._numbers_do_not_fit(f"the model finds the label {min(strays)}")
                results += _coco_results(found, image.id, categories)
                seconds.append(predictor.seconds)
                if progress:
                    progress(len(seconds), len(images))
        tables = {_FIELDS[part]: self._precisions(part, truths[part], results) for part in truths}
        names = {k: c.name or str(k) for k, c in self._categories.items() if k in self._annotated}
        uses, per_class = Counter(names.values()), {}
        for key, name in names.items():
            figures = {metric: table.get(key) for metric, table in tables.items()}
            per_class[name if uses[name] == 1 else f"{name} ({key})"] = AveragePrecision(**figures)
        return Evaluation(
            **{name: statistics.fmean(table.values()) for name, table in tables.items() if table},
            per_class=per_class,
            images=len(images),
            ms_per_image=1000 * statistics.median(seconds),
            results=results,
        )


def evaluate(
    model: files.PathLike | Model, annotations: files.PathLike, images: files.PathLike
) -> Evaluation:
    """Measure a detector's AP for boxes, masks and keypoints, by the rules of pycocotools.

    Categories are matched to classes by name, or by number if there are no names.

    Args:
        model: a detector's ONNX file or engine, or a loaded `Model`.
        annotations: a COCO file.
        images: the folder in which each `file_name` is found.
    """
    return Dataset(annotations, images).evaluate(model)
