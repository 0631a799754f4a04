"""Reads a file of NAME=VERSION lines, such as the one that the images are built from."""

import io

import charset_normalizer
from dotenv.parser import parse_stream

from opgraft import files
from opgraft.errors import FileError

# Each pin, and the checks of `opgraft doctor` whose version must equal it.
PINNED = {
    "TENSORRT_VERSION": ("TensorRT", "ONNX parser", "TensorRT plugins"),
    "TENSORRT_RTX_VERSION": ("TensorRT-RTX",),
    "ONNXRUNTIME_VERSION": ("ONNX Runtime",),
}


def read_pins(path: files.PathLike) -> dict[str, str]:
    """Return the pins that can be checked. Other names are the image build's own."""
    text = str(charset_normalizer.from_path(files.check_readable(path, "pins file")).best())
    pins = {}
    for key, value, original, error in parse_stream(io.StringIO(text)):
        if error or (key and value is None):
            raise FileError(
                f"cannot read {original.string.strip()[:80]!r} in {path}; write NAME=VERSION"
            )
        if key in PINNED and value is not None:
            pins[key] = value
    if not pins:
        raise FileError(f"{path} sets none of {', '.join(PINNED)}; write one NAME=VERSION per line")
    return pins
