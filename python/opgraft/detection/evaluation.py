"""`opgraft.evaluate`: a detector's average precision on annotated images, by pycocotools."""

import contextlib
import io
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from opgraft.detection.coco import Entry, Id
from opgraft.detection.dataset import AnnotatedImages
from opgraft.detection.frames import read_ahead
from opgraft.detection.inference import open_predictor
from opgraft.detection.prediction import Prediction
from opgraft.runtime.model import Model
from opgraft.support import files

_FIELDS = {"bbox": "box_ap", "segmentation": "mask_ap", "keypoints": "keypoint_ap"}
_IOU_TYPES = {"bbox": "bbox", "segmentation": "segm", "keypoints": "keypoints"}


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


def _coco_results(found: Prediction) -> list[Entry]:
    """The category is still the model's label."""
    boxes = found.boxes.astype(np.float64)
    boxes[:, 2:] -= boxes[:, :2]
    points = None if found.keypoints is None else [one.ravel().tolist() for one in found.keypoints]
    columns = {
        "category_id": found.labels.tolist(),
        "bbox": boxes.tolist(),
        "score": found.scores.tolist(),
        "segmentation": found.rle(),
        "keypoints": points,
    }
    given = {name: column for name, column in columns.items() if column is not None}
    return [{name: given[name][row] for name in given} for row in range(len(found))]


def _indexed(images: Sequence[Entry], categories: Sequence[int], entries: Sequence[Entry]) -> Any:
    coco = COCO()
    coco.dataset = {
        "images": images,
        "categories": [{"id": number} for number in categories],
        # pycocotools takes the id 0 for "no match", and changes the entries.
        "annotations": [entry | {"id": number} for number, entry in enumerate(entries, 1)],
    }
    coco.createIndex()
    return coco


class Dataset(AnnotatedImages):
    """Annotated images, on which any number of models can be evaluated."""

    def _precisions(self, part: str, truth: list[Entry], results: list[Entry]) -> dict[Id, float]:
        """Return the AP of each category that has objects."""
        # pycocotools needs ids that it can sort, so it gets each one's place in the list.
        images = [
            {"id": number, "height": image.height, "width": image.width}
            for number, image in enumerate(self.images)
        ]
        image_numbers = {image.id: number for number, image in enumerate(self.images)}
        numbers = {key: number for number, key in enumerate(self.categories)}

        def renumbered(entry: Entry) -> Entry:
            image, category = image_numbers[entry["image_id"]], numbers[entry["category_id"]]
            area = entry.get("area", entry["bbox"][2] * entry["bbox"][3])
            return entry | {"image_id": image, "category_id": category, "area": area}

        with contextlib.redirect_stdout(io.StringIO()):
            both = (
                _indexed(images, range(len(numbers)), list(map(renumbered, entries)))
                for entries in (truth, results)
            )
            job = COCOeval(*both, _IOU_TYPES[part])
            # Only the main figure is needed: objects of all sizes, and the longest list.
            job.params.areaRng, job.params.maxDets = job.params.areaRng[:1], job.params.maxDets[-1:]
            if part == "keypoints" and results:
                count = len(results[0][part]) // 3
                job.params.kpt_oks_sigmas = self.keypoint_sigmas(count, job.params.kpt_oks_sigmas)
            job.evaluate()
            job.accumulate()
        means = job.eval["precision"].mean(axis=(0, 1, 3, 4)).tolist()
        return {key: mean for key, mean in zip(numbers, means, strict=True) if mean >= 0}

    def evaluate(
        self, model: Any, progress: Callable[[int, int], None] | None = None, **options: Any
    ) -> Evaluation:
        """`model` is a path, a `Model` or behaves like one. `options` are those of `load`."""
        results, seconds = list[Entry](), list[float]()
        with contextlib.ExitStack() as stack:
            predictor = open_predictor(stack, model, 0.0, **options)
            record = predictor.record
            categories = self.match_categories(record)
            given = {"bbox": True, "segmentation": record.masks, "keypoints": record.keypoints}
            truths = {
                part: self.ground_truth(part) for part in given if given[part] and self.has(part)
            }
            frames = read_ahead(map(predictor.prepare, self.frames()))
            for image, frame in zip(self.images, frames, strict=True):
                found = predictor.predict(frame)
                self.check_labels(record, found.labels[found.scores >= 0.5].tolist())
                results += [
                    {"image_id": image.id} | entry | {"category_id": category}
                    for entry in _coco_results(found)
                    if (category := categories.get(entry["category_id"])) is not None
                ]
                seconds.append(predictor.seconds)
                if progress:
                    progress(len(seconds), len(self.images))
        tables = {_FIELDS[part]: self._precisions(part, truths[part], results) for part in truths}
        per_class = {
            name: AveragePrecision(**{metric: table.get(key) for metric, table in tables.items()})
            for key, name in self.distinct_names().items()
        }
        return Evaluation(
            **{name: statistics.fmean(table.values()) for name, table in tables.items() if table},
            per_class=per_class,
            images=len(self.images),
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
