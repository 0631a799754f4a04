"""`opgraft convert`."""

from typing import Annotated, Literal

import typer

from opgraft.cli import options
from opgraft.cli.display import check_summary, print_json, progress_bar, say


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
    inputs: options.Inputs = None,
    verify: Annotated[bool, typer.Option(help="Compare the result with its source.")] = True,
    tolerance: options.Tolerance = None,
    keep_fp32: options.KeepFp32 = None,
) -> None:
    """Change an ONNX model's precision or operators, and check it."""
    if precision is None and ops is None:
        raise typer.BadParameter("say what to change, with --precision or --ops")
    from opgraft.conversion import converter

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
        )
    if json:
        return print_json(result)
    changes = {
        None: "",
        "standard": f", {result.inlined_nodes} nodes inlined",
        "custom": f", {result.adopted_nodes} nodes made ours",
    }
    check_summary(result)
    checked = f"checked against {result.original or model}" if result.cases else "not verified"
    say(f"wrote {output} ({result.precision}{changes[ops]}, {checked})")
    if result.original:
        say(f"the original is kept as {result.original}")
