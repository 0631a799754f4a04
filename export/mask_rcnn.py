"""torchvision's Mask R-CNN, with dynamic batch, height and width.

opgraft export export/mask_rcnn.py:make -o rcnn.onnx --precision fp16
opgraft export export/mask_rcnn.py:make -o own.onnx --arg checkpoint=own.pt --arg images=photos/
python export/mask_rcnn.py rcnn.onnx photo.jpg -o result.png --json results.json
"""

import argparse
import json
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detections import coco_results, draw
from matplotlib import cbook
from PIL import Image

import opgraft
from opgraft.inputs.images.decoding import read_photograph
from opgraft.support import files, protection

_PHOTO_TYPES = (".jpg", ".jpeg", ".png")
_MOST_PHOTOS = 4


def _pretrained(name: str, settings: dict[str, Any]) -> tuple[Any, list[str]]:
    from torchvision import models

    weights = models.get_model_weights(name).DEFAULT
    try:
        return models.get_model(name, weights=weights, **settings), weights.meta["categories"]
    except OSError as error:
        raise opgraft.OpgraftError(
            f"cannot download {weights.url} ({error}); fetch it elsewhere, and pass --arg "
            "checkpoint=FILE"
        ) from error


def _trained(checkpoint: str, settings: dict[str, Any]) -> tuple[Any, list[str]]:
    """The weights tell which model they are of."""
    from checkpoints import read_weights
    from torchvision import models

    weights = read_weights(checkpoint)
    kind = "maskrcnn" if weights.has("roi_heads.mask_head") else "fasterrcnn"
    if weights.has("roi_heads.keypoint_head"):
        raise opgraft.ArgumentError(f"{checkpoint} predicts keypoints, which are not supported")
    name = f"{kind}_resnet50_fpn{'_v2' if weights.has('roi_heads.box_head.0') else ''}"
    known = models.get_model_weights(name).DEFAULT
    if Path(checkpoint).name == Path(known.url).name:
        # torchvision's own file, whose first version was trained with no epsilon.
        model = models.get_model(name, weights=None, weights_backbone=None, **settings)
        weights.load_into(model)
        for layer in () if name.endswith("_v2") else model.modules():
            if hasattr(layer, "running_var"):
                layer.eps = 0.0
        return model, known.meta["categories"]
    settings = settings | {"num_classes": weights.classes}
    weights.load_into(model := models.get_model(name, weights_backbone=None, **settings))
    return model, []


def _photos(images: str | None) -> list[Path]:
    if images is None:
        # Matplotlib's sample, a public-domain portrait of Grace Hopper by the US Navy.
        return [Path(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))]
    path = Path(str(images))
    listed = sorted(path.glob("[!.]*")) if path.is_dir() else []
    return [p for p in listed if p.suffix.lower() in _PHOTO_TYPES][:_MOST_PHOTOS] or [path]


def make(
    checkpoint: str | None = None,
    images: str | None = None,
    model: str = "maskrcnn_resnet50_fpn",
    masks: Any = "soft",
    **settings: Any,
) -> tuple[Any, Any]:
    """Return a detector and the photographs that its export is checked on.

    Args:
        checkpoint: your own weights for a ResNet-50 Mask R-CNN or Faster R-CNN, v1 or v2.
        images: a photograph in which the model finds objects, or a folder of them.
        model: which of torchvision's pretrained models, if there is no checkpoint.
        masks: "soft", "binary" or "crops".
        settings: for torchvision, such as `min_size=600` or `box_score_thresh=0.3`.
    """
    import torch

    photos = [
        torch.tensor(read_photograph(path)).permute(2, 0, 1) / 255 for path in _photos(images)
    ]
    built, names = _trained(checkpoint, settings) if checkpoint else _pretrained(model, settings)
    return opgraft.torch.Detector(built, masks=masks, class_names=names), photos


def _arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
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
    if given.output and given.output.suffix.lower() not in _PHOTO_TYPES:
        parser.error(f"name the picture with one of {', '.join(_PHOTO_TYPES)}")
    if math.isnan(given.min_score):
        parser.error("--min-score must be a number")
    return given


@protection.job()
def main(arguments: Sequence[str] | None = None) -> None:
    given = _arguments(arguments)
    photo, to_file = read_photograph(given.photo) / 255, given.json not in (None, "-")
    targets = [*[given.output] * bool(given.output), *[given.json] * to_file]
    with opgraft.load(given.model) as model:
        files.check_outputs(*targets)
        if (declared := model.detections) is None:
            raise opgraft.ArgumentError(
                f"{given.model} is not a detector; export one with export/mask_rcnn.py:make"
            )
        found = model.run({"images": photo.transpose(2, 0, 1)[None]})
    # COCO names its photographs by their ids.
    number = given.photo.stem.rpartition("_")[2]
    image_id = int(number) if number.isdecimal() else given.photo.stem
    image_id = image_id if given.image_id is None else given.image_id
    results = json.dumps(coco_results(found, image_id, photo.shape[:2])) if given.json else ""
    if targets:
        with files.writing(*targets) as opened:
            if given.output:
                kind = Image.registered_extensions()[given.output.suffix.lower()]
                draw(photo, found, declared.class_names, given.min_score).save(opened[0], kind)
            if to_file:
                opened[-1].write(results.encode())
    if given.json == "-":
        print(results)


if __name__ == "__main__":
    try:
        main()
    except opgraft.OpgraftError as error:
        sys.exit(f"error: {error}")
