"""Reads weights as training scripts save them, without running any code from the file."""

import argparse
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PosixPath

import torch
from torch import Tensor, nn

import opgraft
from opgraft.support import files

_HOLDERS = ("model", "state_dict", "model_state_dict", "model_state")
_LANDMARK = "roi_heads.box_predictor.cls_score.weight"


@dataclass(frozen=True)
class Weights:
    path: Path
    tensors: dict[str, Tensor]

    @property
    def classes(self) -> int:
        return len(self.tensors[_LANDMARK])

    def has(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self.tensors)

    def load_into(self, model: nn.Module) -> None:
        try:
            model.load_state_dict(self.tensors)
        except RuntimeError as error:
            first = str(error).splitlines()[1].strip()[:200]
            raise opgraft.ArgumentError(
                f"{self.path} does not fit this {type(model).__name__} ({first}); write a factory "
                "that builds your own model, loads the weights, and returns it with an image"
            ) from error


def read_weights(path: object) -> Weights:
    path = files.check_readable(str(path), "checkpoint")
    try:
        # torchvision's training script stores its arguments beside the weights.
        with torch.serialization.safe_globals([argparse.Namespace, PosixPath]):
            saved = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise opgraft.ArgumentError(
            f"{path} is damaged, or holds more than weights; save them with "
            "torch.save(model.state_dict(), path)"
        ) from error
    found = saved if isinstance(saved, Mapping) else {}
    for tensors in (t for t in (found, *map(found.get, _HOLDERS)) if isinstance(t, Mapping)):
        for name in tensors:
            if str(name).endswith(_LANDMARK):
                # DistributedDataParallel, torch.compile and Lightning each add a prefix.
                prefix = name.removesuffix(_LANDMARK)
                own = {
                    n.removeprefix(prefix): t for n, t in tensors.items() if n.startswith(prefix)
                }
                return Weights(path, own)
    raise opgraft.ArgumentError(
        f"{path} has no weights of torchvision's MaskRCNN or FasterRCNN; save them with "
        "torch.save(model.state_dict(), path)"
    )
