from tests.operators.gemm_conv.reference import float32_example, plain_sum


def of_node(inputs, options):
    sums = plain_sum(*inputs)
    return [sums.clip(0) if options["relu"] else sums]


EXAMPLES = (
    float32_example((2, 17, 13, 19), (9, 17, 3, 3), (9,), relu=1),
    float32_example((1, 4, 5, 3), (3, 4, 3, 3), (3,)),
)
TYPICAL = float32_example((1, 256, 50, 68), (256, 256, 3, 3), (256,))
