"""pycuda's arrays, streams and contexts, on the doubles and on a card."""

import contextlib
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import opgraft
from tests.doubles import pycuda as double
from tests.helpers import cases, models, rigs
from tests.helpers.processes import ROOT, run

X = np.random.default_rng(0).normal(1, 1, (520, 520)).astype(np.float32)
SHAPES = {"x": ((0, 1), X.shape, X.shape)}
RECIPE = ROOT / "export" / "pycuda_engine.py"
SLOW_COPY = """
__global__ void slow_copy(float* to, const float* from, int count) {
  for (long long start = clock64(); clock64() - start < 400000000;) {}
  for (int i = threadIdx.x; i < count; i += blockDim.x) to[i] = from[i];
}"""

on_a_card = [
    pytest.param(*card.values, id=card.id.replace("gpu", "gpu-pycuda"), marks=card.marks)
    for card in rigs.CARDS
]
rig, imaginary = rigs.fixture(rigs.DOUBLES + on_a_card), rigs.fixture(rigs.DOUBLES)


def relu(x):
    return np.where(x > 1, x, np.float32(0))


@contextlib.contextmanager
def real_context(primary):
    driver = pytest.importorskip("pycuda.driver")
    pytest.importorskip("pycuda.gpuarray")
    driver.init()
    device = driver.Device(0)
    if primary:
        (context := device.retain_primary_context()).push()
    else:
        context = device.make_context()
    try:
        yield sys.modules["pycuda"]
    finally:
        context.pop()


@pytest.fixture(params=[True, False], ids=["autoprimaryctx", "autoinit"])
def primary(request):
    return request.param


@pytest.fixture
def pycuda(rig, primary, monkeypatch):
    with double._installed(monkeypatch, primary) if rig.card else real_context(primary) as package:
        yield package


def write_slowly(rig, pycuda, target, stream):
    if rig.card:
        return target.set_async(X, stream)
    kernel = (
        pytest.importorskip("pycuda.compiler").SourceModule(SLOW_COPY).get_function("slow_copy")
    )
    source = pycuda.gpuarray.to_gpu(X)
    kernel(target, source, np.int32(X.size), block=(1024, 1, 1), stream=stream)
    return kernel, source


def test_arrays_go_in_and_out_without_a_copy(rig, pycuda):
    x, out = pycuda.gpuarray.to_gpu(X), pycuda.gpuarray.to_gpu(X * 0)
    with rig.load(models.relu(), SHAPES) as model:
        assert model.run({"x": x}, out={"y": out})["y"] is out
        if rig.card:
            assert not any(rig.card.counts[kind] for kind in ("to device", "to host", "on device"))
        y = model.run({"x": x}, device_outputs=True)["y"]
        empty = model.run({"x": pycuda.gpuarray.to_gpu(X[:0])}, device_outputs=True)["y"]
    wrapped = y.to_pycuda()
    assert wrapped.ptr == y.__cuda_array_interface__["data"][0]
    del y, model  # the wrapper keeps the memory
    cases.assert_same(out.get(), relu(X))
    cases.assert_same(wrapped.get(), relu(X))
    cases.assert_same(empty.to_pycuda().get(), X[:0])


@pytest.mark.parametrize("named", ["its stream", "another stream", None])
def test_a_kernel_that_still_writes_the_input_is_waited_for(rig, pycuda, primary, named):
    if primary and named == "another stream":
        pytest.skip("in our own context, `stream` is trusted")
    x, stream = pycuda.gpuarray.to_gpu(X * 0), pycuda.driver.Stream()
    given = {"its stream": stream, "another stream": pycuda.driver.Stream()}.get(named)
    with rig.load(models.relu(), SHAPES) as model:
        model.run({"x": x})
        running = write_slowly(rig, pycuda, x, stream)
        cases.assert_same(model.run({"x": x}, stream=given)["y"], relu(X))
    del running


def test_a_dropped_result_is_not_reused_while_another_context_reads_it(imaginary, monkeypatch):
    seen = []
    with double._installed(monkeypatch, False), imaginary.load(models.relu(), SHAPES) as model:
        memory = imaginary.download(model.run({"x": X}, device_outputs=True)["y"])
        imaginary.card.enqueue(double.Stream().handle, lambda: seen.append(memory.copy()))
        model.run({"x": X + 5}, device_outputs=True)
    cases.assert_same(seen[0], relu(X))


def check_recipe(run_script):
    opgraft.build(models.mask_target(), "m.engine", shapes=models.MASK_SHAPES, backend="tensorrt")
    np.savez("in.npz", **(inputs := cases.make_inputs()))
    run_script("m.engine", "in.npz", "out.npz")
    outputs = [np.load("out.npz")[name] for name in ("mask_targets", "mask_weights")]
    cases.assert_matches_reference(outputs, inputs, num_classes=3, mask_size=4)


def test_the_recipe_needs_only_the_plugin_library(machine, monkeypatch):
    def run_script(*arguments):
        machine.restart()
        monkeypatch.setattr(opgraft, "tensorrt_library", lambda: machine.plugins)
        monkeypatch.setattr(opgraft, "load", None)
        monkeypatch.setattr(sys, "argv", ["recipe", *arguments])
        with double._installed(monkeypatch, True):
            runpy.run_path(str(RECIPE), run_name="__main__")

    check_recipe(run_script)
    before = Path("in.npz").read_bytes()
    with pytest.raises(SystemExit, match="in.npz exists"):
        run_script("m.engine", "in.npz", "in.npz")
    assert Path("in.npz").read_bytes() == before


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [pytest.param("tensorrt", id="gpu-pycuda")])
def test_the_recipe_on_a_card(backend):
    rigs.require_engines(backend)
    pytest.importorskip("pycuda.driver")
    check_recipe(lambda *arguments: run(sys.executable, RECIPE, *arguments))
