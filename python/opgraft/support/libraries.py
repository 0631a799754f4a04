"""Shared libraries: where ours are, and the user's own, which `plugins` names.

A check or a conversion opens many sessions. So the libraries for ONNX Runtime are set for the whole
job, and every session opened inside `using_plugins` gets them. Only the caller can name a library:
a model or a manifest never chooses which code is loaded.
"""

import contextlib
import contextvars
import functools
import importlib.metadata
import mmap
import os
import struct
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from opgraft import _native
from opgraft.errors import ArgumentError, DependencyError, FileError, require
from opgraft.support import files

ORT_LIBRARY_NAME = "libopgraft_ort.so"

_FOLDER = Path(_native.__file__).parent / "lib"
_TENSORRT_PACKAGES = [
    f"tensorrt{kind}{cuda}" for kind in ("", "-lean") for cuda in ("", "-cu13", "-cu12")
]

Plugins = files.PathLike | Iterable[files.PathLike] | None

# ONNX Runtime's message for a node that neither it, a library nor a local function implements.
UNREGISTERED = "is not a registered function/op"
FATAL_ONLY = 4  # a level of ONNX Runtime's log

_ORT_ENTRY = "RegisterCustomOps"
_TENSORRT_ENTRIES = ("getCreators", "getPluginCreators")
# The magic number, the kind of file, and the table of sections, which ends the file.
_ELF_HEADER = struct.Struct("<4s12xH22xQ10xHH")
_SHARED_OBJECT = 3
_current: contextvars.ContextVar[tuple[Path, ...]] = contextvars.ContextVar("plugins", default=())


def reinstall_advice(*, plugins: bool) -> str:
    """The build downloads nvcc and TensorRT's headers by itself."""
    switches = "OPGRAFT_CUDA=ON OPGRAFT_TENSORRT=ON" if plugins else "OPGRAFT_CUDA=ON"
    command = f"{switches} pip install --force-reinstall --no-deps --no-cache-dir ."
    return f"run `{command}` in the opgraft folder"


def import_ort() -> Any:
    return require(
        "onnxruntime",
        'install it with `pip install ".[cpu]"` or `pip install ".[gpu]"` in the opgraft folder',
    )


def ort_library() -> str:
    """Return the path for `SessionOptions.register_custom_ops_library`."""
    path = _FOLDER / ORT_LIBRARY_NAME
    if not path.is_file():
        raise DependencyError(f"{path} is missing; reinstall opgraft")
    return str(path)


def ort_include() -> str:
    """Return the folder of ONNX Runtime's C and C++ headers, for building your own operators.

    They are those that opgraft was built on. The result loads in that version and every later one.
    """
    path = _FOLDER.with_name("include")
    if not (path / "onnxruntime_cxx_api.h").is_file():
        raise DependencyError(f"ONNX Runtime's headers are missing from {path}; reinstall opgraft")
    return str(path)


def installed_tensorrt_major() -> int | None:
    """Return TensorRT's major version without importing it, which is slow."""
    for name in ("tensorrt", "tensorrt_lean"):
        if sys.modules.get(name):
            return int(sys.modules[name].__version__.split(".")[0])
    for package in _TENSORRT_PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            return int(importlib.metadata.version(package).split(".")[0])
    return None


def tensorrt_library(major: int | None = None, *, autoload: bool = False) -> str:
    """Return the path of the plugin library for a TensorRT major version, by default the installed.

    The library is for `load_library` and `trtexec --dynamicPlugins`.

    Args:
        major: 10 or 11.
        autoload: return the library that registers itself when opened, for Triton and ONNX
            Runtime's TensorRT provider.
    """
    built = _native.TENSORRT_HEADERS_VERSION
    wanted = major or installed_tensorrt_major() or built.partition(".")[0]
    path = _FOLDER / f"libopgraft_trt{wanted}{'_autoload' if autoload else ''}.so"
    if path.is_file():
        return str(path)
    state = f"with the plugins for TensorRT {built} only" if built else "without its plugins"
    raise DependencyError(
        f"the plugin library for TensorRT {wanted or '10.16 or 11'} is missing: opgraft was built "
        f"{state}; {reinstall_advice(plugins=True)}"
    )


