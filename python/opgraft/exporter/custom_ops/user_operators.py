"""The user's own operators in an export: their translations, standard forms and checks."""

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import to_torch_dtype
from torch import Tensor, nn
from torch._library.custom_ops import CustomOpDef
from torch._ops import OpOverload, OpOverloadPacket
from torch.export import ExportedProgram
from torch.onnx.ops._symbolic_impl import EncodedAttrs

from opgraft.errors import ArgumentError, MismatchError, OpgraftError
from opgraft.exporter import errors, translation
from opgraft.exporter.dynamic_shapes.dimensions import Sizes
from opgraft.exporter.dynamic_shapes.guards import LARGEST_SIZE
from opgraft.onnx_model import custom_nodes
from opgraft.onnx_model.io.storage import inline_functions
from opgraft.onnx_model.passes import rewrites
from opgraft.onnx_model.passes.opset import weights_to_constants
from opgraft.operators.base import nodes
from opgraft.operators.base.torch_dispatch import Function
from opgraft.verification.compare.comparison import Trial
from opgraft.verification.judge import Judge

_SOME_SIZE = 24  # for an axis whose size depends on the data
_UNCHECKED = ". Pass `verify=False` to write the file without a check"
_NODE_NAME = re.compile(r"([\w.-]+)::([A-Za-z_]\w*)", re.ASCII)
_EXAMPLES = {
    "translations": '{torch.ops.acme.snake: "com.acme::Snake"}',
    "standard_forms": '{"com.acme::Snake": snake}',
}


def _node_type(name: str, argument: str) -> str:
    found = _NODE_NAME.fullmatch(name)
    if not found or found[1] in ("ai.onnx", nodes.DOMAIN):
        raise ArgumentError(
            f"{name!r} in {argument} must be DOMAIN::TYPE with a domain of your own, as in "
            f"{argument}={_EXAMPLES[argument]}"
        )
    return name


def _overloads(key: Any, argument: str) -> list[Any]:
    """An operator goes by several objects, of which PyTorch's exporter takes one."""
    if isinstance(key, str):
        with contextlib.suppress(AttributeError):
            key = functools.reduce(getattr, re.split(r"::|\.", key), torch.ops)
    if isinstance(key, CustomOpDef):
        return [key._opoverload]
    if isinstance(key, OpOverloadPacket):
        return [getattr(key, name) for name in key.overloads()]
    if isinstance(key, OpOverload):
        return [key]
    raise ArgumentError(
        f"{getattr(key, '__name__', key)!r} in {argument} is not a PyTorch operator; register it "
        f"with torch.library.custom_op, and write {argument}={_EXAMPLES[argument]}"
    )


def _entries(table: Any, argument: str) -> Iterable[tuple[Any, Any]]:
    if table is not None and not isinstance(table, Mapping):
        raise ArgumentError(
            f"{argument} must be a dict such as {_EXAMPLES[argument]}, got {type(table).__name__}"
        )
    return (table or {}).items()


def _as_node(operator: OpOverload, kind: str) -> Function:
    """The operator's tensors become the node's inputs, and its other arguments attributes."""
    schema, (domain, op_type) = operator._schema, kind.split("::")
    names = [formal.name for formal in schema.arguments]

    def translate(*arguments: Any, **named: Any) -> Any:
        inputs, attributes = list[Any](), {}
        given = dict(zip(names, arguments, strict=False)) | named
        for formal in schema.arguments:
            value: Any = given.get(formal.name, formal.default_value)
            is_list = isinstance(value, list | tuple)
            items = list(value) if is_list else [value]
            if "Tensor" in str(formal.type):
                inputs += items
            elif any(isinstance(item, ir.Value) for item in items):
                raise ArgumentError(
                    f"the argument {formal.name!r} of {schema.name} varies with the inputs, so it "
                    f"cannot be an attribute of {kind}; pass it as a tensor"
                )
            elif items and value is not None:
                # A kernel asks for an attribute by its type, so 2 must not stand for 2.0.
                typed = [float(i) for i in items] if "float" in str(formal.type) else items
                attributes[formal.name] = typed if is_list else typed[0]
        return translation.record_node(domain, op_type, inputs, attributes, len(schema.returns))

    if any(str(result.type) != "Tensor" for result in schema.returns):
        raise ArgumentError(
            f"{schema.name} must return a tensor or a tuple of them to become the node {kind}; "
            "give a function as its translation"
        )
    return translate


