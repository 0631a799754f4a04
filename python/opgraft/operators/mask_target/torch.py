"""MaskTarget for PyTorch: `torch.ops.opgraft.*`, the function, the module and a drop-in."""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, fx, nn

from opgraft import _native
from opgraft.errors import ArgumentError
from opgraft.operators.base import torch_dispatch
from opgraft.operators.base.torch_dispatch import Emit, define, fx_call, is_direct
from opgraft.operators.base.torch_kernels import Kernels, check_tensors
from opgraft.operators.mask_target import function
from opgraft.operators.mask_target.function import DESCRIPTION, INPUT_NAMES, MaskTargetOptions
from opgraft.support.numbers import SEQUENCES, whole_number

# Saved programs call these by position, so a later option follows `check`, with a default.
_FIRST_OPTIONS = (
    "int num_classes, int height, int width, int sample_ratio, bool aligned, bool clip, "
    "float? binarize, int first_class"
)
_CHECK = _FIRST_OPTIONS.count(",") + 1
_LATER_OPTIONS = "".join(
    f", {type(field.default).__name__} {field.name}={field.default}"
    for field in dataclasses.fields(MaskTargetOptions)
    if field.default is not dataclasses.MISSING
)
_TENSORS = "".join(f"Tensor {name}, " for name in INPUT_NAMES)
_ARGUMENTS = f"{_TENSORS}{_FIRST_OPTIONS}, bool check{_LATER_OPTIONS}"

# The public function, for TorchScript. A keyword that has its default here never reaches Python,
# so the preset decides it. None is a value of `binarize`, which needs another default.
_OVERRIDES = ", ".join(
    f"{field.type.__name__}? {field.name}=None"
    if isinstance(field.type, type)
    else f"Scalar? {field.name}=-1e300"
    for field in dataclasses.fields(MaskTargetOptions)[2:]
)
_KEYWORDS = 'int num_classes, int[2] mask_size=28, str preset="gluoncv", bool check=False'
_OF_BATCH = f"({_TENSORS}*, {_KEYWORDS}, {_OVERRIDES}) -> (Tensor, Tensor)"
_FUNCTION_SIGNATURES = {"batch": _OF_BATCH, "images": _OF_BATCH.replace("Tensor ", "Tensor[] ")}
_WITHOUT_BATCH_AND_CHANNEL = operator.itemgetter(1, 3, 4)

_kernels = Kernels(DESCRIPTION)


def _arguments(options: MaskTargetOptions, check: bool) -> tuple[Any, ...]:
    """Return the operator's arguments after its tensors, in the order of its schema."""
    others = [getattr(options, name) for name in function.OPTION_NAMES]
    flat = options.num_classes, *options.mask_size, *others
    return *flat[:_CHECK], check, *flat[_CHECK:]


def _options(arguments: tuple[Any, ...]) -> MaskTargetOptions:
    num_classes, height, width, *rest = *arguments[:_CHECK], *arguments[_CHECK + 1 :]
    return MaskTargetOptions(num_classes, (height, width), *rest)


@functools.lru_cache(maxsize=256)
def _node(arguments: tuple[Any, ...]) -> _native.Node:
    return _options(arguments).native()


def _run(*arguments: Any, wanted: int = 2) -> tuple[Tensor, ...]:
    tensors, rest = arguments[:4], arguments[4:]
    return tuple(_kernels.run(_node(rest), tensors, check=rest[_CHECK], wanted=wanted))


def _fake(*arguments: Any) -> tuple[Tensor, ...]:
    return tuple(_kernels.fake(_node(arguments[4:]), arguments[:4]))


def _export(emit: Emit, *arguments: Any) -> Any:
    return emit(DESCRIPTION.op_type, arguments[:4], _options(arguments[4:]).attributes())


def _crops_of_one_image(
    rois: Tensor, gt_masks: Tensor, matches: Tensor, arguments: tuple[Any, ...]
) -> Tensor:
    """Compact targets with no batch or channel axis. Views would cost as much as the call."""
    count = (1, *matches.shape)
    return _kernels.run(
        _node(arguments),
        (rois, gt_masks, matches, matches),
        check=arguments[_CHECK],
        wanted=1,
        shapes=((1, *rois.shape), (1, *gt_masks.shape), count, count),
        reshape=_WITHOUT_BATCH_AND_CHANNEL,
    )[0]


