"""A copy of a detector for deployment, with batch normalisation folded into its convolutions."""

import copy
import itertools
from typing import Any, TypeVar

import torch
from torch import nn
from torchvision.models._utils import IntermediateLayerGetter
from torchvision.models.resnet import BasicBlock, Bottleneck
from torchvision.ops import FrozenBatchNorm2d

from opgraft.errors import ArgumentError
from opgraft.exporter import errors

_Module = TypeVar("_Module", bound=nn.Module)

# In these, a normalisation that follows a convolution is all that reads its result.
_CHAINS = {c.forward for c in (nn.Sequential, BasicBlock, Bottleneck, IntermediateLayerGetter)}


def _is_plain(layer: nn.Module, *kinds: type) -> bool:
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
    module = eval_copy(module)
    for chain in [layer for layer in module.modules() if type(layer).forward in _CHAINS]:
        for (name, first), (after, second) in itertools.pairwise(list(chain._modules.items())):
            if (
                first is not None
                and second is not None
                and _is_plain(first, nn.Conv2d)
                and _is_plain(second, nn.BatchNorm2d, FrozenBatchNorm2d)
                and second.running_var is not None
                and name not in getattr(chain, "return_layers", ())
            ):
                setattr(chain, name, _folded(first, second))
                setattr(chain, after, nn.Identity())
    return module
