"""What it takes to add an operator or an option, tried on a copy of the sources."""

import re
import shutil
import sys
from pathlib import Path

import pytest

from opgraft.support import gpu
from tests.helpers import native
from tests.helpers.processes import ROOT, run

# Each is a file, a line in it, and the line to add after that one.
REGISTRATIONS = [
    ("plugins/operators/list.inc", "OPGRAFT_OPERATOR(mask_target)", "OPGRAFT_OPERATOR(tally)"),
    ("python/opgraft/operators/__init__.py", '"mask_target",', '"Tally": "tally",'),
]
_MASKS = "operators/mask_target"
NEW_OPTION = [
    (f"plugins/{_MASKS}/call.h", "float binarize_threshold;", "int32_t shade;"),
    (f"plugins/{_MASKS}/operator.cpp", 'Rule::flag("clip"),', 'Rule::integer("shade", 0, 9, 3),'),
    (
        f"plugins/{_MASKS}/operator.cpp",
        'given.integer("clip");',
        'options_.shade = given.integer("shade");',
    ),
    (
        f"python/opgraft/{_MASKS}/function.py",
        "    first_class: int",
        '    shade: int = DESCRIPTION.defaults["shade"]',
    ),
]
USE_THE_OPTION = """
import pytest, torch, opgraft.torch
from opgraft.doctor.inspection import inspect
from tests.helpers import cases

inputs = cases.make_inputs()
tensors = {name: torch.from_numpy(array) for name, array in inputs.items()}
for function, given in ((opgraft.mask_target, inputs), (opgraft.torch.mask_target, tensors)):
    with pytest.raises(opgraft.ArgumentError, match="shade must be from 0 to 9"):
        function(**given, num_classes=1, shade=10)
for options in ({}, {"shade": 7}):
    opgraft.export(opgraft.torch.MaskTarget(num_classes=1, **options), tensors, "m.onnx")
    print(inspect("m.onnx")["nodes"][0]["options"]["shade"])
"""
# One of each kind, and those on a GPU. The other emulated ones would only cost more builds.
SELECTION = "Tally and not sanitized-avx and not aarch64 and not plugin-1"


@pytest.mark.stress
def test_a_toy_operator_and_a_new_option(workdir):
    pytest.importorskip("torch")
    ignored = shutil.ignore_patterns(".*", "build", "dist", "out", "__pycache__")
    source = Path(shutil.copytree(ROOT, workdir / "source", ignore=ignored))
    shutil.copytree(ROOT / "tests/toy/plugins", source / "plugins/operators/tally")
    shutil.copytree(ROOT / "tests/toy/python", source / "python/opgraft/operators/tally")
    shutil.copytree(ROOT / "tests/toy/tests", source / "tests/operators/tally")
    for name, line, added in REGISTRATIONS + NEW_OPTION:
        text = (source / name).read_text()
        assert text.count(line) == 1
        (source / name).write_text(text.replace(line, f"{line}\n{added}"))

    run(sys.executable, "-m", "venv", "--without-pip", "env")
    (packages,) = Path("env/lib").glob("*/site-packages")
    # It borrows our dependencies, but not the hook that points at the checkout.
    (packages / "borrowed.pth").write_text("\n".join(p for p in sys.path if "site-packages" in p))
    python, on_gpu = workdir / "env/bin/python", "ON" if gpu.driver().gpus else "OFF"
    install = "install", "--no-deps", "--no-build-isolation", "--ignore-installed", source
    run(python, "-m", "pip", *install, env={"OPGRAFT_CUDA": on_gpu, "OPGRAFT_TENSORRT": "AUTO"})

    tests = "tests/operators/base/test_records.py", "-k", SELECTION, "-v", "--tb=short"
    report = run(python, "-m", "pytest", *tests, cwd=source).out
    passed = "\n".join(re.findall(r"::(\S+) PASSED", report))
    needed = ["numpy", "ort-kernels", "ort-functions", "torch", "exports", "emulated-cuda"]
    for part in needed + ["emulated-plugin-0"] * bool(native.tensorrt_headers()):
        assert passed.count(part) >= 3
    used = run(python, "-c", USE_THE_OPTION, env={"PYTHONPATH": str(source)})
    assert used.out.split() == ["3", "7"]
