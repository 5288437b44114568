"""A user's trained classifier: the architecture, head and class names in its checkpoint."""

import argparse
import json
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor

from everlearn.errors import UserError
from everlearn.nn.backbones.base import Backbone
from everlearn.nn.backbones.factory import create_backbone
from everlearn.nn.backbones.timm_loader import create_model
from everlearn.nn.backbones.torchvision_backbone import (
    TORCHVISION_SCHEME,
    create_torchvision_model,
    list_torchvision_names,
)
from everlearn.nn.backbones.weights import (
    StateDict,
    WeightsMismatchError,
    extract_state_dict,
    find_classifier_layers,
    find_mismatch,
    has_native_keys,
    read_checkpoint,
)

_ARGUMENT_KEYS = ("args", "hyper_parameters", "config")  # training scripts' options
_ARCHITECTURE_KEYS = ("model", "model_name", "arch", "architecture", "backbone")
# The networks that are recognized by their tensors' names and shapes, in the order of the search.
_COMMON_TIMM_NAMES = (
    *("resnet18", "resnet34", "resnet50", "resnet101", "resnet152", "resnext50_32x4d"),
    *("wide_resnet50_2", "densenet121", "convnext_tiny", "convnext_small", "convnext_base"),
    *("efficientnet_b0", "efficientnet_b1", "efficientnet_b2", "efficientnet_b3"),
    *("mobilenetv2_100", "mobilenetv3_small_100", "mobilenetv3_large_100"),
    *("vit_tiny_patch16_224", "vit_small_patch16_224", "vit_base_patch16_224"),
)
_COMMON_TORCHVISION_NAMES = (
    *("mobilenet_v2", "mobilenet_v3_small", "mobilenet_v3_large", "shufflenet_v2_x1_0"),
    *("efficientnet_b0", "efficientnet_b1", "efficientnet_b2", "efficientnet_b3"),
    *("efficientnet_v2_s", "convnext_tiny", "vit_b_16", "swin_t", "vgg16"),
)


@dataclass(frozen=True, eq=False)
class TrainedClassifier:
    """What a checkpoint holds.

    Attributes:
        backbone_name: A value of the setting `backbone` that loads the checkpoint's weights.
        weight: The head's weight (class, width).
        bias: The head's bias, if it has one.
        metadata: The checkpoint's entries, and those of its arguments and its config.json.
    """

    backbone_name: str
    weight: Tensor
    bias: Tensor | None
    metadata: Sequence[Mapping[Any, Any]]


def read_classifier(path: Path, backbone_name: str | None) -> TrainedClassifier:
    """Read the checkpoint file `path`, without running code from it.

    Args:
        path: A safetensors file or a PyTorch checkpoint.
        backbone_name: Its architecture in timm or torchvision. None identifies it.
    """
    checkpoint = read_checkpoint(path)
    state_dict = extract_state_dict(checkpoint)
    if not state_dict:
        raise UserError(f"{path} holds no tensors. Give a file with a model's state dict.")
    metadata = _collect_metadata(checkpoint, path)
    if backbone_name:
        name, backbone = _load_named_backbone(backbone_name, path, state_dict)
    else:
        name, backbone = _identify_backbone(path, state_dict, metadata)
    weight, bias = _extract_head(backbone, state_dict, path)
    return TrainedClassifier(name, weight, bias, metadata)


def _collect_metadata(checkpoint: Mapping[Any, Any], path: Path) -> list[Mapping[Any, Any]]:
    entries = [checkpoint.get(key) for key in _ARGUMENT_KEYS]
    entries = [vars(entry) if isinstance(entry, argparse.Namespace) else entry for entry in entries]
    metadata = [checkpoint, *(entry for entry in entries if isinstance(entry, Mapping))]
    with suppress(OSError, ValueError):  # loading the backbone reports an invalid config.json
        config = json.loads(path.with_name("config.json").read_bytes())
        if isinstance(config, dict) and "architecture" in config:
            metadata.append(config)
    return metadata


