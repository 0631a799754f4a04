"""What only a real card can show: other libraries' arrays and streams, and real captures."""

import os

import numpy as np
import pytest

import opgraft
from opgraft import ArgumentError, OpgraftError
from tests.helpers import cases, models, rigs

torch = pytest.importorskip("torch")

X = np.random.default_rng(0).normal(1, 1, (520, 520)).astype(np.float32)
Y = np.where(X > 1, X, np.float32(0))
SHAPES = {"x": X.shape}
A_FIFTH_OF_A_SECOND = 400_000_000  # in clock cycles

rig, onnx_rig = rigs.fixture(rigs.CARDS), rigs.fixture(rigs.CARDS[:1])


@pytest.mark.parametrize("named", [False, True])
def test_a_slow_producer_is_waited_for_and_another_stream_is_not(rig, named):
    source, x = rig.upload(X), rig.upload(X * 0)
    producer, other = torch.cuda.Stream(), torch.cuda.Stream()
    with rig.load(models.relu(), SHAPES) as model:
        model.run({"x": x})
        torch.cuda._sleep(1)  # loading a kernel waits for the device
        torch.cuda.synchronize()
        with torch.cuda.stream(other):
            torch.cuda._sleep(10 * A_FIFTH_OF_A_SECOND)
        with torch.cuda.stream(producer):
            torch.cuda._sleep(A_FIFTH_OF_A_SECOND)
            x.copy_(source)
        with torch.cuda.stream(None if named else producer):
            y = model.run({"x": x}, stream=producer if named else None)["y"]
        assert not other.query()
    cases.assert_same(y, Y)


def test_cupy(rig):
    cupy = pytest.importorskip("cupy")
    with rig.load(models.relu(), SHAPES) as model, cupy.cuda.Stream(non_blocking=True) as stream:
        for named in (None, stream):
            y = model.run({"x": cupy.asarray(X)}, device_outputs=True, stream=named)["y"]
            for wrapped in (cupy.from_dlpack(y), cupy.asarray(y)):
                assert wrapped.data.ptr == torch.as_tensor(y, device="cuda").data_ptr()
                cases.assert_same(wrapped.get(), Y)


def test_tensors_that_cannot_be_read_in_place(rig):
    with rig.load(models.relu(), SHAPES) as model:
        x = rig.upload(X)
        for bad, message in [
            (x.T, "not contiguous"),
            (x.double(), "must be float32, got float64"),
            (x.clone().requires_grad_(), "cannot use input 'x'.*detach"),
        ]:
            with pytest.raises(ArgumentError, match=message):
                model.run({"x": bad})
        cases.assert_same(model.run({"x": x.cpu().pin_memory()})["y"], Y)


def test_bfloat16(onnx_rig):
    x = torch.from_numpy(X).cuda().bfloat16()
    with onnx_rig.load(models.relu(dtype="bfloat16")) as model:
        y = model.run({"x": x}, device_outputs=True)["y"]
        cases.assert_same(model.run({"x": y.numpy()})["y"], y.numpy())
    assert torch.equal(torch.from_dlpack(y), torch.nn.functional.threshold(x, 1, 0))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_can_read_a_pinned_result(rig):
    with rig.load(models.relu(), SHAPES) as model:
        y = model.run({"x": X})["y"]
        if not (child := os.fork()):
            os._exit(int(not np.array_equal(y, Y)))
        assert os.waitpid(child, 0)[1] == 0
        del y
        cases.assert_same(model.run({"x": X * 0 + 2})["y"], X * 0 + 2)


@pytest.mark.parametrize(
    "body",
    [
        "y = Identity(x)",
        "s = Shape(x) y = Reshape(x, s)",
        "a = Relu(x) b = Neg(x) c = Concat<axis = 0>(a, x, b) y = ReduceMax<keepdims = 0>(c)",
        "h = Constant<value_ints = [1]>() e = Constant<value_ints = [99]>() a = Slice(x, h, e)"
        " y = Concat<axis = 0>(x, a, x)",
        "t = Transpose(x) a = MatMul(x, t) y = Softmax(a)",
        "s = Shape(x) f = Cast<to = 1>(s) n = ReduceProd<keepdims = 0>(f) y = Mul(x, n)",
        "s = Shape(x) y = Cast<to = 1>(s)",
        "k = Constant<value_ints = [2]>() y, i = TopK(x, k)",
        "i = ArgMax<axis = 1, keepdims = 0>(x) j = Constant<value_int = 1>() k = Gather(i, j)"
        " z = Constant<value_int = -1>() r = Range(z, k, j) y = Cast<to = 1>(r)",
    ],
)
def test_a_replay_is_never_stale(onnx_rig, body):
    """Whether a graph that computes with sizes can be captured depends on the version."""
    proto = models.parse(f"(float[a, b] x) => (float y) {{ {body} }}")
    proto.graph.output[0].type.tensor_type.ClearField("shape")
    given = [X[i : i + 2 + i % 2, :8] for i in range(8)]
    with onnx_rig.load(proto) as plain:
        expected = [plain.run({"x": x})["y"] for x in given]
    try:
        with onnx_rig.load(proto, cuda_graph=True) as model:
            actual = [model.run({"x": x})["y"] for x in given]
    except OpgraftError as error:
        if "cannot be captured" in str(error) and any(op in body for op in ("Shape", "Constant")):
            pytest.skip(f"this ONNX Runtime computes a part of it on the host: {error}")
        raise
    for a, b in zip(actual, expected, strict=True):
        cases.assert_same(a, b)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_detector_is_one_cuda_graph(onnx_rig, precision):
    """ONNX Runtime refuses to capture a graph that has a copy between the host and the GPU."""
    detectors = pytest.importorskip("tests.helpers.detectors")
    images = detectors.photos(3, 60, 80)
    opgraft.export(detectors.tiny(), (images[:1],), "m.onnx", precision=precision, verify=False)
    with onnx_rig.load("m.onnx") as plain, onnx_rig.load("m.onnx", cuda_graph=True) as captured:
        for image in images.numpy():
            expected, actual = (model.run({"images": image[None]}) for model in (plain, captured))
            assert actual["counts"] == expected["counts"] > 0
            np.testing.assert_allclose(
                np.sort(actual["scores"]), np.sort(expected["scores"]), atol=0.01
            )
