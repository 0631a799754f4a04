"""Writes, runs, verifies, times, builds and draws."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from PIL import Image

from opgraft.api.verify import verify
from opgraft.benchmark import latency
from opgraft.demo import scene
from opgraft.detection.evaluation import evaluate
from opgraft.detection.inference import predict
from opgraft.engine import backend
from opgraft.engine.building.builder import build
from opgraft.engine.plan import manifest_path
from opgraft.errors import ArgumentError, OpgraftError
from opgraft.inputs.files.arrays import read_arrays
from opgraft.onnx_model.io.storage import load_model, save_model
from opgraft.onnx_model.passes.opset import add_standard_forms_to_proto
from opgraft.operators.base.arrays import Array
from opgraft.operators.base.nodes import tensor
from opgraft.operators.base.writer import FLOAT, Writer
from opgraft.operators.mask_target.function import INPUT_NAMES, MASK_TYPES, OUTPUT_NAMES
from opgraft.operators.mask_target.record import mask_target_model
from opgraft.operators.thresholded_relu.record import thresholded_relu_node
from opgraft.runtime.loader import load
from opgraft.runtime.model import OnConversion, prepare_input
from opgraft.support import files

_CLASSES = 80
_CUT = 0.3  # the averages of a 0/1 mask often land exactly on a round threshold such as 0.5
_SHAPES = Path(__file__).with_name("shapes")


def roi_align_model(num_classes: int, mask_dtype: str = "uint8", size: int = 28) -> onnx.ModelProto:
    """Return Cast + RoiAlign + Expand for the `gluoncv` preset. Only for ordinary boxes."""
    op = Writer("peer/")
    rois, masks, matches, classes = (op.input(name) for name in INPUT_NAMES)
    shape = op.Shape(masks)
    planes = op.Reshape(masks.to(FLOAT), op.Concat([-1, 1], op.Shape(masks, start=2), axis=0))
    plane = op.Range(0, shape[0], 1).unsqueeze(1) * shape[1] + op.Max(matches, 0)
    crops = op.RoiAlign(
        planes,
        op.Reshape(rois, [-1, 4]),
        op.Reshape(plane, [-1]),
        output_height=size,
        output_width=size,
        sampling_ratio=2,
        coordinate_transformation_mode="output_half_pixel",
    )
    crops = op.Reshape(crops, op.Concat(op.Shape(matches), [1, size, size], axis=0))
    hot = classes.unsqueeze(2).equals(op.Range(1, num_classes + 1, 1)).to(FLOAT).unsqueeze(3, 4)
    full = op.Concat(op.Shape(matches), [num_classes, size, size], axis=0)

    model = mask_target_model(mask_dtype=mask_dtype, num_classes=num_classes, mask_size=size)
    del model.graph.node[:]
    body = op.finish([op.Expand(crops, full), op.Expand(hot, full)], OUTPUT_NAMES)
    model.graph.node.extend(map(ir.to_proto, body))
    return add_standard_forms_to_proto(model)  # which removes the form that is no longer called


@dataclass(frozen=True)
class Step:
    step: str
    where: str
    result: str
    passed: bool = True


@dataclass(frozen=True)
class Demo:
    passed: bool
    steps: list[Step]
    speedup: float
    files: list[str]


def _with_relu(model: onnx.ModelProto, node: onnx.NodeProto) -> onnx.ModelProto:
    """Add an output: the targets with their faint edges cut away."""
    model.graph.node.append(node)
    model.graph.output.append(tensor("crisp_targets", "float32", ["B", "N", _CLASSES, 28, 28]))
    return add_standard_forms_to_proto(model)


def _build(model: Path, shapes: Any = None) -> Step:
    if not any(map(backend.is_installed, backend.MODULES)):
        return Step("build", "not run", f"no builder; {backend.REMEDIES['rtx']}")
    try:
        chosen = backend.choose_builder("auto")
    except OpgraftError as error:
        return Step("build", "not run", str(error))
    manifest = build(model, model.with_suffix(".engine"), shapes=shapes)
    how = "plugins" if manifest.uses_plugins else "standard forms"
    result = f"{manifest.plan.bytes / 1e6:.1f} MB engine from the {how}; built, not run"
    if reason := chosen.unsupported_card():
        result += f"; {reason}"
    return Step("build", f"{chosen.title} {chosen.version}", result)


def _time_peer(inputs: dict[str, Array]) -> float:
    relu = onnx.helper.make_node("ThresholdedRelu", ["mask_targets"], ["crisp_targets"], alpha=_CUT)
    peer = _with_relu(roi_align_model(_CLASSES, inputs["gt_masks"].dtype.name), relu)
    # RoiAlign takes for granted that boxes are finite and that matches are in range.
    tame = inputs | {
        "rois": np.nan_to_num(inputs["rois"]).clip(-1e6, 1e6),
        "matches": inputs["matches"].clip(0, inputs["gt_masks"].shape[1] - 1),
    }
    with load(peer, device="cpu") as model:
        return latency.measure("standard", model, tame, seconds=0.7).p50_ms


def _operator_steps(
    path: Path, picture: Path, inputs: dict[str, Array], on_conversion: OnConversion
) -> tuple[list[Step], float]:
    """Show MaskTarget and ThresholdedRelu. Also return how much faster they are than the peer."""
    mask_dtype = inputs.get("gt_masks", np.empty(0)).dtype.name
    mask_dtype = mask_dtype if mask_dtype in MASK_TYPES else "float32"
    relu = thresholded_relu_node("mask_targets", "crisp_targets", threshold=_CUT)
    ours = _with_relu(mask_target_model(mask_dtype=mask_dtype, num_classes=_CLASSES), relu)
    with load(ours, device="cpu") as model:
        targets = model.run(inputs, on_conversion=on_conversion)["mask_targets"]
        inputs = {spec.name: prepare_input(spec, inputs[spec.name]) for spec in model.inputs}
        if not targets.size or not inputs["gt_masks"].size:
            raise ArgumentError("`inputs` has no RoIs or no masks, so there is nothing to show")
        kernels = f"ONNX Runtime, {next(iter(model.implementations.values()))}"
        steps = [Step("run", kernels, f"mask_targets {targets.shape}")]
        fast = latency.measure("opgraft", model, inputs, seconds=0.7).p50_ms
    slow = _time_peer(inputs)
    save_model(load_model(ours), path)
    scene.draw(picture, inputs, targets)
    for output in verify(path, inputs, device="cpu").cases[0].outputs:
        ties = f", {output.ties} ties" if output.ties else ""
        result = f"{output.name}: worst error {output.error:.1e}{ties}"
        steps.append(Step("verify", "against the standard forms", result, output.passed))
    result = f"{fast:.1f} ms against {slow:.1f} ms: {slow / fast:.1f}× speed-up"
    steps.append(Step("time", "against ORT's RoiAlign + ThresholdedRelu", result))
    shapes = {name: ((1, *a.shape[1:]), a.shape, a.shape) for name, a in inputs.items()}
    return [*steps, _build(path, shapes)], slow / fast


def _detector_steps(path: Path, picture: Path) -> list[Step]:
    """Do the whole job with a small trained Mask R-CNN. shapes/README.md says how it was made."""
    files.write_together({path: _SHAPES / path.name})
    images = _SHAPES / "images"
    report = verify(path, images, device="cpu")
    paired = sum(case.outputs[0].paired or 0 for case in report.cases)
    with load(path, device="cpu") as model:
        found = list(predict(model, images))
        scores = evaluate(model, images / "annotations.json", images)
    with files.writing(picture) as (file,):
        Image.fromarray(np.hstack([np.asarray(one.draw()) for one in found[:4]])).save(file, "PNG")
    where = f"{path.name}, on {len(found)} images"
    return [
        Step("verify", where, f"{paired} detections equal the standard forms'", report.passed),
        Step("predict", where, f"{sum(map(len, found))} objects, with masks"),
        Step("evaluate", where, f"box AP {scores.box_ap:.3f}, mask AP {scores.mask_ap:.3f}"),
        _build(path),
    ]


@files.job()
def run_demo(folder: Path, inputs_file: Path | None, on_conversion: OnConversion = None) -> Demo:
    """With `inputs_file`, only the operators are shown."""
    inputs = read_arrays(inputs_file) if inputs_file else scene.draw_inputs()
    operators = folder / "model.onnx", folder / "targets.png"
    detector = folder / "shapes.onnx", folder / "detections.png"
    paths = []
    for model, picture in [operators] if inputs_file else [operators, detector]:
        paths += [model, engine := model.with_suffix(".engine"), manifest_path(engine), picture]
    files.check_outputs(*paths)
    with files.explaining_write_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
    with files.locked(folder):  # each engine and picture belongs to its model
        steps, speedup = _operator_steps(*operators, inputs, on_conversion)
        steps += [] if inputs_file else _detector_steps(*detector)
    is_built = steps[-1].where != "not run"
    written = [str(path) for path in paths if is_built or ".engine" not in path.name]
    return Demo(all(step.passed for step in steps), steps, speedup, written)
