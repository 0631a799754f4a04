"""Turns the int32 biases of a quantised model into floats, as TensorRT wants them."""

import onnx_ir as ir


def _is_integer_bias(node: ir.Node) -> bool:
    if node.op_type != "DequantizeLinear" or node.domain:
        return False
    bias, *others = (ir.convenience.get_const_tensor(v) for v in node.inputs if v is not None)
    return (
        bias is not None
        and bias.dtype == ir.DataType.INT32
        and len(bias.shape) <= 1
        and all(tensor is not None for tensor in others)
        and not any(name in node.attributes for name in ("block_size", "output_dtype"))
    )


class DequantizeBiases(ir.passes.InPlacePass):
    """Leaves the integers behind, unused."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        biases = list(filter(_is_integer_bias, model.graph.all_nodes()))
        for node in biases:
            tensors = (ir.convenience.get_const_tensor(v) for v in node.inputs if v is not None)
            bias, scale, *zero = (tensor.numpy() for tensor in tensors if tensor is not None)
            whole = (bias - zero[0] if zero else bias).astype("float32")
            values = (whole * scale.astype("float32")).astype(scale.dtype).reshape(bias.shape)
            constant = ir.node("Constant", [], {"value": ir.tensor(values)}, name=node.name)
            assert node.graph is not None
            ir.convenience.replace_nodes_and_values(
                node.graph, node, [node], [constant], node.outputs, constant.outputs
            )
        return ir.passes.PassResult(model, modified=bool(biases))
