"""Shapes, sizes and costs against the published figures."""

import functools
import json

import pytest
import torch
from helpers import make_images, make_learner, train_tasks

from everlearn import UserError, register, registry
from everlearn.addons.dlc.network import AdapterLayout, DLCNetwork
from everlearn.nn.backbones.factory import create_backbone
from everlearn.nn.cost import count_macs, count_parameters
from everlearn.nn.fusion import fuse_frozen_layers
from everlearn.nn.heads import Head, NearestMeanHead, PublishedExit
from everlearn.nn.lora import find_target_modules
from everlearn.nn.network import BackboneNetwork, ExitSpec


def create_network_with_exits(backbone, side, pooling="published", task_sizes=(100,)):
    network = BackboneNetwork(create_backbone(backbone), (side, side))
    for block, weight in network.backbone.exit_weights.items():
        network.add_exit(ExitSpec(block, pooling, 0.01, weight))
    for class_count in task_sizes:
        network.add_task(class_count)
    return network


@pytest.mark.parametrize(
    ("backbone", "parameters", "last_blocks", "in_last_stage"),
    [
        ("resnet32", 463_504, 5, 351_488),
        ("resnet32-projected", 466_256, 5, 353_664),
        ("resnet18", 11_168_832, 2, 8_393_728),
        ("resnet18-64px", 11_168_832, 2, 8_393_728),
        ("resnet18-224px", 11_176_512, 2, 8_393_728),
    ],
)
def test_backbone_sizes(backbone, parameters, last_blocks, in_last_stage):
    blocks = BackboneNetwork(create_backbone(backbone), (32, 32)).backbone.blocks
    assert count_parameters(blocks) == parameters
    assert count_parameters(blocks[-last_blocks:]) == in_last_stage


@pytest.mark.parametrize(
    ("backbone", "parameters", "widths"),
    [
        # The authors' VGG has 5,504 more parameters: convolution biases that BatchNorm cancels.
        ("vgg19-32px", 38_912_448, [4096, 2048, 4096, 1024, 2048, 512, 512, 512, 4096, 4096, 4096]),
        ("wrn16-2", 690_384, [8192, 8192, 4096, 4096, 2048, 128]),
    ],
)
def test_vgg_and_wide_resnet_exits(backbone, parameters, widths):
    network = create_network_with_exits(backbone, 32).eval()
    assert count_parameters(network.backbone) == parameters
    assert [head.in_features for head in network.get_heads()] == widths
    crops = torch.randint(256, (2, 24, 24, 3)).float()
    with torch.no_grad():
        features = network.forward_last_exit(crops).features
        fused = fuse_frozen_layers(network, torch.float32)
        torch.testing.assert_close(
            fused.forward_last_exit(crops).features, features, atol=1e-4, rtol=1e-4
        )


def test_resnet32_exits():
    network = create_network_with_exits("resnet32", 32)
    expected_widths = [4096, 4096, 2048, 2048, 1024, 1024, 64]
    assert [head.in_features for head in network.get_heads()] == expected_widths
    assert count_parameters(network.early) - 6 == 1_434_200
    macs = count_macs(network, network.size)
    # The published count has two 1x1 shortcuts, which this ResNet-32 pads instead.
    assert macs.direct == 69_130_496 - 2 * 131_072
    published = [0.217, 0.360, 0.484, 0.623, 0.746, 0.884, 1.021]
    assert [cost / macs.direct for cost in macs.by_exit] == pytest.approx(published, abs=0.002)


def test_resnet18_exits():
    network = create_network_with_exits("resnet18-224px", 224)
    expected_widths = [50176, 50176, 25088, 25088, 12544, 12544, 8192, 512]
    assert [head.in_features for head in network.get_heads()] == expected_widths
    assert count_parameters(network.early) - 7 == 18_381_500
    assert network.get_loss_weights(0, 1) == pytest.approx(
        [0.2, 0.3, 0.4, 0.55, 0.65, 0.75, 0.9, 1]
    )
    macs = count_macs(network, network.size)
    assert macs.direct == 1_813_612_544
    published = [0.195, 0.326, 0.426, 0.555, 0.655, 0.783, 0.883, 1.010]
    assert [cost / macs.direct for cost in macs.by_exit] == pytest.approx(published, abs=0.0005)


