"""Draws masks, boxes, names and keypoints on a picture. Each object has a colour of its own."""

import colorsys
import contextlib
import functools
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from opgraft.errors import warn
from opgraft.operators.base.arrays import Array

_MASK_OPACITY = 115  # of 255
_GOLDEN_RATIO = 0.618  # steps of this size keep any number of hues far apart

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont


def _colour(row: int) -> tuple[int, ...]:
    hue = (0.58 + row * _GOLDEN_RATIO) % 1
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(hue, 0.85, 0.75))


def _line_width(picture: Image.Image) -> int:
    return math.ceil(max(picture.size) / 320)


@functools.cache
def _font_file(text: str) -> str | None:
    """Find a font with every character of the text, since Pillow's own has only Latin ones."""
    from matplotlib import font_manager, ft2font, get_data_path

    bundled = str(Path(get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"))
    for path in (bundled, *sorted(font_manager.findSystemFonts())):
        with contextlib.suppress(OSError, RuntimeError):  # the font is damaged, or has no outlines
            face = ft2font.FT2Font(path)
            if face.scalable and all(face.get_char_index(ord(c)) for c in text.replace(" ", "")):
                return path
    warn(
        f"no font on this system can show the class name {text!r}, so its label is drawn; install "
        "a font for that script, such as Noto"
    )
    return None


@functools.lru_cache(64)
def _font(path: str | None, size: int) -> Font:
    return ImageFont.truetype(path, size) if path else ImageFont.load_default(size)


def _caption(name: str, label: int, score: float, size: int) -> list[tuple[str, Font]]:
    """The score is a part of its own, because the fonts of some scripts have no digits."""
    name = " ".join(name.split())
    path = None if name.isascii() else _font_file(name)
    shown = name if name.isascii() or path else label
    return [(f" {shown}", _font(path, size)), (f" {score:.2f} ", _font(None, size))]


def draw_mask(picture: Image.Image, mask: Array, row: int) -> None:
    """Only the rectangle that the mask covers is blended."""
    if (lines := np.flatnonzero(mask.any(axis=1))).size:
        band = mask[lines[0] : lines[-1] + 1]
        columns = np.flatnonzero(band.any(axis=0))
        opacity = band[:, columns[0] : columns[-1] + 1] * np.uint8(_MASK_OPACITY)
        picture.paste(_colour(row), (int(columns[0]), int(lines[0])), Image.fromarray(opacity))


def draw_boxes(
    picture: Image.Image, boxes: Array, names: Sequence[str], labels: Array, scores: Array
) -> None:
    """The best object is drawn last, so that nothing hides it."""
    pen, line = ImageDraw.Draw(picture), _line_width(picture)
    size = max(7 * line, 10)
    height = size * 4 // 3
    for row in reversed(range(len(boxes))):
        (left, top), (right, bottom) = np.sort(boxes[row].reshape(2, 2), axis=0).tolist()
        pen.rectangle((left, top, right, bottom), outline=_colour(row), width=line)
        parts = _caption(names[row], labels[row], scores[row], size)
        width = sum(font.getlength(text) for text, font in parts)
        x, y = max(min(left, picture.width - width), 0), max(top - height, 0)
        pen.rectangle((x, y, x + width, y + height), fill=_colour(row))
        for text, font in parts:
            pen.text((x, y + size), text, "white", font, anchor="ls")
            x += font.getlength(text)


def draw_keypoints(picture: Image.Image, keypoints: Array) -> None:
    pen, radius = ImageDraw.Draw(picture), _line_width(picture) + 1
    for row, points in enumerate(keypoints):
        for x, y, _ in points[points[:, 2] > 0].tolist():
            pen.circle((x, y), radius, fill=_colour(row), outline="white")
