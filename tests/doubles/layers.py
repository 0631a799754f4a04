"""The layers of an imaginary engine, named as TensorRT names them and timed on the CPU."""

import collections
import json
import tempfile
from pathlib import Path

import onnx
import onnxruntime as ort

import opgraft

_RealSession = ort.InferenceSession
_REFORMAT_MS = 0.001


def _layers(model):
    """Yield (name, type, nodes). A Relu joins the node before it, and runs of Sin and Cos become
    generated kernels, whose names tell nothing."""
    groups = []
    for node in model.graph.node:
        last = groups[-1][-1] if groups else None
        generated = last and {last.op_type, node.op_type} <= {"Sin", "Cos"}
        if last and node.input[:1] == last.output[:1] and (node.op_type == "Relu" or generated):
            groups[-1].append(node)
        else:
            groups.append([node])
    for number, group in enumerate(groups):
        if group[0].op_type in ("Sin", "Cos"):
            yield f"__myl_{''.join(node.op_type for node in group)}_myl0_{number}", "kgen", group
            continue
        name = " + ".join(node.name for node in group)
        if group[0].op_type == "Conv":
            yield f"Reformatting CopyNode for Input Tensor 0 to {name}", "Reformat", []
        yield name, "PluginV3" if group[0].domain else f"Cask{group[0].op_type}", group


def information(model, detailed):
    def described(name, kind, group):
        def tensors(names):
            return [{"Name": n, "Dimensions": [-1], "Format/Datatype": "Float"} for n in names]

        return {
            "Name": name,
            "LayerType": kind,
            "Inputs": tensors(group[0].input[:1] if group else []),
            "Outputs": tensors(group[-1].output if group else []),
            "Metadata": "\x1f".join(f"[ONNX Layer: {node.name}]" for node in group),
        }

    layers = [described(*layer) if detailed else layer[0] for layer in _layers(model)]
    return json.dumps({"Layers": layers}).replace("\\u001f", "\x1f")


def times(model, feed):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.register_custom_ops_library(opgraft.ort_library())
    options.intra_op_num_threads, options.enable_profiling = 1, True
    spent = collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        options.profile_file_prefix = f"{folder}/profile"
        session = _RealSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        session.run(None, feed)
        for event in json.loads(Path(session.end_profiling()).read_text()):
            spent[event["name"].removesuffix("_kernel_time")] += event["dur"] / 1e3
    return [
        (name, sum(spent[node.name] for node in group) if group else _REFORMAT_MS)
        for name, _, group in _layers(model)
    ]


def binary_masks_as_float16(model):
    """The plugin gives binary masks as float16, where the CPU kernel in its place gives bool."""
    for index, node in reversed(list(enumerate(model.graph.node))):
        is_binary = any(a.name == "output_type" and a.i == 9 for a in node.attribute)
        if node.domain == "opgraft" and is_binary:
            half, node.output[0] = node.output[0], f"{node.output[0]} as bool"
            model.graph.node.insert(
                index + 1, onnx.helper.make_node("Cast", node.output, [half], to=10)
            )