@pytest.mark.parametrize(
    ("backbone", "side", "parameters"),
    [("resnet32", 32, 359_000), ("resnet18-224px", 224, 2_253_500)],
)
def test_exits_pooled_to_4x4(backbone, side, parameters):
    network = create_network_with_exits(backbone, side, "published-4x4")
    assert sum(count_parameters(classifier.head) for classifier in network.early) == parameters


def test_ten_classes_add_the_published_exit_parameters():
    assert (
        count_parameters(create_network_with_exits("resnet32", 32, task_sizes=[10, 10]).early)
        == 2 * 143_426
    )


@torch.no_grad()
def test_each_task_blends_its_own_pooling():
    classifier = PublishedExit(1, (1, 1))
    classifier.add_classes(1)
    classifier.add_classes(1)
    classifier.blends.copy_(torch.tensor([0.25, 1]))
    classifier.head.weight.fill_(1)
    assert classifier(torch.tensor([[[[1.0, 2], [3, 6]]]])).logits.tolist() == [[3.75, 6]]


def test_a_published_exit_has_the_same_logits_and_gradients_in_both_modes():
    classifier = PublishedExit(3, (2, 2))
    classifier.add_classes(2)
    classifier.add_classes(3)
    torch.nn.init.normal_(classifier.head.bias)
    x = torch.randn(4, 3, 4, 4)
    results = []
    for training in (True, False):
        logits = classifier.train(training)(x).logits
        results.append(
            [logits, *torch.autograd.grad(logits.square().sum(), [*classifier.parameters()])]
        )
    torch.testing.assert_close(*results)


def test_nearest_mean_heads_normalize_features_and_are_rebuilt_from_the_config():
    network = create_network_with_exits("mini", 16, task_sizes=[2, 1])
    network.use_nearest_means()
    rebuilt = BackboneNetwork.from_config(json.loads(json.dumps(network.to_config({}))), {}).eval()
    rebuilt.load_state_dict(network.state_dict())
    for head, output in zip(rebuilt.get_heads(), rebuilt(torch.rand(2, 16, 16, 3)), strict=True):
        assert isinstance(head, NearestMeanHead)
        expected = torch.nn.functional.normalize(output.features) @ head.weight.T
        torch.testing.assert_close(output.logits, expected)


def test_progressive_weights():
    network = create_network_with_exits("resnet32", 32)
    assert sum(network.get_loss_weights(0, 200)) == pytest.approx(1.06)
    assert sum(network.get_loss_weights(199, 200)) == pytest.approx(4.15)
    halfway = network.get_loss_weights(100, 200)
    assert [halfway[0], halfway[5], halfway[6]] == pytest.approx([0.080352, 0.457236, 1], abs=1e-6)
    assert network.get_loss_weights(0, 1) == pytest.approx([0.15, 0.3, 0.45, 0.6, 0.75, 0.9, 1])


def test_a_growing_head_keeps_its_old_rows():
    head = Head(12, 2)
    head.bias.data += 1
    old_weight = head.weight.clone()
    head.add_classes(50)
    assert torch.equal(head.weight[:2], old_weight)
    assert head.bias.tolist() == [1, 1] + [0] * 50
    assert 0.45 < head.weight[2:].abs().max() <= 0.5


def test_a_timm_backbone_trains_and_reloads(tmp_path):
    settings = {"backbone": "test_resnet", "epochs": 6}
    learner = train_tasks(make_learner("balanced", ["dlc"], settings, tmp_path), ["ab", "cd"])
    images = make_images("abcd", 10, seed=1)
    assert learner.evaluate(images).accuracy >= 75
    loaded = make_learner("balanced", ["dlc"], settings, tmp_path)
    assert torch.equal(loaded.predict(images.pixels).logits, learner.predict(images.pixels).logits)


