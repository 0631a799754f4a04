"""`opgraft doctor`: what is installed, what it can do, and the fix for each mismatch."""

import contextlib
import os
import platform
import re
from collections.abc import Iterator
from dataclasses import dataclass

from opgraft import _native
from opgraft.doctor.onnxruntime import check_onnxruntime
from opgraft.doctor.versions import (
    REBUILD,
    Check,
    cuda_major,
    import_failure,
    library_version,
    load_failure,
    loaded_library,
    outdated,
    package_version,
    plugin_versions,
    same_release,
)
from opgraft.engine import backend as backends
from opgraft.errors import DependencyError, FileError, OpgraftError, install_extra
from opgraft.runtime.cuda.driver import import_driver
from opgraft.support import files, gpu
from opgraft.support.libraries import tensorrt_library
from opgraft.support.version import VERSION

# Each pin, and the checks of `opgraft doctor` whose version must equal it.
PINNED = {
    "TENSORRT_VERSION": ("TensorRT", "ONNX parser", "TensorRT plugins"),
    "TENSORRT_RTX_VERSION": ("TensorRT-RTX",),
    "ONNXRUNTIME_VERSION": ("ONNX Runtime",),
}
_REPLACE_TENSORRT = (
    "pip uninstall -y {0}-cu13 {0}-cu13-libs {0}-cu13-bindings && pip install {0}-cu12"
)
# Each package that is built for one CUDA version, and how to install its build for CUDA 12.
_FOR_CUDA_12 = {
    "cuda-bindings": 'pip install "cuda-bindings<13"',
    "onnxruntime-gpu": 'pip install "onnxruntime-gpu[cuda,cudnn]<1.27"',
    "tensorrt-cu13": _REPLACE_TENSORRT.format("tensorrt"),
    "tensorrt-rtx-cu13": _REPLACE_TENSORRT.format("tensorrt-rtx"),
    "torch": "reinstall torch and torchvision from PyTorch's own cu126 index",
}
_FIRST_DRIVERS = {12: 525, 13: 580}  # for each major version of CUDA
_RTX_HERE = "TensorRT-RTX on this card"


def read_pins(path: files.PathLike) -> dict[str, str]:
    """Return the pins that can be checked. Other names are the image build's own."""
    pins = {}
    for line in files.read_text(path, "pins file").splitlines():
        if not (setting := line.partition("#")[0].strip()):
            continue
        if not (found := re.fullmatch(r"(?:export\s+)?(\w+)\s*=\s*(['\"]?)([^'\"]*)\2", setting)):
            raise FileError(f"cannot read {setting[:80]!r} in {path}; write NAME=VERSION")
        if found[1] in PINNED:
            pins[found[1]] = found[3]
    if not pins:
        raise FileError(f"{path} sets none of {', '.join(PINNED)}; write one NAME=VERSION per line")
    return pins


@dataclass(frozen=True)
class Diagnosis:
    healthy: bool
    checks: list[Check]
    abilities: dict[str, bool]


def _cpu_kernels() -> Check:
    try:
        levels = f"{_native.cpu_level()} (of {', '.join(_native.cpu_levels())})"
    except OpgraftError as error:
        return Check("CPU kernels", "problem", detail=str(error), fix="unset OPGRAFT_CPU_LEVEL")
    return Check("CPU kernels", "ok", detail=levels)


def _driver() -> Check:
    if not (driver := gpu.driver()).gpus:
        return Check("NVIDIA driver", "absent", detail=driver.problem or "", fix=gpu.NO_GPU_REMEDY)
    cards = ", ".join(f"{card.name} (SM {card.capability})" for card in driver.gpus)
    return Check("NVIDIA driver", "ok", f"CUDA {driver.cuda_version}", cards)


def _too_new_for_driver(name: str, version: str | None, major: int, other_fix: str) -> Check | None:
    """A driver runs every minor version of its own major version of CUDA, and all older ones."""
    supported = gpu.driver().cuda_version
    if not supported or major <= int(supported.split(".")[0]):
        return None
    detail = f"it needs CUDA {major}, but the driver runs only CUDA {supported}"
    first = f" to {_FIRST_DRIVERS[major]} or later" if major in _FIRST_DRIVERS else ""
    fix = f"upgrade the driver{first}" + (f", or {other_fix}" if other_fix else "")
    return Check(name, "problem", version, detail, fix)


