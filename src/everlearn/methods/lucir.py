"""LUCIR (Hou et al., 2019): a cosine classifier, feature distillation and a margin ranking loss."""

import math
from functools import partial
from typing import Any

from pydantic import Field
from torch import Tensor

from everlearn import edits
from everlearn.core import Batch, Context, Edit, LossFunction, LossTerm, Method, Stage, Task
from everlearn.losses import compute_masked_mean, cross_entropy, feature_distillation
from everlearn.nn import CosineHead, ExitOutput


class LUCIR(Method):
    distillation: float = Field(
        5, ge=0, description="The feature distillation's weight, before √(old / new classes)."
    )
    margin: float = Field(0.5, ge=0, description="The ranking loss's margin between cosines.")
    negatives: int = Field(2, ge=1, description="The new classes ranked against each exemplar.")
    initial_scale: float = Field(10, gt=0, description="The initial factor of the cosines.")

    @classmethod
    def get_defaults(cls, recipe: str) -> dict[str, Any]:
        published = edits.make_shared_schedule(
            epochs=160, milestones=[0.5, 0.75], weight_decay=5e-4
        )
        published |= {"lucir.initial_scale": 1, "augment.brightness": 0}
        return published if recipe == "paper" else {}

    def stages(self, task: Task) -> list[Stage]:
        terms: list[tuple[float, LossFunction]] = [(1, cross_entropy)]
        if not task.index:
            start = Edit("cosine heads", "prepare", self.replace_heads)
            return [start, *edits.grow_and_fit(task, terms), edits.herd]
        ratio = task.n_old / len(task.data.get_present_classes())
        terms.append((self.distillation * math.sqrt(ratio), feature_distillation))
        if task.n_classes > task.n_old:
            terms.append((1, LossTerm(self.compute_margin_ranking_loss, final_exit_only=True)))
        return [*edits.grow_and_fit(task, terms, imprint=True, freeze_old_heads=True), edits.herd]

    def replace_heads(self, context: Context) -> None:
        context.state.main.replace_heads(partial(CosineHead, initial_scale=self.initial_scale))

    def compute_margin_ranking_loss(
        self, output: ExitOutput, teacher: ExitOutput | None, batch: Batch
    ) -> Tensor:
        """The hinge loss between an old image's own cosine and its highest new-class cosines."""
        cosines = output.extra["similarities"]
        labels = batch.targets.argmax(1)
        new_cosines = cosines[:, batch.n_old :]
        hardest = new_cosines.topk(min(self.negatives, new_cosines.shape[1])).values
        losses = (self.margin - cosines.gather(1, labels[:, None]) + hardest).relu().mean(1)
        return compute_masked_mean(losses, labels < batch.n_old)
