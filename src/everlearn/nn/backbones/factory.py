"""Creating a backbone from its name, and rebuilding one from its spec."""

from pathlib import Path
from typing import Any

import torch

from everlearn import registry
from everlearn.errors import UserError
from everlearn.nn.backbones.base import Backbone, Spec
from everlearn.nn.backbones.blocks import BLOCKS
from everlearn.nn.backbones.layouts import LAYOUTS
from everlearn.nn.backbones.local_files import find_weights_file, parse_local_path
from everlearn.nn.backbones.plugin_backbone import create_blocks, create_plugin_backbone
from everlearn.nn.backbones.timm_backbone import TimmBackbone, infer_layout
from everlearn.nn.backbones.torchvision_backbone import (
    TORCHVISION_SCHEME,
    build_torchvision_backbone,
    load_torchvision_backbone,
)
from everlearn.nn.backbones.transformer import TransformerBackbone
from everlearn.nn.backbones.user_module import is_module_name, restore_provided_backbone


def build_backbone(spec: Spec) -> Backbone:
    """Return a backbone of the architecture `spec`, whose weights are yet to be loaded.

    A saved model stores its spec, so it does not depend on what a backbone's name means today.

    Args:
        spec: The attribute `spec` of a backbone.
    """
    if "module" in spec:
        return restore_provided_backbone(spec)
    if "timm" in spec:
        from everlearn.nn.backbones.timm_loader import create_model  # importing timm takes seconds

        return _wrap_timm_model(spec, create_model(spec))
    if "torchvision" in spec:
        return build_torchvision_backbone(spec)
    if "registered" in spec:
        name = spec["registered"]
        return Backbone(spec, create_blocks(name, registry.load_component("backbones", name)))
    blocks = []
    in_channels = 3
    for kind, options in spec["blocks"]:
        blocks.append(BLOCKS[kind](in_channels, **options))
        in_channels = options["width"]
    return Backbone(spec, blocks)


def create_backbone(name: str, pretrained: bool = False, weights: str | None = None) -> Backbone:
    """Return a new backbone.

    Args:
        name: A built-in, registered or timm name. With `pretrained`, also `hf-hub:REPOSITORY`,
            `torchvision:NAME`, a directory or a weights file.
        pretrained: Whether to load pretrained weights and to use their preprocessing.
        weights: A local file that replaces the weights of `name`.
    """
    if is_module_name(name):
        raise UserError(
            f"The backbone {name} identifies an nn.Module, which cannot be built from its name. "
            "Pass the module in Python, as backbone=module."
        )
    if not pretrained and (weights or _is_pretrained_name(name)):
        raise UserError(
            f"{weights or name} names pretrained weights, but this recipe trains from scratch. "
            "Give --recipe pretrained."
        )
    if name.startswith(TORCHVISION_SCHEME):
        return load_torchvision_backbone(name.removeprefix(TORCHVISION_SCHEME), weights)
    factory = registry.find_component("backbones", name)
    if factory:
        return create_plugin_backbone(name, factory, weights)
    if name not in LAYOUTS or (pretrained and name == "resnet18"):  # timm has a resnet18 too
        return _create_timm_backbone(name, pretrained, weights)
    if pretrained:
        raise UserError(
            f"The backbone {name} has no pretrained weights. Give a timm name, or train it from "
            "scratch with --method balanced --recipe fast."
        )
    return build_backbone(LAYOUTS[name]())


def find_local_weights(backbone: str, weights: str | None) -> Path | None:
    """Return the local file that the settings `backbone` and `weights` select, if one exists."""
    if weights:
        path: Path | None = Path(weights).expanduser()
    elif backbone in registry.REGISTRY["backbones"] or is_module_name(backbone):
        return None
    else:
        path = parse_local_path(backbone)
    try:
        return find_weights_file(path) if path else None
    except UserError:  # `create_backbone` reports it if the weights are needed
        return None


def _is_pretrained_name(name: str) -> bool:
    """Whether `name` has a timm tag, or is a path or a Hub repository."""
    return any(character in name for character in "./:")


def _create_timm_backbone(name: str, pretrained: bool, weights: str | None) -> Backbone:
    from everlearn.nn.backbones.timm_loader import create_model, load_pretrained_model

    if pretrained:
        model, spec = load_pretrained_model(name, weights)
    else:
        spec = {"timm": name}
        model = create_model(spec)
    channel_count, *size = model.pretrained_cfg["input_size"]
    if channel_count != 3:
        raise UserError(f"{name} does not take RGB images. Choose another backbone.")
    example_input = torch.rand(1, 3, *spec.get("size", size))
    return _wrap_timm_model(spec | infer_layout(model.eval(), example_input), model).train()


def _wrap_timm_model(spec: Spec, model: Any) -> TimmBackbone:
    from timm.models.vision_transformer import VisionTransformer

    chain = spec["chain"]
    if isinstance(model, VisionTransformer) and "blocks.0" in chain:
        return TransformerBackbone(spec, model)
    return TimmBackbone(spec, model)
