"""How a command declares its arguments, and those that several commands share."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import typer

from opgraft.errors import ArgumentError
from opgraft.inputs.images.options import read_normalize, read_resize

if TYPE_CHECKING:
    from opgraft.engine.profiles import Profile

T = TypeVar("T")
Device = Literal["auto", "cpu", "cuda", "tensorrt"]


def checked(read: Callable[[Any], T], value: object, name: str) -> T:
    """Make a value that cannot be read a usage error, before any work is done."""
    try:
        return read(value)
    except ArgumentError as error:
        raise typer.BadParameter(str(error), param_hint=name) from None


def _checked_by(read: Callable[[Any], object], name: str) -> Callable[[str | None], str | None]:
    return lambda text: text if checked(read, text, name) else None


def argument(metavar: str, text: str, default: object = ...) -> Any:
    return typer.Argument(default, metavar=metavar, help=text)


def option(
    text: str, metavar: str | None = None, *names: str, default: object = None, **settings: Any
) -> Any:
    """Without `names`, it is named after its parameter. A default of `...` makes it required."""
    return typer.Option(default, *names, metavar=metavar, help=text, **settings)


def flag(name: str, text: str, **settings: Any) -> Any:
    """An option that takes no value, and has no opposite that starts with --no."""
    return typer.Option(False, name, help=text, **settings)


def output(metavar: str, text: str, default: object = ...) -> Any:
    return option(text, metavar, "--output", "-o", default=default)


def inputs(metavar: str, text: str, default: object = None) -> Any:
    return option(text, metavar, "--inputs", "-i", default=default)


MODEL = argument("MODEL", "An ONNX model or a TensorRT engine.")
ONNX_MODEL = argument("MODEL", "An ONNX model.")
OUTPUT = output("FILE", "Where to write the result.")
_INPUT_FILES = (
    "An .npz or .npy file, an image, or a folder of them. For several inputs, repeat it as "
    "NAME=FILE."
)
INPUTS = inputs("FILE", _INPUT_FILES)
REQUIRED_INPUTS = inputs("FILE", _INPUT_FILES, default=...)
NORMALIZE = option(
    "Scale images, whose values are otherwise from 0 to 1: imagenet, or numbers such as "
    "0.5:0.5 or 0.48,0.46,0.41:0.27,0.26,0.28.",
    "MEAN:STD",
    callback=_checked_by(read_normalize, "--normalize"),
)
RESIZE = option(
    "The size for images where the model leaves it open. Default: their own.",
    "HEIGHTxWIDTH",
    callback=_checked_by(read_resize, "--resize"),
)
SHAPES = option(
    "An input's shape, such as x=1x3x224x224, or its smallest, usual and largest shapes, "
    "such as x=1x16:8x16:32x16. Repeat it for each input, or write a=2x3,b=2x3 or a:2x3,b:2x3. "
    "Naming an input again adds another profile, or in bench another size.",
    "NAME=MIN:OPT:MAX",
    "--shape",
)
RANGES = option(
    "The lowest and highest value of a generated input, such as x=0:255. Repeat it for each input.",
    "NAME=LOW:HIGH",
    "--range",
)
DEVICE = option(
    "Where ONNX Runtime runs an ONNX model. auto is cuda if there is a GPU and "
    "onnxruntime-gpu is installed, and otherwise cpu. An engine always runs on the GPU.",
    default="auto",
)
THREADS = option("How many CPU threads ONNX Runtime uses.", "N", min=1)
PLUGINS = option(
    "Your own operators' library, for ONNX Runtime or TensorRT. Repeat it for several.",
    "LIBRARY",
    "--plugin",
)
HOST_CODE = flag("--allow-host-code", "Run code stored in the engine. Only if you trust it.")
CLASSES = option("A detector's classes: a list, a COCO file, or cat,dog.", "FILE")
TOLERANCE = option("The relative error to allow. Default: one that suits the precision.", min=0)
KEEP_FP32 = option(
    "Leave the nodes of this name, type or PyTorch module in float32. * is a wildcard.", "PATTERN"
)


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
