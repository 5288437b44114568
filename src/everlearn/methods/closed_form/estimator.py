"""The estimator that all closed-form baselines share, and the interface of their heads."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from everlearn.core import Estimator, FeatureStatistics, TensorReader
from everlearn.data.images import Images
from everlearn.errors import ModelFormatError
from everlearn.nn import BackboneNetwork, Head


class ClosedFormHead(Head, ABC):
    """A head that sets its own parameters from `FeatureStatistics`."""

    is_closed_form = True

    def create_statistics(self) -> FeatureStatistics:
        """Return empty statistics of the width and the kind that this head needs."""
        return FeatureStatistics.create_empty(self.in_features)

    @abstractmethod
    def fit_task(
        self, statistics: FeatureStatistics, features: Tensor, labels: Tensor
    ) -> FeatureStatistics:
        """Fit the head to all tasks so far, and return their statistics.

        Args:
            statistics: Those of the earlier tasks.
            features: The task's features (N, `in_features`), on the head's device.
            labels: Their class indices, on that device.
        """

    def fit_to_statistics(self, statistics: FeatureStatistics) -> None:
        """Update the remaining classes' parameters after others were removed from `statistics`."""


@dataclass(frozen=True, eq=False)
class StatisticsEstimator(Estimator):
    """The statistics of each exit, with a private copy of the head that is fitted to them."""

    batch_size = 512  # each batch checks the backbone's weights against the feature cache

    statistics: Sequence[FeatureStatistics]
    heads: Sequence[ClosedFormHead]

    @classmethod
    def create_empty(cls, network: BackboneNetwork) -> Self:
        """Return an estimator without data for the heads of `network`."""
        heads = _copy_heads(network.get_heads())
        return cls([head.create_statistics() for head in heads], heads)

    def to(self, device: torch.device) -> Self:
        statistics = [exit_statistics.to(device) for exit_statistics in self.statistics]
        heads = [head.to(device) for head in _copy_heads(self.heads)]
        return replace(self, statistics=statistics, heads=heads)

    @torch.no_grad()
    def update(self, images: Images, feature_batches: Iterable[Sequence[Tensor]]) -> Self:
        heads = _copy_heads(self.heads)
        updated_statistics = []
        batches_by_exit = zip(*feature_batches, strict=True)
        for head, statistics, batches in zip(heads, self.statistics, batches_by_exit, strict=True):
            device = head.weight.device
            head.add_classes(len(images.classes) - head.class_count)
            features = torch.cat(batches).to(device)
            updated_statistics.append(head.fit_task(statistics, features, images.labels.to(device)))
        return replace(self, statistics=updated_statistics, heads=heads)

    def solve(self, exit_index: int) -> Mapping[str, Tensor]:
        return self.heads[exit_index].state_dict()

    @torch.no_grad()
    def remove_classes(self, is_removed: Tensor) -> Self:
        heads = _copy_heads(self.heads)
        statistics = [previous.remove_classes(is_removed) for previous in self.statistics]
        for head, exit_statistics in zip(heads, statistics, strict=True):
            head.erase_classes(is_removed)
            head.fit_to_statistics(exit_statistics)
        return replace(self, statistics=statistics, heads=heads)

    def to_tensors(self) -> dict[str, Tensor]:
        return {
            f"{exit_index}.{name}": tensor
            for exit_index, statistics in enumerate(self.statistics)
            for name, tensor in statistics.to_tensors().items()
        }

    @classmethod
    def from_tensors(cls, reader: TensorReader, network: BackboneNetwork) -> Self:
        heads = _copy_heads(network.get_heads())
        statistics = []
        for exit_index, head in enumerate(heads):
            empty = head.create_statistics()
            exit_reader = reader.select_group(str(exit_index))
            statistics.append(
                empty.from_tensors(exit_reader, head.class_count, empty.width, empty.moment_kind)
            )
        return cls(statistics, heads)


def _copy_heads(heads: Sequence[Head]) -> list[ClosedFormHead]:
    copies = []
    for head in heads:
        if not isinstance(head, ClosedFormHead):
            raise ModelFormatError(f"the estimator cannot fit a {type(head).__name__}")
        copies.append(copy.deepcopy(head))
    return copies
