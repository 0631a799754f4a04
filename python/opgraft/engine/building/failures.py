"""Says why TensorRT refused a model, for every node at once."""

import re
from collections.abc import Collection, Sequence
from typing import Any

import onnx_ir as ir

from opgraft.engine.backend import REMEDIES, Backend, plain_words
from opgraft.errors import OpgraftError
from opgraft.onnx_model.io.storage import name_of
from opgraft.operators.base import nodes
from opgraft.support import gpu

# TensorRT-RTX's parser claims these, but its builder has no layer for them.
RTX_LACKS = ("NonMaxSuppression", "NonZero")
_QUERY_THE_DEVICE = ("RoiAlign", "MaxRoiPool")
# It has kernels for some shapes only, and some others crash it.
_FUSED = "Attention"
_QUANTISING = ("QuantizeLinear", "DequantizeLinear")
_ASYMMETRIC = re.compile("zero.point|uint8", re.IGNORECASE)
_MAX_LINES = 30
# In the names of a detector's nodes or weights. Every family has one of these modules.
_TORCHVISION_PARTS = re.compile(r"anchor_generator|rpn\.head\.|head\.classification_head\.")

_ELSEWHERE = "or run the model in ONNX Runtime"


class BuildError(OpgraftError):
    """TensorRT refused the model. Rewriting the operators in `op_types` may change that."""

    def __init__(self, message: str, op_types: Collection[str] = ()) -> None:
        super().__init__(message)
        self.op_types = set(op_types)


def _unsupported(backend: Backend, parser: Any, node: ir.Node) -> str | None:
    """Say why a node's operator cannot be built, whatever its inputs and attributes."""
    standard = not node.domain
    if standard and node.op_type in _QUERY_THE_DEVICE and not gpu.driver().gpus:
        return (
            "needs a GPU to build, because NVIDIA's implementation of it queries the device; "
            "build on a machine that has one"
        )
    lacks_layer = backend.name == "rtx" and node.op_type in RTX_LACKS
    if not lacks_layer and (
        node.domain == nodes.DOMAIN
        or parser.supports_operator(node.op_type)
        or backend.plugin_namespace(node) is not None
    ):
        return None
    if standard:
        full = 'build with `backend="tensorrt"`, ' if lacks_layer else ""
        return (
            f"is an operator that {backend.title} {backend.version} does not support; replace it "
            f"in the model, {full}{_ELSEWHERE}"
        )
    how = "pass its library with `plugins`"
    if backend.name == "rtx":
        how = 'build with `backend="tensorrt"` and `plugins`'
    return (
        f"of domain {node.domain!r} is an operator that {backend.title} does not support; export "
        "it with a standard form (`standard_forms`), replace it in the model or, if you have a "
        f"TensorRT plugin for it, {how}"
    )


def _list_nodes(
    backend: Backend, parser: Any, model: ir.Model, node_errors: dict[str, str]
) -> BuildError | None:
    """List the unsupported operators, and the other nodes that `node_errors` names."""
    defined = {(function.domain, function.name) for function in model.functions.values()}
    groups: dict[tuple[str, str], list[ir.Node]] = {}
    for node in model.graph.all_nodes():
        is_defined = (node.domain, node.op_type) in defined
        fault = None if is_defined else _unsupported(backend, parser, node)
        if not fault and (detail := node_errors.get(node.name or "")):
            remedy = f"change that node in the model, {_ELSEWHERE}"
            if node.op_type in _QUANTISING and _ASYMMETRIC.search(detail):
                remedy = "quantise the model symmetrically, to int8 with constant zero points of 0"
            fault = f"is one that {backend.title} cannot build: {detail}; {remedy}"
        if fault:
            groups.setdefault((node.op_type, fault), []).append(node)
    lines = []
    for (op_type, fault), (first, *others) in groups.items():
        more = f", like {len(others)} more," if others else ""
        lines.append(f"node {nodes.label(first)!r} ({op_type}){more} {fault}")
    if len(lines) > _MAX_LINES:
        rest = sorted({op_type for op_type, _ in list(groups)[_MAX_LINES:]})
        lines[_MAX_LINES:] = [f"and more, of the types {', '.join(rest)}"]
    if len(lines) > 1:
        lines.insert(0, f"{backend.title} cannot build this model, for {len(groups)} reasons:")
    return BuildError("\n  ".join(lines), [op_type for op_type, _ in groups]) if lines else None


