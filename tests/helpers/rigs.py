"""Each way to run a model on a GPU, imaginary or real, with arrays to go with it."""

import numpy as np
import onnxruntime as ort
import pytest

import opgraft
from opgraft.engine.backend import MODULES, get_backend


def require_engines(backend):
    pytest.importorskip(MODULES[backend], exc_type=ImportError)
    if reason := get_backend(backend).unsupported_card():
        pytest.skip(reason)


def require_provider(name="CUDAExecutionProvider"):
    if name not in ort.get_available_providers():
        pytest.skip("onnxruntime-gpu is not installed")


class _Rig:
    card = None

    def __init__(self, backend):
        self.backend = backend

    def prepare(self, model, shapes):
        if not self.backend:
            return model
        opgraft.build(model, "m.engine", shapes=shapes, backend=self.backend, tf32=False)
        return "m.engine"

    def load(self, model, shapes=None, **options):
        return opgraft.load(self.prepare(model, shapes), **options)


class _Imaginary(_Rig):
    def __init__(self, request, backend):
        super().__init__(backend)
        machine = request.getfixturevalue("machine")
        if not backend:
            machine.install_cuda_provider()
        self.card, self.upload, self.download = machine.card, machine.upload, machine.view


class _Real(_Rig):
    def __init__(self, request, backend):
        super().__init__(backend)
        require_engines(backend) if backend else require_provider()
        self._torch = pytest.importorskip("torch")

    def upload(self, array, offset=0):
        """`offset` is in bytes, and misaligns the result."""
        padded = np.concatenate([np.zeros(offset // array.itemsize, array.dtype), array.ravel()])
        return self._torch.from_numpy(padded).cuda()[offset // array.itemsize :].view(array.shape)

    def download(self, array):
        return self._torch.from_dlpack(array).cpu().numpy()


DOUBLES = [
    pytest.param((_Imaginary, "tensorrt"), id="engine-double"),
    pytest.param((_Imaginary, None), id="ort-double"),
]
CARDS = [
    pytest.param((_Real, backend), id=name, marks=pytest.mark.gpu)
    for name, backend in [
        ("gpu-ort-cuda", None),
        ("gpu-engine-tensorrt", "tensorrt"),
        ("gpu-engine-rtx", "rtx"),
    ]
]


def fixture(rigs):
    @pytest.fixture(params=rigs)
    def make(request, workdir):
        kind, backend = request.param
        return kind(request, backend)

    return make
