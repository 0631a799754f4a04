"""`opgraft bench`."""

import functools
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from opgraft.cli import options
from opgraft.cli.display import note, print_json, say, table
from opgraft.errors import OpgraftError

if TYPE_CHECKING:
    from opgraft.runtime.model import Model

# The samples stay in memory, so that no reading is timed.
_MOST_SAMPLES = 1000
_MOST_BYTES = 1 << 30


def _read_samples(inputs: list[str], model: "Model") -> list[dict[str, Any]]:
    from opgraft.checking import cases
    from opgraft.runtime.model import check_input_names, prepare_value

    samples: list[dict[str, Any]] = []
    size = 0
    for label, sample in cases.given(inputs, model):
        if len(samples) == _MOST_SAMPLES or size > _MOST_BYTES:
            note(f"timing only the first {len(samples)} samples, which stay in memory")
            break
        try:
            for spec in check_input_names(model.inputs, sample, model.defaults):
                prepare_value(spec, sample[spec.name])
        except OpgraftError as error:
            raise OpgraftError(f"{label}: {error}") from error
        samples.append(sample)
        size += sum(getattr(value, "nbytes", 0) for value in sample.values())
    return samples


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
    options.check_plot(plot)
    from opgraft import files
    from opgraft.checking import cases
    from opgraft.runtime import benchmark
    from opgraft.runtime.loader import engine_path, load

    cases.refuse_both(inputs or None, shapes)
    engines = [path for path in models if engine_path(path)]
    if plot:
        files.check_writable(plot)
    results: list[benchmark.Measurement] = []
    report_once = functools.cache(note)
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
            if inputs:
                samples = _read_samples(inputs, model)
            else:
                # A ratio of speeds means something only at equal shapes.
                like = results[0].shapes if results else None
                samples = [cases.typical_inputs(model, path, shapes, like)]
            if plot:
                files.check_writable(plot)
            try:
                result = benchmark.measure(
                    str(path), model, samples, seconds=seconds, runs=runs, on_conversion=report_once
                )
            except OpgraftError as error:
                if inputs:
                    raise
                raise OpgraftError(
                    f"{error}\nThe inputs were made up; pass --shape or --inputs"
                ) from error
            results.append(result)
    if len({tuple(result.shapes.values()) for result in results}) > 1:
        note("warning: the models were timed at different shapes, so their speeds do not compare")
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
        several = f" over {r.samples} samples, the first with" if r.samples > 1 else ";"
        say(f"{r.model}: {r.runtime}; {r.runs} runs{several} {sizes}")
        if r.advice:
            say(f"{r.model}: {r.advice}")
