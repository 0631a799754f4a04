"""`opgraft bench`."""

import functools
import math
from pathlib import Path
from typing import Annotated

import typer

from opgraft.cli import options
from opgraft.cli.output.display import note, progress_bar, with_flags


def bench(
    context: typer.Context,
    models: Annotated[
        list[Path], typer.Argument(metavar="MODEL...", help="ONNX models or engines to compare.")
    ],
    inputs: options.Inputs = None,
    shapes: options.Shapes = None,
    seconds: Annotated[
        float | None,
        typer.Option(min=0, max=3600, help="How long to time each model at each size. Default: 2."),
    ] = None,
    runs: Annotated[
        int | None, typer.Option(min=1, max=1_000_000, help="Time this many runs instead.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(help="Also draw the results, as .png, .svg or .pdf.")
    ] = None,
    device: options.Device = "auto",
    threads: options.Threads = None,
    plugins: options.Plugins = None,
    allow_host_code: options.HostCode = False,
    cuda_graph: Annotated[
        bool, typer.Option("--cuda-graph", help="Capture each model once, and replay it.")
    ] = False,
    ranges: options.Ranges = None,
    normalize: options.Normalize = None,
    resize: options.Resize = None,
    layers: Annotated[
        bool,
        typer.Option("--layers", help="Also give the time per node, operator and PyTorch module."),
    ] = False,
    trace: Annotated[
        Path | None,
        typer.Option(metavar="FILE.json", help="Write a timeline for Perfetto. Implies --layers."),
    ] = None,
) -> object:
    """Measure warm latency and throughput, and find out where the time goes."""
    sizes, ends = options.read_shapes(shapes), options.read_ranges(ranges)
    options.check_plot(plot)
    if seconds and math.isnan(seconds):
        raise typer.BadParameter("give a number", param_hint="--seconds")
    from opgraft.benchmark.job import Benchmark
    from opgraft.benchmark.layers.profiling import write_trace
    from opgraft.cli.output import timings
    from opgraft.runtime.loader import load

    with progress_bar() as progress:
        job = Benchmark(
            models,
            options.passed_to(load, context),
            seconds=seconds,
            runs=runs,
            layers=layers or trace is not None,
            on_conversion=functools.cache(note),
            progress=progress,
            outputs=[path for path in (plot, trace) if path],
        )
        results = job.run(inputs, normalize, resize, sizes, ends)
    if trace:
        write_trace(trace, job.tracks)
    if plot:
        from opgraft.cli.output.plots import plot_timings

        plot_timings(plot, results)
    timings.show(results)
    for warning in job.warnings:
        note(f"warning: {warning}")
    return {"results": results, "warnings": list(map(with_flags, job.warnings))}
