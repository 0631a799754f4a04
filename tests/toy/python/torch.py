from opgraft.operators.base.record import Description
from opgraft.operators.base.torch_kernels import define_from

tally = define_from("tally", Description("Tally"))
