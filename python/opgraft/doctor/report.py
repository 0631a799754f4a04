"""`opgraft doctor`: what is installed, what it can do, and the fix for each mismatch."""

import ctypes
import itertools
import os
import platform
import re
from collections.abc import Iterator
from dataclasses import dataclass

import onnx

from opgraft import _native
from opgraft.doctor import versions
from opgraft.doctor.versions import REBUILD, Check, cuda_major, outdated, package_version
from opgraft.engine import backend as backends
from opgraft.errors import FileError, OpgraftError, install_extra
from opgraft.operators.base.nodes import make_model, tensor
from opgraft.operators.thresholded_relu.record import thresholded_relu_model
from opgraft.runtime.loader import load
from opgraft.runtime.ort import session
from opgraft.support import files, gpu
from opgraft.support.libraries import import_ort, ort_library, reinstall_advice, tensorrt_library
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
# The packages of each further part, and how to install them.
_OPTIONAL = {
    "cuda-bindings": ({"cuda-bindings": "cuda.bindings.driver"}, "pip install cuda-bindings"),
    "PyTorch": ({"torch": "torch", "onnxscript": "onnxscript"}, install_extra("torch")),
    "Triton client": ({"tritonclient": "tritonclient.grpc"}, install_extra("triton")),
}
_FIRST_DRIVERS = {12: 525, 13: 580}  # for each major version of CUDA
_RTX_HERE = "TensorRT-RTX on this card"
_ORT = "ONNX Runtime"
_ONE_TENSORRT = "remove the other TensorRT from LD_LIBRARY_PATH, or install one version throughout"
_ONE_ORT = "pip uninstall -y onnxruntime onnxruntime-gpu, then install only the one that you want"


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
        return Check(name, "absent", detail="not built", fix=reinstall_advice(plugins=False))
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


def _missing_provider_library(device: str) -> str | None:
    needed = [] if device == "cpu" else ["libcudnn.so.9"]
    if device == "tensorrt":
        session.preload()
        needed.append(f"libnvinfer.so.{session.PROVIDER_TENSORRT_MAJOR}")
    for name in needed:
        try:
            ctypes.CDLL(name)
        except OSError:
            return f"install {name} and put its folder on LD_LIBRARY_PATH"
    return None


def _run_failure(model: onnx.ModelProto, device: str) -> str | None:
    try:
        with load(model, device=device) as loaded:
            answer = loaded.run({"x": [0.5, 2.0]})["y"].tolist()
    except OpgraftError as error:
        return str(error)
    return None if answer == [0.0, 2.0] else f"ThresholdedRelu gave {answer}"


def _provider(device: str, runtime_fix: str, library_fix: str) -> Check:
    name = f"ORT {device} provider"
    if failure := versions.damage(ort_library):
        return Check(name, "problem", detail=failure, fix=library_fix)
    # With a rank, because TensorRT's parser takes an input with no shape for a scalar.
    if not (failure := _run_failure(thresholded_relu_model(rank=1), device)):
        built = f"ran our library, built on the {_native.ORT_HEADERS_VERSION} headers"
        return Check(name, "ok", detail=built)
    # Our library is the cause only if ONNX Runtime can run one of its own operators.
    node = onnx.helper.make_node("ThresholdedRelu", ["x"], ["y"])
    plain = make_model([node], [tensor("x", "float32", ["n"])], [tensor("y", "float32", ["n"])])
    if not runtime_fix and _run_failure(plain, device):
        runtime_fix = _missing_provider_library(device) or _ONE_ORT
    return Check(name, "problem", detail=failure, fix=runtime_fix or library_fix)


