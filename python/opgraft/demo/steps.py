"""Writes, runs, verifies, times, builds and draws."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from opgraft import files, graph
from opgraft.checking.verification import verify
from opgraft.demo import picture, scene
from opgraft.demo.roi_align import roi_align_model
from opgraft.engine import backend
from opgraft.engine.builder import build
from opgraft.engine.manifest import manifest_path
from opgraft.errors import ArgumentError, OpgraftError
from opgraft.graph import saving
from opgraft.graph.models import tensor
from opgraft.operators.mask_target.options import MASK_TYPES
from opgraft.ops.arrays import Array
from opgraft.runtime import benchmark
from opgraft.runtime.array_files import read_arrays
from opgraft.runtime.loader import load
from opgraft.runtime.model import OnConversion, prepare_input

_CLASSES = 80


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
    return graph.add_standard_forms(model)


def _build(model: Path, engine: Path, inputs: Mapping[str, Array]) -> tuple[Step, list[Path]]:
    if not any(map(backend.is_installed, backend.MODULES)):
        return Step("build", "not run", f"no builder; {backend.REMEDIES['rtx']}"), []
    shapes = {name: ((1, *a.shape[1:]), a.shape, a.shape) for name, a in inputs.items()}
    try:
        chosen = backend.choose_builder("auto")
    except OpgraftError as error:
        return Step("build", "not run", str(error)), []
    manifest = build(model, engine, shapes=shapes)
    how = "plugins" if manifest.uses_plugins else "standard forms"
    result = f"{manifest.plan.bytes / 1e6:.1f} MB engine from the {how}; built, not run"
    if reason := chosen.unsupported_card():
        result += f"; {reason}"
    return Step("build", f"{chosen.title} {chosen.version}", result), [
        engine,
        manifest_path(engine),
    ]


@files.job()
def run_demo(
    folder: files.PathLike,
    inputs_file: files.PathLike | None = None,
    on_conversion: OnConversion = None,
) -> Demo:
    model_path, engine, image = (
        Path(folder) / name for name in ("model.onnx", "model.engine", "targets.png")
    )
    inputs = read_arrays(inputs_file) if inputs_file else scene.draw_inputs()
    files.check_outputs(model_path, engine, manifest_path(engine), image)
    mask_dtype = inputs.get("gt_masks", np.empty(0)).dtype.name
    mask_dtype = mask_dtype if mask_dtype in MASK_TYPES else "float32"
    # 0.3, because the averages of a 0/1 mask often land exactly on a round threshold such as 0.5.
    ours = _with_relu(
        graph.mask_target_model(mask_dtype=mask_dtype, num_classes=_CLASSES),
        graph.thresholded_relu_node("mask_targets", "crisp_targets", threshold=0.3),
    )
    peer = _with_relu(
        roi_align_model(_CLASSES, mask_dtype),
        onnx.helper.make_node("ThresholdedRelu", ["mask_targets"], ["crisp_targets"], alpha=0.3),
    )

    with load(ours, device="cpu") as model:
        targets = model.run(inputs, on_conversion=on_conversion)["mask_targets"]
        inputs = {spec.name: prepare_input(spec, inputs[spec.name]) for spec in model.inputs}
        if not targets.size or not inputs["gt_masks"].size:
            raise ArgumentError(
                f"{inputs_file} has no RoIs or no masks, so there is nothing to show"
            )
        kernels = f"ONNX Runtime, {next(iter(model.implementations.values()))}"
        steps = [Step("run", kernels, f"mask_targets {targets.shape}")]
        fast = benchmark.measure("opgraft", model, inputs, seconds=0.7).p50_ms
    with files.explaining_write_errors(model_path):
        model_path.parent.mkdir(parents=True, exist_ok=True)
    with files.locked(model_path.parent):  # the engine and the picture belong to this model
        saving.save_model(ours, model_path)
        report = verify(model_path, inputs, device="cpu")
        picture.draw(image, inputs, targets)
        built, engine_files = _build(model_path, engine, inputs)
    for output in report.cases[0].outputs:
        ties = f", {output.ties} ties" if output.ties else ""
        steps.append(
            Step(
                "verify",
                "against the standard forms",
                f"{output.name}: worst error {output.error:.1e}{ties}",
                output.passed,
            )
        )
    # RoiAlign takes for granted that boxes are finite and that matches are in range.
    tame = inputs | {
        "rois": np.nan_to_num(inputs["rois"]).clip(-1e6, 1e6),
        "matches": inputs["matches"].clip(0, inputs["gt_masks"].shape[1] - 1),
    }
    with load(peer, device="cpu") as model:
        slow = benchmark.measure("standard", model, tame, seconds=0.7).p50_ms
    steps.append(
        Step(
            "time",
            "against ORT's RoiAlign + ThresholdedRelu",
            f"{fast:.1f} ms against {slow:.1f} ms: {slow / fast:.1f}× speed-up",
        )
    )
    return Demo(
        report.passed,
        [*steps, built],
        slow / fast,
        list(map(str, (model_path, *engine_files, image))),
    )
