"""`opgraft build`."""

from pathlib import Path
from typing import Literal

import typer

from opgraft.cli import options
from opgraft.cli.options import flag, option
from opgraft.cli.output.display import progress_bar, say


def build(
    context: typer.Context,
    onnx_path: Path = options.ONNX_MODEL,
    engine_path: Path = options.OUTPUT,
    shapes: list[str] | None = options.SHAPES,
    backend: Literal["auto", "tensorrt", "rtx"] = option("rtx needs no GPU.", default="auto"),
    workspace: str | None = option("Limit scratch memory, such as 2G.", "SIZE"),
    optimization_level: int | None = option("0 builds quickest.", min=0, max=5),
    timing_cache: Path | None = option("A file that makes later builds quicker."),
    tf32: bool = option("Let float32 products round to 10 bits.", default=True),
    hardware_compatible: bool = flag("--hardware-compatible", "Run on any GPU from Ampere on."),
    version_compatible: bool = flag("--version-compatible", "Run on later TensorRT versions."),
    plugins: list[Path] | None = options.PLUGINS,
    allow_standard: bool = flag(
        "--allow-standard", "Accept a standard form in place of our plugin."
    ),
    layer_details: bool = flag(
        "--layer-details", "Keep each layer's nodes and shapes, for bench --layers."
    ),
    force: bool = flag("--force", "Build even if the engine is up to date."),
) -> object:
    """Build a TensorRT engine, with a manifest beside it, unless it is up to date."""
    from opgraft.engine.backend import TITLES
    from opgraft.engine.building import builder
    from opgraft.engine.plan import manifest_path

    arguments, skips = options.passed_to(builder.build, context), list[bool]()
    arguments["shapes"] = options.read_shapes(shapes)
    arguments["workspace"] = options.checked(builder.read_workspace, workspace, "--workspace")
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
