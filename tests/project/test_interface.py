"""The names that programs rely on, and the layers behind them."""

import inspect
import re
import tomllib

import pytest

import opgraft
from opgraft.operators import FOLDERS
from tests.helpers.processes import ROOT, python

PACKAGE = ROOT / "python/opgraft"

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


@pytest.mark.parametrize(
    ("layer", "allowed"),
    [
        ("core", {"core"}),
        ("cpu", {"core", "cpu"}),
        ("cuda", {"core", "cuda"}),
        ("operators", {"core", "cpu", "cuda", "operators"}),
    ],
)
def test_kernels_include_no_adapter_or_runtime(layer, allowed):
    paths = [path for path in (ROOT / "plugins" / layer).rglob("*") if path.is_file()]
    source = "".join(path.read_text() for path in paths)
    assert set(re.findall(r'#include "(\w+)/', source)) == allowed
    assert not re.search(r"#include <(NvInfer|onnxruntime|nanobind)", source)


def test_no_shared_file_names_an_operator():
    lists = {"plugins/operators/list.inc"} | {
        f"python/opgraft/{name}.py" for name in ("graph", "torch", "operators/__init__")
    }
    # These use an operator as any user would: to show it, to probe with it, or in a help text.
    users = tuple(
        f"python/opgraft/{path}" for path in ("demo/", "doctor/report.py", "cli/", "detection/")
    )
    own = tuple(
        f"{root}/operators/{name}/"
        for root in ("plugins", "python/opgraft")
        for name in FOLDERS.values()
    )
    names = re.compile(
        "|".join(name.replace("_", "_?") for name in FOLDERS.values()), re.IGNORECASE
    )
    sources = [
        *PACKAGE.rglob("*.py"),
        *(ROOT / "plugins").rglob("*.*"),
        *(ROOT / "tests/native").glob("*server.*"),
    ]
    naming = {str(path.relative_to(ROOT)) for path in sources if names.search(path.read_text())}
    users += ("plugins/bindings/module.cpp",)  # run lengths, which are text and not a tensor
    # These rank their scores, or suppress their boxes, with the code of FixedNms.
    users += ("plugins/operators/fast_top_k/", "plugins/operators/yolo_detections/")
    users += ("python/opgraft/operators/yolo_head", "python/opgraft/onnx_model/passes/cpu.py")
    # These know what NMS or RoIAlign means, and old pickles' names.
    knowing = "exporter/custom_ops/torchvision_ops", "engine/building/failures", "migration"
    users += tuple(f"python/opgraft/{path}" for path in (*knowing, "verification/witnesses"))
    assert {path for path in naming if not path.startswith(own + users)} == lists


@pytest.mark.parametrize("name", ["function", "record", "torch"])
def test_any_file_of_an_operator_may_be_the_first_import(name):
    """Unpickling a module imports its file before anything else."""
    library = pytest.importorskip("torch" if name == "torch" else "onnx").__name__
    # A fork for each file, so that the library is imported once.
    script = f"""
        import importlib, os, sys, {library}
        for module in sys.argv[1:]:
            if not (child := os.fork()):
                importlib.import_module(module)
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0, module
    """
    python(script, *(f"opgraft.operators.{folder}.{name}" for folder in FOLDERS.values()))


def test_the_version_is_the_packages():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["version"] == opgraft.__version__
