"""`opgraft doctor`."""

from pathlib import Path
from typing import Annotated

import typer

from opgraft.cli import options
from opgraft.cli.output.display import say, table
from opgraft.cli.output.json_document import Failure, print_json
from opgraft.errors import DependencyError


def doctor(
    pins: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="A file of versions that must be installed, like docker/pins.env. "
            "Default: $OPGRAFT_PINS.",
        ),
    ] = None,
    json: options.Json = False,
) -> None:
    """Check the installation, and give the fix for each mismatch."""
    from opgraft.doctor.report import diagnose

    result = diagnose(pins)
    if json:
        faults = "; ".join(f"{c.name}: {c.detail}" for c in result.checks if c.status == "problem")
        print_json(result, None if result.healthy else Failure(DependencyError.kind, faults))
    else:
        table(
            ("part", "status", "version", "detail"),
            ((c.name, c.status, c.version, c.detail) for c in result.checks),
        )
        say("")
        table(
            ("this machine can", ""),
            ((name, "yes" if able else "no") for name, able in result.abilities.items()),
        )
        for status, title in (("absent", "To add what is absent:"), ("problem", "To fix:")):
            if fixes := [f"  {c.name}: {c.fix}" for c in result.checks if c.status == status]:
                say("\n".join(["", title, *fixes]))
    raise typer.Exit(0 if result.healthy else 1)
