"""torchvision's RetinaNet, v1 and v2, and FCOS, which differs only in its scores and offsets."""

import math
from typing import Any

import torch
from torch import Tensor
from torchvision.models import detection
from torchvision.models.detection import _utils, anchor_utils

from opgraft.detection.models import boxes, family
from opgraft.detection.models.boxes import rows_at
from opgraft.detection.models.family import Outputs, TorchvisionFamily, probing, require_unchanged


class RetinaNet(TorchvisionFamily):
    """Label 0 is the background by custom only: it has a score, like any class."""

    _usual, _coder = detection.RetinaNet, (_utils.BoxCoder, "decode_single")

    def check_parts(self, model: Any) -> None:
        methods = "forward eager_outputs postprocess_detections"
        require_unchanged("the model", model, self._usual, methods)
        require_unchanged("box_coder", model.box_coder, *self._coder)
        usual, methods = anchor_utils.AnchorGenerator, "forward grid_anchors"
        require_unchanged("anchor_generator", model.anchor_generator, usual, methods)

    def measure(self, model: Any, features: Outputs, size: tuple[int, int]) -> None:
        self._cells = boxes.cell_anchors(model.anchor_generator)
        with probing(model, "head"):
            outputs = model.head(list(features.values()))
            anchors = [len(cell) for cell in self._cells]
            places = sum(level.shape[2] * level.shape[3] for level in features.values())
            rows, self.classes = outputs["cls_logits"].shape[1:]
            fits = anchors == [rows / places] * len(features)
            if not fits or outputs["bbox_regression"].shape[1:] != (rows, 4):
                raise ValueError(family.WRONG_ANCHORS.format(anchors))
        # torchvision's heads treat each level apart, and joining their large results is slow.
        own = (detection.retinanet.RetinaNetHead, detection.fcos.FCOSHead)
        parts = [model.head, *model.head.children()]
        self._by_level = isinstance(model.head, own) and all(
            type(part).__module__ == type(model.head).__module__ == self._usual.__module__
            for part in parts
        )

    def _predict(self, model: Any, levels: list[Tensor]) -> list[Outputs]:
        if self._by_level:
            return [model.head([level]) for level in levels]
        counts = [level.shape[2] * level.shape[3] * len(self._cells[0]) for level in levels]
        parts = {name: joined.split(counts, 1) for name, joined in model.head(levels).items()}
        return [{name: parts[name][index] for name in parts} for index in range(len(levels))]

    def _score(self, logits: Tensor, outputs: Outputs) -> Tensor:
        """Turn logits (images, anchors, n) into scores. A larger logit gives no lower score."""
        return logits.float().sigmoid()

    def _decode(self, coder: Any, deltas: Tensor, anchors: Tensor, ends: Tensor) -> Tensor:
        return boxes.decode(coder, deltas, anchors, ends)

    def _candidates(self, outputs: Outputs, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the scores, anchors and labels of a level's best pairs of anchor and class.

        They lie among the anchors with the best single scores, so only those get all of theirs.
        """
        best = self._score(outputs["cls_logits"].amax(2, keepdim=True), outputs)[..., 0]
        best, places = boxes.top_scores(best, count)
        chosen = {name: rows_at(values, places) for name, values in outputs.items()}
        scores = self._score(chosen["cls_logits"], chosen)
        scores = scores.masked_fill(best[..., None] == -math.inf, -math.inf)
        scores, pairs = boxes.top_scores(scores.flatten(1), count)
        rows = pairs // self.classes
        return scores, places.gather(1, rows), pairs - rows * self.classes

    def find(self, model: Any, features: Outputs, size: tuple[int, int], ends: Tensor) -> Outputs:
        levels, found = list(features.values()), []
        predicted = self._predict(model, levels)
        for level, cell, outputs in zip(levels, self._cells, predicted, strict=True):
            scores, places, labels = self._candidates(outputs, model.topk_candidates)
            anchors = boxes.anchors_at(places, cell, level.shape[2:], size)
            found.append((scores, rows_at(outputs["bbox_regression"], places), anchors, labels))
        scores, deltas, anchors, labels = (torch.cat(part, 1) for part in zip(*found, strict=True))
        decoded = self._decode(model.box_coder, deltas, anchors, ends)
        return boxes.suppress(decoded, scores, labels, model)


class FCOS(RetinaNet):
    _usual, _coder = detection.FCOS, (_utils.BoxLinearCoder, "decode")

    def _score(self, logits: Tensor, outputs: Outputs) -> Tensor:
        return (logits.float().sigmoid() * outputs["bbox_ctrness"].float().sigmoid()).sqrt()

    def _decode(self, coder: Any, deltas: Tensor, anchors: Tensor, ends: Tensor) -> Tensor:
        """The offsets are the distances from the anchor's centre to the box's four sides."""
        low, high = anchors.split(2, -1)
        before, after = deltas.float().split(2, -1)
        centres, unit = 0.5 * (low + high), high - low if coder.normalize_by_size else 1
        return boxes.clip(torch.cat([centres - before * unit, centres + after * unit], -1), ends)
