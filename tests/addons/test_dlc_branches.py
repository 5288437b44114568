"""DLC's branches share what precedes the first adapter, and run in chunks of bounded size."""

import copy

import pytest
import torch
from timm.models import convnext, resnet, vision_transformer
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from torchvision.models import resnet as torchvision_resnet

from everlearn.addons.dlc.network import AdapterLayout, DLCNetwork
from everlearn.nn.backbones.base import Backbone
from everlearn.nn.backbones.blocks import ConvBlock, ResNetBlock
from everlearn.nn.fusion import fuse_frozen_layers
from everlearn.nn.lora import find_target_modules
from everlearn.nn.network import BackboneNetwork
from everlearn.nn.pointwise_tail import has_pointwise_tail

PIXELS = torch.randint(256, (5, 4, 4, 3), dtype=torch.uint8, generator=torch.Generator())
TASK_COUNT = 3


class TokenBackbone(Backbone):
    def pool(self, x):
        return x.mean(1)


class GatedBlock(nn.Module):
    """An unknown block, which multiplies its layer's output by its input."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(16, 16, 1)

    def forward(self, x):
        return x * self.conv(x).sigmoid()


def create_torchvision_resnet():
    model = torchvision_resnet.ResNet(torchvision_resnet.BasicBlock, [1, 1, 1, 1])
    model.conv1 = nn.Conv2d(16, 64, 1)
    model.layer2 = model.layer3 = model.layer4 = model.fc = nn.Identity()
    return model


def create_network(last_block, target_count=1):
    """Return a DLC network with random adapters and normalization, whose blocks end as given."""
    if isinstance(last_block, vision_transformer.Block):
        backbone = TokenBackbone({}, [ConvBlock(3, 4), nn.Flatten(2), last_block])
    else:
        backbone = Backbone({}, [ConvBlock(3, 16), last_block])
    base = BackboneNetwork(backbone, (4, 4))
    base.add_task(2 * TASK_COUNT)
    layout = AdapterLayout(find_target_modules(backbone)[-target_count:], 2, 0.5, 4, False)
    network = DLCNetwork(base, layout, [2] * TASK_COUNT, auxiliary=False).eval()
    for name, tensor in network.state_dict().items():
        if tensor.ndim == 1 and "backbone" in name:
            tensor.uniform_(0.5, 1.5)
        elif name.endswith(".up"):
            tensor.normal_()
    return network


def compute_merged_features(network):
    """Return the features of one whole pass for each task, with its adapters in the weights."""
    features = []
    for adapters in network.plugins:
        base = copy.deepcopy(network.base)
        for adapter, path in zip(adapters, network.layout.hosts, strict=True):
            layer = base.backbone.blocks.get_submodule(path)
            weight = layer.weight + adapter.scale * torch.tensordot(adapter.up, adapter.down, 1)
            del layer.weight
            layer.weight = weight
        features.append(base.forward_last_exit(PIXELS).features)
    return torch.cat(features, 1)


def count_flops_by_operator(network):
    with FlopCounterMode(display=False) as counter:
        network.forward_last_exit(PIXELS)
    return counter.get_flop_counts()["Global"]


FOREIGN_BLOCKS = {
    "convnext": lambda: convnext.ConvNeXtBlock(16),
    "convnext-v2": lambda: convnext.ConvNeXtBlock(16, use_grn=True, conv_mlp=True),
    "basic": lambda: resnet.BasicBlock(16, 16),
    "bottleneck": lambda: resnet.Bottleneck(16, 4),
    "transformer": lambda: vision_transformer.Block(16, 2),
    "torchvision-resnet": create_torchvision_resnet,
    "torchvision-bottleneck": lambda: torchvision_resnet.Bottleneck(16, 4),
    "sequential": lambda: nn.Sequential(nn.Conv2d(16, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 1)),
}
BUILT_IN_BLOCKS = {
    "conv": lambda: ConvBlock(16, 8, kernel=1),
    "residual-conv": lambda: ConvBlock(16, 16, residual=True),
    "pooled-conv": lambda: ConvBlock(16, 8, pool=True),
    "resnet": lambda: ResNetBlock(16, 16),
    "strided-resnet": lambda: ResNetBlock(16, 32, stride=2, project=True),
}
ALL_BLOCKS = FOREIGN_BLOCKS | BUILT_IN_BLOCKS | {"unknown": GatedBlock}


@pytest.mark.parametrize("target_count", [1, 2])
@pytest.mark.parametrize("name", ALL_BLOCKS)
def test_features_and_gradients_equal_those_of_merged_weights(name, target_count):
    network = create_network(ALL_BLOCKS[name](), target_count)
    network.plugins[-1].train()
    parameters = list(network.plugins[-1].parameters())
    features = compute_merged_features(network)
    expected = (features, torch.autograd.grad(features.square().mean(), parameters))
    for candidate in (network, fuse_frozen_layers(network, torch.float32)):
        features = candidate.forward_last_exit(PIXELS).features
        actual = (features, torch.autograd.grad(features.square().mean(), parameters))
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", FOREIGN_BLOCKS | BUILT_IN_BLOCKS)
@torch.no_grad()
def test_the_backbone_runs_once_for_all_branches(name):
    network = create_network(ALL_BLOCKS[name]())
    target = network.backbone.blocks.get_submodule(network.layout.hosts[0])
    batch_sizes = []
    target.register_forward_hook(lambda _, inputs, output: batch_sizes.append(len(output)))
    network.forward_last_exit(PIXELS)
    assert batch_sizes == [len(PIXELS)]


@pytest.mark.parametrize("name", ["conv", "resnet"])
def test_frozen_and_trained_branches_share_the_last_block(name):
    network = create_network(ALL_BLOCKS[name]())
    assert has_pointwise_tail(network.backbone, network.layout.hosts)
    expected = count_flops_by_operator(network)
    network.plugins[-1].train()
    assert count_flops_by_operator(network) == expected


@pytest.mark.parametrize(("task_count", "expected"), [(1, 1), (4, 1), (5, 2), (20, 8)])
def test_the_batch_size_decreases_as_the_features_widen(task_count, expected):
    network = create_network(ALL_BLOCKS["resnet"]())
    widened = DLCNetwork(network.base, network.layout, [1] * task_count, auxiliary=False)
    assert widened.batch_size_divisor == expected


@pytest.mark.parametrize(
    ("name", "limit"),
    [
        ("resnet", "everlearn.nn.pointwise_tail._MAX_CHUNK_ELEMENTS"),
        ("basic", "everlearn.nn.lora._MAX_STACKED_ELEMENTS"),
    ],
)
@torch.no_grad()
def test_branches_run_in_bounded_chunks_with_the_same_logits(name, limit, monkeypatch):
    network = create_network(ALL_BLOCKS[name]())
    expected = network(PIXELS)[-1].logits
    element_counts = []
    baddbmm = torch.baddbmm

    def record_element_count(*args):
        output = baddbmm(*args)
        element_counts.append(output.numel())
        return output

    row_elements = TASK_COUNT * 16 * 4 * 4
    monkeypatch.setattr(torch, "baddbmm", record_element_count)
    monkeypatch.setattr(limit, 2 * row_elements)
    torch.testing.assert_close(network(PIXELS)[-1].logits, expected)
    assert element_counts == [2 * row_elements, 2 * row_elements, row_elements]
