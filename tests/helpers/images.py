"""Image files, and a model that returns what it is given."""

import struct
import zlib
from pathlib import Path

import numpy as np
from PIL import Image

from tests.helpers import models


def pixels(*shape, seed=0, dtype=np.uint8):
    return np.random.default_rng(seed).integers(0, np.iinfo(dtype).max, shape, dtype, True)


def photograph(path, height=6, width=8, seed=0):
    """Save random RGB pixels, and return them as the file holds them."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels(height, width, 3, seed=seed)).save(path)
    with Image.open(path) as image:
        return np.asarray(image)


def png(path, width, height, bits, colour_type, rows):
    """Write what Pillow cannot: 16-bit colour, or a header that promises too much."""

    def chunk(kind, data):
        check = zlib.crc32(kind + data)
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", check)

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, bits, colour_type, 0, 0, 0))
    data = chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row for row in rows)))
    Path(path).write_bytes(b"\x89PNG\r\n\x1a\n" + header + data + chunk(b"IEND", b""))


def echo(declared="float[n, 3, h, w]", path="m.onnx"):
    return models.save(
        models.parse(f"({declared} x) => ({declared} y) {{ y = Identity(x) }}"), path
    )


def planar(image):
    return np.moveaxis(image, 2, 0)[None]
