"""The builder's options, and how they map onto a TensorRT configuration."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opgraft.engine.backend import Backend
from opgraft.engine.profiles import Profile
from opgraft.errors import ArgumentError, FileError
from opgraft.support import files
from opgraft.support.numbers import whole_number


def _read_cache(config: Any, path: Path, use: Callable[[Any], bool]) -> Any:
    """Return the file's timings, once `use` has accepted them."""
    with files.explaining_write_errors(path):
        cache = config.create_timing_cache(path.read_bytes() if path.exists() else b"")
    if cache is None or not use(cache):
        raise FileError(
            f"{path} is not a timing cache for this TensorRT version and GPU; delete it or name "
            "another"
        )
    return cache


def attach_timing_cache(config: Any, path: Path) -> Any:
    """Give the configuration the cache, and return it. Writes are atomic, so this takes no lock."""
    return _read_cache(config, path, lambda cache: config.set_timing_cache(cache, False))


def save_timing_cache(config: Any, path: Path) -> None:
    """Merge this build's timings with what other builds have written meanwhile."""
    folder = files.real_path(path).parent
    with files.explaining_write_errors(path):
        folder.mkdir(parents=True, exist_ok=True)
    with files.locked(folder):
        merged = _read_cache(config, path, lambda c: c.combine(config.get_timing_cache(), False))
        files.write_bytes(path, memoryview(merged.serialize()))


_SIZE = re.compile(r"([0-9]{1,15}(?:\.[0-9]+)?) ?(?:([KMGT])(?:I?B)?|B)")


def read_workspace(size: int | str | None) -> int | None:
    """Read bytes, or a size such as "2G". Text with no unit is refused: trtexec means MiB by it."""
    if size is None:
        return None
    count: object = size
    if isinstance(size, str):
        if not (match := _SIZE.fullmatch(size.strip().upper())):
            raise ArgumentError(
                f"cannot read the workspace {size!r:.80}; give a size with its unit, such as 512M "
                "or 2G"
            )
        count = int(float(match[1]) * 1024 ** " KMGT".index(match[2] or " "))
    if (count := whole_number("workspace", count)) <= 0:
        raise ArgumentError(f"workspace must be a positive number of bytes, got {size}")
    return count


def read_level(level: int | None) -> int | None:
    whole = None if level is None else whole_number("optimization_level", level)
    if whole is not None and not 0 <= whole <= 5:
        raise ArgumentError(f"optimization_level must be from 0 to 5, got {level}")
    return whole


@dataclass
class Settings:
    workspace: int | None
    optimization_level: int | None
    tf32: bool
    hardware_compatible: bool
    version_compatible: bool
    layer_details: bool
    allow_standard: bool
    turing: bool = False  # TensorRT-RTX leaves that architecture out unless it is named
    capturable: bool = False  # TensorRT-RTX may allocate in mid-run unless it is told not to

    def apply(self, backend: Backend, config: Any, embedded_libraries: Sequence[str]) -> None:
        trt = backend.trt
        if self.workspace is not None:
            config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, self.workspace)
        if self.optimization_level is not None:
            config.builder_optimization_level = self.optimization_level
        (config.set_flag if self.tf32 else config.clear_flag)(trt.BuilderFlag.TF32)
        if self.layer_details:
            config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
        if self.turing:
            config.num_compute_capabilities = 1
            config.set_compute_capability(trt.ComputeCapability.SM75, 0)
        if self.capturable:
            config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
        # So that a run needs memory for its own shapes, and not for the profile's largest.
        config.set_preview_feature(trt.PreviewFeature.RUNTIME_ACTIVATION_RESIZE_10_10, True)
        # A TensorRT-RTX engine runs on every later GPU that it supports anyway.
        if self.hardware_compatible and backend.name == "tensorrt":
            config.hardware_compatibility_level = trt.HardwareCompatibilityLevel.AMPERE_PLUS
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
