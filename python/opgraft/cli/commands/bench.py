"""`opgraft bench`."""

from pathlib import Path
from typing import Annotated

import typer

from opgraft.cli import options
from opgraft.cli.display import note, print_json, say, table


def bench(
    models: Annotated[
        list[Path], typer.Argument(metavar="MODEL...", help="ONNX models or engines to compare.")
    ],
    inputs: options.Inputs = None,
    shape: options.Shapes = None,
    seconds: Annotated[
        float, typer.Option(min=0, max=3600, help="How long to time each model.")
    ] = 2.0,
    runs: Annotated[
        int | None, typer.Option(min=1, max=1_000_000, help="Time this many runs instead.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(help="Also draw the comparison, as .png, .svg or .pdf.")
    ] = None,
    device: options.Device = "auto",
    threads: options.Threads = None,
    plugin: options.Plugins = None,
    allow_host_code: options.HostCode = False,
    json: options.Json = False,
    cuda_graph: Annotated[
        bool, typer.Option("--cuda-graph", help="Capture each model once, and replay it.")
    ] = False,
) -> None:
    """Measure warm latency and throughput."""
    shapes = options.read_shapes(shape)
    if plot and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise typer.BadParameter("the name must end in .png, .svg or .pdf", param_hint="--plot")
    from opgraft import files
    from opgraft.checking import cases
    from opgraft.runtime import benchmark
    from opgraft.runtime.array_files import read_one_sample
    from opgraft.runtime.loader import engine_path, load

    cases.refuse_both(inputs or None, shapes)
    engines = [path for path in models if engine_path(path)]
    if plot:
        files.check_writable(plot)
    results = []
    for path in models:
        libraries = (plugin or ()) if path in engines or not engines else ()
        with load(
            path,
            device=device,
            threads=threads,
            plugins=libraries,
            allow_host_code=allow_host_code,
            cuda_graph=cuda_graph,
        ) as model:
            names = [spec.name for spec in model.inputs]
            feed = (
                read_one_sample(inputs, names)
                if inputs
                else cases.typical_inputs(model, path, shapes)
            )
            results.append(
                benchmark.measure(
                    str(path), model, feed, seconds=seconds, runs=runs, on_conversion=note
                )
            )
    if plot:
        from opgraft.cli.plot import plot_latencies

        plot_latencies(plot, results)
    if json:
        return print_json({"results": results})
    table(
        ("model", "p50 ms", "p90 ms", "p99 ms", "compute ms", "copies ms", "runs/s", "speed"),
        (
            (
                r.model,
                *(f"{ms:.3f}" for ms in (r.p50_ms, r.p90_ms, r.p99_ms, r.compute_ms, r.copies_ms)),
                f"{r.runs_per_second:.1f}",
                f"{results[0].p50_ms / r.p50_ms:.2f}×",
            )
            for r in results
        ),
    )
    for r in results:
        sizes = ", ".join(f"{name} {shape}" for name, shape in r.shapes.items())
        say(f"{r.model}: {r.runtime}; {r.runs} runs; {sizes}")
        if r.advice:
            say(f"{r.model}: {r.advice}")
