"""A convolution as its plain sum, in float64."""

import numpy as np


def plain_sum(x, weights, bias, strides=(1, 1), pads=(1, 1, 1, 1)):
    padded = np.pad(x.astype(np.float64), [(0, 0), (0, 0), pads[::2], pads[1::2]])
    windows = np.lib.stride_tricks.sliding_window_view(padded, weights.shape[2:], (2, 3))
    windows = windows[:, :, :: strides[0], :: strides[1]]
    with np.errstate(invalid="ignore"):
        return np.einsum("bchwij,kcij->bkhw", windows, weights, optimize=True) + bias[:, None, None]


def of_node(inputs, options):
    sums = plain_sum(*inputs[:3], options["strides"], options["pads"]) + inputs[3]
    return [sums.clip(0) if options["relu"] else sums]
