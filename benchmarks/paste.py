"""PasteMasks, against torchvision's paste_masks_in_image and against only writing the result."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from onnx import helper
from torchvision.models.detection.roi_heads import paste_masks_in_image

import opgraft
import opgraft.torch
from benchmarks import peers
from benchmarks.device_time import race_against_a_fill, race_with_waits
from benchmarks.measuring import (
    Call,
    Result,
    Workload,
    bandwidth,
    check_agreement,
    extra_peak_bytes,
    faster,
    megabytes,
    race,
    within,
)
from opgraft.onnx_model.io.storage import load_model
from opgraft.operators.base import record as samples
from opgraft.operators.base.arrays import Array
from opgraft.operators.paste_masks.record import RECORD
from opgraft.runtime.ort.session import open_session

_SIZE = 800, 1216
_KINDS = {"float32": None, "binary": 0.5}
_FORM_BYTES = 1e9


def _inputs(size: tuple[int, int] = _SIZE) -> tuple[Array, Array]:
    """100 masks, whose boxes cover a ninth of the image on average."""
    rng = np.random.default_rng(0)
    boxes = np.asarray(samples.boxes(size)(rng, (1, 100, 4)), np.float32)
    return rng.random((1, 100, 28, 28), np.float32), boxes


def _feed(size: tuple[int, int] = _SIZE) -> dict[str, Array]:
    return dict(zip(RECORD.description.input_names, (*_inputs(size), np.array(size)), strict=True))


def _torchvision(masks: torch.Tensor, boxes: torch.Tensor, binarize: float | None) -> Any:
    soft = paste_masks_in_image(masks[0, :, None], boxes[0], _SIZE)[None, :, 0]
    return soft if binarize is None else soft >= binarize


def _first_output(session: Any, feed: dict[str, Array]) -> Any:
    return session.run(None, feed)[0]


def _check(pasted: Any, soft: Array, binarize: float | None) -> None:
    for ours, peer in zip(np.asarray(pasted)[0], soft[0], strict=True):
        if binarize is None:
            check_agreement([ours], [peer], RECORD.tolerance)
        else:
            settled = np.abs(peer - binarize) > RECORD.tolerance
            check_agreement([ours & settled], [(peer >= binarize) & settled])


def against_torchvision(work: Workload) -> Iterator[Result]:
    torch.set_num_threads(work.threads)
    arrays = _inputs()
    masks, boxes = map(torch.from_numpy, arrays)
    soft = _torchvision(masks, boxes, None).numpy()
    feed = _feed()
    for (kind, binarize), target in zip(_KINDS.items(), (8, 40), strict=True):
        new = partial(opgraft.paste_masks, *arrays, _SIZE, binarize=binarize)
        session = peers.session(opgraft.graph.paste_masks_model(binarize=binarize), work.threads)
        calls: dict[str, Call] = {
            f"100 masks into 800×1216, {kind}, against torchvision": new,
            "The same with out=": partial(new, out=new()),
            "The same inside ORT": partial(_first_output, session, feed),
            "The same from PyTorch": partial(
                opgraft.torch.paste_masks, masks, boxes, _SIZE, binarize=binarize
            ),
        }
        for call in calls.values():
            _check(call(), soft, binarize)
        *times, peer = race(
            *calls.values(), partial(_torchvision, masks, boxes, binarize), seconds=0.3, rounds=5
        )
        for place, (case, ours) in enumerate(zip(calls, times, strict=True)):
            yield faster(case, (ours, peer), None if place else target)


def run_lengths(work: Workload) -> Iterator[Result]:
    from pycocotools.mask import encode

    torch.set_num_threads(work.threads)
    size = 1080, 1920
    # Rough ellipses, as a mask head gives them.
    rng, (noise, boxes) = np.random.default_rng(0), _inputs(size)
    ellipses = np.asarray(samples.masks(rng, noise.shape))
    masks = (0.6 * ellipses + 0.4 * noise).astype(np.float32)

    def encoded(pasted: Array) -> list[str]:
        return [encode(np.asfortranarray(mask))["counts"].decode() for mask in pasted]

    def peer() -> list[str]:
        crops = torch.from_numpy(masks[0, :, None])
        soft = paste_masks_in_image(crops, torch.from_numpy(boxes[0]), size)
        return encoded((soft[:, 0] >= 0.5).numpy())

    ours = partial(opgraft.run_lengths, masks[0], boxes[0], size)
    assert ours() == encoded(opgraft.paste_masks(masks, boxes, size, binarize=0.5)[0])
    case = "100 masks at 1080×1920 to run lengths, against torchvision's paste and pycocotools"
    yield faster(case, race(ours, peer, seconds=0.1, rounds=3), 50)


def through_load(work: Workload) -> Iterator[Result]:
    """With a node in front, so that the session's arena holds more than the result."""
    model = opgraft.graph.paste_masks_model()
    model.graph.node[0].input[0] = "probabilities"
    model.graph.node.insert(0, helper.make_node("Sigmoid", ["masks"], ["probabilities"]))
    peer = partial(peers.session(model, work.threads).run, None, _feed())
    with opgraft.load(model, device="cpu", threads=work.threads) as loaded:
        times = race(partial(loaded.run, _feed()), peer, rounds=7)
    yield within("run with a result of 389 MB, against a bare ORT call", times, 1.25)


def against_a_fill(work: Workload) -> Iterator[Result]:
    out = peers.aligned_floats((1, 100, *_SIZE))
    fill = peers.streaming_fill(np.split(out[0], 2), work.threads)
    ours = partial(opgraft.paste_masks, *_inputs(), _SIZE, out=out)
    yield within("float32 with out=, against a streaming fill", race(ours, fill, rounds=7), 1.25)


def _run_twice(session: Any, feed: dict[str, Array]) -> None:
    """ONNX Runtime lays its memory out anew in the second run."""
    for _ in range(2):
        session.run(None, feed)


def standard_form(work: Workload) -> Iterator[Result]:
    size = 1080, 1920
    for kind, binarize in _KINDS.items():
        model = opgraft.graph.paste_masks_model(binarize=binarize)
        session = open_session(load_model(model), "cpu", work.threads, kernels=False)
        peak = extra_peak_bytes(partial(_run_twice, session, _feed(size)))
        output = 100 * size[0] * size[1] * (4 if binarize is None else 1)
        yield Result(
            f"The standard form into 1080×1920, {kind}, peak memory against the output's size",
            megabytes(peak),
            megabytes(output),
            f"{megabytes(peak - output)} more",
            "1000 MB or less",
            peak - output <= _FORM_BYTES,
        )


def _each_turn(call: Call, _: int) -> object:
    return call()


def on_gpu(_: Workload) -> Iterator[Result]:
    arrays = _inputs()
    masks, boxes = (torch.from_numpy(array).cuda() for array in arrays)
    soft = opgraft.paste_masks(*arrays, _SIZE)
    for (kind, binarize), target in zip(_KINDS.items(), (0.75, None), strict=True):
        ours = partial(opgraft.torch.paste_masks, masks, boxes, _SIZE, binarize=binarize)
        _check(ours().cpu(), soft, binarize)
        # One result is several times any card's cache, so two sets of buffers will do.
        times = race_against_a_fill(partial(_each_turn, ours), ours().nbytes, turns=2)
        yield bandwidth(f"Pasting 100 masks into 800×1216, {kind}, against a fill", times, target)
        times = race_with_waits(ours, partial(_torchvision, masks, boxes, binarize))
        yield faster("The same against torchvision, in wall time", times)


CASES = (against_torchvision, run_lengths, through_load, against_a_fill, standard_form)
