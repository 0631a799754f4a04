"""`opgraft bench`."""

import functools
import math
from pathlib import Path

import typer

from opgraft.cli import options
from opgraft.cli.options import argument, flag, option
from opgraft.cli.output.display import note, progress_bar, with_flags


def bench(
    context: typer.Context,
    models: list[Path] = argument("MODEL...", "ONNX models or engines to compare."),
    inputs: list[str] | None = options.INPUTS,
    shapes: list[str] | None = options.SHAPES,
    seconds: float | None = option(
        "How long to time each model at each size. Default: 2.", min=0, max=3600
    ),
    runs: int | None = option("Time this many runs instead.", min=1, max=1_000_000),
    plot: Path | None = option("Also draw the results, as .png, .svg or .pdf."),
    device: options.Device = options.DEVICE,
    threads: int | None = options.THREADS,
    plugins: list[Path] | None = options.PLUGINS,
    allow_host_code: bool = options.HOST_CODE,
    cuda_graph: bool = flag("--cuda-graph", "Capture each model once, and replay it."),
    ranges: list[str] | None = options.RANGES,
    normalize: str | None = options.NORMALIZE,
    resize: str | None = options.RESIZE,
    layers: bool = flag("--layers", "Also give the time per node, operator and PyTorch module."),
    trace: Path | None = option("Write a timeline for Perfetto. Implies --layers.", "FILE.json"),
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

    arguments = options.passed_to(Benchmark, context)
    arguments.update(shapes=sizes, ranges=ends, layers=layers or trace is not None)
    arguments.update(outputs=[p for p in (plot, trace) if p], on_conversion=functools.cache(note))
    with progress_bar() as progress:
        job = Benchmark(models, options.passed_to(load, context), **arguments, progress=progress)
        results = job.run()
    if trace:
        write_trace(trace, job.tracks)
    if plot:
        from opgraft.cli.output.plots import plot_timings

        plot_timings(plot, results)
    timings.show(results)
    for warning in job.warnings:
        note(f"warning: {warning}")
    return {"results": results, "warnings": list(map(with_flags, job.warnings))}
