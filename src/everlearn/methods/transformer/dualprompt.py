"""DualPrompt (Wang et al., 2022): shared attention prefixes, and prefixes for each task."""

from dataclasses import replace
from typing import Any

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from everlearn.core import Stage, Task
from everlearn.edits import make_shared_schedule
from everlearn.losses import present_cross_entropy
from everlearn.methods.transformer.method import CONSTANT_ADAM, TransformerMethod
from everlearn.methods.transformer.network import TransformerConfig, compute_cosines
from everlearn.methods.transformer.prompts import PromptNetwork, PromptSet, compute_key_loss
from everlearn.nn import ExitOutput
from everlearn.nn.backbones.transformer import TransformerBackbone


class DualPrompt(TransformerMethod):
    """Attention prefixes on a frozen ViT: shared ones, and those of the nearest key's task."""

    published_schedule = make_shared_schedule(epochs=5, batch_size=24, lr=0.001, **CONSTANT_ADAM)

    shared_blocks: PositiveInt = Field(
        default=2, description="The number of first blocks whose prefix all tasks share."
    )
    task_blocks: PositiveInt = Field(
        default=3, description="The number of following blocks that have a prefix for each task."
    )
    length: PositiveInt = Field(
        default=5, description="The number of key rows, and of value rows, in a prefix."
    )
    key_weight: NonNegativeFloat = Field(
        default=0.1, description="The weight of the loss that moves a task's key to its queries."
    )

    def create_network(
        self, backbone: TransformerBackbone, size: tuple[int, int]
    ) -> DualPromptNetwork:
        return DualPromptNetwork(backbone, size, self)

    def stages(self, task: Task) -> list[Stage]:
        terms = [(1, present_cross_entropy), (self.key_weight, compute_key_loss)]
        return self.create_stages(task, terms)


class DualPromptNetwork(PromptNetwork[DualPrompt]):
    """Training uses the newest task's prefixes. Inference selects a task for each image."""

    config_schema = TransformerConfig[DualPrompt]

    def __init__(
        self, backbone: TransformerBackbone, size: tuple[int, int], options: DualPrompt
    ) -> None:
        super().__init__(backbone, size, options)
        self.check_block_count(
            options.shared_blocks + options.task_blocks,
            "dualprompt.shared_blocks + dualprompt.task_blocks",
        )
        self._prefix_shape = (2 * options.length, backbone.embedding_width)
        self.shared = PromptSet((options.shared_blocks, *self._prefix_shape), key_count=0)
        self.tasks: Any = nn.ModuleList()

    def add_task(self, class_count: int) -> None:
        super().add_task(class_count)
        task = PromptSet((self.options.task_blocks, *self._prefix_shape), key_count=1)
        if self.tasks:
            task.prompts = nn.Parameter(self.tasks[-1].prompts.detach().clone())
        self.tasks.append(task)

    def get_trainable_modules(self, locked: float) -> list[nn.Module]:
        return [self.shared, self.tasks[-1], self.head]

    def compute_features(self, tokens: Tensor) -> Tensor:
        keys = torch.cat([task.keys for task in self.tasks])
        task_indices = compute_cosines(self.compute_queries(tokens), keys).argmax(1)
        prefixes = torch.stack([self._join_prefixes(task) for task in self.tasks])
        return self.forward_prefixed(tokens, prefixes.index_select(0, task_indices))

    def forward(self, x: Tensor) -> list[ExitOutput]:  # type: ignore[override]
        tokens = self.embed_images(x)
        task = self.tasks[-1]
        prefixes = self._join_prefixes(task).expand(len(tokens), -1, -1, -1)
        output = self.classify_features(self.forward_prefixed(tokens, prefixes))
        cosines = compute_cosines(self.compute_queries(tokens), task.keys)
        return [replace(output, extra={"key_cosines": cosines})]

    def _join_prefixes(self, task: PromptSet) -> Tensor:
        return torch.cat([self.shared.prompts, task.prompts])
