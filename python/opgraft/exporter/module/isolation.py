"""Runs a module so that it, and the rest of the process, are unchanged afterwards."""

import collections
import contextlib
import copy
import logging
import sys
import threading
import types
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

import numpy as np
import torch
from torch import Tensor, nn

_COLLECTIONS = (dict, list, set, collections.deque)
_REGISTRIES = ("_parameters", "_buffers", "_modules")
# Objects further from any layer than this belong to the program, not to the model.
_DEEPEST = 5


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().resolve_conj().contiguous().view(-1).view(torch.uint8)


def _is_plain(tensor: Tensor) -> bool:
    unusual = tensor.is_meta or tensor.is_quantized or tensor.is_nested
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not unusual


def _same(old: Any, new: Any) -> bool:
    if old is new:
        return True
    if isinstance(old, Tensor) and isinstance(new, Tensor) and _is_plain(old) and _is_plain(new):
        alike = (old.shape, old.dtype) == (new.shape, new.dtype)
        return alike and torch.equal(_bytes(old), _bytes(new))
    if isinstance(old, np.ndarray) and isinstance(new, np.ndarray):
        return old.tobytes() == new.tobytes()
    if isinstance(old, list | tuple) and isinstance(new, list | tuple):
        return len(old) == len(new) and all(map(_same, old, new))
    if isinstance(old, int | float | str):
        return type(old) is type(new) and old == new
    # Two objects of one kind, such as a helper made anew in each call, hold no state by that alone.
    return type(old) is type(new)


def _is_users_object(value: Any) -> bool:
    package = (type(value).__module__ or "").partition(".")[0]
    theirs = package not in sys.stdlib_module_names or isinstance(value, types.SimpleNamespace)
    return theirs and not isinstance(value, type) and hasattr(value, "__dict__")


def _entries(collection: Any) -> dict[Any, Any]:
    return dict(collection) if isinstance(collection, dict) else dict(enumerate(collection))


def _inside(owner: str, key: Any) -> str:
    return owner if str(key) in _REGISTRIES else f"{owner}.{key}".lstrip(".")


class Snapshot:
    """A module's weights, buffers and attributes, as they are now."""

    def __init__(self, module: nn.Module) -> None:
        self._collections: list[tuple[str, Any, dict[Any, Any]]] = []
        self._tensors: list[tuple[str, Tensor, Tensor, Tensor]] = []
        self._arrays: list[tuple[str, Any, Any]] = []
        self._seen: set[int] = set()
        self._visit("", module, 0)

    def _visit(self, name: str, value: Any, depth: int) -> None:
        if id(value) in self._seen or (depth > _DEEPEST and not isinstance(value, nn.Module)):
            return
        self._seen.add(id(value))
        if isinstance(value, Tensor):
            if _is_plain(value):
                # The view keeps the memory that `tensor.data = ...` would let go of.
                view = value.detach()
                self._tensors.append((name, value, view, view.to("cpu", copy=True)))
        elif isinstance(value, np.ndarray):
            if value.flags.writeable:
                self._arrays.append((name, value, value.copy()))
        elif isinstance(value, (*_COLLECTIONS, tuple)):
            entries = _entries(value)
            if not isinstance(value, tuple):
                self._collections.append((name, value, entries))
            for key, entry in entries.items():
                if not isinstance(entry, int | float | str | None):
                    self._visit(_inside(name, key), entry, depth + 1)
        elif isinstance(value, torch.jit.ScriptModule):
            # Its tensors live in C++, where its Python attributes do not lead.
            for key, tensor in (*value.named_parameters(), *value.named_buffers()):
                self._visit(_inside(name, key), tensor, 0)
        elif _is_users_object(value):
            self._visit(name, vars(value), 0 if isinstance(value, nn.Module) else depth)

    def with_current_attributes(self) -> "Snapshot":
        """Return a later snapshot that shares the copies of the tensors with this one."""
        later = copy.copy(self)
        later._collections = [(name, kept, _entries(kept)) for name, kept, _ in self._collections]
        return later

    def _changed_collections(self) -> Iterator[tuple[str, Any, dict[Any, Any]]]:
        for name, collection, old in self._collections:
            new = _entries(collection)
            if old.keys() != new.keys() or any(old[key] is not new[key] for key in old):
                yield name, collection, old

    def changes(self) -> list[str]:
        """Name what has another value now."""
        found = [name for name, tensor, _, old in self._tensors if not _same(old, tensor)]
        found += [name for name, array, old in self._arrays if not _same(old, array)]
        for name, collection, old in self._changed_collections():
            new = _entries(collection)
            keys = [key for key in old | new if not _same(old.get(key), new.get(key))]
            if isinstance(collection, dict):
                found += [_inside(name, key) for key in keys]
            elif keys:
                found.append(name)
        return list(dict.fromkeys(found))

    def restore(self) -> None:
        for _, collection, old in list(self._changed_collections()):
            if isinstance(collection, dict):
                for key in collection.keys() - old.keys():
                    del collection[key]
                for key, value in old.items():
                    collection[key] = value
            else:
                collection.clear()
                refill = collection.update if isinstance(collection, set) else collection.extend
                refill(old.values())
        for _, tensor, view, values in self._tensors:
            if not _same(values, tensor):
                with torch.inference_mode(view.is_inference()):
                    tensor.data = view.copy_(values)
        for _, array, old in self._arrays:
            if not _same(old, array):
                array[...] = old


