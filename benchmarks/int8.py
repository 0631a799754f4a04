"""Trained models in INT8 for a CPU, against ONNX Runtime's own quantiser and against float32."""

import logging
import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from onnxruntime import quantization

import opgraft
from benchmarks import peers, trained
from benchmarks.measuring import Result, Workload, faster, megabytes, race

Feeds = list[dict[str, Any]]

_UNSEEN = 12  # samples that neither side is given


def _quantize_static(source: Path, path: Path, feeds: Feeds, op_types: list[str] | None) -> None:
    """With the settings that its manual gives for x86, which are right without VNNI too."""
    logging.disable(logging.WARNING)  # it advises to optimise the graph, which export has done
    reader = SimpleNamespace(get_next=partial(next, iter(feeds), None))
    settings = {"per_channel": True, "reduce_range": True, "op_types_to_quantize": op_types}
    quantization.quantize_static(
        source, path, reader, activation_type=quantization.QuantType.QUInt8, **settings
    )
    logging.disable(logging.NOTSET)


def _cosine(session: Any, source: Any, feeds: Feeds) -> float:
    """Of the first output, with each row's mean taken off."""

    def centred(model: Any) -> Any:
        outputs = (model.run(None, feed)[0] for feed in feeds)
        return np.concatenate([(y - y.mean(-1, keepdims=True)).ravel() for y in outputs])

    got, wanted = centred(session), centred(source)
    return float(got @ wanted / np.linalg.norm(got) / np.linalg.norm(wanted))


def _compare(
    name: str, make: Callable[[Path], tuple[Path, Path]], op_types: list[str] | None, work: Workload
) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder:
        source, inputs = make(Path(folder))
        ours, theirs = Path(folder, "ours.onnx"), Path(folder, "theirs.onnx")
        feeds = [dict(np.load(file)) for file in sorted(inputs.iterdir())]
        unseen, given = feeds[:_UNSEEN], feeds[_UNSEEN:]
        _quantize_static(source, theirs, given, op_types)
        plain, peer = (peers.file_session(path, work.threads) for path in (source, theirs))
        their_cosine = _cosine(peer, plain, unseen)
        with warnings.catch_warnings(action="ignore"):
            # Without the check, no layer stays in float32, as with the peer.
            options: dict[str, Any] = {"inputs": given, "verify": False}
            opgraft.convert(source, ours, precision="int8", target="cpu", **options)
        own = peers.file_session(ours, work.threads)
        loaded = opgraft.load(source, device="cpu", threads=work.threads)
        small, large = ours.stat().st_size, source.stat().st_size
    calls = (partial(session.run, None, unseen[0]) for session in (own, peer))
    int8, static, float32 = race(*calls, partial(loaded.run, unseen[0]), rounds=9)
    yield faster(f"{name} in INT8 for a CPU, against quantize_static", (int8, static), 1)
    cosine = _cosine(own, plain, unseen)
    figures = f"{cosine:.4f}", f"{their_cosine:.4f}", "", "no lower"
    yield Result("Their cosines on other inputs", *figures, cosine >= their_cosine)
    yield faster("Ours against float32 in opgraft.load", (int8, float32))
    yield Result("Its file", megabytes(small), megabytes(large), f"{large / small:.1f}× smaller")


def resnet50(work: Workload) -> Iterator[Result]:
    return _compare("ResNet-50", partial(trained.resnet, "resnet50"), None, work)


def minilm(work: Workload) -> Iterator[Result]:
    """The peer is told to quantise only the products, as we do."""
    return _compare("MiniLM", trained.minilm, ["MatMul"], work)


CASES = (resnet50, minilm)
