"""`opgraft build`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from opgraft.cli import options
from opgraft.cli.output.display import progress_bar, say
from opgraft.cli.output.json_document import print_json


def build(
    model: options.OnnxModel,
    output: options.Output,
    shape: options.Shapes = None,
    backend: Annotated[
        Literal["auto", "tensorrt", "rtx"], typer.Option(help="rtx needs no GPU.")
    ] = "auto",
    workspace: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Limit scratch memory, such as 2G.")
    ] = None,
    optimization_level: Annotated[
        int | None, typer.Option(min=0, max=5, help="0 builds quickest.")
    ] = None,
    timing_cache: Annotated[
        Path | None, typer.Option(help="A file that makes later builds quicker.")
    ] = None,
    tf32: Annotated[bool, typer.Option(help="Let float32 products round to 10 bits.")] = True,
    hardware_compatible: Annotated[
        bool, typer.Option("--hardware-compatible", help="Run on any GPU from Ampere on.")
    ] = False,
    version_compatible: Annotated[
        bool, typer.Option("--version-compatible", help="Run on later TensorRT versions.")
    ] = False,
    plugin: options.Plugins = None,
    allow_standard: Annotated[
        bool,
        typer.Option("--allow-standard", help="Accept a standard form in place of our plugin."),
    ] = False,
    json: options.Json = False,
    layer_details: Annotated[
        bool,
        typer.Option(
            "--layer-details", help="Keep each layer's nodes and shapes, for bench --layers."
        ),
    ] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Build even if the engine is up to date.")
    ] = False,
) -> None:
    """Build a TensorRT engine, with a manifest beside it, unless it is up to date."""
    shapes = options.read_shapes(shape)
    from opgraft.engine.backend import TITLES
    from opgraft.engine.building import builder
    from opgraft.engine.building.settings import read_workspace
    from opgraft.engine.file.manifest import manifest_path

    limit = options.checked(read_workspace, workspace, "--workspace")
    skips: list[bool] = []
    with progress_bar() as progress:
        manifest = builder.build(
            model,
            output,
            shapes=shapes,
            backend=backend,
            workspace=limit,
            optimization_level=optimization_level,
            timing_cache=timing_cache,
            tf32=tf32,
            hardware_compatible=hardware_compatible,
            version_compatible=version_compatible,
            plugins=plugin or (),
            allow_standard=allow_standard,
            layer_details=layer_details,
            force=force,
            progress=progress,
            on_skip=lambda: skips.append(True),
        )
    if json:
        return print_json(manifest.model_dump() | {"skipped": bool(skips)})
    reason = " (TensorRT-RTX takes no plugins)" if manifest.backend == "rtx" else ""
    for node in manifest.nodes:
        how = "plugin" if node.implementation == "plugin" else f"standard form{reason}"
        say(f"{node.name}: {how}")
    maker = f"{TITLES[manifest.backend]} {manifest.versions.builder}"
    facts = f"{maker}, {manifest.precision}, {manifest.plan.bytes / 1e6:.1f} MB"
    if skips:
        say(
            f"{output} is up to date ({facts}), so the build was skipped: its model, options and "
            "versions are unchanged. --force builds it anyway"
        )
    else:
        say(f"wrote {output} ({facts}) and {manifest_path(output)}")
