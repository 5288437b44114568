"""The first task trains the features; the heads of all tasks are solved from class statistics."""

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from everlearn.core import Batch, Context, Edit, Method, Stage, Task
from everlearn.edits import add_drift_correction, create_training_stage, grow_heads
from everlearn.methods.analytic.network import RotatingNetwork
from everlearn.nn.discriminant_head import MAX_WIDTH
from everlearn.nn.heads import ExitOutput

_LABEL_SMOOTHING = 0.1
_TRAINED_NETWORK = "rotating"


class Analytic(Method):
    keeps_exemplars = False
    freezes_backbone = True

    max_features: int | None = Field(
        None,
        ge=1,
        le=MAX_WIDTH,
        description="The limit on the head's number of features. The stored covariance grows with "
        "its square. Unset: 3200.",
    )

    def stages(self, task: Task) -> list[Stage]:
        stages: list[Stage] = [grow_heads]
        if task.index == 0:
            terms = [(1, compute_rotation_cross_entropy)]
            stages += [
                Edit("add rotations", "prepare", _add_rotations),
                create_training_stage(task, terms, net=_TRAINED_NETWORK),
                Edit("remove rotations", "serve", _remove_rotations),
            ]
        return add_drift_correction(stages, self.max_features, keeps_trained_view=False)


def compute_rotation_cross_entropy(
    output: ExitOutput, teacher: ExitOutput | None, batch: Batch
) -> Tensor:
    """Cross-entropy with each rotation of each class as a class of its own."""
    logits = torch.cat([output.logits, output.extra["rotated_logits"]], 1)
    indices = torch.arange(logits.shape[1] // batch.targets.shape[1], device=logits.device)
    rotations = output.extra["rotations"][:, None] == indices
    targets = (rotations[:, :, None] * batch.targets[:, None]).flatten(1)
    return F.cross_entropy(logits, targets, label_smoothing=_LABEL_SMOOTHING)


def _add_rotations(context: Context) -> None:
    context.state.networks[_TRAINED_NETWORK] = RotatingNetwork(context.state.main)


def _remove_rotations(context: Context) -> None:
    del context.state.networks[_TRAINED_NETWORK]
