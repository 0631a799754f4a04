"""torchvision's Mask R-CNN, as an example of a factory and of `opgraft.predict`.

opgraft export export/mask_rcnn.py:make -o rcnn.onnx --precision fp16
opgraft export export/mask_rcnn.py:make -o own.onnx --arg checkpoint=own.pt --arg images=photos/
python export/mask_rcnn.py rcnn.onnx photo.jpg -o result.png --json results.json

`opgraft export torchvision:maskrcnn_resnet50_fpn` and `opgraft predict` do the same, and more.
"""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import opgraft


def make(
    checkpoint: str | None = None,
    images: str | None = None,
    model: str | None = None,
    masks: Any = "soft",
    **settings: Any,
) -> tuple[Any, Any]:
    """Return a detector with a float input, and the photographs that its export is checked on.

    Args:
        checkpoint: your own weights. Those of an R-CNN with a ResNet-50 need no `model`.
        images: a photograph in which the model finds objects, or a folder of them.
        model: the name of one of torchvision's detectors.
        masks: "soft", "binary" or "crops".
        settings: for `load_detector`, such as `min_size=600` or `box_score_thresh=0.3`.
    """
    name = None if checkpoint and not model else f"torchvision:{model or 'maskrcnn_resnet50_fpn'}"
    detector = opgraft.torch.load_detector(
        name, checkpoint=checkpoint, inputs=images, masks=masks, pixels="float", **settings
    )
    return detector, images


def coco_results(found: "opgraft.Prediction", image_id: int | str) -> list[dict[str, Any]]:
    results: list[dict[str, Any]] = []
    rows = zip(found.boxes.tolist(), found.scores.tolist(), found.labels.tolist(), strict=True)
    for (left, top, right, bottom), score, label in rows:
        box = [left, top, right - left, bottom - top]
        results.append({"image_id": image_id, "category_id": label, "bbox": box, "score": score})
    for result, mask in zip(results, found.rle() or (), strict=False):
        result["segmentation"] = mask
    return results


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Find the objects in a photograph.")
    parser.add_argument("model", type=Path, help="an exported detector, or its engine")
    parser.add_argument("photo", type=Path)
    parser.add_argument("-o", "--output", type=Path, help="draw them into this picture")
    parser.add_argument(
        "--json", nargs="?", const="-", metavar="FILE", help="write COCO results, or print them"
    )
    parser.add_argument("--image-id", type=int, help="default: the photograph's name")
    parser.add_argument("--min-score", type=float, default=0.5, help="the least that is drawn")
    given = parser.parse_args(arguments)
    if not (given.output or given.json):
        parser.error("give -o for a picture, --json for COCO results, or both")
    if given.output and given.output.suffix.lower() not in (".jpg", ".jpeg", ".png"):
        parser.error("name the picture with one of .jpg, .jpeg, .png")
    for target in map(Path, filter(None, (given.output, given.json))):
        if target.exists() and any(map(target.samefile, (given.photo, given.model))):
            raise opgraft.ArgumentError(f"{target} is an input, and would be lost; choose another")

    with opgraft.load(given.model) as model:
        if given.output:
            found = next(opgraft.predict(model, given.photo, min_score=given.min_score))
            found.draw().save(given.output)
        if not given.json:
            return
        found = next(opgraft.predict(model, given.photo, min_score=0))
    # COCO names its photographs by their ids.
    number = given.photo.stem.rpartition("_")[2]
    own_id = int(number) if number.isdecimal() else given.photo.stem
    text = json.dumps(coco_results(found, own_id if given.image_id is None else given.image_id))
    if given.json == "-":
        print(text)
    else:
        Path(given.json).write_text(text)


if __name__ == "__main__":
    try:
        main()
    except (opgraft.OpgraftError, OSError) as error:
        sys.exit(f"error: {error}")
