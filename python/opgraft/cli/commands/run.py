"""`opgraft run`."""

from pathlib import Path
from typing import Annotated

import typer

from opgraft.cli import options
from opgraft.cli.display import note, print_json, progress_bar, say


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
        samples, many = find_samples(inputs, loaded.input_names)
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
