"""A faster copy of a network, which is valid while its frozen parameters do not change."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

from everlearn.nn.backbones.blocks import Block


def fuse_frozen_layers[Module: nn.Module](
    network: Module, dtype: torch.dtype, swap: Callable[[nn.Module], nn.Module] | None = None
) -> Module:
    """Return a copy in which eval-mode layers are fused with their BatchNorm and cast to `dtype`.

    Every other parameter is shared with `network`, so training the copy trains `network`.

    Args:
        network: It is not changed.
        dtype: The dtype of the frozen conv and linear weights.
        swap: Returns an equivalent of a submodule, or the submodule itself.
    """
    copies: dict[nn.Module, nn.Module] = {}

    def get_copy(module: nn.Module) -> nn.Module:
        if module not in copies:
            copies[module] = copy_fused(module)
        return copies[module]

    def copy_fused(module: nn.Module) -> nn.Module:
        # A pre-hook, such as that of `spectral_norm`, computes the weight from other parameters.
        is_plain = type(module) in (nn.Conv2d, nn.Linear) and not module._forward_pre_hooks
        if is_plain and not module.training:
            return _copy_with_weights(module, module.weight, module.bias, dtype)  # type: ignore[arg-type]
        if not module._modules:
            return module
        fused_children = _fuse_batch_norms(module, dtype)
        clone = copy.copy(module)
        clone._modules = dict(module._modules)
        for name, child in module._modules.items():
            if child is not None:
                child = fused_children[name] if name in fused_children else get_copy(child)
                clone._modules[name] = swap(child) if swap else child
        if hasattr(clone, "cache_frozen_branches"):
            clone.cache_frozen_branches()  # type: ignore[operator]
        return clone

    with torch.no_grad():
        fused_network = get_copy(network)
    copies.clear()  # the closures form a reference cycle, which would keep the weights alive
    return fused_network  # type: ignore[return-value]


def compute_norm_scale(norm: nn.BatchNorm2d) -> Tensor:
    """Return the factor by which `norm` multiplies each channel in eval mode."""
    assert norm.running_var is not None
    return norm.weight * (norm.running_var + norm.eps).rsqrt()


def _fuse_batch_norms(block: nn.Module, dtype: torch.dtype) -> dict[str, nn.Module]:
    """Return replacements, by name, for the frozen conv and BatchNorm pairs of `block`."""
    replacements: dict[str, nn.Module] = {}
    if not isinstance(block, Block):
        return replacements
    for conv_name, norm_name in block.fusable_pairs:
        conv = getattr(block, conv_name)
        norm = getattr(block, norm_name)
        if hasattr(norm, "running_var") and not (conv.training or norm.training):
            scale = compute_norm_scale(norm)
            bias = norm.bias - scale * norm.running_mean
            conv = _copy_with_weights(conv, conv.weight * scale[:, None, None, None], bias, dtype)
            conv.fused_norm_scale = scale  # an adapter on this layer needs it too
            replacements[conv_name] = conv
            replacements[norm_name] = nn.Identity().eval()
    return replacements


def _copy_with_weights[Module: nn.Module](
    layer: Module, weight: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Module:
    clone = copy.copy(layer)
    clone._parameters = {
        name: None if value is None else nn.Parameter(value.to(dtype), requires_grad=False)
        for name, value in (("weight", weight), ("bias", bias))
    }
    return clone
