"""The method `frozen`."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import Field

from everlearn.config.recipes import PRETRAINED
from everlearn.core import Context, Edit, Method, Stage, Task
from everlearn.edits import grow_heads, solve_heads
from everlearn.methods.frozen.estimator import GaussianEstimator


class Frozen(Method):
    """A frozen backbone with Gaussian discriminant heads that are solved in closed form."""

    keeps_exemplars = False
    uses_gradients = False
    recipe = "pretrained"
    # A close-up is a center crop, so it too could miss the subject.
    uncropped_defaults: ClassVar[Mapping[str, Any]] = {"close_up": False}

    shrinkage: float = Field(
        default=0.1,
        gt=0,
        le=1,
        description="The shrinkage of the shared covariance towards a multiple of the identity.",
    )
    close_up: bool = Field(
        default=True, description="Also learn from an enlarged center crop of each image."
    )
    normalize_scores: bool = Field(
        default=False,
        description="Subtract an image's mean squared similarity to all classes from its logits. "
        "This detects more images of unknown classes.",
    )

    @classmethod
    def get_defaults(cls, recipe: str) -> dict[str, Any]:
        # A margin would depend on the order of the updates, and on forgotten photos.
        return {**PRETRAINED, "frozen.normalize_scores": True, "mirror_margin": "always"}

    def stages(self, task: Task) -> list[Stage]:
        stages: list[Stage] = [grow_heads, solve_heads]
        if task.index == 0:
            stages.insert(0, Edit("start", "prepare", self._create_estimator))
        return stages

    def _create_estimator(self, context: Context) -> None:
        network = context.state.main
        network.make_gaussian()
        widths = [head.in_features for head in network.get_heads()]
        # A center crop adds no detail to images that are already upsampled for the backbone.
        is_upsampled = min(network.size) < min(network.working_size)
        view_count = 2 if self.close_up and not is_upsampled else 1
        context.state.estimator = GaussianEstimator.create_empty(
            widths, self.shrinkage, view_count, self.normalize_scores
        )
