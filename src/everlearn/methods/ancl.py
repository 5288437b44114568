"""ANCL (Kim et al., 2023): LwF with a second teacher, which has learned only the new task."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from everlearn import edits
from everlearn.core import Batch, Context, Edit, LossFunction, Method, Stage, Task
from everlearn.losses import TaskwiseDistillation, present_cross_entropy
from everlearn.nn import ExitOutput, Head, Network

_TEMPERATURE = 2


class ANCL(Method):
    keeps_exemplars = False

    distillation: float = Field(
        1, ge=0, description="The weight of the task-wise distillation from the old network."
    )
    auxiliary: float = Field(
        2, gt=0, description="The weight of the distillation from the auxiliary network."
    )
    momentum: float | None = Field(
        None, ge=0, le=1, description="Replaces `later.momentum` for the auxiliary network."
    )
    weight_decay: float | None = Field(
        None, ge=0, description="Replaces `later.weight_decay` for the auxiliary network."
    )
    max_grad_norm: float | None = Field(
        None, gt=0, description="Replaces `later.max_grad_norm` for the auxiliary network."
    )

    def stages(self, task: Task) -> list[Stage]:
        terms: list[tuple[float, LossFunction]] = [(1, present_cross_entropy)]
        distillation = (self.distillation, TaskwiseDistillation(task_count=task.index))
        if not 0 < task.n_old < task.n_classes:
            return edits.grow_and_fit(task, terms, [distillation], freeze_old_heads=True)

        overrides = self.model_dump(
            include={"momentum", "weight_decay", "max_grad_norm"}, exclude_none=True
        )
        schedule = task.schedule.model_copy(update=overrides)
        train_auxiliary = edits.create_training_stage(
            task, terms, name="auxiliary", net="auxiliary", schedule=schedule
        )
        train_main = edits.create_training_stage(
            task,
            [*terms, distillation, (self.auxiliary, compute_auxiliary_distillation)],
            teacher="teachers",
            after_step=edits.restore_old_class_weights,
        )
        return [
            edits.snapshot_teacher,
            *edits.create_growth_stages(task),
            Edit("add auxiliary", "prepare", add_auxiliary_network),
            train_auxiliary,
            train_main,
            Edit("delete auxiliary", "fit", delete_auxiliary_network),
        ]


def compute_auxiliary_distillation(
    output: ExitOutput, teacher: ExitOutput | None, batch: Batch
) -> Tensor:
    """Cross-entropy against the teacher's probabilities over the new classes, at temperature 2."""
    assert teacher is not None
    targets = (teacher.logits[:, batch.n_old :] / _TEMPERATURE).softmax(1)
    return F.cross_entropy(output.logits[:, batch.n_old :] / _TEMPERATURE, targets)


def add_auxiliary_network(context: Context) -> None:
    """Add a copy of the main network as "auxiliary", and its pair with "teacher" as "teachers"."""
    networks = context.state.networks
    networks["auxiliary"] = copy.deepcopy(context.state.main)
    networks["teachers"] = TeacherPair(networks["teacher"], networks["auxiliary"])


def delete_auxiliary_network(context: Context) -> None:
    """Delete the networks that `add_auxiliary_network` added."""
    del context.state.networks["teachers"]
    del context.state.networks["auxiliary"]


class TeacherPair(Network):
    """At each exit: the logits of `old`, then those of `auxiliary` for the remaining classes."""

    def __init__(self, old: Network, auxiliary: Network) -> None:
        super().__init__()
        self.old = old
        self.auxiliary = auxiliary
        self.task_sizes = auxiliary.task_sizes
        self.working_size = auxiliary.working_size

    @property
    def exit_count(self) -> int:
        return self.old.exit_count

    def forward(self, x: Tensor) -> list[ExitOutput]:
        outputs = []
        for old, auxiliary in zip(self.old(x), self.auxiliary(x), strict=True):
            new_logits = auxiliary.logits[:, old.logits.shape[1] :]
            outputs.append(replace(old, logits=torch.cat([old.logits, new_logits], 1)))
        return outputs

    def forward_segment(self, exit_index: int, x: Tensor) -> Tensor:
        return x  # a teacher is never routed, so its exits need not share their computation

    def forward_head(self, exit_index: int, x: Tensor) -> ExitOutput:
        return self.forward(x)[exit_index]

    def get_heads(self) -> list[Head]:
        return []

    def to_config(self, names: Mapping[Network, str]) -> dict[str, Any]:
        return {"old": names[self.old], "auxiliary": names[self.auxiliary]}

    @classmethod
    def from_config(cls, config: dict[str, Any], networks: Mapping[str, Network]) -> Self:
        """Return the pair of the two `networks` that `config` names."""
        return cls(networks[config["old"]], networks[config["auxiliary"]])
