"""A timm network as a chain of blocks."""

import math
from collections.abc import Callable
from contextlib import suppress
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from everlearn.nn.backbones.base import (
    DEFAULT_EXIT_WEIGHT,
    Backbone,
    Spec,
    pool_center_weighted,
)

_POSITION_EMBEDDING = "_pos_embed"  # the only step of a vision transformer that is not a module
_EXIT_MAC_FRACTIONS = (1 / 3, 1 / 2, 2 / 3)


class _PositionEmbedding(nn.Module):
    """Adds the prefix tokens and the positions. EVA's `function` also returns its rotations."""

    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        output = self.function(x)
        return output[0] if isinstance(output, tuple) else output


class _RotaryBlock(nn.Module):
    """The block `index` of an EVA `model`, with the rotary embedding that the model would pass."""

    def __init__(self, model: Any, index: int) -> None:
        super().__init__()
        self.block = model.blocks[index]
        self.rope = model.rope
        self.prefix_token_count = model.num_prefix_tokens
        self.grid = model.patch_embed.grid_size
        self.embedding_index = index if model.rope_mixed else slice(None)

    def forward(self, x: Tensor) -> Tensor:
        # A model with a dynamic input size can have more or fewer patches than its default grid.
        scale = math.sqrt((x.shape[1] - self.prefix_token_count) / math.prod(self.grid))
        embedding = self.rope.get_embed(shape=[round(side * scale) for side in self.grid])
        return self.block(x, rope=embedding[self.embedding_index])


class TimmBackbone(Backbone):
    """A timm network whose blocks are the submodules in `spec["chain"]`.

    Args:
        spec: The result of `infer_layout`, with the arguments that build `model`. If its chain is
            empty, the whole network is one block.
        model: The timm network, without a classifier.
    """

    def __init__(self, spec: Spec, model: Any) -> None:
        blocks = [_get_block(model, path) for path in spec["chain"]] or [model]
        super().__init__(spec, blocks, model)

    def pool(self, x: Tensor) -> Tensor:
        if not self.spec["chain"]:
            return x
        if self.spec["averages"]:
            x = pool_center_weighted(x, 0.5)
        return self.whole.forward_head(x, pre_logits=True)

    def to_feature_map(self, x: Tensor) -> Tensor:
        if getattr(self.whole, "output_fmt", "") == "NHWC" and x.ndim == 4:
            return x.movedim(-1, 1)
        if "prefix_tokens" in self.spec and x.ndim == 3:
            return _arrange_tokens(
                x, self.spec["prefix_tokens"], getattr(self.whole, "cls_token", None) is not None
            )
        return super().to_feature_map(x)


def _arrange_tokens(tokens: Tensor, prefix_token_count: int, has_class_token: bool) -> Tensor:
    """Return the patch tokens as a map (N, C, patches, 1), without pooling prefix tokens into it.

    A class token becomes C further channels at every position. Register tokens are left out.
    """
    patches = tokens[:, prefix_token_count:]
    if has_class_token:
        patches = torch.cat([tokens[:, :1].expand_as(patches), patches], 2)
    return patches.mT[..., None]


@torch.no_grad()
def infer_layout(model: Any, x: Tensor) -> Spec:
    """Return the spec's keys "chain", "taps" (the exits) and "averages" (the kind of pooling).

    A transformer with class or register tokens also gets their number, "prefix_tokens".

    The chain is empty unless running it in sequence reproduces the output of `model`.

    Args:
        model: A timm network in eval mode.
        x: An example input.
    """
    called_names: list[str] = []
    hooks = [
        child.register_forward_hook(lambda *_, name=name: called_names.append(name))
        for name, child in model.named_children()
    ]
    expected = model.forward_features(x)
    for hook in hooks:
        hook.remove()
    chain = []
    for name, child in model.named_children():
        if name in called_names or isinstance(child, nn.ModuleList):
            chain += _list_block_paths(name, child)
        if name == "patch_embed" and hasattr(model, _POSITION_EMBEDDING):
            chain.append(_POSITION_EMBEDDING)

    mac_counts = []
    try:
        for path in chain:
            block = _get_block(model, path)
            x = block(x)
            mac_counts.append(_estimate_macs(block, x))
        torch.testing.assert_close(x, expected)
        pooled = model.forward_head(x, pre_logits=True)
    except Exception:  # the submodules do not form a sequence
        return {"chain": []}
    layout = {
        "chain": chain,
        "taps": choose_exits(mac_counts),
        "averages": _has_average_pooling(model, x, pooled),
    }
    if getattr(model, "num_prefix_tokens", 0) and _POSITION_EMBEDDING in chain:
        layout["prefix_tokens"] = model.num_prefix_tokens
    return layout


def _estimate_macs(block: nn.Module, output: Tensor) -> int:
    """Estimate the multiply-adds of `block`, as if each weight were used once per position."""
    position_count = output.shape[1] if output.ndim == 3 else output.shape[2] ** 2
    return position_count * sum(weight.numel() for weight in block.parameters())


def choose_exits(mac_counts: list[int]) -> list[tuple[int, float]]:
    """Return the block index and loss weight of each exit, given each block's multiply-adds."""
    fractions = torch.tensor(list(accumulate(mac_counts))) / sum(mac_counts)
    indices = {int((fractions - target).abs().argmin()) for target in _EXIT_MAC_FRACTIONS}
    return [
        (index, DEFAULT_EXIT_WEIGHT) for index in sorted(indices) if 0.2 < fractions[index] < 0.8
    ]


def _get_block(model: Any, path: str) -> nn.Module:
    if path == _POSITION_EMBEDDING:
        return _PositionEmbedding(model._pos_embed)
    if path.startswith("blocks.") and hasattr(model, "rope_mixed") and model.rope is not None:
        return _RotaryBlock(model, int(path.removeprefix("blocks.")))
    return model.get_submodule(path)


def _has_average_pooling(model: Any, feature_map: Tensor, pooled: Tensor) -> bool:
    """Whether the head of `model` starts with a global average over its last feature map."""
    with suppress(Exception):  # other heads may reject a 1x1 map
        mean = model.forward_head(feature_map.mean((2, 3), keepdim=True), pre_logits=True)
        return torch.allclose(mean, pooled, atol=1e-4)
    return False


def _list_block_paths(path: str, module: nn.Module) -> list[str]:
    """Return the paths of the blocks in `module`. Containers and stages are expanded."""
    if isinstance(module, nn.Identity):
        return []
    is_container = type(module) in (nn.Sequential, nn.ModuleList)
    if not is_container and not type(module).__name__.endswith("Stage"):
        return [path]
    paths = []
    for name, child in module.named_children():
        paths += _list_block_paths(f"{path}.{name}", child)
    return paths
