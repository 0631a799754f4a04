"""`opgraft convert`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from opgraft.cli import options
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
    model: options.OnnxModel,
    path: options.Output,
    precision: Annotated[
        Literal["fp32", "fp16", "bf16", "int8"] | None,
        typer.Option(help="Put this precision into the graph. int8 is calibrated on --inputs."),
    ] = None,
    ops: Annotated[
        Literal["standard", "custom"] | None,
        typer.Option(help="standard: inline our nodes. custom: make ONNX's ThresholdedRelu ours."),
    ] = None,
    fp16_io: Annotated[
        bool, typer.Option("--fp16-io", help="Let inputs and outputs be float16 too.")
    ] = False,
    inputs: options.Inputs = None,
    verify: Annotated[bool, typer.Option(help="Compare the result with its source.")] = True,
    tolerance: options.Tolerance = None,
    keep_fp32: options.KeepFp32 = None,
    min_cosine: Annotated[
        float | None,
        typer.Option(
            min=0,
            max=1,
            help="For int8: leave layers in float32 until the results on held-out inputs have this "
            "cosine similarity with the source's. The default is 0.99.",
        ),
    ] = None,
    outputs: Annotated[
        list[str] | None,
        typer.Option(
            "--outputs",
            metavar="NAME...",
            help="Cut the model at these values or nodes, which become its outputs.",
        ),
    ] = None,
    fold: Annotated[
        bool, typer.Option("--fold", help="Replace the nodes that compute constants with those.")
    ] = False,
    normalize: options.Normalize = None,
    resize: options.Resize = None,
    plugins: options.Plugins = None,
    target: Annotated[
        Literal["cpu"] | None, typer.Option(help="Write the graph that `load` runs on a CPU.")
    ] = None,
    annotations: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="COCO annotations, on which a detector must keep its AP."
        ),
    ] = None,
    images: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="The annotated images. Default: --inputs.")
    ] = None,
    max_drop: Annotated[
        float | None, typer.Option(metavar="AP", help="The AP that may be lost. Default: 0.01.")
    ] = None,
    detector: Annotated[
        Literal["yolo"] | None,
        typer.Option(help="Add letterboxing, decoding and NMS to a network with a raw YOLO head."),
    ] = None,
    classes: options.Classes = None,
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--arg",
            metavar="NAME=VALUE",
            help="For --detector: score_thresh, nms_thresh, detections_per_img, size, boxes_axis.",
        ),
    ] = None,
    further: Annotated[
        list[str] | None, typer.Argument(metavar="NAME", help="Further names after --outputs.")
    ] = None,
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