def explain_parser(backend: Backend, parser: Any, model: ir.Model) -> BuildError:
    errors = [parser.get_error(index) for index in range(parser.num_errors)]
    node_errors = {error.node_name(): plain_words(error.desc()) for error in reversed(errors)}
    # The parser objects to the Cast that makes a uint8 tensor, not to the node that needs it.
    for cast in model.graph.all_nodes():
        if cast.op_type == "Cast" and "legalUINT8" in node_errors.get(cast.name or "", ""):
            del node_errors[cast.name or ""]
            for reader in cast.successors():
                node_errors[reader.name or ""] = "it takes uint8 here, which no such layer does"
    detail = plain_words(errors[0].desc()) if errors else "it gave no reason"
    return _list_nodes(backend, parser, model, node_errors) or BuildError(
        f"{backend.title} cannot parse {name_of(model)}: {detail}; change the model, {_ELSEWHERE}"
    )


def node_names(layer: Any) -> list[str]:
    return [layer.name, *re.findall(r"\[ONNX Layer: ([^\x1f]*)\]", layer.metadata)]


def explain_builder(
    backend: Backend, parser: Any, network: Any, model: ir.Model, errors: Sequence[str]
) -> BuildError:
    log = " ".join(errors)
    lacking = {
        name: "it has no layer for it"
        for layer in map(network.get_layer, range(network.num_layers))
        if f"{layer.name} has no runners" in log
        for name in node_names(layer)
    }
    if listed := _list_nodes(backend, parser, model, lacking):
        return listed
    if "for Turing" in log:
        remedy = (
            "TensorRT-RTX has few float32 and INT8 kernels for this card. Convert the model with "
            f"`opgraft convert --precision fp16`, or use full TensorRT: {REMEDIES['tensorrt']}"
        )
    elif re.search("workspace|memory", log, re.IGNORECASE):
        remedy = "raise `workspace` or lower the maximum shapes"
    elif re.search("profile|dimension|broadcast|reshape|volume", log, re.IGNORECASE):
        remedy = "check that the model works at the profile's min, opt and max shapes"
    else:
        remedy = f"change that part of the model, {_ELSEWHERE}"
    detail = f" ({plain_words(errors[0])})" if errors else ""
    return BuildError(
        f"{backend.title} could not build the engine{detail}; {remedy}",
        [_FUSED] if _FUSED in log else [],
    )


def explain_crash(backend: Backend, how: str) -> BuildError:
    if how == "SIGKILL":
        return BuildError(
            f"{backend.title} was killed while it built, most likely for lack of memory; lower "
            "the maximum shapes, or build on a larger machine"
        )
    return BuildError(
        f"{backend.title} {backend.version} crashed on this model ({how}), and nothing was "
        f'written; try another version or `backend="tensorrt"`, {_ELSEWHERE}',
        [_FUSED],
    )


def advise_on_nms(model: ir.Model) -> str | None:
    """Name the remedy for torchvision's NMS, whose result has a varying length."""
    if any(node.op_type == "NonMaxSuppression" for node in model.graph.all_nodes()):
        names = (item.name or "" for item in (*model.graph, *model.graph.initializers.values()))
        if any(map(_TORCHVISION_PARTS.search, names)):
            return (
                "This looks like a torchvision detector from torch.onnx.export. Exporting it with "
                "opgraft will work, because then no shape depends on the data: run `opgraft export "
                "torchvision:NAME --checkpoint FILE -o model.onnx`"
            )
    for node in nodes.custom_nodes(model):
        if node.op_type == "FixedNms" and (options := nodes.node_options(node))["max_outputs"] < 0:
            return (
                "torchvision's nms and batched_nms return a length that depends on the data, as "
                "does a selection such as boxes[scores > 0.5]. For a fixed length, padded with -1, "
                "call opgraft.torch.fixed_nms(boxes[None], scores[None], labels[None], "
                f"iou_threshold={options['iou_threshold']:g}, score_threshold=0.5, max_outputs=100)"
            )
    return None
