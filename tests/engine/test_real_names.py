"""The doubles have no name that the real packages lack, and the product uses no other."""

import ast
import inspect
import re
import sys

import pytest

from tests.doubles import conformance, pycuda, tensorrt
from tests.helpers import packages
from tests.helpers.processes import ROOT, run


def check(double, real, environment, least):
    result = run(sys.executable, "-m", "tests.doubles.conformance", double, real, env=environment)
    assert result.out.count("checked") >= least


@pytest.mark.parametrize("version", packages.TENSORRT_VERSIONS)
def test_tensorrt(version):
    check("tests.doubles.tensorrt", "tensorrt_bindings", packages.tensorrt(version), 100)


def test_tensorrt_rtx():
    pytest.importorskip("tensorrt_rtx")
    for double in ("tensorrt", "tensorrt_rtx"):
        check(f"tests.doubles.{double}", "tensorrt_rtx", {"PYTHONPATH": str(ROOT)}, 100)


def test_the_cuda_driver():
    check("tests.doubles.cuda_driver", "cuda.bindings.driver", {"PYTHONPATH": str(ROOT)}, 40)


@pytest.mark.stress
def test_pycuda():
    source = packages.pycuda_source()
    wrapper = (source / "src/wrapper/wrap_cudadrv.cpp").read_text()
    compiled = set(re.findall(r'(?:def\(|add_property\(|\(|_METHOD\(|_FUNCTION\()"?(\w+)', wrapper))
    assert {"Stream", "handle", "synchronize", "mem_alloc", "pagelocked_empty"} <= compiled
    assert {"memcpy_htod_async", "memcpy_dtoh_async"} <= compiled
    tree = ast.parse((source / "pycuda/gpuarray.py").read_text())
    (array,) = (node for node in tree.body if getattr(node, "name", "") == "GPUArray")
    real = {n.name: n for n in (*tree.body, *array.body) if isinstance(n, ast.FunctionDef)}
    for name, member in (vars(pycuda.GPUArray) | {"to_gpu": pycuda.to_gpu}).items():
        if name in ("__init__", "__cuda_array_interface__") or not name.startswith("_"):
            taken = inspect.signature(getattr(member, "fget", member)).parameters
            assert set(taken) <= {argument.arg for argument in real[name].args.args}, name
    assert "__dlpack__" not in real and (source / "pycuda/autoprimaryctx.py").is_file()


def test_the_check_notices_drift():
    real = pytest.importorskip("tensorrt_rtx")

    class Drifted(tensorrt.ICudaEngine):
        def get_binding_index(self, name):
            pass

        def get_tensor_profile_values(self, name: str, profile_index: int):
            pass

    assert list(conformance.differences(Drifted, real.ICudaEngine, "engine")) == [
        "engine.get_binding_index does not exist",
        "engine.get_tensor_profile_values takes other arguments",
    ]
