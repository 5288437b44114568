"""Bottleneck adapters beside the MLP of a transformer block, as in AdaptFormer."""

from typing import Any

from torch import Tensor, nn


class BottleneckAdapter(nn.Module):
    """A two-layer perceptron whose output is initially zero.

    Args:
        width: The width of a token.
        bottleneck_width: The width of the hidden layer.
        scale: The factor of the output.
        dropout: The dropout probability of the hidden layer.
    """

    def __init__(
        self, width: int, bottleneck_width: int = 64, scale: float = 0.1, dropout: float = 0.1
    ) -> None:
        super().__init__()
        self.down = nn.Linear(width, bottleneck_width)
        self.dropout = nn.Dropout(dropout)
        self.up = nn.Linear(bottleneck_width, width)
        self.scale = scale
        for parameter in (self.down.bias, self.up.weight, self.up.bias):
            nn.init.zeros_(parameter)

    def forward(self, tokens: Tensor) -> Tensor:
        """Return the term to add to `tokens` (N, length, width)."""
        return self.scale * self.up(self.dropout(self.down(tokens).relu()))


class AdaptedBlock(nn.Module):
    """timm's transformer `Block`, plus `adapter` of the residual stream after the attention."""

    def __init__(self, block: nn.Module, adapter: nn.Module) -> None:
        super().__init__()
        self.block = block
        self.adapter = adapter

    def forward(self, x: Tensor) -> Tensor:
        block: Any = self.block
        x = x + block.drop_path1(block.ls1(block.attn(block.norm1(x))))
        return x + block.drop_path2(block.ls2(block.mlp(block.norm2(x)))) + self.adapter(x)
