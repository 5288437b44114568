"""A linear head that is solved from class statistics, which can follow the features' drift."""

import torch
from torch import Tensor
from torch.nn import functional as F

from everlearn.nn.class_moments import merge_class_features
from everlearn.nn.heads import Head

MAX_WIDTH = 4096  # a covariance then takes 64 MiB, and the time grows with the cube of the width
_MIN_SHRINKAGE = 0.001
_SHRINKAGE_PER_FEATURE = 0.03  # times the number of features for each image
_VARIANCE_FLOOR = 0.1  # relative to the mean variance
_EPSILON = 1e-8


class DiscriminantHead(Head):
    """Linear discriminant analysis: `solve_weights` computes the weights from the statistics.

    Args:
        in_features: The width of the features.
        class_count: The initial number of classes.

    Attributes:
        counts: Each class's number of feature vectors.
        means: Each class's mean, (class, width). It is zero for a class without vectors.
        covariance: The within-class covariance, pooled over the classes.
    """

    is_closed_form = True
    counts: Tensor
    means: Tensor
    covariance: Tensor

    def __init__(self, in_features: int, class_count: int = 0) -> None:
        super().__init__(in_features)
        self.register_buffer("counts", torch.zeros(0))
        self.register_buffer("means", torch.zeros(0, in_features))
        self.register_buffer("covariance", torch.zeros(in_features, in_features))
        self.add_classes(class_count)

    def add_classes(self, class_count: int) -> None:
        """Append `class_count` classes without statistics, whose logits are zero."""
        super().add_classes(class_count)
        self.counts = F.pad(self.counts, (0, class_count))
        self.means = F.pad(self.means, (0, 0, 0, class_count))
        self.erase_classes(self.counts == 0)

    def erase_classes(self, mask: Tensor) -> None:
        """Zero the weights, means and counts where `mask` is true. The covariance stays."""
        super().erase_classes(mask)
        mask = mask.to(self.counts.device)
        self.counts[mask] = 0
        self.means[mask] = 0

    @torch.no_grad()
    def move_statistics(self, old_features: Tensor, new_features: Tensor) -> None:
        """Apply the affine map that best predicts `new_features` from `old_features`.

        The map is a ridge regression towards the identity, so the statistics keep their values in
        the directions that the images do not cover. The regression's residual is added to the
        covariance, since the class means say nothing about that part of the new features.

        Args:
            old_features: (N, width), from the network that the statistics describe.
            new_features: The same images' features from the current network.
        """
        inputs = old_features.to(self.means)
        drift = new_features.to(self.means) - inputs
        input_mean = inputs.mean(0)
        drift_mean = drift.mean(0)
        inputs = inputs - input_mean
        drift -= drift_mean
        image_count = len(inputs)
        gram = inputs.T @ inputs / image_count
        slope = self._solve_regularized(gram, inputs.T @ drift / image_count, image_count)
        residuals = drift - inputs @ slope

        self.means += drift_mean + (self.means - input_mean) @ slope
        self.means[self.counts == 0] = 0
        covariance = self.covariance + self.covariance @ slope
        covariance += slope.T @ covariance
        self.covariance = covariance + residuals.T @ residuals / image_count

    @torch.no_grad()
    def add_features(self, features: Tensor, labels: Tensor) -> None:
        """Include `features` (N, width) of the classes `labels`, which may have statistics."""
        features = features.to(self.means)
        labels = labels.to(self.means.device)
        previous_count = self.counts.sum()
        class_deviations = []
        for label in labels.unique().tolist():
            rows = features[labels == label]
            mean, deviations = merge_class_features(
                int(self.counts[label]), self.means[label], rows
            )
            self.means[label] = mean
            self.counts[label] += len(rows)
            class_deviations.append(deviations)
        deviations = torch.cat(class_deviations)
        scatter = previous_count * self.covariance + deviations.T @ deviations
        self.covariance = scatter / self.counts.sum()

    @torch.no_grad()
    def solve_weights(self) -> None:
        """Set `weight` and `bias` from the statistics, with equal priors for all classes."""
        is_active = self.counts > 0
        center = self.means[is_active].mean(0)
        offsets = (self.means - center) * is_active[:, None]
        weight = self._solve_regularized(self.covariance, offsets.T, float(self.counts.sum())).T
        squared_distances = (weight * offsets).sum(1)
        # Regression draws a moved mean towards the center, and a mean of training images is too
        # far from it. So each Mahalanobis distance is moved halfway to the mean, in the logarithm.
        ratios = squared_distances[is_active].mean() / squared_distances.clamp(min=_EPSILON)
        scales = ratios**0.25
        self.weight.copy_(scales[:, None] * weight)
        self.bias.copy_(-self.weight @ center - scales**2 * squared_distances / 2)

    def _solve_regularized(self, covariance: Tensor, targets: Tensor, image_count: float) -> Tensor:
        """Solve with a ridge that is relative to the variances, and larger for fewer images."""
        shrinkage = _MIN_SHRINKAGE + _SHRINKAGE_PER_FEATURE * self.in_features / image_count
        # With one image of each class there is variance only between the classes.
        between = self.means[self.counts > 0].var(0, correction=0)
        floor = _VARIANCE_FLOOR * (covariance.diagonal() + between).mean() + _EPSILON
        variances = covariance.diagonal() + floor
        regularized = covariance + torch.diag(shrinkage * variances)
        # Features that are not finite give such weights, which the learner reports as divergence.
        factor, _ = torch.linalg.cholesky_ex(regularized)
        return torch.cholesky_solve(targets, factor)
