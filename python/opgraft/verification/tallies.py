"""Tells whether the results that a value has had say anything about how it is computed."""

from typing import Any

import numpy as np

from opgraft.verification.comparison import is_floating

NOT_FINITE = "all NaN or infinite"

# A few labels or flags may well be equal.
_FEWEST_EQUAL_INTEGERS = 8
_MOST_NAN = 1 / 3


class Tally:
    def __init__(self, may_be_constant: bool = False, must_vary: bool = False) -> None:
        self._may_be_constant, self._must_vary = may_be_constant, must_vary
        self._proven, self._finite, self._spoilt, self._floating = False, 0, False, False
        self._ranges: set[tuple[float, float]] = set()

    def add(self, value: Any) -> None:
        if self._proven or value is None:
            return
        if isinstance(value, list):
            for item in value:
                self.add(item)
        elif isinstance(value, dict) or np.asarray(value).dtype.kind in "OU":
            self._proven = True
        elif np.size(value):
            self._add_numbers(np.asarray(value))

    def _add_numbers(self, value: np.typing.NDArray[Any]) -> None:
        good = np.isfinite(value)
        finite = value if good.all() else value[good]
        self._floating, self._finite = is_floating(value), self._finite + finite.size
        if not finite.size or np.isnan(value).mean() > _MOST_NAN:
            self._spoilt = True
            return
        low, high = float(finite.min()), float(finite.max())
        self._ranges.add((low, high))
        # A network whose units are all dead gives every row its biases.
        same_rows = value.ndim > 1 and len(value) > 1 and (value[1:] == value[0]).all()
        self._proven = len(self._ranges) > 1 or (low < high and not same_rows)

    @property
    def flaw(self) -> str | None:
        if self._proven:
            return None
        if self._spoilt and not self._ranges:
            return "largely NaN" if self._finite else NOT_FINITE
        if self._may_be_constant:
            return None
        if not self._ranges:
            return "empty"
        ((low, high),) = self._ranges
        if not (self._floating or self._must_vary) and self._finite < _FEWEST_EQUAL_INTEGERS:
            return None
        return f"{low:g} throughout" if low == high else "the same"
