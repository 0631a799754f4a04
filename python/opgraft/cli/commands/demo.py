"""`opgraft demo`."""

from pathlib import Path

from opgraft.cli import options
from opgraft.cli.output.display import note, table
from opgraft.cli.output.json_document import Failure, fail
from opgraft.errors import MismatchError


def demo(
    inputs: Path | None = options.inputs(
        "FILE", "An .npz file of MaskTarget's four inputs, to try only the operators on."
    ),
    output: Path = options.output("FOLDER", "The folder to write into.", default=Path("out")),
) -> object:
    """Try our operators and a small trained detector, with no PyTorch and no download."""
    from opgraft.demo.steps import run_demo

    result = run_demo(output, inputs, note)
    rows = [(s.step, s.where, "FAILED: " * (not s.passed) + s.result) for s in result.steps]
    names = ", ".join(Path(file).name for file in result.files)
    table(("step", "where", "result"), [*rows, ("files", output, names)])
    if faults := "; ".join(f"{s.step}: {s.result}" for s in result.steps if not s.passed):
        fail(Failure(MismatchError.kind, faults))
    return result
