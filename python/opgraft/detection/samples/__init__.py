"""Photographs for checking a detector when the user gives none. CREDITS.md names their authors."""

from __future__ import annotations

from importlib import resources

import numpy as np
from numpy.typing import NDArray
from PIL import Image

_FILES = ("coffee.jpg", "astronaut.jpg", "cat.jpg", "cameraman.jpg")


def sample_photographs() -> list[NDArray[np.uint8]]:
    """Return RGB photographs of COCO's objects, as (H, W, 3) arrays of different shapes."""
    photographs = []
    for name in _FILES:
        with (resources.files(__name__) / name).open("rb") as file:
            photographs.append(np.array(Image.open(file).convert("RGB")))
    return photographs
