"""GemmConv: a convolution for the CPU, with the addition and the Relu that follow it."""
