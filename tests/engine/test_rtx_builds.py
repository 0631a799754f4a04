"""The builder, on NVIDIA's real TensorRT-RTX, which needs no GPU."""

import hashlib
import json
import os
import shlex
import signal
from pathlib import Path

import numpy as np
import onnx
import pytest

import opgraft
from opgraft import ArgumentError, OpgraftError, graph
from tests.helpers import models

trt = pytest.importorskip("tensorrt_rtx")
no_gpu = pytest.mark.skipif(
    Path("/dev/nvidiactl").exists(), reason="this needs a machine with no GPU"
)


def build(model=None, shapes=models.RELU_SHAPES, **options):
    model = model or models.relu()
    return opgraft.build(model, "m.engine", shapes=shapes, backend="rtx", **options)


@pytest.mark.parametrize("preset", ["gluoncv", "mxnet", "torchvision", "detectron2", "mmdet"])
def test_every_preset_builds(preset):
    manifest = build(models.mask_target(preset=preset), models.MASK_SHAPES)
    assert [(n.op_type, n.implementation) for n in manifest.nodes] == [("MaskTarget", "standard")]
    assert manifest.outputs[0].shape == ["B", "N", 3, 4, 4]


@pytest.mark.parametrize("dtype", ["bool", "float16", "float32"])
def test_every_mask_type_builds(dtype):
    manifest = build(models.mask_target(mask_dtype=dtype, index_dtype="int32"), models.MASK_SHAPES)
    assert [tensor.dtype for tensor in manifest.inputs] == ["float32", dtype, "int32", "int32"]


@pytest.mark.parametrize(("dtype", "precision"), [("float16", "fp16"), ("bfloat16", "bf16")])
def test_a_model_of_any_rank_takes_the_profiles(dtype, precision):
    manifest = build(graph.thresholded_relu_model(dtype=dtype), {"x": (2, 3, 4)})
    assert (len(manifest.outputs[0].shape), manifest.precision) == (3, precision)


def test_the_manifest_describes_a_plain_plan(cli):
    result = cli("build", models.relu(), "-o", "out/m.engine", *models.RELU_FLAGS, "--backend=rtx")
    assert "standard form (TensorRT-RTX takes no plugins)" in result.out
    plan = Path("out/m.engine").read_bytes()
    manifest = json.loads(Path("out/m.engine.json").read_text())
    assert manifest["plan"] == {"sha256": hashlib.sha256(plan).hexdigest(), "bytes": len(plan)}
    source = hashlib.sha256(Path("m.onnx").read_bytes()).hexdigest()
    assert manifest["source"] == {"sha256": source, "path": "../m.onnx"}
    assert manifest["profiles"] == [{"x": {"min": [0, 1], "opt": [2, 8], "max": [4, 16]}}]
    assert manifest["versions"]["builder"] == manifest["versions"]["parser"] == trt.__version__
    assert "4x16" in cli("inspect", "out/m.engine").out

    Path("out/m.engine.json").unlink()
    facts = cli("inspect", "out/m.engine", "--json").json()
    assert (facts["kind"], facts["builder"]) == ("TensorRT-RTX engine", trt.__version__)


def test_every_option_builds():
    phases = []
    manifest = build(
        models.linear(),
        [{"x": ((1, 64), (1, 64), (2, 64))}, {"x": ((3, 64), (8, 64), (9, 64))}],
        workspace=1 << 28,
        optimization_level=0,
        tf32=False,
        hardware_compatible=True,
        progress=lambda *step: phases.append(step),
    )
    assert len(manifest.profiles) == 2 and not manifest.tf32 and phases


def test_an_operator_that_the_parser_takes_for_its_own_is_reported():
    with pytest.warns(opgraft.OpgraftWarning, match="built acme::Relu as the standard operator"):
        build(models.parse("(float[2] x) => (float[2] y) { y = acme.Relu(x) }"), None)


def test_dimensions_that_arrive_as_floats():
    shapes = {"x": ((1, 0.3 / 0.1), (np.float32(2), 16000 * 0.02), (np.int8(2), 4.48 / 0.01))}
    assert build(shapes=shapes).shape_profiles() == [{"x": ((1, 3), (2, 320), (2, 448))}]
    with pytest.raises(ArgumentError, match="dimension 1 of 'x' must be a whole number, got 320.5"):
        build(shapes={"x": (1, 320.5)})


@pytest.mark.parametrize("name", ["input:0", "a/b.c", "a b=c"])
def test_odd_input_names(cli, name):
    models.save(models.rename(graph.thresholded_relu_model(rank=1), "x", name))
    report = cli("build", "m.onnx", "-o", "e", f"--shape={name}=1:2:3", "--backend=rtx", "--json")
    assert report.json()["profiles"][0][name]["max"] == [3]


def oddly_named():
    return models.save(models.rename(graph.thresholded_relu_model(rank=1), "x", "it's a, b"))


@pytest.mark.parametrize("model", [models.mask_target, lambda: models.relu(rank=None), oddly_named])
def test_the_suggested_flags_work(cli, model):
    command = ["build", model(), "-o", "m.engine", "--backend=rtx"]
    refusal = cli(*command)
    refusal.fails("has no shape profile")
    assert cli(*command, *shlex.split(refusal.err.splitlines()[-1])).code == 0