def _entry_points(library: Path) -> set[str]:
    """Look for their names in the file. Loading the library would already run its code."""
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
        header = content[: _ELF_HEADER.size].ljust(_ELF_HEADER.size, b"\0")
        magic, kind, sections_start, section_size, sections = _ELF_HEADER.unpack(header)
        if magic != b"\x7fELF":
            fault = "it has another format"
        elif max(sections_start + section_size * sections, _ELF_HEADER.size) > len(content):
            fault = "it is truncated"  # the system's loader would crash on it
        elif kind != _SHARED_OBJECT:
            fault = "it was not linked with -shared"
        else:
            names = (_ORT_ENTRY, *_TENSORRT_ENTRIES)
            return {name for name in names if content.find(f"{name}\0".encode()) >= 0}
    raise FileError(
        f"{library} is not a shared library for Linux ({fault}); give the .so file that holds the "
        "kernel or the plugin"
    )


def _by_kind(plugins: Plugins) -> tuple[list[Path], list[Path]]:
    """Return the libraries for ONNX Runtime, and those for TensorRT. One may be for both."""
    named = files.check_all_readable(plugins or (), "plugin library")
    found = {library: _entry_points(library) for library in named}
    # Some of TensorRT's have no entry point, and register their plugins as they are opened.
    return (
        [library for library, entries in found.items() if _ORT_ENTRY in entries],
        [library for library, entries in found.items() if entries != {_ORT_ENTRY}],
    )


@contextlib.contextmanager
def using_plugins(plugins: Plugins) -> Iterator[list[Path]]:
    """Give ONNX Runtime's libraries to every session opened inside, and yield TensorRT's."""
    for_ort, for_tensorrt = _by_kind(plugins)
    # Absolute, since the system would search its own path for a bare name. Ours loads by itself.
    added = [path.resolve() for path in for_ort if path.name != ORT_LIBRARY_NAME]
    token = _current.set(tuple(dict.fromkeys([*_current.get(), *added])))
    try:
        yield for_tensorrt
    finally:
        _current.reset(token)


@contextlib.contextmanager
def using_ort_plugins(plugins: Plugins) -> Iterator[None]:
    """Like `using_plugins`, for a job with no engine. A list for both kinds of job is accepted."""
    with using_plugins(plugins) as others:
        if others and not ort_libraries():
            raise ArgumentError(
                f"{others[0]} is not a library for ONNX Runtime, as it does not export "
                f'{_ORT_ENTRY}; declare that function extern "C". If it holds TensorRT plugins, '
                "it is for engines; build one with `opgraft build --plugin`"
            )
        yield


def tensorrt_plugins(plugins: Plugins) -> list[Path]:
    """Return the libraries for a job with only an engine. A list of both kinds is accepted."""
    for_ort, for_tensorrt = _by_kind(plugins)
    if for_ort and not for_tensorrt:
        raise ArgumentError(
            f"{for_ort[0]} is a library for ONNX Runtime, which an engine cannot use; leave it "
            "out. An engine computes the node with its standard form, or with a TensorRT plugin"
        )
    return for_tensorrt


def ort_libraries() -> tuple[Path, ...]:
    return _current.get()


def register(options: Any, library: Path) -> None:
    """Add a library to ONNX Runtime's `SessionOptions`."""
    try:
        options.register_custom_ops_library(os.fsencode(library))  # which need not be UTF-8
    except Exception as error:
        said = os.fsdecode(error.object) if isinstance(error, UnicodeDecodeError) else str(error)
        raise FileError(
            f"ONNX Runtime cannot load {library}: {' '.join(said.split(' : ', 3)[-1].split())}; "
            "build it for this machine, on headers that are no newer than ONNX Runtime "
            f"{import_ort().__version__}"
        ) from error


@functools.cache
def _is_registered(
    library: Path | None, built: int, domain: str, op_type: str, version: int
) -> bool:
    """ONNX Runtime cannot list a library's operators, so try to load a model with one node.

    `built` is the file's time, so that the answer for an earlier build is not used again.
    """
    from onnx import helper

    ort = import_ort()
    options = ort.SessionOptions()
    options.log_severity_level = FATAL_ONLY
    if library:
        register(options, library)
    node = helper.make_node(op_type, [], ["y"], domain=domain)
    graph = helper.make_graph([node], "probe", [], [helper.make_empty_tensor_value_info("y")])
    opset = helper.make_opsetid(domain, version)
    model = helper.make_model(graph, opset_imports=[opset], ir_version=8)
    try:
        ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    except Exception as error:
        return UNREGISTERED not in str(error)
    return True


def has_kernel(library: Path | None, domain: str, op_type: str, version: int) -> bool:
    """Say whether ONNX Runtime knows an operator with this library, or with none."""
    built = library.stat().st_mtime_ns if library else 0
    return _is_registered(library, built, domain, op_type, version)
