from tests.operators.gemm_conv.reference import plain_sum


def of_node(inputs, options):
    sums = plain_sum(*inputs)
    return [sums.clip(0) if options["relu"] else sums]
