"""Requests per second from a real Triton on this host, with dynamic batching on and off.

The server is the one of `tools/local_triton.py`, so the model runs in its Python backend.
"""

import contextlib
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import tritonclient.grpc as triton
from onnx import helper, numpy_helper

import opgraft
from benchmarks.measuring import Result, Workload, check_agreement, not_run
from opgraft import graph
from opgraft.operators.base.arrays import Array
from opgraft.operators.base.nodes import make_model, tensor
from opgraft.triton.repository import write_repository
from tools import local_triton

CALLERS = (1, 16)
ROUNDS = 5
SECONDS = 1.0

_LAYERS = 4


def _perceptron(width: int) -> onnx.ModelProto:
    rng, nodes, weights = np.random.default_rng(0), [], []
    names = ["x", *(f"h{layer}" for layer in range(1, _LAYERS)), "y"]
    for layer in range(_LAYERS):
        values = rng.standard_normal((width, width), np.float32) / width**0.5
        weights.append(numpy_helper.from_array(values, f"w{layer}"))
        nodes += [
            helper.make_node("MatMul", [names[layer], f"w{layer}"], [f"product{layer}"]),
            graph.thresholded_relu_node(f"product{layer}", names[layer + 1], threshold=0.0),
        ]
    x, y = (tensor(name, "float32", ["batch", width]) for name in "xy")
    model = make_model(nodes, [x], [y])
    model.graph.initializer.extend(weights)
    return graph.add_standard_forms(model)


def _rate(url: str, name: str, callers: int, x: Array, expected: Array) -> float:
    """Each caller sends one row, and waits for the answer before it sends the next."""

    def call(_: int) -> float:
        with triton.InferenceServerClient(
            url, channel_args=[("grpc.enable_http_proxy", 0)]
        ) as client:
            request = [triton.InferInput("x", x.shape, "FP32").set_data_from_numpy(x)]
            check_agreement([client.infer(name, request).as_numpy("y")], [expected], 1e-4)
            start, count = time.perf_counter(), 0
            while (elapsed := time.perf_counter() - start) < SECONDS:
                client.infer(name, request)
                count += 1
        return count / elapsed

    with ThreadPoolExecutor(callers) as pool:
        return sum(pool.map(call, range(callers)))


def _compare(width: int) -> Iterator[Result]:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        onnx.save(_perceptron(width), path := folder / "m.onnx")
        x = np.random.default_rng(1).standard_normal((1, width), np.float32)
        with opgraft.load(path, device="cpu") as model:
            expected = model.run({"x": x})["y"]
        if reason := write_repository(path, folder / "models", name="on").why_no_batching:
            raise opgraft.OpgraftError(f"the benchmark's model got no batching, because {reason}")
        write_repository(path, folder / "models", name="off", max_batch_size=0)
        served = local_triton.as_python_backend(folder / "models", folder / "served")
        url = stack.enter_context(local_triton.serving(served)).url
        for callers in CALLERS:
            rounds = [
                [_rate(url, name, callers, x, expected) for name in ("on", "off")]
                for _ in range(ROUNDS)
            ]
            on, off = (statistics.median(rates) for rates in zip(*rounds, strict=True))
            yield Result(
                f"{_LAYERS} layers of {width}, {callers} at once: dynamic batching against none",
                f"{on:.0f} requests/s",
                f"{off:.0f} requests/s",
                f"{statistics.median(a / b for a, b in rounds):.3g}× as many",
            )


def batching(_: Workload) -> Iterator[Result]:
    if reason := local_triton.why_unavailable():
        yield not_run("batching", reason)
        return
    for width in (256, 2048):
        yield from _compare(width)


CASES = [batching]
