"""Reading image files as a viewer shows them."""

import contextlib
import warnings
from collections.abc import Iterator

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from opgraft.errors import FileError, OpgraftError
from opgraft.operators.base.arrays import Array
from opgraft.support import files

Size = tuple[int | None, int | None]  # height and width. None follows the picture

COLOURS = {3: "RGB", 1: "grey", 4: "RGBA"}

# Pillow only recognises these. It cannot decode them, or starts another program to do so.
_NOT_DECODED = {"BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "WMF"}
# Pillow reads .heic only with a plugin. They are listed, so that no photograph is skipped silently.
_OTHER_SUFFIXES = {".mpo", ".heic", ".heif", ".jxl"}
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


def _formats() -> list[str]:
    Image.init()
    return [name for name in Image.ID if name not in _NOT_DECODED]


def image_suffixes() -> set[str]:
    formats, known = _formats(), Image.registered_extensions()
    return {suffix for suffix in known if known[suffix] in formats} | _OTHER_SUFFIXES


@contextlib.contextmanager
def open_image(path: files.PathLike) -> Iterator[Image.Image]:
    """Open an image. An error in the block counts as damage to the file, since Pillow is lazy."""
    path = files.check_readable(path, "image")
    try:
        with Image.open(path, formats=_formats()) as image:
            yield image
    except (OpgraftError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise FileError(
            f"{path} has more than {2 * (Image.MAX_IMAGE_PIXELS or 0):,} pixels; save it smaller"
        ) from error
    except UnidentifiedImageError as error:
        raise FileError(
            f"{path} is not an image that Pillow can read; save it as JPEG or PNG"
        ) from error
    except Exception as error:  # each of Pillow's decoders raises other types
        raise FileError(
            f"{path} is a truncated or damaged image ({error}); copy or save it again"
        ) from error


def exif_turn(image: Image.Image) -> Image.Transpose | None:
    """Return what makes a loaded image upright."""
    try:
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # the tags are damaged, and viewers then show the pixels as they are stored
        return None


def _unpacked(path: str, packing: str) -> Image.Image:
    """Decode a PNG file's bytes in another packing of the same width."""
    with Image.open(path, formats=["PNG"]) as image:
        image.tile = [tile._replace(args=packing) for tile in image.tile]
        return image.copy()


def _to_16_bits(image: Image.Image, values: Array) -> Array:
    white = 1 if image.mode == "F" else 65535
    if not (values.min() >= 0 and values.max() <= white):
        raise FileError(
            f"{getattr(image, 'filename', '') or 'the image'} has values outside 0 to {white}, so "
            "it is unknown which value is white; save it with 8 or 16 bits"
        )
    return np.asarray(np.rint(values * np.float32(65535 / white)), np.uint16)


def _decode(image: Image.Image, steps: list[str], upright: bool = True) -> Array:
    image.load()
    if (turn := exif_turn(image) if upright else None) is not None:
        steps.append("turned upright by the EXIF orientation")
        image = image.transpose(turn)
    if image.mode == "F" or image.mode.startswith("I"):
        return _to_16_bits(image, np.atleast_3d(np.asarray(image)))
    if image.mode in _CONVERSIONS:
        steps.append(_CONVERSIONS[image.mode])
    mode = ("L" if image.mode in ("1", "L", "LA") else "RGB") + "A" * image.has_transparency_data
    return np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))


def _decode_all_bits(path: files.PathLike, image: Image.Image, steps: list[str]) -> Array:
    """Of a PNG file's 16-bit colour, Pillow keeps only the high bytes."""
    tiles = getattr(image, "tile", None)
    packing = tiles[0].args if image.format == "PNG" and tiles else None
    if packing in ("RGB;16B", "RGBA;16B"):
        low = _decode(_unpacked(str(path), f"{image.mode};16L"), [])
        return np.asarray(_decode(image, steps).astype(np.uint16) << 8 | low)
    if packing == "LA;16B":
        return _decode(_unpacked(str(path), "RGBA"), steps).view(">u2").astype(np.uint16)
    return _decode(image, steps)


def with_channels(pixels: Array, channels: int, steps: list[str]) -> Array:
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


def resized(pixels: Array, height: int, width: int) -> Array:
    """Stretch (height, width, channels) values of uint8, uint16 or float32."""
    if pixels.shape[:2] == (height, width):
        return pixels
    # Pillow has no 16-bit or float colour, and would weigh RGBA by its alpha.
    whole = pixels.shape[2] == 3 and pixels.dtype == np.uint8
    layers = map(Image.fromarray, [pixels] if whole else np.moveaxis(pixels, 2, 0))
    size = width, height
    return np.dstack([np.asarray(one.resize(size, Image.Resampling.BILINEAR)) for one in layers])


def _at_size(pixels: Array, size: Size, steps: list[str]) -> Array:
    (height, width), (old_height, old_width) = size, pixels.shape[:2]
    scale = height / old_height if height else width / old_width if width else 1
    new = height or max(round(old_height * scale), 1), width or max(round(old_width * scale), 1)
    if new != (old_height, old_width):
        sides = " and ".join(f"{n} {side}" for n, side in ((height, "high"), (width, "wide")) if n)
        how = "with no crop" if height and width else "in proportion"
        steps.append(f"resized to {sides}, {how}, by Pillow's bilinear filter")
    return resized(pixels, *new)


def read_pixels(
    path: files.PathLike, channels: int = 3, size: Size = (None, None)
) -> tuple[Array, list[str]]:
    """Return upright (height, width, channels) pixels, uint8 or uint16, and what was done."""
    steps: list[str] = []
    # Pillow warns of odd tags, and of photographs as large as today's phones take.
    with warnings.catch_warnings(action="ignore"), open_image(path) as image:
        if has_frames(image):
            steps.append("only the first frame read")
        pixels = _decode_all_bits(path, image, steps)
    if pixels.dtype == np.uint16:
        steps.append("read at 16 bits, where 65535 is white")
    return _at_size(with_channels(pixels, channels, steps), size, steps), steps


def has_frames(image: Image.Image) -> bool:
    """The further images of a camera's JPEG file are previews, and those of Photoshop layers."""
    return image.format not in ("MPO", "PSD") and getattr(image, "is_animated", False)


def rgb_pixels(image: Image.Image, *, upright: bool = True) -> Array:
    """Return an image, or its current frame, as uint8 RGB (height, width, 3)."""
    pixels = _decode(image, [], upright)
    if pixels.dtype == np.uint16:
        pixels = ((pixels + np.uint32(128)) // 257).astype(np.uint8)
    return np.ascontiguousarray(with_channels(pixels, 3, []))


def read_photograph(path: files.PathLike) -> Array:
    """Read an image file as upright uint8 RGB (height, width, 3)."""
    with open_image(path) as image:
        return rgb_pixels(image)
