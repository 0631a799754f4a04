"""Arguments that several commands share."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

import typer

from opgraft.errors import ArgumentError
from opgraft.inputs.images.options import read_normalize, read_resize

if TYPE_CHECKING:
    from opgraft.engine.profiles import Profile

T = TypeVar("T")


def checked(read: Callable[[Any], T], value: object, flag: str) -> T:
    """Make a value that cannot be read a usage error, before any work is done."""
    try:
        return read(value)
    except ArgumentError as error:
        raise typer.BadParameter(str(error), param_hint=flag) from None


def _checked_by(read: Callable[[Any], object], flag: str) -> Callable[[str | None], str | None]:
    return lambda text: text if checked(read, text, flag) else None


def output(metavar: str, text: str) -> Any:
    return typer.Option("--output", "-o", metavar=metavar, help=text)


def inputs(metavar: str, text: str) -> Any:
    return typer.Option("--inputs", "-i", metavar=metavar, help=text)


Model = Annotated[Path, typer.Argument(metavar="MODEL", help="An ONNX model or a TensorRT engine.")]
OnnxModel = Annotated[Path, typer.Argument(metavar="MODEL", help="An ONNX model.")]
Output = Annotated[Path, output("FILE", "Where to write the result.")]
_INPUTS = inputs(
    "FILE",
    "An .npz or .npy file, an image, or a folder of them. For several inputs, repeat it as "
    "NAME=FILE.",
)
Inputs = Annotated[list[str] | None, _INPUTS]
RequiredInputs = Annotated[list[str], _INPUTS]
Normalize = Annotated[
    str | None,
    typer.Option(
        metavar="MEAN:STD",
        callback=_checked_by(read_normalize, "--normalize"),
        help="Scale images, whose values are otherwise from 0 to 1: imagenet, or numbers such as "
        "0.5:0.5 or 0.48,0.46,0.41:0.27,0.26,0.28.",
    ),
]
Resize = Annotated[
    str | None,
    typer.Option(
        metavar="HEIGHTxWIDTH",
        callback=_checked_by(read_resize, "--resize"),
        help="The size for images where the model leaves it open. Default: their own.",
    ),
]
Shapes = Annotated[
    list[str] | None,
    typer.Option(
        "--shape",
        metavar="NAME=MIN:OPT:MAX",
        help="An input's shape, such as x=1x3x224x224, or its smallest, usual and largest shapes, "
        "such as x=1x16:8x16:32x16. Repeat it for each input, or write a=2x3,b=2x3 or a:2x3,b:2x3. "
        "Naming an input again adds another profile, or in bench another size.",
    ),
]
Ranges = Annotated[
    list[str] | None,
    typer.Option(
        "--range",
        metavar="NAME=LOW:HIGH",
        help="The lowest and highest value of a generated input, such as x=0:255. Repeat it for "
        "each input.",
    ),
]
Device = Annotated[
    Literal["auto", "cpu", "cuda", "tensorrt"],
    typer.Option(
        help="Where ONNX Runtime runs an ONNX model. auto is cuda if there is a GPU and "
        "onnxruntime-gpu is installed, and otherwise cpu. An engine always runs on the GPU."
    ),
]
Threads = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="How many CPU threads ONNX Runtime uses.")
]
Plugins = Annotated[
    list[Path] | None,
    typer.Option(
        "--plugin",
        metavar="LIBRARY",
        help="Your own operators' library, for ONNX Runtime or TensorRT. Repeat it for several.",
    ),
]
HostCode = Annotated[
    bool,
    typer.Option("--allow-host-code", help="Run code stored in the engine. Only if you trust it."),
]
Classes = Annotated[
    str | None,
    typer.Option(metavar="FILE", help="A detector's classes: a list, a COCO file, or cat,dog."),
]
Tolerance = Annotated[
    float | None,
    typer.Option(min=0, help="The relative error to allow. Default: one that suits the precision."),
]
KeepFp32 = Annotated[
    list[str] | None,
    typer.Option(
        "--keep-fp32",
        metavar="PATTERN",
        help="Leave the nodes of this name, type or PyTorch module in float32. * is a wildcard.",
    ),
]


def passed_to(function: Callable[..., object], context: typer.Context) -> dict[str, Any]:
    """Return the command's values that `function` has arguments for, unless they were left out."""
    names = inspect.signature(function).parameters
    return {n: v for n, v in context.params.items() if n in names and v not in (None, (), [])}


def check_plot(path: Path | None) -> None:
    if path and path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise typer.BadParameter("the name must end in .png, .svg or .pdf", param_hint="--plot")


def read_arguments(texts: list[str] | None) -> dict[str, str]:
    arguments: dict[str, str] = {}
    for text in texts or []:
        given, equals, value = text.partition("=")
        if not (equals and (name := given.replace("-", "_")).isidentifier()):
            problem = f"write NAME=VALUE, such as checkpoint=best.pt, got {text!r}"
            raise typer.BadParameter(problem, param_hint="--arg")
        if arguments.setdefault(name, value) != value:
            raise typer.BadParameter(f"{name} has two values; give it one", param_hint="--arg")
    return arguments


def read_classes(text: str | None) -> list[str] | Path:
    if text and (Path(text).suffix or Path(text[:255]).exists() or "/" in text):
        return Path(text)
    return [part.strip() for part in (text or "").split(",") if part.strip()]


def read_shapes(texts: list[str] | None) -> "list[Profile]":
    from opgraft.engine.profiles import parse_flags

    return checked(parse_flags, texts or [], "--shape")


def read_ranges(texts: list[str] | None) -> dict[str, tuple[float, float]]:
    from opgraft.inputs.generated.values import parse_ranges

    return checked(parse_ranges, texts or [], "--range")
