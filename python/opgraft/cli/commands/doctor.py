"""`opgraft doctor`."""

from pathlib import Path

from opgraft.cli.options import option
from opgraft.cli.output.display import say, table
from opgraft.cli.output.json_document import Failure, fail
from opgraft.errors import DependencyError


def doctor(
    pins: Path | None = option(
        "A file of versions that must be installed, like docker/pins.env. Default: $OPGRAFT_PINS.",
        "FILE",
    ),
) -> object:
    """Check the installation, and give the fix for each mismatch."""
    from opgraft.doctor.report import diagnose

    result = diagnose(pins)
    rows = ((c.name, c.status, c.version, c.detail) for c in result.checks)
    table(("part", "status", "version", "detail"), rows)
    say("")
    abilities = ((name, "yes" if able else "no") for name, able in result.abilities.items())
    table(("this machine can", ""), abilities)
    for status, title in (("absent", "To add what is absent:"), ("problem", "To fix:")):
        if fixes := [f"  {c.name}: {c.fix}" for c in result.checks if c.status == status]:
            say("\n".join(["", title, *fixes]))
    if faults := "; ".join(f"{c.name}: {c.detail}" for c in result.checks if c.status == "problem"):
        fail(Failure(DependencyError.kind, faults))
    return result
