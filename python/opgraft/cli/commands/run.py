"""`opgraft run`."""

from pathlib import Path

import typer

from opgraft.cli import options
from opgraft.cli.output.display import note, progress_bar, say
from opgraft.cli.output.json_document import Failure, fail
from opgraft.errors import about


def run(
    context: typer.Context,
    model: Path = options.MODEL,
    inputs: list[str] = options.REQUIRED_INPUTS,
    output: Path = options.output(
        "PATH", "Where to save: an .npz file, or a folder for many runs."
    ),
    device: options.Device = options.DEVICE,
    threads: int | None = options.THREADS,
    plugins: list[Path] | None = options.PLUGINS,
    allow_host_code: bool = options.HOST_CODE,
    normalize: str | None = options.NORMALIZE,
    resize: str | None = options.RESIZE,
) -> object:
    """Run a model on NumPy files or images, and save its results."""
    from opgraft.inputs.results import result_paths, run_samples
    from opgraft.inputs.samples import Samples
    from opgraft.runtime.loader import load

    outcomes = []
    with load(model, **options.passed_to(load, context)) as loaded:
        samples = Samples(
            inputs, loaded, normalize=normalize, resize=resize, outputs=loaded.outputs
        )
        paths = result_paths(samples, output)
        with progress_bar() as progress:
            for outcome in run_samples(loaded, samples, paths):
                outcomes.append(outcome)
                progress("running", len(outcomes), len(paths))
                for conversion in outcome.conversions:
                    note(f"{outcome.input}: {conversion}")
                if outcome.error and outcome.kind:
                    fail(Failure(outcome.kind, about(outcome.input, outcome.error)))
    say("; ".join([loaded.runtime, *sorted(set(loaded.implementations.values()))]))
    for line in samples.preparation:
        say(f"images: {line}")
    if samples.many:
        written = sum(not outcome.error for outcome in outcomes)
        say(f"wrote {written} of {len(outcomes)} results to {output}")
    else:
        say(f"wrote {output}: {', '.join(f'{n} {t}' for n, t in outcomes[0].tensors.items())}")
    return {
        "runtime": loaded.runtime,
        "implementations": loaded.implementations,
        "preparation": samples.preparation,
        "runs": outcomes,
    }
