"""The stages and the defaults that all prompt and adapter methods share."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from everlearn import edits
from everlearn.core import Context, Edit, Method, Stage, Task, WeightedLosses
from everlearn.edits import VIT_DEFAULTS, get_plain_vit
from everlearn.methods.closed_form.method import (
    REFERENCE_AUGMENTATION,
    REFERENCE_PREPROCESSING,
)
from everlearn.nn import BackboneNetwork
from everlearn.nn.backbones.transformer import TransformerBackbone

CONSTANT_ADAM = {"optimiser": "adamw", "weight_decay": 0, "decay": "steps"}
COSINE_SGD = {"optimiser": "sgd", "decay": "cosine"}
_PUBLISHED_TRAINING = {
    **edits.make_shared_schedule(milestones=[], warmup=0, backbone_lr=None),
    "locked": 0,
    **REFERENCE_AUGMENTATION,
}


class TransformerMethod(Method):
    """Replaces the network with its own in the first task, and never trains the backbone.

    Attributes:
        published_schedule: Its schedule settings under the recipes "pretrained" and "paper".
    """

    keeps_exemplars = False
    supports_addons = False
    recipe = "pretrained"
    published_schedule: ClassVar[Mapping[str, Any]]

    @classmethod
    def get_defaults(cls, recipe: str) -> dict[str, Any]:
        if recipe not in ("pretrained", "paper"):
            return dict(VIT_DEFAULTS)
        defaults = {**VIT_DEFAULTS, **_PUBLISHED_TRAINING, **cls.published_schedule}
        return defaults | REFERENCE_PREPROCESSING if recipe == "paper" else defaults

    @abstractmethod
    def create_network(
        self, backbone: TransformerBackbone, size: tuple[int, int]
    ) -> BackboneNetwork:
        """Return the method's network, with no classes, for images of `size`."""

    def create_stages(self, task: Task, terms: WeightedLosses) -> list[Stage]:
        """Return the stages that extend the network for `task` and train it on the loss `terms`."""
        stages: list[Stage] = [edits.grow_heads, edits.create_training_stage(task, terms)]
        if task.index:
            return stages
        return [Edit("create network", "prepare", self._replace_network), *stages]

    def _replace_network(self, context: Context) -> None:
        backbone = get_plain_vit(context, self, "another method")
        context.state.networks["main"] = self.create_network(backbone, context.state.main.size)
