from opgraft.ops.description import Description
from opgraft.torch.described import define_from

tally = define_from("tally", Description("Tally"))
