"""Factories for the usual sequences of stages."""

import copy
from dataclasses import replace
from typing import Any

from everlearn.core import Context, Edit, Stage, Task, Train, WeightedLosses
from everlearn.edits.exemplars import get_balanced_images
from everlearn.edits.heads import grow_heads, imprint_weights, restore_old_class_weights


def _snapshot_teacher(context: Context) -> None:
    context.state.networks["teacher"] = copy.deepcopy(context.network)


snapshot_teacher = Edit("snapshot", "prepare", _snapshot_teacher)
"""Copies the network under the name "teacher", until the end of the task."""


def create_growth_stages(task: Task) -> list[Stage]:
    """Return the stages that add the new classes of `task`, imprinted if it is pretrained."""
    if task.settings.pretrained and task.n_old < task.n_classes:
        return [grow_heads, imprint_weights]
    return [grow_heads]


def create_training_stage(task: Task, terms: WeightedLosses, **changes: Any) -> Train:
    """Return the stage "train", with the task's schedule and the setting `locked` applied.

    Args:
        task: The task.
        terms: Pairs of a weight and a loss function.
        changes: Other values for fields of `Train`.
    """
    locked = task.settings.locked if task.index or task.settings.pretrained else 0
    stage = Train(
        "train", terms, task.schedule, trained=lambda network: network.get_trainable_modules(locked)
    )
    return replace(stage, **changes)


def grow_and_fit(
    task: Task,
    terms: WeightedLosses,
    distillation_terms: WeightedLosses = (),
    *,
    imprint: bool = False,
    freeze_old_heads: bool = False,
    **changes: Any,
) -> list[Stage]:
    """Return the stages that add the new classes and train the network.

    Args:
        task: The task.
        terms: Pairs of a weight and a loss function.
        distillation_terms: Further terms for every task after the first. Their teacher is the
            network at the end of the previous task.
        imprint: Whether to apply `imprint_weights` even if the backbone is not pretrained.
        freeze_old_heads: Whether to apply `restore_old_class_weights` after each step.
        changes: Other values for fields of `Train`.
    """
    growth_stages = [grow_heads, imprint_weights] if imprint else create_growth_stages(task)
    needs_teacher = freeze_old_heads or any(weight for weight, _ in distillation_terms)
    if not (task.n_old and needs_teacher):
        return [*growth_stages, create_training_stage(task, terms, **changes)]
    if freeze_old_heads:
        changes = dict(after_step=restore_old_class_weights, **changes)
    terms = [*terms, *distillation_terms]
    training_stage = create_training_stage(task, terms, teacher="teacher", **changes)
    return [snapshot_teacher, *growth_stages, training_stage]


def create_balanced_finetuning_stage(
    task: Task, terms: WeightedLosses, epochs: int, lr: float
) -> Train:
    """Return a stage that trains only the heads, on equally many images of each class.

    Args:
        task: The task, whose schedule supplies the other hyperparameters.
        terms: Pairs of a weight and a loss function.
        epochs: The number of epochs.
        lr: The peak learning rate.
    """
    return Train(
        "finetune heads",
        terms,
        task.schedule.model_copy(update={"epochs": epochs, "lr": lr, "cropped": 0}),
        feed=get_balanced_images,
        trained=lambda network: network.get_heads(),
        role="calibrate",
    )


def make_shared_schedule(**values: Any) -> dict[str, Any]:
    """Return settings, for `Method.get_defaults`, that apply to the first and the later tasks.

    Args:
        values: Fields of `Schedule`.
    """
    return {f"{stage}.{key}": values[key] for stage in ("first", "later") for key in values}
