"""The network that `adapted` predicts with: a shared trunk, and a short branch for each task."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from pydantic import BaseModel, NonNegativeInt, PositiveInt
from torch import Tensor, nn

from everlearn import ModelFormatError
from everlearn.losses import MASKED_LOGIT
from everlearn.nn import BackboneNetwork, BackboneNetworkConfig, ExitOutput, Head, Network
from everlearn.nn.backbones.base import Spec
from everlearn.nn.backbones.transformer import TransformerBackbone
from everlearn.nn.discriminant_head import DiscriminantHead
from everlearn.nn.lora import LoraAdapter, MultiAdapterTail, find_target_modules, get_block_index


class AdaptedLayout(BaseModel, frozen=True, extra="forbid"):
    """The shape of an `AdaptedNetwork`: the method's settings, and whether it has early exits."""

    rank: PositiveInt
    branch_blocks: NonNegativeInt
    head_blocks: PositiveInt
    head_stride: PositiveInt
    has_exits: bool

    @property
    def head_span(self) -> int:
        """The number of blocks from the first that the trunk's head reads to the last."""
        return (self.head_blocks - 1) * self.head_stride + 1


class AdaptedNetworkConfig(BackboneNetworkConfig):
    """The schema of a stored `AdaptedNetwork`."""

    layout: AdaptedLayout
    branch_tasks: list[NonNegativeInt]


class Branch(nn.Module):
    """The adapters of the last blocks for the task `task_index`, and a head for all classes."""

    def __init__(self, task_index: int, adapters: nn.ModuleList, head: DiscriminantHead) -> None:
        super().__init__()
        self.task_index = task_index
        self.adapters = adapters
        self.head = head


