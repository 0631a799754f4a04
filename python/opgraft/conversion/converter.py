"""`opgraft convert`: changes a model's precision or operators."""

from dataclasses import dataclass

import onnx

from opgraft import files
from opgraft.errors import ArgumentError, choices
from opgraft.graph import nodes, rewrites, saving, storage, tensors
from opgraft.graph.precision import convert_to_float16

PRECISIONS = ("fp32", "fp16")
OPS = ("standard", "custom")


@dataclass(frozen=True)
class ConvertedModel:
    precision: str
    inlined_nodes: int
    adopted_nodes: int


Conversion = ConvertedModel


def check_precision(precision: str) -> None:
    if precision not in PRECISIONS:
        raise ArgumentError(f"unknown precision {precision!r}; {choices(precision, PRECISIONS)}")


def convert(
    model: files.PathLike | onnx.ModelProto,
    path: files.PathLike,
    *,
    precision: str | None = None,
    ops: str | None = None,
    fp16_io: bool = False,
) -> ConvertedModel:
    """Write a converted copy of a model.

    Args:
        precision: "fp16" puts half precision into the graph.
        ops: "standard" inlines our nodes' standard forms. "custom" turns ONNX's own nodes into
            ours where we have the operator.
        fp16_io: let the inputs and outputs of float16 nodes be float16 too.
    """
    check_precision(precision or "fp32")
    if ops is not None and ops not in OPS:
        raise ArgumentError(f"unknown ops {ops!r}; {choices(ops, OPS)}")
    if fp16_io and precision != "fp16":
        raise ArgumentError("float16 inputs and outputs need --precision fp16")
    source = storage.read_model(model)
    files.check_writable(path, *source.data_files())
    if precision == "fp32" and tensors.precision(source.model) != "fp32":
        raise ArgumentError(
            f"{source.name} is in {tensors.precision(source.model)}, and its lost digits cannot be "
            "restored; export it again in fp32"
        )
    proto = source.with_weights()
    adopted = rewrites.adopt_standard_nodes(proto) if ops == "custom" else 0
    # Before inlining, so that our nodes' coordinates stay in float32.
    if precision == "fp16":
        convert_to_float16(proto, keep_io=not fp16_io)
    inlined = len(nodes.custom_nodes(proto)) if ops == "standard" else 0
    if ops == "standard":
        rewrites.inline_standard_forms(proto)
    saving.save_model(proto, path)
    return ConvertedModel(tensors.precision(proto), inlined, adopted)
