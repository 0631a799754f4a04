"""What Triton needs to know of an ONNX model or an engine, and the files that it is given."""

import contextlib
import copy
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import onnx
from onnx import helper

from opgraft import _native
from opgraft.engine.file.manifest import Manifest, manifest_path
from opgraft.engine.file.plan import read_plan
from opgraft.errors import ArgumentError, FileError, OpgraftError
from opgraft.inputs.generated.shapes import default_shapes
from opgraft.inputs.generated.values import make_inputs
from opgraft.onnx_model import tensors
from opgraft.onnx_model.analysis import custom_nodes
from opgraft.onnx_model.io.loading import Source, read_model
from opgraft.onnx_model.metadata.size_limits import Limits, read_limits
from opgraft.onnx_model.tensors import Shape, TensorSpec
from opgraft.operators.base import nodes
from opgraft.runtime.loader import engine_path
from opgraft.runtime.ort.model import OrtModel
from opgraft.runtime.ort.session import open_session
from opgraft.support import files
from opgraft.verification import cases

MODEL_FILES = {"onnxruntime": "model.onnx", "tensorrt": "model.plan"}


@dataclass
class Layout:
    backend: str
    inputs: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]
    version_files: dict[str, Path | bytes]
    graph: Callable[[], Source]  # a copy to run here; an engine's is its source
    limits: Limits
    needs_library: bool
    manifest: Manifest | None = None
    batch_limit: int | None = None  # None: no limit
    profiles: int = 1
    value_inputs: Sequence[str] = ()
    known_shapes: dict[str, Shape] = field(default_factory=dict)
    flat: bool = False  # tensors of any rank are served with one axis, which is no batch
    notes: list[str] = field(default_factory=list)


def _copy(source: Source) -> Source:
    return Source(copy.deepcopy(source.model), source.path)


def _declare_rank(value: onnx.ValueInfoProto, rank: int) -> None:
    value.doc_string = ""
    value.type.tensor_type.ClearField("shape")
    for _ in range(rank):
        value.type.tensor_type.shape.dim.add()


def _inferred_outputs(source: Source) -> list[TensorSpec]:
    """The backend compares output dims exactly with these, which may say more than the file."""
    specs = []
    for output in open_session(_copy(source), "cpu", None, True).get_outputs():
        if not (element := re.fullmatch(r"tensor\((\w+)\)", output.type)):
            raise _not_a_tensor(output.name)
        dtype = helper.tensor_dtype_to_np_dtype(onnx.TensorProto.DataType.Value(element[1].upper()))
        specs.append(TensorSpec(output.name, dtype, tuple(output.shape)))
    return specs


def _declare_hidden_ranks(source: Source, outputs: Sequence[TensorSpec]) -> bool:
    """ONNX Runtime shows an unknown rank as a scalar's, so a run must tell the two apart."""
    doubtful = {spec.name: spec for spec in outputs if spec.shape == ()}
    if not doubtful:
        return False
    try:
        with OrtModel(_copy(source), "cpu") as model:
            shapes = default_shapes(source.model, {})
            results = model.run(make_inputs(model.inputs, shapes, source.model))
    except OpgraftError as error:
        for value in source.model.graph.output:
            if value.name in doubtful and not value.type.tensor_type.HasField("shape"):
                raise ArgumentError(
                    f"Triton needs the rank of {value.name!r}, which the model does not declare "
                    f"and no run could show ({error}); export the model with its outputs' shapes"
                ) from error
        return False
    hidden = [v for v in source.model.graph.output if v.name in doubtful and results[v.name].ndim]
    for value in hidden:
        value.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(
            doubtful[value.name].dtype
        )
        _declare_rank(value, results[value.name].ndim)
    return bool(hidden)


def _not_a_tensor(name: str) -> ArgumentError:
    return ArgumentError(
        f"Triton cannot serve {name!r}, which is not a tensor; export the model with tensors only "
        "as its inputs and outputs"
    )


def _data_files(source: Source, folder: Path) -> dict[str, Path]:
    found = {}
    for data in source.data_files():
        if not data.is_relative_to(folder) or ".." in data.relative_to(folder).parts:
            raise FileError(
                f"the external data {data} is outside the model's folder; save the model again"
            )
        found[str(data.relative_to(folder))] = data
    if MODEL_FILES["onnxruntime"] in found:
        raise FileError(
            f"{source.name} keeps its weights in a file with the name that Triton needs for the "
            "model itself; save it again with another name for its external data"
        )
    return found


