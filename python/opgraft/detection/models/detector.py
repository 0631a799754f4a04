"""`opgraft.torch.Detector`, and the copy of it that is exported or captured."""

import copy
import itertools
import threading
from collections.abc import Sequence
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

from opgraft.detection.models.family import Family, eval_copy, eval_view, family_of, is_plain
from opgraft.detection.models.preprocessing import check_images, image_size
from opgraft.errors import ArgumentError, FileError, check_choice
from opgraft.onnx_model.metadata.detector import MaskKind
from opgraft.operators.paste_masks.torch import paste_masks

PixelKind = Literal["float", "uint8"]

OUTPUTS = "boxes", "scores", "labels", "masks", "keypoints", "keypoints_scores", "counts"
BACKGROUND = "__background__"  # torchvision's name for label 0
_PICKLE_VERSION = 2
_TYPES = {"fp16": torch.float16, "fp32": torch.float32}
_WARM_UPS = 3  # cuDNN chooses its kernels, and the constants reach the device


def name_each_label(names: Sequence[str], family: Family) -> tuple[str, ...]:
    if isinstance(names, str) or not all(isinstance(name, str) for name in names):
        raise ArgumentError(f"`class_names` must be a list of strings, got {names!r}")
    if len(names) in (0, family.classes):
        return tuple(names)
    # A list that starts with the background and is still short lacks one of its classes.
    has_background = names[0].strip("_ ").lower() in ("background", "bg")
    if family.background and len(names) == family.classes - 1 and not has_background:
        return (BACKGROUND, *names)
    wanted = f"{family.classes} classes"
    if family.background:
        wanted = f"{family.classes - 1} classes and the background"
    raise ArgumentError(
        f"there are {len(names)} class names, but the model has {wanted}; give one name for "
        "each, in the order of its labels"
    )


def _form(images: Any) -> str:
    if not isinstance(images, Tensor):
        return type(images).__name__
    kind = "floats" if images.is_floating_point() else images.dtype
    return f"{kind} of the shape {tuple(images.shape)}"


class Replay:
    """A detector as one CUDA graph. Call it with images of the captured shape.

    The results are the caller's own. `copy=False` saves copying them, and returns the graph's
    tensors, which the next call overwrites.
    """

    def __init__(self, detector: nn.Module, images: Tensor) -> None:
        """`detector` is a copy that nothing else uses."""
        if not images.is_cuda:
            raise ArgumentError(
                f"a CUDA graph needs images on a GPU, and these are on {images.device}; pass "
                "images.cuda(), or call the detector itself"
            )
        # The graph holds addresses, so all of these must live as long as it does.
        with torch.inference_mode(False), torch.cuda.device(images.device):
            self._detector = detector.to(images.device)
            self._images = images.detach().clone(memory_format=torch.contiguous_format)
            if images.is_floating_point():  # uint8 frames have their channels last already
                self._images = self._images.to(torch.float32, memory_format=torch.channels_last)
            self._graph, self._done = torch.cuda.CUDAGraph(), torch.cuda.Event()
            self._outputs = self._record()
        self._lock = threading.Lock()

    def _record(self) -> dict[str, Tensor]:
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        tuning, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
        try:
            with torch.autocast("cuda", enabled=False):
                with torch.cuda.stream(stream):
                    for _ in range(_WARM_UPS):
                        self._detector(self._images)
                with torch.cuda.graph(self._graph, stream=stream):
                    outputs: dict[str, Tensor] = self._detector(self._images)
        finally:
            torch.backends.cudnn.benchmark = tuning
        self._done.record(stream)
        return outputs

    def __call__(self, images: Tensor, *, copy: bool = True) -> dict[str, Tensor]:
        if _form(images) != _form(self._images):
            raise ArgumentError(
                f"the graph was captured for {_form(self._images)}, got {_form(images)}; capture "
                "one for each shape"
            )
        with self._lock, torch.no_grad(), torch.cuda.device(self._images.device):
            self._done.wait()  # on the device: the last call may have been on another stream
            self._images.copy_(images)
            self._graph.replay()
            results = {n: t.clone() if copy else t for n, t in self._outputs.items()}
            self._done.record()
        return results


