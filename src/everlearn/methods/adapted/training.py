"""The network, the data and the loss that train one task's adapters."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Self

import torch
from pydantic import BaseModel, NonNegativeInt
from torch import Tensor, nn
from torch.nn import functional as F

from everlearn import Images, ModelFormatError
from everlearn.core import Batch, Context, State, Task
from everlearn.edits import extract_features
from everlearn.losses import MASKED_LOGIT
from everlearn.methods.adapted.batches import iterate_batches
from everlearn.methods.adapted.network import AdaptedNetwork
from everlearn.nn import CosineHead, ExitOutput, Head, Network
from everlearn.nn.backbones.base import Spec
from everlearn.runtime.device import Device

TRAINING_NETWORK = "adapters"  # its name in the state, while a task trains
MAX_TOKEN_BYTES = 2**31  # with more, the trunk runs again in every epoch
_TOKEN_DTYPE = torch.bfloat16
_COSINE_SCALE = 16
_LABEL_SMOOTHING = 0.1
_IMPRINT_IMAGES_PER_CLASS = 16


class AdapterTrainingConfig(BaseModel):
    """The schema of a stored `AdapterTrainingNetwork`."""

    start_block: NonNegativeInt
    precision: str


class AdapterTrainingNetwork(Network):
    """The backbone of `base` with new adapters, under a temporary cosine head.

    Its input is images (N, height, width, 3), or the tokens (N, length, width) of `start_block`.

    Args:
        base: The network "main". It is shared, not copied, and training does not change it.
        start_block: The index in `base.backbone.blocks` of the first block that gets adapters.
        precision: The precision of the arithmetic for `get_trunk_tokens`.
    """

    config_schema = AdapterTrainingConfig

    def __init__(self, base: AdaptedNetwork, start_block: int, precision: str) -> None:
        super().__init__()
        self.base = base
        self.start_block = start_block
        self.precision = precision
        self.task_sizes = base.task_sizes
        self.working_size = base.working_size
        self.adapters = base.create_adapters(start_block)
        self.head = CosineHead(base.width, base.head.class_count, _COSINE_SCALE)

    @property
    def exit_count(self) -> int:
        return 1

    def forward_segment(self, exit_index: int, x: Tensor) -> Tensor:
        if x.ndim == 4:
            x = self.base.compute_tokens(x, self.start_block)
        return self.base.forward_adapted(x, self.start_block, [self.adapters])[0]

    def forward_head(self, exit_index: int, x: Tensor) -> ExitOutput:
        return ExitOutput(x, self.head(x))

    def get_heads(self) -> list[Head]:
        return [self.head]

    def get_trainable_modules(self, locked: float) -> list[nn.Module]:
        """Return the adapters and the head. `locked` has no effect."""
        return [self.adapters, self.head]

    def to_config(self, names: Mapping[Network, str]) -> Spec:
        return {"start_block": self.start_block, "precision": self.precision}

    @classmethod
    def from_config(cls, config: Spec, networks: Mapping[str, Network]) -> Self:
        """Return the network on "main" of `networks`, with new adapters and a random head."""
        base = networks.get("main")
        if not isinstance(base, AdaptedNetwork):
            raise ModelFormatError("the network 'main' is not an AdaptedNetwork")
        return cls(base, config["start_block"], config["precision"])


def imprint_head(context: Context) -> None:
    """Point each class's weights from the mean of the task's class means to its own mean."""
    network = context.network
    assert isinstance(network, AdapterTrainingNetwork)
    images = context.task.data.limit_per_class(_IMPRINT_IMAGES_PER_CLASS)
    features = extract_features(network, images.pixels, context.device)
    labels = images.labels.unique()
    means = torch.stack([features[images.labels == label].mean(0) for label in labels])
    network.head.weight[labels, 0] = F.normalize(means - means.mean(0)).to(network.head.weight)


@torch.no_grad()
def get_trunk_tokens(state: State, task: Task) -> Images:
    """A feed: the task's images, with the trunk's tokens as their pixels if those fit in memory."""
    network = state.networks[TRAINING_NETWORK]
    assert isinstance(network, AdapterTrainingNetwork)
    device = Device.resolve(str(network.head.weight.device), network.precision)
    tokens = None
    start = 0
    for batch in iterate_batches(
        lambda base, images: base.compute_tokens(images, network.start_block),
        network.base,
        task.data.pixels,
        device,
    ):
        if tokens is None:
            if len(task.data) * batch[0].numel() * _TOKEN_DTYPE.itemsize > MAX_TOKEN_BYTES:
                break
            tokens = batch.new_empty(len(task.data), *batch.shape[1:], dtype=_TOKEN_DTYPE)
        tokens[start : start + len(batch)] = batch
        start += len(batch)
    return task.data if tokens is None else replace(task.data, pixels=tokens)


def compute_task_cross_entropy(
    output: ExitOutput, teacher: ExitOutput | None, batch: Batch
) -> Tensor:
    """Cross-entropy with label smoothing, over only the classes that the task has images of."""
    is_present = batch.prior > 0
    targets = batch.targets.lerp(is_present / is_present.sum(), _LABEL_SMOOTHING)
    return F.cross_entropy(output.logits.masked_fill(~is_present, MASKED_LOGIT), targets)
