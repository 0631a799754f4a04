"""`opgraft doctor`: what is installed, what it can do, and the fix for each mismatch."""

import ctypes
import os
import platform
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import opgraft
from opgraft import _native, files, gpu
from opgraft.deploy.installed import library_version, loaded_library, package_version, same_release
from opgraft.deploy.pins import PINNED, read_pins
from opgraft.engine import backend as backends
from opgraft.errors import OpgraftError, install_extra
from opgraft.runtime.driver import import_driver
from opgraft.runtime.ort_session import PROVIDER_TENSORRT_MAJOR, PROVIDERS, import_ort

_REINSTALL_ORT = (
    "pip uninstall -y onnxruntime onnxruntime-gpu, then install only the one that you want"
)
_REBUILD = "reinstall opgraft with `pip install --force-reinstall --no-deps .`"
_RTX_HERE = "TensorRT-RTX on this card"


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["ok", "absent", "problem"]  # absent parts are optional
    version: str | None = None
    detail: str = ""
    fix: str = ""


@dataclass(frozen=True)
class Diagnosis:
    healthy: bool
    checks: list[Check]
    abilities: dict[str, bool]


def _kernels() -> Iterator[Check]:
    yield Check(
        "opgraft",
        "ok",
        opgraft.__version__,
        f"Python {platform.python_version()}, {platform.machine()}",
    )
    try:
        yield Check(
            "CPU kernels",
            "ok",
            detail=f"{_native.cpu_level()} (of {', '.join(_native.cpu_levels())})",
        )
    except OpgraftError as error:
        yield Check("CPU kernels", "problem", detail=str(error), fix="unset OPGRAFT_CPU_LEVEL")
    driver, built = gpu.driver(), _native.CUDA_VERSION
    if driver.gpus:
        cards = ", ".join(f"{card.name} (SM {card.capability})" for card in driver.gpus)
        yield Check("NVIDIA driver", "ok", f"CUDA {driver.cuda_version}", cards)
    else:
        yield Check("NVIDIA driver", "absent", detail=driver.problem or "", fix=gpu.NO_GPU_REMEDY)
    if not built:
        yield Check(
            "CUDA kernels", "absent", detail="not built", fix=f"put nvcc on PATH and {_REBUILD}"
        )
    elif (
        driver.gpus
        and backends.version_tuple(driver.cuda_version or "")[:1]
        < backends.version_tuple(built)[:1]
    ):
        yield Check(
            "CUDA kernels",
            "problem",
            built,
            f"the driver runs only CUDA {driver.cuda_version}",
            f"upgrade the driver, or use that CUDA's nvcc and {_REBUILD}",
        )
    else:
        yield Check("CUDA kernels", "ok", built, f"SM {_native.CUDA_ARCHITECTURES}")


def _ort_provider(device: str) -> Check:
    name = f"ORT {device} provider"
    try:
        with opgraft.load(opgraft.graph.thresholded_relu_model(), device=device) as model:
            answer = model.run({"x": [0.5, 2.0]})["y"].tolist()
    except OpgraftError as error:
        return Check(
            name, "problem", detail=str(error), fix=_missing_provider_library(device) or _REBUILD
        )
    if answer != [0.0, 2.0]:
        return Check(name, "problem", detail=f"ThresholdedRelu gave {answer}", fix=_REBUILD)
    return Check(
        name, "ok", detail=f"ran our library, built on the {_native.ORT_HEADERS_VERSION} headers"
    )


def _missing_provider_library(device: str) -> str | None:
    needed = {
        "cpu": [],
        "cuda": ["libcudnn.so.9"],
        "tensorrt": ["libcudnn.so.9", f"libnvinfer.so.{PROVIDER_TENSORRT_MAJOR}"],
    }
    for name in needed[device]:
        try:
            ctypes.CDLL(name)
        except OSError:
            return f"install {name} and put its folder on LD_LIBRARY_PATH"
    return None


def _onnxruntime() -> Iterator[Check]:
    cpu, cuda = package_version("onnxruntime"), package_version("onnxruntime-gpu")
    try:
        ort = import_ort()
        available, version = ort.get_available_providers(), ort.__version__
    except (OpgraftError, AttributeError) as error:
        broken = cpu or cuda
        yield Check(
            "ONNX Runtime",
            "problem" if broken else "absent",
            detail=str(error) if broken else "not installed",
            fix=_REINSTALL_ORT if broken else install_extra("cpu"),
        )
        return
    if cuda and (cpu or PROVIDERS["cuda"] not in available):
        yield Check(
            "ONNX Runtime",
            "problem",
            version,
            "onnxruntime and onnxruntime-gpu have overwritten each other's files",
            _REINSTALL_ORT,
        )
    else:
        yield Check("ONNX Runtime", "ok", version, ", ".join(available))
    yield _ort_provider("cpu")
    if gpu.driver().gpus and PROVIDERS["cuda"] in available:
        yield _ort_provider("cuda")
        if _native.TENSORRT_HEADERS_VERSION.startswith(f"{PROVIDER_TENSORRT_MAJOR}."):
            yield _ort_provider("tensorrt")