def _cuda_kernels() -> Check:
    name, built = "CUDA kernels", _native.CUDA_VERSION
    if not built:
        return Check(name, "absent", detail="not built", fix=f"set OPGRAFT_CUDA=ON and {REBUILD}")
    rebuild = f"use the nvcc of the driver's CUDA and {REBUILD}"
    too_new = _too_new_for_driver(name, built, int(built.split(".")[0]), rebuild)
    return too_new or Check(name, "ok", built, f"SM {_native.CUDA_ARCHITECTURES}")


def _packages_too_new_for_driver() -> dict[str, Check]:
    has_cuda_12 = (gpu.driver().cuda_version or "").startswith("12.")
    found = {}
    for package in (*_FOR_CUDA_12, "tensorrt-cu12", "tensorrt-rtx-cu12"):
        name, version = f"CUDA of {package}", package_version(package)
        other_fix = _FOR_CUDA_12.get(package, "") if has_cuda_12 else ""
        if check := _too_new_for_driver(name, version, cuda_major(package) or 0, other_fix):
            found[package.removesuffix("-cu12").removesuffix("-cu13")] = check
    return found


def _builder(name: str) -> Check:
    title = backends.TITLES[name]
    if not backends.is_installed(name):
        return Check(title, "absent", detail="not installed", fix=backends.REMEDIES[name])
    try:
        version = backends.get_backend(name).version
    except OpgraftError as error:
        package = "tensorrt-rtx-cu13" if name == "rtx" else "tensorrt-cu13"
        # It is installed, so a plain install would change nothing.
        fix = f"pip install --upgrade --force-reinstall {package}"
        return Check(title, "problem", detail=str(error), fix=fix)
    too_old = outdated(title, "tensorrt-rtx-cu13", version) if name == "rtx" else None
    return too_old or Check(title, "ok", version)


def _parser(tensorrt: str) -> Check:
    """A common failure: the loader finds a library of another TensorRT installation first."""
    for stem in ("libnvinfer", "libnvonnxparser"):
        path = loaded_library(stem)
        version = library_version(path) if path else None
        if version and not same_release(version, tensorrt):
            return Check(
                "ONNX parser",
                "problem",
                version,
                f"{path} is {version}, but the Python package is {tensorrt}",
                "remove the other TensorRT from LD_LIBRARY_PATH, or install one version throughout",
            )
    return Check("ONNX parser", "ok", version, str(path or ""))


def _plugin_damage(major: int, with_tensorrt: bool) -> str | None:
    """Say what is wrong with the two libraries that were built."""
    found = []
    for autoload in (False, True):
        with contextlib.suppress(DependencyError):
            found.append(tensorrt_library(major, autoload=autoload))
    if with_tensorrt and not found:
        return None  # loading them says which version is needed
    if len(found) < 2:
        return f"a plugin library that was built for TensorRT {major} has been removed"
    return next(filter(None, map(load_failure, found)), None)


def _plugins(tensorrt: Check) -> Check:
    name, versions = "TensorRT plugins", plugin_versions()
    # Of several builds, the one for the installed TensorRT counts.
    built = versions.get((tensorrt.version or "").split(".")[0]) or ", ".join(versions.values())
    damages = (_plugin_damage(int(major), tensorrt.status == "ok") for major in versions)
    if damage := next(filter(None, damages), None):
        return Check(name, "problem", built, damage, REBUILD)
    if tensorrt.status != "ok":
        if built:
            return Check(name, "ok", built, "the libraries open; no TensorRT has tried them")
        fix = f"install the TensorRT headers, set OPGRAFT_CUDA=ON and {REBUILD}"
        return Check(name, "absent", detail="not built", fix=fix)
    try:
        return Check(name, "ok", built, backends.get_backend("tensorrt").load_opgraft_plugins())
    except OpgraftError as error:
        fix = f"install the headers of TensorRT {tensorrt.version} and {REBUILD}"
        return Check(name, "problem", built or None, str(error), fix)


