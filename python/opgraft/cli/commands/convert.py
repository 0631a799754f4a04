"""`opgraft convert`."""

from typing import Annotated, Literal

import typer

from opgraft.cli import options
from opgraft.cli.display import print_json, say


def convert(
    model: options.OnnxModel,
    output: options.Output,
    precision: Annotated[
        options.Precision | None, typer.Option(help="Put this precision into the graph.")
    ] = None,
    ops: Annotated[
        Literal["standard", "custom"] | None,
        typer.Option(help="standard: inline our nodes. custom: make ONNX's ThresholdedRelu ours."),
    ] = None,
    fp16_io: Annotated[
        bool, typer.Option("--fp16-io", help="Let inputs and outputs be float16 too.")
    ] = False,
    json: options.Json = False,
) -> None:
    """Change an ONNX model's precision or operators."""
    if precision is None and ops is None:
        raise typer.BadParameter("say what to change, with --precision or --ops")
    from opgraft.conversion import converter

    result = converter.convert(model, output, precision=precision, ops=ops, fp16_io=fp16_io)
    if json:
        return print_json(result)
    changes = {
        None: "",
        "standard": f", {result.inlined_nodes} nodes inlined",
        "custom": f", {result.adopted_nodes} nodes made ours",
    }
    say(f"wrote {output} ({result.precision}{changes[ops]})")
