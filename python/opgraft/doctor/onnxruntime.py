"""`opgraft doctor`'s checks of ONNX Runtime and its providers."""

import ctypes
from collections.abc import Iterator

import onnx

from opgraft import _native
from opgraft.doctor.versions import Check, load_failure, outdated, package_version, plugin_versions
from opgraft.errors import OpgraftError, install_extra
from opgraft.operators.base.protobuf import make_model, tensor
from opgraft.operators.thresholded_relu.record import thresholded_relu_model
from opgraft.runtime.loader import load
from opgraft.runtime.ort import session
from opgraft.runtime.ort.session import PROVIDERS
from opgraft.support.libraries import import_ort, ort_library

_NAME = "ONNX Runtime"
_REINSTALL = "pip uninstall -y onnxruntime onnxruntime-gpu, then install only the one that you want"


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


def _failure(model: onnx.ModelProto, device: str) -> str | None:
    try:
        with load(model, device=device) as loaded:
            answer = loaded.run({"x": [0.5, 2.0]})["y"].tolist()
    except OpgraftError as error:
        return str(error)
    return None if answer == [0.0, 2.0] else f"ThresholdedRelu gave {answer}"


def _library_failure() -> str | None:
    try:
        return load_failure(ort_library())
    except OpgraftError as error:
        return str(error)


def _provider(device: str, runtime_fix: str, library_fix: str) -> Check:
    name = f"ORT {device} provider"
    if failure := _library_failure():
        return Check(name, "problem", detail=failure, fix=library_fix)
    # With a rank, because TensorRT's parser takes an input with no shape for a scalar.
    if not (failure := _failure(thresholded_relu_model(rank=1), device)):
        built = f"ran our library, built on the {_native.ORT_HEADERS_VERSION} headers"
        return Check(name, "ok", detail=built)
    # Our library is the cause only if ONNX Runtime can run one of its own operators.
    node = onnx.helper.make_node("ThresholdedRelu", ["x"], ["y"])
    plain = make_model([node], [tensor("x", "float32", ["n"])], [tensor("y", "float32", ["n"])])
    if not runtime_fix and _failure(plain, device):
        runtime_fix = _missing_provider_library(device) or _REINSTALL
    return Check(name, "problem", detail=failure, fix=runtime_fix or library_fix)


def check_onnxruntime(library_fix: str, try_gpu: bool) -> Iterator[Check]:
    cpu, cuda = package_version("onnxruntime"), package_version("onnxruntime-gpu")
    package = "onnxruntime-gpu" if cuda else "onnxruntime"
    try:
        ort = import_ort()
        available, version = ort.get_available_providers(), ort.__version__
    except (OpgraftError, AttributeError) as error:
        if cpu or cuda:
            broken = Check(_NAME, "problem", detail=str(error), fix=_REINSTALL)
            yield outdated(_NAME, package, cuda or cpu) or broken
        else:
            yield Check(_NAME, "absent", detail="not installed", fix=install_extra("cpu"))
        return
    if cuda and (cpu or PROVIDERS["cuda"] not in available):
        clash = "onnxruntime and onnxruntime-gpu have overwritten each other's files"
        runtime = Check(_NAME, "problem", version, clash, _REINSTALL)
    else:
        working = Check(_NAME, "ok", version, ", ".join(available))
        runtime = outdated(_NAME, package, version) or working
    yield runtime
    yield _provider("cpu", runtime.fix, library_fix)
    if try_gpu and PROVIDERS["cuda"] in available:
        yield _provider("cuda", runtime.fix, library_fix)
        if str(session.PROVIDER_TENSORRT_MAJOR) in plugin_versions():
            yield _provider("tensorrt", runtime.fix, library_fix)