def _explaining(operator: OpOverload, function: Function) -> Function:
    def translate(*arguments: Any, **named: Any) -> Any:
        try:
            return function(*arguments, **named)
        except Exception as error:
            raise ArgumentError(
                f"the translation of {operator} fails{errors.summary(error)}; a function there "
                "must use ONNX Script's standard operators. For a node of your own, give its name, "
                'as in "com.acme::Snake". A PyTorch function belongs in standard_forms'
            ) from error

    return translate


def attribute_value(attribute: ir.Attr) -> Any:
    is_tensor = attribute.type == ir.AttributeType.TENSOR
    return torch.tensor(attribute.value.numpy()) if is_tensor else attribute.value


def _call_form(form: Function, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> Any:
    """Attributes go to the parameters of their names, and the inputs to the others in order."""
    parameters = inspect.signature(getattr(form, "forward", form)).parameters.values()
    rest, positional = list(inputs), []
    named = {n: value for n, value in attributes.items() if n not in custom_nodes.PLUGIN_ATTRIBUTES}
    for parameter in parameters:
        is_named = parameter.name in named
        if parameter.kind > parameter.POSITIONAL_OR_KEYWORD or not (is_named or rest):
            break
        positional.append(named.pop(parameter.name) if is_named else rest.pop(0))
    if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters):
        named = {p.name: named[p.name] for p in parameters if p.name in named}
    return form(*positional, *rest, **named)


class _Call(nn.Module):
    """Takes the node's inputs, and then the attributes named in `traced`, as tensors."""

    def __init__(self, form: Function, node: ir.Node, traced: Sequence[str]) -> None:
        super().__init__()
        self.form, self.training = form, False
        self._given, self._traced = [value is not None for value in node.inputs], traced
        self._attributes = {name: attribute_value(a) for name, a in node.attributes.items()}

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        rest = iter(tensors)
        inputs = [next(rest) if given else None for given in self._given]
        attributes = self._attributes | dict(zip(self._traced, rest, strict=True))
        result = _call_form(self.form, inputs, attributes)
        return tuple(result) if isinstance(result, list | tuple) else (result,)


def _example(value: ir.Value, sizes: Sizes) -> Tensor:
    def size_of(axis: int | ir.SymbolicDim) -> int:
        if isinstance(axis, int):
            return axis
        size: Any = sizes.get(axis.value or "", _SOME_SIZE)
        with contextlib.suppress(ValueError):  # a name need not be an expression
            size = axis.evaluate(dict.fromkeys(axis.free_symbols(), size) | dict(sizes))
        # At size 1, an axis would be taken for one that broadcasts.
        return max(size, 2) if isinstance(size, int) else _SOME_SIZE

    if value.dtype is None or value.shape is None:
        raise ArgumentError(
            f"the type or the rank of its input {value.name!r} is not known; declare both"
        )
    return torch.empty([size_of(axis) for axis in value.shape], dtype=to_torch_dtype(value.dtype))


def _largest(formal: ir.Value, axis: int, program: ExportedProgram | None) -> int | None:
    """Return the size above which the trace is wrong. A check at small sizes would miss that."""
    size = formal.shape[axis] if formal.shape else None
    bounds = {str(s): r.upper for s, r in program.range_constraints.items()} if program else {}
    largest = size if isinstance(size, int) else bounds.get(str(size), LARGEST_SIZE)
    return int(largest) if largest < LARGEST_SIZE else None


def _trace(
    form: Function, node: ir.Node, sizes: Sizes, table: Mapping[Any, Function], opset: int
) -> tuple[ir.Model, list[str]]:
    """Return the most general body that can be had, and the attributes that are its last inputs."""
    given = [value for value in node.inputs if value is not None]
    examples = [_example(value, sizes) for value in given]
    varying = [[a for a, n in enumerate(v.shape or ()) if not isinstance(n, int)] for v in given]

    def attempt(traced: list[str], axes: Sequence[Sequence[int]]) -> tuple[ir.Model, list[str]]:
        inputs = [*examples, *(torch.tensor(node.attributes[name].value) for name in traced)]
        shapes = [dict.fromkeys(free, torch.export.Dim.AUTO) for free in axes] + [{}] * len(traced)
        call = _Call(form, node, traced)
        body, program = translation.to_onnx(call, inputs, (tuple(shapes),), table, opset)
        for value, formal, free in zip(given, body.graph.inputs, varying, strict=False):
            for axis in free:
                if (largest := _largest(formal, axis, program)) is not None:
                    raise ArgumentError(
                        f"it holds only up to the size {largest} of axis {axis} of {value.name!r}, "
                        "which is dynamic; rewrite the Python code that depends on that size"
                    )
        rewrites.inline_standard_forms(body)
        return translation.at_opset(body, opset), traced

    floats = [name for name, a in node.attributes.items() if a.type == ir.AttributeType.FLOAT]
    every_axis = [range(example.ndim) for example in examples]
    for traced in (floats, []) if floats else ([],):
        with contextlib.suppress(Exception):
            return attempt(traced, every_axis)
    return attempt([], varying)


