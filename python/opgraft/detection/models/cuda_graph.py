"""A detector as one CUDA graph."""

import threading

import torch
from torch import Tensor, nn

from opgraft.errors import ArgumentError

_WARM_UPS = 3  # cuDNN chooses its kernels, and the constants reach the device


class Replay:
    """Call it with images of the captured shape. It returns what the detector does.

    The results are the caller's own. `copy=False` saves copying them, and returns the graph's
    tensors, which the next call overwrites.
    """

    def __init__(self, detector: nn.Module, images: Tensor) -> None:
        """`detector` is a copy that nothing else uses."""
        if not images.is_cuda:
            raise ArgumentError(
                f"a CUDA graph needs images on a GPU, and these are on {images.device}; pass "
                "images.cuda(), or call the detector itself"
            )
        # The graph holds addresses, so all of these must live as long as it does.
        with torch.inference_mode(False), torch.cuda.device(images.device):
            self._detector = detector.to(images.device)
            self._images = images.detach().clone(memory_format=torch.contiguous_format)
            if images.is_floating_point():  # uint8 frames have their channels last already
                self._images = self._images.to(torch.float32, memory_format=torch.channels_last)
            self._graph, self._done = torch.cuda.CUDAGraph(), torch.cuda.Event()
            self._outputs = self._record()
        self._lock = threading.Lock()

    def _record(self) -> dict[str, Tensor]:
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        tuning, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
        try:
            with torch.autocast("cuda", enabled=False):
                with torch.cuda.stream(stream):
                    for _ in range(_WARM_UPS):
                        self._detector(self._images)
                with torch.cuda.graph(self._graph, stream=stream):
                    outputs: dict[str, Tensor] = self._detector(self._images)
        finally:
            torch.backends.cudnn.benchmark = tuning
        self._done.record(stream)
        return outputs

    def __call__(self, images: Tensor, *, copy: bool = True) -> dict[str, Tensor]:
        shape = tuple(self._images.shape)
        floats = self._images.is_floating_point()
        if not (
            isinstance(images, Tensor)
            and images.shape == shape
            and (images.is_floating_point() if floats else images.dtype == torch.uint8)
        ):
            given = type(images).__name__
            if isinstance(images, Tensor):
                given = f"{images.dtype} {tuple(images.shape)}"
            raise ArgumentError(
                f"the graph was captured for {'floats' if floats else 'uint8'} of the shape "
                f"{shape}, got {given}; capture one for each shape"
            )
        with self._lock, torch.no_grad(), torch.cuda.device(self._images.device):
            self._done.wait()  # on the device: the last call may have been on another stream
            self._images.copy_(images)
            self._graph.replay()
            results = {n: t.clone() if copy else t for n, t in self._outputs.items()}
            self._done.record()
        return results
