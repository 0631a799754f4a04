"""`opgraft demo`."""

from pathlib import Path
from typing import Annotated

import typer

from opgraft.cli import options
from opgraft.cli.output.display import note, table
from opgraft.cli.output.json_document import Failure, print_json
from opgraft.errors import MismatchError


def demo(
    inputs: Annotated[
        Path | None,
        typer.Option(
            "--inputs",
            "-i",
            metavar="FILE",
            help="An .npz file of MaskTarget's four inputs, to try only the operators on.",
        ),
    ] = None,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FOLDER", help="The folder to write into.")
    ] = Path("out"),
    json: options.Json = False,
) -> None:
    """Try our operators and a small trained detector, with no PyTorch and no download."""
    from opgraft.demo.steps import run_demo

    result = run_demo(output, inputs, note)
    if json:
        faults = "; ".join(f"{s.step}: {s.result}" for s in result.steps if not s.passed)
        print_json(result, None if result.passed else Failure(MismatchError.kind, faults))
    else:
        rows = [
            (s.step, s.where, s.result if s.passed else f"FAILED: {s.result}") for s in result.steps
        ]
        table(
            ("step", "where", "result"),
            [*rows, ("files", output, ", ".join(Path(f).name for f in result.files))],
        )
    raise typer.Exit(0 if result.passed else 1)
