"""What Triton needs to know of an ONNX model or an engine, and the files that it gets."""

import re
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import onnx_ir as ir

from opgraft import _native
from opgraft.api.convert import convert
from opgraft.engine.plan import Manifest, manifest_path, read_plan
from opgraft.engine.profiles import Profile
from opgraft.errors import ArgumentError, FileError, OpgraftError
from opgraft.inputs.generated.shapes import default_shapes
from opgraft.inputs.generated.values import make_inputs
from opgraft.onnx_model import custom_nodes, tensors
from opgraft.onnx_model.io import external_data, serde
from opgraft.onnx_model.io.storage import load_model, path_of
from opgraft.onnx_model.metadata import size_limits, versioned
from opgraft.onnx_model.metadata.size_limits import Limits, read_limits
from opgraft.onnx_model.tensors import TensorSpec
from opgraft.operators.base import nodes
from opgraft.runtime.loader import engine_path
from opgraft.runtime.ort.model import OrtModel
from opgraft.runtime.ort.session import open_session
from opgraft.support.libraries import ort_libraries
from opgraft.verification.subjects import source_of

_BITS = 8, 16, 32, 64
MODEL_FILES = {"onnxruntime": "model.onnx", "tensorrt": "model.plan"}
# Triton's name for each of NumPy's types that it has.
TYPES = {f"{sign}int{bits}": f"{sign.upper()}INT{bits}" for sign in ("", "u") for bits in _BITS}
TYPES |= {f"float{bits}": f"FP{bits}" for bits in _BITS[1:]}
TYPES |= {"bool": "BOOL", "bfloat16": "BF16", "object": "STRING"}


@dataclass
class ServedModel:
    backend: str
    inputs: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]
    version_files: dict[str, Path | bytes]
    graph: Callable[[], ir.Model]  # to run here; for an engine, the model that it was built from
    limits: Limits
    needs_library: bool
    manifest: Manifest | None = None
    profiles: Sequence[Profile] = ()
    value_inputs: Sequence[str] = ()
    flat: bool = False  # tensors of any rank are served with one axis, which is no batch
    on_cpu: bool = False  # the server is to run it without a GPU
    notes: list[str] = field(default_factory=list)

    @property
    def tensors(self) -> list[TensorSpec]:
        return [*self.inputs, *self.outputs]


def _check_tensors(specs: Iterable[TensorSpec]) -> None:
    for spec in specs:
        has_elements = spec.shape is not None and 0 not in spec.shape
        if not (spec.is_plain and spec.dtype.name in TYPES and has_elements):
            raise ArgumentError(
                f"Triton cannot serve {spec.name!r} ({spec.type_text}, {spec.shape_text}), which "
                "is not a tensor of a common type and a known rank, or is always empty; export the "
                "model with other inputs and outputs"
            )


def _declare_rank(value: ir.Value, rank: int) -> None:
    value.doc_string, value.shape = None, ir.Shape([None] * rank)


def _inferred_outputs(model: ir.Model) -> list[TensorSpec]:
    """The backend compares output dims exactly with these, which may say more than the file."""
    specs = {spec.name: spec for spec in tensors.output_specs(model)}
    for output in open_session(model, "cpu", None, True).get_outputs():
        if element := re.fullmatch(r"tensor\((\w+)\)", output.type):
            dtype = ir.DataType[element[1].upper()].numpy()
            specs[output.name] = TensorSpec(output.name, dtype, tuple(output.shape))
    return list(specs.values())


def _declare_hidden_ranks(model: ir.Model, outputs: Sequence[TensorSpec]) -> bool:
    """ONNX Runtime reports an unknown rank as a scalar, so a run must tell the two apart."""
    scalars = {spec.name for spec in outputs if spec.is_plain and spec.shape == ()}
    if not (doubtful := [value for value in model.graph.outputs if value.name in scalars]):
        return False
    try:
        with OrtModel(model, "cpu") as loaded:
            results = loaded.run(make_inputs(loaded.inputs, default_shapes(model, {}), model))
    except OpgraftError as error:
        if unknown := [value.name for value in doubtful if value.shape is None]:
            raise ArgumentError(
                f"Triton needs the rank of {unknown[0]!r}, which the model does not declare and "
                f"no run could show ({error}); export the model with its outputs' shapes"
            ) from error
        return False
    hidden = [(value, array) for value in doubtful if (array := results[value.name or ""]).ndim]
    for value, array in hidden:
        value.dtype = ir.DataType.from_numpy(array.dtype)
        _declare_rank(value, array.ndim)
    return bool(hidden)


def _data_files(model: ir.Model, path: Path) -> dict[str, Path]:
    found, folder = {}, (path_of(model) or path).parent
    for data in external_data.data_files(model):
        if not data.is_relative_to(folder) or ".." in data.relative_to(folder).parts:
            raise FileError(
                f"the external data {data} is outside the model's folder; save the model again"
            )
        found[str(data.relative_to(folder))] = data
    if MODEL_FILES["onnxruntime"] in found:
        raise FileError(
            f"{path} keeps its weights in a file with the name that Triton needs for the "
            "model itself; save it again with another name for its external data"
        )
    return found


