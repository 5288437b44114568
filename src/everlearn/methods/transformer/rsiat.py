"""RSIAT (CVPR 2026): one set of adapters for all tasks, and a head aligned on sampled features."""

import copy
from dataclasses import replace
from itertools import pairwise

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from everlearn.core import Context, Edit, LossTerm, Stage, Task
from everlearn.edits import extract_features, make_shared_schedule
from everlearn.methods.transformer.alignment import GaussianCosineHead, create_alignment_stages
from everlearn.methods.transformer.method import COSINE_SGD, TransformerMethod
from everlearn.methods.transformer.network import TransformerConfig, TransformerNetwork
from everlearn.methods.transformer.rsiat_losses import (
    MarginLoss,
    compute_pair_loss,
    compute_projection_loss,
    compute_separation_loss,
)
from everlearn.nn import ExitOutput
from everlearn.nn.backbones.transformer import TransformerBackbone

_PAIR_WARMUP_EPOCHS = 7
_PROJECTOR_WIDTHS = (64, 256, 64)
_PREVIOUS_FEATURES = "rsiat.previous_features"  # a key of `state.stats` while a task trains


class RSIAT(TransformerMethod):
    """Adapters that every task trains, on a frozen ViT, with a Gaussian for each class."""

    published_schedule = make_shared_schedule(
        batch_size=64, weight_decay=1.714e-4, **COSINE_SGD
    ) | {
        "first.epochs": 10,
        "first.lr": 0.01,
        "later.epochs": 30,
        "later.lr": 0.01846,
    }

    adapter_width: PositiveInt = Field(default=64, description="An adapter's bottleneck width.")
    scale: PositiveFloat = Field(default=40, description="The factor from cosines to logits.")
    margin: NonNegativeFloat = Field(
        default=0.1, description="Subtracted from the true class's cosine in the adapters' loss."
    )
    pair_weight: NonNegativeFloat = Field(
        default=0.2,
        description="The weight of the first task's contrastive loss on pairs of images, which "
        f"it reaches after {_PAIR_WARMUP_EPOCHS} epochs.",
    )
    projection_weight: NonNegativeFloat = Field(
        default=1,
        description="The weight of the squared error between the features and the projection of "
        "the previous task's features.",
    )
    separation_weight: NonNegativeFloat = Field(
        default=0.4,
        description="The weight of the cosine between projected new images and old class means.",
    )
    projector_gradient_scale: PositiveFloat = Field(
        default=0.0304,
        description="The factor of the projector's gradients. With SGD, it is the ratio of the "
        "projector's learning rate to `later.lr`.",
    )
    alignment_epochs: NonNegativeInt = Field(
        default=10,
        description="The epochs in which the head trains on sampled features, after each task but "
        "the first. 0 disables that stage.",
    )

    def create_network(self, backbone: TransformerBackbone, size: tuple[int, int]) -> RsiatNetwork:
        return RsiatNetwork(backbone, size, self)

    def stages(self, task: Task) -> list[Stage]:
        margin_term = (1, LossTerm(MarginLoss(self.scale, self.margin), final_exit_only=True))
        update_gaussians = Edit("update Gaussians", "fit", _update_gaussians)
        if not task.index:
            stages = self.create_stages(task, [margin_term, (self.pair_weight, compute_pair_loss)])
            return [*stages, update_gaussians]
        projector_terms = [
            (self.projection_weight, compute_projection_loss),
            (self.separation_weight, compute_separation_loss),
        ]
        stages = [
            Edit("previous features", "fit", _store_previous_features),
            *self.create_stages(task, [margin_term, *projector_terms]),
            update_gaussians,
        ]
        if self.alignment_epochs:
            stages += create_alignment_stages(task, self.alignment_epochs)
        return stages


def _extract_task_features(context: Context) -> Tensor:
    features = extract_features(context.network, context.task.data.pixels, context.device)
    return features.to(context.device.torch_device)


def _store_previous_features(context: Context) -> None:
    context.state.stats[_PREVIOUS_FEATURES] = _extract_task_features(context)


def _update_gaussians(context: Context) -> None:
    network = context.network
    assert isinstance(network, RsiatNetwork)
    network.temporary.clear()
    features = _extract_task_features(context)
    if context.task.index:
        network.head.compensate_drift(context.state.stats.pop(_PREVIOUS_FEATURES), features)
    network.head.add_features(features, context.task.data.labels.to(features.device))


class Projector(nn.Module):
    """Maps features `x` of `width` to `x + sigmoid(MLP(x))`.

    The gradients of its parameters are multiplied by `gradient_scale`.
    """

    def __init__(self, width: int, gradient_scale: float) -> None:
        super().__init__()
        self.gradient_scale = gradient_scale
        layers: list[nn.Module] = []
        for in_features, out_features in pairwise((width, *_PROJECTOR_WIDTHS, width)):
            layers += [nn.Linear(in_features, out_features), nn.GELU()]
        self.mlp = nn.Sequential(*layers[:-1])

    def forward(self, x: Tensor) -> Tensor:
        parameters = {
            name: parameter.detach().lerp(parameter, self.gradient_scale)  # the same value
            for name, parameter in self.mlp.named_parameters()
        }
        return x.float() + torch.func.functional_call(self.mlp, parameters, x).sigmoid()


class RsiatNetwork(TransformerNetwork[RSIAT]):
    """Inference is one pass. Training a later task adds one with the previous task's adapters."""

    config_schema = TransformerConfig[RSIAT]
    head: GaussianCosineHead

    def __init__(
        self, backbone: TransformerBackbone, size: tuple[int, int], options: RSIAT
    ) -> None:
        super().__init__(backbone, size, options)
        self.head = GaussianCosineHead(self.width, options.scale)
        self.adapters = self.create_adapters(options.adapter_width)
        self.projector = Projector(self.width, options.projector_gradient_scale)

    @property
    def _is_first_task(self) -> bool:
        return len(self.task_sizes) == 1

    def add_task(self, class_count: int) -> None:
        super().add_task(class_count)
        if not self._is_first_task:
            self.temporary["previous_adapters"] = copy.deepcopy(self.adapters)

    def get_trainable_modules(self, locked: float) -> list[nn.Module]:
        if self._is_first_task:
            return [self.adapters, self.head]
        return [self.adapters, self.head, self.projector]

    def get_loss_weights(self, epoch: int, epoch_count: int) -> list[float]:
        """In the first task, a second copy of the output carries the pair loss's warm-up."""
        return [min(1, epoch / _PAIR_WARMUP_EPOCHS), 1] if self._is_first_task else [1]

    def compute_features(self, tokens: Tensor) -> Tensor:
        return self.forward_adapted(tokens, self.adapters)

    def forward(self, x: Tensor) -> list[ExitOutput]:  # type: ignore[override]
        tokens = self.embed_images(x)
        output = self.classify_features(self.compute_features(tokens))
        if self._is_first_task:
            return [output, output]
        if not self.temporary:
            return [output]
        previous_features = self.forward_adapted(tokens, self.temporary["previous_adapters"])
        extra = {
            "projected_features": self.projector(previous_features),
            "projected_means": self.projector(self.head.means),
            "has_mean": self.head.image_counts > 0,
        }
        return [replace(output, extra=output.extra | extra)]
