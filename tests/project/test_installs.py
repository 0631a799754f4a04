"""Each way to install, from a copy of the sources and outside the checkout."""

import json
import os
import re
import shutil
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

import opgraft
from opgraft import _native
from tests.helpers import native
from tests.helpers.processes import ROOT, run

NO_NVCC = {"CUDACXX": "/nonexistent/nvcc", "OPGRAFT_CUDA": "AUTO", "OPGRAFT_TENSORRT": "AUTO"}
USE = """
import sys, opgraft
assert opgraft.__file__.startswith(sys.prefix) and opgraft.ort_library().startswith(sys.prefix)
print(opgraft.load(opgraft.graph.thresholded_relu_model()).run({"x": [0.5, 2.0]})["y"].tolist())
try:
    print(opgraft.tensorrt_library())
except opgraft.OpgraftError as error:
    print(error)
"""


@pytest.fixture
def source(workdir):
    ignored = shutil.ignore_patterns(".*", "build", "dist", "out", "__pycache__")
    return Path(shutil.copytree(ROOT, workdir / "source", ignore=ignored))


def assert_installs(requirement, with_plugins=False):
    run(sys.executable, "-m", "venv", "--clear", "env")
    # It borrows our dependencies, but not the hook that points at the checkout.
    (packages,) = Path("env/lib").glob("*/site-packages")
    (packages / "borrowed.pth").write_text(str(Path(pytest.__file__).parents[1]))
    run("env/bin/pip", "install", "--no-deps", "--ignore-installed", requirement, env=NO_NVCC)
    answer, plugins = run("env/bin/python", "-c", USE).out.splitlines()
    assert answer == "[0.0, 2.0]"
    assert (str(packages) if with_plugins else "built without its plugins") in plugins
    assert "ORT cpu provider" in run("env/bin/opgraft", "doctor").out


def test_a_wheel_of_what_is_compiled_already():
    compiled = Path(sys.prefix, "build")
    if not (compiled / "CMakeCache.txt").exists():
        pytest.skip("needs the environment that `make develop` makes")
    options = "--no-deps", "--no-build-isolation", f"-Cbuild-dir={compiled}", "--wheel-dir=dist"
    run(sys.executable, "-m", "pip", "wheel", *options, ROOT)
    assert_installs(next(Path("dist").glob("*.whl")), bool(_native.TENSORRT_HEADERS_VERSION))


@pytest.mark.stress
def test_an_sdist_and_the_wheel_made_from_it(source):
    # This compiles sooner. The install from a git URL covers the optimised build.
    unoptimised = NO_NVCC | {"SKBUILD_CMAKE_BUILD_TYPE": "None"}
    run(sys.executable, "-m", "build", source, "--outdir", "dist", env=unoptimised)
    with tarfile.open(next(Path("dist").glob("*.tar.gz"))) as sdist:
        assert any(name.endswith("/LICENSE") for name in sdist.getnames())
    shutil.rmtree(source)
    assert_installs(next(Path("dist").glob("*.whl")))


@pytest.mark.stress
def test_a_git_url(source):
    git = "git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=copy"]):
        run(*git, *step)
    assert_installs(f"git+{source.as_uri()}")


@pytest.mark.stress
def test_plain_cmake(source):
    # One architecture is enough here: test_binaries.py compiles them all.
    run("cmake", "-B", "build", "-S", source, "-GNinja", env={"CUDAARCHS": "86"})
    run("cmake", "--build", "build")
    run("cmake", "--install", "build", "--prefix", "installed")
    major = _native.TENSORRT_HEADERS_VERSION.partition(".")[0]
    plugins = [f"libopgraft_trt{major}.so", f"libopgraft_trt{major}_autoload.so"] if major else []
    assert sorted(p.name for p in Path("installed").rglob("*.*")) == ["libopgraft_ort.so", *plugins]

    headers = next(Path().resolve().rglob("onnxruntime_cxx_api.h"), None)
    if headers:
        given = {"ONNXRUNTIME_INCLUDE_DIR": str(headers.parent)} | NO_NVCC
        log = run("cmake", "-B", "offline", "-S", source, "-DOPGRAFT_ORT=ON", env=given).out
        assert "fetching" not in log


