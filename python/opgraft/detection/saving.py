"""Writes the folder of `opgraft predict`: results.jsonl, and a drawn copy of each source."""

import itertools
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from PIL import Image

from opgraft.detection.frames import VIDEO_SUFFIXES, Frame, import_av, is_video
from opgraft.detection.prediction import Prediction
from opgraft.errors import ArgumentError, MissingFileError
from opgraft.inputs.files.paths import find_images
from opgraft.support import files

FORMAT_VERSION = 1
RESULTS = "results.jsonl"
# The lines go here first, so that a job that is stopped loses neither them nor earlier results.
UNFINISHED = "results.jsonl.partial"

_KEPT_IMAGE_SUFFIXES = (".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")
_CONTAINERS = {".mp4": "mp4", ".mov": "mov", ".mkv": "matroska"}
_TICK = Fraction(1, 90_000)

Drawn = Iterable[tuple[Frame, Image.Image]]


def _holds_results(folder: Path) -> bool:
    return (folder / RESULTS).exists() or (folder / UNFINISHED).exists()


def _list_sources(source: Path, folder: Path) -> list[Path]:
    """List a source's files, without the copies that an earlier job drew inside it."""
    if not source.exists():
        raise MissingFileError(f"the source {source} does not exist; check the path")
    listed, real = find_images(source, VIDEO_SUFFIXES), folder.resolve()
    inside = {path for path in listed if path.parent.resolve().is_relative_to(real)}
    if not (source.is_dir() and inside) or source.resolve() not in real.parents:
        return listed
    if not _holds_results(folder):
        raise ArgumentError(f"{folder} holds images that are sources; give `output` a new folder")
    return [path for path in listed if path not in inside]


def _drawn_name(name: Path) -> Path:
    kept = _CONTAINERS if is_video(name) else _KEPT_IMAGE_SUFFIXES
    added = "" if name.suffix.lower() in kept else ".mp4" if is_video(name) else ".png"
    return name.with_name(name.name + added)


def plan_copies(sources: Sequence[Path], folder: Path) -> dict[Path, Path]:
    """Map each file to its drawn copy, and refuse a copy that would replace an input."""
    names = {
        path: path.relative_to(source if source.is_dir() else source.parent)
        for source in sources
        for path in _list_sources(source, folder)
    }
    if len(set(names.values())) < len(names):
        # Files of one name keep the folders that tell them apart.
        root = os.path.commonpath([path.parent.resolve() for path in names])
        names = {path: path.parent.resolve().relative_to(root) / path.name for path in names}
    if any(map(is_video, names)):
        import_av()
    copies = {path: folder / _drawn_name(name) for path, name in names.items()}
    files.protect(*copies)
    files.check_outputs(folder / RESULTS, folder / UNFINISHED, *copies.values())
    # The user did not choose these names, so a file that has one may well be an original.
    if not _holds_results(folder) and (taken := next(filter(Path.exists, copies.values()), None)):
        raise ArgumentError(f"a drawn copy would replace {taken}; give `output` a new folder")
    return copies


def _json_line(found: Prediction, copy: Path) -> str:
    line: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "source": str(found.source),
        "frame": found.frame,
        "size": found.size,
        "drawn": str(copy),
        "boxes": found.boxes,
        "scores": found.scores,
        "labels": found.labels,
        "names": found.names,
        "masks": found.rle(),
        "keypoints": found.keypoints,
        "keypoints_scores": found.keypoints_scores,
    }
    return json.dumps(line, default=lambda array: array.tolist()) + "\n"


def _write_image(file: BinaryIO, suffix: str, drawn: Drawn) -> None:
    pages = [(picture, round(frame.duration * 1000)) for frame, picture in drawn]
    (first, *others), durations = zip(*pages, strict=True)
    kind = Image.registered_extensions()[suffix]
    options: dict[str, Any] = {"quality": 90} if kind in ("JPEG", "WEBP") else {"compress_level": 1}
    if others and kind in Image.SAVE_ALL:
        options |= {"save_all": True, "append_images": others, "duration": [*durations], "loop": 0}
    first.save(file, kind, **options)


def _write_video(file: BinaryIO, suffix: str, drawn: Drawn) -> None:
    av, stream, tick = import_av(), None, -1
    with av.open(file, "w", format=_CONTAINERS[suffix]) as container:
        for frame, picture in drawn:
            if stream is None:
                rate, origin = Fraction(1 / frame.duration).limit_denominator(1001), frame.start
                stream = container.add_stream("h264", rate, {"preset": "veryfast"})
                stream.width, stream.height = picture.size
                # The usual format halves the colour planes, so it needs even sides.
                stream.pix_fmt = "yuv444p" if picture.width % 2 or picture.height % 2 else "yuv420p"
                stream.codec_context.time_base = _TICK
            encoded = av.VideoFrame.from_image(picture)
            tick = max(round((frame.start - origin) / _TICK), tick + 1)
            encoded.pts, encoded.time_base = tick, _TICK
            container.mux(stream.encode(encoded))
        if stream is not None:
            container.mux(stream.encode())


def _recorded(predictions: Iterable[Prediction], lines: TextIO, copy: Path) -> Drawn:
    for found in predictions:
        lines.write(_json_line(found, copy))
        assert found._original is not None
        yield found._original, found.draw()


def save_all(found: Iterator[Prediction], copies: dict[Path, Path], folder: Path) -> None:
    """Write each frame as it comes. If there is none, the folder stays as it is."""
    if (first := next(found, None)) is None:
        return
    by_source = itertools.groupby(itertools.chain([first], found), lambda one: one.source)
    with files.explaining_write_errors(folder / RESULTS):
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / UNFINISHED).open("w", buffering=1, encoding="ascii") as lines:
            for source, frames in by_source:
                assert source is not None
                copy, write = copies[source], _write_video if is_video(source) else _write_image
                with files.writing(copy) as (file,):
                    write(file, copy.suffix.lower(), _recorded(frames, lines, copy))
            os.fsync(lines.fileno())
        (folder / UNFINISHED).replace(folder / RESULTS)
