"""Small ONNX models for the tests."""

import json

import numpy as np
import onnx
from onnx import numpy_helper, parser

from opgraft import graph


def parse(text, opset=18, **weights):
    """Read a graph in ONNX's text syntax. Nodes may be of the domains opgraft and acme."""
    imports = "".join(f', "{domain}": 1' for domain in ("acme",) if f"{domain}." in text)
    model = parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}{imports}]> g {text}')
    for index, node in enumerate(model.graph.node):
        node.name = f"{node.op_type.lower()}{index}"
    for name, array in weights.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    return graph.add_standard_forms(model)


def save(model, path="m.onnx"):
    onnx.save(model, path)
    return path


def relu(path="m.onnx", **options):
    """ThresholdedRelu on x of shape (d0, d1)."""
    return save(graph.thresholded_relu_model(**{"rank": 2, **options}), path)


def mask_target(path="m.onnx", **options):
    return save(graph.mask_target_model(**{"num_classes": 3, "mask_size": 4, **options}), path)


def linear(size=64):
    """MatMul, ThresholdedRelu, MatMul."""
    rng = np.random.default_rng(0)
    first, second = (rng.normal(0, size**-0.5, (size, size)).astype(np.float32) for _ in "ab")
    text = f"""(float[batch, {size}] x) => (float[batch, {size}] y) {{
        a = MatMul(x, first)
        b = opgraft.ThresholdedReluEx<threshold = 0.1, value = -0.2>(a)
        y = MatMul(b, second)
    }}"""
    return parse(text, first=first, second=second)


def with_limits(model, sizes, rules):
    stored = {"version": 1, "sizes": sizes, "rules": rules}
    model.metadata_props.add(key="opgraft.size_limits", value=json.dumps(stored))
    return model


def rename(model, old, new):
    for value in (*model.graph.input, *model.graph.output):
        value.name = new if value.name == old else value.name
    for node in model.graph.node:
        for names in (node.input, node.output):
            names[:] = [new if name == old else name for name in names]
    return model


RELU_SHAPES = {"x": ((0, 1), (2, 8), (4, 16))}
RELU_FLAGS = ("--shape", "x=0x1:2x8:4x16")
MASK_SHAPES = {
    "rois": ((1, 0, 4), (2, 5, 4), (2, 9, 4)),
    "gt_masks": ((1, 1, 8, 8), (2, 3, 23, 37), (2, 4, 40, 40)),
    "matches": ((1, 0), (2, 5), (2, 9)),
    "cls_targets": ((1, 0), (2, 5), (2, 9)),
}