def configure(*options, env=None):
    result = run("cmake", "-B", "build", "-S", ROOT, *options, env=env, check=False)
    return result.code, " ".join((result.out + result.err).split())


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("-DOPGRAFT_CUDA=ON", "no working nvcc was found"),
        ("-DOPGRAFT_TENSORRT=ON", "OPGRAFT_TENSORRT is ON, but"),
        ("-DTENSORRT_INCLUDE_DIR=/nonexistent", "has no NvInferVersion.h"),
    ],
)
def test_a_mandatory_part_is_never_left_out(workdir, option, message):
    code, log = configure("-DOPGRAFT_ORT=OFF", option, env=NO_NVCC | {"TENSORRT_INCLUDE_DIR": ""})
    assert code and message in log


def conda_channel(packages):
    """Serve each folder as that version of libnvinfer-headers, and return the settings for it."""
    listed = {}
    for subdir in ("linux-64", "noarch"):
        Path("channel", subdir).mkdir(parents=True)
    for version, headers in packages.items():
        record = {"name": "libnvinfer-headers", "version": version, "build": "0"}
        record |= {"build_number": 0, "depends": [], "subdir": "linux-64"}
        files = [*Path(headers).glob("Nv*.h"), *Path(headers).glob("impl/*.h")]
        paths = {f"include/{file.relative_to(headers)}": file for file in files}
        Path("index.json").write_text(json.dumps(record))
        Path("files").write_text("\n".join(paths))
        name = f"libnvinfer-headers-{version}-0.tar.bz2"
        with tarfile.open(f"channel/linux-64/{name}", "w:bz2", dereference=True) as archive:
            for path, file in {
                "info/index.json": "index.json",
                "info/files": "files",
                **paths,
            }.items():
                archive.add(file, path)
        listed[name] = record
    for subdir, records in (("linux-64", listed), ("noarch", {})):
        index = {"info": {"subdir": subdir}, "packages": records, "packages.conda": {}}
        Path("channel", subdir, "repodata.json").write_text(json.dumps(index))
    return {
        "OPGRAFT_CONDA_CHANNEL": Path("channel").resolve().as_uri(),
        # These packages must not enter the user's own cache.
        "RATTLER_CACHE_DIR": str(Path("cache").resolve()),
        "CONDA_PKGS_DIRS": str(Path("cache").resolve()),
        "TENSORRT_INCLUDE_DIR": "",
        "TENSORRT_ROOT": "",
        "ONNXRUNTIME_INCLUDE_DIR": opgraft.ort_include(),
    }


def version_header(version):
    (folder := Path(version)).mkdir()
    parts = zip(("MAJOR", "MINOR", "PATCH", "BUILD"), version.split("."), strict=True)
    text = "".join(f"#define NV_TENSORRT_{part} {number}\n" for part, number in parts)
    (folder / "NvInferVersion.h").write_text(text)
    return folder


HIDDEN_HEADERS = ";".join([*native.tensorrt_headers(), "/usr/local/include"])


@pytest.mark.stress
@pytest.mark.skipif(not (_native.CUDA_VERSION and shutil.which("nvcc")), reason="needs nvcc")
def test_missing_headers_are_fetched_for_each_version_that_the_channel_has(workdir):
    def plugins(*versions):
        shutil.rmtree("channel", ignore_errors=True)
        env = conda_channel({v: version_header(v) for v in versions}) | {"CUDAARCHS": "86"}
        options = "-GNinja", "-DOPGRAFT_ORT=OFF", f"-DCMAKE_IGNORE_PATH={HIDDEN_HEADERS}"
        code, log = configure(*options, env=env)
        assert not code, log
        found = set(re.findall(r"libopgraft_trt(\d+)\.so", Path("build/build.ninja").read_text()))
        assert ("skipping OPGRAFT_TENSORRT: the TensorRT headers were not" in log) != bool(found)
        return found

    assert plugins("10.15.0.1", "12.0.0.1") == set()
    assert plugins("10.16.1.11") == {"10"}
    assert plugins("11.1.0.106") == {"10", "11"}


