"""EASE (Zhou et al., 2024): adapters for each task, and class means under every task's adapters."""

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from everlearn.core import Context, Edit, FeatureStatistics, Stage, Task
from everlearn.edits import extract_features, make_shared_schedule
from everlearn.losses import present_cross_entropy
from everlearn.methods.transformer.method import COSINE_SGD, TransformerMethod
from everlearn.methods.transformer.network import (
    TransformerConfig,
    TransformerNetwork,
    compute_cosines,
    initialize_rows,
)
from everlearn.nn import CosineHead, ExitOutput, Head
from everlearn.nn.backbones.transformer import TransformerBackbone


class EASE(TransformerMethod):
    """A set of adapters for each task on a frozen ViT. Inference runs the ViT once for each."""

    published_schedule = make_shared_schedule(
        epochs=20, batch_size=48, lr=0.025, weight_decay=5e-4, **COSINE_SGD
    )

    adapter_width: PositiveInt = Field(default=64, description="An adapter's bottleneck width.")
    other_weight: NonNegativeFloat = Field(
        default=0.1,
        description="The total weight, in a class's score, of its cosines under the other tasks' "
        "adapters. That under its own task's has the weight 1.",
    )

    def create_network(self, backbone: TransformerBackbone, size: tuple[int, int]) -> EaseNetwork:
        return EaseNetwork(backbone, size, self)

    def stages(self, task: Task) -> list[Stage]:
        stages = self.create_stages(task, [(1, present_cross_entropy)])
        return [*stages, Edit("prototypes", "fit", _update_prototypes)]


def _update_prototypes(context: Context) -> None:
    network = context.network
    assert isinstance(network, EaseNetwork)
    network.temporary.clear()
    images = context.task.data
    features = extract_features(network, images.pixels, context.device)
    network.head.add_features(features, images.labels)


class SubspaceHead(Head):
    """Scores a class by weighted cosines to its prototype in each task's feature subspace.

    `weight` has the prototypes, (classes, subspaces, width). The features are the concatenation
    over the subspaces.

    Args:
        width: The width of a subspace.
        other_weight: The total weight of the subspaces other than that of a class's own task.

    Attributes:
        image_counts: The number of images that each prototype is the mean of, (classes,
            subspaces). Where it is 0, the prototype is an estimate.
        class_tasks: The index of each class's own subspace.
    """

    is_closed_form = True
    image_counts: Tensor
    class_tasks: Tensor

    def __init__(self, width: int, other_weight: float) -> None:
        super().__init__(width)
        self.other_weight = other_weight
        self.weight = nn.Parameter(torch.empty(0, 0, width))
        self.register_buffer("image_counts", torch.zeros(0, 0, dtype=torch.long))
        self.register_buffer("class_tasks", torch.zeros(0, dtype=torch.long))

    def add_classes(self, class_count: int) -> None:
        """Append one subspace, and `class_count` classes that have it as their own."""
        self.class_tasks = F.pad(self.class_tasks, (0, class_count), value=self.weight.shape[1])
        self.image_counts = F.pad(self.image_counts, (0, 1, 0, class_count))
        self.weight = nn.Parameter(F.pad(self.weight.detach(), (0, 0, 0, 1, 0, class_count)))
        self.bias = nn.Parameter(F.pad(self.bias.detach(), (0, class_count)))

    def erase_classes(self, mask: Tensor) -> None:
        super().erase_classes(mask)
        self.image_counts[mask] = 0
        self._estimate_prototypes()  # the estimates were mixtures of the erased prototypes too

    @torch.no_grad()
    def add_features(self, features: Tensor, labels: Tensor) -> None:
        """Add a task's `features` to the means of their `labels`, and estimate all other means."""
        statistics = FeatureStatistics.create_empty(features.shape[1])
        statistics = statistics.add_features(features, labels, self.class_count)
        sums = statistics.sums.view_as(self.weight).to(self.weight)
        sums += self.image_counts[..., None] * self.weight
        self.image_counts += statistics.counts[:, None].to(self.image_counts)
        self.weight.copy_(sums / self.image_counts[..., None].clamp(min=1))
        self._estimate_prototypes()

    @torch.no_grad()
    def _estimate_prototypes(self) -> None:
        """Mix each missing prototype from the measured ones, by similarity in the class's task."""
        is_measured = self.image_counts > 0
        for task_index in range(self.weight.shape[1]):
            is_own = (self.class_tasks == task_index) & is_measured[:, task_index]
            cosines = compute_cosines(self.weight[is_own, task_index], self.weight[:, task_index])
            own_rows = is_own.nonzero()[:, 0]
            for subspace in range(task_index + 1, self.weight.shape[1]):
                is_source = is_measured[:, subspace]
                is_missing = ~is_source[own_rows]
                mixture = cosines[is_missing][:, is_source].softmax(1)
                estimates = mixture @ self.weight[is_source, subspace]
                self.weight[own_rows[is_missing], subspace] = estimates

    def forward(self, features: Tensor, rows: slice = slice(None)) -> Tensor:
        subspace_count = self.weight.shape[1]
        subspaces = torch.arange(subspace_count, device=features.device)
        other_weight = self.other_weight / max(1, subspace_count - 1)
        factors = torch.where(self.class_tasks[rows, None] == subspaces, 1.0, other_weight)
        prototypes = factors[..., None] * F.normalize(self.weight[rows], dim=2)
        directions = F.normalize(features.float().unflatten(1, (subspace_count, -1)), dim=2)
        with torch.autocast(features.device.type, enabled=False):
            return F.linear(directions.flatten(1), prototypes.flatten(1), self.bias[rows])


class EaseNetwork(TransformerNetwork[EASE]):
    """Training runs only the newest adapters, with a temporary cosine head."""

    config_schema = TransformerConfig[EASE]
    head: SubspaceHead

    def __init__(self, backbone: TransformerBackbone, size: tuple[int, int], options: EASE) -> None:
        super().__init__(backbone, size, options)
        self.head = SubspaceHead(self.width, options.other_weight)
        self.tasks = nn.ModuleList()

    def add_task(self, class_count: int) -> None:
        super().add_task(class_count)
        self.tasks.append(self.create_adapters(self.options.adapter_width))
        head = CosineHead(self.width, self.head.class_count)
        initialize_rows(head, 0)
        self.temporary["head"] = head

    def get_trainable_modules(self, locked: float) -> list[nn.Module]:
        return [self.tasks[-1], self.temporary["head"]]

    def compute_features(self, tokens: Tensor) -> Tensor:
        return torch.cat([self.forward_adapted(tokens, adapters) for adapters in self.tasks], 1)

    def forward(self, x: Tensor) -> list[ExitOutput]:  # type: ignore[override]
        if not self.temporary:
            return self.forward_all_exits(x)
        features = self.forward_adapted(self.embed_images(x), self.tasks[-1])
        return [ExitOutput(features, self.temporary["head"](features))]
