"""From a module to a named ONNX graph, and to what the graph assumes about sizes."""

import ast
import contextlib
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.onnx._internal.exporter._flags import set_onnx_exporting_flag

from opgraft.errors import OpgraftError
from opgraft.exporter import errors, translation
from opgraft.exporter.custom_ops.torchvision_ops import Replacements
from opgraft.exporter.custom_ops.user_operators import UserOperators
from opgraft.exporter.dynamic_shapes.dimensions import Dimensions, Request
from opgraft.exporter.dynamic_shapes.guards import Guards
from opgraft.exporter.module.example import Example, own_copy
from opgraft.exporter.module.isolation import quiet
from opgraft.exporter.module.reference import Mode, Reference
from opgraft.exporter.tracing import torchscript
from opgraft.exporter.tracing.substitutes import DATA_ACCESS, AsOnnxLayers, WithoutData
from opgraft.onnx_model.metadata.size_limits import Term
from opgraft.operators.base import standard_forms
from opgraft.operators.base.nodes import MODULE_KEY

# The attribute under which the user's module is traced.
_ROOT = re.compile(r"^module(\.|$)")


def _graphs(model: ir.Model) -> Iterator[ir.Graph]:
    yield from dict.fromkeys(
        [model.graph, *(node.graph for node in model.graph.all_nodes() if node.graph is not None)]
    )


def _values(model: ir.Model) -> list[ir.Value]:
    found = [v for graph in _graphs(model) for v in (*graph.inputs, *graph.initializers.values())]
    found += [value for node in model.graph.all_nodes() for value in node.outputs]
    return list(dict.fromkeys(found))


def _unused(name: str, used: set[str]) -> str:
    fresh, count = name, 0
    while fresh in used:
        count += 1
        fresh = f"{name}_{count}"
    used.add(fresh)
    return fresh


def name_tensors(model: ir.Model, inputs: Sequence[str], outputs: Sequence[str]) -> None:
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
    inner = [value for value in _values(model) if value not in given and value.name]
    used = {*inputs, *outputs, *(str(value.name) for value in inner)}
    theirs = {*inputs, *outputs}
    for value in inner:
        wanted = _ROOT.sub("", str(value.name)) or str(value.name)
        if wanted != value.name or wanted in theirs:
            value.name = _unused(wanted, used)
    for value, name in given.items():
        value.name = name


def name_dimensions(
    model: ir.Model,
    requests: Sequence[Request],
    shapes: Sequence[Sequence[int]],
    symbols: Mapping[str, str],
) -> None:
    """`symbols` leads from torch's names to the user's."""

    def renamed(size: int | ir.SymbolicDim) -> int | str | None:
        if isinstance(size, int):
            return size
        return size.value and re.sub(r"\w+", lambda m: symbols.get(m[0], m[0]), size.value)

    for value in _values(model):
        if value.shape is not None:
            value.shape = ir.Shape([renamed(size) for size in value.shape])
    names = {(request.tensor, request.axis): request.name for request in requests}
    for index, (value, shape) in enumerate(zip(model.graph.inputs, shapes, strict=True)):
        value.shape = ir.Shape([names.get((index, axis), size) for axis, size in enumerate(shape)])


def _module_path(node: ir.Node) -> str:
    if scopes := node.metadata_props.get("pkg.torch.onnx.name_scopes"):
        # The last is the operation's own name.
        paths = [path for path in ast.literal_eval(scopes)[:-1] if _ROOT.match(path)]
        return _ROOT.sub("", paths[-1]) if paths else ""
    return ""


def name_nodes(model: ir.Model) -> None:
    """Keep each node's module. The other notes hold stack traces, and so this machine's paths."""
    used: set[str] = set()
    for node in model.graph.all_nodes():
        path = _module_path(node)
        node.name = _unused(node.name or f"node_{node.op_type}", used)
        node.doc_string = None
        node.metadata_props.clear()
        if path:
            node.metadata_props[MODULE_KEY] = path
    for graph in _graphs(model):
        graph.metadata_props.clear()
    for value in _values(model):
        value.metadata_props.clear()


@dataclass(frozen=True)
class Traced:
    model: onnx.ModelProto
    sizes: dict[str, int]  # at which it was traced
    guards: Guards | None  # a script has none, as it keeps its branches

    @property
    def conditions(self) -> list[Term]:
        return self.guards.conditions if self.guards else []


ModeMaker = Callable[[Sequence[Tensor]], contextlib.AbstractContextManager[Any]]


