"""The commands that run models."""

from pathlib import Path
from typing import Annotated

import typer

from opgraft.cli import options
from opgraft.cli.display import comparison_table, note, print_json, progress_bar, say, table


def run(
    model: options.Model,
    inputs: Annotated[
        list[str],
        typer.Option(
            "--inputs",
            "-i",
            metavar="FILE",
            help="An .npz file, NAME=FILE.npy (repeat it), or a folder.",
        ),
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="An .npz file, or a folder for many runs.")
    ],
    device: options.Device = "auto",
    threads: options.Threads = None,
    plugin: options.Plugins = None,
    allow_host_code: options.HostCode = False,
    json: options.Json = False,
) -> None:
    """Run a model on NumPy files."""
    from opgraft.runtime import batch
    from opgraft.runtime.array_files import find_samples
    from opgraft.runtime.loader import load

    outcomes = []
    with load(
        model, device=device, threads=threads, plugins=plugin or (), allow_host_code=allow_host_code
    ) as loaded:
        samples, many = find_samples(inputs, [spec.name for spec in loaded.inputs])
        paths = batch.destinations(samples, output, many, model)
        with progress_bar() as progress:
            for outcome in batch.run_samples(loaded, samples, paths):
                outcomes.append(outcome)
                progress("running", len(outcomes), len(samples))
                for conversion in outcome.conversions:
                    note(f"{outcome.input}: {conversion}")
                if outcome.error:
                    note(f"error: {outcome.input}: {outcome.error}")
    failed = sum(outcome.error is not None for outcome in outcomes)
    if json:
        print_json(
            {"runtime": loaded.runtime, "implementations": loaded.implementations, "runs": outcomes}
        )
    else:
        say("; ".join([loaded.runtime, *sorted(set(loaded.implementations.values()))]))
        if many:
            say(f"wrote {len(outcomes) - failed} of {len(outcomes)} results to {output}")
        else:
            say(f"wrote {output}: {', '.join(f'{n} {t}' for n, t in outcomes[0].tensors.items())}")
    raise typer.Exit(1 if failed else 0)


def verify(
    model: options.Model,
    inputs: options.Inputs = None,
    shape: options.Shapes = None,
    device: options.Device = "auto",
    onnx: Annotated[
        Path | None, typer.Option(help="The engine's ONNX model, if it has moved.")
    ] = None,
    tolerance: options.Tolerance = None,
    plugin: options.Plugins = None,
    allow_host_code: options.HostCode = False,
    json: options.Json = False,
) -> None:
    """Compare a model with a reference, and show the worst errors."""
    shapes = options.read_shapes(shape)
    from opgraft.runtime import verification

    report = verification.verify(
        model,
        inputs or None,
        device=device,
        onnx_path=onnx,
        shapes=shapes,
        tolerance=tolerance,
        plugins=plugin or (),
        allow_host_code=allow_host_code,
        on_conversion=note,
    )
    if json:
        print_json(report)
    else:
        say(f"tested:    {report.tested}\nreference: {report.reference}\n")
        comparison_table(report.cases)
        say(f"{'passed' if report.passed else 'FAILED'} at tolerance {report.tolerance:g}")
    raise typer.Exit(0 if report.passed else 1)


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
    from opgraft.runtime import benchmark, cases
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
                else benchmark.typical_inputs(model, path, shapes)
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
