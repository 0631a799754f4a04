"""WinogradConv's record. It is a 3×3 Conv with stride 1 and pads 1, and then Relu if asked."""

from collections.abc import Mapping, Sequence

from opgraft.operators.base.description import Description
from opgraft.operators.base.record import Use
from opgraft.operators.base.writer import Value, Writer
from opgraft.operators.gemm_conv.record import Convolution, optional_relu


class _WinogradConv(Convolution):
    description = Description("WinogradConv")

    def standard_form(
        self, op: Writer, inputs: Sequence[Value], options: Mapping[str, Value], use: Use | None
    ) -> list[Value]:
        return [optional_relu(op, op.Conv(*inputs, pads=[1, 1, 1, 1]), options["relu"], use)]


RECORD = _WinogradConv()
