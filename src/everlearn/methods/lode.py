"""LODE (Liang and Li, 2023): experience replay with the new images' loss split into two terms."""

from dataclasses import dataclass

from pydantic import Field
from torch import Tensor

from everlearn import UserError
from everlearn.core import Batch, LossTerm, Method, Stage, Task, WeightedLosses, get_task_images
from everlearn.edits import grow_and_fit, herd
from everlearn.losses import MASKED_LOGIT, MaskedCrossEntropy, compute_masked_mean, cross_entropy
from everlearn.nn import ExitOutput


class LODE(Method):
    within: float = Field(1, ge=0, description="The weight of the CE within the task's classes.")
    between: float = Field(
        0.1, ge=0, description="The new-against-old term's weight, before (new / old classes)."
    )

    def stages(self, task: Task) -> list[Stage]:
        if task.settings.later.cutmix_every:
            raise UserError("lode needs unmixed images. Set later.cutmix_every to 0.")
        if not task.old_class_fraction:
            return [*grow_and_fit(task, [(1, cross_entropy)]), herd]
        is_absent = task.data.count_by_class() == 0
        class_ratio = (1 - task.old_class_fraction) / task.old_class_fraction
        terms: WeightedLosses = [
            (self.within, WithinTaskLoss(is_absent)),
            (self.between * class_ratio, BetweenTasksLoss(is_absent)),
            (1, LossTerm(MaskedCrossEntropy(lambda batch: batch.is_replayed), "replay")),
        ]
        replay_count = task.schedule.batch_size // 2
        new_count = task.schedule.batch_size - replay_count
        schedule = task.schedule.model_copy(update={"batch_size": new_count})
        fit = grow_and_fit(
            task, terms, feed=get_task_images, replayed=replay_count, schedule=schedule
        )
        return [*fit, herd]


@dataclass(frozen=True, eq=False)
class WithinTaskLoss:
    """The new images' cross-entropy among the classes where `is_absent` is false."""

    is_absent: Tensor

    def __call__(self, output: ExitOutput, teacher: ExitOutput | None, batch: Batch) -> Tensor:
        log_probabilities = output.logits.masked_fill(self.is_absent, MASKED_LOGIT).log_softmax(1)
        return compute_masked_mean(-(batch.targets * log_probabilities).sum(1), ~batch.is_replayed)


@dataclass(frozen=True, eq=False)
class BetweenTasksLoss:
    """The new images' negative log probability of all classes where `is_absent` is false."""

    is_absent: Tensor

    def __call__(self, output: ExitOutput, teacher: ExitOutput | None, batch: Batch) -> Tensor:
        log_probabilities = output.logits.log_softmax(1).masked_fill(self.is_absent, MASKED_LOGIT)
        return compute_masked_mean(-log_probabilities.logsumexp(1), ~batch.is_replayed)
