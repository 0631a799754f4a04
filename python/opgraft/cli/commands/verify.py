"""`opgraft verify`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from opgraft.cli import options
from opgraft.cli.output.display import ROUNDINGS, comparison_table, note, progress_bar, say, table
from opgraft.cli.output.json_document import Failure, print_json
from opgraft.errors import MismatchError

if TYPE_CHECKING:
    from opgraft.verification.reports import Report

_NOTHING_SHOWN = "the comparison showed nothing; the warnings say why"


def _show(report: "Report") -> None:
    say(f"tested:    {report.tested}\nreference: {report.reference}")
    if report.rounding:
        say(f"rounding:  {ROUNDINGS[report.rounding]}")
    for line in report.preparation:
        say(f"images:    {line}")
    say("")
    if report.layers:
        table(
            ("node", "operator", "module", "error", "of its inputs", "peak", ""),
            (
                (
                    v.node,
                    v.op_type,
                    v.module,
                    f"{v.error:.1e}",
                    f"{v.inherited:.1e}",
                    f"{v.peak:.3g}",
                    v.event,
                )
                for v in report.layers
            ),
        )
        say("")
    comparison_table(report.cases)
    if report.culprit:
        say(report.culprit)
    for title, facts in (("shown", report.shown), ("not shown", report.not_shown)):
        for fact in facts if report.passed else ():
            say(f"{title}: {fact}")
    used = sorted({output.tolerance or 0 for case in report.cases for output in case.outputs})
    at = " to ".join(dict.fromkeys(f"{t:g}" for t in (used[:1] + used[-1:] or [report.tolerance])))
    if report.unchecked and not any(case.failures for case in report.cases):
        say(f"FAILED: {len(report.unchecked)} not checked; the others are within tolerance {at}")
    elif report.passed or any(case.failures for case in report.cases):
        say(f"{'passed' if report.passed else 'FAILED'} at tolerance {at}")
    else:
        say(f"FAILED: {_NOTHING_SHOWN}")


def _failure(report: "Report") -> Failure | None:
    for case in report.cases:
        if case.failures:
            return Failure(MismatchError.kind, f"{case.label}: {case.failures[0]}")
    if report.unchecked:
        return Failure(report.unchecked[0].kind, report.unchecked[0].error)
    return None if report.passed else Failure(MismatchError.kind, _NOTHING_SHOWN)


def verify(
    model: options.Model,
    inputs: options.Inputs = None,
    expect: Annotated[
        Path | None,
        typer.Option(
            metavar="PATH", help="Compare with the results that `run` saved: a file, or a folder."
        ),
    ] = None,
    against: Annotated[
        Path | None, typer.Option(metavar="OTHER", help="Compare with this other model or engine.")
    ] = None,
    normalize: options.Normalize = None,
    resize: options.Resize = None,
    shape: options.Shapes = None,
    value_range: options.Ranges = None,
    device: options.Device = "auto",
    onnx_path: Annotated[
        Path | None,
        typer.Option(
            "--onnx",
            metavar="FILE",
            help="The model that an engine was built from, or a converted model's original.",
        ),
    ] = None,
    tolerance: options.Tolerance = None,
    plugin: options.Plugins = None,
    allow_host_code: options.HostCode = False,
    json: options.Json = False,
    layers: Annotated[
        bool,
        typer.Option(
            "--layers", help="Compare every node's result. An engine is built again for that."
        ),
    ] = False,
    plot: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Draw the error along the graph, as .png, .svg or .pdf."),
    ] = None,
) -> None:
    """Compare a model or an engine with a reference, and show the worst errors.

    The reference is what you name with --expect or --against. Without those, it is the model that
    this one was converted or built from, or else the model's own graph in float32. The report says
    which. Without --inputs, the inputs are generated.
    """
    shapes, ranges = options.read_shapes(shape), options.read_ranges(value_range)
    options.check_plot(plot)
    if expect and (against or not inputs):
        remedy = "give either it or --against" if against else "add the --inputs that gave them"
        raise typer.BadParameter(f"it names saved results; {remedy}", param_hint="--expect")
    from opgraft.api import verify as verification
    from opgraft.support import files

    if plot:
        files.check_writable(plot, model)
    with progress_bar() as progress:
        report = verification.verify(
            model,
            inputs or None,
            device=device,
            onnx_path=onnx_path,
            shapes=shapes,
            tolerance=tolerance,
            plugins=plugin or (),
            allow_host_code=allow_host_code,
            on_conversion=note,
            layers=layers or plot is not None,
            progress=progress,
            expect=expect,
            against=against,
            ranges=ranges,
            normalize=normalize,
            resize=resize,
        )
    if plot:
        from opgraft.cli.output.plots import plot_layers

        plot_layers(plot, report)
    for unchecked in report.unchecked:
        note(f"error: {unchecked.error}")
    print_json(report, _failure(report)) if json else _show(report)
    raise typer.Exit(0 if report.passed else 1)