def _read_onnx(path: Path, on_cpu: bool) -> ServedModel:
    model = load_model(path)
    notes = custom_nodes.unused_libraries(model, str(path))
    values = [*model.graph.inputs, *model.graph.outputs]
    data = _data_files(model, path)
    open_ranks = [value for value in values if value.doc_string == nodes.ANY_RANK]
    # The conversion for a CPU has recorded its original's path, which a server should not get.
    changed = on_cpu and bool(model.metadata_props.pop(versioned.SOURCE_KEY, None))
    if open_ranks:
        changed = True
        notes.append("Triton needs a rank, so tensors of any rank are served flat")
        for value in open_ranks:
            _declare_rank(value, 1)
    _check_tensors(inputs := tensors.input_specs(model))
    try:
        outputs = _inferred_outputs(model)
    except OpgraftError as error:
        outputs = list(tensors.output_specs(model))
        notes.append(f"the outputs' dims are as the file declares them, and unchecked: {error}")
    else:
        if _declare_hidden_ranks(model, outputs):
            outputs, changed = _inferred_outputs(model), True
    content = serde.to_proto(model).SerializeToString() if changed else path
    ours = bool(nodes.custom_nodes(model))
    if ours and not (on_cpu or _native.CUDA_VERSION):
        notes.append("this opgraft has no CUDA kernels, so its nodes will run on the server's CPU")
    return ServedModel(
        "onnxruntime",
        inputs,
        outputs,
        {**data, MODEL_FILES["onnxruntime"]: content},
        lambda: model,
        read_limits(model, str(path)),
        ours,
        flat=bool(open_ranks),
        on_cpu=on_cpu,
        notes=notes,
    )


def _read_engine(path: Path) -> ServedModel:
    plan = read_plan(path)
    if (manifest := plan.manifest) is None:
        raise FileError(
            f"{path} has no manifest, which lists its tensors; copy {manifest_path(path).name} "
            "beside it, or rebuild it with `opgraft build`"
        )
    name, rtx = MODEL_FILES["tensorrt"], manifest.backend == "rtx"
    served = ServedModel(
        "tensorrt",
        [tensor.spec() for tensor in manifest.inputs],
        [tensor.spec() for tensor in manifest.outputs],
        # From memory, so that they still belong together if the engine is being rebuilt.
        {str(manifest_path(name)): manifest.encode(), name: plan.data},
        lambda: source_of(path, manifest, None),
        manifest.limits(),
        manifest.uses_plugins and not manifest.target.version_compatible,
        manifest,
        manifest.shape_profiles(),
        [tensor.name for tensor in manifest.inputs if tensor.decides_shapes],
    )
    if rtx:
        served.notes.append(
            "this is a TensorRT-RTX plan, which Triton's stock tensorrt backend cannot load; build "
            "it with `opgraft build --backend tensorrt`, or serve the ONNX model"
        )
    elif not manifest.target.version_compatible:
        served.notes.append(
            f"the server must have TensorRT {plan.version} and a GPU like {manifest.target.gpu}"
        )
    if scalars := [spec.name for spec in served.tensors if spec.shape == ()]:
        problem = (
            f"Triton's tensorrt backend cannot serve the scalar {scalars[0]!r}; serve the ONNX "
            "model, or give that tensor the shape (1,) and build again"
        )
        if not rtx:
            raise ArgumentError(problem)
        served.notes.append(problem)
    return served


def read_served_model(path: Path, on_cpu: bool = False) -> ServedModel:
    served = _read_engine(path) if engine_path(path) else _read_onnx(path, on_cpu)
    _check_tensors(served.tensors)
    # An empty input gives no result that could be wrong.
    if any(rule != (">=", *size_limits.names(rule), 1) for rule in served.limits.rules):
        served.notes.append(
            "Triton does not enforce the model's size limits, and results outside them are wrong; "
            f"clients must keep to {', '.join(served.limits.describe())}"
        )
    return served


def read_for_cpu(path: Path, inputs: Sequence[str]) -> ServedModel:
    """Serve the checked result of `convert`. Its rows are as independent as the original's."""
    if engine_path(path):
        raise ArgumentError("an engine runs only on a GPU; serve its ONNX model on a CPU")
    with tempfile.TemporaryDirectory(prefix="opgraft-") as folder:
        converted = Path(folder, path.name)
        convert(path, converted, target="cpu", inputs=inputs or None, plugins=ort_libraries())
        served = read_served_model(converted, on_cpu=True)
        served.version_files = {
            name: content.read_bytes() if isinstance(content, Path) else content
            for name, content in served.version_files.items()
        }
    served.graph = lambda: load_model(path)
    return served
