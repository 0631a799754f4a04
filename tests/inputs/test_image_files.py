"""Each kind of image file gives the picture that a viewer shows."""

import random
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from opgraft.errors import FileError
from opgraft.inputs.images.decoding import read_photograph, read_pixels
from tests.helpers.images import photograph, pixels, png

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize(("channels", "target"), [(3, "RGB"), (1, "L"), (4, "RGBA")])
@pytest.mark.parametrize(
    ("mode", "name", "options"),
    [
        *((mode, "a.png", {}) for mode in ("1", "L", "LA", "P", "RGB", "RGBA")),
        ("P", "a.png", {"transparency": bytes(range(200))}),
        ("P", "a.png", {"bits": 2}),
        *((mode, "a.jpg", {}) for mode in ("L", "RGB", "CMYK")),
        ("RGB", "a.jpg", {"progressive": True}),
        ("RGB", "a.jpg", {"format": "WEBP"}),
    ],
)
def test_colour_modes_are_converted_as_pillow_does(mode, name, options, channels, target):
    source = Image.fromarray(pixels(6, 8, 4))
    (source if "A" in mode else source.convert("RGB")).convert(mode).save(name, **options)
    with Image.open(name) as image:
        expected = np.atleast_3d(image.convert("RGBA").convert(target))
    np.testing.assert_array_equal(read_pixels(name, channels)[0], expected, strict=True)


@pytest.mark.parametrize(("colour_type", "channels"), [(0, 1), (4, 2), (2, 3), (6, 4)])
def test_sixteen_bits_are_all_kept(colour_type, channels):
    deep = pixels(6, 8, channels, dtype=np.uint16)
    png("a.png", 8, 6, 16, colour_type, [row.astype(">u2").tobytes() for row in deep])
    expected = np.broadcast_to(deep[..., : 3 if channels > 2 else 1], (6, 8, 3))
    np.testing.assert_array_equal(read_pixels("a.png")[0], expected, strict=True)
    np.testing.assert_allclose(read_photograph("a.png"), expected / 257, atol=1)
    plane = Image.fromarray(deep[..., 0].astype(np.float32)).resize((4, 3), Image.BILINEAR)
    np.testing.assert_allclose(read_pixels("a.png", 3, (3, 4))[0][..., 0], plane, atol=1)


@pytest.mark.parametrize("name", ["a.tif", "a.pgm"])
def test_deep_grey_is_scaled_and_not_clipped(name):
    Image.fromarray(deep := pixels(6, 8, dtype=np.uint16)).save(name)
    np.testing.assert_array_equal(read_photograph(name)[..., 1], np.rint(deep / 257))


def test_floats_are_read_only_where_white_is_known():
    Image.fromarray(pixels(6, 8) / np.float32(255)).save("a.tif")
    np.testing.assert_array_equal(read_photograph("a.tif")[..., 0], pixels(6, 8))
    Image.fromarray(pixels(6, 8).astype(np.float32)).save("a.tif")
    with pytest.raises(FileError, match="a.tif has values outside 0 to 1"):
        read_photograph("a.tif")


def test_a_tiff_file_is_turned_once():
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(pixels(6, 8, 3)).save("a.tif", exif=exif)
    np.testing.assert_array_equal(read_photograph("a.tif"), np.rot90(pixels(6, 8, 3), -1))


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.avif"])
@pytest.mark.parametrize("orientation", range(10))
def test_a_turned_photograph_is_upright(name, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(pixels(6, 8, 3)).save(name, exif=exif)
    found, steps = read_pixels(name)
    with Image.open(name) as image:
        np.testing.assert_array_equal(found, ImageOps.exif_transpose(image))
    assert bool(steps) == (2 <= orientation <= 8)


def test_damaged_tags_do_not_cost_the_picture():
    Image.fromarray(pixels(6, 8, 3)).save("a.png", exif=b"Exif\0\0nonsense")
    np.testing.assert_array_equal(read_pixels("a.png")[0], pixels(6, 8, 3))


def test_a_huge_image_is_refused_before_it_is_decoded():
    png("a.png", 60_000, 60_000, 8, 0, [])
    with pytest.raises(FileError, match=r"a\.png has more than [\d,]+ pixels"):
        read_pixels("a.png")


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.tif"])
def test_any_damage_gives_a_picture_or_names_the_file(name):
    photograph(name, 16, 16)
    whole, rng, refused = Path(name).read_bytes(), random.Random(0), []
    for _ in range(300):
        data = bytearray(whole[: rng.choice([len(whole), rng.randrange(len(whole))])] + b"\0")
        data[rng.randrange(len(data))] = rng.randrange(256)
        Path(name).write_bytes(data)
        try:
            assert read_pixels(name)[0].shape[2] == 3
        except FileError as error:
            refused.append(str(error))
    assert len(refused) > 100 and all(name in message for message in refused)
