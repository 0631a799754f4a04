"""Each way to install, from a copy of the sources and outside the checkout."""

import shutil
import sys
import sysconfig
import tarfile
from pathlib import Path

import pytest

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
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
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


def test_missing_headers_skip_only_the_plugins(workdir):
    hidden = ";".join([*native.tensorrt_headers(), "/usr/local/include"])
    unset = {"TENSORRT_INCLUDE_DIR": "", "TENSORRT_ROOT": ""}
    code, log = configure("-DOPGRAFT_ORT=OFF", f"-DCMAKE_IGNORE_PATH={hidden}", env=unset)
    assert not code and "skipping OPGRAFT_TENSORRT: the TensorRT headers were not found" in log


@pytest.mark.parametrize("target", ["demo", "test"])
def test_make_names_a_missing_compiler(source, target):
    result = run("make", "-C", source, target, "CXX=no-such-compiler", check=False)
    assert result.code and "needs a C++17 compiler, and 'no-such-compiler'" in result.err
