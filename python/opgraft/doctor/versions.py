"""Finds the versions that are really installed and loaded, and whether they work."""

import contextlib
import functools
import importlib.metadata
import re
import signal
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from packaging.requirements import Requirement
from packaging.version import InvalidVersion, Version

from opgraft import _native
from opgraft.errors import OpgraftError

_TIMEOUT_SECONDS = 120
REBUILD = "reinstall opgraft with `pip install --force-reinstall --no-deps .`"


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["ok", "absent", "problem"]  # absent parts are optional
    version: str | None = None
    detail: str = ""
    fix: str = ""


def package_version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def plugin_versions() -> dict[str, str]:
    """Return the TensorRT versions that our plugins were built for, by their major version."""
    versions = filter(None, _native.TENSORRT_HEADERS_VERSION.split(","))
    return {version.split(".")[0]: version for version in versions}


def outdated(name: str, package: str, version: str | None) -> Check | None:
    """Return the failed check for a package that is older than opgraft needs."""
    with contextlib.suppress(importlib.metadata.PackageNotFoundError, InvalidVersion):
        # Without its suffix, since NVIDIA's builds of 2.9 call themselves 2.9.0a0.
        release = Version(version or "").base_version
        for requirement in map(Requirement, importlib.metadata.requires("opgraft") or ()):
            if requirement.name == package and release not in requirement.specifier:
                wanted = f"{package}{requirement.specifier}"
                fix = f'upgrade it with `pip install --upgrade "{wanted}"`'
                return Check(name, "problem", version, f"too old: opgraft needs {wanted}", fix)
    return None


def cuda_major(package: str) -> int | None:
    """Return the CUDA version that an installed package needs, if it needs one."""
    if not (version := package_version(package)):
        return None
    if package == "cuda-bindings":
        return Version(version).major
    # It shows as in tensorrt-cu13, in 2.9.0+cu128, or in a requirement on nvidia-cudnn-cu13.
    facts = " ".join([package, version, *(importlib.metadata.requires(package) or ())])
    found = re.search(r"[-+]cu(1\d)", facts)
    return int(found[1]) if found else None


def _failure(program: str, *arguments: str) -> str | None:
    """Try something in another process, since a damaged library crashes the one that opens it."""
    command = [sys.executable, "-P", "-c", program, *arguments]
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        return f"no answer in {_TIMEOUT_SECONDS} s"
    if done.returncode < 0:
        return signal.strsignal(-done.returncode)
    return ["it failed", *done.stderr.strip().splitlines()][-1] if done.returncode else None


def damage(find: Callable[..., str], **which: Any) -> str | None:
    """Say why one of the libraries that were built with opgraft cannot be opened."""
    try:
        library = find(**which)
    except OpgraftError as error:
        return str(error)
    failure = _failure("import ctypes, sys; ctypes.CDLL(sys.argv[1])", library)
    return failure and f"{library} is damaged, or built for another system ({failure})"


@functools.cache
def import_failure(*modules: str) -> str | None:
    failure = _failure(f"import {', '.join(modules)}")
    return failure and f"it cannot be imported ({failure})"


def loaded_library(stem: str) -> Path | None:
    """Return the copy of a library that this process has loaded."""
    for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
        path = Path(line.split(maxsplit=5)[-1])
        if path.name.startswith(f"{stem}.so"):
            return path
    return None


def library_version(path: Path) -> str | None:
    """Read a version from the file's name, as in NVIDIA's debs, or from the wheel that holds it."""
    if named := re.search(r"\.so\.(\d+\.\d+\.\d+)$", path.name):
        return named[1]
    folder = path.parent
    for package in importlib.metadata.distributions(path=[str(folder.parent)]):
        if package.name.lower().startswith("tensorrt") and any(
            file.parts[-2:] == (folder.name, path.name) for file in package.files or ()
        ):
            return package.version
    return None


def same_release(a: str, b: str) -> bool:
    """Compare as many parts as both have, since a library's name leaves out the build number."""
    return all(x == y for x, y in zip(a.split("."), b.split("."), strict=False))
