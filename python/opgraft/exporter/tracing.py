"""From a module to a named ONNX graph, and to what the graph assumes about sizes."""

import ast
import contextlib
import inspect
import re
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from unittest import mock

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes.common import ShapeInferencePass
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.onnx._internal.exporter._flags import set_onnx_exporting_flag

from opgraft.errors import OpgraftError
from opgraft.exporter import errors, translation
from opgraft.exporter.custom_ops import torchvision_ops
from opgraft.exporter.custom_ops.user_operators import UserOperators
from opgraft.exporter.dynamic_shapes.dimensions import Dimensions, DynamicAxis
from opgraft.exporter.dynamic_shapes.guards import Guards
from opgraft.exporter.module.example import Example, fresh_copy
from opgraft.exporter.module.interception import TRACED_WRONGLY, Handler, Intercept, traceable
from opgraft.exporter.module.reference import Reference
from opgraft.exporter.translation import LATER_OPSET, OPSET
from opgraft.onnx_model import editing
from opgraft.onnx_model.io import external_data, serde
from opgraft.onnx_model.metadata.size_limits import Term
from opgraft.onnx_model.passes.opset import add_standard_forms
from opgraft.operators.base import nodes
from opgraft.verification.reports import Feed

_SCOPES = "pkg.torch.onnx.name_scopes"

_Exported = tuple[ir.Model, ExportedProgram | None]  # a script has no program


