"""The engine runner, on the strict doubles."""

import gc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import opgraft
from opgraft import ArgumentError, OpgraftError
from tests.doubles import tensorrt
from tests.doubles.machine import plugin_library
from tests.helpers import cases, models

pytestmark = pytest.mark.usefixtures("machine")

X = np.arange(-3, 5, 0.5, dtype=np.float32).reshape(2, 8)
Y = np.where(X > 1, X, np.float32(0))


def engine(model=None, shapes=models.RELU_SHAPES, **options):
    opgraft.build(model or models.relu(), "m.engine", shapes=shapes, **options)
    return "m.engine"


def drop_manifest():
    Path("m.engine.json").unlink()


@pytest.mark.parametrize("manifest", [True, False])
@pytest.mark.parametrize("dtype", ["uint8", "bool", "float16", "float32"])
def test_mask_target_runs_after_a_restart(machine, dtype, manifest):
    path = engine(models.mask_target(mask_dtype=dtype), models.MASK_SHAPES)
    machine.restart()
    if not manifest:
        drop_manifest()
    with opgraft.load(path) as model:
        for sizes in ({}, {"rois": 0}, {"rois": 9, "size": (40, 40)}, {"batch": 1, "rois": 1}):
            inputs = cases.make_inputs(dtype=dtype, **sizes)
            outputs = model.run(inputs)
            pair = outputs["mask_targets"], outputs["mask_weights"]
            cases.assert_matches_reference(pair, inputs, num_classes=3, mask_size=4)


def test_buffers_are_reused_and_outputs_belong_to_the_caller(machine):
    with opgraft.load(engine()) as model:
        first = model.run({"x": X})["y"]
        before = machine.card.counts["alloc"], machine.card.counts["pinned"]
        for x in (X + 5, X[:1], X[:0], X):
            cases.assert_same(model.run({"x": x})["y"], np.where(x > 1, x, np.float32(0)))
        model.run({"x": X * 9})
        assert (machine.card.counts["alloc"], machine.card.counts["pinned"]) == before
    assert not machine.card.blocks
    cases.assert_same(first, Y)


def test_inputs_are_converted_and_made_dense():
    seen = []
    with opgraft.load(engine()) as model:
        for x in (np.asfortranarray(X), X.astype(">f4"), X.astype(np.float64), X.tolist()):
            cases.assert_same(model.run({"x": x}, on_conversion=seen.append)["y"], Y)
    assert [(c.given, c.used) for c in seen] == [("float64", "float32")] * 2


def test_the_nearest_fitting_profile_is_used(machine):
    profiles = [{"x": ((1, 8), (1, 8), (9, 8))}, {"x": ((2, 8), (30, 8), (64, 8))}]
    with opgraft.load(engine(shapes=profiles)) as model:
        for rows, profile in ((1, 0), (9, 1), (2, 0), (64, 1), (2, 0)):
            assert model.run({"x": np.full((rows, 8), 2)})["y"].sum() == rows * 16
            assert machine.card.profile_used == profile
        with pytest.raises(ArgumentError, match="outside every profile.*2x8 to 64x8, got 65x8"):
            model.run({"x": np.ones((65, 8))})


def test_dimensions_that_share_a_name_must_agree():
    inputs = cases.make_inputs() | {"matches": np.zeros((2, 4), int)}
    with opgraft.load(engine(models.mask_target(), models.MASK_SHAPES)) as model:
        with pytest.raises(ArgumentError, match="dimension 'N' is"):
            model.run(inputs)
    drop_manifest()
    with opgraft.load("m.engine") as model:
        with pytest.raises(OpgraftError, match="TensorRT refused these input shapes"):
            model.run(inputs)
        assert model.run(cases.make_inputs())["mask_targets"].shape == (2, 5, 3, 4, 4)


@pytest.mark.parametrize("device_outputs", [False, True])
def test_outputs_whose_shape_depends_on_the_data(device_outputs):
    model = models.parse("(float[a, b] x) => (int64[2, n] y) { y = NonZero(x) }")
    with opgraft.load(engine(model, {"x": ((1, 1), (2, 8), (9, 9))})) as loaded:
        for x in (np.eye(2), np.zeros((3, 3)), np.ones((9, 9)), np.eye(4)):
            y = loaded.run({"x": x}, device_outputs=device_outputs)["y"]
            cases.assert_same(y.numpy() if device_outputs else y, np.array(np.nonzero(x)))


