"""torchvision's SSD and SSDLite."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.models.detection import _utils, anchor_utils, image_list, ssd

from opgraft.detection.models import boxes, family
from opgraft.detection.models.family import Outputs, TorchvisionFamily, probing, require_unchanged


class SSD(TorchvisionFamily):
    def check_parts(self, model: Any) -> None:
        methods = "forward eager_outputs postprocess_detections"
        require_unchanged("the model", model, ssd.SSD, methods)
        require_unchanged("box_coder", model.box_coder, _utils.BoxCoder, "decode_single")
        usual, methods = anchor_utils.DefaultBoxGenerator, "forward _grid_default_boxes"
        require_unchanged("anchor_generator", model.anchor_generator, usual, methods)
        if not getattr(model.transform, "fixed_size", None):
            remedy = "set its fixed_size"
            raise family.cannot_follow("transform", model.transform, "its size varies", remedy)

    def measure(self, model: Any, features: Outputs, size: tuple[int, int]) -> None:
        levels = [level.float().cpu() for level in features.values()]
        with probing(model, "anchor_generator"):
            # The image's size is fixed, and so are the anchors.
            blank = image_list.ImageList(torch.empty(1, 0, *size), [size])
            self._anchors = tuple(map(tuple, model.anchor_generator(blank, levels)[0].tolist()))
        with probing(model, "head"):
            outputs = model.head(list(features.values()))
            rows, self.classes = outputs["cls_logits"].shape[1:]
            if rows != len(self._anchors) or outputs["bbox_regression"].shape[1:] != (rows, 4):
                counts = model.anchor_generator.num_anchors_per_location()
                raise ValueError(family.WRONG_ANCHORS.format(counts))

    def find(self, model: Any, features: Outputs, size: tuple[int, int], ends: Tensor) -> Outputs:
        outputs, anchors = model.head(list(features.values())), boxes.constant(self._anchors, ends)
        decoded = boxes.decode(model.box_coder, outputs["bbox_regression"], anchors, ends)
        # Each class but the background has its own best candidates.
        scores = outputs["cls_logits"].float().softmax(-1).transpose(1, 2)[:, 1:]
        count = min(model.topk_candidates, len(self._anchors))
        scores, places = boxes.top_scores(scores, count)
        labels = torch.arange(1, self.classes, device=ends.device)[:, None].expand_as(places)
        # For so many rows, `rows_at` would spend long on repeating each index four times.
        firsts = torch.arange(decoded.shape[0], device=ends.device)[:, None] * len(self._anchors)
        candidates = functional.embedding(places.flatten(1) + firsts, decoded.flatten(0, 1))
        return boxes.suppress(candidates, scores.flatten(1), labels.flatten(1), model)