@contextlib.contextmanager
def same_random_numbers(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Leave torch's generators as they were."""
    with torch.random.fork_rng(devices=sorted({t.get_device() for t in tensors if t.is_cuda})):
        yield


@contextlib.contextmanager
def evaluating(module: nn.Module) -> Iterator[Snapshot]:
    """Put the module in eval mode, and then back as it was. Yields its state in eval mode."""
    modes = [(layer, layer.training) for layer in module.modules() if hasattr(layer, "training")]
    with contextlib.ExitStack() as stack:
        for layer, training in modes:
            stack.callback(setattr, layer, "training", training)
        state = Snapshot(module)
        stack.callback(state.restore)
        # The module of an exported program has its mode built in, and says so in this way.
        with contextlib.suppress(NotImplementedError):
            module.eval()
        # A layer may do more than set its flag, as LoRA does when it merges its weights.
        if any(name.rpartition(".")[2] != "training" for name in state.changes()):
            state = Snapshot(module)
        else:
            state = state.with_current_attributes()
        with torch.no_grad():
            yield state


_NOISY = ("torch", "onnxscript", "onnx_ir")
# torch's tracer keeps its state in globals.
_ONE_AT_A_TIME = threading.RLock()


class _Muted:
    """A stream that drops what one thread writes, and passes on the rest."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.thread: int | None = threading.get_ident()

    def write(self, text: str) -> int:
        return len(text) if threading.get_ident() == self.thread else self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Hide the graphs and the advice that torch prints. Our errors summarise them."""
    if logging.getLogger("opgraft").isEnabledFor(logging.DEBUG):
        yield
        return
    with contextlib.ExitStack() as stack:
        for name in {*_NOISY, *logging.root.manager.loggerDict}:
            if name.partition(".")[0] in _NOISY:
                logger = logging.getLogger(name)
                if logger.level or name in _NOISY:
                    stack.callback(logger.setLevel, logger.level)
                    logger.setLevel(logging.CRITICAL)
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        # A log handler that is made meanwhile keeps this stream, so it must be unmuted later.
        muted = _Muted(sys.stderr)
        stack.callback(setattr, muted, "thread", None)
        stack.enter_context(contextlib.redirect_stderr(muted))
        yield


@contextlib.contextmanager
def exclusive() -> Iterator[None]:
    with _ONE_AT_A_TIME:
        fast = torch.backends.mha.get_fastpath_enabled()
        # The fused attention layers have no ONNX form, and they alone zero padded positions.
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            yield
        finally:
            torch.backends.mha.set_fastpath_enabled(fast)


@contextlib.contextmanager
def as_when_exported(module: nn.Module, tensors: Sequence[Tensor]) -> Iterator[None]:
    """For a later call of the module, which leaves it and torch as they were."""
    with exclusive(), evaluating(module), same_random_numbers(tensors), quiet():
        yield
