import numpy as np
import onnx_ir as ir

from opgraft.operators.base.record import Description, Record


class _Tally(Record):
    description = Description("Tally")
    tolerance = 1e-5

    def standard_form(self, op, inputs, options):
        *parts, size = inputs
        gains = op.Concat(options["gains"], np.zeros(2, np.float32), axis=0)
        mix = parts[0] * gains[0] + parts[1] * gains[1] + parts[2] * gains[2]
        columns = op.Range(0, size[0], 1)
        tiled = op.Gather(mix, columns - columns / op.Shape(mix)[1] * op.Shape(mix)[1], axis=1)
        kind = options.known.get("flag_type", ir.RefAttr("to", "flag_type", ir.AttributeType.INT))
        return [tiled, op.Cast(mix.sum(1) > 0.0, to=kind)]


RECORD = _Tally()
