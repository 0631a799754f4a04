"""From a module to a named ONNX graph, and to what the graph assumes about sizes."""

import ast
import contextlib
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.onnx._internal.exporter._flags import set_onnx_exporting_flag

from opgraft.errors import OpgraftError
from opgraft.exporter import errors, translation
from opgraft.exporter.custom_ops.torchvision_ops import Replacements
from opgraft.exporter.custom_ops.user_operators import UserOperators
from opgraft.exporter.dynamic_shapes.dimensions import Dimensions, DynamicAxis
from opgraft.exporter.dynamic_shapes.guards import Guards
from opgraft.exporter.module.example import Example, fresh_copy
from opgraft.exporter.module.isolation import quiet
from opgraft.exporter.module.reference import Mode, Reference
from opgraft.exporter.tracing import torchscript
from opgraft.exporter.tracing.substitutes import DATA_ACCESS, AsOnnxLayers, WithoutData
from opgraft.exporter.translation import LATER_OPSET, OPSET
from opgraft.onnx_model import editing
from opgraft.onnx_model.io import external_data
from opgraft.onnx_model.metadata.size_limits import Term
from opgraft.onnx_model.passes.opset import add_standard_forms
from opgraft.operators.base import nodes
from opgraft.operators.base.nodes import MODULE_KEY

# The attribute under which the user's module is traced.
_ROOT = re.compile(r"^module(\.|$)")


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
        wanted = _ROOT.sub("", editing.name(value)) or editing.name(value)
        if wanted != value.name or wanted in (*inputs, *outputs):
            value.name = names.fresh(wanted)
    for value, name in given.items():
        value.name = name


def _name_dimensions(
    model: ir.Model,
    dynamic_axes: Sequence[DynamicAxis],
    shapes: Sequence[Sequence[int]],
    symbols: Mapping[str, str],
) -> None:
    """`symbols` maps torch's names of dimensions to the user's."""

    def renamed(size: int | ir.SymbolicDim) -> int | str | None:
        if isinstance(size, int):
            return size
        return size.value and re.sub(r"\w+", lambda m: symbols.get(m[0], m[0]), size.value)

    for value in editing.all_values(model):
        if value.shape is not None:
            value.shape = ir.Shape([renamed(size) for size in value.shape])
    names = {(dynamic.tensor, dynamic.axis): dynamic.name for dynamic in dynamic_axes}
    for index, (value, shape) in enumerate(zip(model.graph.inputs, shapes, strict=True)):
        value.shape = ir.Shape([names.get((index, axis), size) for axis, size in enumerate(shape)])


def _module_path(node: ir.Node) -> str:
    if scopes := node.metadata_props.get("pkg.torch.onnx.name_scopes"):
        # The last is the operation's own name.
        paths = [path for path in ast.literal_eval(scopes)[:-1] if _ROOT.match(path)]
        return _ROOT.sub("", paths[-1]) if paths else ""
    return ""


def _name_nodes(model: ir.Model) -> None:
    """Give each node a name of its own. Of the exporter's notes, keep only the node's module."""
    names = editing.NamePool(())
    paths = {node: _module_path(node) for node in model.graph.all_nodes()}
    translation.clear_metadata(model)
    for node, path in paths.items():
        node.name = names.fresh(node.name or f"node_{node.op_type}")
        node.meta.clear()
        if path:
            node.metadata_props[MODULE_KEY] = path


