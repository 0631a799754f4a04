"""What checking and repairing a float16 conversion cost, in plain runs of its source."""

import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import opgraft
from benchmarks import networks
from benchmarks.measuring import (
    Result,
    Workload,
    duration,
    extra_peak_bytes,
    megabytes,
    race,
    timed,
)
from opgraft.onnx_model.io.storage import load_model
from opgraft.verification import cases

# Each pair of steps leaves a value as it was, in float32.
_DETOURS = {"an overflow": ("Mul", "Div", 6e4), "a cancellation": ("Add", "Sub", 2e3)}


def _with_detour(source: Path, there: str, back: str, by: float) -> Path:
    """Put two nodes that float16 cannot do after the middle convolution or product."""
    model = onnx.load(source)
    body = model.graph.node
    layers = [i for i, node in enumerate(body) if node.op_type in ("Conv", "MatMul")]
    at = layers[len(layers) // 2]
    result, body[at].output[0] = body[at].output[0], "detour_start"
    body.insert(at + 1, helper.make_node(there, ["detour_start", "detour_by"], ["detour_far"]))
    body.insert(at + 2, helper.make_node(back, ["detour_far", "detour_by"], [result]))
    model.graph.initializer.append(numpy_helper.from_array(np.array(by, np.float32), "detour_by"))
    onnx.save(model, path := source.with_name(f"{there}.onnx"))
    return path


def _costs(name: str, source: Path, work: Workload) -> Iterator[Result]:
    convert = partial(opgraft.graph.convert, path=source.with_name("half.onnx"), precision="fp16")
    broken = {fault: _with_detour(source, *detour) for fault, detour in _DETOURS.items()}
    repaired = []
    for path in broken.values():
        start = time.perf_counter()
        kept = convert(path).kept_fp32
        repaired.append(time.perf_counter() - start)
        assert any("detour" in node.node for node in kept)
    unchecked, checked = (timed(partial(convert, source, verify=on)) for on in (False, True))
    with opgraft.load(source, device="cpu", threads=work.threads) as model:
        _, inputs = next(iter(cases.CheckInputs(model, load_model(source)).generated()))
        (plain,) = race(partial(model.run, inputs), rounds=5)
    cost = checked - unchecked
    yield Result(
        f"Checking a conversion of {name}, against a run",
        duration(cost),
        duration(plain),
        f"{cost / plain:.1f} runs",
        "10 runs plus 5 s, or less",
        cost <= 10 * plain + 5,
    )
    for fault, total in zip(broken, repaired, strict=True):
        cost, case = total - checked, f"Repairing {fault} in it, beyond that check"
        times = duration(cost), duration(plain), f"{cost / plain:.0f} runs"
        yield Result(case, *times, "60 runs or less", cost <= 60 * plain)

    bare = extra_peak_bytes(lambda: opgraft.load(source, device="cpu").run(inputs))
    half = source.with_name("half.onnx")
    peak = extra_peak_bytes(partial(opgraft.verify, half, inputs, device="cpu", layers=True))
    sizes = megabytes(peak), megabytes(bare), f"{peak / bare:.1f}× the memory"
    case = "Its verify --layers, against loading and running it"
    yield Result(case, *sizes, "2× plus 1 GB, or less", peak <= 2 * bare + 1e9)


def resnet(work: Workload) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder:
        yield from _costs("ResNet-50", networks.export_trained_resnet(Path(folder)), work)


def distilbert(work: Workload) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder:
        yield from _costs("DistilBERT", networks.export_distilbert(Path(folder)), work)


CASES = (resnet, distilbert)
