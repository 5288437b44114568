"""FeTrIL (Petit et al., 2023): a linear SVM on new features, translated to the old class means."""

from typing import Any

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor
from torch.nn import functional as F

from everlearn.core import FeatureStatistics
from everlearn.methods.closed_form.estimator import ClosedFormHead
from everlearn.methods.closed_form.method import ClosedFormMethod, make_cosine_schedule


def translate_features(
    statistics: FeatureStatistics, features: Tensor, labels: Tensor
) -> tuple[Tensor, Tensor]:
    """Return features and labels for every class that `statistics` has a mean of.

    Each class takes the features of the task's class with the nearest mean, which is itself if it
    is in the task, translated to its own mean.

    Args:
        statistics: Those of all tasks, including this one.
        features: The task's features.
        labels: Their class indices.
    """
    means = statistics.means.to(features.dtype)
    task_labels = labels.unique()
    class_labels = statistics.counts.nonzero()[:, 0]
    translated = []
    translated_labels = []
    for label in class_labels.tolist():
        source_label = task_labels[(means[task_labels] - means[label]).norm(dim=1).argmin()]
        rows = features[labels == source_label]
        translated.append(rows - rows.mean(0) + means[label])
        translated_labels.append(labels.new_full([len(rows)], label))
    return torch.cat(translated), torch.cat(translated_labels)


class SupportVectorHead(ClosedFormHead):
    """A one-vs-rest linear SVM on L2-normalized features.

    Args:
        in_features: The width of the features.
        class_count: The initial number of classes.
        hinge_weight: The weight of the squared hinge loss against the L2 penalty: the SVM's C.
    """

    def __init__(self, in_features: int, class_count: int, hinge_weight: float = 1) -> None:
        super().__init__(in_features, class_count)
        self.hinge_weight = hinge_weight

    def to_config(self) -> dict[str, Any]:
        return {"hinge_weight": self.hinge_weight}

    def forward(self, features: Tensor, rows: slice = slice(None)) -> Tensor:
        return super().forward(F.normalize(features.float()), rows)

    def fit_task(
        self, statistics: FeatureStatistics, features: Tensor, labels: Tensor
    ) -> FeatureStatistics:
        from sklearn.svm import LinearSVC

        statistics = statistics.add_features(features, labels, self.class_count)
        features, labels = translate_features(statistics, features, labels)
        class_labels = labels.unique()
        self.weight.zero_()
        self.bias.zero_()
        # One class needs no boundary, and the learner reports features that are not finite.
        if len(class_labels) == 1 or not features.isfinite().all():
            return statistics
        svm = LinearSVC(C=self.hinge_weight, dual=False, random_state=0)
        svm.fit(F.normalize(features).cpu().numpy(), labels.cpu().numpy())
        for parameter, values in ((self.weight, svm.coef_), (self.bias, svm.intercept_)):
            solution = torch.from_numpy(values).to(parameter)
            if len(class_labels) == 2:  # scikit-learn then fits only the second class
                solution = torch.cat([-solution, solution])
            parameter[class_labels] = solution
        return statistics


class FeTrIL(ClosedFormMethod):
    """A linear SVM on pseudo-features of a backbone that learns only the first task."""

    hinge_weight: PositiveFloat = Field(
        default=1, description="The SVM's C: the weight of the squared hinge loss."
    )

    @classmethod
    def get_defaults(cls, recipe: str) -> dict[str, Any]:
        return {"backbone": "resnet18", **make_cosine_schedule()} if recipe == "paper" else {}

    def create_head(self, in_features: int, class_count: int) -> SupportVectorHead:
        return SupportVectorHead(in_features, class_count, self.hinge_weight)
