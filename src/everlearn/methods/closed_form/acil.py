"""ACIL (Zhuang et al., 2022): ridge regression on random features, after the first task.

The paper's recursive least squares and this solution of the accumulated normal equations are equal.
"""

from typing import Any

from pydantic import Field, PositiveFloat

from everlearn.methods.closed_form.method import ClosedFormMethod, make_cosine_schedule
from everlearn.methods.closed_form.ridge import MAX_RANDOM_FEATURES, RidgeHead


class ACIL(ClosedFormMethod):
    """Ridge regression on random features of a backbone that learns only the first task."""

    width: int = Field(
        default=8192, ge=1, le=MAX_RANDOM_FEATURES, description="The number of random features."
    )
    penalty: PositiveFloat = Field(default=0.1, description="The ridge penalty.")

    @classmethod
    def get_defaults(cls, recipe: str) -> dict[str, Any]:
        published = make_cosine_schedule(epochs=300, batch_size=256, lr=0.5, warmup=10 / 300)
        published |= {"augment.auto": True, "augment.brightness": 0}
        return published if recipe == "paper" else {}

    def create_head(self, in_features: int, class_count: int) -> RidgeHead:
        return RidgeHead(in_features, class_count, self.width, "uniform", self.penalty)
