"""`opgraft verify`."""

from pathlib import Path
from typing import Annotated

import typer

from opgraft.cli import options
from opgraft.cli.display import comparison_table, note, print_json, say


def verify(
    model: options.Model,
    inputs: options.Inputs = None,
    shape: options.Shapes = None,
    device: options.Device = "auto",
    onnx: Annotated[
        Path | None, typer.Option(help="The engine's ONNX model, if it has moved.")
    ] = None,
    tolerance: options.Tolerance = None,
    plugin: options.Plugins = None,
    allow_host_code: options.HostCode = False,
    json: options.Json = False,
) -> None:
    """Compare a model with a reference, and show the worst errors."""
    shapes = options.read_shapes(shape)
    from opgraft.checking import verification

    report = verification.verify(
        model,
        inputs or None,
        device=device,
        onnx_path=onnx,
        shapes=shapes,
        tolerance=tolerance,
        plugins=plugin or (),
        allow_host_code=allow_host_code,
        on_conversion=note,
    )
    if json:
        print_json(report)
    else:
        say(f"tested:    {report.tested}\nreference: {report.reference}\n")
        comparison_table(report.cases)
        say(f"{'passed' if report.passed else 'FAILED'} at tolerance {report.tolerance:g}")
    raise typer.Exit(0 if report.passed else 1)