def _bindings() -> Check:
    name = "cuda-bindings"
    try:
        import_driver()
    except OpgraftError as error:
        return Check(
            name, "problem", detail=str(error), fix=f"pip install --force-reinstall {name}"
        )
    version = package_version(name)
    return outdated(name, name, version) or Check(name, "ok", version)


def _rtx_on_this_card(rtx: Check) -> Iterator[Check]:
    if rtx.status == "ok" and (reason := backends.get_backend("rtx").unsupported_card()):
        yield Check(_RTX_HERE, "absent", detail=reason, fix=backends.REMEDIES["tensorrt"])


def _extra(name: str, extra: str, modules: dict[str, str]) -> Check:
    """`modules` maps each package of an extra to the module of it that opgraft imports."""
    versions = {package: package_version(package) for package in modules}
    version = next(iter(versions.values()))
    if missing := [package for package in versions if not versions[package]]:
        detail = f"{missing[0]} is missing" if version else "not installed"
        return Check(name, "absent", version, detail, install_extra(extra))
    for package, found in versions.items():
        if too_old := outdated(name, package, found):
            return too_old
    if failure := import_failure(*modules.values()):
        fix = f"pip install --force-reinstall {' '.join(modules)}"
        return Check(name, "problem", version, failure, fix)
    return Check(name, "ok", version)


def _pins(path: files.PathLike, found: dict[str, Check]) -> Iterator[Check]:
    for key, wanted in read_pins(path).items():
        for name in PINNED[key]:
            version = found[name].version if name in found else None
            if version and same_release(version, wanted):
                yield Check(f"pin: {name}", "ok", wanted)
            else:
                fix = f"install {wanted}, or change {key} and rebuild the image"
                detail = f"{version or 'none'} is installed"
                yield Check(f"pin: {name}", "problem", wanted, detail, fix)


def diagnose(pins: files.PathLike | None = None) -> Diagnosis:
    """Check the installation, and compare it with the file that `pins` or OPGRAFT_PINS names."""
    tensorrt, cpu_kernels = _builder("tensorrt"), _cpu_kernels()
    too_new = _packages_too_new_for_driver()
    python = f"Python {platform.python_version()}, {platform.machine()}"
    checks = [Check("opgraft", "ok", VERSION, python), cpu_kernels, _driver(), _cuda_kernels()]
    checks += too_new.values()
    try_gpu = bool(gpu.driver().gpus) and "onnxruntime-gpu" not in too_new
    checks += check_onnxruntime(cpu_kernels.fix or REBUILD, try_gpu)
    checks.append(tensorrt)
    if tensorrt.version:
        checks.append(_parser(tensorrt.version))
    rtx = _builder("rtx")
    checks += [_plugins(tensorrt), rtx, *_rtx_on_this_card(rtx), _bindings()]
    checks += [
        _extra("PyTorch", "torch", {"torch": "torch", "onnxscript": "onnxscript"}),
        _extra("Triton client", "triton", {"tritonclient": "tritonclient.grpc"}),
    ]
    found = {check.name: check for check in checks}
    if pins := pins or os.environ.get("OPGRAFT_PINS"):
        checks += _pins(pins, found)

    def works(*names: str) -> bool:
        return all(name in found and found[name].status == "ok" for name in names)

    has_tensorrt = works("NVIDIA driver", "TensorRT") and "tensorrt" not in too_new
    rtx_runs = works("NVIDIA driver", "TensorRT-RTX") and "tensorrt-rtx" not in too_new
    has_bindings = works("cuda-bindings") and "cuda-bindings" not in too_new
    abilities = {
        "export from PyTorch": works("PyTorch", "ORT cpu provider"),
        "run ONNX on the CPU": works("ORT cpu provider"),
        "run ONNX on the GPU": works("ORT cuda provider"),
        "build TensorRT-RTX engines": works("TensorRT-RTX"),
        "build TensorRT engines with plugins": has_tensorrt
        and works("ONNX parser", "TensorRT plugins"),
        "run engines": has_bindings and (has_tensorrt or (rtx_runs and _RTX_HERE not in found)),
        "write Triton repositories": works("Triton client"),
    }
    return Diagnosis(all(check.status != "problem" for check in checks), checks, abilities)