def _check_body(body: ir.Model, node: ir.Node) -> None:
    if odd := [n for n in body.graph.all_nodes() if n.domain]:
        raise ArgumentError(
            f"it uses {odd[0].domain}::{odd[0].op_type}; write it with PyTorch's own operators"
        )
    if len(body.graph.outputs) != len(node.outputs):
        raise ArgumentError(
            f"it returns {len(body.graph.outputs)} tensors, and the node has {len(node.outputs)} "
            "outputs; return one for each"
        )
    for result, output in zip(body.graph.outputs, node.outputs, strict=True):
        if result.dtype and output.dtype and result.dtype != output.dtype:
            raise ArgumentError(
                f"it returns {result.dtype.numpy().name} where the node gives "
                f"{output.dtype.numpy().name}; cast the result"
            )


def _as_function(body: ir.Model, node: ir.Node, traced: Sequence[str]) -> ir.Function:
    # TensorRT's parser confuses a function's tensors with the graph's when they share a name.
    prefix, graph = f"opgraft_form_{node.domain}_{node.op_type}_", body.graph
    translation.clear_metadata(body)
    weights_to_constants(graph)
    formals = list(graph.inputs)
    for name in reversed(traced):
        reference = ir.RefAttr("value_float", name, ir.AttributeType.FLOAT)
        graph.insert_before(graph[0], ir.Node("", "Constant", [], [reference]))
        formals.pop().replace_all_uses_with(graph[0].outputs[0])
    inner = [value for subgraph in graph.subgraphs() for value in subgraph.inputs]
    for number, step in enumerate(graph.all_nodes()):
        step.name = f"{prefix}{step.op_type}_{number}"
        inner += step.outputs
    for number, value in enumerate(inner):
        value.name = value.name and f"{prefix}{number}"
    # An optional input that the node leaves out still has its place.
    used = iter(formals)
    graph.inputs.clear()
    for slot, given in enumerate(node.inputs):
        formal = ir.Value() if given is None else next(used)
        formal.name = f"{prefix}input_{slot}"
        graph.inputs.append(formal)
    for value in (*graph.inputs, *(value for step in graph for value in step.outputs)):
        value.type = None  # since nodes with other types may share the function
    for value in (*graph.inputs, *inner):
        value.shape = None
    for domain in [domain for domain in graph.opset_imports if domain]:
        del graph.opset_imports[domain]
    return ir.Function(node.domain, node.op_type, graph=graph, attributes=[])


def implemented(model: ir.Model) -> ir.Model:
    """Return the model, if ONNX Runtime has something to run for each of its nodes."""
    if error := custom_nodes.unimplemented(model, _UNCHECKED):
        raise error
    return model


