"""The names that programs rely on, and the layers behind them."""

import ast
import inspect
import re
import tomllib

import pytest

import opgraft
from support.processes import ROOT, python

# Arguments may be added after these, with defaults. None of these may change.
SIGNATURES = {
    "mask_target": "rois, gt_masks, matches, cls_targets, *, num_classes, mask_size=28, "
    "preset='gluoncv', check=True, out=None",
    "thresholded_relu": "x, threshold=1.0, value=0.0, *, out=None",
    "thresholded_relu_grad": "x, dy, threshold=1.0",
    "graph.mask_target_model": "*, mask_dtype='uint8', index_dtype='int64', num_classes",
    "graph.thresholded_relu_model": "*, dtype='float32', threshold=1.0, value=0.0",
    "torch.MaskTarget": "*, num_classes",
    "torch.ThresholdedRelu": "threshold=1.0, value=0.0",
    "torch.project_masks_on_boxes": "gt_masks, boxes, matched_idxs, M",
    "export": "module, example_inputs, path, *, dynamic_shapes=None, precision='fp32'",
    "build": "onnx_path, engine_path, *, shapes=None, backend='auto'",
    "load": "path_or_model_proto, *, device='auto', threads=None",
}
# A package imports only those before it.
LAYERS = ["ops", "graph", "engine", "runtime", "torch", "deploy", "demo", "cli"]


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_public_signature(name):
    if name.startswith(("torch", "export")):
        pytest.importorskip("torch")
    found = opgraft
    for part in name.split("."):
        found = getattr(found, part)
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(found).parameters.values()]
    assert re.match(rf"\({re.escape(SIGNATURES[name])}[,)]", str(inspect.Signature(bare)))


def test_imports_are_light():
    script = """
        import sys, opgraft, opgraft.cli
        print(*sys.modules)
        opgraft.mask_target, opgraft.build, opgraft.load, opgraft.ort_library(), opgraft.graph
        print(*sys.modules)
    """
    at_first, in_use = (set(line.split()) for line in python(script).out.splitlines())
    assert not at_first & {"numpy", "onnx", "rich.console"}
    assert not in_use & {
        "torch",
        "tensorrt",
        "tensorrt_rtx",
        "cuda.bindings",
        "onnxruntime",
        "matplotlib",
    }


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_one_way(layer):
    imported = {
        f"{node.module}.{alias.name}".split(".")[1]
        for path in (ROOT / "python/opgraft" / layer).glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("opgraft")
        for alias in node.names
    }
    assert imported and not imported & set(LAYERS[LAYERS.index(layer) + 1 :])


@pytest.mark.parametrize(
    ("layer", "allowed"), [("core", {"core"}), ("cpu", {"core", "cpu"}), ("cuda", {"core", "cuda"})]
)
def test_kernels_include_no_adapter_or_runtime(layer, allowed):
    paths = [path for path in (ROOT / "plugins" / layer).rglob("*") if path.is_file()]
    source = "".join(path.read_text() for path in paths)
    assert set(re.findall(r'#include "(\w+)/', source)) == allowed
    assert not re.search(r"#include <(NvInfer|onnxruntime|nanobind)", source)


def test_the_version_is_the_packages():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["version"] == opgraft.__version__
