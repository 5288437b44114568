"""Classifier alignment: training a head on features sampled from a Gaussian for each class."""

import math
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from everlearn import Images
from everlearn.core import Batch, Context, Edit, Stage, State, Task, Train
from everlearn.nn import BackboneNetwork, CosineHead, ExitOutput, Head, Network
from everlearn.nn.class_moments import merge_class_features

_SAMPLER = "sampler"  # the name of the `FeatureSampler` in the state
_SAMPLES_PER_CLASS = 256  # in an epoch
_BATCH_SIZE = 256
_COVARIANCE_RIDGE = 1e-3
_DRIFT_BANDWIDTH = 32  # twice the variance of the kernel
_MIN_DRIFT_WEIGHT = 1e-5
_INITIAL_WEIGHT_STD = 0.02
_MIN_MEAN_FACTOR = 0.9


class GaussianCosineHead(CosineHead):
    """A cosine classifier that also stores a Gaussian of each class's features.

    Args:
        in_features: The width of the features.
        scale: The factor of the cosines. No loss reads the logits, so it stays constant.

    Attributes:
        image_counts: The number of images in each class's Gaussian.
        means: (classes, in_features).
        factors: The lower Cholesky factor of each covariance plus a ridge.
    """

    image_counts: Tensor
    means: Tensor
    factors: Tensor

    def __init__(self, in_features: int, scale: float) -> None:
        super().__init__(in_features, 0, scale)
        self.register_buffer("image_counts", torch.zeros(0, dtype=torch.long))
        self.register_buffer("means", torch.zeros(0, in_features))
        self.register_buffer("factors", torch.zeros(0, in_features, in_features))

    def add_classes(self, class_count: int) -> None:
        old_class_count = self.class_count
        super().add_classes(class_count)
        nn.init.normal_(self.weight[old_class_count:], std=_INITIAL_WEIGHT_STD)
        self.image_counts = F.pad(self.image_counts, (0, class_count))
        self.means = F.pad(self.means, (0, 0, 0, class_count))
        self.factors = F.pad(self.factors, (0, 0, 0, 0, 0, class_count))

    def erase_classes(self, mask: Tensor) -> None:
        super().erase_classes(mask)
        for tensor in (self.image_counts, self.means, self.factors):
            tensor[mask] = 0

    def compensate_drift(self, previous_features: Tensor, features: Tensor) -> None:
        """Move each stored mean by the average displacement of the features near it.

        Args:
            previous_features: (N, in_features), from the network that the means were stored for.
            features: Those of the same images, in the same order, from the current network.
        """
        has_mean = self.image_counts > 0
        squared_distances = torch.cdist(self.means[has_mean], previous_features).square()
        weights = (-squared_distances / _DRIFT_BANDWIDTH).exp() + _MIN_DRIFT_WEIGHT
        self.means[has_mean] += F.normalize(weights, p=1) @ (features - previous_features)

    def add_features(self, features: Tensor, labels: Tensor) -> None:
        """Add `features` to the Gaussians of their `labels`, which may have earlier images."""
        ridge = _COVARIANCE_RIDGE * torch.eye(self.in_features).to(features.device, torch.float64)
        for label in labels.unique().tolist():
            rows = features[labels == label].double()
            old_count = int(self.image_counts[label])
            count = old_count + len(rows)
            old_factor = self.factors[label].double()
            old_scatter = max(0, old_count - 1) * (old_factor @ old_factor.T - ridge)
            mean, deviations = merge_class_features(old_count, self.means[label], rows)
            scatter = old_scatter + deviations.T @ deviations
            self.factors[label] = torch.linalg.cholesky(scatter / max(1, count - 1) + ridge)
            self.means[label] = mean
            self.image_counts[label] = count


class FeatureSampler(Network):
    """Classifies features that it samples from the Gaussians of the head of `network`.

    Its input only sets the batch size, which is rounded up to equally many rows of each class.
    The rows cycle through the classes.
    """

    mean_factors: Tensor

    def __init__(self, network: BackboneNetwork) -> None:
        super().__init__()
        assert isinstance(network.head, GaussianCosineHead)
        self.head = network.head
        self.task_sizes = network.task_sizes
        recency = (self.get_class_tasks() + 1) / len(self.task_sizes)
        factors = _MIN_MEAN_FACTOR + (1 - _MIN_MEAN_FACTOR) * recency
        self.register_buffer("mean_factors", factors[:, None])

    @property
    def exit_count(self) -> int:
        return 1

    def forward_segment(self, exit_index: int, x: Tensor) -> Tensor:
        class_count, width = self.head.means.shape
        noise = torch.randn(class_count, math.ceil(len(x) / class_count), width, device=x.device)
        with torch.autocast(x.device.type, enabled=False):
            deviations = noise @ self.head.factors.mT
        return (self.mean_factors * self.head.means + deviations.transpose(0, 1)).flatten(0, 1)

    def forward_head(self, exit_index: int, x: Tensor) -> ExitOutput:
        return ExitOutput(x, self.head.scale.detach() * self.head.compute_similarities(x))

    def get_heads(self) -> list[Head]:
        return [self.head]

    def to_config(self, names: Mapping[Network, str]) -> dict[str, Any]:
        return {}

    @classmethod
    def from_config(cls, config: dict[str, Any], networks: Mapping[str, Any]) -> Self:
        return cls(networks["main"])


def compute_alignment_loss(output: ExitOutput, teacher: ExitOutput | None, batch: Batch) -> Tensor:
    """Cross-entropy over all classes for the rows of a `FeatureSampler`."""
    row_count, class_count = output.logits.shape
    labels = torch.arange(row_count, device=output.logits.device) % class_count
    return F.cross_entropy(output.logits, labels)


def create_alignment_stages(task: Task, epochs: int) -> list[Stage]:
    """Return the stages that train the head for `epochs`, otherwise under the task's schedule."""
    changes = {"epochs": epochs, "batch_size": _BATCH_SIZE, "most_images": 0, "cutmix_every": 0}
    training_stage = Train(
        "align head",
        [(1, compute_alignment_loss)],
        task.schedule.model_copy(update=changes),
        feed=_create_placeholder_images,
        net=_SAMPLER,
        role="calibrate",
        views=(False,),
    )
    return [
        Edit("create sampler", "prepare", _create_sampler),
        training_stage,
        Edit("delete sampler", "calibrate", _delete_sampler),
    ]


def _create_placeholder_images(state: State, task: Task) -> Images:
    """Return an image of one pixel for each feature that an epoch samples."""
    labels = torch.arange(task.n_classes).repeat(_SAMPLES_PER_CLASS)
    return Images(torch.zeros(len(labels), 1, 1, 3, dtype=torch.uint8), labels, task.data.classes)


def _create_sampler(context: Context) -> None:
    context.state.networks[_SAMPLER] = FeatureSampler(context.state.main)


def _delete_sampler(context: Context) -> None:
    del context.state.networks[_SAMPLER]
