import importlib.metadata
import shutil
import sys
from pathlib import Path

import onnxruntime as ort
import pytest

import opgraft
from opgraft import _native
from opgraft.doctor import report as doctor
from opgraft.doctor import versions as installed
from opgraft.support import gpu, libraries


def check(name, **options):
    return next(c for c in doctor.diagnose(**options).checks if c.name == name)


def installing(monkeypatch, requirements=None, **versions):
    """Pretend that exactly these packages are installed beside opgraft."""
    versions = {name.replace("_", "-"): version for name, version in versions.items()}
    requirements = {"opgraft": importlib.metadata.requires("opgraft"), **(requirements or {})}

    def version(name):
        if name not in versions:
            raise importlib.metadata.PackageNotFoundError(name)
        return versions[name]

    monkeypatch.setattr(importlib.metadata, "version", version)
    monkeypatch.setattr(importlib.metadata, "requires", requirements.get)


def test_this_installation_is_healthy(cli):
    report = cli("doctor", "--json").json()
    assert report["healthy"] and report["abilities"]["run ONNX on the CPU"]
    text = cli("doctor").out
    assert all(part in text for part in ("NVIDIA driver", "TensorRT", ort.__version__))


def test_onnxruntime_over_onnxruntime_gpu(cli, monkeypatch):
    installing(monkeypatch, onnxruntime="1.32.0", onnxruntime_gpu="1.32.0")
    result = cli("doctor")
    assert result.code == 1 and "overwritten" in result.out and "pip uninstall" in result.out


def test_no_onnxruntime(monkeypatch):
    installing(monkeypatch)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert check("ONNX Runtime").status == "absent"
    assert not doctor.diagnose().abilities["run ONNX on the CPU"]


def with_libraries(monkeypatch, parser):
    versions = {"libnvinfer": "10.16.1", "libnvonnxparser": parser}
    monkeypatch.setattr(installed, "loaded_library", lambda s: Path(f"/lib/{s}.so.{versions[s]}"))
    monkeypatch.setattr(_native, "TENSORRT_HEADERS_VERSION", "10.16.1.11")
    monkeypatch.setattr(doctor, "tensorrt_library", lambda **_: opgraft.ort_library())


def test_a_machine_that_can_do_everything(machine, monkeypatch):
    with_libraries(monkeypatch, "10.16.1")
    Path("pins").write_text("TENSORRT_VERSION=10.16.1.11\n")
    report = doctor.diagnose("pins")
    assert report.healthy and report.abilities["build TensorRT engines with plugins"]
    assert report.abilities["run engines"]


def test_a_parser_from_another_tensorrt(machine, monkeypatch):
    with_libraries(monkeypatch, "10.8.0")
    found = check("ONNX parser")
    assert found.status == "problem" and "10.8.0" in found.detail and "LD_LIBRARY" in found.fix


def test_plugin_headers_that_miss_the_pin(machine, monkeypatch):
    with_libraries(monkeypatch, "10.16.1")
    monkeypatch.setattr(_native, "TENSORRT_HEADERS_VERSION", "10.16.0.72")
    Path("pins").write_text("TENSORRT_VERSION=10.16.1.11\n")
    failed = [c.name for c in doctor.diagnose("pins").checks if c.status == "problem"]
    assert failed == ["pin: TensorRT plugins"]


def test_a_driver_older_than_the_kernels(machine, monkeypatch):
    monkeypatch.setattr(_native, "CUDA_VERSION", "14.0.1")
    assert "upgrade the driver" in check("CUDA kernels").fix


@pytest.mark.parametrize("driver", ["12.4", "13.0", "11.8"])
def test_each_package_is_compared_with_the_driver(cli, machine, monkeypatch, driver):
    monkeypatch.setattr(gpu, "driver", lambda: gpu.Driver(driver, (gpu.Gpu("Card", "8.6"),)))
    needs = {"onnxruntime-gpu": ['nvidia-cudnn-cu13~=9.0; extra == "cudnn"']}
    versions = {"tensorrt_cu13": "10.16.1.11", "torch": "2.9.0+cu128", "cuda_bindings": "13.0.3"}
    installing(monkeypatch, needs, onnxruntime_gpu="1.32.0", **versions)
    report = doctor.diagnose()
    fixes = {c.name.split()[-1]: c.fix for c in report.checks if c.name.startswith("CUDA of")}
    assert report.abilities["run engines"] == (driver == "13.0") == (not fixes)
    if driver == "12.4":
        assert fixes.keys() == {"cuda-bindings", "onnxruntime-gpu", "tensorrt-cu13"}
        assert fixes["tensorrt-cu13"].endswith("pip install tensorrt-cu12")
        assert "driver to 580 or later, or" in fixes["onnxruntime-gpu"]
        assert '"onnxruntime-gpu[cuda,cudnn]<1.27"' in cli("doctor").out
    if driver == "11.8":
        assert fixes["torch"] == "upgrade the driver to 525 or later"
        assert fixes["tensorrt-cu13"] == "upgrade the driver to 580 or later"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line", ["{}={}", '{} = "{}"  # why\r', "export {}={}"])
