"""`opgraft triton`."""

from pathlib import Path
from typing import Literal

import typer

from opgraft.cli import options
from opgraft.cli.options import option
from opgraft.cli.output.display import note, say


def triton(
    context: typer.Context,
    model: Path = options.MODEL,
    repository: Path = options.output("REPOSITORY", "The model repository."),
    name: str | None = option("The model's name. Default: the file's."),
    model_version: int = option("The version folder to write.", default=1, min=1),
    max_batch_size: int | None = option(
        "0 turns batching off. Default: on if rows prove independent.", min=0
    ),
    image: str | None = option("The server image for the printed command."),
    plugins: list[Path] | None = options.PLUGINS,
    target: Literal["cpu", "gpu"] | None = option(
        "cpu: for a server without a GPU, with the graph that is fastest there."
    ),
    inputs: list[str] | None = options.inputs(
        "PHOTOS", "Photographs on which to test a detector's batches."
    ),
) -> object:
    """Write a model repository for Triton Inference Server."""
    from opgraft.triton.repository import write_repository

    result = write_repository(**options.passed_to(write_repository, context), version=model_version)
    for remark in result.notes:
        note(f"warning: {remark}")
    batching = f"dynamic batching up to {result.max_batch_size}"
    if result.why_no_batching:
        batching = f"no batching, because {result.why_no_batching}"
    say(f"wrote {repository / result.name} ({result.backend} backend, {batching})")
    say(f"Start the server with:\n{result.command}")
    return result
