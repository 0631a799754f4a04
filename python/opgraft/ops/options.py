"""Presets, and the step from Python keywords to the attributes that the C++ core checks."""

import functools
import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Self

import numpy as np

from opgraft import _native
from opgraft.errors import ArgumentError, choices

OPTION_NAMES = ("sample_ratio", "aligned", "clip", "binarize", "first_class")

PRESETS: Mapping[str, Mapping[str, Any]] = MappingProxyType(
    {
        name: MappingProxyType(dict(zip(OPTION_NAMES, values, strict=True)))
        for name, values in {
            "gluoncv": (2, False, False, None, 1),
            "mxnet": (2, False, False, None, 0),
            "torchvision": (0, False, False, None, 0),
            "detectron2": (0, True, False, 0.5, 0),
            "mmdet": (0, True, True, 0.5, 0),
        }.items()
    }
)

# Tuples, because the torch.compile of PyTorch 2.9 cannot trace `A | B`.
_NUMPY_VALUES = (np.generic, np.ndarray)
_SEQUENCES = (list, tuple)


def _scalar(value: object) -> object:
    """Unwrap NumPy scalars and arrays of rank 0."""
    if isinstance(value, _NUMPY_VALUES) and value.ndim == 0:
        return value.item()
    return value


def real_number(name: str, value: object) -> float:
    if type(value) is float:
        return value
    number = _scalar(value)
    if isinstance(number, bool) or not isinstance(number, numbers.Real):
        raise ArgumentError(f"{name} must be a number, got {value!r}")
    try:
        return float(number)
    except OverflowError:
        raise ArgumentError(f"{name} is too large for a float") from None


def whole_number(name: str, value: object) -> int:
    """Return an int. A float passes if it is whole to within rounding, as `0.3 / 0.1` is."""
    number = value if type(value) is int else _scalar(value)
    if isinstance(number, float) and math.isfinite(number):
        precision = np.finfo(value.dtype if isinstance(value, np.floating) else float).eps
        # The cap keeps a real fraction of a large low-precision number from passing.
        if abs(number - round(number)) <= min(64 * float(precision) * abs(number), 0.02):
            number = round(number)
    if isinstance(number, bool) or not isinstance(number, int):
        raise ArgumentError(f"{name} must be a whole number, got {value!r}")
    if not -(2**63) <= number < 2**63:
        raise ArgumentError(f"{name} must fit in 64 bits; use a smaller number")
    return number


def _flag(name: str, value: object) -> bool:
    flag = _scalar(value)
    if not isinstance(flag, int) or flag not in (0, 1):
        raise ArgumentError(f"{name} must be True or False, got {value!r}")
    return bool(flag)


def _size(value: Any) -> tuple[int, int]:
    value = value.tolist() if isinstance(value, np.ndarray) else value
    sides = value if isinstance(value, _SEQUENCES) else (value, value)
    if len(sides) != 2:
        raise ArgumentError(f"mask_size must be an int or (height, width), got {value!r}")
    return whole_number("mask_size", sides[0]), whole_number("mask_size", sides[1])


def _threshold(value: object) -> float | None:
    if value is None or isinstance(_scalar(value), bool):
        return 0.5 if value else None
    return real_number("binarize", value)


@dataclass(frozen=True)
class MaskTargetOptions:
    """Every option of one MaskTarget, with its preset applied."""

    num_classes: int
    mask_size: tuple[int, int]
    sample_ratio: int
    aligned: bool
    clip: bool
    binarize: float | None
    first_class: int

    @classmethod
    def resolve(cls, **keywords: Any) -> Self:
        """Apply the preset to the keywords of `opgraft.mask_target`, and check the result."""
        resolved = cls.read(**keywords)
        resolved.native()
        return resolved

    @classmethod
    def read(
        cls, *, num_classes: int, mask_size: Any = 28, preset: str = "gluoncv", **options: Any
    ) -> Self:
        """Like `resolve` without the core's range checks, which torch.compile cannot trace."""
        if not isinstance(preset, str) or preset not in PRESETS:
            raise ArgumentError(f"unknown preset {preset!r}; {choices(preset, PRESETS)}")
        for name in options:
            if name not in OPTION_NAMES:
                known = ("num_classes", "mask_size", "preset", *OPTION_NAMES)
                raise ArgumentError(f"unknown option {name!r}; {choices(name, known)}")
        chosen = {**PRESETS[preset], **options}
        return cls(
            whole_number("num_classes", num_classes),
            _size(mask_size),
            whole_number("sample_ratio", chosen["sample_ratio"]),
            _flag("aligned", chosen["aligned"]),
            _flag("clip", chosen["clip"]),
            _threshold(chosen["binarize"]),
            whole_number("first_class", chosen["first_class"]),
        )

    @classmethod
    def from_attributes(cls, attributes: Mapping[str, Sequence[float] | str]) -> Self:
        """Check a node's attributes, each a list, and fill in the defaults."""
        full: dict[str, Any] = _native.MaskTargetOptions(attributes).attributes()
        return cls(
            full["num_classes"][0],
            tuple(full["mask_size"]),
            full["sample_ratio"][0],
            bool(full["aligned"][0]),
            bool(full["clip"][0]),
            full["binarize_threshold"][0] if full["binarize"][0] else None,
            full["first_class"][0],
        )

    @property
    def channels(self) -> int:
        return max(self.num_classes, 1)

    def attributes(self) -> dict[str, Any]:
        """Return the options as an ONNX node holds them."""
        return {
            "num_classes": self.num_classes,
            "mask_size": list(self.mask_size),
            "sample_ratio": self.sample_ratio,
            "aligned": int(self.aligned),
            "clip": int(self.clip),
            "binarize": int(self.binarize is not None),
            "binarize_threshold": 0.5 if self.binarize is None else self.binarize,
            "first_class": self.first_class,
        }

    def native(self) -> _native.MaskTargetOptions:
        return _to_native(self)


@functools.lru_cache(maxsize=256)
def _to_native(options: MaskTargetOptions) -> _native.MaskTargetOptions:
    return _native.MaskTargetOptions(
        {name: v if isinstance(v, list) else [v] for name, v in options.attributes().items()}
    )


def relu_options(threshold: object, value: object) -> tuple[float, float]:
    pair = real_number("threshold", threshold), real_number("value", value)
    if math.isnan(pair[0]):
        raise ArgumentError("threshold must be a number, got NaN")
    return pair
