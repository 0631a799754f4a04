"""Intercepts the torch functions that a module calls, to list them or to replace some."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp.decompositions import lstm_impl
from torch.overrides import TorchFunctionMode

Handler = Callable[..., Any]  # runs in place of a function, and takes that before its arguments

# How the names of the calls begin that `traceable` replaces.
TRACED_WRONGLY = ("lstm", "gru", "rnn_", "data.")

# ONNX's operator, where each of its gates lies in torch's weights, and its activation.
_KINDS: dict[Any, tuple[str, tuple[int, ...], str | None]] = {
    torch.lstm: ("LSTM", (0, 3, 1, 2), None),
    torch.gru: ("GRU", (1, 0, 2), None),
    torch.rnn_tanh: ("RNN", (0,), "Tanh"),
    torch.rnn_relu: ("RNN", (0,), "Relu"),
}


def _name(function: Any) -> str:
    name = str(getattr(function, "__name__", ""))
    return f"{function.__self__.__name__}.{name}" if name in ("__get__", "__set__") else name


class Intercept(TorchFunctionMode, contextlib.ContextDecorator):
    """Gives this thread's calls to `handler`. Without one, it lists them in `names`."""

    def __init__(self, handler: Handler | None = None) -> None:
        super().__init__()
        self._handler, self.names = handler, list[str]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._handler:
            return self._handler(func, *args, **(kwargs or {}))
        self.names.append(_name(func))
        return func(*args, **(kwargs or {}))


def sort_stably(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """PyTorch may put equal values in any order. This chooses the order that ONNX defines."""
    if function in (torch.sort, torch.argsort, Tensor.sort, Tensor.argsort):
        kwargs |= dict(zip(("dim", "descending"), args[1:], strict=False), stable=True)
        args = args[:1]
    return function(*args, **kwargs)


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
    """Write recurrent layers as ONNX's own. torch would unroll them, which fixes the steps."""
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


def traceable(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Replace what torch.export traces wrongly. Only for tracing: ONNX's nodes compute nothing."""
    # A packed sequence has other arguments.
    if function in _KINDS and not kwargs and isinstance(args[3], bool):
        # ONNX's LSTM has no projection, so such a layer is written out step by step.
        projected = function is torch.lstm and args[1][0].shape[2] != args[1][1].shape[2]
        return lstm_impl(*args) if projected else _layers(function, *args)
    # torch cannot trace a write to `x.data`, and may even crash on one. So that stands for `x`.
    if _name(function) == "data.__get__":
        return args[0]
    if _name(function) == "data.__set__":
        args[0].copy_(args[1])
        return None
    return function(*args, **kwargs)
