"""Our plugin libraries in NVIDIA's real registry and parser, each in a process of its own."""

import re

import pytest

import opgraft
from opgraft import _native, graph
from tests.helpers import models, native, packages
from tests.helpers.processes import python

MAJOR = _native.TENSORRT_HEADERS_VERSION.partition(".")[0]

CREATE_BOTH = """
import numpy as np
fields = {"MaskTarget": ("num_classes", np.int32, "INT32"),
          "ThresholdedReluEx": ("threshold", np.float32, "FLOAT32")}
for op, (name, dtype, kind) in fields.items():
    creator = trt.get_plugin_registry().get_creator(op, "1", "opgraft")
    value = np.array([3], dtype)
    given = [trt.PluginField(name, value, getattr(trt.PluginFieldType, kind))]
    plugin = creator.create_plugin(op, trt.PluginFieldCollection(given), trt.TensorRTPhase.RUNTIME)
    print(plugin.get_capability_interface(trt.PluginCapabilityType.CORE).plugin_name)
"""
PREAMBLE = """
import ctypes, sys
import tensorrt_lean as trt
import opgraft
from opgraft.engine.backend import Backend
backend = Backend("tensorrt", trt)
"""


@pytest.fixture(autouse=True)
def plugins():
    native.require_plugins()


def lean(matching=True):
    versions = [v for v in packages.TENSORRT_VERSIONS if v.startswith(f"{MAJOR}.") == matching]
    return packages.tensorrt(versions[0])


@pytest.mark.parametrize(
    "loading",
    [
        "assert trt.get_plugin_registry().load_library(opgraft.tensorrt_library())",
        "[backend.load_opgraft_plugins() for _ in range(2)]",
        "[backend.load_library(opgraft.tensorrt_library()) for _ in range(2)]",
        "ctypes.CDLL(opgraft.tensorrt_library(autoload=True)); backend.load_opgraft_plugins()",
        "backend.load_opgraft_plugins(); ctypes.CDLL(opgraft.tensorrt_library(autoload=True))",
    ],
    ids=["bare", "twice", "by path twice", "autoload first", "autoload second"],
)
def test_the_registry_finds_and_creates_both_plugins(loading):
    result = python(PREAMBLE + loading + CREATE_BOTH, env=lean())
    assert result.out.split()[-2:] == ["MaskTarget", "ThresholdedReluEx"]
    assert "opgraft" not in result.err


def test_another_major_version_is_told_how_to_get_its_library():
    result = python(PREAMBLE + "opgraft.tensorrt_library()", env=lean(False), check=False)
    assert "is missing: opgraft was built with the plugins for TensorRT" in result.err


@pytest.mark.parametrize("autoload", [False, True])
def test_the_wrong_library_refuses_without_a_crash(autoload):
    script = f"""
try:
    backend.load_library({opgraft.tensorrt_library(int(MAJOR), autoload=autoload)!r})
except opgraft.OpgraftError:
    pass
assert not trt.get_plugin_registry().get_creator("MaskTarget", "1", "opgraft")
"""
    result = python(PREAMBLE + script, env=lean(False))
    assert f"is for TensorRT {MAJOR}" in result.err


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (
            lambda: graph.mask_target_model(
                mask_dtype="float32", num_classes=7, mask_size=(5, 9), preset="mmdet", binarize=0.25
            ),
            "num_classes=7 mask_size=5,9 sample_ratio=0 first_class=0 aligned=1 clip=1 binarize=1 "
            "binarize_threshold=0.25",
        ),
        (
            lambda: graph.thresholded_relu_model(threshold=0.5, value=-3, rank=1),
            "threshold=0.5 value=-3",
        ),
        (
            lambda: graph.paste_masks_model(preset="detectron2", binarize=0.25),
            "whole_pixels=0 output_type=9 binarize_threshold=0.25",
        ),
    ],
    ids=["MaskTarget", "ThresholdedReluEx", "PasteMasks"],
)
def test_the_parser_hands_over_the_nodes_fields(workdir, model, expected):
    pytest.importorskip("tensorrt_rtx")
    # TensorRT-RTX aborts once it has made a plugin, so this leaves as soon as one is logged.
    script = """
        import os, sys
        import tensorrt_rtx as trt

        class Logger(trt.ILogger):
            def log(self, severity, message):
                if message.startswith("opgraft "):
                    print(message, flush=True)
                    os._exit(0)

        logger = Logger()
        builder = trt.Builder(logger)
        assert trt.get_plugin_registry().load_library(sys.argv[1])
        network = builder.create_network()
        trt.OnnxParser(network, logger).parse_from_file(sys.argv[2])
    """
    result = python(script, opgraft.tensorrt_library(int(MAJOR)), models.save(model()))
    assert set(re.findall(r"\w+=\S+", result.out)) == {"format_version=1", *expected.split()}