def test_pins_as_people_write_them(cli, monkeypatch, line, encoding):
    monkeypatch.setenv("OPGRAFT_PINS", "pins")
    for version, code in ((ort.__version__, 0), ("1.2.3", 1)):
        Path("pins").write_text(line.format("ONNXRUNTIME_VERSION", version) + "\n", encoding)
        result = cli("doctor")
        assert result.code == code and "pin: ONNX Runtime" in result.out


def test_a_pins_file_with_no_pin(cli):
    Path("pins").write_text("OTHER=1\n")
    cli("doctor", "--pins", "pins").fails("sets none of")


def test_a_wheels_library_gets_its_packages_version():
    trt = pytest.importorskip("tensorrt_rtx")
    path = installed.loaded_library("libtensorrt_onnxparser_rtx")
    assert installed.library_version(path) == trt.__version__


@pytest.mark.parametrize("damage", ["removed", "truncated"])
@pytest.mark.parametrize("ending", ["_ort.so", "[0-9].so", "_autoload.so"])
def test_a_library_that_is_gone_or_damaged(workdir, monkeypatch, ending, damage):
    folder = Path(shutil.copytree(Path(opgraft.ort_library()).parent, workdir / "lib"))
    if not (library := next(folder.glob(f"*{ending}"), None)):
        pytest.skip("the TensorRT plugins were not built")
    library.unlink() if damage == "removed" else library.write_bytes(library.read_bytes()[:9000])
    monkeypatch.setattr(libraries, "_FOLDER", folder)
    (problem,) = [c for c in doctor.diagnose().checks if c.status == "problem"]
    assert problem.name == ("ORT cpu provider" if "ort" in ending else "TensorRT plugins")
    assert "reinstall opgraft" in problem.fix


@pytest.mark.parametrize(("version", "advice"), [("1.19.2", "--upgrade"), (None, "pip uninstall")])
def test_opgraft_is_not_blamed_for_an_old_or_broken_onnxruntime(monkeypatch, version, advice):
    def refuse(*arguments, **options):
        raise RuntimeError("Unsupported model IR version")

    monkeypatch.setattr(ort, "__version__", version or ort.__version__)
    monkeypatch.setattr(ort, "InferenceSession", refuse)
    fixes = [c.fix for c in doctor.diagnose().checks if c.status == "problem"]
    assert fixes and all(advice in fix and "opgraft" not in fix for fix in fixes)


@pytest.mark.parametrize(
    ("versions", "fix"),
    [
        ({"torch": "2.4.1+cu121", "onnxscript": "0.7.0"}, '--upgrade "torch>=2.9"'),
        ({"torch": "2.9.0a0+145a3a7", "onnxscript": "0.2.0"}, '--upgrade "onnxscript>=0.7"'),
    ],
)
def test_a_pytorch_that_is_too_old(monkeypatch, versions, fix):
    installing(monkeypatch, **versions)
    assert fix in check("PyTorch").fix and not doctor.diagnose().abilities["export from PyTorch"]


def test_a_pytorch_that_is_listed_but_cannot_be_imported(workdir, monkeypatch):
    Path("torch.py").write_text("raise OSError('libcudnn.so.9: no such file')")
    monkeypatch.setenv("PYTHONPATH", str(workdir))
    monkeypatch.setattr(installed, "import_failure", installed.import_failure.__wrapped__)
    installing(monkeypatch, torch="2.9.0", onnxscript="0.7.0")
    found = check("PyTorch")
    assert found.status == "problem" and "libcudnn.so.9" in found.detail


def test_every_providers_probe_has_a_shape(machine, monkeypatch):
    machine.install_cuda_provider()
    monkeypatch.setattr(_native, "TENSORRT_HEADERS_VERSION", "10.16.1.11")
    ranks, load = {}, opgraft.load

    def on_the_cpu(model, device):
        ranks[device] = len(model.graph.input[0].type.tensor_type.shape.dim)
        return load(model, device="cpu")

    monkeypatch.setattr("opgraft.doctor.report.load", on_the_cpu)
    doctor.diagnose()
    assert ranks == {"cpu": 1, "cuda": 1, "tensorrt": 1}