class AdaptedNetwork(BackboneNetwork):
    """A ViT whose last blocks run once plain, and once with the adapters of each branch.

    A class's logit is the mean of its log-probabilities under the trunk's head and under the head
    of its own task's branch.

    An early exit follows each block that the trunk's head reads before the branches start, and
    reads the features so far. The trunk's head is the last early exit.

    A segment returns one tensor: the trunk's features so far, deepest block first, and then the
    flattened tokens for the next segment or, in the last segment, each branch's features.

    Args:
        backbone: The ViT. `merge_adapters` changes it.
        size: The height and width of the images.
        layout: The network's shape.

    Attributes:
        branch_start: The index in `backbone.blocks` of a branch's first block.
    """

    backbone: TransformerBackbone
    head: DiscriminantHead
    config_schema = AdaptedNetworkConfig

    def __init__(
        self, backbone: TransformerBackbone, size: tuple[int, int], layout: AdaptedLayout
    ) -> None:
        super().__init__(backbone, size)
        self.layout = layout
        blocks = backbone.find_block_range()
        self.branch_start = blocks.stop - layout.branch_blocks
        self._read_blocks = blocks[-layout.head_span :: layout.head_stride]
        exit_blocks = []
        if layout.has_exits:
            exit_blocks = [block for block in self._read_blocks[:-1] if block < self.branch_start]
        self._boundaries = [blocks.start, *(block + 1 for block in exit_blocks), blocks.stop]
        self._has_trunk_exit = layout.has_exits and layout.branch_blocks > 0
        self.exit_heads: Any = nn.ModuleList(
            DiscriminantHead((index + 1) * self.width) for index in range(len(exit_blocks))
        )
        self.head = DiscriminantHead(layout.head_blocks * self.width)
        self.branches: Any = nn.ModuleList()

    @property
    def exit_count(self) -> int:
        return len(self.exit_heads) + self._has_trunk_exit + 1

    def get_heads(self) -> list[Head]:
        """Return the heads of the early exits, then those of the branches, then the trunk's."""
        return [*self.exit_heads, *(branch.head for branch in self.branches), self.head]

    def add_task(self, class_count: int) -> None:
        self.task_sizes.append(class_count)
        for head in self.get_heads():
            head.add_classes(class_count)

    def list_target_paths(self, start_block: int) -> list[str]:
        """Return the paths of the linear layers in `backbone.blocks[start_block:]`."""
        paths = find_target_modules(self.backbone)
        return [path for path in paths if get_block_index(path) >= start_block]

    def create_adapters(self, start_block: int) -> nn.ModuleList:
        """Return an adapter for each of `list_target_paths`. They initially have no effect."""
        paths = self.list_target_paths(start_block)
        targets: list[Any] = [self.backbone.blocks.get_submodule(path) for path in paths]
        return nn.ModuleList(LoraAdapter(target, self.layout.rank, 1) for target in targets)

    @torch.no_grad()
    def merge_adapters(self, adapters: Mapping[str, LoraAdapter]) -> None:
        """Add each of `adapters` to the backbone's layer at its path."""
        for path, adapter in adapters.items():
            down, up = adapter.get_factors()
            self.backbone.blocks.get_parameter(f"{path}.weight").addmm_(up, down)

    def add_branch(self, task_index: int, adapters: nn.ModuleList) -> Branch:
        """Append and return a branch with `adapters`, whose head has no statistics."""
        head = DiscriminantHead(self.width, self.head.class_count).to(self.mean.device)
        branch = Branch(task_index, adapters, head)
        self.branches.append(branch)
        return branch

    def compute_tokens(self, images: Tensor, block: int) -> Tensor:
        """Return the input of `backbone.blocks[block]` for `images`."""
        return super().forward_segment(0, images, stop=block)

    def forward_adapted(self, tokens: Tensor, start_block: int, branches: Sequence[Any]) -> Tensor:
        """Return the features (branch, N, width) for the input `tokens` of `start_block`.

        Args:
            tokens: The result of `compute_tokens`.
            start_block: The index in `backbone.blocks` of the first adapted block.
            branches: For each branch, a result of `create_adapters(start_block)`.
        """
        factors = [[adapter.get_factors() for adapter in adapters] for adapters in branches]
        return MultiAdapterTail(self.backbone, self.list_target_paths(start_block), factors)(tokens)

    def forward_segment(self, exit_index: int, x: Tensor, stop: int | None = None) -> Tensor:
        if exit_index == 0:
            features = []
            tokens = self.compute_tokens(x, self._boundaries[0])
        else:
            width = self._get_early_head(exit_index - 1).in_features
            features = [x[:, :width]]
            tokens = x[:, width:].unflatten(1, (-1, self.backbone.embedding_width))
        if exit_index <= len(self.exit_heads):
            added_features, tokens = self._forward_trunk(exit_index, tokens)
            features = added_features + features
        if exit_index < self.exit_count - 1:
            return torch.cat([*features, tokens.flatten(1)], 1)
        if self.branches:
            adapters = [branch.adapters for branch in self.branches]
            features += self.forward_adapted(tokens, self.branch_start, adapters).unbind()
        return torch.cat(features, 1)

    def _forward_trunk(self, exit_index: int, x: Tensor) -> tuple[list[Tensor], Tensor]:
        """Return a segment's features, deepest first, and its last tokens before the branches."""
        features: list[Tensor] = []
        shared_tokens = x
        for index in range(self._boundaries[exit_index], self._boundaries[exit_index + 1]):
            x = self.backbone.blocks[index](x)
            if index in self._read_blocks:
                features.insert(0, self.backbone.pool(self.backbone.whole.norm(x)))
            if index < self.branch_start:
                shared_tokens = x
        return features, shared_tokens

    def _get_early_head(self, exit_index: int) -> Head:
        return [*self.exit_heads, self.head][exit_index]

    def _split_features(self, x: Tensor) -> list[Tensor]:
        """Return the features of each branch, then the trunk's, from the last segment's result."""
        widths = [self.head.in_features] + [self.width] * len(self.branches)
        trunk_features, *branch_features = x.split(widths, 1)
        return [*branch_features, trunk_features]

    def forward_head(self, exit_index: int, x: Tensor) -> ExitOutput:
        if exit_index < self.exit_count - 1:
            head = self._get_early_head(exit_index)
            features = x[:, : head.in_features]
            return ExitOutput(features, head(features))
        *branch_features, features = self._split_features(x)
        trunk_scores = _compute_log_probabilities(self.head, features)
        scores_by_task = [trunk_scores] * len(self.task_sizes)
        for branch, head_input in zip(self.branches, branch_features, strict=True):
            scores_by_task[branch.task_index] = _compute_log_probabilities(branch.head, head_input)
        own_scores = []
        start = 0
        for scores, class_count in zip(scores_by_task, self.task_sizes, strict=True):
            own_scores.append(scores[:, start : start + class_count])
            start += class_count
        return ExitOutput(features, (trunk_scores + torch.cat(own_scores, 1)) / 2)

    def compute_head_inputs(self, images: Tensor) -> list[Tensor]:
        """Return the features of `images` for each of `get_heads`."""
        x = images
        for exit_index in range(self.exit_count):
            x = self.forward_segment(exit_index, x)
        *branch_features, features = self._split_features(x)
        exit_features = [features[:, -head.in_features :] for head in self.exit_heads]
        return [*exit_features, *branch_features, features]

    def to_config(self, names: Mapping[Network, str]) -> Spec:
        return self._create_plain_config() | {
            "layout": self.layout.model_dump(),
            "branch_tasks": [branch.task_index for branch in self.branches],
        }

    @classmethod
    def from_config(cls, config: Spec, networks: Mapping[str, Network]) -> Self:
        parsed = AdaptedNetworkConfig.model_validate(config)
        backbone = BackboneNetwork.from_config(config, networks).backbone
        block_count = max(parsed.layout.head_span, parsed.layout.branch_blocks)
        if not isinstance(backbone, TransformerBackbone):
            raise ModelFormatError("the backbone of an AdaptedNetwork is not a ViT")
        if block_count > len(backbone.transformer_blocks):
            raise ModelFormatError(f"the backbone has fewer than the layout's {block_count} blocks")
        network = cls(backbone, parsed.size, parsed.layout)
        for class_count in parsed.task_sizes:
            network.add_task(class_count)
        for task_index in parsed.branch_tasks:
            if task_index >= len(parsed.task_sizes):
                raise ModelFormatError(f"branch_tasks has the unknown task index {task_index}")
            network.add_branch(task_index, network.create_adapters(network.branch_start))
        return network


def _compute_log_probabilities(head: DiscriminantHead, features: Tensor) -> Tensor:
    """Return the log-softmax of the logits of `head`, without its retired classes."""
    return head(features).masked_fill(head.counts == 0, MASKED_LOGIT).log_softmax(1)