def _copied(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    if not isinstance(tensor, ir.Tensor):
        return tensor
    return ir.Tensor(tensor.numpy().copy(), tensor.dtype, name=tensor.name)


@dataclass(frozen=True)
class Traced:
    model: ir.Model
    sizes: dict[str, int]  # at which it was traced
    guards: Guards | None  # a script has none, as it keeps its branches

    @property
    def conditions(self) -> list[Term]:
        return self.guards.conditions if self.guards else []


ModeMaker = Callable[[Sequence[Tensor]], contextlib.AbstractContextManager[Any]]


class _FlatModule(nn.Module):
    """Takes and returns only tensors, so that we can choose their names and their order."""

    def __init__(self, example: Example, modes: Sequence[ModeMaker] = ()) -> None:
        super().__init__()
        self.module, self.training = example.module, False
        self._invoke, self._modes = example.invoke, modes

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        if not self._modes:
            return tuple(tensor for _, tensor in self._invoke(tensors))
        with contextlib.ExitStack() as stack:
            for make in self._modes:
                stack.enter_context(make(tensors))
            return tuple(tensor for _, tensor in self._invoke(tensors))


class _SizeWatcher(Mode):
    """Records the lines of the module that start while a size is still dynamic."""

    def __init__(self, size: Any, places: list[str]) -> None:
        super().__init__()
        self._size, self._places = size, places

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self._size, torch.SymInt) and not self._size.node.expr.is_number:
            frames: list[errors.Frame] = []
            for frame, line in traceback.walk_stack(inspect.currentframe()):
                if frame.f_code is _FlatModule.forward.__code__:
                    break
                frames.insert(0, (frame.f_code.co_filename, line))
            self._places += filter(None, [errors.place(frames)])
        return function(*args, **kwargs)


