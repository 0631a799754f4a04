"""Makes a PyTorch operator, for inference, from an operator's description alone."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opgraft import _native
from opgraft.errors import ArgumentError
from opgraft.operators.base import calling, torch_dispatch
from opgraft.operators.base.arrays import TYPE_CODES
from opgraft.operators.base.calling import Layout
from opgraft.operators.base.record import Description
from opgraft.operators.base.torch_dispatch import Emit, Function, is_direct, needs_gradient
from opgraft.support.numbers import whole_number

# From this size on, malloc maps fresh pages for every tensor.
_FRESH_PAGES_FROM_BYTES = 32 << 20
_DTYPES = {code: getattr(torch, name) for name, code in TYPE_CODES.items()}


def check_tensors(names: Sequence[str], values: Sequence[object]) -> None:
    for position, value in enumerate(values):
        if not isinstance(value, Tensor):
            raise ArgumentError(
                f"{names[position]} must be a torch.Tensor, got {type(value).__name__}; use "
                "torch.as_tensor, or opgraft's NumPy function"
            )


def as_float32(tensor: Tensor, *kept: torch.dtype) -> Tensor:
    """Under autocast, a tensor arrives in whichever float type its last layer ran in."""
    is_kept = tensor.dtype == torch.float32 or tensor.dtype in kept or tensor.is_complex()
    return tensor if is_kept else tensor.float()


def _is_channels_last(tensor: Tensor) -> bool:
    return not tensor.is_contiguous() and tensor.is_contiguous(memory_format=torch.channels_last)


def _gets_fresh_pages(code: int, shape: Sequence[int]) -> bool:
    return bool(math.prod(shape) * _DTYPES[code].itemsize >= _FRESH_PAGES_FROM_BYTES)


def launch(
    node: _native.Node,
    inputs: Sequence[Layout],
    outputs: Sequence[Tensor],
    addresses: Sequence[int],
    workspace: int = 0,
    check: bool = False,
    channels_last: Sequence[int] = (),
    zeroed: bool = False,
) -> None:
    """Run on torch's threads or its current stream. Nothing here waits for the device."""
    like = outputs[0]
    if like.is_cpu:
        if like.nbytes >= _FRESH_PAGES_FROM_BYTES:
            for output in outputs:
                _native.prefer_huge_pages(output.data_ptr(), output.nbytes)
        threads = torch.get_num_threads()
        return node.run(inputs, addresses, workspace, check, threads, None, channels_last, zeroed)
    if not like.is_cuda:
        raise ArgumentError(
            f"opgraft has no kernels for {like.device}; move the tensors to the CPU or CUDA"
        )
    # The public Stream object and device guard would take longer than a small kernel.
    device = like.get_device()
    stream = torch._C._cuda_getCurrentRawStream(device)
    if device == torch._C._cuda_getDevice():
        return node.run(inputs, addresses, workspace, check, 0, stream, channels_last)
    with torch.cuda.device(device):
        return node.run(inputs, addresses, workspace, check, 0, stream, channels_last)


class Kernels:
    """One operator's. Its size inputs come apart from its tensors, as lists of ints.

    Where the outputs are `mostly_zeros`, large ones on the CPU take fresh pages, which hold zeros.
    """

    def __init__(self, description: Description, mostly_zeros: bool = False) -> None:
        self._description, self._mostly_zeros = description, mostly_zeros
        rules = description.inputs
        self._codes = [{getattr(torch, n): TYPE_CODES[n] for n in rule.types} for rule in rules]
        self._any_layout = [i for i, rule in enumerate(rules) if rule.may_be_channels_last]

    def type_code(self, position: int, tensor: Tensor) -> int:
        code = self._codes[position].get(tensor.dtype)
        if code is None:
            name, types, *_ = self._description.inputs[position]
            raise ArgumentError(
                f"{name} must be {' or '.join(types)}, got {tensor.dtype}; cast it first"
            )
        return code

    def check_devices(self, tensors: Sequence[Tensor]) -> None:
        device = tensors[0].device
        for position, tensor in enumerate(tensors):
            if tensor.device != device:
                names = self._description.input_names
                raise ArgumentError(
                    f"{names[0]} is on {device} but {names[position]} is on {tensor.device}; "
                    "move them to one device"
                )

    def run(
        self,
        node: _native.Node,
        tensors: Sequence[Tensor],
        sizes: Sequence[Sequence[int]] = (),
        *,
        check: bool = False,
        wanted: int | None = None,
        shapes: Sequence[Sequence[int]] | None = None,
        reshape: Callable[[list[int]], Sequence[int]] = tuple,
    ) -> list[Tensor]:
        """Return the first `wanted` outputs. `shapes` and `reshape` save the cost of views."""
        self.check_devices(tensors)
        first, last = tensors[0], [i for i in self._any_layout if _is_channels_last(tensors[i])]
        dense = [t if i in last else t.contiguous() for i, t in enumerate(tensors)]
        inputs: list[Layout] = [
            (self.type_code(i, t), shapes[i] if shapes else t.shape, t.data_ptr())
            for i, t in enumerate(dense)
        ]
        if sizes:
            on_host = [np.array([whole_number("a size", n) for n in s], np.int64) for s in sizes]
            inputs += calling.layouts(on_host)
        planned, workspace = node.plan(inputs, first.is_cpu)
        zeroed = self._mostly_zeros and first.is_cpu and _gets_fresh_pages(*planned[0])
        if zeroed:
            # torch.zeros would write every page.
            zeros = calling.new_outputs(self._description, planned, zeroed=True)
            outputs = list(map(torch.from_numpy, zeros))
        else:
            outputs = [
                first.new_empty(reshape(shape), dtype=_DTYPES[code])
                for code, shape in planned[:wanted]
            ]
        addresses = [*map(Tensor.data_ptr, outputs)] + [0] * (len(planned) - len(outputs))
        scratch = first.new_empty(workspace, dtype=torch.uint8) if workspace else None
        place = 0 if scratch is None else scratch.data_ptr()
        launch(node, inputs, outputs, addresses, place, check, last, zeroed)
        return outputs

    def fake(
        self, node: _native.Node, tensors: Sequence[Tensor], sizes: Sequence[Sequence[Any]] = ()
    ) -> list[Tensor]:
        self.check_devices(tensors)
        # A symbolic size goes to the core as unknown, since reading it would fix it.
        inputs: list[Layout] = [
            (self.type_code(i, t), [size if type(size) is int else -1 for size in t.shape], 0)
            for i, t in enumerate(tensors)
        ]
        # The core only checks these values, so a symbolic one goes as 1.
        on_host = [np.array([v if type(v) is int else 1 for v in vs], np.int64) for vs in sizes]
        inputs += calling.layouts(on_host)
        sources = [*(tensor.shape for tensor in tensors), *sizes]
        return [
            tensors[0].new_empty(
                [number if source is None else sources[source][number] for source, number in rule],
                dtype=_DTYPES[code],
            )
            for code, rule in node.shape_rules(inputs)
        ]