def test_requested_block_outputs_a_neck_and_custom_heads_are_rebuilt_from_the_config(monkeypatch):
    monkeypatch.setitem(registry.REGISTRY, "heads", dict(registry.REGISTRY["heads"]))

    @register("heads", "scaled")
    class ScaledHead(Head):
        def __init__(self, in_features, class_count=0, scale=1):
            super().__init__(in_features, class_count)
            self.scale = scale

        def to_config(self):
            return {"scale": self.scale}

        def forward(self, features, rows=slice(None)):
            return self.scale * super().forward(features, rows)

    @register("heads", "projection")
    class Projection(torch.nn.Linear):
        def __init__(self, in_features):
            super().__init__(in_features, 5)

    network = create_network_with_exits("mini", 16, "pooled", task_sizes=[3]).eval()
    with pytest.raises(UserError, match="must subclass"):
        network.replace_heads(torch.nn.Linear)
    network.replace_heads(functools.partial(ScaledHead, scale=4))
    network.set_neck(Projection(network.width))
    network.output_blocks = [0, -1]
    rebuilt = BackboneNetwork.from_config(json.loads(json.dumps(network.to_config({}))), {}).eval()
    rebuilt.load_state_dict(network.state_dict())

    pixels = 255 * torch.rand(2, 16, 16, 3)
    outputs = rebuilt(pixels)
    for actual, expected in zip(outputs, network.forward_all_exits(pixels), strict=True):
        assert torch.equal(actual.logits, expected.logits)
    first_map, *_, last_map, _ = network.backbone.forward_intermediates(
        network.normalize_images(pixels)
    )
    torch.testing.assert_close(outputs[-1].block_outputs, [first_map, last_map])
    assert outputs[-1].features.shape == (2, 5)


@pytest.mark.parametrize(
    ("backbone", "addons", "message"),
    [
        ("xcit_nano_12_p16_224", ["exits"], "no intermediate blocks"),
        ("vit_tiny_patch16_224", [], "cannot take 16x16"),
        ("resnet23", [], "Did you mean resnet"),
    ],
)
def test_an_unsuitable_backbone_is_refused_before_training(backbone, addons, message):
    with pytest.raises(UserError, match=message):
        make_learner("balanced", addons, {"backbone": backbone}).rehearse(make_images("ab"))


def randomize_batch_norms(network):
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            for tensor in (module.weight, module.bias, module.running_mean):
                tensor.data.normal_(0, 0.5)
            module.running_var.uniform_(0.5, 2)
    return network.eval()


@pytest.mark.parametrize("backbone", ["mini", "resnet32", "resnet18-64px", "test_convnext"])
@pytest.mark.parametrize("target_count", [0, 1, 3])
def test_a_fused_network_gives_equal_logits_and_leaves_the_original_unchanged(
    backbone, target_count
):
    base = BackboneNetwork(create_backbone(backbone), (32, 32))
    base.add_task(4)
    targets = find_target_modules(base.backbone)[::-1][:target_count][::-1]
    network = randomize_batch_norms(
        DLCNetwork(base, AdapterLayout(targets, 2, 1, 4, True), [2, 2], False)
    )
    for weight in (*network.plugins.parameters(), network.head.weight):
        weight.data.normal_(0, 0.2)
    pixels = torch.randint(256, (3, 32, 32, 3))
    expected = network.forward_last_exit(pixels).logits
    fused = fuse_frozen_layers(network, torch.float32)
    torch.testing.assert_close(
        fused.forward_last_exit(pixels).logits, expected, rtol=1e-3, atol=1e-3
    )
    assert torch.equal(network.forward_last_exit(pixels).logits, expected)


def test_fusion_shares_the_trainable_parameters():
    network = BackboneNetwork(create_backbone("mini"), (16, 16)).eval()
    network.backbone.blocks[1:].train()
    fused = fuse_frozen_layers(network, torch.bfloat16).backbone.blocks
    assert isinstance(fused[0].norm, torch.nn.Identity)
    assert fused[0].conv.weight.dtype == torch.bfloat16
    assert {*fused[1:].parameters()} == {*network.backbone.blocks[1:].parameters()}