class Tracer:
    def __init__(
        self,
        example: Example,
        dimensions: Dimensions,
        reference: Reference,
        opset: int | None,
        operators: UserOperators,
    ) -> None:
        self.example, self.dimensions, self.reference = example, dimensions, reference
        self._opset, self._operators = opset, operators
        self.types: set[str] = set()  # of the values that were traced
        self._modes: list[ModeMaker] = []
        if any(step.startswith(("lstm", "gru", "rnn_")) for step in reference.example_calls):
            self._modes.append(lambda _: AsOnnxLayers())
        if any(step in DATA_ACCESS for step in reference.example_calls):
            self._modes.append(lambda _: WithoutData())
        self._table = operators.table
        self.replaced: list[str] = []  # torchvision's operators that became ours
        # Not one of the modes: inside `forward`, it would stop torch's second, strict tracer.
        self._replacing: Callable[[], Any] = contextlib.nullcontext
        holds_ours = (opset or OPSET) >= nodes.MIN_OPSET
        if reference.example_calls and holds_ours and "torchvision.ops" in sys.modules:
            replacements = Replacements(self.replaced)
            self._table = replacements.table() | operators.table
            self._replacing = replacements.applied

    def trace(self, tensors: Sequence[Tensor]) -> Traced:
        dimensions, outputs = self.dimensions, list(self.reference.example.expected)
        layers = self.example.module.modules()
        has_script = any(isinstance(layer, torch.jit.ScriptModule) for layer in layers)
        convert = self._script if has_script else self._eager
        with quiet():
            with self.reference.restoring():
                model, program = convert([fresh_copy(tensor) for tensor in tensors])
                # The graph shares its weights with the module, which is about to be restored.
                external_data.replace_tensors(model, _copied)
            values = (value for node in model.graph.all_nodes() for value in node.outputs)
            self.types |= {value.dtype.name for value in values if value.dtype}
            guards = self._resolve_dimensions(model, program, tensors) if program else None
            if len(model.graph.outputs) != len(outputs):
                raise OpgraftError(
                    f"the module returns {len(outputs)} tensors, but {len(model.graph.outputs)} "
                    "while it is traced; make it return the same ones every time"
                )
            _name_tensors(model, self.example.names, outputs)
            shapes = [array.shape for array in self.reference.example.inputs.values()]
            symbols = guards.symbol_names() if guards else {}
            _name_dimensions(model, dimensions.dynamic_axes, shapes, symbols)
            _name_nodes(model)
            sizes = dimensions.sizes(tensors)
            model = translation.at_opset(model, self._opset) if self._opset else model
            self._operators.add_standard_forms(model, sizes)
            add_standard_forms(model)
            return Traced(model, sizes, guards)

    def _eager(
        self, tensors: Sequence[Tensor], flat: nn.Module | None = None
    ) -> tuple[ir.Model, ExportedProgram | None]:
        flat = flat or _FlatModule(self.example, self._modes)
        opset = self._opset or translation.opset_for_types(flat, tensors)
        try:
            with self._replacing():
                shapes = self.dimensions.for_torch()
                return translation.to_onnx(flat, tensors, shapes, self._table, opset)
        except Exception as error:
            # torch.export can trace some modules with settings that the ONNX exporter does not use.
            if program := self._program(tensors, oblivious=False):
                self._check_not_fixed(program, tensors)
                if torch.__version__ < "2.10":
                    # These checks fail on a forward that takes *args. `Guards` does not read them.
                    program._guards_code = []
                with contextlib.suppress(Exception):
                    return translation.to_onnx(program, tensors, None, self._table, opset)
            if type(error).__name__ != "TorchExportError":
                raise errors.translation_error(error, program) from error
            raise errors.tracing_error(error) from error

    def _script(self, tensors: Sequence[Tensor]) -> tuple[ir.Model, ExportedProgram | None]:
        from torch._export.converter import TS2EPConverter

        if not isinstance(self.example.module, torch.jit.ScriptModule):
            with contextlib.suppress(OpgraftError), self.reference.restoring():
                return self._eager(tensors)
        try:
            script = torchscript.as_script(_FlatModule(self.example), tensors)
            failure = None
            for opset in [self._opset] if self._opset else [OPSET, LATER_OPSET]:
                try:
                    axes = self.dimensions.dynamic_axes
                    return torchscript.script_to_onnx(script, tensors, axes, opset), None
                except Exception as error:
                    failure = error
            # The newer exporter knows more operators, such as ours, but not a script's loops.
            with contextlib.suppress(Exception):
                converted = TS2EPConverter(script, tuple(tensors)).convert().module()
                return self._eager(tensors, _FlatModule(Example(converted, tensors)))
            assert failure is not None
            raise failure
        except OpgraftError:
            raise
        except Exception as error:
            raise OpgraftError(
                f"the TorchScript module cannot be translated to ONNX{errors.summary(error)}; "
                "export the module that it was made from"
            ) from error

    def _program(
        self, tensors: Sequence[Tensor], modes: Sequence[ModeMaker] = (), oblivious: bool = True
    ) -> ExportedProgram | None:
        """Trace, letting torch fix any size. Return None if that fails."""
        flat = _FlatModule(self.example, [*self._modes, *modes])
        config = torch.fx.experimental._config.patch(backed_size_oblivious=oblivious)  # type: ignore[attr-defined]
        restoring = self.reference.restoring()
        with contextlib.suppress(Exception), quiet(), restoring, config, self._replacing():
            return set_onnx_exporting_flag(torch.export.export)(
                flat,
                tuple(map(fresh_copy, tensors)),
                dynamic_shapes=self.dimensions.for_torch(optional=True),
                strict=False,
            )
        return None

    def _guards(self, program: ExportedProgram, tensors: Sequence[Tensor]) -> Guards:
        return Guards(program, self.dimensions.dynamic_axes, self.dimensions.sizes(tensors))

    def conditions_at(self, tensors: Sequence[Tensor]) -> list[Term]:
        program = self._program(tensors)
        return self._guards(program, tensors).conditions if program else []

    def _check_not_fixed(self, program: ExportedProgram, tensors: Sequence[Tensor]) -> None:
        guards = self._guards(program, tensors)
        for dynamic in self.dimensions.dynamic_axes:
            # This trace fixes every size below 2, whatever the model does.
            large = tensors[dynamic.tensor].shape[dynamic.axis] > 1
            if large and not dynamic.optional and guards.fixed(dynamic):
                raise self._fixed_error(dynamic, tensors)

    def _fixed_error(self, dynamic: DynamicAxis, tensors: Sequence[Tensor]) -> OpgraftError:
        places = [""]

        def watch(traced: Sequence[Tensor]) -> Mode:
            size = traced[dynamic.tensor].shape[dynamic.axis]
            return _SizeWatcher(size, places)

        self._program(tensors, [watch])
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
        dimensions = self.dimensions
        guards = self._guards(program, tensors)
        names: dict[Any, str] = {}
        for dynamic in sorted(dimensions.dynamic_axes, key=lambda r: not r.named):
            shape = model.graph.inputs[dynamic.tensor].shape
            if guards.fixed(dynamic) or (shape is not None and shape.is_static(dynamic.axis)):
                if not dynamic.optional:
                    raise self._fixed_error(dynamic, tensors)
                dimensions.drop(dynamic)
            else:
                name = names.setdefault(guards.expressions[dynamic], dynamic.name)
                if not dynamic.named:
                    dimensions.rename(dynamic, name)
        return self._guards(program, tensors)