_operator = define("mask_target", f"({_ARGUMENTS}) -> (Tensor, Tensor)", _run, _fake, _export)
# The targets without the weights.
_mask_crops = define(
    "mask_crops",
    f"({_ARGUMENTS}) -> Tensor",
    lambda *arguments: _run(*arguments, wanted=1)[0],
    lambda *arguments: _fake(*arguments)[0],
    lambda *arguments: _export(*arguments)[0],
)

_MASK_DTYPES = tuple(getattr(torch, name) for name in function.MASK_TYPES)
_TORCHVISION = MaskTargetOptions.read(num_classes=0, preset="torchvision")
_TORCHVISION_SAMPLING = _arguments(_TORCHVISION, True)[3:]
# The torch.compile of PyTorch 2.9 cannot trace `vars`.
_OPTION_NAMES = tuple(vars(_TORCHVISION))


if TYPE_CHECKING:
    Batch = Tensor | Sequence[Tensor]
else:
    Batch = Tensor  # to TorchScript


def _in_kernel_types(rois: Tensor, gt_masks: Tensor) -> tuple[Tensor, Tensor]:
    """Under autocast, boxes and masks arrive in whichever float type their last layer ran in."""
    if rois.is_floating_point():
        rois = rois.float()
    read_in_place = [torch.uint8, torch.bool, torch.float16, torch.float32]
    if gt_masks.dtype not in read_in_place and not gt_masks.is_complex():
        gt_masks = gt_masks.float()
    return rois, gt_masks


def _of_batch(inputs: Sequence[Any], arguments: Sequence[Any]) -> tuple[Tensor, Tensor]:
    rois, gt_masks, matches, cls_targets = inputs
    if rois.dtype != torch.float32 or gt_masks.dtype not in _MASK_DTYPES:
        rois, gt_masks = _in_kernel_types(rois, gt_masks)
    tensors = rois, gt_masks, matches, cls_targets
    targets, weights = (_run if is_direct(tensors) else _operator)(*tensors, *arguments)
    return targets, weights


def _of_image(image: Sequence[Any], arguments: Sequence[Any]) -> tuple[Tensor, Tensor]:
    check_tensors(INPUT_NAMES, image)
    rois, gt_masks, *indices = function.as_batch(image)
    # `torch.tensor([])` is of a float type.
    indices = [i.long() if i.is_floating_point() and not i.numel() else i for i in indices]
    targets, weights = _of_batch((rois, gt_masks, *indices), arguments)
    return targets.squeeze(0), weights.squeeze(0)


def _of_images(
    inputs: Sequence[Any], options: MaskTargetOptions, check: bool
) -> tuple[Tensor, Tensor]:
    arguments, results = _arguments(options, check), []
    for index, image in enumerate(function.by_image(inputs)):
        with function.naming_image(index):
            results.append(_of_image(image, arguments))
    if not results:
        empty = torch.empty(0, options.channels, *options.mask_size, dtype=torch.float32)
        return empty, empty.clone()
    return torch.cat([pair[0] for pair in results]), torch.cat([pair[1] for pair in results])


def _apply(inputs: Sequence[Any], options: MaskTargetOptions, check: bool) -> tuple[Tensor, Tensor]:
    for value in inputs:
        if not isinstance(value, Tensor):
            keywords = {name: getattr(options, name) for name in _OPTION_NAMES} | {"check": check}
            if (traced := fx_call(mask_target, inputs, keywords)) is not None:
                return traced[0], traced[1]
            if isinstance(inputs[0], SEQUENCES) or isinstance(inputs[1], SEQUENCES):
                return _of_images(inputs, options, check)
            check_tensors(INPUT_NAMES, inputs)
    return _of_batch(inputs, _arguments(options, check))


