"""scikit-build-core, with nvcc from PyPI for a machine that has an NVIDIA driver and no toolkit.

Run as a script, it prints what a build without isolation must install for that.
"""

import importlib.metadata
import os
import re
import shutil
import subprocess
from pathlib import Path

from scikit_build_core import build as scikit_build
from scikit_build_core.build import *  # noqa: F403

Settings = dict[str, str | list[str]] | None

NVCC = "cuda-toolkit[nvcc,cudart,cccl]==13.0.3"
# What that release needs. PyPI has no nvcc for CUDA 12.
OLDEST_DRIVER = 580
OLDEST_CARD = 75


def _output(*command: str | Path) -> str:
    """Return what a program prints, or nothing if it is missing or fails."""
    try:
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL, timeout=60)
    except (OSError, subprocess.SubprocessError):
        return ""


def _cards() -> list[int]:
    """Return the architectures, such as 86, of the cards that could run what that nvcc makes."""
    table = _output("nvidia-smi", "--query-gpu=compute_cap,driver_version", "--format=csv,noheader")
    rows = re.findall(r"^(\d+)\.(\d), (\d+)\.", table, re.MULTILINE)
    found = {int(major + minor) for major, minor, driver in rows if int(driver) >= OLDEST_DRIVER}
    return sorted(card for card in found if card >= OLDEST_CARD)


def _has_toolkit() -> bool:
    if os.environ.get("CUDACXX"):
        return True
    release = re.search(r"release (\d+)", _output(shutil.which("nvcc") or "nvcc", "--version"))
    return release is not None and int(release[1]) >= 12


def _nvcc_requirements() -> list[str]:
    choice = os.environ.get("OPGRAFT_CUDA", "AUTO").upper()
    if choice in ("OFF", "0", "NO", "FALSE") or _has_toolkit():
        return []
    return [NVCC] if choice not in ("AUTO", "") or _cards() else []


def _point_to_nvcc() -> None:
    """Tell CMake where pip put nvcc, and which cards to compile for."""
    installed = next(iter(importlib.metadata.distributions(name="nvidia-cuda-nvcc")), None)
    if not (installed and _nvcc_requirements()):
        return
    root = Path(str(installed.locate_file("nvidia/cu13")))
    os.environ["CUDACXX"] = str(nvcc := root / "bin/nvcc")
    # nvcc looks for its libraries in lib64, which the packages call lib.
    libraries = [str(root / "lib"), os.environ.get("LIBRARY_PATH")]
    os.environ["LIBRARY_PATH"] = os.pathsep.join(filter(None, libraries))
    cards, known = _cards(), _output(nvcc, "--list-gpu-code").split()
    # For a card that is newer than nvcc, the default list has code that the driver can compile.
    if cards and all(f"sm_{card}" in known for card in cards):
        os.environ.setdefault("CUDAARCHS", ";".join(map(str, cards)))


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:  # type: ignore[no-redef]
    return scikit_build.get_requires_for_build_wheel(config_settings) + _nvcc_requirements()


def get_requires_for_build_editable(config_settings: Settings = None) -> list[str]:  # type: ignore[no-redef]
    return scikit_build.get_requires_for_build_editable(config_settings) + _nvcc_requirements()


def build_wheel(  # type: ignore[no-redef]
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    _point_to_nvcc()
    return scikit_build.build_wheel(wheel_directory, config_settings, metadata_directory)


def build_editable(  # type: ignore[no-redef]
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    _point_to_nvcc()
    return scikit_build.build_editable(wheel_directory, config_settings, metadata_directory)


if __name__ == "__main__":
    print(*_nvcc_requirements())
