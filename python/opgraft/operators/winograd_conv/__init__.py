"""WinogradConv: a 3×3 convolution for the CPU, with a quarter of the products."""
