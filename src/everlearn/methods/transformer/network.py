"""The base class of the prompt and adapter methods' networks."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from everlearn import ModelFormatError
from everlearn.methods.transformer.method import TransformerMethod
from everlearn.nn import (
    AdaptedBlock,
    BackboneNetwork,
    BackboneNetworkConfig,
    BottleneckAdapter,
    ExitOutput,
    Head,
    Network,
)
from everlearn.nn.backbones.transformer import TransformerBackbone


class TransformerConfig[Options: TransformerMethod](BackboneNetworkConfig):
    """The schema of a stored `TransformerNetwork`."""

    options: Options
    has_temporary_modules: bool


class TransformerNetwork[Options: TransformerMethod](BackboneNetwork):
    """A frozen ViT with one exit. `add_task` creates each task's modules, also on loading.

    Prompts and adapters are outside `backbone`, so that all versions share its stored file.

    Args:
        backbone: The ViT.
        size: The height and width of the images.
        options: The method, whose settings determine the modules' shapes.

    Attributes:
        temporary: Modules that exist only while a task trains.
    """

    backbone: TransformerBackbone
    config_schema: ClassVar[type[TransformerConfig[Any]]]

    def __init__(
        self, backbone: TransformerBackbone, size: tuple[int, int], options: Options
    ) -> None:
        super().__init__(backbone, size)
        self.options = options
        self.temporary = nn.ModuleDict()

    @abstractmethod
    def compute_features(self, tokens: Tensor) -> Tensor:
        """Return the head's input at inference, for the result `tokens` of `embed_images`."""

    def embed_images(self, images: Tensor) -> Tensor:
        """Return the first block's input for `images`, which all passes share."""
        return self.backbone.embed_images(self.normalize_images(images))

    def forward_segment(self, exit_index: int, x: Tensor, stop: int | None = None) -> Tensor:
        return self.compute_features(self.embed_images(x))

    def forward_head(self, exit_index: int, x: Tensor) -> ExitOutput:
        return self.classify_features(x)

    def create_adapters(self, bottleneck_width: int) -> nn.ModuleList:
        """Return an adapter for each block. They do not change the features until they train."""
        width = self.backbone.embedding_width
        blocks = self.backbone.transformer_blocks
        return nn.ModuleList(BottleneckAdapter(width, bottleneck_width) for _ in blocks)

    def forward_adapted(self, tokens: Tensor, adapters: Any) -> Tensor:
        """Return the features of one pass over `tokens`, with a result of `create_adapters`."""
        for block, adapter in zip(self.backbone.transformer_blocks, adapters, strict=True):
            tokens = AdaptedBlock(block, adapter)(tokens)
        return self.backbone.pool(self.backbone.whole.norm(tokens))

    def to_config(self, names: Mapping[Network, str]) -> dict[str, Any]:
        return self._create_plain_config() | {
            "options": self.options.model_dump(),
            "has_temporary_modules": bool(self.temporary),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], networks: Mapping[str, Network]) -> Self:
        parsed = cls.config_schema.model_validate(config)
        backbone = BackboneNetwork.from_config(config, networks).backbone
        if not isinstance(backbone, TransformerBackbone):
            raise ModelFormatError(f"the backbone of a {cls.__name__} is not a ViT")
        network = cls(backbone, parsed.size, parsed.options)
        with torch.no_grad():
            for class_count in parsed.task_sizes:
                network.add_task(class_count)
        if not parsed.has_temporary_modules:
            network.temporary.clear()
        return network


def compute_cosines(rows: Tensor, other_rows: Tensor) -> Tensor:
    """Return the float32 cosines (N, M) between `rows` (N, width) and `other_rows` (M, width)."""
    with torch.autocast(rows.device.type, enabled=False):
        return F.linear(F.normalize(rows.float()), F.normalize(other_rows.float()))


@torch.no_grad()
def initialize_rows(head: Head, start: int) -> None:
    """Initialize the weights of the classes from `start` on as `nn.Linear` does."""
    bound = 1 / math.sqrt(head.in_features)
    head.weight[start:].uniform_(-bound, bound)
