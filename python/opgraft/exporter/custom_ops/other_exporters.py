"""Our nodes, for people who call `torch.onnx.export` themselves or through another library."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import onnx
import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import from_torch_dtype, to_torch_dtype
from torch.onnx import ONNXProgram, symbolic_helper
from torch.onnx.utils import register_custom_op_symbolic, unregister_custom_op_symbolic

from opgraft.errors import warn
from opgraft.exporter.custom_ops.user_operators import UserOperators, attribute_value
from opgraft.exporter.errors import quiet
from opgraft.exporter.module.reference import exclusive
from opgraft.exporter.translation import node_attributes
from opgraft.onnx_model.io import serde
from opgraft.onnx_model.io.storage import parse_model
from opgraft.onnx_model.passes import opset
from opgraft.operators import records
from opgraft.operators.base import nodes, torch_dispatch
from opgraft.operators.base.record import Use
from opgraft.operators.base.torch_dispatch import Function
from opgraft.support import files

_FROM_OPSET = 9
# The TorchScript exporter's letters for the types of an argument.
_ARGUMENTS = {"int": "i", "float": "f", "bool": "b", "List[int]": "is", "List[float]": "fs"}


def _declare_types(
    op_type: str, options: Any, inputs: Sequence[Any], outputs: Sequence[Any]
) -> None:
    """Without them, the exporter cannot translate most of what reads the outputs."""
    description, layouts = records()[op_type].description, []
    for value, rule in zip(inputs, description.inputs, strict=True):
        kind = value.type()
        shape = [rule.sizes] if rule.sizes else kind.varyingSizes()
        dtype = torch.int64 if rule.sizes else kind.dtype()
        if shape is None or dtype is None:
            return
        layouts.append((int(from_torch_dtype(dtype)), [-1 if n is None else n for n in shape], 0))

    def extent(source: int | None, number: int) -> int | None:
        if source is None:
            return number
        size = -1 if source in description.size_inputs else layouts[source][1][number]
        return None if size < 0 else size

    rules = description.node(options).shape_rules(layouts)
    for value, (code, axes) in zip(outputs, rules, strict=True):
        typed = inputs[0].type().with_dtype(to_torch_dtype(ir.DataType(code)))
        value.setType(typed.with_sizes([extent(*part) for part in axes]))


def _emit(g: Any, op_type: str, inputs: Sequence[Any], options: dict[str, Any]) -> Any:
    description = records()[op_type].description
    typed, count = inputs[description.typed_by or 0], len(description.outputs)
    use = Use(options, lambda: from_torch_dtype(typed.type().dtype()).numpy())
    # That exporter reads an attribute's type from a suffix: the first letter of ONNX's name.
    attributes = {
        f"{a.name}_{a.type.name[0].lower()}": attribute_value(a)
        for a in ir.convenience.convert_attributes(node_attributes(op_type, use))
    }
    # The exporter stores the function of whatever looks like this. Optimum needs it there at once,
    # since it opens the file in a plain ONNX Runtime session before it returns.
    form = SimpleNamespace(name=op_type, opset=SimpleNamespace(domain=nodes.DOMAIN, version=1))
    if g.opset >= nodes.MIN_OPSET:
        form.to_function_proto = partial(ir.to_proto, nodes.standard_function(op_type, g.opset))
    outputs = g.onnxscript_op(form, *inputs, outputs=count, **attributes)
    _declare_types(op_type, options, inputs, outputs if count > 1 else [outputs])
    return outputs


def _read(g: Any, formal: Any, value: Any) -> Any:
    """Return an option as a Python value. A tensor stays as it is."""
    letter = _ARGUMENTS.get(str(formal.type).replace("Optional[float]", "float"))
    if letter is None:
        return value
    return symbolic_helper.parse_args(letter)(lambda _, parsed: parsed)(g, value)  # type: ignore[arg-type]


def _symbolic(operator: Any, export: Function, g: Any, *values: Any) -> Any:
    return export(partial(_emit, g), *map(partial(_read, g), operator._schema.arguments, values))


@contextlib.contextmanager
def legacy_translations() -> Iterator[None]:
    """Make `torch.onnx.export(..., dynamo=False)` write our nodes, inside a `with` block.

    That is the TorchScript exporter, which Optimum uses and which takes no table. Call
    `add_standard_forms` on the file afterwards.
    """
    with exclusive(), contextlib.ExitStack() as stack:
        if not torch_dispatch.LEGACY_EXPORTS:  # else this is inside another such block
            for operator, export in torch_dispatch.EXPORTS.items():
                name = operator._schema.name
                register_custom_op_symbolic(name, partial(_symbolic, operator, export), _FROM_OPSET)
                stack.callback(unregister_custom_op_symbolic, name, _FROM_OPSET)
            torch_dispatch.LEGACY_EXPORTS.update(torch_dispatch.EXPORTS)
            stack.callback(torch_dispatch.LEGACY_EXPORTS.clear)
        yield


def _complete(model: ir.Model, operators: UserOperators) -> ir.Model:
    if operators.forms:
        for value, inferred in serde.inferred_types(model).items():
            value.type = value.type or inferred.type
            value.shape = inferred.shape if value.shape is None else value.shape
        with exclusive(), quiet():
            operators.add_standard_forms(model, {})
    opset.add_standard_forms(model)
    return model


def add_standard_forms(
    model: files.PathLike | onnx.ModelProto | ONNXProgram,
    standard_forms: Mapping[Any, Function] | None = None,
) -> onnx.ModelProto:
    """Store the standard forms of a model's nodes in it, so that it runs with no library.

    Args:
        model: an ONNX file, which is replaced once the new one is whole, or a model or the
            exporter's result in memory, which is changed in place. External weights are not loaded.
        standard_forms: those of your own nodes, as for `opgraft.export`. Nothing checks them here;
            `opgraft verify --plugin` compares them with your kernels.
    """
    operators = UserOperators(standard_forms=standard_forms)
    if isinstance(model, onnx.ModelProto):
        result = model
        result.CopyFrom(serde.to_proto(_complete(serde.from_proto(model), operators)))
    elif isinstance(model, ONNXProgram):
        result = serde.to_proto(_complete(model.model, operators))
    else:
        path = files.check_readable(model, "model")
        result = serde.to_proto(_complete(serde.from_proto(parse_model(path), path), operators))
        files.write_bytes(path, result.SerializeToString())
    for note in sorted(operators.notes):
        warn(note)
    return result