def test_inputs_whose_values_decide_a_shape(machine):
    model = models.parse("(float[1] x, int64[2] size) => (float[a, b] y) { y = Expand(x, size) }")
    with pytest.raises(ArgumentError, match="values of input 'size' decide a shape"):
        engine(model, None)
    path = engine(models.save(model), {"size": ((1, 1), (2, 2), (3, 9))})
    with opgraft.load(path) as loaded:
        for size in ([2, 3], [3, 9]):
            assert loaded.run({"x": [7], "size": size})["y"].tolist() == [[7] * size[1]] * size[0]
        with pytest.raises(ArgumentError, match="outside every profile"):
            loaded.run({"x": [7], "size": [4, 1]})
        with pytest.raises(ArgumentError, match="pass it from the host"):
            loaded.run({"x": [7], "size": machine.upload(np.array([2, 3]))})
    assert opgraft.verify(path).passed


def test_new_values_of_a_shape_input_are_captured_again(machine):
    model = models.parse("(float[1] x, int64[2] size) => (float[a, b] y) { y = Expand(x, size) }")
    with opgraft.load(engine(model, {"size": ((1, 1), (2, 2), (3, 9))}), cuda_graph=True) as loaded:
        for value, size in enumerate(([2, 3], [2, 3], [3, 2])):
            y = loaded.run({"x": [value], "size": size})["y"]
            cases.assert_same(y, np.full(size, value, np.float32))
    assert (machine.card.counts["captures"], machine.card.counts["replays"]) == (2, 1)


def test_a_failed_capture_says_why_and_leaves_the_stream_usable():
    model = models.parse("""(float[2] x, bool flag) => (float[2] y) { y = If(flag) <
        then_branch = a() => (float[2] p) { p = Neg(x) },
        else_branch = b() => (float[2] q) { q = Abs(x) }> }""")
    with opgraft.load(engine(model, None), cuda_graph=True) as loaded:
        for _ in range(2):
            with pytest.raises(OpgraftError, match="cannot be captured.*waits.*not permitted"):
                loaded.run({"x": [1, 2], "flag": True})


def test_scalars():
    model = models.parse("(float x) => (float y) { y = Neg(x) }")
    with opgraft.load(engine(model, None)) as loaded:
        cases.assert_same(loaded.run({"x": 2})["y"], np.array(-2, np.float32))


@pytest.mark.parametrize("offset", [0, 4], ids=["aligned", "misaligned"])
def test_device_arrays_make_no_trip_to_the_host(machine, offset):
    x = machine.upload(X, offset)
    with opgraft.load(engine()) as model:
        first = model.run({"x": x}, device_outputs=True)["y"]
        second = model.run({"x": first}, device_outputs=True)["y"]
        model.run({"x": machine.upload(X * 9)}, device_outputs=True)
    assert machine.card.counts["to device"] == machine.card.counts["to host"] == 0
    cases.assert_same(first.numpy(), Y)
    cases.assert_same(second.numpy(), Y)
    del first, second
    assert len(machine.card.blocks) == 2  # the test's own two


def test_device_arrays_are_never_reinterpreted(machine):
    with opgraft.load(engine()) as model:
        with pytest.raises(ArgumentError, match="must be float32, got int32 on the GPU"):
            model.run({"x": machine.upload(X.astype(np.int32))})
        with pytest.raises(ArgumentError, match="not contiguous"):
            model.run({"x": machine.upload(X, strides=(4, 8))})


def test_sixteen_threads():
    def work(seed):
        x = np.random.default_rng(seed).normal(1, 1, (seed % 5, 1 + seed % 16)).astype(np.float32)
        cases.assert_same(model.run({"x": x})["y"], np.where(x > 1, x, np.float32(0)))

    with opgraft.load(engine()) as model, ThreadPoolExecutor(16) as pool:
        list(pool.map(work, range(400)))


def test_closing_and_dropping(machine):
    model = opgraft.load(engine())
    model.close()
    model.close()
    with pytest.raises(OpgraftError, match="closed"):
        model.run({"x": X})
    opgraft.load("m.engine").run({"x": X})
    gc.collect()
    assert not machine.card.blocks


@pytest.mark.parametrize("body", ["Cast<to = 7>(x)", "NonZero(x)"])
def test_a_full_gpu_is_an_error_and_the_model_lives_on(machine, body):
    model = models.parse(f"(float[a, b] x) => (int64[c, d] y) {{ y = {body} }}")
    with opgraft.load(engine(model, {"x": ((1, 1), (2, 8), (99, 99))})) as loaded:
        machine.card.capacity = 50_000
        with pytest.raises(OpgraftError, match="GPU is out of memory"):
            loaded.run({"x": np.ones((99, 99))})
        assert loaded.run({"x": np.ones((2, 8))})["y"].shape[0] == 2


