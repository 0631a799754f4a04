"""What the NVIDIA driver reports, asked directly so that no GPU package is needed."""

import ctypes
import functools
from dataclasses import dataclass


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: str  # such as "8.6"


@dataclass(frozen=True)
class Driver:
    cuda_version: str | None = None  # the newest CUDA that the driver runs
    gpus: tuple[Gpu, ...] = ()
    problem: str | None = None  # why there are no GPUs


NO_GPU_REMEDY = "use a machine with an NVIDIA GPU and driver, and give containers `--gpus all`"

_CAPABILITY_ATTRIBUTES = (75, 76)


def _describe(library: ctypes.CDLL, ordinal: int) -> Gpu:
    device, name, digits = ctypes.c_int(), ctypes.create_string_buffer(256), []
    library.cuDeviceGet(ctypes.byref(device), ordinal)
    library.cuDeviceGetName(name, len(name), device)
    for attribute in _CAPABILITY_ATTRIBUTES:
        value = ctypes.c_int()
        library.cuDeviceGetAttribute(ctypes.byref(value), attribute, device)
        digits.append(str(value.value))
    return Gpu(name.value.decode(), ".".join(digits))


@functools.cache
def driver() -> Driver:
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return Driver(problem="the NVIDIA driver is not installed")
    number, count = ctypes.c_int(), ctypes.c_int()
    library.cuDriverGetVersion(ctypes.byref(number))
    version = f"{number.value // 1000}.{number.value % 1000 // 10}" if number.value else None
    status = library.cuInit(0) or library.cuDeviceGetCount(ctypes.byref(count))
    if status or not count.value:
        return Driver(version, problem=f"the NVIDIA driver sees no GPU (CUDA status {status})")
    return Driver(version, tuple(_describe(library, i) for i in range(count.value)))
