"""`opgraft export`."""

import contextlib
import sys
from typing import Annotated

import typer

from opgraft.cli import options
from opgraft.cli.display import check_summary, print_json, progress_bar, say, table


def export(
    factory: Annotated[
        str,
        typer.Argument(
            metavar="FILE.py:FACTORY",
            help="A function that returns (module, example_inputs), and optionally "
            "dynamic_shapes and check_inputs.",
        ),
    ],
    output: options.Output,
    precision: Annotated[
        options.Precision, typer.Option(help="fp16 keeps float32 inputs and outputs.")
    ] = "fp32",
    verify: Annotated[bool, typer.Option(help="Compare the file with the module.")] = True,
    tolerance: options.Tolerance = None,
    keep_fp32: options.KeepFp32 = None,
    json: options.Json = False,
) -> None:
    """Export a PyTorch module to ONNX, and check it."""
    path, _, name = factory.rpartition(":")
    if not path or not name.isidentifier():
        raise typer.BadParameter(f"write FILE.py:FACTORY, such as model.py:make, got {factory!r}")
    from opgraft import files
    from opgraft.graph import saving
    from opgraft.torch import exporter
    from opgraft.torch.factory import call_factory

    with files.job():
        with saving.sparing_what_is_read(output):
            arguments = call_factory(path, name)
        # What the module prints must not end up in a JSON report.
        with progress_bar() as progress, contextlib.redirect_stdout(sys.stderr):
            result = exporter.export(
                **arguments,
                path=output,
                precision=precision,
                verify=verify,
                tolerance=tolerance,
                keep_fp32=keep_fp32 or (),
                progress=progress,
            )
    if json:
        return print_json(result)
    rows = [
        (role, s.name, s.dtype, s.shape_text)
        for role, specs in (("input", result.inputs), ("output", result.outputs))
        for s in specs
    ]
    table(("", "tensor", "type", "shape"), rows)
    for limit in result.limits:
        say(f"limit: {limit}")
    if result.cases:
        say("")
    check_summary(result)
    unchecked = "" if verify else ", not verified"
    say(f"wrote {output} ({result.precision}, {result.custom_nodes} opgraft nodes{unchecked})")
