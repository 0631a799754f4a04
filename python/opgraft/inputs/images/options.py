"""What `normalize` and `resize` mean. The command line reads them before NumPy is imported."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from opgraft.errors import ArgumentError

Normalize = str | tuple[float | Sequence[float], float | Sequence[float]] | None
Resize = str | int | tuple[int, int] | None

_NAMED = {"imagenet": "0.485,0.456,0.406:0.229,0.224,0.225"}
# No mean or deviation of values from 0 to 1 comes near this, so a larger one counts in 0 to 255.
_LARGEST_OF_UNIT_SCALE = 10
_LONGEST_SIDE = 16384
_BRACKETS = re.compile(r"[][()]")


@dataclass(frozen=True)
class Normalization:
    """A pixel becomes (value - mean) / std, where its value runs from 0 to `white`."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    @property
    def white(self) -> int:
        return 255 if max(*self.mean, *self.std) > _LARGEST_OF_UNIT_SCALE else 1

    def __str__(self) -> str:
        mean, std = (", ".join(f"{n:.9g}" for n in side) for side in (self.mean, self.std))
        return f"from 0 to {self.white}, minus the mean ({mean}), divided by the std ({std})"


def _number(text: str) -> float:
    above, slash, below = text.partition("/")
    return float(above) / float(below) if slash else float(above)


def read_normalize(given: Normalize) -> Normalization | None:
    if given is None:
        return None
    try:
        named = isinstance(given, str) and _NAMED.get(given.strip().lower(), given).split(":")
        mean, std = (
            tuple(map(_number, _BRACKETS.sub("", str(side)).replace(",", " ").split()))
            for side in named or given
        )
        if mean and std and all(map(math.isfinite, mean + std)) and min(std) > 0:
            return Normalization(mean, std)
    except (ValueError, TypeError, ZeroDivisionError):
        pass
    raise ArgumentError(
        f"cannot read the normalisation {given!r}; write imagenet, or MEAN:STD with an STD above "
        "0, such as 0.5:0.5 or 0.48,0.46,0.41:0.27,0.26,0.28"
    )


def read_resize(given: Resize) -> tuple[int, int] | None:
    """Return the height and the width."""
    if given is None:
        return None
    found = re.fullmatch(r"([0-9]{1,9})(?: ?[xX×,] ?([0-9]{1,9}))?", str(given).strip(" ()[]"))
    size = (int(found[1]), int(found[2] or found[1])) if found else (0, 0)
    if not all(0 < side <= _LONGEST_SIDE for side in size):
        raise ArgumentError(
            f"cannot resize to {given!r}; write HEIGHTxWIDTH, each from 1 to {_LONGEST_SIDE}, such "
            "as 480x640, or one number for a square"
        )
    return size


def refuse_without_images(normalize: object, resize: object) -> None:
    if normalize is not None or resize is not None:
        name = "`resize`" if normalize is None else "`normalize`"
        raise ArgumentError(f"{name} is for image files, and `inputs` names none; leave it out")
