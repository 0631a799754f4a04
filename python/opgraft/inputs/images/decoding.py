"""Reading JPEG and PNG files as a viewer shows them."""

import struct
import warnings
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from opgraft.errors import FileError
from opgraft.operators.base.arrays import Array
from opgraft.support import files

Size = tuple[int | None, int | None]  # height and width. None follows the picture

COLOURS = {3: "RGB", 1: "grey", 4: "RGBA"}

# Downloads are often one of the last three under a JPEG's name.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF")
_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, struct.error)
_LUMA = np.array([19595, 38470, 7471], np.uint32)  # Pillow's weights, in 65536ths
# ImageOps.exif_transpose also rewrites the other tags, and fails on those that cameras get wrong.
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_CONVERSIONS = {"P": "palette colours looked up", "CMYK": "CMYK converted to RGB"}


def _turn(image: Image.Image) -> Image.Transpose | None:
    try:
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except _DAMAGE:  # the pixels are whole, and viewers show them as they lie
        return None


def _unpacked(path: Path, packing: str) -> Image.Image:
    """Decode a PNG file's bytes in another packing of the same width."""
    with Image.open(path, formats=["PNG"]) as image:
        image.tile = [tile._replace(args=packing) for tile in image.tile]
        return image.copy()


def _decode(path: Path, image: ImageFile.ImageFile, steps: list[str]) -> Array:
    packing = image.tile[0].args if image.format == "PNG" and image.tile else None
    image.load()
    if (turn := _turn(image)) is not None:
        steps.append("turned upright by the EXIF orientation")

    def upright(layer: Image.Image) -> Array:
        return np.atleast_3d(np.asarray(layer if turn is None else layer.transpose(turn)))

    # Of 16-bit colour Pillow keeps the high bytes, so the low ones are fetched apart.
    if packing in ("RGB;16B", "RGBA;16B"):
        low = _unpacked(path, f"{image.mode};16L")
        return np.asarray(upright(image).astype(np.uint16) << 8 | upright(low))
    if packing == "LA;16B":
        return upright(_unpacked(path, "RGBA")).view(">u2").astype(np.uint16)
    if image.mode == "I;16":
        return upright(image)
    if image.mode in _CONVERSIONS:
        steps.append(_CONVERSIONS[image.mode])
    mode = ("L" if image.mode in ("1", "L", "LA") else "RGB") + "A" * image.has_transparency_data
    return upright(image if image.mode == mode else image.convert(mode))


def _with_channels(pixels: Array, channels: int, steps: list[str]) -> Array:
    has_alpha = pixels.shape[2] in (2, 4)
    colour, alpha = np.split(pixels, [pixels.shape[2] - has_alpha], axis=2)
    if has_alpha and channels != 4:
        steps.append("alpha dropped")
    if colour.shape[2] == 3 and channels == 1:
        steps.append("made grey as 0.299 R + 0.587 G + 0.114 B")
        colour = ((colour @ _LUMA + (1 << 15)) >> 16).astype(pixels.dtype)[..., None]
    elif colour.shape[2] == 1 and channels > 1:
        steps.append("grey copied to R, G and B")
        colour = colour.repeat(3, axis=2)
    if channels != 4:
        return colour
    if not has_alpha:
        steps.append("an opaque alpha added")
        alpha = np.full_like(colour[..., :1], np.iinfo(pixels.dtype).max)
    return np.dstack([colour, alpha])


def _resized(pixels: Array, size: Size, steps: list[str]) -> Array:
    (height, width), (old_height, old_width, channels) = size, pixels.shape
    scale = height / old_height if height else width / old_width if width else 1
    new = width or max(round(old_width * scale), 1), height or max(round(old_height * scale), 1)
    if new == (old_width, old_height):
        return pixels
    sides = " and ".join(f"{n} {side}" for n, side in ((height, "high"), (width, "wide")) if n)
    how = "with no crop" if height and width else "in proportion"
    steps.append(f"resized to {sides}, {how}, by Pillow's bilinear filter")
    # Pillow has no 16-bit colour, and would weigh RGBA by its alpha.
    whole = channels == 3 and pixels.dtype == np.uint8
    layers = (
        Image.fromarray(layer) for layer in ([pixels] if whole else np.moveaxis(pixels, 2, 0))
    )
    return np.dstack([np.asarray(layer.resize(new, Image.Resampling.BILINEAR)) for layer in layers])


def read_pixels(
    path: files.PathLike, channels: int = 3, size: Size = (None, None)
) -> tuple[Array, list[str]]:
    """Return upright (height, width, channels) pixels, uint8 or uint16, and what was done."""
    path, steps = files.check_readable(path, "image"), list[str]()
    try:
        # Pillow warns of odd tags, and of photographs as large as today's phones take.
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS) as image:
            pixels = _decode(path, image, steps)
    except Image.DecompressionBombError as error:
        raise FileError(
            f"{path} has more than {2 * (Image.MAX_IMAGE_PIXELS or 0):,} pixels; save it smaller"
        ) from error
    except UnidentifiedImageError as error:
        raise FileError(f"{path} is not a JPEG or PNG file; save it as one") from error
    except _DAMAGE as error:
        raise FileError(
            f"{path} is a truncated or damaged image ({error}); copy or save it again"
        ) from error
    if pixels.dtype == np.uint16:
        steps.append("read at 16 bits, where 65535 is white")
    return _resized(_with_channels(pixels, channels, steps), size, steps), steps


def read_image(path: files.PathLike) -> Array:
    """Read a JPEG or PNG file as upright RGB: float32 (height, width, 3), from 0 to 1."""
    pixels, _ = read_pixels(path)
    return pixels / np.float32(np.iinfo(pixels.dtype).max)
