"""Stream capture and DLPack capsules, which no public call shows by themselves."""

import numpy as np
import pytest

from opgraft import OpgraftError, _native
from opgraft.runtime.cuda.driver import Device, Stream
from opgraft.runtime.cuda.memory import DeviceBlock
from tests.helpers import cases, models, rigs

X = np.random.default_rng(0).normal(1, 1, (520, 520)).astype(np.float32)

SHAPES = {"x": ((0, 1), (2, 8), X.shape)}

onnx_rig, double = rigs.fixture(rigs.CARDS[:1]), rigs.fixture(rigs.DOUBLES)


def test_the_capture_that_engines_use(onnx_rig):
    torch = pytest.importorskip("torch")
    device, x = Device(), onnx_rig.upload(X)
    y = torch.zeros_like(x)
    torch.cuda.synchronize()
    with device.current():
        stream, block = Stream(device), DeviceBlock(device, X.nbytes)
        with pytest.raises(OpgraftError, match="CAPTURE"):
            stream.capture(stream.synchronize)
        graph = stream.capture(lambda: stream.copy(block.address, x.data_ptr(), X.nbytes))
        stream.replay(graph)
        stream.copy(y.data_ptr(), block.address, X.nbytes)
        stream.synchronize()
    assert torch.equal(x, y)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("x", [X.round()[:2], X[:0]], ids=["full", "empty"])
def test_a_device_output_lives_as_long_as_its_dlpack_capsule(double, dtype, x):
    with double.load(models.relu(dtype=dtype), SHAPES) as model:
        y = model.run({"x": x}, device_outputs=True)["y"]
    assert y.__dlpack_device__() == (2, 0)
    address, shape, _, kind, owner = _native.from_dlpack(y.__dlpack__(stream=7, max_version=(1, 0)))
    assert (tuple(shape), kind) == (x.shape, (2, 8 * y.dtype.itemsize))
    del y
    exported = double.card.memory(address, x.size * kind[1] // 8).view(dtype).reshape(shape)
    cases.assert_same(exported, np.where(x > 1, x, 0).astype(dtype))
    del owner
    assert not double.card.blocks
