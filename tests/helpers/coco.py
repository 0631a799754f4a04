"""COCO files for the tests, and AP by pycocotools alone."""

import contextlib
import io
import json
from pathlib import Path

import numpy as np
from pycocotools import mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

FIELDS = {"bbox": "box_ap", "segm": "mask_ap", "keypoints": "keypoint_ap"}


def results_of(found, image_id):
    """Turn one image's tensors, as torchvision and transformers return them, into COCO results."""
    results = []
    for row, (left, top, right, bottom) in enumerate(found["boxes"].tolist()):
        entry = {"image_id": image_id, "bbox": [left, top, right - left, bottom - top]}
        entry |= {"category_id": int(found["labels"][row]), "score": float(found["scores"][row])}
        if "masks" in found:
            entry["segmentation"] = mask.encode(np.asfortranarray(found["masks"][row, 0] >= 0.5))
        if "keypoints" in found:
            entry["keypoints"] = found["keypoints"][row].flatten().tolist()
        results.append(entry)
    return results


def write_annotations(path, sizes, objects, names):
    """`sizes` has each file's height and width. The images' ids count from 1."""
    images = [
        {"id": number, "file_name": name, "height": height, "width": width}
        for number, (name, (height, width)) in enumerate(sizes.items(), 1)
    ]
    annotations = [
        entry | {"id": number, "iscrowd": 0, "area": entry["bbox"][2] * entry["bbox"][3]}
        for number, entry in enumerate(objects, 1)
    ]
    categories = [{"id": label, "name": name} for label, name in names.items()]
    document = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    Path(path).write_text(json.dumps(document))
    return path


def average_precision(annotations, results, kind, sigmas=None):
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(annotations)
        job = COCOeval(truth, truth.loadRes([dict(entry) for entry in results]), kind)
        if sigmas:
            job.params.kpt_oks_sigmas = np.array(sigmas)
        job.evaluate()
        job.accumulate()
        job.summarize()
    return job.stats[0]
