"""`opgraft verify`."""

from pathlib import Path
from typing import TYPE_CHECKING

import typer

from opgraft.cli import options
from opgraft.cli.options import flag, option
from opgraft.cli.output.display import ROUNDINGS, comparison_table, note, progress_bar, say, table
from opgraft.cli.output.json_document import Failure, fail
from opgraft.errors import MismatchError

if TYPE_CHECKING:
    from opgraft.verification.reports import Report


def _show(report: "Report") -> None:
    say(f"tested:    {report.tested}\nreference: {report.reference}")
    if report.rounding:
        say(f"rounding:  {ROUNDINGS[report.rounding]}")
    for line in report.preparation:
        say(f"images:    {line}")
    say("")
    if report.layers:
        headers = "node", "operator", "module", "error", "of its inputs", "peak", ""
        rows = []
        for layer in report.layers:
            figures = f"{layer.error:.1e}", f"{layer.inherited:.1e}", f"{layer.peak:.3g}"
            rows.append((layer.node, layer.op_type, layer.module, *figures, layer.event))
        table(headers, rows)
        say("")
    comparison_table(report.cases)
    if report.culprit:
        say(report.culprit)
    for title, facts in (("shown", report.shown), ("not shown", report.not_shown)):
        for fact in facts if report.passed else ():
            say(f"{title}: {fact}")
    used = sorted({output.tolerance or 0 for case in report.cases for output in case.outputs})
    at = " to ".join(dict.fromkeys(f"{t:g}" for t in (used[:1] + used[-1:] or [report.tolerance])))
    if report.passed:
        say(f"passed at tolerance {at}")
    elif failed := next((case for case in report.cases if case.failures), None):
        say(f"FAILED at tolerance {at}")
        fail(Failure(MismatchError.kind, f"{failed.label}: {failed.failures[0]}"))
    elif report.unchecked:
        say(f"FAILED: {len(report.unchecked)} not checked; the others are within tolerance {at}")
    else:
        problem = "the comparison showed nothing; the warnings say why"
        say(f"FAILED: {problem}")
        fail(Failure(MismatchError.kind, problem))
    for unchecked in report.unchecked:
        fail(Failure(unchecked.kind, unchecked.error))


def verify(
    context: typer.Context,
    model: Path = options.MODEL,
    inputs: list[str] | None = options.INPUTS,
    expect: Path | None = option(
        "Compare with the results that `run` saved: a file, or a folder.", "PATH"
    ),
    against: Path | None = option("Compare with this other model or engine.", "OTHER"),
    normalize: str | None = options.NORMALIZE,
    resize: str | None = options.RESIZE,
    shapes: list[str] | None = options.SHAPES,
    ranges: list[str] | None = options.RANGES,
    device: options.Device = options.DEVICE,
    onnx_path: Path | None = option(
        "The model that an engine was built from, or a converted model's original.",
        "FILE",
        "--onnx",
    ),
    tolerance: float | None = options.TOLERANCE,
    plugins: list[Path] | None = options.PLUGINS,
    allow_host_code: bool = options.HOST_CODE,
    layers: bool = flag(
        "--layers", "Compare every node's result. An engine is built again for that."
    ),
    plot: Path | None = option("Draw the error along the graph, as .png, .svg or .pdf.", "FILE"),
) -> object:
    """Compare a model or an engine with a reference, and show the worst errors.

    The reference is what you name with --expect or --against. Without those, it is the model that
    this one was converted or built from, or else the model's own graph in float32. The report says
    which. Without --inputs, the inputs are generated.
    """
    profiles, ends = options.read_shapes(shapes), options.read_ranges(ranges)
    options.check_plot(plot)
    if expect and (against or not inputs):
        remedy = "give either it or --against" if against else "add the --inputs that gave them"
        raise typer.BadParameter(f"it names saved results; {remedy}", param_hint="--expect")
    from opgraft.api import verify as verification
    from opgraft.support import files

    arguments = options.passed_to(verification.verify, context)
    arguments.update(shapes=profiles, ranges=ends, layers=layers or plot is not None)
    if plot:
        files.check_writable(plot, model)
    with progress_bar() as progress:
        report = verification.verify(**arguments, on_conversion=note, progress=progress)
    if plot:
        from opgraft.cli.output.plots import plot_layers

        plot_layers(plot, report)
    _show(report)
    return report
