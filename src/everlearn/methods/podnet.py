"""PODNet (Douillard et al., 2020): distillation of pooled feature maps, and multi-proxy heads."""

import math
from functools import partial
from typing import Any

from pydantic import Field
from torch import Tensor

from everlearn import edits
from everlearn.core import Batch, Context, Edit, LossTerm, Method, Stage, Task
from everlearn.losses import feature_distillation, pooled_outputs_distillation
from everlearn.nn import ExitOutput, MultiProxyHead


class PODNet(Method):
    spatial: float = Field(3, ge=0, description="The weight of the feature maps' distillation.")
    flat: float = Field(1, ge=0, description="The weight of the pooled features' distillation.")
    proxies: int = Field(10, ge=1, description="The number of weight vectors of each class.")
    initial_scale: float = Field(5, gt=0, description="The initial factor of the class scores.")
    epochs: int = Field(4, ge=1, description="The epochs of the heads' balanced fine-tuning.")
    lr: float = Field(0.05, gt=0, description="The learning rate of that fine-tuning.")

    @classmethod
    def get_defaults(cls, recipe: str) -> dict[str, Any]:
        paper = edits.make_shared_schedule(
            epochs=160, decay="cosine", weight_decay=5e-4, max_grad_value=5
        )
        paper |= {"podnet.epochs": 20, "podnet.initial_scale": 1}
        if recipe in ("locked", "pretrained"):  # these use AdamW
            return {"podnet.lr": 3e-3}
        return paper if recipe == "paper" else {}

    def stages(self, task: Task) -> list[Stage]:
        terms = [(1.0, LossTerm(compute_nca_loss))]
        if not task.index:
            start = Edit("proxy heads", "prepare", self.prepare_network)
            return [start, *edits.grow_and_fit(task, terms), edits.herd]
        finetune = edits.create_balanced_finetuning_stage(task, list(terms), self.epochs, self.lr)
        factor = math.sqrt(task.n_classes / len(task.data.get_present_classes()))
        spatial_loss = LossTerm(pooled_outputs_distillation, final_exit_only=True)
        terms.append((factor * self.spatial, spatial_loss))
        terms.append((factor * self.flat, LossTerm(feature_distillation)))
        fit = edits.grow_and_fit(task, terms, imprint=True, freeze_old_heads=True)
        return [*fit, finetune, edits.herd]

    def prepare_network(self, context: Context) -> None:
        """Replace the heads, and request the outputs of each stage and of the last two blocks."""
        network = context.state.main
        options: dict[str, Any] = {"initial_scale": self.initial_scale, "proxy_count": self.proxies}
        network.replace_heads(partial(MultiProxyHead, **options))
        stage_ends = edits.find_stage_ends(network)
        network.output_blocks = sorted({*stage_ends, max(stage_ends[-1] - 1, 0)})


def compute_nca_loss(output: ExitOutput, teacher: ExitOutput | None, batch: Batch) -> Tensor:
    """-a[label] + ln(1 + sum of exp(a) over the other classes), for a = logits - their maximum."""
    scores = output.logits - output.logits.amax(1, keepdim=True)
    other_sums = scores.exp().sum(1, keepdim=True) - scores.exp()
    return (batch.targets * (other_sums.log1p() - scores)).sum(1).mean()
