"""ThresholdedRelu's definition in plain NumPy, independent of the kernels."""

import numpy as np

from tools.operator_examples import Example


def thresholded_relu(x, threshold=1.0, value=0.0):
    with np.errstate(all="ignore"):
        limit, fill = np.array([threshold, value]).astype(x.dtype)
        return np.where(x.astype(np.float64) > float(limit), x, fill)


def thresholded_relu_grad(x, dy, threshold=1.0):
    with np.errstate(all="ignore"):
        limit = np.array(threshold).astype(x.dtype)
        return np.where(x.astype(np.float64) > float(limit), dy, np.zeros_like(dy))


def of_node(inputs, options):
    return [thresholded_relu(inputs[0], **options)]


EXAMPLES = (
    Example({}, [((3, 5, 67), "float32")]),
    Example({"threshold": -0.3, "value": 0.1}, [((4099,), "float16")]),
)
TYPICAL = Example({}, [((2**22,), "float32")])