def without_a_toolkit(cards=None, nvcc=None):
    """Return a PATH with every program but CUDA's, and stand-ins for those that are described."""
    (folder := Path("programs").resolve()).mkdir()
    for place in reversed(os.get_exec_path()):
        for program in Path(place).glob("*"):
            if not re.match("nv|ptxas|cudafe|fatbinary|bin2c|cicc", program.name):
                (folder / program.name).unlink(missing_ok=True)
                (folder / program.name).symlink_to(program)
    for name, answer in {"nvidia-smi": cards, "nvcc": nvcc}.items():
        if answer is not None:
            (folder / name).write_text(f"#!/bin/sh\necho '{answer}'\n")
            (folder / name).chmod(0o755)
    return {"PATH": str(folder), "CUDACXX": "", "CUDA_PATH": "", "OPGRAFT_CUDA": "AUTO"}


@pytest.mark.parametrize(
    ("cards", "nvcc", "choice", "fetches"),
    [
        ("8.6, 580.65.06", None, "AUTO", True),
        ("6.1, 580.65.06\n12.0, 580.65.06", "release 11.5, V11.5.119", "AUTO", True),
        (None, None, "ON", True),
        (None, None, "AUTO", False),
        ("8.6, 580.65.06", None, "OFF", False),
        ("8.6, 580.65.06", "release 12.4, V12.4.131", "ON", False),
        ("8.6, 570.86.15", None, "AUTO", False),
        ("6.1, 580.65.06", None, "AUTO", False),
        ("Failed to initialize NVML: Driver/library version mismatch", None, "AUTO", False),
    ],
)
def test_nvcc_is_fetched_only_where_it_is_missing_and_of_use(cards, nvcc, choice, fetches):
    env = without_a_toolkit(cards, nvcc) | {"OPGRAFT_CUDA": choice}
    required = run(sys.executable, ROOT / "cmake/build_backend.py", env=env).out
    assert required.startswith("cuda-toolkit[nvcc") if fetches else not required.strip()


@pytest.mark.stress
@pytest.mark.parametrize("headers", native.header_versions()[:1])
def test_a_wheel_built_without_a_toolkit_holds_the_kernels_and_the_plugins(source, headers):
    folder = native.tensorrt_headers()[headers]
    header = Path(folder, "NvInferVersion.h").read_text()
    major = re.search(r"MAJOR\w* (\d+)", header)[1]
    env = without_a_toolkit("8.6, 580.65.06") | conda_channel({f"{major}.16.0.0": folder})
    env["SKBUILD_CMAKE_BUILD_TYPE"] = "None"  # which compiles sooner
    options = "-Cbuild-dir=../compiled", f"-Ccmake.define.CMAKE_IGNORE_PATH={HIDDEN_HEADERS}"
    run(
        sys.executable,
        "-m",
        "pip",
        "wheel",
        "--no-deps",
        "--wheel-dir=dist",
        *options,
        source,
        env=env,
    )

    commands = (
        Path("compiled/build.ninja").read_text()
        + Path("compiled/CMakeFiles/rules.ninja").read_text()
    )
    assert "nvidia/cu13/bin/nvcc" in commands and "/usr/local/cuda" not in commands
    assert f"tensorrt-{major}" in commands
    (wheel,) = Path("dist").glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert not [name for name in archive.namelist() if "NvInfer" in name]
        (metadata,) = (name for name in archive.namelist() if name.endswith("/METADATA"))
        assert b"nvcc" not in b"".join(re.findall(rb"Requires-Dist.*", archive.read(metadata)))
        for library in ("ort", f"trt{major}", f"trt{major}_autoload"):
            assert b"-arch sm_86" in archive.read(f"opgraft/lib/libopgraft_{library}.so")
    assert_installs(wheel, with_plugins=True)
    script = "from opgraft import _native; print(_native.CUDA_ARCHITECTURES)"
    assert run("env/bin/python", "-c", script).out.split() == ["86"]


@pytest.mark.parametrize("target", ["demo", "test"])
def test_make_names_a_missing_compiler(source, target):
    result = run("make", "-C", source, target, "CXX=no-such-compiler", check=False)
    assert result.code and "needs a C++17 compiler, and 'no-such-compiler'" in result.err
