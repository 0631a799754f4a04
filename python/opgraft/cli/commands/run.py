"""`opgraft run`."""

from pathlib import Path
from typing import Annotated

import typer

from opgraft.cli import options
from opgraft.cli.output.display import note, progress_bar, say
from opgraft.cli.output.json_document import Failure, print_json
from opgraft.errors import about


def run(
    model: options.Model,
    inputs: options.RequiredInputs,
    output: Annotated[
        Path,
        typer.Option(
            "--output",
            "-o",
            metavar="PATH",
            help="Where to save: an .npz file, or a folder for many runs.",
        ),
    ],
    device: options.Device = "auto",
    threads: options.Threads = None,
    plugin: options.Plugins = None,
    allow_host_code: options.HostCode = False,
    json: options.Json = False,
    normalize: options.Normalize = None,
    resize: options.Resize = None,
) -> None:
    """Run a model on NumPy files or images, and save its results."""
    from opgraft.inputs import batch
    from opgraft.inputs.samples import Samples
    from opgraft.runtime.loader import load

    outcomes, failures = [], []
    with load(
        model, device=device, threads=threads, plugins=plugin or (), allow_host_code=allow_host_code
    ) as loaded:
        samples = Samples(
            inputs, loaded, normalize=normalize, resize=resize, outputs=loaded.outputs
        )
        paths = batch.result_paths(samples, output)
        with progress_bar() as progress:
            for outcome in batch.run_samples(loaded, samples, paths):
                outcomes.append(outcome)
                progress("running", len(outcomes), len(paths))
                for conversion in outcome.conversions:
                    note(f"{outcome.input}: {conversion}")
                if outcome.error and outcome.kind:
                    failures.append(Failure(outcome.kind, about(outcome.input, outcome.error)))
                    note(f"error: {failures[-1].message}")
    if json:
        report = {
            "runtime": loaded.runtime,
            "implementations": loaded.implementations,
            "preparation": samples.preparation,
            "runs": outcomes,
        }
        print_json(report, next(iter(failures), None))
    else:
        say("; ".join([loaded.runtime, *sorted(set(loaded.implementations.values()))]))
        for line in samples.preparation:
            say(f"images: {line}")
        if samples.many:
            say(f"wrote {len(outcomes) - len(failures)} of {len(outcomes)} results to {output}")
        else:
            say(f"wrote {output}: {', '.join(f'{n} {t}' for n, t in outcomes[0].tensors.items())}")
    raise typer.Exit(1 if failures else 0)
