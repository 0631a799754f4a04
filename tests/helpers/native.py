"""Builds the programs of tests/native, and talks to kernel_server."""

import atexit
import functools
import os
import platform
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock

import opgraft
from opgraft import _native
from opgraft.operators.base.arrays import DTYPE_CODES
from tests.helpers.processes import ROOT, run

NO_HEADERS = "the TensorRT headers are not installed, so the plugins were not compiled"

_CONFIGURATIONS = {
    "asan": ["-DSANITIZE=address,undefined"],
    "tsan": ["-DSANITIZE=thread"],
    "libfuzzer": ["-DSANITIZE=address,undefined", "-DLIBFUZZER=ON", "-DCMAKE_CXX_COMPILER=clang++"],
    "card": ["-DSANITIZE="],
    "aarch64": [
        "-DSANITIZE=",
        "-DCMAKE_SYSTEM_NAME=Linux",
        "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
        "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++",
        "-DCMAKE_EXE_LINKER_FLAGS=-static",
    ],
}


def tensorrt_headers():
    """OPGRAFT_TEST_HEADERS lists one folder per TensorRT version. Default: what CMake finds."""
    if listed := os.environ.get("OPGRAFT_TEST_HEADERS"):
        return listed.split(os.pathsep)
    usual = [
        os.environ.get("TENSORRT_INCLUDE_DIR", "/usr/local/include"),
        f"/usr/include/{platform.machine()}-linux-gnu",
        "/usr/include",
    ]
    return [folder for folder in usual if Path(folder, "NvInferRuntime.h").exists()][:1]


def header_versions():
    """Parameters for a test that runs once per set of headers."""
    missing = [pytest.param(0, marks=pytest.mark.skip(NO_HEADERS))]
    return list(range(len(tensorrt_headers()))) or missing


def require_plugins():
    if not _native.TENSORRT_HEADERS_VERSION:
        pytest.skip(NO_HEADERS)


def _shipped_plugins():
    """The host must be compiled on the same headers as the library that it drives."""
    require_plugins()
    major = _native.TENSORRT_HEADERS_VERSION.split(".")[0]
    for folder in tensorrt_headers():
        if re.search(rf"MAJOR\w* {major}\b", Path(folder, "NvInferVersion.h").read_text()):
            library = opgraft.tensorrt_library(int(major))
            return [f"-DTENSORRT_INCLUDE_DIRS={folder}", f"-DSHIPPED_PLUGINS={library}"]
    return pytest.skip(f"the headers of TensorRT {major} are not installed")


@functools.cache
def program(name, configuration="asan"):
    """Build one program, and return the command that runs it."""
    if configuration == "aarch64" and not all(
        map(shutil.which, ("aarch64-linux-gnu-g++", "qemu-aarch64"))
    ):
        pytest.skip("needs g++-aarch64-linux-gnu and qemu-user")
    folder = ROOT / "build" / "native" / configuration
    settings = [f"-DTENSORRT_INCLUDE_DIRS={';'.join(tensorrt_headers())}"]
    if configuration == "card":
        settings = _shipped_plugins()
    with FileLock(f"{folder}.lock"):
        run(
            "cmake",
            "-S",
            ROOT / "tests/native",
            "-B",
            folder,
            "-GNinja",
            *settings,
            *_CONFIGURATIONS[configuration],
        )
        run("cmake", "--build", folder, "--target", name)
    # Older ThreadSanitizer runtimes cannot start under the address randomisation of newer kernels.
    launcher = {"aarch64": ["qemu-aarch64"], "tsan": ["setarch", "-R"]}.get(configuration, [])
    return (*launcher, str(folder / name))


class Server:
    def __init__(self, command, level):
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as the process)
        self._command, self._level, self._process = command, level, None

    def ask(self, op_type, backend, attributes, inputs, outputs, offsets=(0, 0), variant="apart"):
        """`outputs` lists (shape, dtype). `offsets` misaligns the inputs and the outputs."""
        if self._process is None or self._process.poll() is not None:
            environment = {**os.environ, "OPGRAFT_CPU_LEVEL": self._level}
            pipe = subprocess.PIPE
            self._process = subprocess.Popen(
                self._command, stdin=pipe, stdout=pipe, stderr=self._log, env=environment
            )
            atexit.register(self._process.communicate)
        words = [op_type, backend, variant, len(attributes)]
        for name, value in attributes.items():
            values = value if isinstance(value, list) else [value]
            words += [name, "f" if isinstance(values[0], float) else "i", len(values), *values]
        words.append(len(inputs))
        for array in inputs:
            words += [DTYPE_CODES[array.dtype], offsets[0], array.ndim, *array.shape]
        self._process.stdin.write(" ".join(map(str, [*words, offsets[1]])).encode() + b"\n")
        self._process.stdin.write(b"".join(array.tobytes() for array in inputs))
        self._process.stdin.flush()
        replies = [self._process.stdout.read(np.empty(*output).nbytes) for output in outputs]
        if self._process.stdout.read(1) != b"\n":
            self._process.wait()
            self._log.seek(0)
            pytest.fail(f"the kernel server died:\n{self._log.read().decode()[-3000:]}")
        return [
            np.frombuffer(r, dtype).reshape(shape)
            for r, (shape, dtype) in zip(replies, outputs, strict=True)
        ]


@functools.cache
def server(name="kernel_server", configuration="asan", level=""):
    return Server(program(name, configuration), level)
