"""`opgraft convert`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from opgraft.cli import options
from opgraft.cli.output.display import check_summary, progress_bar, say
from opgraft.cli.output.json_document import print_json

if TYPE_CHECKING:
    from opgraft.api.convert import ConvertedModel


def _sort_out(model: Path, outputs: list[str], further: list[str]) -> tuple[Path, list[str]]:
    """An option takes one word, so the later names after --outputs arrive as arguments."""
    if further and not outputs:
        raise typer.BadParameter(f"unexpected {further[0]!r}; convert takes one model")
    words = [str(model), *further]
    # The model may come after the names.
    at = next((at for at, word in enumerate(words) if Path(word).is_file()), 0)
    return Path(words.pop(at)), outputs + words


def _show(result: "ConvertedModel", model: Path, output: Path, changes: list[str]) -> None:
    for line in result.preparation:
        say(f"images: {line}")
    check_summary(result)
    if done := result.calibration:
        say(
            f"calibration: {done.method} ranges of {done.samples} samples, {done.held_out} held out"
        )
        say(f"in INT8: {done.layers} layers, with {done.share:.1%} of the work that could be")
        if count := len(done.seven_bit_layers):
            say(f"{count} of them have 7-bit weights, for ONNX Runtime on CPUs without VNNI")
    if result.ap_drop is not None:
        say(f"AP lost on the annotated images: {result.ap_drop:.4f}")
    checked = f"checked against {result.original or model}" if result.cases else "not verified"
    say(f"wrote {output} ({', '.join([result.precision, *changes, checked])})")
    if result.original:
        say(f"the original is kept as {result.original}")


def convert(
    model: options.OnnxModel,
    output: options.Output,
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
    json: options.Json = False,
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
    plugin: options.Plugins = None,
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
) -> None:
    """Change an ONNX model's precision or operators, cut or fold it, and check the result."""
    if not (precision or ops or outputs or fold or target or detector):
        raise typer.BadParameter("say what to change, such as --precision, --target or --outputs")
    model, outputs = _sort_out(model, outputs or [], further or [])
    from opgraft.api import convert as converter

    with progress_bar() as progress:
        result = converter.convert(
            model,
            output,
            precision=precision,
            ops=ops,
            fp16_io=fp16_io,
            inputs=inputs or None,
            verify=verify,
            tolerance=tolerance,
            keep_fp32=keep_fp32 or (),
            progress=progress,
            min_cosine=min_cosine,
            outputs=outputs,
            fold=fold,
            normalize=normalize,
            resize=resize,
            plugins=plugin or (),
            target=target,
            annotations=annotations,
            images=images,
            max_drop=max_drop,
            detector=detector,
            classes=options.read_classes(classes),
            settings=options.read_arguments(settings),
        )
    if json:
        return print_json(result)
    changes = {
        "now a detector": detector,
        f"{result.inlined_nodes} nodes inlined": ops == "standard",
        f"{result.adopted_nodes} nodes made ours": ops == "custom",
        f"{result.removed_nodes} nodes removed": outputs or fold,
        "for a CPU": target,
    }
    _show(result, model, output, [text for text, asked in changes.items() if asked])
