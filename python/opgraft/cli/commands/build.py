"""`opgraft build`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from opgraft.cli import options
from opgraft.cli.output.display import progress_bar, say


def build(
    context: typer.Context,
    onnx_path: options.OnnxModel,
    engine_path: options.Output,
    shapes: options.Shapes = None,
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
    plugins: options.Plugins = None,
    allow_standard: Annotated[
        bool,
        typer.Option("--allow-standard", help="Accept a standard form in place of our plugin."),
    ] = False,
    layer_details: Annotated[
        bool,
        typer.Option(
            "--layer-details", help="Keep each layer's nodes and shapes, for bench --layers."
        ),
    ] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Build even if the engine is up to date.")
    ] = False,
) -> object:
    """Build a TensorRT engine, with a manifest beside it, unless it is up to date."""
    from opgraft.engine.backend import TITLES
    from opgraft.engine.building import builder
    from opgraft.engine.building.settings import read_workspace
    from opgraft.engine.plan import manifest_path

    arguments, skips = options.passed_to(builder.build, context), list[bool]()
    arguments["shapes"] = options.read_shapes(shapes)
    arguments["workspace"] = options.checked(read_workspace, workspace, "--workspace")
    with progress_bar() as progress:
        manifest = builder.build(**arguments, progress=progress, on_skip=lambda: skips.append(True))
    reason = " (TensorRT-RTX takes no plugins)" if manifest.backend == "rtx" else ""
    for node in manifest.nodes:
        how = "plugin" if node.implementation == "plugin" else f"standard form{reason}"
        say(f"{node.name}: {how}")
    maker = f"{TITLES[manifest.backend]} {manifest.versions.builder}"
    facts = f"{maker}, {manifest.precision}, {manifest.plan.bytes / 1e6:.1f} MB"
    if skips:
        reason = "its model, options and versions are unchanged. --force builds it anyway"
        say(f"{engine_path} is up to date ({facts}), so the build was skipped: {reason}")
    else:
        say(f"wrote {engine_path} ({facts}) and {manifest_path(engine_path)}")
    return manifest.model_dump() | {"skipped": bool(skips)}
