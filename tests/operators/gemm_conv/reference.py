"""A convolution as its plain sum, in float64."""

import numpy as np

from tools.operator_examples import Example


def plain_sum(x, weights, bias, strides=(1, 1), pads=(1, 1, 1, 1)):
    padded = np.pad(x.astype(np.float64), [(0, 0), (0, 0), pads[::2], pads[1::2]])
    windows = np.lib.stride_tricks.sliding_window_view(padded, weights.shape[2:], (2, 3))
    windows = windows[:, :, :: strides[0], :: strides[1]]
    with np.errstate(invalid="ignore"):
        return np.einsum("bchwij,kcij->bkhw", windows, weights, optimize=True) + bias[:, None, None]


def of_node(inputs, options):
    sums = plain_sum(*inputs[:3], options["strides"], options["pads"]) + inputs[3]
    return [sums.clip(0) if options["relu"] else sums]


def float32_example(*shapes, **attributes):
    return Example(attributes, [(shape, "float32") for shape in shapes])


EXAMPLES = (
    float32_example((2, 5, 7, 9), (11, 5, 1, 1), (11,), (2, 11, 7, 9), relu=1),
    float32_example(
        (1, 3, 9, 40), (4, 3, 3, 2), (4,), (1, 4, 1, 1), strides=[1, 2], pads=[1, 0, 2, 1]
    ),
)
TYPICAL = float32_example((1, 128, 100, 136), (512, 128, 1, 1), (512,), (1, 512, 100, 136))