def _load_named_backbone(name: str, path: Path, state_dict: StateDict) -> tuple[str, Backbone]:
    """Load timm's network `name`, or else torchvision's, whose tensors may have other names."""
    if name not in list_torchvision_names():
        return name, _load_backbone(name, path, state_dict)
    if timm.is_model(name):
        with suppress(WeightsMismatchError):
            return name, _load_backbone(name, path, state_dict)
    return TORCHVISION_SCHEME + name, _load_backbone(TORCHVISION_SCHEME + name, path, state_dict)


def _load_backbone(name: str, path: Path, state_dict: StateDict) -> Backbone:
    backbone = create_backbone(name, pretrained=True, weights=str(path))
    if backbone.whole is None:
        raise UserError(f"The backbone {name} is a plugin. Give a timm or torchvision name.")
    # Where timm has renamed tensors, those of the head cannot be told from the others.
    if not has_native_keys(backbone.whole.state_dict(), state_dict):
        raise WeightsMismatchError(path, name, "its tensors do not have timm's names")
    return backbone


def _identify_backbone(
    path: Path, state_dict: StateDict, metadata: Sequence[Mapping[Any, Any]]
) -> tuple[str, Backbone]:
    declared = [entries.get(key) for entries in metadata for key in _ARCHITECTURE_KEYS]
    for name in (*declared, path.stem, path.parent.name):
        if isinstance(name, str) and (timm.is_model(name) or name in list_torchvision_names()):
            with suppress(WeightsMismatchError):
                return _load_named_backbone(name, path, state_dict)
    for name, expected, classifiers in _iterate_common_networks():
        if find_mismatch(expected, state_dict, classifiers) is None:
            warnings.warn(
                f"{path} does not name its network. Its tensors fit {name}, whose preprocessing "
                "is used. If it is a variant with the same tensors, give --backbone.",
                stacklevel=1,
            )
            return name, _load_backbone(name, path, state_dict)
    raise UserError(
        f"{path} does not name its network, and its tensors fit none of the common ones. "
        "Give --backbone with the timm or torchvision name that it was created from."
    )


def _iterate_common_networks() -> Iterator[tuple[str, StateDict, list[str]]]:
    """Yield each network's name, its state dict without data, and its classifier's path."""
    for name in _COMMON_TIMM_NAMES:
        with torch.device("meta"):
            model = create_model({"timm": name})
        yield name, model.state_dict(), []
    for name in _COMMON_TORCHVISION_NAMES:
        with torch.device("meta"):
            model, classifier = create_torchvision_model(name)
        yield TORCHVISION_SCHEME + name, model.state_dict(), [classifier]


def _extract_head(
    backbone: Backbone, state_dict: StateDict, path: Path
) -> tuple[Tensor, Tensor | None]:
    """Return the weight and the bias of the one linear layer that follows `backbone`."""
    layers = find_classifier_layers(backbone.whole.state_dict(), state_dict)
    if not layers:
        raise UserError(
            f"{path} holds a backbone without a head, so it has no classes to import. Start from "
            "it with everlearn learn --backbone NAME --weights FILE."
        )
    _, width = backbone.infer_shapes(tuple(backbone.spec["size"]))
    tensors, *others = layers.values()
    weight = tensors.get("weight", torch.empty(0))
    if others or weight.ndim < 2 or weight.flatten(1).shape[1] != width:
        raise UserError(
            f"The head in {path} ({', '.join(layers)}) is not one linear layer on the backbone's "
            f"{width} features, and a state dict does not say how to run it. Write its predictions "
            "to a label file, and give that to everlearn learn --labels, with --weights FILE."
        )
    if len(weight) < 2:
        raise UserError(
            f"The head in {path} has one output, as a sigmoid classifier or a regressor has. Write "
            "its predictions to a label file, and give that to everlearn learn --labels."
        )
    bias = tensors.get("bias")
    return weight.flatten(1).float(), None if bias is None else bias.float()
