"""Copies of a model for inference: in eval mode, and with batch normalisation folded in."""

import copy
import itertools
import types
from typing import Any, TypeVar

import torch
from torch import nn

from opgraft.errors import ArgumentError
from opgraft.exporter import errors

_Module = TypeVar("_Module", bound=nn.Module)


def is_plain(layer: nn.Module, *kinds: type) -> bool:
    """Say whether the layer does just what one of these classes does."""
    hooked = layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer)
    return type(layer) in kinds and not hooked


def _folded(convolution: Any, norm: Any) -> nn.Module:
    scale = (norm.running_var.double() + norm.eps).rsqrt()
    scale = scale if norm.weight is None else scale * norm.weight
    shift = -norm.running_mean.double() + (0 if convolution.bias is None else convolution.bias)
    shift = shift * scale + (0 if norm.bias is None else norm.bias)
    # A new layer, since the convolution may be used elsewhere too.
    layer: nn.Module = copy.deepcopy(convolution)
    for name, value in (("weight", convolution.weight * scale.view(-1, 1, 1, 1)), ("bias", shift)):
        setattr(layer, name, nn.Parameter(value.to(convolution.weight.dtype), requires_grad=False))
    return layer


def eval_view(module: _Module) -> _Module:
    """Return the module in eval mode, with the same weights, and leave the original as it is.

    Switching the original and back would let another thread's call update its statistics.
    """
    if not any(layer.training for layer in module.modules()):
        return module
    if isinstance(module, torch.jit.ScriptModule):  # its mode is stored in C++
        return eval_copy(module)
    view = object.__new__(type(module))
    vars(view).update(vars(module))
    children = module._modules.items()
    view._modules = {name: None if child is None else eval_view(child) for name, child in children}
    view.training = False
    if isinstance(own := vars(module).get("forward"), types.MethodType) and own.__self__ is module:
        view.forward = types.MethodType(own.__func__, view)
    return view


def eval_copy(module: _Module) -> _Module:
    try:
        return copy.deepcopy(module).eval()
    except Exception as error:
        raise ArgumentError(
            f"the model cannot be copied ({errors.first_line(error)}); load its state_dict into a "
            "new one, and pass that"
        ) from error


@torch.no_grad()
def folded_copy(module: _Module) -> _Module:
    from torchvision.models._utils import IntermediateLayerGetter
    from torchvision.models.resnet import BasicBlock, Bottleneck
    from torchvision.ops import FrozenBatchNorm2d

    # In these, a normalisation that follows a convolution is all that reads its result.
    chains = {c.forward for c in (nn.Sequential, BasicBlock, Bottleneck, IntermediateLayerGetter)}
    module = eval_copy(module)
    for chain in [layer for layer in module.modules() if type(layer).forward in chains]:
        for (name, first), (after, second) in itertools.pairwise(list(chain._modules.items())):
            if (
                first is not None
                and second is not None
                and is_plain(first, nn.Conv2d)
                and is_plain(second, nn.BatchNorm2d, FrozenBatchNorm2d)
                and second.running_var is not None
                and name not in getattr(chain, "return_layers", ())
            ):
                setattr(chain, name, _folded(first, second))
                setattr(chain, after, nn.Identity())
    return module
