"""A network that runs another's backbone, and predicts with heads solved from class statistics."""

import math
from collections.abc import Mapping
from typing import Self

import torch
from pydantic import BaseModel, Field
from torch import Tensor, nn
from torch.nn import functional as F

from everlearn.errors import ModelFormatError
from everlearn.nn.backbones.base import Spec
from everlearn.nn.discriminant_head import MAX_WIDTH, DiscriminantHead
from everlearn.nn.heads import ExitOutput, Head
from everlearn.nn.moments import MOMENT_COUNT, pool_moments
from everlearn.nn.network import BackboneNetwork, Network


class CorrectedNetworkConfig(BaseModel):
    """The stored config of a `CorrectedNetwork`."""

    base: str
    max_features: int = Field(ge=1, le=MAX_WIDTH)


class CorrectedNetwork(Network):
    """Each exit's logits are those of a `DiscriminantHead`, plus a multiple of those of `base`.

    On a built-in backbone, an exit's features are the moments of the blocks before it, deepest
    first. On any other they are those of the exit of `base`.

    A segment must return one tensor. With moments, its columns are the features, the logits of
    `base` and, before an early exit, the flattened feature map.

    Args:
        base: The method's network. It is shared, not copied, and never changed.
        max_features: The limit on a head's width. Further moments are dropped, and other features
            are averaged in adjacent groups.

    Attributes:
        heads: The solved head of each exit.
        base_factors: Each exit's factor on the logits of `base`.
    """

    config_schema = CorrectedNetworkConfig
    base_factors: Tensor

    def __init__(self, base: BackboneNetwork, max_features: int) -> None:
        super().__init__()
        self.base = base
        self.max_features = max_features
        self.working_size = base.working_size
        self._has_moments = len(base.backbone.spec.get("blocks", ())) > 1
        tap_ends = [spec.block + 1 for spec in base.exit_specs]
        self._boundaries = [0, *tap_ends, len(base.backbone.blocks)]
        self._widths = [self._count_features(index) for index in range(base.exit_count)]
        class_count = base.head.class_count
        self.heads = nn.ModuleList(DiscriminantHead(width, class_count) for width in self._widths)
        self.register_buffer("base_factors", torch.zeros(base.exit_count))

    def _get_moment_blocks(self, exit_index: int) -> range:
        """Return the indices of the blocks whose moments an exit reads."""
        stop = self._boundaries[exit_index + 1]
        # The first block's output is the largest and the least informative, so it is a last resort.
        return range(1 if stop > 1 else 0, stop)

    def _count_features(self, exit_index: int) -> int:
        if not self._has_moments:
            width = self.base.get_heads()[exit_index].in_features
            return width // math.ceil(width / self.max_features)
        blocks = self.base.backbone.spec["blocks"]
        indices = self._get_moment_blocks(exit_index)
        channel_count = sum(blocks[index][1]["width"] for index in indices)
        return min(MOMENT_COUNT * channel_count, self.max_features)

    @property
    def task_sizes(self) -> list[int]:  # type: ignore[override]
        return self.base.task_sizes

    @property
    def exit_count(self) -> int:
        return self.base.exit_count

    def get_exit_groups(self) -> list[slice]:
        return []

    def forward_segment(self, exit_index: int, x: Tensor) -> Tensor:
        if not self._has_moments:
            return self.base.forward_segment(exit_index, x)
        moments = []
        if exit_index == 0:
            x = self.base.normalize_images(x)
        else:
            features, _, flat_map = self._split_columns(exit_index - 1, x)
            moments.append(features)
            channels, height, width = self.base.map_shapes[self._boundaries[exit_index] - 1]
            x = flat_map.reshape(-1, height, width, channels).permute(0, 3, 1, 2)
        for index in range(self._boundaries[exit_index], self._boundaries[exit_index + 1]):
            x = self.base.backbone.blocks[index](x)
            if index in self._get_moment_blocks(exit_index):
                moments.insert(0, pool_moments(self.base.backbone.to_feature_map(x)))
        features = torch.cat(moments, 1)[:, : self._widths[exit_index]]
        columns = [features, self.base.forward_head(exit_index, x).logits]
        if exit_index < self.exit_count - 1:
            columns.append(x.permute(0, 2, 3, 1).flatten(1).float())
        return torch.cat(columns, 1)

    def _split_columns(self, exit_index: int, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the features, the logits of `base` and the map from a segment's result `x`."""
        logit_start = self._widths[exit_index]
        logit_stop = logit_start + self.base.head.class_count
        return x[:, :logit_start], x[:, logit_start:logit_stop], x[:, logit_stop:]

    def forward_head(self, exit_index: int, x: Tensor) -> ExitOutput:
        if self._has_moments:
            features, base_logits, _ = self._split_columns(exit_index, x)
        else:
            output = self.base.forward_head(exit_index, x)
            base_logits = output.logits
            group_size = math.ceil(output.features.shape[1] / self.max_features)
            features = F.avg_pool1d(output.features[:, None], group_size)[:, 0]
        logits = self.heads[exit_index](features) + self.base_factors[exit_index] * base_logits
        return ExitOutput(features, logits)

    def get_heads(self) -> list[Head]:
        return list(self.heads)  # type: ignore[arg-type]

    def to_config(self, names: Mapping[Network, str]) -> Spec:
        return {"base": names[self.base], "max_features": self.max_features}

    @classmethod
    def from_config(cls, config: Spec, networks: Mapping[str, Network]) -> Self:
        """Return the network of `config` with empty statistics, on its base in `networks`."""
        base = networks.get(config["base"])
        if not isinstance(base, BackboneNetwork):
            raise ModelFormatError(f"the corrected network's base {config['base']!r} is missing")
        return cls(base, config["max_features"])
