"""Runs the real Triton server of NVIDIA's nvidia-pytriton wheel, on this host's loopback only.

That server has only the Python backend, so `as_python_backend` gives it `triton_model.py` to run in
place of its ONNX Runtime backend.
"""

import contextlib
import os
import platform
import re
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

PACKAGE = "nvidia-pytriton==0.7.0"

_PACKAGES = Path(__file__).resolve().parents[1] / "build" / "packages"
_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
_STUB = "triton_python_backend_stub"
_PATIENCE_SECONDS = 180


def why_unavailable() -> str | None:
    """Say why the server cannot run on this machine."""
    if platform.machine() != "x86_64":
        return f"{PACKAGE} is tested on x86-64 only"
    if tuple(map(int, (platform.libc_ver()[1] or "0").split("."))) < (2, 35):
        return f"{PACKAGE} needs glibc 2.35"
    if sys.version_info >= (3, 14):
        return f"{PACKAGE} has no backend for Python {_PYTHON}"
    if not _libpython().is_file():
        return f"Triton's Python backend needs {_libpython()}; install python3-dev"
    return None


def _libpython() -> Path:
    return Path(sysconfig.get_config_var("LIBDIR"), f"libpython{_PYTHON}.so.1.0")


def install() -> Path:
    """Return the server's folder. The wheel's own dependencies would clash with ours."""
    target = _PACKAGES / f"{PACKAGE.replace('==', '-')}-{sys.implementation.cache_tag}"
    server = target / "pytriton" / "tritonserver"
    _PACKAGES.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{target}.lock"):
        if not (target / "ready").exists():
            shutil.rmtree(target, ignore_errors=True)
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
            subprocess.run([*pip, "--target", target, PACKAGE], check=True)
            shutil.copy(
                server / "python_backend_stubs" / _PYTHON / _STUB, server / "backends/python"
            )
            (target / "ready").touch()
    return server


def as_python_backend(repository: Path, destination: Path) -> Path:
    """Copy a repository of ONNX models, and change nothing but the backend."""
    shutil.copytree(repository, destination)
    for config in destination.glob("*/config.pbtxt"):
        config.write_text(config.read_text().replace('"onnxruntime"', '"python"'))
    for model in destination.glob("*/*/model.onnx"):
        shutil.copy(Path(__file__).with_name("triton_model.py"), model.with_name("model.py"))
    return destination


@dataclass(frozen=True)
class Server:
    url: str
    log: str  # up to the moment when it began to listen


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def _environment() -> dict[str, str]:
    return os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "LD_LIBRARY_PATH": str(_libpython().parent),
        "ORT_DISABLE_TELEMETRY": "1",
    }


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        process.wait(60)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextlib.contextmanager
def serving(repository: Path, *options: str) -> Iterator[Server]:
    home, port = install(), _free_port()
    command = [
        str(home / "bin" / "tritonserver"),
        f"--model-repository={repository}",
        f"--backend-directory={home / 'backends'}",
        "--disable-auto-complete-config",
        "--allow-http=false",
        "--allow-metrics=false",
        "--grpc-address=127.0.0.1",
        f"--grpc-port={port}",
        *options,
    ]
    with contextlib.ExitStack() as stack:
        log = Path(stack.enter_context(tempfile.TemporaryDirectory()), "log")
        with log.open("wb") as file:
            process = subprocess.Popen(
                command, stdout=file, stderr=file, env=_environment(), start_new_session=True
            )
        stack.callback(_stop, process)
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while "Started GRPC" not in (text := log.read_text(errors="replace")):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"Triton did not start:\n{log.read_text(errors='replace')}")
            time.sleep(0.05)
        yield Server(f"127.0.0.1:{port}", text)


def validate(repository: Path) -> dict[str, str]:
    """Return the server's complaint about each model's unchanged configuration, or "" for none."""
    with serving(repository, "--exit-on-error=false") as server:
        refused = dict(re.findall(r"Poll failed for model directory '(.*?)': (.*)", server.log))
        # An accepted model goes on to fail for want of its backend.
        accepted = re.findall(r"^\| (\S+) +\| \d+ +\| UNAVAILABLE: .*backend", server.log, re.M)
    return dict.fromkeys(accepted, "") | refused