def _stacked(sizes: Sequence[Any]) -> torch.Tensor:
    return torch.stack([s if isinstance(s, torch.Tensor) else torch.full((), s) for s in sizes])


def define_from(name: str, description: Description, *, mostly_zeros: bool = False) -> Function:
    """Register `torch.ops.opgraft.NAME`, and return `function(inputs, **options)`.

    The function takes each size input as a list of ints, and returns a tuple. Asking for a gradient
    of its results is an error. `mostly_zeros` is for kernels that can leave zeros unwritten.
    """
    kernels = Kernels(description, mostly_zeros)
    # PyTorch's floats are float64 already.
    rules = [rule for rule in description.options if rule.kind != "float64"]
    defaults = {rule.name: description.defaults[rule.name] for rule in rules}
    inputs_end = len(description.inputs)
    tensors_end = inputs_end - len(description.size_inputs)
    parameters = [f"{'SymInt[]' if r.sizes else 'Tensor'} {r.name}" for r in description.inputs]
    parameters += [
        f"{'int' if r.kind == 'int64' else 'float'}{'[]' * r.is_list} {r.name}" for r in rules
    ]
    returns = ", ".join(["Tensor"] * len(description.outputs))

    @lru_cache(maxsize=256, typed=True)
    def node_with(*values: Any) -> _native.Node:
        return description.node(dict(zip(defaults, values, strict=True)))

    def through(method: Function, *arguments: Any) -> Any:
        node = node_with(*[tuple(v) if isinstance(v, list) else v for v in arguments[inputs_end:]])
        tensors, sizes = arguments[:tensors_end], arguments[tensors_end:inputs_end]
        outputs = method(node, tensors, [s.tolist() if isinstance(s, Tensor) else s for s in sizes])
        return tuple(outputs) if len(outputs) > 1 else outputs[0]

    def export(emit: Emit, *arguments: Any) -> Any:
        options = dict(zip(defaults, arguments[inputs_end:], strict=True))
        return emit(description.op_type, arguments[:inputs_end], options)

    kernel, fake = partial(through, kernels.run), partial(through, kernels.fake)
    parts = kernel, fake, export, partial(torch_dispatch.refuse_gradient, name)
    signature = f"({', '.join(parameters)}) -> ({returns})"
    operator = torch_dispatch.define(name, signature, *parts)
    if description.size_inputs:
        # torch.jit.trace stores a list of sizes as constants, but follows a tensor of them.
        traced_signature = signature.replace("SymInt[]", "Tensor")
        with_tensors = torch_dispatch.define(f"{name}_traced", traced_signature, *parts)

    def function(inputs: Sequence[Any], **options: Any) -> tuple[Any, ...]:
        inputs = description.completed(inputs)
        tensors = inputs[:tensors_end]
        missing = any(rule.required and rule.name not in options for rule in rules)
        if missing or options.keys() - defaults.keys():
            description.node(options)  # raises, with the name
        values = {**defaults, **options}.values()
        if description.size_inputs and torch.jit.is_tracing():  # type: ignore[attr-defined]
            sizes = map(_stacked, inputs[tensors_end:])
            outputs = with_tensors(*tensors, *sizes, *values)
        elif is_direct(tensors) and not needs_gradient(tensors):
            outputs = kernel(*inputs, *values)
        else:
            outputs = operator(*inputs, *values)
        return outputs if isinstance(outputs, tuple) else (outputs,)

    return function