class _Flat(nn.Module):
    """Takes and returns nothing but tensors, so that their names and order are ours to give."""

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
                if frame.f_code is _Flat.forward.__code__:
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
        self._example, self._dimensions, self._reference = example, dimensions, reference
        self._opset, self._operators = opset, operators
        self.types: set[str] = set()  # of the values that were traced
        self._modes: list[ModeMaker] = []
        if any(step.startswith(("lstm", "gru", "rnn_")) for step in reference.example_steps):
            self._modes.append(lambda _: AsOnnxLayers())
        if any(step in DATA_ACCESS for step in reference.example_steps):
            self._modes.append(lambda _: WithoutData())
        self._table = operators.table
        self.replaced: list[str] = []  # torchvision's operators that became ours
        holds_ours = (opset or translation.OPSET) >= standard_forms.MIN_OPSET
        if reference.example_steps and holds_ours and "torchvision.ops" in sys.modules:
            replacements = Replacements(self.replaced)
            self._table = replacements.table() | operators.table
            self._modes.append(lambda _: replacements.applied())

    def trace(self, tensors: Sequence[Tensor]) -> Traced:
        dimensions, outputs = self._dimensions, list(self._reference.example.expected)
        with quiet():
            with self._reference.undoing():
                convert = (
                    self._script if torchscript.has_script(self._example.module) else self._eager
                )
                model, program = convert([own_copy(tensor) for tensor in tensors])
            values = (value for node in model.graph.all_nodes() for value in node.outputs)
            self.types |= {value.dtype.name for value in values if value.dtype}
            guards = self._settle_dimensions(model, program, tensors) if program else None
            if len(model.graph.outputs) != len(outputs):
                raise OpgraftError(
                    f"the module returns {len(outputs)} tensors, but {len(model.graph.outputs)} "
                    "while it is traced; make it return the same ones every time"
                )
            name_tensors(model, self._example.names, outputs)
            shapes = [array.shape for array in self._reference.example.inputs.values()]
            symbols = guards.symbol_names() if guards else {}
            name_dimensions(model, dimensions.requests, shapes, symbols)
            name_nodes(model)
            sizes = dimensions.sizes(tensors)
            model = translation.at_opset(model, self._opset) if self._opset else model
            self._operators.add_standard_forms(model, sizes)
            return Traced(standard_forms.add_standard_forms(ir.to_proto(model)), sizes, guards)

    def _eager(
        self, tensors: Sequence[Tensor], flat: nn.Module | None = None
    ) -> tuple[ir.Model, ExportedProgram | None]:
        flat = flat or _Flat(self._example, self._modes)
        opset = self._opset or translation.opset_for_types(flat, tensors)
        try:
            return translation.to_onnx(
                flat, tensors, self._dimensions.for_torch(), self._table, opset
            )
        except Exception as error:
            # torch.export alone decides more about sizes than PyTorch's exporter lets it.
            if program := self._program(tensors, oblivious=False):
                self._refuse_fixed(program, tensors)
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

        if not isinstance(self._example.module, torch.jit.ScriptModule):
            with contextlib.suppress(OpgraftError), self._reference.undoing():
                return self._eager(tensors)
        try:
            script = torchscript.as_script(_Flat(self._example), tensors)
            try:
                requests, opset = self._dimensions.requests, self._opset
                return torchscript.script_to_onnx(script, tensors, requests, opset), None
            except Exception:
                # The newer exporter knows more operators, ours among them, but no script's loops.
                with contextlib.suppress(Exception):
                    converted = TS2EPConverter(script, tuple(tensors)).convert().module()
                    return self._eager(tensors, _Flat(Example(converted, tensors)))
                raise
        except OpgraftError:
            raise
        except Exception as error:
            raise OpgraftError(
                f"the TorchScript module cannot be translated to ONNX{errors.place_of(error)} "
                f"({errors.first_line(error)}); export the module that it was made from"
            ) from error

    def _program(
        self, tensors: Sequence[Tensor], modes: Sequence[ModeMaker] = (), oblivious: bool = True
    ) -> ExportedProgram | None:
        """Trace with no size that has to stay dynamic, and with no error."""
        flat = _Flat(self._example, [*self._modes, *modes])
        config = torch.fx.experimental._config.patch(backed_size_oblivious=oblivious)  # type: ignore[attr-defined]
        with contextlib.suppress(Exception), quiet(), self._reference.undoing(), config:
            return set_onnx_exporting_flag(torch.export.export)(
                flat,
                tuple(map(own_copy, tensors)),
                dynamic_shapes=self._dimensions.for_torch(optional=True),
                strict=False,
            )
        return None

    def _guards(self, program: ExportedProgram, tensors: Sequence[Tensor]) -> Guards:
        return Guards(program, self._dimensions.requests, self._dimensions.sizes(tensors))

    def conditions_at(self, tensors: Sequence[Tensor]) -> list[Term]:
        program = self._program(tensors)
        return self._guards(program, tensors).conditions if program else []

    def _refuse_fixed(self, program: ExportedProgram, tensors: Sequence[Tensor]) -> None:
        guards = self._guards(program, tensors)
        for request in self._dimensions.requests:
            # This trace fixes every size below 2, whatever the model does.
            large = tensors[request.tensor].shape[request.axis] > 1
            if large and not request.optional and guards.fixed(request):
                raise self._fixed_error(request, tensors)

    def _fixed_error(self, request: Request, tensors: Sequence[Tensor]) -> OpgraftError:
        places = [""]

        def watch(traced: Sequence[Tensor]) -> Mode:
            size = traced[request.tensor].shape[request.axis]
            return _SizeWatcher(size, places)

        self._program(tensors, [watch])
        size = self._example.tensors[request.tensor].shape[request.axis]
        return OpgraftError(
            f"{request.name} (axis {request.axis} of {self._example.names[request.tensor]!r}) was "
            f"asked to be dynamic, but the model fixes it to {size}{places[-1]}; remove it from "
            "dynamic_shapes, or rewrite the code that depends on its size"
        )

    def _settle_dimensions(
        self, model: ir.Model, program: ExportedProgram, tensors: Sequence[Tensor]
    ) -> Guards:
        """Let torch decide what the user left open: which axes vary, and which are one size."""
        dimensions = self._dimensions
        guards = self._guards(program, tensors)
        names: dict[Any, str] = {}
        for request in sorted(dimensions.requests, key=lambda r: not r.named):
            shape = model.graph.inputs[request.tensor].shape
            if guards.fixed(request) or (shape is not None and shape.is_static(request.axis)):
                if not request.optional:
                    raise self._fixed_error(request, tensors)
                dimensions.drop(request)
            else:
                name = names.setdefault(guards.expressions[request], request.name)
                if not request.named:
                    dimensions.rename(request, name)
        return self._guards(program, tensors)
