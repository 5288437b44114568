"""A vision transformer that exposes its tokens and blocks, for prompt methods."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from everlearn.errors import UserError
from everlearn.nn.adapters import AdaptedBlock, BottleneckAdapter
from everlearn.nn.backbones.base import Spec
from everlearn.nn.backbones.timm_backbone import TimmBackbone


class TransformerBackbone(TimmBackbone):
    """The backbone that `create_backbone` returns for a timm `VisionTransformer`.

    `pool(forward_tokens(embed_images(x)))` equals the backbone's features. Between these steps a
    method can insert prompt tokens, or give any block a key-value prefix.
    """

    def __init__(self, spec: Spec, model: Any) -> None:
        super().__init__(spec, model)
        if "adapter_width" in spec:
            self.add_adapters(spec["adapter_width"])

    @property
    def embedding_width(self) -> int:
        """The width of a token."""
        return self.whole.embed_dim

    @property
    def prefix_token_count(self) -> int:
        """The number of class and register tokens, which precede the patch tokens."""
        return self.whole.num_prefix_tokens

    @property
    def transformer_blocks(self) -> list[nn.Module]:
        """The attention blocks, in order. `blocks` also has the embedding and the final norm."""
        return [self.blocks[index] for index in self.find_block_range()]

    @property
    def supports_adapters(self) -> bool:
        """Whether the transformer blocks are timm's standard ones, and have no adapters yet."""
        from timm.models.vision_transformer import Block

        return all(type(block) is Block for block in self.transformer_blocks)

    def add_adapters(self, bottleneck_width: int) -> None:
        """Give each transformer block a `BottleneckAdapter`, which is saved with the backbone.

        The features do not change until the adapters are trained. See `supports_adapters`.

        Args:
            bottleneck_width: The width of an adapter's hidden layer.
        """
        self.spec = self.spec | {"adapter_width": bottleneck_width}
        for index in self.find_block_range():
            block = self.blocks[index]
            adapter = BottleneckAdapter(self.embedding_width, bottleneck_width)
            adapter.to(next(block.parameters()))
            self.blocks[index] = AdaptedBlock(block, adapter).train(block.training)

    def embed_images(self, images: Tensor) -> Tensor:
        """Return the first block's input: (N, prefix tokens + patches, `embedding_width`).

        Args:
            images: Normalized images (N, 3, H, W).
        """
        x = images
        for layer in self.blocks[: self.find_block_range().start]:
            x = layer(x)
        return x

    def forward_tokens(
        self, tokens: Tensor, key_values: Mapping[int, tuple[Tensor, Tensor]] | None = None
    ) -> Tensor:
        """Return `tokens` after every transformer block and the final norm.

        Args:
            tokens: (N, length, `embedding_width`), of any length.
            key_values: For the index of a transformer block, the keys and the values that are
                prepended to those of its attention (prefix tuning), each (N, prefix length,
                `embedding_width`). They do not change the number of tokens.
        """
        blocks = self.transformer_blocks
        for index, (keys, values) in (key_values or {}).items():
            if index not in range(len(blocks)):
                raise UserError(
                    f"key_values has the block index {index}. Use 0 to {len(blocks) - 1}."
                )
            blocks[index] = _copy_with_prefix(blocks[index], keys, values)
        for layer in (*blocks, *self.blocks[self.find_block_range().stop :]):
            tokens = layer(tokens)
        return tokens

    def find_block_range(self) -> range:
        """Return the indices in `blocks` of the transformer blocks."""
        start = self.spec["chain"].index("blocks.0")
        return range(start, start + len(self.whole.blocks))


class _PrefixAttention(nn.Module):
    """timm's `Attention`, with extra keys and values that every query attends to."""

    def __init__(self, attention: Any, keys: Tensor, values: Tensor) -> None:
        super().__init__()
        self.attention = attention
        self.keys_and_values = (keys, values)

    def forward(self, x: Tensor, **unused_masks: Any) -> Tensor:
        attention: Any = self.attention
        head_shape = (attention.num_heads, attention.head_dim)
        queries, keys, values = attention.qkv(x).unflatten(2, (3, *head_shape)).unbind(2)
        prefix_keys, prefix_values = (
            prefix.unflatten(2, head_shape).to(values.dtype) for prefix in self.keys_and_values
        )
        output = F.scaled_dot_product_attention(
            attention.q_norm(queries).transpose(1, 2),
            torch.cat([prefix_keys, attention.k_norm(keys)], 1).transpose(1, 2),
            torch.cat([prefix_values, values], 1).transpose(1, 2),
            dropout_p=attention.attn_drop.p if attention.training else 0,
        )
        output = attention.norm(output.transpose(1, 2).flatten(2))
        if attention.gate is not None:
            output = output * attention.gate(x).sigmoid()
        return attention.proj_drop(attention.proj(output))


def _copy_with_prefix(block: nn.Module, keys: Tensor, values: Tensor) -> nn.Module:
    """Return a shallow copy of `block` that attends to the prefix. Unlike a hook, it is local."""
    from timm.layers.attention import Attention

    attention = getattr(block, "attn", None)
    if type(attention) is not Attention:
        raise UserError(
            f"key_values requires timm's standard attention, which {type(block).__name__} lacks. "
            "Choose a plain ViT, or insert prompt tokens instead."
        )
    clone = copy.copy(block)
    clone._modules = {**block._modules, "attn": _PrefixAttention(attention, keys, values)}
    return clone
