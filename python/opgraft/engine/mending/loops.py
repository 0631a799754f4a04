"""Gives each Loop the condition that ONNX makes optional and TensorRT's parser needs."""

import numpy as np
import onnx_ir as ir

from opgraft.graph import editing


class AddLoopConditions(ir.passes.InPlacePass):
    def call(self, model: ir.Model) -> ir.passes.PassResult:
        editor = editing.Editor(model)
        loops = [
            node
            for node in model.graph.all_nodes()
            if node.op_type == "Loop" and not node.domain and node.inputs[1:2] == (None,)
        ]
        for loop in loops:
            name = editor.fresh(f"{loop.name}_condition")
            true = ir.node("Constant", [], {"value": ir.tensor(np.array(True))}, name=name)
            true.outputs[0].name = name
            loop.prepend(true)
            loop.replace_input_with(1, true.outputs[0])
        return ir.passes.PassResult(model, modified=bool(loops))
