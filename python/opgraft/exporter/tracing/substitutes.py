"""Substitutes for the torch functions that torch.export traces wrongly."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp.decompositions import lstm_impl

from opgraft.exporter.module.reference import Mode, function_name

DATA_ACCESS = ("data.__get__", "data.__set__")

# ONNX's operator, where each of its gates lies in torch's weights, and its activation.
_KINDS: dict[Any, tuple[str, tuple[int, ...], str | None]] = {
    torch.lstm: ("LSTM", (0, 3, 1, 2), None),
    torch.gru: ("GRU", (1, 0, 2), None),
    torch.rnn_tanh: ("RNN", (0,), "Tanh"),
    torch.rnn_relu: ("RNN", (0,), "Relu"),
}


def _stacked(weights: Sequence[Tensor], gates: Sequence[int]) -> Tensor:
    """Join one weight of each direction, with its gates in ONNX's order."""
    parts = [weight.unflatten(0, (len(gates), -1)) for weight in weights]
    return torch.stack([torch.cat([part[gate] for gate in gates]) for part in parts])


def _layers(
    function: Any,
    x: Tensor,
    start: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    biased: bool,
    count: int,
    _dropout: float,
    _training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    op_type, gates, activation = _KINDS[function]
    states = [start] if isinstance(start, Tensor) else list(start)
    ways, each, width = 1 + bidirectional, 4 if biased else 2, int(weights[1].shape[1])
    attributes: dict[str, Any] = {
        "hidden_size": width,
        "direction": "bidirectional" if bidirectional else "forward",
    }
    if activation:
        attributes["activations"] = [activation] * ways
    if op_type == "GRU":
        attributes["linear_before_reset"] = 1
    x = x.transpose(0, 1) if batch_first else x
    steps, batch = x.shape[:2]
    ends = []
    for layer in range(count):
        own = weights[layer * ways * each : (layer + 1) * ways * each]
        w, r, *biases = (_stacked(own[index::each], gates) for index in range(each))
        initial = [state[layer * ways : (layer + 1) * ways] for state in states]
        y, *last = torch.onnx.ops.symbolic_multi_out(
            op_type,
            [x, w, r, torch.cat(biases, 1) if biased else None, None, *initial],
            attributes,
            dtypes=[x.dtype] * (1 + len(states)),
            shapes=[[steps, ways, batch, width]] + [[ways, batch, width]] * len(states),
        )
        x = torch.cat(y.unbind(1), 2)
        ends.append(last)
    return x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*ends, strict=True))


class AsOnnxLayers(Mode):
    """Writes recurrent layers as ONNX's own. Only for tracing: the nodes compute nothing here.

    torch would unroll these layers to learn their shapes, which fixes the number of time steps.
    """

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # A packed sequence has other arguments.
        if function in _KINDS and not kwargs and isinstance(args[3], bool):
            # ONNX's LSTM has no projection, so such a layer is written out step by step.
            projected = function is torch.lstm and args[1][0].shape[2] != args[1][1].shape[2]
            return lstm_impl(*args) if projected else _layers(function, *args)
        return function(*args, **kwargs)


class WithoutData(Mode):
    """Reads `x.data` as `x`. torch cannot trace a write to it, and may even crash on one."""

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if function_name(function) not in DATA_ACCESS:
            return function(*args, **kwargs)
        if args[1:]:
            args[0].copy_(args[1])
            return None
        return args[0]
