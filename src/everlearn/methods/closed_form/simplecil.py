"""SimpleCIL (Zhou et al., 2024): the cosine similarity to each class's mean feature."""

from typing import Any

from torch import Tensor
from torch.nn import functional as F

from everlearn.core import FeatureStatistics, Stage, Task
from everlearn.edits import VIT_DEFAULTS
from everlearn.methods.closed_form.estimator import ClosedFormHead
from everlearn.methods.closed_form.method import (
    REFERENCE_PREPROCESSING,
    ClosedFormMethod,
)


class PrototypeHead(ClosedFormHead):
    """A head whose logit is the cosine between the features and the class's mean."""

    def fit_task(
        self, statistics: FeatureStatistics, features: Tensor, labels: Tensor
    ) -> FeatureStatistics:
        statistics = statistics.add_features(features, labels, self.class_count)
        self.weight.copy_(F.normalize(statistics.means))
        return statistics

    def forward(self, features: Tensor, rows: slice = slice(None)) -> Tensor:
        return super().forward(F.normalize(features.float()), rows)


class SimpleCIL(ClosedFormMethod):
    """The nearest class mean, by cosine similarity, on a frozen backbone."""

    uses_gradients = False
    recipe = "pretrained"

    @classmethod
    def get_defaults(cls, recipe: str) -> dict[str, Any]:
        return VIT_DEFAULTS | REFERENCE_PREPROCESSING if recipe == "paper" else VIT_DEFAULTS

    def create_head(self, in_features: int, class_count: int) -> PrototypeHead:
        return PrototypeHead(in_features, class_count)

    def create_training_stages(self, task: Task) -> list[Stage]:
        return []