def _onnx_layout(path: Path) -> Layout:
    source = read_model(path)
    model = source.model
    notes = custom_nodes.unused_libraries(model, source.name)
    for value in (*model.graph.input, *model.graph.output):
        if value.type.WhichOneof("value") not in ("tensor_type", None):
            raise _not_a_tensor(value.name)
    data = _data_files(source, (source.path or path).parent)
    if changed := bool(open_ranks := tensors.any_rank_values(model)):
        notes.append("Triton needs a rank, so tensors of any rank are served flat")
        for value in open_ranks:
            _declare_rank(value, 1)
    outputs: Sequence[TensorSpec]
    try:
        outputs = _inferred_outputs(source)
    except ArgumentError:
        raise
    except OpgraftError as error:
        outputs = tensors.output_specs(model)
        notes.append(f"the outputs' dims are as the file declares them, and unchecked: {error}")
    else:
        if _declare_hidden_ranks(source, outputs):
            outputs, changed = _inferred_outputs(source), True
    ours = bool(nodes.custom_nodes(model))
    if ours and not _native.CUDA_VERSION:
        notes.append("this opgraft has no CUDA kernels, so its nodes will run on the server's CPU")
    return Layout(
        "onnxruntime",
        tensors.input_specs(model),
        outputs,
        {**data, MODEL_FILES["onnxruntime"]: model.SerializeToString() if changed else path},
        lambda: _copy(source),
        read_limits(model, source.name),
        ours,
        flat=bool(open_ranks),
        notes=notes,
    )


def _covered_batches(manifest: Manifest) -> int:
    """The batcher may form any size from 1 up, so the profiles must cover them without a gap."""
    limit = 0
    ranges = [[r for r in profile.values() if r.min] for profile in manifest.shape_profiles()]
    for low, high in sorted(
        (max(r.min[0] for r in rs), min(r.max[0] for r in rs)) for rs in ranges if rs
    ):
        if low <= limit + 1:
            limit = max(limit, high)
    return limit


def _engine_layout(path: Path) -> Layout:
    plan = read_plan(path)
    if (manifest := plan.manifest) is None:
        raise FileError(
            f"{path} has no manifest, which lists its tensors; copy {manifest_path(path).name} "
            "beside it, or rebuild it with `opgraft build`"
        )
    name, rtx = MODEL_FILES["tensorrt"], manifest.backend == "rtx"
    layout = Layout(
        "tensorrt",
        [tensor.spec() for tensor in manifest.inputs],
        [tensor.spec() for tensor in manifest.outputs],
        # From memory, so that they still belong together if the engine is being rebuilt.
        {str(manifest_path(name)): manifest.encode(), name: plan.data},
        lambda: cases.source_of(path, manifest, None),
        manifest.limits(),
        manifest.uses_plugins and not manifest.target.version_compatible,
        manifest,
        _covered_batches(manifest),
        len(manifest.profiles),
        [tensor.name for tensor in manifest.inputs if tensor.decides_shapes],
        {name: limits.opt for name, limits in manifest.shape_profiles()[0].items()},
    )
    if scalars := [spec.name for spec in (*layout.inputs, *layout.outputs) if spec.shape == ()]:
        problem = (
            f"Triton's tensorrt backend cannot serve the scalar {scalars[0]!r}; serve the ONNX "
            "model, or give that tensor the shape (1,) and build again"
        )
        if not rtx:
            raise ArgumentError(problem)
        layout.notes.append(problem)
    if rtx:
        layout.notes.insert(
            0,
            "this is a TensorRT-RTX plan, which Triton's stock tensorrt backend cannot load; build "
            "with --backend tensorrt, or serve the ONNX model",
        )
    elif not manifest.target.version_compatible:
        layout.notes.append(
            f"the server must have TensorRT {plan.version} and a GPU like {manifest.target.gpu}"
        )
    return layout


def read_layout(path: Path) -> Layout:
    layout = _engine_layout(path) if engine_path(path) else _onnx_layout(path)
    if layout.limits:
        layout.notes.append(
            "Triton does not enforce the model's size limits, and results outside them are wrong; "
            f"clients must keep to {', '.join(layout.limits.describe())}"
        )
    return layout


def served_layout(version: Path) -> Layout | None:
    """Describe what a version's folder holds, or return None if that cannot be told."""
    for name in MODEL_FILES.values():
        with contextlib.suppress(OpgraftError):
            return read_layout(files.check_readable(version / name, "model"))
    return None
