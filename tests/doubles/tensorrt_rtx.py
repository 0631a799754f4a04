"""TensorRT-RTX on the imaginary GPU: the double of TensorRT, and what RTX has besides."""

import enum as _enum
import json as _json

from tests.doubles import card as _card
from tests.doubles import tensorrt as _full
from tests.doubles.tensorrt import *  # noqa: F403

__version__ = "1.7.1.116"

BuilderFlag = _enum.Enum("BuilderFlag", "TF32 VERSION_COMPATIBLE REQUIRE_USER_ALLOCATION")
ComputeCapability = _enum.Enum("ComputeCapability", "SM75 SM86")
DynamicShapesKernelSpecializationStrategy = _enum.Enum(
    "DynamicShapesKernelSpecializationStrategy", "LAZY EAGER"
)


class IRuntimeCache(_card.Strict):
    def __init__(self):
        self._kernels = []

    def deserialize(self, blob):
        try:
            self._kernels = _json.loads(blob)
        except ValueError:
            return False
        return True

    def serialize(self):
        return _json.dumps(self._kernels).encode()


class IRuntimeConfig(_full.IRuntimeConfig):
    dynamic_shapes_kernel_specialization_strategy = DynamicShapesKernelSpecializationStrategy.LAZY
    _cache = None

    def create_runtime_cache(self):
        return IRuntimeCache()

    def set_runtime_cache(self, cache):
        self._cache = cache
        return True


class ICudaEngine(_full.ICudaEngine):
    def create_runtime_config(self):
        return self._adopt(IRuntimeConfig(self._logger))

    def create_execution_context(self, runtime_config):
        context = super().create_execution_context(runtime_config)
        self._card.check(context._needs_memory, "this engine needs user-managed memory")
        kernels = runtime_config._cache._kernels if runtime_config._cache else []
        if not kernels:
            self._card.counts["compilations"] += 1
            kernels.append("compiled")
        return context


class Runtime(_full.Runtime):
    _engine_class = ICudaEngine
