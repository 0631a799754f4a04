"""ThresholdedRelu's definition in plain NumPy, independent of the kernels."""

import numpy as np

from opgraft.operators.base.arrays import Array


def thresholded_relu(x: Array, threshold: float = 1.0, value: float = 0.0) -> Array:
    with np.errstate(all="ignore"):
        limit, fill = np.array([threshold, value]).astype(x.dtype)
        return np.where(x.astype(np.float64) > float(limit), x, fill)


def thresholded_relu_grad(x: Array, dy: Array, threshold: float = 1.0) -> Array:
    with np.errstate(all="ignore"):
        limit = np.array(threshold).astype(x.dtype)
        return np.where(x.astype(np.float64) > float(limit), dy, np.zeros_like(dy))
