"""`opgraft export`."""

import contextlib
import sys
from typing import Annotated

import typer

from opgraft.cli import options
from opgraft.cli.output.display import check_summary, progress_bar, say, table
from opgraft.cli.output.json_document import print_json


def _read_arguments(texts: list[str]) -> dict[str, str]:
    arguments: dict[str, str] = {}
    for text in texts:
        given, equals, value = text.partition("=")
        if not (equals and (name := given.replace("-", "_")).isidentifier()):
            problem = f"write NAME=VALUE, such as checkpoint=best.pt, got {text!r}"
            raise typer.BadParameter(problem, param_hint="--arg")
        if arguments.setdefault(name, value) != value:
            raise typer.BadParameter(f"{name} has two values; give it one", param_hint="--arg")
    return arguments


def export(
    factory: Annotated[
        str,
        typer.Argument(
            metavar="FILE.py:FACTORY",
            help="A function, in a file or as package.module:FACTORY. It returns (module, "
            "example_inputs), which dynamic_shapes and check_inputs may follow, or a dict that "
            "may also hold translations, standard_forms and opset.",
        ),
    ],
    output: options.Output,
    arguments: Annotated[
        list[str] | None,
        typer.Option(
            "--arg",
            metavar="NAME=VALUE",
            help="An argument for the factory, such as checkpoint=best.pt. Repeat it for several.",
        ),
    ] = None,
    opset: Annotated[
        int | None,
        typer.Option(help="The version of ONNX's operators, from 11. Default: 20, or 22 for bf16."),
    ] = None,
    precision: Annotated[
        options.Precision, typer.Option(help="fp16 and bf16 keep float32 inputs and outputs.")
    ] = "fp32",
    verify: Annotated[bool, typer.Option(help="Compare the file with the module.")] = True,
    tolerance: options.Tolerance = None,
    keep_fp32: options.KeepFp32 = None,
    store_images: Annotated[
        bool, typer.Option(help="Keep a detector's example images in the file, for verify.")
    ] = True,
    plugins: options.Plugins = None,
    json: options.Json = False,
) -> None:
    """Export a PyTorch module to ONNX, and check it."""
    path, _, name = factory.rpartition(":")
    if not path or not all(part.isidentifier() for part in name.split(".")):
        raise typer.BadParameter(
            f"write FILE.py:FACTORY, such as model.py:make or package.module:make, got {factory!r}"
        )
    texts = _read_arguments(arguments or [])
    from opgraft.api import export as exporter
    from opgraft.exporter.module.factory import call_factory, check_replaceable
    from opgraft.support import protection

    with protection.job():
        check_replaceable(output)
        made = call_factory(path, name, texts)
        if opset is not None:
            made["opset"] = opset
        # What the module prints must not end up in a JSON report.
        with progress_bar() as progress, contextlib.redirect_stdout(sys.stderr):
            result = exporter.export(
                **made,
                path=output,
                precision=precision,
                verify=verify,
                tolerance=tolerance,
                keep_fp32=keep_fp32 or (),
                progress=progress,
                plugins=plugins,
                store_images=store_images,
            )
    if json:
        return print_json(result)
    rows = [
        (role, s.name, s.dtype, s.shape_text)
        for role, specs in (("input", result.inputs), ("output", result.outputs))
        for s in specs
    ]
    table(("", "tensor", "type", "shape"), rows)
    for replacement in result.replaced:
        say(f"replaced: {replacement}")
    for limit in result.limits:
        say(f"limit: {limit}")
    if result.cases:
        say("")
    check_summary(result)
    if result.stored_images:
        say(
            f"the file holds copies of {result.stored_images} example image(s), which verify uses; "
            "--no-store-images leaves them out"
        )
    unchecked = "" if verify else ", not verified"
    say(f"wrote {output} ({result.precision}, {result.custom_nodes} opgraft nodes{unchecked})")
