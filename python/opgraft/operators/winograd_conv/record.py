"""WinogradConv's record. It is a 3×3 Conv with stride 1 and pads 1, and then Relu if asked."""

from collections.abc import Mapping, Sequence

from opgraft.operators.base.description import Description
from opgraft.operators.base.record import Use
from opgraft.operators.base.writer import Value, Writer
from opgraft.operators.gemm_conv.record import Convolution, float32_example, optional_relu



class _WinogradConv(Convolution):
    description = Description("WinogradConv")
    examples = (
        float32_example((2, 17, 13, 19), (9, 17, 3, 3), (9,), relu=1),
        float32_example((1, 4, 5, 3), (3, 4, 3, 3), (3,)),
    )
    typical = float32_example((1, 256, 50, 68), (256, 256, 3, 3), (256,))

    def standard_form(
        self, op: Writer, inputs: Sequence[Value], options: Mapping[str, Value], use: Use | None
    ) -> list[Value]:
        return [optional_relu(op, op.Conv(*inputs, pads=[1, 1, 1, 1]), options["relu"], use)]


RECORD = _WinogradConv()
