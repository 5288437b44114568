"""LoRA branches on the last convolution of a built-in backbone, as one batched matrix product.

BatchNorm and the shortcut are affine, so they are applied once, to the term that all branches
share. Each branch is left with its up-projection, the activation and the average pooling.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from everlearn.nn.backbones.base import Backbone
from everlearn.nn.backbones.blocks import ConvBlock, ResNetBlock
from everlearn.nn.fusion import compute_norm_scale
from everlearn.nn.lora import LoraFactors, MultiAdapterLayer, map_row_chunks

_MAX_CHUNK_ELEMENTS = 2**18  # over all branches, so that they stay in a CPU's cache


class SharedMaps(NamedTuple):
    """The values that are equal in all branches.

    Attributes:
        conv_input: The last convolution's input, (N, C, H, W).
        pre_activation: The last activation's input without adapters, (N, position, width).
    """

    conv_input: Tensor
    pre_activation: Tensor


def has_pointwise_tail(backbone: Backbone, paths: Sequence[str]) -> bool:
    """Whether `PointwiseTail` applies to adapters on the modules `paths` of `backbone.blocks`."""
    if type(backbone) is not Backbone:  # a subclass may pool in another way
        return False
    block: Any = backbone.blocks[-1]
    if type(block) not in (ConvBlock, ResNetBlock):
        return False
    if type(block) is ConvBlock and (block.residual or not block.fusable_pairs):
        return False  # a shortcut follows the activation, or a max-pool precedes it
    conv_name, _ = block.fusable_pairs[-1]
    return list(paths) == [f"{len(backbone.blocks) - 1}.{conv_name}"]


def compute_shared_maps(backbone: Backbone, x: Tensor) -> SharedMaps:
    """Run the last block of `backbone` on its input `x`, up to its last activation."""
    block: Any = backbone.blocks[-1]
    if isinstance(block, ResNetBlock):
        conv_input = block.norm1(block.conv1(x)).relu_()
        output = block.norm2(block.conv2(conv_input)).add_(block.shortcut(x))
    else:
        conv_input = x
        output = block.norm(block.conv(x))
    return SharedMaps(conv_input, output.movedim(1, -1).flatten(1, 2))


class PointwiseTail:
    """The branches of a backbone for which `has_pointwise_tail` is true.

    Args:
        backbone: It is in eval mode, and is not changed.
        branches: For each branch, the factors of its only adapter.
    """

    def __init__(self, backbone: Backbone, branches: Sequence[Sequence[LoraFactors]]) -> None:
        block: Any = backbone.blocks[-1]
        conv, norm = (getattr(block, name) for name in block.fusable_pairs[-1])
        norm_scale = compute_norm_scale(norm) if isinstance(norm, nn.BatchNorm2d) else 1
        adapters = [branch[0] for branch in branches]
        self._layer = MultiAdapterLayer(conv, adapters, shared=True, norm_scale=norm_scale)
        self._activation = F.relu if isinstance(block, ResNetBlock) else F.silu

    def __call__(self, maps: SharedMaps) -> Tensor:
        """Return the features (branch, N, width)."""
        _, position_count, width = maps.pre_activation.shape
        hidden = self._layer.project_down(maps.conv_input)
        inputs = [maps.pre_activation, hidden.transpose(0, 1).unflatten(0, (-1, position_count))]
        row_elements = hidden.shape[0] * position_count * width
        sums = map_row_chunks(self._sum_activations, inputs, row_elements, _MAX_CHUNK_ELEMENTS)
        return sums.div_(position_count)

    def _sum_activations(self, pre_activation: Tensor, hidden: Tensor) -> Tensor:
        """Return (branch, N, width), given `hidden` of shape (N, position, branch, rank)."""
        hidden = hidden.flatten(0, 1).transpose(0, 1)
        rows = torch.baddbmm(pre_activation.flatten(0, 1), hidden, self._layer.ups)
        rows = self._activation(rows, inplace=True)
        return rows.unflatten(1, (-1, pre_activation.shape[1])).sum(2)