def _builder(name: str) -> Check:
    title = backends.TITLES[name]
    if not backends.is_installed(name):
        return Check(title, "absent", detail="not installed", fix=backends.REMEDIES[name])
    try:
        return Check(title, "ok", backends.get_backend(name).version)
    except OpgraftError as error:
        return Check(title, "problem", detail=str(error), fix=backends.REMEDIES[name])


def _parser(tensorrt: str) -> Check:
    """The classic failure: a library from another install wins the loader's search."""
    versions = {}
    for stem in ("libnvinfer", "libnvonnxparser"):
        path = loaded_library(stem)
        versions[stem] = version = library_version(path) if path else None
        if version and not same_release(version, tensorrt):
            return Check(
                "ONNX parser",
                "problem",
                version,
                f"{path} is {version}, but the Python package is {tensorrt}",
                "remove the other TensorRT from LD_LIBRARY_PATH, or install one version throughout",
            )
    return Check(
        "ONNX parser",
        "ok",
        versions["libnvonnxparser"],
        str(loaded_library("libnvonnxparser") or ""),
    )


def _plugins(tensorrt: Check) -> Check:
    name, built = "TensorRT plugins", _native.TENSORRT_HEADERS_VERSION or None
    if tensorrt.status != "ok":
        if built:
            return Check(name, "ok", built, "built; not loaded, since TensorRT is absent")
        return Check(
            name,
            "absent",
            detail="not built",
            fix=f"install nvcc and the TensorRT headers, and {_REBUILD}",
        )
    try:
        return Check(name, "ok", built, backends.get_backend("tensorrt").load_opgraft_plugins())
    except OpgraftError as error:
        return Check(
            name,
            "problem",
            built,
            str(error),
            f"install the headers of TensorRT {tensorrt.version} and {_REBUILD}",
        )


def _bindings() -> Check:
    name = "cuda-bindings"
    try:
        import_driver()
    except OpgraftError as error:
        return Check(
            name, "problem", detail=str(error), fix=f"pip install --force-reinstall {name}"
        )
    return Check(name, "ok", package_version(name))


def _rtx_on_this_card(rtx: Check) -> Iterator[Check]:
    if rtx.status == "ok" and (reason := backends.get_backend("rtx").unsupported_card()):
        yield Check(_RTX_HERE, "absent", detail=reason, fix=backends.REMEDIES["tensorrt"])


def _torch() -> Check:
    version = package_version("torch")
    if version and package_version("onnxscript"):
        return Check("PyTorch", "ok", version)
    return Check(
        "PyTorch",
        "absent",
        version,
        "onnxscript is missing" if version else "not installed",
        install_extra("torch"),
    )


def _pins(path: files.PathLike, found: dict[str, Check]) -> Iterator[Check]:
    for key, wanted in read_pins(path).items():
        for name in PINNED[key]:
            version = found[name].version if name in found else None
            if version and same_release(version, wanted):
                yield Check(f"pin: {name}", "ok", wanted)
            else:
                fix = f"install {wanted}, or move {key} and rebuild the image"
                detail = f"{version or 'none'} is installed"
                yield Check(f"pin: {name}", "problem", wanted, detail, fix)


def diagnose(pins: files.PathLike | None = None) -> Diagnosis:
    """Check the installation, and compare it with the file that `pins` or OPGRAFT_PINS names."""
    tensorrt = _builder("tensorrt")
    checks = [*_kernels(), *_onnxruntime(), tensorrt]
    if tensorrt.version:
        checks.append(_parser(tensorrt.version))
    rtx = _builder("rtx")
    checks += [_plugins(tensorrt), rtx, *_rtx_on_this_card(rtx), _bindings(), _torch()]
    found = {check.name: check for check in checks}
    if pins := pins or os.environ.get("OPGRAFT_PINS"):
        checks += _pins(pins, found)

    def works(*names: str) -> bool:
        return all(name in found and found[name].status == "ok" for name in names)

    abilities = {
        "export from PyTorch": works("PyTorch", "ORT cpu provider"),
        "run ONNX on the CPU": works("ORT cpu provider"),
        "run ONNX on the GPU": works("ORT cuda provider"),
        "build TensorRT-RTX engines": works("TensorRT-RTX"),
        "build TensorRT engines with plugins": works(
            "NVIDIA driver", "TensorRT", "ONNX parser", "TensorRT plugins"
        ),
        "run engines": works("NVIDIA driver", "cuda-bindings")
        and (works("TensorRT") or (works("TensorRT-RTX") and _RTX_HERE not in found)),
    }
    return Diagnosis(all(check.status != "problem" for check in checks), checks, abilities)
