"""The `DLCModel` that a `Learner` trains, on the backbone of the method's own network."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from pydantic import BaseModel, NonNegativeInt, PositiveInt
from torch import Tensor, nn

from everlearn.errors import ModelFormatError
from everlearn.nn.backbones.base import Backbone, Spec
from everlearn.nn.dlc import AdapterLayout as AdapterLayout
from everlearn.nn.dlc import Branches, DLCModel, Tail
from everlearn.nn.heads import ExitOutput, Head
from everlearn.nn.lora import LoraFactors, MultiAdapterTail, TargetModule, get_block_index
from everlearn.nn.network import BackboneNetwork, Network, make_learner_network_error
from everlearn.nn.pointwise_tail import PointwiseTail, compute_shared_maps, has_pointwise_tail

_MAX_FEATURES_PER_PIXEL = 4


class _LayoutConfig(BaseModel):
    hosts: list[str]
    rank: PositiveInt
    scale: float
    gate_width: NonNegativeInt
    residual: bool


class DLCNetworkConfig(BaseModel):
    """The stored config of a `DLCNetwork`."""

    base: str
    layout: _LayoutConfig
    task_sizes: list[NonNegativeInt]
    auxiliary: bool


class DLCNetwork(DLCModel, Network):
    """The early exits of `base`, then DLC's wide head instead of its last exit.

    Args:
        base: The method's network. It is shared, not copied.
        layout: The adapters' shape. The paths are relative to `base.backbone.blocks`.
        task_sizes: The number of classes of each task.
        auxiliary: Whether to create the auxiliary head, which only training uses.
    """

    config_schema = DLCNetworkConfig
    base: BackboneNetwork

    def __init__(
        self, base: BackboneNetwork, layout: AdapterLayout, task_sizes: list[int], auxiliary: bool
    ) -> None:
        super().__init__(base, layout.hosts, torch.empty(1, *base.size, 3, device="meta"))
        self.layout = layout
        self.working_size = base.working_size
        for class_count in task_sizes:
            self._append_adapters(class_count)
        self._create_classifier(auxiliary)

    def _split_backbone(self, names: Sequence[str], example_input: Tensor) -> tuple[list[str], int]:
        return list(names), self.base.width  # the blocks need no tracing

    def _get_options(self) -> dict[str, Any]:
        raise make_learner_network_error()

    @property
    def backbone(self) -> Backbone:
        return self.base.backbone

    def _get_target_modules(self) -> list[TargetModule]:
        layers = (self.backbone.blocks.get_submodule(path) for path in self.layout.hosts)
        return [layer for layer in layers if isinstance(layer, TargetModule)]

    def _create_classifier(self, with_auxiliary: bool) -> None:
        super()._create_classifier(with_auxiliary)
        if self.layout.residual:
            nn.init.zeros_(self.head.weight)

    def _get_branches(self, training: bool) -> list[list[LoraFactors]]:
        branches = super()._get_branches(training)
        if self.layout.residual and not training:  # a first branch gives the base's own features
            factors = [adapter.get_factors() for adapter in self.plugins[0]]
            branches.insert(0, [(down.detach(), torch.zeros_like(up)) for down, up in factors])
        return branches

    def _create_tail(self, branches: Branches) -> Tail:
        if has_pointwise_tail(self.backbone, self.layout.hosts):
            return PointwiseTail(self.backbone, branches)
        return MultiAdapterTail(self.backbone, self.layout.hosts, branches)

    def cache_frozen_branches(self) -> None:
        """Stack the frozen adapters once instead of for every batch. Only a fused copy does so."""
        branches = self._get_branches(training=False)
        self._frozen_tail = self._create_tail(branches) if branches and self.layout.hosts else None

    @property
    def exit_count(self) -> int:
        return self.base.exit_count

    @property
    def batch_size_divisor(self) -> int:
        """Keeps a batch's features from growing with the number of tasks."""
        ratio = self.head.in_features / (_MAX_FEATURES_PER_PIXEL * math.prod(self.working_size))
        # A power of two changes rarely, so the convolutions' cached kernels are reused.
        return 2 ** max(0, math.ceil(math.log2(ratio)))

    @property
    def early_exit_network(self) -> Network:
        return self.base

    def get_exit_groups(self) -> list[slice]:
        return [slice(-1), slice(-1, None)] if self.base.exit_specs else super().get_exit_groups()

    def forward_segment(self, exit_index: int, x: Tensor) -> Tensor:
        if exit_index < self.exit_count - 1:
            return self.base.forward_segment(exit_index, x)
        if not self.layout.hosts:
            features = self.backbone.pool(self.base.forward_segment(exit_index, x))
            branch_count = len(self.plugins) + int(self.layout.residual)
            return features[:, None].expand(-1, branch_count, -1)
        first_block = get_block_index(self.layout.hosts[0])
        x = self.base.forward_segment(exit_index, x, stop=first_block)
        if has_pointwise_tail(self.backbone, self.layout.hosts):
            return self._run_branches(compute_shared_maps(self.backbone, x))
        return self._run_branches(x)

    def forward_head(self, exit_index: int, x: Tensor) -> ExitOutput:
        if exit_index < self.exit_count - 1:
            return self.base.forward_head(exit_index, x)
        output = self._classify_branches(x[:, -len(self.plugins) :])
        if not self.layout.residual:
            return output
        return replace(output, logits=output.logits + self.base.classify_features(x[:, 0]).logits)

    def forward(self, x: Tensor) -> list[ExitOutput]:  # type: ignore[override]
        return Network.forward(self, x)

    def compute_diagnostics(self, output: ExitOutput) -> dict[str, Tensor]:
        """Return "gate": the mean gate value (N, task) on each task's features."""
        if "gate" not in output.extra:
            return {}
        return {"gate": output.extra["gate"].unflatten(1, (len(self.task_sizes), -1)).mean(2)}

    def get_heads(self) -> list[Head]:
        return [self.head]

    def to_config(self, names: Mapping[Network, str]) -> Spec:
        return {
            "base": names[self.base],
            "layout": _LayoutConfig.model_validate(self.layout, from_attributes=True).model_dump(),
            "task_sizes": self.task_sizes,
            "auxiliary": self.auxiliary is not None,
        }

    @classmethod
    def from_config(cls, config: Spec, networks: Mapping[str, Network]) -> Self:
        """Return the network of `config` with random weights, on its base in `networks`."""
        base = networks.get(config["base"])
        if not isinstance(base, BackboneNetwork):
            raise ModelFormatError(f"the base {config['base']!r} of the DLC network is missing")
        stored = config["layout"]
        layout = AdapterLayout(
            stored["hosts"],
            stored["rank"],
            stored["scale"],
            stored["gate_width"],
            stored["residual"],
        )
        return cls(base, layout, config["task_sizes"], config["auxiliary"])
