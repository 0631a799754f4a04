"""PyramidRoiAlign against torchvision's MultiScaleRoIAlign, at Mask R-CNN's two uses of it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torchvision.ops import MultiScaleRoIAlign

import opgraft.torch
from benchmarks import device_time
from benchmarks.measuring import Call, Result, Workload, check_agreement, faster, race
from opgraft.operators import records
from tools.operator_examples import reference_of

_IMAGE = 800, 1216
_LEVELS = "0123"


@dataclass(frozen=True)
class _Case:
    boxes: int
    bins: int
    channels_last: bool = False
    dtype: torch.dtype = torch.float32

    def __str__(self) -> str:
        parts = [f"PyramidRoiAlign, {self.boxes} boxes, 256 channels, {self.bins}×{self.bins}"]
        parts += ["float16"] * (self.dtype == torch.float16) + [
            "channels-last"
        ] * self.channels_last
        return ", ".join([*parts, "against torchvision"])

    def rivals(self, device: str) -> tuple[Call, Call]:
        """The peer always gets features in C order, which it would otherwise copy them into."""
        typical = reference_of(record := records()["PyramidRoiAlign"]).TYPICAL
        rois, *levels = (torch.from_numpy(a).to(device) for a in typical.make_inputs(record))
        rois, levels = rois[:, : self.boxes], [a.to(self.dtype) for a in levels[: len(_LEVELS)]]
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        ours = partial(
            opgraft.torch.pyramid_roi_align,
            [level.contiguous(memory_format=layout) for level in levels],
            rois,
            scales=typical.attributes["scales"],
            output_size=self.bins,
        )
        pooler = MultiScaleRoIAlign(list(_LEVELS), self.bins, 2)
        features = dict(zip(_LEVELS, levels, strict=True))
        half = self.dtype == torch.float16

        def peer() -> torch.Tensor:
            # Only under autocast does it take float32 boxes with float16 features.
            with torch.autocast(device, torch.float16, enabled=half):
                return torch.as_tensor(pooler(features, [rois[0]], [_IMAGE]))

        check_agreement([ours()[0].cpu()], [peer().cpu()], 1e-3 if half else 2e-4)
        return ours, peer


def on_cpu(work: Workload) -> Iterator[Result]:
    torch.set_num_threads(work.threads)
    for case, target in [(_Case(1000, 7), 6), (_Case(1000, 7, True), None), (_Case(100, 14), None)]:
        yield faster(str(case), race(*case.rivals("cpu"), seconds=0.3, rounds=9), target)


def on_gpu(work: Workload) -> Iterator[Result]:
    for boxes, bins in ((1000, 7), (100, 14)):
        for channels_last in (True, False):
            case = _Case(boxes, bins, channels_last, torch.float16)
            yield faster(str(case), device_time.race_with_waits(*case.rivals("cuda")), 10)


CASES = (on_cpu,)
