"""What the prompt methods share: the query pass, prefixes, and the loss of the selection keys."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from everlearn import UserError
from everlearn.core import Batch
from everlearn.methods.transformer.method import TransformerMethod
from everlearn.methods.transformer.network import TransformerNetwork, initialize_rows
from everlearn.nn import ExitOutput


class PromptSet(nn.Module):
    """Prompts and the keys that select them, both initially uniform in ±1.

    Args:
        prompt_shape: The shape of `prompts`.
        key_count: The number of rows of `keys`. They are as wide as a prompt token.
    """

    def __init__(self, prompt_shape: Sequence[int], key_count: int) -> None:
        super().__init__()
        self.prompts = nn.Parameter(torch.empty(*prompt_shape).uniform_(-1, 1))
        self.keys = nn.Parameter(torch.empty(key_count, prompt_shape[-1]).uniform_(-1, 1))


class PromptNetwork[Options: TransformerMethod](TransformerNetwork[Options]):
    """Runs the ViT twice: without prompts for an image's query, then with its prompts."""

    def add_task(self, class_count: int) -> None:
        old_class_count = self.head.class_count
        super().add_task(class_count)
        initialize_rows(self.head, old_class_count)

    def check_block_count(self, block_count: int, setting: str) -> None:
        """Refuse a `block_count` above the ViT's depth. `setting` names its source."""
        depth = len(self.backbone.transformer_blocks)
        if block_count > depth:
            raise UserError(
                f"{setting} is {block_count}, but the backbone has {depth} blocks. "
                f"Lower it to at most {depth}."
            )

    def compute_queries(self, tokens: Tensor) -> Tensor:
        """Return the frozen ViT's features (N, width) for `tokens`."""
        return self.backbone.pool(self.backbone.forward_tokens(tokens)).float()

    def forward_prefixed(self, tokens: Tensor, prefixes: Tensor) -> Tensor:
        """Return the features of one pass over `tokens`, with prefixes in the first blocks.

        Args:
            tokens: The result of `embed_images`.
            prefixes: (N, blocks, 2 * length, width): each block's key rows, then its value rows.
        """
        keys, values = prefixes.chunk(2, 2)
        key_values = dict(enumerate(zip(keys.unbind(1), values.unbind(1), strict=True)))
        return self.backbone.pool(self.backbone.forward_tokens(tokens, key_values))


def compute_key_loss(output: ExitOutput, teacher: ExitOutput | None, batch: Batch) -> Tensor:
    """Minus the sum of the cosines between an image's query and its selected keys."""
    return -output.extra["key_cosines"].sum(1).mean()
