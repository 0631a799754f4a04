"""Turns files, folders, videos and images in memory into one stream of RGB frames."""

import os
import queue
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from PIL import Image, ImageSequence

from opgraft import errors
from opgraft.errors import ArgumentError, FileError, OpgraftError
from opgraft.inputs.files.paths import find_images
from opgraft.inputs.images import decoding
from opgraft.operators.base.arrays import Array
from opgraft.support import files

Source = files.PathLike | Image.Image | Array
Sources = Source | Iterable[Source]

VIDEO_SUFFIXES = (
    *(".3gp", ".asf", ".avi", ".flv", ".h264", ".h265", ".hevc", ".m2ts", ".m4v", ".mjpeg"),
    *(".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".mxf", ".ogv", ".ts", ".webm", ".wmv"),
)
_USUAL_FRAME_RATE = 25
# A whole video may end this many frames before the time that its header states.
_FRAMES_OF_SLACK = 3

_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Frame:
    pixels: Array  # uint8 RGB (height, width, 3)
    source: Path | None = None
    number: int | None = None  # None for a still image
    start: float = 0  # in seconds
    duration: float = 0

    @property
    def size(self) -> tuple[int, int]:
        return self.pixels.shape[0], self.pixels.shape[1]


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def import_av() -> Any:
    return errors.require("av", f"video needs PyAV: {errors.install_extra('video')}")


def as_pixels(image: object, bgr: bool = False) -> Array:
    """Return uint8 RGB pixels. An array is copied, since a camera may fill it again."""
    if isinstance(image, str | os.PathLike):
        return decoding.read_photograph(image)
    if isinstance(image, Image.Image):
        return decoding.rgb_pixels(image)
    shape, dtype = getattr(image, "shape", ()), getattr(image, "dtype", None)
    if not isinstance(image, np.ndarray) or dtype != np.uint8 or shape[2:] != (3,) or 0 in shape:
        given = f"{type(image).__name__} of {dtype} {tuple(shape)}" if shape else repr(image)
        raise ArgumentError(
            "an image must be a path, a PIL image or a NumPy array of uint8 (height, width, 3), "
            f"got {given:.80}; convert it to one of these"
        )
    return np.array(image[..., ::-1] if bgr else image, order="C")


def _image_frames(path: Path) -> Iterator[Frame]:
    with decoding.open_image(path) as image:
        if decoding.has_frames(image):
            for number, page in enumerate(ImageSequence.Iterator(image)):
                pixels = decoding.rgb_pixels(page)
                yield Frame(pixels, path, number, duration=page.info.get("duration", 0) / 1000)
            return
        pixels = decoding.rgb_pixels(image)
    del image  # Pillow's copy of a large photograph need not wait for the model
    yield Frame(pixels, path)


def _decode_video(container: Any, path: Path) -> Iterator[Frame]:
    """Yield every frame that can be decoded, and only then report any damage."""
    if (video := container.streams.best("video")) is None:
        raise FileError(f"{path} holds no video; check the file")
    step = 1 / float(video.guessed_rate or _USUAL_FRAME_RATE)
    number, end, is_damaged = 0, 0.0, False
    for packet in container.demux():
        ticks = max(packet.pts or 0, packet.dts or 0) + (packet.duration or 0)
        end = max(end, float(ticks * (packet.time_base or 0)))
        if packet.stream.index != video.index:
            continue
        try:
            frames = packet.decode()
        except import_av().InvalidDataError:
            frames, is_damaged = [], True
        for frame in frames:
            is_damaged |= frame.is_corrupt
            # A phone stores its frames sideways, with the angle by which a player turns them.
            pixels = np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
            start = number * step if frame.time is None else frame.time
            yield Frame(np.ascontiguousarray(pixels), path, number, start, step)
            number += 1
    # FFmpeg reports no error for a file that is cut off between two frames.
    is_cut_off = 0 < end < (container.duration or 0) / 1e6 - _FRAMES_OF_SLACK * step
    if is_damaged or is_cut_off or not number:
        raise EOFError(f"{number} frames could be read")


def _video_frames(path: Path) -> Iterator[Frame]:
    av = import_av()
    files.check_readable(path, "video")
    try:
        # FFmpeg would take the start of a relative name such as "12:30.mp4" for a protocol.
        with av.open(str(path.absolute()), metadata_errors="ignore") as container:
            yield from _decode_video(container, path)
    except (av.FFmpegError, EOFError) as error:
        cause = getattr(error, "strerror", error)
        raise FileError(
            f"{path} is a truncated or damaged video ({cause}); copy or save it again"
        ) from error


def _is_one_source(sources: object) -> bool:
    is_batch = isinstance(sources, np.ndarray) and sources.ndim == 4
    is_array = hasattr(sources, "shape") and not is_batch
    return is_array or isinstance(sources, str | bytes) or not isinstance(sources, Iterable)


def _file_frames(path: Path) -> Iterator[Frame | OpgraftError]:
    try:
        if path.is_dir():
            for file in find_images(path, VIDEO_SUFFIXES):
                yield from _file_frames(file)
        else:
            yield from _video_frames(path) if is_video(path) else _image_frames(path)
    except OpgraftError as error:
        yield errors.reworded(error, errors.about(path, error))


def read_frames(sources: Any, bgr: bool = False) -> Iterator[Frame | OpgraftError]:
    """Decode one frame at a time. A file that fails yields its error, so that the others go on."""
    for source in [sources] if _is_one_source(sources) else sources:
        if isinstance(source, str | os.PathLike):
            yield from _file_frames(Path(source))
        else:
            yield Frame(as_pixels(source, bgr))


def read_ahead(items: Iterator[_Item]) -> Iterator[_Item]:
    """Make the next item in a thread while the caller works on this one. No item may be None."""
    wanted, ready, failures = queue.SimpleQueue[bool](), queue.SimpleQueue[Any](), []

    def work() -> None:
        try:
            while wanted.get():
                ready.put(next(items, None))
        except BaseException as error:
            failures.append(error)
            ready.put(None)

    # A daemon, so that a camera that sends no more frames cannot keep the program alive.
    threading.Thread(target=work, name="opgraft reader", daemon=True).start()
    try:
        wanted.put(True)
        while (item := ready.get()) is not None:
            wanted.put(True)
            yield item
    finally:
        wanted.put(False)
    if failures:
        raise failures.pop()
