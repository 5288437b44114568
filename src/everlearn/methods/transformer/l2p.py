"""L2P (Wang et al., 2022): each image selects input tokens from one pool of prompts."""

from dataclasses import replace
from typing import Self

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator
from torch import Tensor, nn
from torch.nn import functional as F

from everlearn.core import Stage, Task
from everlearn.edits import make_shared_schedule
from everlearn.losses import present_cross_entropy
from everlearn.methods.transformer.method import CONSTANT_ADAM, TransformerMethod
from everlearn.methods.transformer.network import TransformerConfig, compute_cosines
from everlearn.methods.transformer.prompts import PromptNetwork, PromptSet, compute_key_loss
from everlearn.nn import ExitOutput
from everlearn.nn.backbones.transformer import TransformerBackbone


class L2P(TransformerMethod):
    """Prompt tokens from a pool that all tasks train, on a frozen ViT."""

    published_schedule = make_shared_schedule(epochs=5, batch_size=16, lr=0.001875, **CONSTANT_ADAM)

    pool_size: PositiveInt = Field(default=10, description="The number of prompts in the pool.")
    length: PositiveInt = Field(default=5, description="The number of tokens in a prompt.")
    top_k: PositiveInt = Field(default=5, description="The number of prompts for each image.")
    key_weight: NonNegativeFloat = Field(
        default=0.1, description="The weight of the loss that moves selected keys to their queries."
    )

    @model_validator(mode="after")
    def _check_top_k(self) -> Self:
        if self.top_k > self.pool_size:
            raise ValueError(f"top_k is {self.top_k}, above pool_size, which is {self.pool_size}")
        return self

    def create_network(self, backbone: TransformerBackbone, size: tuple[int, int]) -> L2PNetwork:
        return L2PNetwork(backbone, size, self)

    def stages(self, task: Task) -> list[Stage]:
        terms = [(1, present_cross_entropy), (self.key_weight, compute_key_loss)]
        return self.create_stages(task, terms)


def select_keys(queries: Tensor, keys: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    """Return the indices (N, `top_k`) of each query's most similar `keys`, and their cosines."""
    indices = compute_cosines(queries, keys).topk(top_k).indices
    # Unlike indexing, `embedding` has a backward pass that needs no sort on a GPU.
    return indices, F.cosine_similarity(queries[:, None], F.embedding(indices, keys), 2)


class L2PNetwork(PromptNetwork[L2P]):
    """Inserts the selected prompts before the patch tokens, and classifies their mean output."""

    config_schema = TransformerConfig[L2P]

    def __init__(self, backbone: TransformerBackbone, size: tuple[int, int], options: L2P) -> None:
        super().__init__(backbone, size, options)
        shape = (options.pool_size, options.length, backbone.embedding_width)
        self.pool = PromptSet(shape, options.pool_size)

    def get_trainable_modules(self, locked: float) -> list[nn.Module]:
        return [self.pool, self.head]

    def compute_features(self, tokens: Tensor) -> Tensor:
        indices, _ = select_keys(self.compute_queries(tokens), self.pool.keys, self.options.top_k)
        return self._forward_prompted(tokens, indices)

    def forward(self, x: Tensor) -> list[ExitOutput]:  # type: ignore[override]
        tokens = self.embed_images(x)
        queries = self.compute_queries(tokens)
        indices, cosines = select_keys(queries, self.pool.keys, self.options.top_k)
        output = self.classify_features(self._forward_prompted(tokens, indices))
        return [replace(output, extra={"key_cosines": cosines})]

    def _forward_prompted(self, tokens: Tensor, indices: Tensor) -> Tensor:
        model = self.backbone.whole
        prompts = F.embedding(indices, self.pool.prompts.flatten(1))
        prompts = prompts.flatten(1).unflatten(1, (-1, self.backbone.embedding_width))
        if model.cls_token is not None and model.pos_embed is not None and not model.no_embed_class:
            prompts = prompts + model.pos_embed[:, :1]
        start = self.backbone.prefix_token_count
        tokens = torch.cat([tokens[:, :start], prompts, tokens[:, start:]], 1)
        outputs = self.backbone.forward_tokens(tokens)[:, start : start + prompts.shape[1]]
        return model.fc_norm(outputs.mean(1))  # a ViT with average pooling has its final norm here
