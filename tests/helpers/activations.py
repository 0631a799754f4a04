"""Asks TensorRT-RTX how much memory an engine needs beyond its inputs, outputs and weights."""

import re

import pytest


def activation_bytes(model, shapes):
    """Build the model as it is. `shapes` has (min, opt, max) for each input, or for its values."""
    trt = pytest.importorskip("tensorrt_rtx")
    lines = []

    class Logger(trt.ILogger):
        def log(self, severity, message):
            lines.append(message)

    logger = Logger()
    builder = trt.Builder(logger)
    network, config = builder.create_network(), builder.create_builder_config()
    parser = trt.OnnxParser(network, logger)
    assert parser.parse(model.SerializeToString()), parser.get_error(0)
    profile = builder.create_optimization_profile()
    for tensor in map(network.get_input, range(network.num_inputs)):
        set_range = profile.set_shape_input if tensor.is_shape_tensor else profile.set_shape
        set_range(tensor.name, *shapes[tensor.name])
    config.add_optimization_profile(profile)
    assert builder.build_serialized_network(network, config)
    (needed,) = re.findall(r"Total Activation Memory: (\d+)", "\n".join(lines))
    return int(needed)
