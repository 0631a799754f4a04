"""What the NVIDIA driver reports about this machine."""

import functools
from dataclasses import dataclass

NO_GPU_REMEDY = "use a machine with an NVIDIA GPU and driver, and give containers `--gpus all`"


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: str  # such as "8.6"


@dataclass(frozen=True)
class Driver:
    cuda_version: str | None = None  # the newest CUDA that the driver runs
    gpus: tuple[Gpu, ...] = ()
    problem: str | None = None  # why there are no GPUs


@functools.cache
def driver() -> Driver:
    # Imported here because it takes time, and most work on a CPU never asks.
    import cuda.bindings.driver as cuda

    try:
        _, number = cuda.cuDriverGetVersion()
    except RuntimeError:
        return Driver(problem="the NVIDIA driver is not installed")
    version = f"{number // 1000}.{number % 1000 // 10}" if number else None
    (status,) = cuda.cuInit(0)
    if status or not (count := cuda.cuDeviceGetCount()[1]):
        return Driver(version, problem=f"the NVIDIA driver sees no GPU ({status.name})")

    def describe(ordinal: int) -> Gpu:
        _, device = cuda.cuDeviceGet(ordinal)
        _, name = cuda.cuDeviceGetName(256, device)
        kinds, ask = cuda.CUdevice_attribute, cuda.cuDeviceGetAttribute
        _, major = ask(kinds.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
        _, minor = ask(kinds.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
        return Gpu(name.partition(b"\0")[0].decode(), f"{major}.{minor}")

    return Driver(version, tuple(map(describe, range(count))))