def mask_target(
    rois: Batch,
    gt_masks: Batch,
    matches: Batch,
    cls_targets: Batch,
    *,
    num_classes: int,
    mask_size: int | Sequence[int] = 28,
    preset: str = "gluoncv",
    check: bool = False,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """Return float32 (targets, weights), which carry no gradient. See `opgraft.mask_target`.

    Lists with one entry per image give (all boxes, C, h, w).

    A match of M or more, or a box that is not finite, gives zeros. With `check` it raises instead,
    on the CPU only: a CUDA call never waits for the device.
    """
    inputs = rois, gt_masks, matches, cls_targets
    try:
        resolved = MaskTargetOptions.read(
            num_classes=num_classes, mask_size=mask_size, preset=preset, **options
        )
    except (ArgumentError, fx.proxy.TraceError):
        # An option may be traced too, such as a size that comes from the logits.
        options |= {"num_classes": num_classes, "mask_size": mask_size, "preset": preset}
        if (traced := fx_call(mask_target, inputs, {**options, "check": check})) is None:
            raise
        return traced[0], traced[1]
    return _apply(inputs, resolved, bool(check))


def project_masks_on_boxes(gt_masks: Tensor, boxes: Tensor, matched_idxs: Tensor, M: int) -> Tensor:
    """A drop-in for the function of this name in `torchvision.models.detection.roi_heads`.

    It takes one image's `gt_masks` (instances, H, W), its `boxes` (N, 4), and in `matched_idxs`
    (N,) each box's instance. It returns crops of side `M`, as (N, M, M) in the boxes' type.
    """
    if (
        type(gt_masks) is not Tensor
        or type(boxes) is not Tensor
        or type(matched_idxs) is not Tensor
        or type(M) is not int
    ):
        traced: Tensor | None = fx_call(project_masks_on_boxes, (gt_masks, boxes, matched_idxs, M))
        if traced is not None:
            return traced
        check_tensors(("gt_masks", "boxes", "matched_idxs"), (gt_masks, boxes, matched_idxs))
        M = whole_number("M", M)
    if gt_masks.ndim != 3 or boxes.ndim != 2 or matched_idxs.ndim != 1:
        shapes = ", ".join(str(tuple(t.shape)) for t in (gt_masks, boxes, matched_idxs))
        raise ArgumentError(
            "gt_masks, boxes and matched_idxs must have the shapes (instances, H, W), (N, 4) and "
            f"(N,), got {shapes}"
        )
    # torchvision casts whatever it is given, so this does too.
    masks = gt_masks if gt_masks.dtype in _MASK_DTYPES else gt_masks.float()
    rois = boxes.float() if boxes.is_floating_point() else boxes
    matches, options = matched_idxs.long(), (0, M, M, *_TORCHVISION_SAMPLING)
    if is_direct((rois, masks, matches)):
        crops = _crops_of_one_image(rois, masks, matches, options)
    else:
        inputs = [tensor.unsqueeze(0) for tensor in (rois, masks, matches, matches)]
        crops = _mask_crops(*inputs, *options).squeeze((0, 2))
    return crops if crops.dtype == boxes.dtype else crops.to(boxes.dtype)


def _project_in_script(gt_masks: Tensor, boxes: Tensor, matched_idxs: Tensor, M: int) -> Tensor:
    """A scripted detector is shipped to run without Python, so it must not need our operators."""
    # Indexing refuses a match past the last mask, which roi_align would read regardless.
    instances = torch.arange(gt_masks.size(0), dtype=boxes.dtype, device=boxes.device)
    regions = torch.column_stack([instances[matched_idxs.long().clamp(min=0)], boxes])
    planes = gt_masks.unsqueeze(1).to(boxes.dtype)
    crops: Tensor = torch.ops.torchvision.roi_align(planes, regions, 1.0, M, M, -1, False)
    return crops.squeeze(1)


torch_dispatch.script_as(project_masks_on_boxes, _project_in_script, needs="torchvision")
torch_dispatch.script_as_operator(mask_target, _FUNCTION_SIGNATURES)


class MaskTarget(nn.Module):
    """A module that makes mask targets. Its options are those of `opgraft.torch.mask_target`."""

    __module__ = "opgraft.torch"  # the path that a pickle holds
    opgraft_output_names = DESCRIPTION.output_names

    def __init__(self, *, num_classes: int, check: bool = False, **options: Any) -> None:
        super().__init__()
        self.options = MaskTargetOptions.resolve(num_classes=num_classes, **options)
        self.check = bool(check)

    def forward(
        self, rois: Batch, gt_masks: Batch, matches: Batch, cls_targets: Batch
    ) -> tuple[Tensor, Tensor]:
        """Return float32 (targets, weights). The inputs are those of `opgraft.mask_target`."""
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            rois, gt_masks = _in_kernel_types(rois, gt_masks)  # type: ignore[arg-type]
            targets, weights = torch.ops.opgraft.mask_target(
                rois, gt_masks, matches, cls_targets, *self._arguments
            )
            return targets, weights
        else:
            return _apply((rois, gt_masks, matches, cls_targets), self.options, self.check)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "options": vars(self.options).copy()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        options = state["options"]  # an object in a pickle of version 1
        fields = options if isinstance(options, dict) else vars(options)
        super().__setstate__(state | {"options": MaskTargetOptions(**fields)})

    def __prepare_scriptable__(self) -> Self:
        """TorchScript cannot read `options`, but it can unpack a tuple."""
        self._arguments = _arguments(self.options, self.check)
        return self

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in vars(self.options).items())
