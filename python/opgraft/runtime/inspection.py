"""Describes a model or an engine without running it, and so without a GPU."""

from collections.abc import Iterable
from typing import Any

from opgraft import files, gpu
from opgraft.engine.backend import TITLES
from opgraft.engine.plan import read_plan
from opgraft.graph import functions, nodes, precisions, tensors
from opgraft.graph.limits import read_limits
from opgraft.graph.storage import inline_functions, read_model
from opgraft.graph.tensors import TensorSpec
from opgraft.runtime.engine_model import EngineModel
from opgraft.runtime.loader import engine_path


def _tensor(spec: TensorSpec) -> dict[str, Any]:
    dtype = "unknown" if spec.dtype == tensors.UNKNOWN else spec.dtype.name
    facts = {"name": spec.name, "dtype": dtype, "shape": spec.shape}
    return facts if spec.type_text == dtype else facts | {"type": spec.type_text}


def _tensors(specs: Iterable[TensorSpec]) -> list[dict[str, Any]]:
    return list(map(_tensor, specs))


def _inspect_onnx(path: files.PathLike) -> dict[str, Any]:
    source = read_model(path)
    model = source.model
    with_forms = {function.name for function in model.functions if function.domain == nodes.DOMAIN}
    local = {f"{f.domain}::{f.name}" for f in model.functions if f.domain != nodes.DOMAIN}
    model = inline_functions(model)
    others = {
        f"{node.domain}::{node.op_type}"
        for node in nodes.all_nodes(model)
        if node.domain not in (*nodes.STANDARD_DOMAINS, nodes.DOMAIN)
    }
    return {
        "kind": "ONNX model",
        "producer": f"{model.producer_name} {model.producer_version}".strip(),
        "opset": functions.opset_version(model),
        "precision": precisions.precision(model),
        "node_count": sum(1 for _ in nodes.all_nodes(model)),
        "external_data": [str(file) for file in source.data_files()],
        "other_custom_operators": sorted(others),
        "local_functions": sorted(local),
        "limits": read_limits(model, source.name).describe(),
        "inputs": _tensors(tensors.input_specs(model)),
        "defaults": _tensors(tensors.default_specs(model)),
        "outputs": _tensors(tensors.output_specs(model)),
        "profiles": [],
        "nodes": [
            {
                "name": nodes.label(node),
                "op_type": node.op_type,
                "implementation": "kernel or standard form"
                if node.op_type in with_forms
                else "kernel only",
                "options": nodes.node_options(node),
            }
            for node in nodes.custom_nodes(model)
        ],
    }


def _inspect_engine(path: files.PathLike) -> dict[str, Any]:
    plan = read_plan(path)
    kind = f"{TITLES[plan.backend]} engine"
    if plan.manifest:
        return {
            "kind": kind,
            **plan.manifest.model_dump(),
            "limits": plan.manifest.limits().describe(),
        }
    facts = {"kind": kind, "builder": plan.version, "bytes": len(plan.data), "nodes": []}
    if not gpu.driver().gpus:
        note = "this plan has no manifest, so its tensors can be read only on a GPU"
        return facts | {"note": note, "inputs": [], "outputs": [], "profiles": []}
    with EngineModel(plan) as model:
        return facts | {
            "inputs": _tensors(model.inputs),
            "outputs": _tensors(model.outputs),
            "profiles": [{name: r._asdict() for name, r in p.items()} for p in model.profiles],
        }


def inspect(path: files.PathLike) -> dict[str, Any]:
    return _inspect_engine(path) if engine_path(path) else _inspect_onnx(path)
