import numpy as np
from onnx import TensorProto, helper

from tools.operator_examples import Example


def of_node(inputs, options):
    mix = sum(g * part.astype(float) for g, part in zip(options["gains"], inputs, strict=False))
    flag = helper.tensor_dtype_to_np_dtype(options["flag_type"])
    return [mix[:, np.arange(inputs[3][0]) % mix.shape[1]], (mix.sum(1) > 0).astype(flag)]


EXAMPLES = (
    Example({"gains": [0.5, -2.0]}, [((300, 7), "float32")] * 2 + [[10]]),
    Example(
        {"gains": [1.0, 2.0, 3.0], "flag_type": TensorProto.INT32},
        [((2, 5), "float32")] * 3 + [[3]],
    ),
    Example({}, [((4, 1), "float32"), [2]]),
)
TYPICAL = EXAMPLES[0]
