"""FeCAM (Goswami et al., 2023): the Mahalanobis distance under each class's own covariance."""

from typing import Any

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor
from torch.nn import functional as F

from everlearn.core import Context, FeatureStatistics, Stage, Task
from everlearn.edits import VIT_DEFAULTS
from everlearn.methods.closed_form.estimator import ClosedFormHead
from everlearn.methods.closed_form.method import (
    ClosedFormMethod,
    make_cosine_schedule,
    use_cosine_heads,
)

_ZERO_TOLERANCE = 1e-12  # relative to the second moment, from which a covariance is computed


def shrink_covariance(covariance: Tensor, diagonal: float, off_diagonal: float) -> Tensor:
    """Add a multiple of their mean to the diagonal entries, and to the off-diagonal entries.

    Args:
        covariance: A symmetric matrix.
        diagonal: The multiple for the diagonal.
        off_diagonal: The multiple for the other entries, whose mean omits zeros.
    """
    variances = covariance.diagonal()
    others = covariance - variances.diag()
    shrunk = others + off_diagonal * others.sum() / others.count_nonzero().clamp(min=1)
    return shrunk.diagonal_scatter(variances + diagonal * variances.mean())


class MahalanobisHead(ClosedFormHead):
    """A head whose logit is the negative squared Mahalanobis distance to the row of `weight`.

    Args:
        in_features: The width of the features.
        class_count: The initial number of classes.
        shrinkage: `shrink_covariance`'s `diagonal`.
        off_diagonal_shrinkage: Its `off_diagonal`.
        square_root: Whether the statistics are of the features' square roots, and are shrunk
            twice. Otherwise they are of the L2-normalized features.
    """

    precisions: Tensor

    def __init__(
        self,
        in_features: int,
        class_count: int,
        shrinkage: float = 1,
        off_diagonal_shrinkage: float = 0,
        square_root: bool = False,
    ) -> None:
        super().__init__(in_features, class_count)
        self.shrinkage = shrinkage
        self.off_diagonal_shrinkage = off_diagonal_shrinkage
        self.square_root = square_root
        self.register_buffer("precisions", torch.zeros(class_count, in_features, in_features))

    def to_config(self) -> dict[str, Any]:
        return {
            "shrinkage": self.shrinkage,
            "off_diagonal_shrinkage": self.off_diagonal_shrinkage,
            "square_root": self.square_root,
        }

    def add_classes(self, class_count: int) -> None:
        super().add_classes(class_count)
        self.precisions = F.pad(self.precisions, (0, 0, 0, 0, 0, class_count))

    def erase_classes(self, mask: Tensor) -> None:
        super().erase_classes(mask)
        self.precisions[mask.to(self.precisions.device)] = 0

    def forward(self, features: Tensor, rows: slice = slice(None)) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            vectors = F.normalize(self._transform_features(features.float()))
            offsets = vectors - self.weight[rows, None]
            return -(offsets @ self.precisions[rows] * offsets).sum(2).T

    def create_statistics(self) -> FeatureStatistics:
        return FeatureStatistics.create_empty(self.in_features, "per_class")

    def fit_task(
        self, statistics: FeatureStatistics, features: Tensor, labels: Tensor
    ) -> FeatureStatistics:
        vectors = self._transform_features(features.double())
        statistics = statistics.add_features(vectors, labels, self.class_count)
        means = statistics.means
        for label in labels.unique().tolist():
            # With square roots, these are the mean features.
            mean_squares = statistics.get_moment(label).diagonal() / statistics.counts[label]
            if self.square_root:
                self.weight[label] = F.normalize(mean_squares.sqrt(), dim=0)
            else:
                self.weight[label] = means[label]
            covariance = statistics.compute_covariance(label)
            if covariance.trace() <= _ZERO_TOLERANCE * mean_squares.sum():
                covariance = torch.eye(self.in_features).to(covariance)
            self.precisions[label] = self._invert_correlation(covariance)
        return statistics

    def _transform_features(self, features: Tensor) -> Tensor:
        return features.relu().sqrt() if self.square_root else F.normalize(features)

    def _invert_correlation(self, covariance: Tensor) -> Tensor:
        for _ in range(2 if self.square_root else 1):
            covariance = shrink_covariance(covariance, self.shrinkage, self.off_diagonal_shrinkage)
        deviations = covariance.diagonal().sqrt()
        # Shrinking the off-diagonal entries can make the matrix indefinite, so Cholesky could fail.
        return torch.linalg.inv_ex(covariance / torch.outer(deviations, deviations)).inverse


class FeCAM(ClosedFormMethod):
    """The nearest class mean under each class's own shrunk correlation matrix."""

    recipe = "pretrained"

    square_root: bool | None = Field(
        default=None,
        description="The form for nonnegative features: take their square roots, and shrink "
        "twice. Early exits never use it. Unset: true unless the backbone is pretrained.",
    )
    shrinkage: PositiveFloat = Field(
        default=1, description="The multiple of the mean variance that is added to each variance."
    )
    off_diagonal_shrinkage: NonNegativeFloat | None = Field(
        default=None,
        description="The same for the off-diagonal entries. Unset: 1 with square roots, else 0.",
    )

    @classmethod
    def get_defaults(cls, recipe: str) -> dict[str, Any]:
        if recipe == "paper":
            return {"backbone": "resnet18", **make_cosine_schedule()}
        return VIT_DEFAULTS if recipe == "pretrained" else {}

    def create_training_stages(self, task: Task) -> list[Stage]:
        stages = super().create_training_stages(task)
        return [use_cosine_heads, *stages] if stages else []

    def create_head(
        self, in_features: int, class_count: int, square_root: bool = False
    ) -> MahalanobisHead:
        off_diagonal = self.off_diagonal_shrinkage
        if off_diagonal is None:
            off_diagonal = float(square_root)
        return MahalanobisHead(in_features, class_count, self.shrinkage, off_diagonal, square_root)

    def replace_heads(self, context: Context) -> None:
        super().replace_heads(context)  # the features of early exits are layer-normalized
        square_root = self.square_root
        if square_root is None:
            square_root = not context.task.settings.pretrained
        network = context.state.main
        network.head = self.create_head(network.width, network.head.class_count, square_root)
