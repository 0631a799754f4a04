"""The doubles catch each misuse that real hardware punishes."""

from pathlib import Path

import numpy as np
import pytest

import opgraft
from tests.doubles import cuda_driver as driver
from tests.doubles import tensorrt
from tests.doubles.card import POISON, Misuse
from tests.helpers import models


def allocate(size):
    return driver.cuMemAlloc(size)[1]


def bind(context, output_bytes=64):
    context.set_tensor_address("x", allocate(64))
    context.set_tensor_address("y", allocate(output_bytes))


def short_buffer(stream, context):
    bind(context, 60)
    context.execute_async_v3(stream)
    driver.cuStreamSynchronize(stream)


def unset_address(stream, context):
    context.execute_async_v3(stream)


def no_current_context(stream, context):
    _, current = driver.cuCtxPopCurrent()
    try:
        allocate(8)
    finally:
        driver.cuCtxPushCurrent(current)


def freed_or_short_host_memory(stream, context):
    driver.cuMemcpyDtoHAsync(np.empty(1).ctypes.data, allocate(8), 8, stream)


def freed_or_unknown(stream, context):
    driver.cuMemFree(address := allocate(8))
    driver.cuMemcpyDtoH(np.empty(1).ctypes.data, address, 8)


def allocation_of_0(stream, context):
    allocate(0)


def capture_with_no_run(stream, context):
    bind(context)
    driver.cuStreamBeginCapture(stream, 1)
    try:
        context.execute_async_v3(stream)
    finally:
        driver.cuStreamEndCapture(stream)


def replay_after_the_context_was_changed(stream, context):
    bind(context)
    context.execute_async_v3(stream)
    driver.cuStreamSynchronize(stream)
    driver.cuStreamBeginCapture(stream, 1)
    context.execute_async_v3(stream)
    _, graph = driver.cuStreamEndCapture(stream)
    bind(context)
    driver.cuGraphLaunch(graph, stream)
    driver.cuStreamSynchronize(stream)


def test_a_download_is_poison_until_the_stream_is_synchronised(machine):
    driver.cuCtxPushCurrent(machine.card)
    host, stream = np.zeros(8, np.uint8), machine.card.new_stream()
    source = machine.upload(host + 7).__cuda_array_interface__["data"][0]
    driver.cuMemHostRegister(host.ctypes.data, 8, 0)
    driver.cuMemcpyDtoHAsync(host.ctypes.data, source, 8, stream)
    assert set(host) == {POISON}
    driver.cuStreamSynchronize(stream)
    assert set(host) == {7}
    driver.cuCtxPopCurrent()


@pytest.mark.parametrize(
    "misuse",
    [
        short_buffer,
        unset_address,
        no_current_context,
        freed_or_short_host_memory,
        capture_with_no_run,
        replay_after_the_context_was_changed,
        freed_or_unknown,
        allocation_of_0,
    ],
)
def test_a_misuse_is_caught(machine, misuse):
    opgraft.build(models.relu(), "m.engine", shapes=models.RELU_SHAPES)
    driver.cuCtxPushCurrent(machine.card)
    runtime = tensorrt.Runtime(None)
    engine = runtime.deserialize_cuda_engine(Path("m.engine").read_bytes())
    context = engine.create_execution_context()
    context.set_input_shape("x", (2, 8))
    with pytest.raises(Misuse, match=misuse.__name__.replace("_", " ")):
        misuse(machine.card.new_stream(), context)
    machine.card.misuses.clear()
    del runtime
    assert machine.card.misuses == ["Runtime destroyed out of order"]
    machine.card.misuses = []
    del context, engine
    machine.card.misuses = []
    driver.cuCtxPopCurrent()
