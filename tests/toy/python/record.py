import numpy as np
from onnx import TensorProto

from opgraft.operators.base.description import Description
from opgraft.operators.base.record import Example, Record


class _Tally(Record):
    description = Description("Tally")
    examples = (
        Example({"gains": [0.5, -2.0]}, [((300, 7), "float32")] * 2 + [[10]]),
        Example(
            {"gains": [1.0, 2.0, 3.0], "flag_type": TensorProto.INT32},
            [((2, 5), "float32")] * 3 + [[3]],
        ),
        Example({}, [((4, 1), "float32"), [2]]),
    )
    typical = examples[0]
    tolerance = 1e-5

    def standard_form(self, op, inputs, options, use):
        *parts, size = inputs
        gains = op.Concat(options["gains"], np.zeros(2, np.float32), axis=0)
        mix = parts[0] * gains[0] + parts[1] * gains[1] + parts[2] * gains[2]
        columns = op.Range(0, size[0], 1)
        tiled = op.Gather(mix, columns - columns / op.Shape(mix)[1] * op.Shape(mix)[1], axis=1)
        known = use.options["flag_type"] if use else None
        return [tiled, op.cast_by_option(mix.sum(1) > 0.0, "flag_type", known)]


RECORD = _Tally()
