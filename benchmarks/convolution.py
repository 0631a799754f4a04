"""The Winograd kernel against ONNX Runtime's own Conv, on layers of a Mask R-CNN."""

import os
from collections.abc import Iterator
from functools import partial
from unittest import mock

import numpy as np
import onnx
from onnx import numpy_helper

import opgraft
from benchmarks.measuring import Result, Workload, check_agreement, faster, race
from opgraft.onnx_model.passes.cpu import SWITCH
from opgraft.runtime.model import Model

_LAYERS = {
    "the finest level of the pyramid": (1, 256, 200, 272),
    "the mask head": (100, 256, 14, 14),
    "the backbone's first stage": (1, 64, 200, 272),
    "its last stage": (1, 512, 25, 34),
}


def _layer(channels: int, rng: np.random.Generator) -> onnx.ModelProto:
    model = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["": 18]>
    layer (float[b, {channels}, h, w] x) => (float[b, {channels}, h, w] y) {{
        sums = Conv<pads = [1, 1, 1, 1]>(x, weights)
        y = Relu(sums)
    }}""")
    weights = rng.normal(0, (9 * channels) ** -0.5, (channels, channels, 3, 3))
    model.graph.initializer.append(numpy_helper.from_array(weights.astype("f4"), "weights"))
    return model


def _loaded(model: onnx.ModelProto, switch: str, threads: int) -> Model:
    with mock.patch.dict(os.environ, {SWITCH: switch}):
        return opgraft.load(model, device="cpu", threads=threads)


def layers(work: Workload) -> Iterator[Result]:
    rng = np.random.default_rng(0)
    for name, shape in _LAYERS.items():
        model, feed = _layer(shape[1], rng), {"x": rng.standard_normal(shape, np.float32)}
        with _loaded(model, "1", work.threads) as ours, _loaded(model, "0", work.threads) as peer:
            check_agreement([ours.run(feed)["y"]], [peer.run(feed)["y"]], 3e-5)
            times = race(partial(ours.run, feed), partial(peer.run, feed), seconds=0.5)
        yield faster(f"Conv and Relu on {'×'.join(map(str, shape))}, {name}", times)


CASES = (layers,)
