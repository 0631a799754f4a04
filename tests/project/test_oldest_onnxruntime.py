"""The oldest ONNX Runtime that we declare, whose C API and quantiser differ from the newest's."""

import sys
import tomllib

import pytest

from tests.helpers import packages
from tests.helpers.processes import ROOT, python, run

TESTS = {
    "operators/base/test_records.py": "test_a_backend_gives_the_reference and ort-",
    "onnx_model/test_cpu_convolutions.py": "test_threads_and_pickling",
    "runtime/test_values.py": "keep_their_values and float8",
    "conversion/test_int8.py": "test_another_method_is_tried",
}


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="it has no wheel for this Python")
def test_the_kernels_and_int8_work(workdir):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (requirement,) = project["optional-dependencies"]["cpu"]
    version = f"{requirement.partition('>=')[2]}.0"
    env = packages.onnxruntime(version)
    assert python("import onnxruntime as o; print(o.__version__)", env=env).out.strip() == version
    paths = [ROOT / "tests" / name for name in TESTS]
    chosen = " or ".join(f"({words})" for words in TESTS.values())
    own_files = "--basetemp", workdir / "tests", "-p", "no:cacheprovider"
    report = run(
        sys.executable, "-m", "pytest", "-v", *own_files, *paths, "-k", chosen, env=env
    ).out
    passed = [line for line in report.splitlines() if " PASSED " in line]
    assert all(any(name in line for line in passed) for name in TESTS)
