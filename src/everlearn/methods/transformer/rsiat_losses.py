"""The loss terms of RSIAT's adapters."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from everlearn.core import Batch
from everlearn.losses import MASKED_LOGIT, compute_masked_mean
from everlearn.methods.transformer.network import compute_cosines
from everlearn.nn import ExitOutput

_NEGATIVE_PAIR_WEIGHT = 0.5
_NEGATIVE_PAIR_THRESHOLD = 0.3  # a lower cosine between two classes' images has no loss


@dataclass(frozen=True)
class MarginLoss:
    """Cross-entropy among the task's classes, on `scale` times the cosines less the `margin`."""

    scale: float
    margin: float

    def __call__(self, output: ExitOutput, teacher: ExitOutput | None, batch: Batch) -> Tensor:
        logits = self.scale * (output.extra["similarities"] - self.margin * batch.targets)
        return F.cross_entropy(logits.masked_fill(batch.prior == 0, MASKED_LOGIT), batch.targets)


def compute_pair_loss(output: ExitOutput, teacher: ExitOutput | None, batch: Batch) -> Tensor:
    """A contrastive loss on all pairs of images, at the first of the network's two outputs."""
    if batch.exit_index == -1:
        return batch.targets.new_zeros(())
    cosines = compute_cosines(output.features, output.features)
    labels = batch.targets.argmax(1)
    is_same_class = labels[:, None] == labels
    is_same_image = torch.eye(len(labels), dtype=torch.bool, device=labels.device)
    positive_loss = compute_masked_mean(1 - cosines, is_same_class & ~is_same_image)
    negative_loss = compute_masked_mean((cosines - _NEGATIVE_PAIR_THRESHOLD).relu(), ~is_same_class)
    return positive_loss + _NEGATIVE_PAIR_WEIGHT * negative_loss


def compute_projection_loss(output: ExitOutput, teacher: ExitOutput | None, batch: Batch) -> Tensor:
    """The mean squared error between the features and the projection of the previous ones."""
    return F.mse_loss(output.features.float(), output.extra["projected_features"])


def compute_separation_loss(output: ExitOutput, teacher: ExitOutput | None, batch: Batch) -> Tensor:
    """The mean cosine between the projected previous features and the old classes' means."""
    cosines = compute_cosines(output.extra["projected_features"], output.extra["projected_means"])
    is_old_class = output.extra["has_mean"] & (batch.prior == 0)
    return compute_masked_mean(cosines.mean(0), is_old_class)
