"""The network that `analytic` trains, with label augmentation by rotation."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor, nn

from everlearn.nn.backbones.base import Spec
from everlearn.nn.heads import ExitOutput, Head
from everlearn.nn.network import BackboneNetwork, Network

_ROTATION_COUNT = 2  # sideways and upside down; a flip turns one quarter turn into the other


def rotate_rows(images: Tensor) -> tuple[Tensor, Tensor]:
    """Turn a quarter of `images` (N, height, width, 3) sideways, and a quarter upside down.

    Returns:
        The images, and each one's label: 0 for upright, 1 for sideways and 2 for upside down.
        Images that are not square are never turned sideways.
    """
    count, height, width, _ = images.shape
    inverted_count = count // 4
    sideways_count = inverted_count if height == width else 0
    sizes = [count - sideways_count - inverted_count, sideways_count, inverted_count]
    upright, sideways, inverted = images.split(sizes)
    sideways = sideways.transpose(1, 2).reshape(sideways.shape)
    labels = [torch.full((size,), label, device=images.device) for label, size in enumerate(sizes)]
    return torch.cat([upright, sideways, inverted.flip(1)]), torch.cat(labels)


class RotatingNetwork(Network):
    """The last exit of `base`, with a second head for the rotations of its classes.

    Args:
        base: The network "main". It is shared, not copied.
    """

    def __init__(self, base: BackboneNetwork) -> None:
        super().__init__()
        self.base = base
        self.task_sizes = base.task_sizes
        self.working_size = base.working_size
        self.rotation_head = Head(base.width, _ROTATION_COUNT * base.head.class_count)

    @property
    def exit_count(self) -> int:
        return self.base.exit_count

    def forward_segment(self, exit_index: int, x: Tensor) -> Tensor:
        return self.base.forward_segment(exit_index, x)

    def forward_head(self, exit_index: int, x: Tensor) -> ExitOutput:
        return self.base.forward_head(exit_index, x)

    def forward(self, x: Tensor) -> list[ExitOutput]:
        """Apply `rotate_rows`. `extra` has its labels, "rotations", and the "rotated_logits"."""
        x, rotations = rotate_rows(x)
        output = self.forward_last_exit(x)
        extra = {"rotations": rotations, "rotated_logits": self.rotation_head(output.features)}
        return [replace(output, extra=extra)]

    def get_heads(self) -> list[Head]:
        return []

    def get_trainable_modules(self, locked: float) -> list[nn.Module]:
        """Return the heads of `forward`, and the blocks after the first fraction `locked`."""
        backbone = self.base.backbone
        frozen_count = backbone.count_frozen_blocks(locked)
        blocks = backbone.blocks[frozen_count:] if frozen_count else backbone
        return [blocks, self.base.head, self.rotation_head]

    def to_config(self, names: Mapping[Network, str]) -> Spec:
        return {}

    @classmethod
    def from_config(cls, config: Spec, networks: Mapping[str, Network]) -> Self:
        """Return the network on "main" of `networks`, with a random second head."""
        base = networks["main"]
        assert isinstance(base, BackboneNetwork)
        return cls(base)
