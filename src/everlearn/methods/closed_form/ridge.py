"""Ridge regression on random features: the head of RanPAC and ACIL."""

import math
from functools import cache
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from everlearn.core import FeatureStatistics
from everlearn.core.statistics import compute_moment
from everlearn.methods.closed_form.estimator import ClosedFormHead

MAX_RANDOM_FEATURES = 32768  # the Gram matrix then takes 8 GiB
_CHUNK_ROW_COUNT = 8192
_VALIDATION_FRACTION = 0.2
_PENALTIES = [10.0**exponent for exponent in range(-8, 9)]
# Relative to the Gram matrix's trace. Rounding errors would exceed a smaller penalty.
_MIN_RELATIVE_PENALTY = 1e-13


class RidgeHead(ClosedFormHead):
    """A linear regression of one-hot labels on `relu(features @ projection)`.

    Args:
        in_features: The width of the features.
        class_count: The initial number of classes.
        width: The number of random features. With 0, the features are used as they are.
        distribution: That of the projection: standard normal, or uniform in ±1/√`in_features`.
        fixed_penalty: The ridge penalty. With None, each task selects it on its own features.
    """

    projection: Tensor
    penalty: Tensor

    def __init__(
        self,
        in_features: int,
        class_count: int,
        width: int,
        distribution: Literal["normal", "uniform"] = "normal",
        fixed_penalty: float | None = None,
    ) -> None:
        projection = torch.randn(in_features, width)  # first, so that class_count has no effect
        if distribution == "uniform":
            projection.uniform_(-1, 1).div_(math.sqrt(in_features))
        self._in_features = in_features  # `weight` has a column for each random feature instead
        super().__init__(in_features, class_count)
        self.distribution = distribution
        self.fixed_penalty = fixed_penalty
        self.weight = nn.Parameter(torch.zeros(class_count, width or in_features))
        self.register_buffer("projection", projection)
        self.register_buffer("penalty", torch.tensor(fixed_penalty or 1, dtype=torch.float64))

    @property
    def in_features(self) -> int:
        return self._in_features

    def to_config(self) -> dict[str, Any]:
        return {
            "width": self.projection.shape[1],
            "distribution": self.distribution,
            "fixed_penalty": self.fixed_penalty,
        }

    def expand_features(self, features: Tensor) -> Tensor:
        """Return the random features of `features`, in float32."""
        if not self.projection.shape[1]:
            return features.float()
        with torch.autocast(features.device.type, enabled=False):
            return (features.float() @ self.projection).relu()

    def forward(self, features: Tensor, rows: slice = slice(None)) -> Tensor:
        return super().forward(self.expand_features(features), rows)

    def create_statistics(self) -> FeatureStatistics:
        return FeatureStatistics.create_empty(self.weight.shape[1], "shared")

    def fit_task(
        self, statistics: FeatureStatistics, features: Tensor, labels: Tensor
    ) -> FeatureStatistics:
        if self.fixed_penalty is None:
            self._select_penalty(features, labels)
        statistics = self._accumulate_features(statistics, features, labels)
        self.fit_to_statistics(statistics)
        return statistics

    def fit_to_statistics(self, statistics: FeatureStatistics) -> None:
        gram = statistics.get_moment()
        penalty = max(float(self.penalty), _compute_min_penalty(gram))
        self.weight.copy_(_solve_in_place(gram, statistics.sums.T, penalty).T)

    def _accumulate_features(
        self, statistics: FeatureStatistics, features: Tensor, labels: Tensor
    ) -> FeatureStatistics:
        for start in range(0, len(labels), _CHUNK_ROW_COUNT):
            rows = slice(start, start + _CHUNK_ROW_COUNT)
            expanded = self.expand_features(features[rows])
            statistics = statistics.add_features(expanded, labels[rows], self.class_count)
        return statistics

    def _select_penalty(self, features: Tensor, labels: Tensor) -> None:
        """Minimize the squared error on a random fifth of the rows, with a fit to the others."""
        validation_count = int(_VALIDATION_FRACTION * len(labels))
        if not validation_count or not features.isfinite().all():
            return
        order = torch.randperm(len(labels)).to(labels.device)
        validation_rows = order[:validation_count]
        training_rows = order[validation_count:]
        errors = self.compute_validation_errors(
            features[training_rows],
            labels[training_rows],
            features[validation_rows],
            labels[validation_rows],
        )
        self.penalty.fill_(min(errors, key=errors.__getitem__))

    def compute_validation_errors(
        self,
        features: Tensor,
        labels: Tensor,
        validation_features: Tensor,
        validation_labels: Tensor,
    ) -> dict[float, float]:
        """Return each candidate penalty's mean squared error."""
        validation = self.expand_features(validation_features).double()
        if len(labels) < validation.shape[1]:  # the dual form has the smaller Gram matrix
            training = self.expand_features(features).double()
            gram = compute_moment(training.T)
            targets = F.one_hot(labels, self.class_count).double()
            validation = validation @ training.T
        else:
            empty = self.create_statistics().to(features.device)
            statistics = self._accumulate_features(empty, features, labels)
            gram = statistics.get_moment()
            targets = statistics.sums.T
        expected = F.one_hot(validation_labels, self.class_count).double()

        @cache
        def compute_error(penalty: float) -> float:
            predicted = validation @ _solve_in_place(gram.clone(), targets, penalty)
            return float(F.mse_loss(predicted, expected))

        # Together, these factorizations take less time than one eigendecomposition.
        min_penalty = _compute_min_penalty(gram)
        return {penalty: compute_error(max(penalty, min_penalty)) for penalty in _PENALTIES}


def _compute_min_penalty(gram: Tensor) -> float:
    return _MIN_RELATIVE_PENALTY * float(gram.trace())


def _solve_in_place(gram: Tensor, targets: Tensor, penalty: float) -> Tensor:
    """Solve `(gram + penalty * I) @ x = targets`. The Cholesky factor overwrites `gram`."""
    gram.diagonal().add_(penalty)
    factor = gram.T  # the same symmetric matrix, in LAPACK's column-major layout
    # Features that are not finite give such weights, which the learner reports.
    torch.linalg.cholesky_ex(factor, out=(factor, gram.new_empty((), dtype=torch.int32)))
    whitened = torch.linalg.solve_triangular(factor, targets, upper=False)
    return torch.linalg.solve_triangular(factor.T, whitened, upper=True)
