"""Describes a model or an engine without running it, and so without a GPU."""

from collections.abc import Iterable
from typing import Any

from opgraft.engine.backend import TITLES
from opgraft.engine.plan import read_plan
from opgraft.errors import OpgraftError
from opgraft.onnx_model import tensors
from opgraft.onnx_model.analysis import contents, precisions
from opgraft.onnx_model.io import external_data
from opgraft.onnx_model.io.storage import inline_functions, load_model
from opgraft.onnx_model.metadata import detector
from opgraft.onnx_model.metadata.size_limits import read_limits
from opgraft.onnx_model.tensors import TensorSpec
from opgraft.operators.base import nodes
from opgraft.runtime.loader import engine_path
from opgraft.runtime.tensorrt.model import EngineModel
from opgraft.support import files, gpu
from opgraft.support.libraries import Plugins, tensorrt_plugins


def _tensors(specs: Iterable[TensorSpec]) -> list[dict[str, Any]]:
    described = []
    for spec in specs:
        dtype = "unknown" if spec.dtype == tensors.UNKNOWN else spec.dtype.name
        facts = {"name": spec.name, "dtype": dtype, "shape": spec.shape}
        described.append(facts if spec.type_text == dtype else facts | {"type": spec.type_text})
    return described


def _inspect_onnx(path: files.PathLike, layers: bool) -> dict[str, Any]:
    stored = load_model(path)
    model = inline_functions(stored)
    with_forms = {name for domain, name, _ in stored.functions if domain == nodes.DOMAIN}
    implementations = dict.fromkeys(with_forms, "kernel or standard form")
    local = {f"{domain}::{name}" for domain, name, _ in stored.functions if domain != nodes.DOMAIN}
    others = [node for node in model.graph.all_nodes() if node.domain not in ("", nodes.DOMAIN)]
    outputs = tensors.output_specs(model)
    record = detector.read_detections(model.metadata_props, [spec.name for spec in outputs])
    images = detector.read_images(model.metadata_props) if record else {}
    return {
        "kind": "ONNX model",
        "producer": " ".join(filter(None, [model.producer_name, model.producer_version])),
        "opset": model.opset_imports.get("", 0),
        "opsets": contents.opsets(stored),
        "ir_version": model.ir_version,
        "precision": precisions.precision(model),
        "node_count": sum(1 for _ in model.graph.all_nodes()),
        "operators": contents.operator_counts(model),
        "weights": contents.weight_totals(model),
        "external_data": [str(file) for file in external_data.data_files(stored)],
        "other_custom_operators": sorted(set(map(contents.operator_name, others))),
        "local_functions": sorted(local),
        "limits": read_limits(model, str(path)).describe(),
        "detections": record and record.model_dump(),
        "stored_images": sum(map(len, images.values())),
        "inputs": _tensors(tensors.input_specs(model)),
        "defaults": _tensors(tensors.default_specs(model)),
        "outputs": _tensors(outputs),
        "profiles": [],
        "nodes": [
            {
                "name": nodes.label(node),
                "op_type": node.op_type,
                "implementation": implementations.get(node.op_type, "kernel only"),
                "options": nodes.node_options(node),
            }
            for node in nodes.custom_nodes(model)
        ],
    } | ({"layers": contents.list_nodes(model)} if layers else {})


def _engine_layer(layer: dict[str, Any]) -> dict[str, Any]:
    def described(tensor: dict[str, Any]) -> dict[str, Any]:
        shape = [None if extent == -1 else extent for extent in tensor.get("Dimensions", ())]
        dtype = tensor.get("Datatype") or tensor.get("Format/Datatype", "unknown")
        return {"name": tensor.get("Name"), "dtype": dtype, "shape": shape}

    return {
        "name": layer.get("Name"),
        "op_type": layer.get("LayerType"),
        "module": None,
        "inside": None,
        "inputs": list(map(described, layer.get("Inputs", ()))),
        "outputs": list(map(described, layer.get("Outputs", ()))),
    }


def inspect(
    path: files.PathLike, layers: bool = False, plugins: Plugins = (), allow_host_code: bool = False
) -> dict[str, Any]:
    """`plugins` and `allow_host_code` are for an engine that has to be loaded to be read."""
    if not engine_path(path):
        return _inspect_onnx(path, layers)
    plan, libraries = read_plan(path), tensorrt_plugins(plugins)
    facts: dict[str, Any] = {"kind": f"{TITLES[plan.backend]} engine"}
    if plan.manifest:
        facts |= plan.manifest.model_dump() | {"limits": plan.manifest.limits().describe()}
        if not layers:
            return facts
    else:
        facts |= {"builder": plan.version, "bytes": len(plan.data), "nodes": []}
    if not gpu.driver().gpus:
        if layers:
            raise OpgraftError(
                f"TensorRT lists the layers of {path} only on a GPU, and {gpu.driver().problem}; "
                "leave out `layers`, or inspect the ONNX model that it was built from"
            )
        note = "this plan has no manifest, so its tensors can be read only on a GPU"
        return facts | {"note": note, "inputs": [], "outputs": [], "profiles": []}
    on_layer = (lambda *_: None) if layers else None  # only a profiled engine lists its layers
    with EngineModel(plan, libraries, allow_host_code, on_layer=on_layer) as model:
        if not plan.manifest:
            facts |= {"inputs": _tensors(model.inputs), "outputs": _tensors(model.outputs)}
            facts["profiles"] = [{n: r._asdict() for n, r in p.items()} for p in model.profiles]
        if layers:
            facts["layers"] = list(map(_engine_layer, model.layers))
    if layers and not any(layer["op_type"] for layer in facts["layers"]):
        facts["note"] = "for its layers' types and shapes, use `opgraft build --layer-details`"
    return facts
