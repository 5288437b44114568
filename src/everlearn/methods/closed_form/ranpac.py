"""RanPAC (McDonnell et al., 2023): first-task adapters, random features and ridge regression."""

from typing import Any

from pydantic import Field, PositiveFloat, PositiveInt
from torch import nn

from everlearn import edits
from everlearn.core import Context, Edit, Stage, Task
from everlearn.edits import VIT_DEFAULTS, get_plain_vit
from everlearn.losses import cross_entropy
from everlearn.methods.closed_form.method import (
    REFERENCE_AUGMENTATION,
    REFERENCE_PREPROCESSING,
    ClosedFormMethod,
    make_cosine_schedule,
    use_cosine_heads,
)
from everlearn.methods.closed_form.ridge import MAX_RANDOM_FEATURES, RidgeHead
from everlearn.nn import BackboneNetwork, BottleneckAdapter

_ADAPTER_TRAINING = {
    **make_cosine_schedule(epochs=20, batch_size=48, lr=0.01, weight_decay=5e-4),
    "first.optimiser": "sgd",
    "first.backbone_lr": None,
    "first.warmup": 0,
    **REFERENCE_AUGMENTATION,
}


class RanPAC(ClosedFormMethod):
    """Ridge regression on random features of a ViT that is adapted to the first task."""

    recipe = "pretrained"

    adapter: bool = Field(
        default=True,
        description="Train an adapter in each block of the ViT on the first task. With false, "
        "nothing is trained, and any backbone works.",
    )
    adapter_width: PositiveInt = Field(default=64, description="An adapter's bottleneck width.")
    width: int = Field(
        default=10_000,
        ge=0,
        le=MAX_RANDOM_FEATURES,
        description="The number of random features. 0 regresses on the backbone's features.",
    )
    penalty: PositiveFloat | None = Field(
        default=None,
        description="The ridge penalty. Unset: the power of ten from 1e-8 to 1e8 that is best on "
        "a fifth of each task's training images.",
    )

    @classmethod
    def get_defaults(cls, recipe: str) -> dict[str, Any]:
        if recipe == "paper":
            return VIT_DEFAULTS | _ADAPTER_TRAINING | REFERENCE_PREPROCESSING
        return VIT_DEFAULTS | _ADAPTER_TRAINING if recipe == "pretrained" else VIT_DEFAULTS

    def create_head(self, in_features: int, class_count: int) -> RidgeHead:
        return RidgeHead(in_features, class_count, self.width, "normal", self.penalty)

    def create_training_stages(self, task: Task) -> list[Stage]:
        if not self.adapter:
            return []
        return [
            Edit("add adapters", "prepare", self._add_adapters),
            use_cosine_heads,
            edits.create_training_stage(task, [(1, cross_entropy)], trained=_get_trained_modules),
        ]

    def _add_adapters(self, context: Context) -> None:
        backbone = get_plain_vit(context, self, "set ranpac.adapter=false")
        backbone.add_adapters(self.adapter_width)


def _get_trained_modules(network: BackboneNetwork) -> list[nn.Module]:
    adapters = [module for module in network.modules() if isinstance(module, BottleneckAdapter)]
    return [*adapters, *network.get_heads()]
