"""The builder's options, and how they map onto a TensorRT configuration."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from opgraft.engine.backend import Backend
from opgraft.engine.profiles import Profile
from opgraft.errors import ArgumentError
from opgraft.ops.numbers import whole_number


@dataclass(frozen=True)
class Settings:
    workspace: int | None
    optimization_level: int | None
    tf32: bool
    hardware_compatible: bool
    version_compatible: bool

    def __post_init__(self) -> None:
        if self.workspace is not None and whole_number("workspace", self.workspace) <= 0:
            raise ArgumentError(
                f"workspace must be a positive number of bytes, got {self.workspace}"
            )
        level = self.optimization_level
        if level is not None and not 0 <= whole_number("optimization_level", level) <= 5:
            raise ArgumentError(f"optimization_level must be from 0 to 5, got {level}")

    def apply(self, backend: Backend, config: Any, embedded_libraries: Sequence[str]) -> None:
        trt = backend.trt
        if self.workspace is not None:
            config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, round(self.workspace))
        if self.optimization_level is not None:
            config.builder_optimization_level = round(self.optimization_level)
        (config.set_flag if self.tf32 else config.clear_flag)(trt.BuilderFlag.TF32)
        # A TensorRT-RTX engine runs on every GPU that it supports anyway.
        if self.hardware_compatible and backend.name == "tensorrt":
            config.hardware_compatibility_level = trt.HardwareCompatibilityLevel.AMPERE_PLUS
        if self.version_compatible and backend.name == "rtx":
            raise ArgumentError(
                "TensorRT-RTX has no version-compatible mode; it needs --backend tensorrt"
            )
        if self.version_compatible:
            config.set_flag(trt.BuilderFlag.VERSION_COMPATIBLE)
            # Such an engine runs on its own embedded runtime, which has no other source of plugins.
            if embedded_libraries:
                config.plugins_to_serialize = list(embedded_libraries)


def add_profile(builder: Any, config: Any, profile: Profile, value_inputs: Sequence[str]) -> None:
    native = builder.create_optimization_profile()
    for name, shapes in profile.items():
        try:
            (native.set_shape_input if name in value_inputs else native.set_shape)(name, *shapes)
        except (ValueError, RuntimeError) as error:
            raise ArgumentError(
                f"TensorRT refused the range {shapes} of {name!r}: {error}"
            ) from error
    if config.add_optimization_profile(native) < 0:
        raise ArgumentError("TensorRT refused a shape profile; check its ranges against the model")
