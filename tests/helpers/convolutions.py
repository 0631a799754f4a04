"""The CPU-only convolutions at every instruction-set level."""

import numpy as np
import pytest

from tests.helpers.backends import BACKENDS

ON_THE_CPU = [p for p in BACKENDS if p.id.startswith("sanitized-") or p.id == "emulated-aarch64"]
each_level = pytest.mark.parametrize("backend", ON_THE_CPU)


def operands(batch, channels, outputs, height, width, seed=0, kernel=(3, 3)):
    """Each output is of about size 1."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((batch, channels, height, width), np.float32)
    weights = rng.standard_normal((outputs, channels, *kernel), np.float32)
    scale = np.float32(max(channels * np.prod(kernel), 1) ** -0.5)
    return [x, weights * scale, rng.standard_normal(outputs, np.float32)]
