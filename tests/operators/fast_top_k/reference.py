"""TopK by a stable sort, which puts NaN last."""

import numpy as np

from tools.operator_examples import Example


def of_node(inputs, options):
    (scores,), axis = inputs, options["axis"]
    indices = np.argsort(-scores, axis, kind="stable").take(range(options["k"]), axis)
    return [np.take_along_axis(scores, indices, axis), indices]


EXAMPLES = (
    Example({"k": 30, "axis": 2}, [((2, 3, 700), "float32")]),
    Example({"axis": 1}, [((2, 11, 37), "float32")]),
)
TYPICAL = Example({"k": 300, "axis": 2}, [((1, 90, 3234), "float32")])
