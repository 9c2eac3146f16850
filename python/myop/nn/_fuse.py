import copy
from collections.abc import Iterator
from typing import TypeVar

import torch
from torch import nn
from torch.nn.utils import parametrize

from myop.nn._sparse_base import Convolution

Model = TypeVar("Model", bound=nn.Module)


def _is_plain(module: nn.Module, kinds: type | tuple[type, ...]) -> bool:
    """Whether it is such a module, which neither a forward of the user's own nor a hook can change."""
    hooked = module._forward_hooks or module._forward_pre_hooks or parametrize.is_parametrized(module)
    own = type(module).forward.__module__.startswith(("torch.nn.", "myop."))
    return isinstance(module, kinds) and own and not hooked


def _steps(chain: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """The parent and name of each module that a sequential calls, through nested ones."""
    for name, module in chain._modules.items():
        if module is not None and _is_plain(module, nn.Sequential):
            # A copy, since the same one may be called elsewhere, with other neighbours.
            setattr(chain, name, copy.deepcopy(module))
            yield from _steps(getattr(chain, name))
        elif not isinstance(module, nn.Identity):
            yield chain, name


def _fold(conv: Convolution, norm: nn.BatchNorm1d) -> None:
    assert norm.running_mean is not None
    assert norm.running_var is not None
    scale = (norm.running_var.double() + norm.eps).rsqrt() * (norm.weight if norm.affine else 1)
    shift = ((0 if conv.bias is None else conv.bias) - norm.running_mean.double()) * scale + (
        norm.bias if norm.affine else 0
    )
    weight = conv._weight_by_output()
    weight.copy_(weight * scale.view(-1, *[1] * (weight.dim() - 1)))
    conv.bias = nn.Parameter(shift.to(weight.dtype), conv.weight.requires_grad)


def _fuse_chain(chain: nn.Module) -> None:
    conv: Convolution | None = None
    for parent, name in list(_steps(chain)):
        module = getattr(parent, name)
        if _is_plain(module, Convolution) and not module.relu:
            conv = copy.deepcopy(module)
            setattr(parent, name, conv)
        elif (
            conv is not None
            and _is_plain(module, (nn.BatchNorm1d, nn.SyncBatchNorm))
            and module.running_mean is not None
        ):
            _fold(conv, module)
            setattr(parent, name, nn.Identity())
        elif conv is not None and _is_plain(module, nn.ReLU):
            conv.relu, conv = True, None
            setattr(parent, name, nn.Identity())
        else:
            conv = None
            _fuse_within(module)


def _fuse_within(module: nn.Module) -> None:
    if _is_plain(module, nn.Sequential):
        _fuse_chain(module)
        return
    for child in module.children():
        _fuse_within(child)


def fuse_for_inference(model: Model) -> Model:
    """A copy in eval mode, in which each sparse convolution has taken in the BatchNorm and ReLU after it.

    It takes the layers of ``myop.nn`` and of the spconv drop-in that follow each other in a sequential
    container, which must be called whole and not child by child. A layer with a hook or a parametrization
    stays as it is.
    """
    fused = copy.deepcopy(model)
    with torch.no_grad():
        _fuse_within(fused)
    return fused.eval()
