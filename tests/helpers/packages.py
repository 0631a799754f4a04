"""Further packages, each in a folder of its own, since versions cannot share one."""

import functools
import os
import platform
import re
import shutil
import sys

import pytest
from filelock import FileLock

from tests.helpers.processes import ROOT, run

TENSORRT_VERSIONS = ("10.16.1.11", "11.4.0.106")


def _once(name, make):
    folder = ROOT / "build" / "packages" / f"{name}-{sys.implementation.cache_tag}"
    with FileLock(f"{folder}.lock"):
        if not (folder / "ready").exists():
            shutil.rmtree(folder, ignore_errors=True)
            make(folder)
            (folder / "ready").touch()
    return folder


def _install(folder, *packages, env=None):
    if platform.machine() != "x86_64":
        pytest.skip("these packages are tested on x86-64 only")
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", folder, *packages, env=env)


@functools.cache
def tensorrt(version):
    """Return an environment with tensorrt_lean, and with tensorrt_bindings for its names alone."""
    major = version.partition(".")[0]

    def make(folder):
        parts = ("lean-cu13", "lean-cu13-libs", "lean-cu13-bindings", "cu13-bindings")
        _install(folder, *(f"tensorrt-{part}=={version}" for part in parts))
        # The full libraries are on no index. Empty functions are enough to import their bindings.
        (module,) = (folder / "tensorrt_bindings").glob("*.so")
        wanted = re.findall(r" U (\w*(?:Infer|Onnx|Nv|Registry)\w*)$", _imports(module), re.M)
        source = "".join(f"long {name}(void) {{ return 0; }}\n" for name in wanted)
        for name in ("nvinfer", "nvinfer_plugin", "nvonnxparser"):
            stub = folder / "stubs" / f"lib{name}.so.{major}"
            stub.parent.mkdir(exist_ok=True)
            run("cc", "-shared", "-fPIC", "-xc", "-", "-o", stub, input=source)

    folder = _once(f"tensorrt-{version}", make)
    return _environment(folder, folder / "tensorrt_lean_libs", folder / "stubs")


def _imports(library):
    return run("nm", "-D", "--undefined-only", library).out


def onnxruntime(version):
    """Return an environment with that ONNX Runtime in place of the installed one."""
    name = f"onnxruntime-{version}"
    return _environment(_once(name, lambda folder: _install(folder, f"onnxruntime=={version}")))


def pycuda_source():
    """Return the folder of pycuda's source. Building it would take minutes."""

    def make(folder):
        options = "--no-deps", "--no-binary=:all:", "--no-build-isolation", "--dest", folder
        run(sys.executable, "-m", "pip", "download", *options, "pycuda==2026.1")
        run("tar", "-xf", *folder.glob("*.tar.gz"), "-C", folder, "--strip-components=1")

    return _once("pycuda", make)


def atheris():
    """Return an environment with the fuzzer, and with AddressSanitizer under Python."""
    folder = _once("atheris", lambda folder: _install(folder, "atheris"))
    sanitizer = {
        "LD_PRELOAD": str(folder / "asan_with_fuzzer.so"),
        "ASAN_OPTIONS": "detect_leaks=0",
    }
    return _environment(folder) | sanitizer


def _environment(modules, *libraries):
    return {
        "PYTHONPATH": os.pathsep.join(map(str, (modules, ROOT))),
        "LD_LIBRARY_PATH": os.pathsep.join(map(str, libraries)),
    }
