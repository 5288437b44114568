"""Gaussian discriminant analysis: from class means and a shared covariance to a head."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

_PRIOR_VARIANCE = 0.2  # of a class's unit vectors; the prior has the weight of one image
_BACKGROUND_WEIGHT = 0.9  # of the distance to the distribution of all classes, which is subtracted
_NORMALIZED_BACKGROUND_WEIGHT = 0.95  # its value with score normalization
_COHORT_WEIGHT = (
    0.1  # the cohort term's mean at the class means, relative to their squared distance
)
# Relative to the mean squared distance. It preserves a decision region for a class at the center.
_EXTRA_SQUARED_DISTANCE = 0.25
_LOGIT_SCALE = 25  # brings the fitted temperature near 1


class Solution(NamedTuple):
    """The tensors of a `GaussianHead`."""

    weight: Tensor
    bias: Tensor
    quadratic: Tensor

    def compute_logits(self, unit_vectors: Tensor) -> Tensor:
        """Return the logits of L2-normalized features (N, width)."""
        shared_term = (unit_vectors @ self.quadratic * unit_vectors).sum(1, keepdim=True)
        return F.linear(unit_vectors, self.weight, self.bias) - shared_term


def _equalize_distances(offsets: Tensor, precision: Tensor) -> tuple[Tensor, Tensor]:
    """Scale the class means to one Mahalanobis distance from their center.

    Atypical images lie near the center, and would otherwise all go to the class nearest to it.
    Every mean and image has one extra constant coordinate, which is scaled with the others.

    Args:
        offsets: The class means minus their center.
        precision: The inverse of the within-class covariance.

    Returns:
        The scaled offsets, and each class's squared distance in the extra coordinate.
    """
    squared_distances = (offsets @ precision * offsets).sum(1)
    extra_squared_distance = _EXTRA_SQUARED_DISTANCE * squared_distances.mean() + 1e-12
    distances = (squared_distances + extra_squared_distance).sqrt()
    scales = distances.mean() / distances
    return offsets * scales[:, None], extra_squared_distance * (1 - scales) ** 2


def _compute_cohort_matrix(offsets: Tensor, precision: Tensor) -> Tensor:
    """Return the quadratic form of an image's mean squared dot product with all class means.

    An image of an unknown class scores high if it belongs to a large group of similar classes.
    Subtracting this term makes scores comparable between groups, as a cohort does in speaker
    verification. The arguments are those of `_equalize_distances`.
    """
    between_covariance = offsets.T @ offsets / len(offsets)
    mean_squared_distance = (between_covariance * precision).sum()
    mean_term = between_covariance.square().sum().clamp(min=1e-30)  # it is 0 for one class
    return between_covariance * (_COHORT_WEIGHT * mean_squared_distance / mean_term)


def _invert_covariance(covariance: Tensor) -> Tensor:
    return torch.cholesky_inverse(torch.linalg.cholesky(covariance))


def solve_discriminant(
    means: Tensor,
    scatter: Tensor,
    degrees_of_freedom: int,
    shrinkage: float,
    normalizes_scores: bool = False,
) -> Solution:
    """Return the head whose logits are negative relative Mahalanobis distances.

    Args:
        means: (class, width).
        scatter: The within-class scatter matrix.
        degrees_of_freedom: Those of `scatter`.
        shrinkage: The weight of the isotropic target in the covariance.
        normalizes_scores: Whether to subtract the cohort term, which is equal for all classes.
    """
    class_count, width = means.shape
    identity = torch.eye(width, dtype=means.dtype)
    covariance = (scatter + identity * _PRIOR_VARIANCE / width) / (degrees_of_freedom + 1)
    covariance = covariance.lerp(identity * covariance.trace() / width, shrinkage)
    center = means.mean(0)
    offsets = means - center
    total_covariance = covariance.addmm(offsets.T, offsets, alpha=1 / class_count)
    precision = _invert_covariance(covariance)
    background_precision = _invert_covariance(total_covariance)
    if normalizes_scores:
        background_precision *= _NORMALIZED_BACKGROUND_WEIGHT
        background_precision -= _compute_cohort_matrix(offsets, precision)
    else:
        background_precision *= _BACKGROUND_WEIGHT

    offsets, bias_offsets = _equalize_distances(offsets, precision)
    equalized_means = center + offsets
    class_weight = equalized_means @ precision
    background_weight = center @ background_precision
    bias = (background_weight @ center - (class_weight * equalized_means).sum(1) - bias_offsets) / 2
    weight = class_weight - background_weight
    quadratic = (precision - background_precision) / 2
    return Solution(*(tensor * _LOGIT_SCALE / width for tensor in (weight, bias, quadratic)))
