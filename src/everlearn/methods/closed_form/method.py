"""The stages that all closed-form baselines share."""

from abc import abstractmethod
from typing import Any

from everlearn import edits
from everlearn.core import Context, Edit, Method, Stage, Task
from everlearn.losses import cross_entropy
from everlearn.methods.closed_form.estimator import ClosedFormHead, StatisticsEstimator
from everlearn.nn import CosineHead, Head

REFERENCE_PREPROCESSING = {"normalize": False, "resize": "bicubic"}
REFERENCE_AUGMENTATION = {
    "augment.resized_crop": True,
    "augment.shift": 0,
    "augment.brightness": 0,
    "augment.contrast": 0,
}


def make_cosine_schedule(**values: Any) -> dict[str, Any]:
    """Return the settings of a first task with a cosine decay. `values` are `Schedule` fields."""
    values = {"decay": "cosine", "milestones": [], **values}
    return {f"first.{key}": value for key, value in values.items()}


class ClosedFormMethod(Method):
    """Trains at most in the first task, and fits a `ClosedFormHead` in every task."""

    keeps_exemplars = False
    freezes_backbone = True

    @abstractmethod
    def create_head(self, in_features: int, class_count: int) -> ClosedFormHead:
        """Return an exit's head, before it is fitted."""

    def replace_heads(self, context: Context) -> None:
        """Replace the heads of the first task's training with those of `create_head`."""
        context.state.main.replace_heads(self.create_head)

    def create_training_stages(self, task: Task) -> list[Stage]:
        """Return the stages that train the backbone on the first task, unless it is pretrained."""
        if task.settings.pretrained:
            return []
        return [edits.create_training_stage(task, [(1, cross_entropy)])]

    def stages(self, task: Task) -> list[Stage]:
        if task.index:
            return [edits.grow_heads, edits.solve_heads]
        return [
            Edit("pool exits", "prepare", _use_mean_pooling),
            edits.grow_heads,
            *self.create_training_stages(task),
            Edit("start", "prepare", self._create_estimator),
            edits.solve_heads,
        ]

    def _create_estimator(self, context: Context) -> None:
        self.replace_heads(context)
        context.state.estimator = StatisticsEstimator.create_empty(context.state.main)


def _use_mean_pooling(context: Context) -> None:
    """Give every early exit a pooling without parameters, and a linear head for the first task."""
    context.state.main.make_gaussian()
    context.state.main.replace_heads(Head)


def _use_cosine_heads(context: Context) -> None:
    context.state.main.replace_heads(CosineHead)


use_cosine_heads = Edit("cosine heads", "prepare", _use_cosine_heads)