def test_a_call_that_tensorrt_refuses_is_an_error(monkeypatch):
    def refuse(*_):
        raise RuntimeError("Error in set optimization profile async.")

    context = tensorrt.IExecutionContext
    with opgraft.load(engine(shapes=[{"x": (1, 1)}, {"x": (2, 8)}])) as model:
        for name, stand_in, phrase in [
            ("set_optimization_profile_async", refuse, "profile 1"),
            ("set_input_shape", lambda *_: False, "the shape .2, 8. of 'x'"),
            ("set_tensor_address", lambda *_: False, "the address of 'x'"),
            ("execute_async_v3", lambda *_: False, "to run"),
        ]:
            with monkeypatch.context() as patch, pytest.raises(OpgraftError, match=phrase):
                patch.setattr(context, name, stand_in)
                model.run({"x": X})
        cases.assert_same(model.run({"x": X})["y"], Y)


@pytest.mark.parametrize("manifest", [True, False])
@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"tensorrt_version": "11.1.0.106"}, "built with TensorRT 10.16.1.11, and 11.1.0.106 is"),
        ({"capability": "9.0"}, "another GPU.*Card 9.0"),
    ],
)
def test_an_engine_from_another_machine(machine, other, message, manifest):
    engine()
    machine.restart(**other)
    if not manifest:
        drop_manifest()
    with pytest.raises(OpgraftError, match=f"{message}.*rebuild it"):
        opgraft.load("m.engine")


@pytest.mark.parametrize("manifest", [True, False])
def test_compatible_engines_move_but_host_code_needs_consent(machine, manifest):
    engine(hardware_compatible=True, version_compatible=True)
    machine.restart("10.17.0.1", "9.0")
    if not manifest:
        drop_manifest()
    with pytest.raises(OpgraftError, match="holds host code.*`allow_host_code=True`"):
        opgraft.load("m.engine")
    with opgraft.load("m.engine", allow_host_code=True) as model:
        cases.assert_same(model.run({"x": X})["y"], Y)


@pytest.mark.parametrize("manifest", [True, False])
def test_a_truncated_engine(manifest):
    path = Path(engine())
    path.write_bytes(path.read_bytes()[:500])
    if not manifest:
        drop_manifest()
    with pytest.raises(OpgraftError, match="truncated: it has 500 of"):
        opgraft.load(path)


@pytest.mark.parametrize("manifest", [True, False])
def test_other_libraries_must_be_named_again(machine, manifest):
    model = models.parse("(float[2] x) => (float[2] y) { y = acme.Twirl(x) }")
    engine(model, None, plugins=[plugin_library("Twirl")])
    machine.restart()
    if not manifest:
        drop_manifest()
    with pytest.raises(OpgraftError, match="with `plugins`"):
        opgraft.load("m.engine")


def test_commands_on_an_engine(cli):
    engine(models.mask_target(), models.MASK_SHAPES)
    np.savez("in.npz", **cases.make_inputs(index="int32"))
    result = cli("run", "m.engine", "--inputs", "in.npz", "-o", "out.npz")
    assert "TensorRT plugin" in result.out and "converted matches from int32" in result.err
    assert np.load("out.npz")["mask_targets"].any()

    report = cli("verify", "m.engine", "--json").json()
    assert [case["label"] for case in report["cases"]] == ["min", "opt", "max"]
    assert report["cases"][2]["shapes"]["gt_masks"] == [2, 4, 40, 40]

    (timing,) = cli("bench", "m.engine", "--runs", 5, "--seconds", 0, "--json").json()["results"]
    assert timing["compute_ms"] > 0 and timing["copies_ms"] > 0

    drop_manifest()
    assert cli("inspect", "m.engine", "--json").json()["profiles"][0]["rois"]["max"] == [2, 9, 4]
    cli("verify", "m.engine").fails("name it with --onnx")
    assert cli("verify", "m.engine", "--onnx", "m.onnx").code == 0
    assert cli("bench", "m.engine", "--runs", 1, "--seconds", 0).code == 0


def test_verify_fails_an_engine_that_computes_something_else(cli):
    engine()
    models.relu(value=1e-2)
    cli("verify", "m.engine").fails("is not the model that m.engine was built from")
    drop_manifest()
    result = cli("verify", "m.engine", "--onnx", "m.onnx")
    assert result.code == 1 and "FAILED" in result.out
