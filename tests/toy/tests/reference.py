import numpy as np
from onnx import helper


def of_node(inputs, options):
    mix = sum(g * part.astype(float) for g, part in zip(options["gains"], inputs, strict=False))
    flag = helper.tensor_dtype_to_np_dtype(options["flag_type"])
    return [mix[:, np.arange(inputs[3][0]) % mix.shape[1]], (mix.sum(1) > 0).astype(flag)]