def test_inputs_whose_values_decide_a_shape():
    model = models.parse("(float[1] x, int64[2] size) => (float[a, b] y) { y = Expand(x, size) }")
    manifest = build(model, {"size": ((1, 1), (2, 2), (3, 9))})
    assert [tensor.decides_shapes for tensor in manifest.inputs] == [False, True]


def test_external_data_is_found_from_any_folder():
    Path("deep").mkdir()
    onnx.save(models.linear(), "deep/m.onnx", save_as_external_data=True, location="w.bin")
    assert build("deep/m.onnx", {"x": (1, 64)}).plan.bytes > 2 * 64 * 64 * 4
    Path("deep/w.bin").unlink()
    with pytest.raises(OpgraftError, match="external data file deep/w.bin, which is missing"):
        build("deep/m.onnx", {"x": (1, 64)})


@pytest.mark.parametrize("operator", ["Det", "acme.Twirl"])
def test_an_unsupported_operator_is_named_and_not_called_a_missing_plugin(operator):
    model = models.parse(f"(float[2, 2] x) => (float y) {{ y = {operator}(x) }}")
    with pytest.raises(OpgraftError, match=f"node '{model.graph.node[0].name}'") as caught:
        build(model, None)
    assert "not support" in str(caught.value) and "not found" not in str(caught.value)


@no_gpu
def test_roi_align_says_that_it_needs_a_gpu():
    inputs = "float[1, 1, 8, 8] x, float[2, 4] boxes, int64[2] images"
    text = f"({inputs}) => (float[] y) {{ y = RoiAlign(x, boxes, images) }}"
    with pytest.raises(OpgraftError, match="RoiAlign. needs a GPU to build"):
        build(models.parse(text), None)


def test_a_profile_at_which_the_model_cannot_work():
    model = models.parse("(float[a] x, float[b] z) => (float[c] y) { y = Add(x, z) }")
    with pytest.raises(OpgraftError, match="could not build the engine.*min, opt and max"):
        build(model, {"x": (3,), "z": (4,)})
    assert not Path("m.engine").exists()


@pytest.mark.parametrize(
    ("arguments", "phrase", "code"),
    [
        (["--shape", "z=1x1"], "no input 'z'", 1),
        (["--shape", "x=9x1:5x1:2x1"], "minimum 9 is above the maximum 2", 2),
        (["--shape", "x=1x1x1"], "which 1x1x1:1x1x1:1x1x1 does not fit", 1),
        (["--shape", "x=1x320.5"], "320.5", 2),
        (["--shape", "x=1x1", "--workspace", "512"], "with its unit", 2),
        (["--shape", "x=1x1", "--plugin", "libx.so"], "plugin library libx.so does not exist", 1),
        (["--shape", "x=1x1", "--plugin", "m.onnx"], "is not a shared library", 1),
        (
            ["--shape", "x=1x1", "--plugin", np.random.mtrand.__file__],
            "takes no plugin libraries",
            1,
        ),
        (["--shape", "x=1x1", "--version-compatible"], "no version-compatible mode", 1),
        (["--shape", "x=1x1", "-o", "m.onnx"], "is also an input", 1),
    ],
)
def test_bad_arguments(cli, arguments, phrase, code):
    result = cli("build", models.relu(), "-o", "m.engine", "--backend=rtx", *arguments)
    result.fails(phrase, code=code)
    assert [path.name for path in Path().iterdir()] == ["m.onnx"]


def test_a_timing_cache_is_reported_as_unused():
    with pytest.warns(opgraft.OpgraftWarning, match="times nothing"):
        build(timing_cache="timings")
    assert not Path("timings").exists()


def test_ctrl_c_cancels_and_keeps_the_earlier_engine(request):
    # A test run that was started in the background inherits a SIGINT that is ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    build()
    before = Path("m.engine").read_bytes(), Path("m.engine.json").read_bytes()
    with pytest.raises(KeyboardInterrupt):
        build(models.linear(), {"x": (1, 64)}, progress=lambda *_: os.kill(os.getpid(), 2))
    assert (Path("m.engine").read_bytes(), Path("m.engine.json").read_bytes()) == before
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize("command", ["inspect", "verify"])
def test_damaged_engines(cli, command):
    build(models.linear(), {"x": (1, 64)})
    other = Path("m.engine.json").read_bytes()
    build()
    Path("m.engine.json").write_bytes(other)
    cli(command, "m.engine").fails("belongs to another plan")
    build()
    Path("m.engine").write_bytes(Path("m.engine").read_bytes()[:-9])
    cli(command, "m.engine").fails("truncated")
    Path("m.engine.json").unlink()
    cli(command, "m.engine").fails("truncated")
    Path("m.engine").write_text("words")
    cli(command, "m.engine").fails("is not a TensorRT engine")


@no_gpu
def test_running_says_that_there_is_no_gpu(cli):
    build()
    cli("verify", "m.engine").fails("running an engine needs a GPU", "on the CPU")
    cli("verify", "m.engine", "--device", "cpu").fails("is an engine, which needs a GPU")