def _name_tensors(model: ir.Model, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    graph = model.graph
    given = dict(zip(graph.inputs, inputs, strict=True))
    for index, name in enumerate(outputs):
        value = graph.outputs[index]
        # A value has one name, so one that is returned as it came, or twice, needs a copy.
        if value in given or value.producer() is None:
            copy = ir.node("Identity", [value])
            copy.outputs[0].type, copy.outputs[0].shape = value.type, value.shape
            graph.append(copy)
            value = graph.outputs[index] = copy.outputs[0]
        given[value] = name
    inner = [value for value in editing.all_values(model) if value not in given]
    names = editing.NamePool([*inputs, *outputs, *map(editing.name, inner)])
    for value in inner:
        wanted = editing.name(value).removeprefix("module.")  # as `_FlatModule` holds it
        if wanted != value.name or wanted in (*inputs, *outputs):
            value.name = names.fresh(wanted)
    for value, name in given.items():
        value.name = name


def _name_dimensions(
    model: ir.Model, dimensions: Dimensions, feed: Feed, symbols: Mapping[str, str]
) -> None:
    """`symbols` maps torch's names of dimensions to the user's."""

    def renamed(size: int | ir.SymbolicDim) -> int | str | None:
        if isinstance(size, int):
            return size
        return size.value and re.sub(r"\w+", lambda m: symbols.get(m[0], m[0]), size.value)

    for value in editing.all_values(model):
        if value.shape is not None:
            value.shape = ir.Shape([renamed(size) for size in value.shape])
    shapes: list[list[int | str]] = [list(array.shape) for array in feed.values()]
    for dynamic in dimensions.dynamic_axes:
        shapes[dynamic.tensor][dynamic.axis] = dynamic.name
    for value, shape in zip(model.graph.inputs, shapes, strict=True):
        value.shape = ir.Shape(shape)


def _name_nodes(model: ir.Model) -> None:
    """Give each node a name of its own. Of the exporter's notes, keep only the node's module."""
    scopes = {node: node.metadata_props.get(_SCOPES, "[]") for node in model.graph.all_nodes()}
    translation.clear_metadata(model)
    names = editing.NamePool(())
    for node, text in scopes.items():
        node.name = names.fresh(node.name or f"node_{node.op_type}")
        node.meta.clear()
        # The last scope is the operation's own name.
        paths = [path for path in ast.literal_eval(text)[:-1] if path.startswith("module.")]
        if paths:
            node.metadata_props[nodes.MODULE_KEY] = paths[-1].removeprefix("module.")


def _copied(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    if not isinstance(tensor, ir.Tensor):
        return tensor
    return ir.Tensor(tensor.numpy().copy(), tensor.dtype, name=tensor.name)


def _as_script(flat: nn.Module, tensors: Sequence[Tensor]) -> torch.jit.ScriptModule:
    """Trace the Python around the scripts. Their own branches and loops stay in the result."""
    # A frozen script has no `training`, and cannot become part of another.
    if isinstance(flat.module, torch.jit.ScriptModule) and not flat.module._c.hasattr("training"):
        return flat.module
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always", torch.jit.TracerWarning)  # type: ignore[attr-defined]
        script: torch.jit.ScriptModule = torch.jit.trace(flat, tuple(tensors), check_trace=False)
    for warning in seen:
        # This tracer keeps no guards, so nothing could say where such a file is right.
        if "Converting a tensor to a Python" in str(warning.message):
            raise OpgraftError(
                f"the module mixes TorchScript with Python code at {warning.filename}:"
                f"{warning.lineno} that depends on a tensor or its size; script the whole module, "
                "or none of it"
            )
    return script


def _script_to_onnx(
    script: nn.Module, tensors: Sequence[Tensor], dimensions: Dimensions, opset: int | None
) -> ir.Model:
    names = [f"opgraft_input_{index}" for index in range(len(tensors))]
    axes: dict[str, dict[int, str]] = {}
    for dynamic in dimensions.dynamic_axes:
        axes.setdefault(names[dynamic.tensor], {})[dynamic.axis] = dynamic.name
    export = partial(torch.onnx.export, dynamo=False, input_names=names, dynamic_axes=axes)
    # On a failure, torch's C++ code would print the graph to standard output.
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(torch._C, "_jit_onnx_log"):
        path = f"{folder}/script.onnx"
        try:
            export(script, tuple(tensors), path, opset_version=min(opset or OPSET, LATER_OPSET))
        except Exception:
            if opset:
                raise
            export(script, tuple(tensors), path, opset_version=LATER_OPSET)
        model = serde.from_proto(onnx.load(path))
    # That exporter drops the inputs that nothing reads.
    kept = {value.name: value for value in model.graph.inputs}
    model.graph.inputs.clear()
    for name, tensor in zip(names, tensors, strict=True):
        dtype = ir.tensor(tensor.new_empty(0)).dtype
        unread = ir.Value(name=name, type=ir.TensorType(dtype), shape=ir.Shape(tensor.shape))
        model.graph.inputs.append(kept.get(name, unread))
    # It also takes the example's sizes for those of the outputs.
    for value in (out for node in model.graph.all_nodes() for out in node.outputs if axes):
        if value.shape is not None:
            value.shape = ir.Shape([None] * len(value.shape))
    return ShapeInferencePass(check_type=False, strict_mode=False)(model).model


@dataclass(frozen=True)
class Traced:
    model: ir.Model
    sizes: dict[str, int]  # at which it was traced
    guards: Guards | None  # a script has none, as it keeps its branches

    @property
    def conditions(self) -> list[Term]:
        return self.guards.conditions if self.guards else []


class _FlatModule(nn.Module):
    """Takes and returns only tensors, so that we can choose their names and their order."""

    def __init__(self, example: Example, handler: Handler | None = None) -> None:
        super().__init__()
        self.module, self.training = example.module, False
        self._invoke, self._handler = example.invoke, handler

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        if self._handler is None:  # any interception stops torch's second, strict tracer
            return tuple(tensor for _, tensor in self._invoke(tensors))
        with Intercept(self._handler):
            return tuple(tensor for _, tensor in self._invoke(tensors))


class Tracer:
    def __init__(
        self,
        dimensions: Dimensions,
        reference: Reference,
        opset: int | None,
        operators: UserOperators,
    ) -> None:
        self.example, self.dimensions, self.reference = dimensions.example, dimensions, reference
        self._opset, self._operators, calls = opset, operators, reference.example_calls
        self.types: set[ir.DataType | None] = set()  # of the values that were traced
        self.replaced: list[str] = []  # torchvision's operators that became ours
        self._handler = traceable if any(c.startswith(TRACED_WRONGLY) for c in calls) else None
        self._table = operators.table
        self._replacing: Callable[[], Any] = contextlib.nullcontext
        if calls and (opset or OPSET) >= nodes.MIN_OPSET and "torchvision.ops" in sys.modules:
            self._table = torchvision_ops.translations() | operators.table
            self._replacing = partial(torchvision_ops.replacing, self.replaced)

    def trace(self, tensors: Sequence[Tensor]) -> Traced:
        dimensions, outputs = self.dimensions, list(self.reference.example.expected)
        with errors.quiet():
            with self.reference.restoring():
                model, program = self._to_onnx([fresh_copy(tensor) for tensor in tensors])
                # The graph shares its weights with the module, which is about to be restored.
                external_data.replace_tensors(model, _copied)
            self.types |= {value.dtype for value in editing.all_values(model)}
            guards = self._resolve_dimensions(model, program, tensors) if program else None
            if len(model.graph.outputs) != len(outputs):
                raise OpgraftError(
                    f"the module returns {len(outputs)} tensors, but {len(model.graph.outputs)} "
                    "while it is traced; make it return the same ones every time"
                )
            _name_tensors(model, self.example.names, outputs)
            symbols = guards.symbol_names() if guards else {}
            _name_dimensions(model, dimensions, self.reference.example.inputs, symbols)
            _name_nodes(model)
            sizes = dimensions.sizes(tensors)
            model = translation.at_opset(model, self._opset) if self._opset else model
            self._operators.add_standard_forms(model, sizes)
            add_standard_forms(model)
            return Traced(model, sizes, guards)

    def _to_onnx(self, tensors: Sequence[Tensor]) -> _Exported:
        module = self.example.module
        if not any(isinstance(layer, torch.jit.ScriptModule) for layer in module.modules()):
            return self._eager(self.example, tensors)
        if not isinstance(module, torch.jit.ScriptModule):
            with contextlib.suppress(OpgraftError), self.reference.restoring():
                return self._eager(self.example, tensors)
        try:
            return self._script(_as_script(_FlatModule(self.example), tensors), tensors)
        except OpgraftError:
            raise
        except Exception as error:
            raise OpgraftError(
                f"the TorchScript module cannot be translated to ONNX{errors.summary(error)}; "
                "export the module that it was made from"
            ) from error

    def _script(self, script: Any, tensors: Sequence[Tensor]) -> _Exported:
        from torch._export.converter import TS2EPConverter

        try:
            return _script_to_onnx(script, tensors, self.dimensions, self._opset), None
        except Exception:
            # The newer exporter knows more operators, such as ours, but not a script's loops.
            with contextlib.suppress(Exception):
                converted = TS2EPConverter(script, tuple(tensors)).convert().module()
                return self._eager(Example(converted, tensors), tensors)
            raise

    def _eager(self, example: Example, tensors: Sequence[Tensor]) -> _Exported:
        flat, shapes = _FlatModule(example, self._handler), self.dimensions.for_torch()
        types = {tensor.dtype for tensor in (*tensors, *flat.parameters())}
        in_bfloat16 = torch.bfloat16 in types or torch.is_autocast_enabled("cpu")
        opset = self._opset or (translation.BFLOAT16_OPSET if in_bfloat16 else None)
        try:
            with self._replacing():
                return translation.to_onnx(flat, tensors, shapes, self._table, opset)
        except Exception as error:
            # torch.export can trace some modules with settings that the ONNX exporter does not use.
            if program := self._program(tensors, flat, oblivious=False):
                if torch.__version__ < "2.10":
                    # These checks fail on a forward that takes *args. `Guards` does not read them.
                    program._guards_code = []
                with contextlib.suppress(Exception), self._replacing():
                    return translation.to_onnx(program, tensors, None, self._table, opset)
            raise errors.export_error(error, program) from error

    def _program(
        self, tensors: Sequence[Tensor], flat: nn.Module, oblivious: bool = True
    ) -> ExportedProgram | None:
        """Trace, letting torch fix any size. Return None if that fails."""
        config = torch.fx.experimental._config.patch(backed_size_oblivious=oblivious)  # type: ignore[attr-defined]
        inputs, shapes = tuple(map(fresh_copy, tensors)), self.dimensions.for_torch(optional=True)
        export, restoring = set_onnx_exporting_flag(torch.export.export), self.reference.restoring()
        with contextlib.suppress(Exception), errors.quiet(), restoring, config, self._replacing():
            return export(flat, inputs, dynamic_shapes=shapes, strict=False)
        return None

    def conditions_at(self, tensors: Sequence[Tensor]) -> list[Term]:
        program = self._program(tensors, _FlatModule(self.example, self._handler))
        return Guards(program, self.dimensions, tensors).conditions if program else []

    def _fixed_error(self, dynamic: DynamicAxis, tensors: Sequence[Tensor]) -> OpgraftError:
        """Name the last line of the module that starts while the size is still dynamic."""
        places, sizes = [""], list[Any]()

        def watch(function: Any, /, *args: Any, **kwargs: Any) -> Any:
            if isinstance(sizes[0], torch.SymInt) and not sizes[0].node.expr.is_number:
                frames: list[errors.Frame] = []
                for frame, line in traceback.walk_stack(inspect.currentframe()):
                    if frame.f_code is _FlatModule.forward.__code__:
                        break
                    frames.insert(0, (frame.f_code.co_filename, line))
                places.append(errors.place(frames) or places[-1])
            return traceable(function, *args, **kwargs)

        flat = _FlatModule(self.example, watch)
        flat.register_forward_pre_hook(
            lambda _, traced: sizes.append(traced[dynamic.tensor].shape[dynamic.axis])
        )
        self._program(tensors, flat)
        size = self.example.tensors[dynamic.tensor].shape[dynamic.axis]
        return OpgraftError(
            f"{dynamic.name} (axis {dynamic.axis} of {self.example.names[dynamic.tensor]!r}) was "
            f"asked to be dynamic, but the model fixes it to {size}{places[-1]}; remove it from "
            "`dynamic_shapes`, or rewrite the code that depends on its size"
        )

    def _resolve_dimensions(
        self, model: ir.Model, program: ExportedProgram, tensors: Sequence[Tensor]
    ) -> Guards:
        """Let torch decide what the user left open: which axes vary, and which are one size."""
        guards, names, varying = Guards(program, self.dimensions, tensors), dict[Any, str](), []
        for dynamic in sorted(self.dimensions.dynamic_axes, key=lambda axis: not axis.named):
            shape = model.graph.inputs[dynamic.tensor].shape
            if not (guards.fixed(dynamic) or (shape is not None and shape.is_static(dynamic.axis))):
                name = names.setdefault(guards.expressions[dynamic], dynamic.name)
                varying.append(dynamic if dynamic.named else replace(dynamic, name=name))
            elif not dynamic.optional:
                raise self._fixed_error(dynamic, tensors)
        self.dimensions.dynamic_axes = sorted(varying)
        return Guards(program, self.dimensions, tensors)
