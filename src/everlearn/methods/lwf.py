"""Learning without forgetting (Li and Hoiem, 2016) in PyCIL's form: distillation, no memory."""

from typing import Any

from pydantic import Field

from everlearn.config.recipes import make_step_schedule
from everlearn.core import Method, Stage, Task
from everlearn.edits import grow_and_fit
from everlearn.losses import Distillation, TaskwiseDistillation, present_cross_entropy


class LwF(Method):
    keeps_exemplars = False

    distillation: float = Field(3, ge=0, description="The distillation weight.")
    taskwise: bool = Field(
        False,
        description="Distill with a softmax within each old task, times the squared temperature, "
        "as the early-exit paper does.",
    )
    freeze_old_heads: bool = Field(
        False,
        description="Keep the old classes' head weights fixed at every exit, as the early-exit "
        "paper does.",
    )

    @classmethod
    def get_defaults(cls, recipe: str) -> dict[str, Any]:
        if recipe != "paper":
            return {}
        first = make_step_schedule("first", 200, 60, 120, 160)
        return first | make_step_schedule("later", 250, 60, 120, 180, 220)

    def stages(self, task: Task) -> list[Stage]:
        distillation = Distillation()
        if self.taskwise:
            distillation = TaskwiseDistillation(task_count=task.index)
        return grow_and_fit(
            task,
            [(1, present_cross_entropy)],
            [(self.distillation, distillation)],
            freeze_old_heads=self.freeze_old_heads,
        )