class Detector(nn.Module):
    """One of torchvision's detectors, with no output whose shape depends on the data.

    It shares the model's weights and thresholds, changes nothing in it, and never waits for the
    GPU. It always computes as in eval mode, with no gradients. In a float16 model or under
    autocast, its results are still float32.

    Args:
        model: a MaskRCNN, FasterRCNN, KeypointRCNN, RetinaNet, FCOS or SSD.
        masks: "soft" gives probabilities of the image's size, "binary" those at or above 0.5, and
            "crops" the probabilities within each box, before they are pasted.
        class_names: a name for each label. The background's may be left out.
        pixels: "float" takes (B, 3, H, W) from 0 to 1, and "uint8" RGB frames (B, H, W, 3).
    """

    __module__ = "opgraft.torch"  # for pickles

    def __init__(
        self,
        model: Any,
        *,
        masks: MaskKind = "soft",
        class_names: Sequence[str] = (),
        pixels: PixelKind = "float",
    ) -> None:
        super().__init__()
        for name, value, kinds in (("masks", masks, MaskKind), ("pixels", pixels, PixelKind)):
            check_choice(f"unknown {name}", value, get_args(kinds))
        self.family = family_of(model)
        self.model, self.training = model, model.training
        self.masks, self.pixels = masks, pixels
        self.class_names = name_each_label(class_names, self.family)
        self.assumed: dict[str, Any] = {}  # see `load_detector`

    def __getstate__(self) -> dict[str, Any]:
        """A pickle names no inner class, so the model is measured again when it is loaded."""
        state = {name: value for name, value in vars(self).items() if name != "family"}
        return state | {"format_version": _PICKLE_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.pop("format_version", 1) > _PICKLE_VERSION:
            raise FileError(
                "this Detector was saved by a newer release of opgraft; upgrade opgraft"
            )
        # Version 1 stored its measurements, and had only float pixels.
        state = {name: value for name, value in state.items() if name not in ("layout", "_cells")}
        super().__setstate__({"pixels": "float", "assumed": {}} | state)
        self.family = family_of(self.model)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """Detect objects in a batch of images.

        Args:
            images: in the form that `pixels` names.

        Returns:
            `boxes` (B, K, 4) as x1, y1, x2, y2 in the images' pixels, `scores` (B, K), `labels`
            (B, K) and `counts` (B,). Some models add `masks` (B, K, H, W), or `keypoints`
            (B, K, k, 3) and `keypoints_scores` (B, K, k). K is the model's `detections_per_img`.
            The rows are in falling score, and those past the count are 0.
        """
        check_images(images, self.family.channels, self.pixels)
        return self._detect(images)

    def _detect(self, images: Tensor) -> dict[str, Tensor]:
        with torch.no_grad():
            found = self.family.detect(eval_view(self.model), images)
            if "masks" in found and self.masks != "crops":
                threshold = 0.5 if self.masks == "binary" else None
                found["masks"] = paste_masks(
                    found["masks"], found["boxes"], image_size(images), binarize=threshold
                )
        return {name: found[name] for name in OUTPUTS if name in found}

    def capture(self, images: Tensor, *, precision: str = "fp16") -> Replay:
        """Record the detector as one CUDA graph, and return a function that replays it.

        The function takes images of this shape. It runs a copy of the weights as they are now, with
        batch normalisation folded in and the channels last.

        Args:
            images: an example on the GPU.
            precision: "fp16" or "fp32". The boxes are float32 in both.
        """
        check_images(images, self.family.channels, self.pixels)
        return Replay(deployed(self, precision), images)


def _folded(convolution: Any, norm: Any) -> nn.Module:
    # A new layer, since the convolution may be used elsewhere too.
    layer: nn.Conv2d = copy.deepcopy(convolution).requires_grad_(False)
    statistics = norm.running_mean.double(), norm.running_var.double(), norm.eps
    layer.weight, layer.bias = fuse_conv_bn_weights(
        layer.weight, layer.bias, *statistics, norm.weight, norm.bias
    )
    return layer


@torch.no_grad()
def folded_copy(module: nn.Module) -> nn.Module:
    """Return a copy in eval mode, with batch normalisation folded into its convolutions."""
    from torchvision.models._utils import IntermediateLayerGetter
    from torchvision.models.resnet import BasicBlock, Bottleneck
    from torchvision.ops import FrozenBatchNorm2d

    # In these, a normalisation that follows a convolution is all that reads its result.
    chains = {c.forward for c in (nn.Sequential, BasicBlock, Bottleneck, IntermediateLayerGetter)}
    module = eval_copy(module)
    chain: Any
    for chain in [layer for layer in module.modules() if type(layer).forward in chains]:
        for (name, first), (after, second) in itertools.pairwise(list(chain._modules.items())):
            if (
                is_plain(first, nn.Conv2d)
                and is_plain(second, nn.BatchNorm2d, FrozenBatchNorm2d)
                and second.running_var is not None
                and name not in getattr(chain, "return_layers", ())
            ):
                setattr(chain, name, _folded(first, second))
                setattr(chain, after, nn.Identity())
    return module


@torch.inference_mode(False)
def deployed(detector: nn.Module, precision: str) -> nn.Module:
    """Return the copy that is captured. Tensor cores and our pooling want the channels last."""
    check_choice("unknown precision", precision, _TYPES)
    frozen: Any = folded_copy(detector)
    layers: nn.Module = frozen.to(dtype=_TYPES[precision], memory_format=torch.channels_last)
    return layers
