"""`opgraft triton`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from opgraft.cli import options
from opgraft.cli.output.display import note, say


def triton(
    context: typer.Context,
    model: options.Model,
    repository: Annotated[Path, options.output("REPOSITORY", "The model repository.")],
    name: Annotated[str | None, typer.Option(help="The model's name. Default: the file's.")] = None,
    model_version: Annotated[int, typer.Option(min=1, help="The version folder to write.")] = 1,
    max_batch_size: Annotated[
        int | None,
        typer.Option(min=0, help="0 turns batching off. Default: on if rows prove independent."),
    ] = None,
    image: Annotated[
        str | None, typer.Option(help="The server image for the printed command.")
    ] = None,
    plugins: options.Plugins = None,
    target: Annotated[
        Literal["cpu", "gpu"] | None,
        typer.Option(help="cpu: for a server without a GPU, with the graph that is fastest there."),
    ] = None,
    inputs: Annotated[
        list[str] | None,
        options.inputs("PHOTOS", "Photographs on which to test a detector's batches."),
    ] = None,
) -> object:
    """Write a model repository for Triton Inference Server."""
    from opgraft.triton.repository import write_repository

    result = write_repository(**options.passed_to(write_repository, context), version=model_version)
    for remark in result.notes:
        note(f"warning: {remark}")
    batching = (
        f"no batching, because {result.why_no_batching}"
        if result.why_no_batching
        else f"dynamic batching up to {result.max_batch_size}"
    )
    say(f"wrote {repository / result.name} ({result.backend} backend, {batching})")
    say(f"Start the server with:\n{result.command}")
    return result
