"""Seeded ways to damage a detector's file, from barely noticeable to ruinous."""

import copy

import numpy as np
from onnx import helper, numpy_helper


def _strength(rng):
    return 10 ** rng.uniform(-2, 0)


def _change_weights(model, rng, change, ranks=(2, 4)):
    weights = [
        tensor
        for tensor in model.graph.initializer
        if len(tensor.dims) in ranks and np.prod(tensor.dims) >= 16
        if tensor.data_type in (tensor.FLOAT, tensor.FLOAT16, tensor.INT8)
        if numpy_helper.to_array(tensor).any()
    ]
    tensor = weights[rng.integers(len(weights))]
    old = numpy_helper.to_array(tensor)
    new = change(old.astype(np.float64))
    if old.dtype == np.int8:
        new = np.rint(new).clip(-127, 127)
    tensor.CopyFrom(numpy_helper.from_array(new.astype(old.dtype), tensor.name))


def apply(model, name, op_type, *constants, **attributes):
    """Put a node after the input `name`, or before the output of that name."""
    graph, inner = model.graph, f"{name}_inner"
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [inner if one == name else one for one in names]
    held = [numpy_helper.from_array(array, f"{inner}{n}") for n, array in enumerate(constants)]
    graph.initializer.extend(held)
    is_input = name == graph.input[0].name
    source, result = (name, inner) if is_input else (inner, name)
    node = helper.make_node(op_type, [source, *(t.name for t in held)], [result], **attributes)
    graph.node.insert(0 if is_input else len(graph.node), node)


def noisy_weights(model, rng):
    _change_weights(model, rng, lambda w: w + rng.normal(0, 2 * _strength(rng) * w.std(), w.shape))


def weaker_weights(model, rng):
    _change_weights(model, rng, lambda w: w * (1 - _strength(rng)))


def dead_channels(model, rng):
    def change(weights):
        weights[rng.choice(len(weights), int(len(weights) * _strength(rng) / 2) + 1)] = 0
        return weights

    _change_weights(model, rng, change)


def mirrored_kernels(model, rng):
    _change_weights(model, rng, lambda w: np.flip(w, rng.integers(1, 4)), ranks=[4])


def darker_input(model, rng):
    apply(model, "images", "Mul", np.float32(1 - 0.8 * _strength(rng)))


def tinted_input(model, rng):
    apply(model, "images", "Add", np.float32(rng.normal(0, _strength(rng) / 2, (3, 1, 1))))


def swapped_colours(model, rng):
    apply(model, "images", "Gather", np.roll([2, 1, 0], rng.integers(3)), axis=1)


def shifted_input(model, rng):
    pads, axis, by = np.zeros(8, np.int64), rng.integers(2, 4), rng.integers(1, 3)
    pads[axis], pads[axis + 4] = by, -by
    apply(model, "images", "Pad", pads)


def stretched_boxes(model, rng):
    apply(model, "boxes", "Mul", np.float32(1 + rng.normal(0, _strength(rng) / 10, 4)))


def lower_scores(model, rng):
    apply(model, "scores", "Pow", np.float32(1 + 5 * _strength(rng)))


def fainter_masks(model, rng):
    apply(model, "masks", "Mul", np.float32(1 - _strength(rng) / 2))


def confused_labels(model, rng):
    apply(model, "labels", "Min", np.int64(rng.integers(1, 3)))


DAMAGES = (
    *(noisy_weights, weaker_weights, dead_channels, mirrored_kernels),
    *(darker_input, tinted_input, swapped_colours, shifted_input),
    *(stretched_boxes, lower_scores, fainter_masks, confused_labels),
)


def damaged(model, damage, seed):
    damage(model := copy.deepcopy(model), np.random.default_rng(seed))
    return model
