"""Run an engine that holds opgraft's plugins with plain TensorRT and pycuda.

    opgraft build model.onnx -o model.engine --backend tensorrt
    python export/pycuda_engine.py model.engine inputs.npz outputs.npz

Only the plugin library's path comes from opgraft. `opgraft.load` also handles what this script
leaves out: several profiles, inputs that decide shapes, and outputs whose size depends on the data.
"""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pycuda.autoprimaryctx  # noqa: F401  (the context that TensorRT and PyTorch use too)
import tensorrt as trt
from pycuda import driver

import opgraft


def execute(engine: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
    context, stream = engine.create_execution_context(), driver.Stream()
    names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
    is_input = {name: engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT for name in names}
    for name in filter(is_input.get, names):
        if name not in inputs or not context.set_input_shape(name, inputs[name].shape):
            raise SystemExit(f"the input {name!r} is missing, or its shape is outside the profile")

    # TensorRT keeps only the addresses, so these hold the memory until the run has ended.
    on_host, on_device = {}, {}
    for name in names:
        shape, dtype = context.get_tensor_shape(name), trt.nptype(engine.get_tensor_dtype(name))
        on_host[name] = driver.pagelocked_empty(tuple(shape), dtype)
        on_device[name] = driver.mem_alloc(max(on_host[name].nbytes, 1))
        context.set_tensor_address(name, int(on_device[name]))
        if is_input[name]:
            np.copyto(on_host[name], inputs[name], casting="safe")
            driver.memcpy_htod_async(on_device[name], on_host[name], stream)
    if not context.execute_async_v3(stream.handle):
        raise SystemExit("TensorRT could not run the engine; its log above says why")
    outputs = {name: on_host[name] for name in names if not is_input[name]}
    for name, array in outputs.items():
        driver.memcpy_dtoh_async(array, on_device[name], stream)
    stream.synchronize()
    return outputs


def main() -> None:
    parser = argparse.ArgumentParser(description="Run an engine with TensorRT and pycuda.")
    for name in ("engine", "inputs", "outputs"):
        parser.add_argument(name, type=Path)
    given = parser.parse_args()
    if given.outputs.exists():
        raise SystemExit(f"{given.outputs} exists; choose another name")

    logger = trt.Logger()
    runtime = trt.Runtime(logger)
    trt.init_libnvinfer_plugins(logger, "")
    # The plugins must be registered before the engine is read.
    if not trt.get_plugin_registry().load_library(opgraft.tensorrt_library()):
        raise SystemExit("TensorRT refused opgraft's plugins; run `opgraft doctor`")
    if (engine := runtime.deserialize_cuda_engine(given.engine.read_bytes())) is None:
        raise SystemExit(f"TensorRT cannot load {given.engine}; its log above says why")
    outputs = execute(engine, np.load(given.inputs))
    del engine  # before its runtime
    with given.outputs.open("wb") as file:
        np.savez(file, **outputs)


if __name__ == "__main__":
    main()
