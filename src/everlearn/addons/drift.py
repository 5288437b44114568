"""The drift correction as an add-on, for a network with or without early exits."""

from typing import Any

from pydantic import Field

from everlearn.core import AddOn, Method, Stage, Task
from everlearn.edits import add_drift_correction
from everlearn.nn.discriminant_head import MAX_WIDTH


class DriftCorrection(AddOn):
    """Predicts with heads that are solved from class statistics after each task."""

    max_features: int | None = Field(
        default=None,
        ge=1,
        le=MAX_WIDTH,
        description="The limit on an exit's number of features. The stored covariance grows with "
        "its square. Unset: 3200.",
    )

    @classmethod
    def get_defaults(cls, recipe: str) -> dict[str, Any]:
        return {"held_out": 0.1}

    @classmethod
    def check_compatibility(cls, method: type[Method]) -> str | None:
        if method.freezes_backbone or not method.uses_gradients:
            return "corrects the drift of the features, and {} has none"
        if not method.trains_heads:
            return "corrects trained heads, and {} has none"
        return super().check_compatibility(method)

    def extend(self, stages: list[Stage], task: Task) -> list[Stage]:
        return add_drift_correction(stages, self.max_features)
