"""What `build` decides by itself: the builder, a detector's profile, and which warnings to show."""

import os
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest

import opgraft
from opgraft import OpgraftError, OpgraftWarning
from tests.doubles.machine import plugin_library
from tests.helpers import colour_detector, models

pytest.importorskip("tensorrt_rtx")

PLAIN = "(float[2] x) => (float[2] y) { y = Neg(x) }"
MENDING = "slower standard forms; run `OPGRAFT_CUDA=ON OPGRAFT_TENSORRT=ON pip install"


def build(model=None, **options):
    shapes = None if model else models.RELU_SHAPES
    return opgraft.build(model or models.relu(), "m.engine", **{"shapes": shapes} | options)


@pytest.mark.parametrize(
    ("uint8", "masks", "low", "high"),
    [
        (True, "crops", (1, 1, 1, 3), (1, 4096, 4096, 3)),
        (False, "binary", (1, 3, 1, 1), (1, 3, 4096, 4096)),
    ],
)
def test_a_detector_needs_no_shapes(cli, uint8, masks, low, high):
    path = colour_detector.save(masks=masks, uint8=uint8)
    report = cli("build", path, "-o", "m.engine", "--backend=rtx", "--json")
    (profile,) = report.json()["profiles"]
    assert (tuple(profile["images"]["min"]), tuple(profile["images"]["max"])) == (low, high)
    assert "warning" not in report.err


def test_the_default_profile_takes_upright_and_wide_images(machine):
    build(colour_detector.save())
    with opgraft.load("m.engine") as model:
        for height, width in [(4096, 60), (40, 4096)]:
            found = model.run({"images": colour_detector.scene(None, height, width)[None]})
            np.testing.assert_array_equal(found["boxes"][0, :2], colour_detector.confident_boxes())


def test_fixed_sizes_limits_and_given_shapes_beat_the_default(machine):
    def ends(path, **options):
        shapes = build(path, **options).shape_profiles()[0]["images"]
        return shapes.min, shapes.max

    assert ends(colour_detector.save(batch=2, size="40, w")) == ((2, 40, 1, 3), (2, 40, 4096, 3))
    assert ends(colour_detector.save(input=None)) == ((1, 1, 1, 3), (1, 4096, 4096, 3))
    assert ends("m.onnx", shapes={"images": (3, 8, 9, 3)}) == ((3, 8, 9, 3),) * 2
    sizes, rules = {"h": [["images", 1]], "w": [["images", 2]]}, [[">=", "h", 32], ["<=", "w", 900]]
    model = models.with_limits(onnx.load("m.onnx"), sizes, rules)
    assert ends(model) == ((1, 32, 1, 3), (1, 4096, 900, 3))


@pytest.mark.parametrize("kind", ["float", "uint8"])
def test_outputs_that_no_node_computes_build(kind):
    outputs = f"float[n] y, {kind}[n] x, float[n] y, float[2] w"
    text = f"({kind}[n] x) => ({outputs}) {{ y = Cast<to = 1>(x) }}"
    manifest = build(models.parse(text, w=np.float32([1, 2])), shapes="x=1:2:3", backend="rtx")
    assert [tensor.name for tensor in manifest.inputs] == ["x"]
    assert [(t.name, t.shape) for t in manifest.outputs] == [
        ("y", ["n"]),
        ("x_output", ["n"]),
        ("w", [2]),
    ]


def test_an_input_that_is_an_output_keeps_its_name_when_it_runs(machine):
    text = "(float[2] x) => (float[2] x_output, float[2] x) { x_output = Neg(x) }"
    build(models.save(models.parse(text)))
    with opgraft.load("m.engine") as model:
        results = model.run({"x": [1, 2]}, out={"x": (out := np.zeros(2, np.float32))})
    assert results["x"] is out and (out.tolist(), results["x_output"].tolist()) == (
        [1, 2],
        [-1, -2],
    )
    assert opgraft.verify("m.engine").passed


def test_without_plugins_the_builder_is_one_that_will_not_refuse(machine, monkeypatch):
    machine.plugins = None
    with pytest.warns(OpgraftWarning, match=MENDING):
        assert build().backend == "rtx"
    only_for_tensorrt = [{"version_compatible": True}, {"plugins": [plugin_library("Twirl")]}]
    for options in only_for_tensorrt:
        with pytest.warns(OpgraftWarning, match=MENDING):
            assert build(**options).backend == "tensorrt"
    with warnings.catch_warnings(action="error", category=OpgraftWarning):
        assert build(models.parse(PLAIN)).backend == "tensorrt"
        assert build(backend="rtx").backend == "rtx"
    for capability in ("9.0", "7.5"):
        machine.restart(capability=capability)
        with pytest.warns(OpgraftWarning, match=MENDING):
            manifest = build()
        assert (manifest.backend, manifest.nodes[0].implementation) == ("tensorrt", "standard")
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", None)
    machine.restart()
    with pytest.warns(OpgraftWarning, match=MENDING):
        assert build().backend == "tensorrt"


def test_a_tensorrt_that_is_too_old_is_passed_over(machine):
    machine.restart("10.8.0.43")
    assert build().backend == "rtx"


def test_tensorrts_warnings_are_shown_unless_they_are_harmless(machine):
    machine.card.builder_warnings = [
        "ModelImporter.cpp:1303: Make sure output labels has Int64 binding.",
        *["Detected subnormal FP16 values."] * 3,
    ]
    with pytest.warns(OpgraftWarning) as warned:
        build()
    assert [str(one.message) for one in warned] == ["TensorRT: Detected subnormal FP16 values"]


def test_on_turing_the_real_rtx_builds_for_that_card_or_says_why_not(machine):
    product = "({0}[4, 8] a, {0}[8, 8] b) => ({0}[4, 8] y) {{ y = MatMul(a, b) }}"
    build(models.parse(product.format("float16")), backend="rtx")
    machine.restart(capability="7.5")
    with pytest.raises(OpgraftError, match="another GPU, Ampere or later.*SM 7.5.*rebuild"):
        opgraft.load("m.engine")
    assert build(models.parse(product.format("float16")), backend="rtx").target.capability == "7.5"
    with pytest.raises(OpgraftError, match="FP32 GEMM is not supported.*--precision fp16"):
        build(models.parse(product.format("float")), backend="rtx")


def test_rtx_compiles_an_engine_once_and_eagerly(machine):
    machine.install_rtx()
    build(models.parse(PLAIN), backend="rtx")
    assert "REQUIRE_USER_ALLOCATION" in {flag.name for flag in machine.card.built[1]._flags}

    def compilations():
        with opgraft.load("m.engine", cuda_graph=True) as model:
            assert model.run({"x": [1, 2]})["y"].tolist() == [-1, -2]
        return machine.card.counts["compilations"]

    assert [compilations(), compilations()] == [1, 1]
    strategy = machine.card.runtime_config["dynamic_shapes_kernel_specialization_strategy"]
    assert strategy.name == "EAGER"
    (cache,) = Path(os.environ["XDG_CACHE_HOME"], "opgraft", "tensorrt-rtx").iterdir()
    cache.write_text("damaged")
    assert [compilations(), compilations()] == [2, 2]


def test_an_engine_takes_memory_for_the_shapes_that_it_runs(machine):
    build(shapes={"x": ((1, 1), (2, 8), (4096, 4096))})
    machine.card.capacity = 100_000
    with opgraft.load("m.engine") as model:
        for side in (2, 60, 9):
            assert model.run({"x": np.full((side, side), 2)})["y"].sum() == 2 * side**2
