"""`opgraft.torch.Detector`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, get_args

import torch
from torch import Tensor, nn

from opgraft.detection.models import boxes
from opgraft.detection.models.boxes import as_weights, corners, in_eval_mode
from opgraft.detection.models.families.two_stage import features_of, layout_of, pool
from opgraft.detection.models.preprocessing import prepare
from opgraft.errors import ArgumentError, choices
from opgraft.onnx_model.metadata.detector import MaskKind
from opgraft.operators.paste_masks.torch import paste_masks

if TYPE_CHECKING:
    from opgraft.detection.models.cuda_graph import Replay


def check_images(images: Any, channels: int) -> None:
    wanted = f"images must be one tensor of the shape (batch, {channels}, height, width)"
    if not isinstance(images, Tensor):
        listed = isinstance(images, list | tuple)
        remedy = "torch.stack images of one size" if listed else "convert it with torch.as_tensor"
        raise ArgumentError(f"{wanted}, got {type(images).__name__}; {remedy}")
    if images.ndim != 4 or images.shape[1] != channels:
        remedy = (
            "add the batch axis with images[None]"
            if images.ndim == 3 and images.shape[0] == channels
            else "move the channels with images.permute(0, 3, 1, 2)"
            if images.ndim == 4 and images.shape[3] == channels
            else "convert them to that form"
        )
        raise ArgumentError(f"{wanted}, got {tuple(images.shape)}; {remedy}")
    if not images.is_floating_point():
        raise ArgumentError(
            f"images must be floats from 0 to 1, got {images.dtype}; pass images.float() / 255"
        )
    if not torch.compiler.is_exporting() and (images.shape[2] == 0 or images.shape[3] == 0):
        raise ArgumentError(f"the images have no pixels: their shape is {tuple(images.shape)}")


class Detector(nn.Module):
    """torchvision's MaskRCNN or FasterRCNN, with no tensor whose shape depends on the data.

    It shares the model's weights and thresholds, changes nothing in it, and never waits for the
    GPU. It always computes as in eval mode, with no gradients. In a float16 model or under
    autocast, the boxes, scores and masks are still float32.

    Args:
        model: an instance of either class, v1 or v2.
        masks: "soft" gives probabilities of the image's size, "binary" those at or above 0.5, and
            "crops" the probabilities within each box, before they are pasted.
        class_names: a name for each label, from the background on. An exported file keeps them.
    """

    def __init__(
        self, model: Any, *, masks: MaskKind = "soft", class_names: Sequence[str] = ()
    ) -> None:
        super().__init__()
        if masks not in get_args(MaskKind):
            raise ArgumentError(f"unknown masks {masks!r}; {choices(masks, get_args(MaskKind))}")
        if isinstance(class_names, str) or not all(isinstance(n, str) for n in class_names):
            raise ArgumentError(f"class_names must be a list of strings, got {class_names!r}")
        self.layout = layout_of(model)
        self.model = model
        self.masks, self.class_names, self.training = masks, tuple(class_names), model.training
        cells = self.model.rpn.anchor_generator.cell_anchors
        self._cells = [tuple(map(tuple, cell.tolist())) for cell in cells]

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """Detect objects in `images` (B, 3, H, W), whose values run from 0 to 1.

        Returns:
            `boxes` (B, K, 4) as x1, y1, x2, y2 in the images' pixels, `scores` (B, K), `labels`
            (B, K), `masks` (B, K, H, W) if the model has them, and `counts` (B,). K is the model's
            `detections_per_img`. The rows are in falling score, and those past the count are 0.
        """
        check_images(images, self.layout.channels)
        with torch.no_grad(), in_eval_mode(self.model):
            return self._detect(images)

    def _detect(self, images: Tensor) -> dict[str, Tensor]:
        model, heads, scales = self.model, self.model.roi_heads, self.layout.scales
        prepared, ends = prepare(images, model.transform)
        features = features_of(model, prepared)
        proposals, real = boxes.propose(
            model.rpn, self._cells, list(features.values()), prepared.shape[2:], ends
        )
        crops = as_weights(pool(heads.box_roi_pool, features, scales, proposals), heads.box_head)
        logits, deltas = heads.box_predictor(heads.box_head(crops))
        found = boxes.select(heads, logits, deltas, proposals, real, ends)
        height, width = images.shape[2:]
        result = {
            "boxes": found["boxes"] * (corners(height, width, images) / ends),
            "scores": found["scores"],
            "labels": found["labels"],
        }
        if self.layout.mask_size:
            masks = self._mask_crops(features, found["boxes"], found["labels"])
            if self.masks != "crops":
                threshold = 0.5 if self.masks == "binary" else None
                masks = paste_masks(masks, result["boxes"], (height, width), binarize=threshold)
            result["masks"] = masks
        return result | {"counts": found["counts"]}

    def _mask_crops(self, features: dict[str, Tensor], places: Tensor, labels: Tensor) -> Tensor:
        heads = self.model.roi_heads
        crops = pool(heads.mask_roi_pool, features, self.layout.scales, places)
        logits = heads.mask_predictor(heads.mask_head(as_weights(crops, heads.mask_head)))
        side = logits.shape[-1]
        own = logits.gather(1, labels.reshape(-1, 1, 1, 1).expand(-1, 1, side, side))
        masks: Tensor = own.float().sigmoid().reshape(*labels.shape, side, side)
        return masks.masked_fill((labels == 0)[..., None, None], 0)

    def capture(self, images: Tensor, *, precision: str = "fp16") -> "Replay":
        """Record the detector as one CUDA graph, and return a function that replays it.

        The function takes images of this shape. It runs a copy of the weights as they are now, with
        batch normalisation folded in and the channels last.

        Args:
            images: an example on the GPU.
            precision: "fp16" or "fp32". The boxes are float32 in both.
        """
        from opgraft.detection.models.cuda_graph import Replay

        check_images(images, self.layout.channels)
        return Replay(self, images, precision)
