"""Calls the kernels on tensors that are plain memory, and gives their outputs' types and shapes."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opgraft import _native
from opgraft.errors import ArgumentError
from opgraft.ops.arrays import TYPE_CODES
from opgraft.ops.masks import INDEX_TYPES, INPUT_NAMES, MASK_TYPES
from opgraft.ops.options import MaskTargetOptions, relu_options
from opgraft.ops.relu import FLOAT_TYPES

# From this size on, malloc maps fresh pages for every tensor.
_FRESH_PAGES_FROM_BYTES = 32 << 20


def _codes(names: Sequence[str]) -> dict[torch.dtype, int]:
    return {getattr(torch, name): TYPE_CODES[name] for name in names}


_FLOAT_CODES = _codes(FLOAT_TYPES)
_INPUT_CODES = tuple(map(_codes, (("float32",), MASK_TYPES, INDEX_TYPES, INDEX_TYPES)))


def _type_code(name: str, tensor: Tensor, codes: dict[torch.dtype, int]) -> int:
    code = codes.get(tensor.dtype)
    if code is None:
        allowed = " or ".join(str(dtype).removeprefix("torch.") for dtype in codes)
        raise ArgumentError(f"{name} must be {allowed}, got {tensor.dtype}; cast it first")
    return code


def _check_devices(names: Sequence[str], tensors: Sequence[Tensor]) -> None:
    device = tensors[0].device
    for position, tensor in enumerate(tensors):
        if tensor.device != device:
            raise ArgumentError(
                f"{names[0]} is on {device} but {names[position]} is on {tensor.device}; "
                "move them to one device"
            )


def _launch(kernel: Callable[..., None], outputs: Sequence[Tensor], *arguments: Any) -> None:
    """Run on torch's threads or its current stream. Nothing here waits for the device."""
    like = outputs[0]
    if like.is_cpu:
        if like.nbytes >= _FRESH_PAGES_FROM_BYTES:
            for output in outputs:
                _native.prefer_huge_pages(output.data_ptr(), output.nbytes)
        return kernel(*arguments, torch.get_num_threads(), None)
    if not like.is_cuda:
        raise ArgumentError(
            f"opgraft has no kernels for {like.device}; move the tensors to the CPU or CUDA"
        )
    # The public Stream object and device guard would take longer than a small kernel.
    device = like.get_device()
    stream = torch._C._cuda_getCurrentRawStream(device)
    if device == torch._C._cuda_getDevice():
        return kernel(*arguments, 0, stream)
    with torch.cuda.device(device):
        return kernel(*arguments, 0, stream)


def flat_options(options: MaskTargetOptions) -> tuple[Any, ...]:
    """Return the options in the order of the operator's schema."""
    o = options
    return o.num_classes, *o.mask_size, o.sample_ratio, o.aligned, o.clip, o.binarize, o.first_class


def options_from_flat(num_classes: int, height: int, width: int, *rest: Any) -> MaskTargetOptions:
    return MaskTargetOptions(num_classes, (height, width), *rest)


@functools.lru_cache(maxsize=256)
def _native_options(flat: tuple[Any, ...]) -> _native.MaskTargetOptions:
    return options_from_flat(*flat).native()


def _input_codes(inputs: Sequence[Tensor]) -> list[int]:
    _check_devices(INPUT_NAMES, inputs)
    return list(map(_type_code, INPUT_NAMES, inputs, _INPUT_CODES))


def _crop(
    inputs: Sequence[Tensor],
    shapes: Sequence[Sequence[int]],
    flat: tuple[Any, ...],
    check: bool,
    weights: bool,
    kept: Callable[[list[int]], Sequence[int]] = tuple,
) -> list[Tensor]:
    """Run MaskTarget on `inputs` as if they had `shapes`. `kept` reshapes the outputs."""
    options, rois = _native_options(flat), inputs[0]
    layouts = list(zip(_input_codes(inputs), shapes, strict=True))
    shape = _native.mask_target_shape(options, layouts)
    if rois.is_cpu:
        _native.check_outputs_fit_in_memory(shape)
    outputs = [rois.new_empty(kept(shape))]
    if weights:
        outputs.append(torch.empty_like(outputs[0]))
    dense = [tensor.contiguous() for tensor in inputs] + outputs
    addresses = [*map(Tensor.data_ptr, dense), 0][:6]
    _launch(_native.mask_target, outputs, options, layouts, addresses, check)
    return outputs


