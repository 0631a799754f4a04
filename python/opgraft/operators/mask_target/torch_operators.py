"""MaskTarget as `torch.ops.opgraft.*`."""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from opgraft import _native
from opgraft.operators.base.torch_dispatch import Emit, define
from opgraft.operators.base.torch_kernels import Kernels
from opgraft.operators.mask_target.function import DESCRIPTION, OPTION_NAMES, MaskTargetOptions

# Saved programs call these by position, so a later option follows `check`, with a default.
_FIRST_OPTIONS = (
    "int num_classes, int height, int width, int sample_ratio, bool aligned, bool clip, "
    "float? binarize, int first_class"
)
_CHECK = _FIRST_OPTIONS.count(",") + 1
_ARGUMENTS = ", ".join(
    [
        *(f"Tensor {name}" for name in DESCRIPTION.input_names),
        f"{_FIRST_OPTIONS}, bool check",
        *(
            f"{type(field.default).__name__} {field.name}={field.default}"
            for field in dataclasses.fields(MaskTargetOptions)
            if field.default is not dataclasses.MISSING
        ),
    ]
)
# The public function, for TorchScript. A keyword that has its default here never reaches Python,
# so the preset decides it. None is a value of `binarize`, which needs another default.
_KEYWORDS = ", ".join(
    [
        'int num_classes, int[2] mask_size=28, str preset="gluoncv", bool check=False',
        *(
            f"{field.type.__name__}? {field.name}=None"
            if isinstance(field.type, type)
            else f"Scalar? {field.name}=-1e300"
            for field in dataclasses.fields(MaskTargetOptions)[2:]
        ),
    ]
)
FUNCTION_SIGNATURES = {
    overload: f"({''.join(f'{kind} {name}, ' for name in DESCRIPTION.input_names)}*, {_KEYWORDS})"
    " -> (Tensor, Tensor)"
    for overload, kind in (("batch", "Tensor"), ("images", "Tensor[]"))
}
_WITHOUT_BATCH_AND_CHANNEL = operator.itemgetter(1, 3, 4)

_kernels = Kernels(DESCRIPTION)


def flat_options(options: MaskTargetOptions) -> tuple[Any, ...]:
    """Return the options in the order of the operator's schema."""
    return options.num_classes, *options.mask_size, *[getattr(options, n) for n in OPTION_NAMES]


def options_from_flat(num_classes: int, height: int, width: int, *rest: Any) -> MaskTargetOptions:
    return MaskTargetOptions(num_classes, (height, width), *rest)


def with_check(flat: Sequence[Any], check: bool) -> tuple[Any, ...]:
    """Return the operator's arguments after its tensors."""
    return *flat[:_CHECK], check, *flat[_CHECK:]


def _options(arguments: tuple[Any, ...]) -> MaskTargetOptions:
    return options_from_flat(*arguments[:_CHECK], *arguments[_CHECK + 1 :])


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


def crops_of_one_image(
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


mask_target, call = define(
    "mask_target", f"({_ARGUMENTS}) -> (Tensor, Tensor)", _run, _fake, _export
)
# The targets without the weights.
mask_crops, _ = define(
    "mask_crops",
    f"({_ARGUMENTS}) -> Tensor",
    lambda *arguments: _run(*arguments, wanted=1)[0],
    lambda *arguments: _fake(*arguments)[0],
    lambda *arguments: _export(*arguments)[0],
)