def _onnxruntime(library_fix: str, try_gpu: bool) -> Iterator[Check]:
    cpu, cuda = package_version("onnxruntime"), package_version("onnxruntime-gpu")
    package = "onnxruntime-gpu" if cuda else "onnxruntime"
    try:
        ort = import_ort()
        available, version = ort.get_available_providers(), ort.__version__
    except (OpgraftError, AttributeError) as error:
        if cpu or cuda:
            broken = Check(_ORT, "problem", detail=str(error), fix=_ONE_ORT)
            yield outdated(_ORT, package, cuda or cpu) or broken
        else:
            yield Check(_ORT, "absent", detail="not installed", fix=install_extra("cpu"))
        return
    if cuda and (cpu or session.PROVIDERS["cuda"] not in available):
        clash = "onnxruntime and onnxruntime-gpu have overwritten each other's files"
        runtime = Check(_ORT, "problem", version, clash, _ONE_ORT)
    else:
        working = Check(_ORT, "ok", version, ", ".join(available))
        runtime = outdated(_ORT, package, version) or working
    yield runtime
    yield _provider("cpu", runtime.fix, library_fix)
    if try_gpu and session.PROVIDERS["cuda"] in available:
        yield _provider("cuda", runtime.fix, library_fix)
        if str(session.PROVIDER_TENSORRT_MAJOR) in versions.plugin_versions():
            yield _provider("tensorrt", runtime.fix, library_fix)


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
        path = versions.loaded_library(stem)
        version = versions.library_version(path) if path else None
        if version and not versions.same_release(version, tensorrt):
            detail = f"{path} is {version}, but the Python package is {tensorrt}"
            return Check("ONNX parser", "problem", version, detail, _ONE_TENSORRT)
    return Check("ONNX parser", "ok", version, str(path or ""))


def _plugins(tensorrt: Check) -> Check:
    name, majors = "TensorRT plugins", versions.plugin_versions()
    # Of several builds, the one for the installed TensorRT counts.
    built = majors.get((tensorrt.version or "").split(".")[0]) or ", ".join(majors.values())
    for major, autoload in itertools.product(majors, (False, True)):
        if failure := versions.damage(tensorrt_library, major=int(major), autoload=autoload):
            return Check(name, "problem", built, failure, REBUILD)
    if tensorrt.status != "ok":
        if built:
            return Check(name, "ok", built, "the libraries open; no TensorRT has tried them")
        return Check(name, "absent", detail="not built", fix=reinstall_advice(plugins=True))
    try:
        return Check(name, "ok", built, backends.get_backend("tensorrt").load_opgraft_plugins())
    except OpgraftError as error:
        return Check(name, "problem", built or None, str(error), reinstall_advice(plugins=True))


def _packages(name: str, modules: dict[str, str], install: str) -> Check:
    """`modules` maps each package to the module of it that opgraft imports."""
    installed = {package: package_version(package) for package in modules}
    version = next(iter(installed.values()))
    if missing := [package for package in installed if not installed[package]]:
        detail = f"{missing[0]} is missing" if version else "not installed"
        return Check(name, "absent", version, detail, install)
    for package, found in installed.items():
        if too_old := outdated(name, package, found):
            return too_old
    if failure := versions.import_failure(*modules.values()):
        fix = f"pip install --force-reinstall {' '.join(modules)}"
        return Check(name, "problem", version, failure, fix)
    return Check(name, "ok", version)


def _pins(path: files.PathLike, found: dict[str, Check]) -> Iterator[Check]:
    for key, wanted in read_pins(path).items():
        for name in PINNED[key]:
            version = found[name].version if name in found else None
            if version and versions.same_release(version, wanted):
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
    checks += _onnxruntime(cpu_kernels.fix or REBUILD, try_gpu)
    checks.append(tensorrt)
    if tensorrt.version:
        checks.append(_parser(tensorrt.version))
    rtx = _builder("rtx")
    checks += [_plugins(tensorrt), rtx]
    if rtx.status == "ok" and (reason := backends.get_backend("rtx").unsupported_card()):
        checks.append(Check(_RTX_HERE, "absent", detail=reason, fix=backends.REMEDIES["tensorrt"]))
    checks += [_packages(name, *parts) for name, parts in _OPTIONAL.items()]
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