class UserOperators:
    """`table` is for PyTorch's exporter, and `forms` has the plain function of each node type.

    `notes` collects warnings for the user.
    """

    def __init__(self, translations: Any = None, standard_forms: Any = None) -> None:
        self.table: dict[Any, Function] = {}
        self.forms: dict[str, Function] = {}
        self.notes: set[str] = set()
        self._node_types: dict[Any, str] = {}
        self._functions: dict[tuple[str, ...], ir.Function] = {}
        self._zeroed: list[str] = []  # the symbolic nodes that were called and have no form
        for key, value in _entries(translations, "translations"):
            for operator in _overloads(key, "translations"):
                if isinstance(value, str):
                    self._translate_to(operator, _node_type(value, "translations"))
                elif callable(value):
                    self.table[operator] = _explaining(operator, value)
                else:
                    raise ArgumentError(
                        f'the translation of {operator} must be a name such as "com.acme::Snake" '
                        f"or an ONNX Script function, got {type(value).__name__}"
                    )
        for key, form in _entries(standard_forms, "standard_forms"):
            if not callable(form):
                raise ArgumentError(
                    f"the standard form of {key} must be a function, got {type(form).__name__}"
                )
            self.forms |= dict.fromkeys(self._nodes_meant_by(key), form)

    def _translate_to(self, operator: OpOverload, kind: str) -> None:
        self.table[operator], self._node_types[operator] = _as_node(operator, kind), kind

    def _nodes_meant_by(self, key: Any) -> Iterator[str]:
        if isinstance(key, str):
            yield _node_type(key, "standard_forms")
            return
        for operator in _overloads(key, "standard_forms"):
            if operator not in self.table:
                self._translate_to(operator, operator._schema.name)
            if operator not in self._node_types:
                raise ArgumentError(
                    f"a function translates {operator}, so its node is not known; name the node, "
                    f"as in standard_forms={_EXAMPLES['standard_forms']}"
                )
            yield self._node_types[operator]

    def symbolic(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Compute `torch.onnx.ops.symbolic`, for which PyTorch returns zeros, with its form."""
        if getattr(function, "namespace", None) == "onnx_symbolic":
            if (kind := f"{kwargs['domain']}::{args[1]}") in self.forms:
                encoded = EncodedAttrs(**{k: v for k, v in kwargs.items() if k.startswith("attr_")})
                return _call_form(self.forms[kind], args[0], encoded.to_dict())
            self._zeroed.append(kind)
        return function(*args, **kwargs)

    def add_standard_forms(self, model: ir.Model, sizes: Sizes) -> None:
        opset = model.opset_imports.setdefault("", translation.OPSET)
        calls: dict[str, list[tuple[ir.Node, ir.Function]]] = {}
        others = set()
        for node in model.graph.all_nodes():
            if (kind := f"{node.domain}::{node.op_type}") in self.forms:
                calls.setdefault(kind, []).append((node, self._function(kind, node, sizes, opset)))
            elif custom_nodes.is_foreign(node.domain):
                others.add(kind)
        if unused := [kind for kind in self.forms if kind not in calls]:
            instead = f"; it has {', '.join(sorted(others))}" if others else ""
            self.notes.add(
                f"the model has no {unused[0]} node, so that standard form is unused{instead}"
            )
        for kind, found in calls.items():
            if nodes.attach(model, found) > 1:
                self.notes.add(
                    f"the standard form of {kind} takes other steps for different nodes, so the "
                    "file has several functions of that name. TensorRT's parser would use one for "
                    "all; build with `opgraft build`, or give each kind of node its own name"
                )

    def _function(self, kind: str, node: ir.Node, sizes: Sizes, opset: int) -> ir.Function:
        inputs = (f"{value and (value.dtype, value.shape)}" for value in node.inputs)
        attributes = (str(ir.to_proto(attribute)) for attribute in node.attributes.values())
        if (key := (kind, *inputs, *attributes)) in self._functions:
            return self._functions[key]
        what = f"the standard form of {kind} cannot be exported"
        try:
            body, traced = _trace(self.forms[kind], node, sizes, self.table, opset)
            _check_body(body, node)
        except OpgraftError as error:
            raise type(error)(f"{what}: {error}") from error
        except Exception as error:
            raise OpgraftError(
                f"{what}{errors.summary(error)}; it must be plain PyTorch code that takes the "
                f"node's {len(node.inputs)} input(s) in order, and by name its attributes "
                f"({', '.join(node.attributes) or 'it has none'})"
            ) from error
        self._functions[key] = _as_function(body, node, traced)
        return self._functions[key]

    def check(
        self, model: ir.Model, trials: Sequence[Trial], make_judge: Callable[[ir.Model], Judge]
    ) -> None:
        """Say which of a form and a kernel is at fault. The export's own check runs only one."""
        own = custom_nodes.own_operators(implemented(model))
        if self._zeroed and make_judge(model).fault(trials[0]):
            raise ArgumentError(
                "torch.onnx.ops.symbolic returns zeros, so the module has no results for "
                f"{self._zeroed[0]} to compare with; give it a standard form, or call it "
                f"only if torch.onnx.is_in_onnx_export() and compute the result otherwise"
                f"{_UNCHECKED}"
            )
        suspects = {}
        kernels = [f"{op} in {op.library.name}" for op in own if op.library]
        if forms := [str(op) for op in own if op.is_marked]:
            unaided = inline_functions(model) if kernels else model
            suspects[f"the standard form of {' and '.join(forms)}"] = unaided
        if kernels:
            suspects[f"the kernel of {' and '.join(kernels)}"] = model
        for suspect, running in suspects.items():
            judge = make_judge(running)
            for trial in trials:
                if fault := judge.fault(trial):
                    raise MismatchError(
                        f"with {suspect}, the exported model differs from the module "
                        f"({trial.label}), so it was not written:\n  {fault}\nMake it compute what "
                        "the operator does, in the same types, or raise `tolerance`"
                    )
