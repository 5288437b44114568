"""The schema of a stored `BackboneNetwork`. The field names are the keys in the file."""

from typing import Any, Self

from pydantic import BaseModel, NonNegativeInt, PositiveInt, model_validator

from everlearn.nn.backbones.blocks import BLOCKS
from everlearn.nn.heads import Pooling


class BackboneConfig(BaseModel):
    timm: str | None = None
    chain: list[str] | None = None
    averages: bool | None = None
    torchvision: str | None = None
    registered: str | None = None
    module: dict[str, Any] | None = None
    blocks: list[tuple[str, dict[str, Any]]] | None = None
    taps: list[tuple[NonNegativeInt, float]] = []

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if not (self.timm or self.torchvision or self.registered or self.module or self.blocks):
            raise ValueError("one of timm, torchvision, registered, module and blocks is required")
        if self.timm and (self.chain is None or (self.chain and self.averages is None)):
            raise ValueError("timm requires chain and averages")
        for block_type, options in self.blocks or ():
            if block_type not in BLOCKS or "width" not in options:
                raise ValueError(f"the block {block_type!r} is unknown or has no width")
        return self


class ExitConfig(BaseModel, extra="forbid"):
    block: NonNegativeInt
    pooling: Pooling
    first_weight: float
    last_weight: float
    detached: bool = False


class RegisteredModuleConfig(BaseModel, extra="forbid"):
    name: str
    options: dict[str, Any]


class BackboneNetworkConfig(BaseModel):
    """The `config_schema` of `BackboneNetwork`. Subclass it for a network with further options."""

    backbone: BackboneConfig
    size: tuple[PositiveInt, PositiveInt]
    taps: list[ExitConfig]
    task_sizes: list[NonNegativeInt]
    gaussian: bool
    nearest_mean: bool = False
    output_blocks: list[int] = []
    neck: RegisteredModuleConfig | None = None
    heads: list[RegisteredModuleConfig | None] = []

    @model_validator(mode="after")
    def _check_exits(self) -> Self:
        for exit_config in self.taps:
            if exit_config.block not in dict(self.backbone.taps):
                raise ValueError(f"the backbone has no exit after block {exit_config.block}")
        return self