def mask_target(*arguments: Any, weights: bool = True) -> tuple[Tensor, ...]:
    inputs = arguments[:4]
    shapes = [tensor.shape for tensor in inputs]
    return tuple(_crop(inputs, shapes, arguments[4:-1], arguments[-1], weights))


_WITHOUT_BATCH_AND_CHANNEL = operator.itemgetter(1, 3, 4)


def crops_of_one_image(
    rois: Tensor, gt_masks: Tensor, matches: Tensor, flat: tuple[Any, ...]
) -> Tensor:
    """Compact targets with no batch or channel axis. Views would cost as much as the call."""
    count = (1, *matches.shape)
    shapes = (1, *rois.shape), (1, *gt_masks.shape), count, count
    inputs = rois, gt_masks, matches, matches
    return _crop(inputs, shapes, flat, True, False, _WITHOUT_BATCH_AND_CHANNEL)[0]


def mask_target_fake(*arguments: Any) -> tuple[Tensor, Tensor]:
    inputs = arguments[:4]
    codes = _input_codes(inputs)
    # A symbolic size goes to the core as unknown, since reading it would fix it.
    shapes = ([size if type(size) is int else -1 for size in tensor.shape] for tensor in inputs)
    crop = _native.mask_target_shape(
        _native_options(arguments[4:-1]), list(zip(codes, shapes, strict=True))
    )[2:]
    rois = inputs[0]
    return rois.new_empty((*rois.shape[:2], *crop)), rois.new_empty((*rois.shape[:2], *crop))


def _laid_out_as(result: Tensor, tensor: Tensor, spare: Tensor | None = None) -> Tensor:
    """The kernel walks memory in order, which suits any dense layout that its tensors share."""
    if tensor.stride() == result.stride():
        return tensor
    return (torch.empty_like(result) if spare is None else spare).copy_(tensor)


def _check_relu(x: Tensor, threshold: float, value: float) -> None:
    _type_code("x", x, _FLOAT_CODES)
    relu_options(threshold, value)


def relu_fake(x: Tensor, threshold: float, value: float) -> Tensor:
    _check_relu(x, threshold, value)
    return torch.empty_like(x)


def relu(x: Tensor, threshold: float, value: float) -> Tensor:
    code, y = _type_code("x", x, _FLOAT_CODES), torch.empty_like(x)
    if not x.is_contiguous():
        x = _laid_out_as(y, x, spare=y)
    _launch(
        _native.thresholded_relu,
        (y,),
        code,
        x.numel(),
        x.data_ptr(),
        y.data_ptr(),
        threshold,
        value,
    )
    return y


def _check_grad(x: Tensor, dy: Tensor) -> None:
    if dy.device != x.device or dy.dtype != x.dtype or dy.shape != x.shape:
        _check_devices(("x", "dy"), (x, dy))
        raise ArgumentError(
            f"dy must be {x.dtype} {tuple(x.shape)} as x is, got {dy.dtype} {tuple(dy.shape)}"
        )


def relu_grad_fake(x: Tensor, dy: Tensor, threshold: float) -> Tensor:
    _check_grad(x, dy)
    return relu_fake(x, threshold, 0.0)


def relu_grad(x: Tensor, dy: Tensor, threshold: float) -> Tensor:
    _check_grad(x, dy)
    code, dx = _type_code("x", x, _FLOAT_CODES), torch.empty_like(x)
    if not (x.is_contiguous() and dy.is_contiguous()):
        x, dy = _laid_out_as(dx, x), _laid_out_as(dx, dy, spare=dx)
    addresses = x.data_ptr(), dy.data_ptr(), dx.data_ptr()
    _launch(_native.thresholded_relu_grad, (dx,), code, x.numel(), *addresses, threshold)
    return dx


def select(x: Tensor, kept: Tensor, threshold: float, value: float = 0.0) -> Tensor:
    """Both kernels' rule in PyTorch's own operators."""
    _check_relu(x, threshold, value)
    # Compiled code compares in float32, so it would not round the options to x's type.
    threshold, value = (_native.round_to_type(n, _FLOAT_CODES[x.dtype]) for n in (threshold, value))
    return torch.where(x > threshold, kept, value)
