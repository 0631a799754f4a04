"""`opgraft export`."""

from pathlib import Path
from typing import Any, Literal

import typer

from opgraft.cli import options
from opgraft.cli.options import argument, option
from opgraft.cli.output.display import check_summary, note, progress_bar, say, table


def export(
    context: typer.Context,
    factory: str = argument(
        "MODEL",
        "A detector as torchvision:NAME, hf:NAME or hf:FOLDER. Or a function as "
        "FILE.py:FACTORY or package.module:FACTORY. It returns (module, "
        "example_inputs), which dynamic_shapes and check_inputs may follow, or a dict that "
        "may also hold translations, standard_forms and opset.",
    ),
    output: Path = options.OUTPUT,
    checkpoint: Path | None = option("Your weights for torchvision:NAME.", "FILE"),
    classes: str | None = options.CLASSES,
    inputs: list[Path] | None = options.inputs(
        "PHOTOS", "A photograph or a folder to check a detector on. Default: sample photographs."
    ),
    arguments: list[str] | None = option(
        "A detector's setting or a factory's argument, such as min_size=600. Repeatable.",
        "NAME=VALUE",
        "--arg",
    ),
    opset: int | None = option(
        "The version of ONNX's operators, from 11. Default: 18, or 22 for bf16."
    ),
    precision: Literal["fp32", "fp16", "bf16"] = option(
        "fp16 and bf16 keep float32 inputs and outputs.", default="fp32"
    ),
    verify: bool = option("Compare the file with the module.", default=True),
    tolerance: float | None = options.TOLERANCE,
    keep_fp32: list[str] | None = options.KEEP_FP32,
    store_images: bool = option(
        "Keep a detector's example images in the file, for verify.", default=False
    ),
    plugins: list[Path] | None = options.PLUGINS,
) -> object:
    """Export a detector or any PyTorch module to ONNX, and check it."""
    path, _, name = factory.rpartition(":")
    is_named = factory.startswith(("torchvision:", "hf:"))
    if not (is_named or (path and all(part.isidentifier() for part in name.split(".")))):
        raise typer.BadParameter(
            "write FILE.py:FACTORY, such as model.py:make or package.module:make, or "
            f"torchvision:NAME or hf:NAME, got {factory!r}"
        )
    if not is_named and (checkpoint or classes):
        raise typer.BadParameter(
            "--checkpoint and --classes are for torchvision:NAME and hf:NAME; give a factory its "
            "arguments with --arg"
        )
    texts = options.read_arguments(arguments)
    from opgraft.api import export as exporter
    from opgraft.detection.export.by_name import load_detector
    from opgraft.detection.export.recipe import is_detector
    from opgraft.detection.models.detector import Detector
    from opgraft.exporter.module.factory import as_written, call_factory, check_replaceable

    check_replaceable(output)
    if is_named:
        if own := texts.keys() & {"checkpoint", "classes", "inputs"}:
            raise typer.BadParameter(f"pass {min(own)} as --{min(own)}", param_hint="--arg")
        settings: dict[str, Any] = {key: as_written(text) for key, text in texts.items()}
        settings |= {"checkpoint": checkpoint, "classes": options.read_classes(classes)}
        made: dict[str, Any] = {"module": load_detector(factory, inputs=inputs, **settings)}
    else:
        made = call_factory(path, name, texts)
        if inputs and not is_detector(made["module"]):
            raise typer.BadParameter("it is only for a detector", param_hint="--inputs")
    made["example_inputs"] = inputs or made.get("example_inputs")
    made |= options.passed_to(exporter.export, context)
    if assumed := made["module"].assumed if isinstance(made["module"], Detector) else {}:
        show = note if context.params["json"] else say  # before the long wait, in either case
        show("assumed, since a checkpoint does not hold them; change any with --arg NAME=VALUE:")
        for key, value in assumed.items():
            show(f"  {key}={str(value).replace(' ', '')}")
    with progress_bar() as progress:
        result = exporter.export(**made, path=output, progress=progress)
    roles = {"input": result.inputs, "output": result.outputs}
    rows = [(role, s.name, s.dtype, s.shape_text) for role, specs in roles.items() for s in specs]
    table(("", "tensor", "type", "shape"), rows)
    for replacement in result.replaced:
        say(f"replaced: {replacement}")
    for limit in result.limits:
        say(f"limit: {limit}")
    if result.cases:
        say("")
    check_summary(result)
    if result.stored_images:
        say(f"the file holds copies of {result.stored_images} example image(s), which verify uses")
    unchecked = "" if verify else ", not verified"
    say(f"wrote {output} ({result.precision}, {result.custom_nodes} opgraft nodes{unchecked})")
    return vars(result) | {"assumed": assumed}
