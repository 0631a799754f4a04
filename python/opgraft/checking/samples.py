"""Makes up valid inputs for a model: real boxes, masks with shapes, and indices in range."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from opgraft.errors import ArgumentError
from opgraft.graph import nodes, tensors
from opgraft.graph.tensors import Shape, TensorSpec
from opgraft.ops.arrays import Array, is_float
from opgraft.ops.samples import Maker, boxes, indices

MAX_ELEMENTS = 2**31

# These pass their first input's values through, so its role is theirs.
_TRANSPARENT = {
    "Cast",
    "Concat",
    "Expand",
    "Flatten",
    "Identity",
    "Reshape",
    "Slice",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
}


def _roles(model: onnx.ModelProto, shapes: Mapping[str, Shape]) -> dict[str, Maker]:
    """Work out what each input stands for from the nodes that it feeds."""
    producers = {name: node for node in nodes.all_nodes(model) for name in node.output}
    known = {weight.name: tuple(weight.dims) for weight in model.graph.initializer} | dict(shapes)

    def origin(name: str) -> str:
        for _ in producers:
            if name not in producers or producers[name].op_type not in _TRANSPARENT:
                break
            name = producers[name].input[0]
        return name

    roles: dict[str, Maker] = {}
    for node in nodes.all_nodes(model):
        sources = [origin(name) for name in node.input]
        data = known.get(sources[0], ()) if sources else ()
        if node.domain == nodes.DOMAIN:
            record, given = nodes.record_of(node), [known.get(name, ()) for name in sources]
            makers = record.makers(nodes.node_options(node), given)
            for source, name in zip(sources, record.description.input_names, strict=True):
                if name in makers:
                    roles[source] = makers[name]
        elif node.op_type == "RoiAlign" and len(data) == 4:
            scale = next((a.f for a in node.attribute if a.name == "spatial_scale"), 1.0)
            roles.setdefault(sources[1], boxes([side / scale for side in data[2:]]))
            roles.setdefault(sources[2], indices(0, data[0]))
        elif node.op_type in ("Gather", "GatherElements") and data and sources[0] == node.input[0]:
            axis = next((a.i for a in node.attribute if a.name == "axis"), 0)
            roles.setdefault(sources[1], indices(0, data[axis % len(data)]))
    return roles


def _values(
    rng: np.random.Generator,
    spec: TensorSpec,
    shape: Shape,
    role: Maker | None,
    longest: int,
    attempt: int,
) -> Array:
    if role and (values := role(rng, shape)) is not None:
        return values
    if is_float(spec.dtype):
        if attempt == 1:
            return 1 - rng.random(shape, np.float32)
        return rng.standard_normal(shape, np.float32) * (1, 1, 16, 1000)[attempt]
    if spec.dtype == np.uint8:
        return rng.integers(0, 256, shape, np.uint8)
    if "len" in spec.name.lower() and len(shape) == 1:
        return rng.integers(longest // 2, longest, shape, endpoint=True)
    # Valid as a flag, a mask and an index into nearly anything.
    return rng.integers(0, 2, shape)


def make_inputs(
    specs: Sequence[TensorSpec],
    shapes: Mapping[str, Shape],
    model: onnx.ModelProto | None,
    seed: int = 0,
    *,
    attempt: int = 0,
) -> dict[str, Array]:
    rng = np.random.default_rng([seed, attempt] if attempt else seed)
    roles = _roles(model, shapes) if model else {}
    longest = max((shape[-1] for shape in shapes.values() if len(shape) > 1), default=1)
    inputs = {}
    for spec in specs:
        shape = shapes[spec.name]
        if spec.dtype == object or math.prod(shape) > MAX_ELEMENTS:
            raise ArgumentError(
                f"cannot make up {spec.dtype} {shape} for input {spec.name!r}; pass --inputs"
            )
        values = _values(rng, spec, shape, roles.get(spec.name), longest, attempt)
        inputs[spec.name] = np.asarray(values).astype(spec.dtype)
    return inputs


def default_shapes(model: onnx.ModelProto, given: Mapping[str, Shape]) -> dict[str, Shape]:
    return tensors.guess_shapes(tensors.input_specs(model), given, tensors.example_shapes(model))
