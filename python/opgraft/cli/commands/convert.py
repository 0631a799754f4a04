"""`opgraft convert`."""

from pathlib import Path
from typing import Literal

import typer

from opgraft.cli import options
from opgraft.cli.options import argument, flag, option
from opgraft.cli.output.display import check_summary, progress_bar, say


def _sort_out(model: Path, outputs: list[str], further: list[str]) -> tuple[Path, list[str]]:
    """An option takes one word, so the later names after --outputs arrive as arguments."""
    if further and not outputs:
        raise typer.BadParameter(f"unexpected {further[0]!r}; convert takes one model")
    words = [str(model), *further]
    # The model may come after the names.
    at = next((at for at, word in enumerate(words) if Path(word).is_file()), 0)
    return Path(words.pop(at)), outputs + words


def convert(
    context: typer.Context,
    model: Path = options.ONNX_MODEL,
    path: Path = options.OUTPUT,
    precision: Literal["fp32", "fp16", "bf16", "int8"] | None = option(
        "Put this precision into the graph. int8 is calibrated on --inputs."
    ),
    ops: Literal["standard", "custom"] | None = option(
        "standard: inline our nodes. custom: make ONNX's ThresholdedRelu ours."
    ),
    fp16_io: bool = flag("--fp16-io", "Let inputs and outputs be float16 too."),
    inputs: list[str] | None = options.INPUTS,
    verify: bool = option("Compare the result with its source.", default=True),
    tolerance: float | None = options.TOLERANCE,
    keep_fp32: list[str] | None = options.KEEP_FP32,
    min_cosine: float | None = option(
        "For int8: leave layers in float32 until the results on held-out inputs have this "
        "cosine similarity with the source's. The default is 0.99.",
        min=0,
        max=1,
    ),
    outputs: list[str] | None = option(
        "Cut the model at these values or nodes, which become its outputs.", "NAME...", "--outputs"
    ),
    fold: bool = flag("--fold", "Replace the nodes that compute constants with those."),
    normalize: str | None = options.NORMALIZE,
    resize: str | None = options.RESIZE,
    plugins: list[Path] | None = options.PLUGINS,
    target: Literal["cpu"] | None = option("Write the graph that `load` runs on a CPU."),
    annotations: Path | None = option(
        "COCO annotations, on which a detector must keep its AP.", "FILE"
    ),
    images: Path | None = option("The annotated images. Default: --inputs.", "FOLDER"),
    max_drop: float | None = option("The AP that may be lost. Default: 0.01.", "AP"),
    detector: Literal["yolo"] | None = option(
        "Add letterboxing, decoding and NMS to a network with a raw YOLO head."
    ),
    classes: str | None = options.CLASSES,
    settings: list[str] | None = option(
        "For --detector: score_thresh, nms_thresh, detections_per_img, size, boxes_axis.",
        "NAME=VALUE",
        "--arg",
    ),
    further: list[str] | None = argument("NAME", "Further names after --outputs.", default=None),
) -> object:
    """Change an ONNX model's precision or operators, cut or fold it, and check the result."""
    if not (precision or ops or outputs or fold or target or detector):
        raise typer.BadParameter("say what to change, such as --precision, --target or --outputs")
    model, outputs = _sort_out(model, outputs or [], further or [])
    from opgraft.api import convert as converter

    arguments = options.passed_to(converter.convert, context)
    arguments.update(model=model, outputs=outputs, classes=options.read_classes(classes))
    arguments.update(settings=options.read_arguments(settings))
    with progress_bar() as progress:
        result = converter.convert(**arguments, progress=progress)
    for line in result.preparation:
        say(f"images: {line}")
    check_summary(result)
    if int8 := result.calibration:
        samples = f"{int8.samples} samples, {int8.held_out} held out"
        say(f"calibration: {int8.method} ranges of {samples}")
        say(f"in INT8: {int8.layers} layers, with {int8.share:.1%} of the work that could be")
        if count := len(int8.seven_bit_layers):
            say(f"{count} of them have 7-bit weights, for ONNX Runtime on CPUs without VNNI")
    if result.ap_drop is not None:
        say(f"AP lost on the annotated images: {result.ap_drop:.4f}")
    changes = {
        "now a detector": detector,
        f"{result.inlined_nodes} nodes inlined": ops == "standard",
        f"{result.adopted_nodes} nodes made ours": ops == "custom",
        f"{result.removed_nodes} nodes removed": outputs or fold,
        "for a CPU": target,
    }
    done = [text for text, asked in changes.items() if asked]
    checked = f"checked against {result.original or model}" if result.cases else "not verified"
    say(f"wrote {path} ({', '.join([result.precision, *done, checked])})")
    if result.original:
        say(f"the original is kept as {result.original}")
    return result
