"""The add-on `dlc` and its network."""

import copy
import functools

import pytest
import torch
from helpers import TASKS, assert_tensors_equal, make_images, make_learner, train_tasks
from torch import nn

from everlearn import Plan, UserError
from everlearn.addons.dlc.network import AdapterLayout, DLCNetwork
from everlearn.core import Task
from everlearn.nn import DLCModel, EarlyExitModel
from everlearn.nn.backbones.factory import create_backbone
from everlearn.nn.cost import count_macs, count_parameters
from everlearn.nn.lora import LoraAdapter, MultiAdapterLayer, find_target_modules
from everlearn.nn.network import BackboneNetwork
from everlearn.nn.objectives import compute_gate_importance_loss

TEST_IMAGES = make_images("abcdef", 5, seed=1)
get_backbone = functools.cache(create_backbone)  # no test here changes a backbone's weights


def create_network(
    backbone, task_sizes, target_count=1, rank=8, gate_width=16, residual=False, side=32
):
    base = BackboneNetwork(get_backbone(backbone), (side, side))
    for class_count in task_sizes:
        base.add_task(class_count)
    targets = find_target_modules(base.backbone)[-target_count:]
    layout = AdapterLayout(targets, rank, 0.5, gate_width, residual)
    return DLCNetwork(base, layout, task_sizes, auxiliary=True).eval()


def train_two_tasks(settings):
    learner = make_learner("wa", ["dlc"], {"dlc.epochs": 2} | settings)
    for names in TASKS[:2]:
        learner.learn(make_images(names, 12))
    return learner


@pytest.fixture(scope="module")
def default_learner():
    return train_two_tasks({})


def predict_logits(learner, view="served"):
    return learner.predictor(view).predict(TEST_IMAGES.pixels).logits


def merge_adapter(adapter, layer):
    layer.weight += adapter.scale * torch.tensordot(adapter.up, adapter.down, 1)


@torch.no_grad()
def test_an_adapter_adds_its_scaled_product():
    conv = nn.Conv2d(1, 1, 1, bias=False)
    adapter = LoraAdapter(conv, rank=1, scale=2)
    conv.weight.fill_(2)
    adapter.down.fill_(3)
    adapter.up.fill_(0.5)
    layer = MultiAdapterLayer(conv, [adapter.get_factors()], shared=True)
    assert layer(torch.ones(1, 1, 1, 1)).item() == 5


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize(
    ("create_target", "input_shape"),
    [
        (lambda: nn.Conv2d(3, 5, 3, stride=2, padding=2, dilation=2), (2, 3, 9, 7)),
        (lambda: nn.Linear(6, 5), (2, 6)),
        (lambda: nn.Linear(6, 5), (2, 3, 4, 6)),
    ],
)
@torch.no_grad()
def test_an_adapter_equals_a_layer_with_merged_weights(create_target, input_shape, shared):
    target = create_target()
    x = torch.randn(input_shape)
    adapters = [LoraAdapter(target, 2, 1.5) for _ in range(3)]
    expected = []
    for adapter in adapters:
        adapter.up.normal_()
        merged = copy.deepcopy(target)
        merge_adapter(adapter, merged)
        expected.append(merged(x))
    layer = MultiAdapterLayer(target, [adapter.get_factors() for adapter in adapters], shared)
    torch.testing.assert_close(layer(x if shared else torch.cat([x] * 3)), torch.cat(expected))


@pytest.mark.parametrize(
    ("backbone", "target_count"),
    [
        ("ours", 1),
        ("ours", 3),
        ("resnet32", 1),
        ("resnet32", 11),
        ("resnet18", 4),
        ("test_convnext", 2),
    ],
)
@torch.no_grad()
def test_the_shared_pass_equals_one_full_pass_for_each_task(backbone, target_count):
    network = create_network(backbone, [2, 2, 2], target_count, residual=True)
    pixels = make_images("ab", 1, side=32).pixels
    expected_features = []
    for adapters in network.plugins:
        base = copy.deepcopy(network.base)
        for adapter, path in zip(adapters, network.layout.hosts, strict=True):
            adapter.up.normal_(std=0.3)
            merge_adapter(adapter, base.backbone.blocks.get_submodule(path))
        expected_features.append(base.forward_last_exit(pixels).features)
    assert not torch.equal(expected_features[0], expected_features[1])
    # The wide head starts at zero, so the logits are still the base's.
    expected = (torch.cat(expected_features, 1), network.base.forward_last_exit(pixels).logits)
    for training in (False, True):
        network.plugins[-1].train(training)
        output = network.forward_last_exit(pixels)
        torch.testing.assert_close((output.features, output.logits), expected, atol=1e-3, rtol=1e-3)


def test_target_modules_are_on_the_main_path_and_may_be_linear():
    expected = ["7.conv1", "7.conv2", "8.conv1", "8.conv2"]
    assert find_target_modules(get_backbone("resnet18"))[-4:] == expected
    backbone = get_backbone("test_convnext")
    assert isinstance(backbone.blocks.get_submodule(find_target_modules(backbone)[-1]), nn.Linear)


@torch.no_grad()
def test_new_adapters_give_the_plain_features_and_a_zero_gate_outputs_one_half():
    network = create_network("resnet32", [2, 2])
    pixels = make_images("ab", 2, side=32).pixels
    for parameter in network.gate.parameters():
        parameter.zero_()
    output = network.forward_last_exit(pixels)
    plain_features = network.base.forward_last_exit(pixels).features
    torch.testing.assert_close(output.features, plain_features.repeat(1, 2))
    assert (output.extra["gate"] == 0.5).all()
    assert network.compute_diagnostics(output)["gate"].tolist() == [[0.5, 0.5]] * 4
    torch.testing.assert_close(output.logits, network.head(output.features / 2))


@pytest.mark.parametrize(
    ("gate", "label", "squared", "expected"),
    [
        ([0.2, 0.4, 0.6, 0.9], 2, True, 0.0925),
        ([0.2, 0.4, 0.6, 0.9], 2, False, 0.152069),
        ([0.2, 0.4, 0.6, 0.9], 0, True, 0.2925),
        ([0.5] * 4, 3, True, 0.25),
    ],
)
def test_gate_importance_loss(gate, label, squared, expected):
    targets = torch.eye(4)[[label]]
    class_tasks = torch.tensor([0, 0, 1, 1])
    loss = compute_gate_importance_loss(torch.tensor([gate]), targets, class_tasks, 2, squared)
    assert loss.item() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("backbone", "task_sizes", "weights", "with_biases_and_auxiliary", "wide_head"),
    [
        ("resnet32", [5] * 20, 143_360, 145_046, 128_100),
        ("resnet32", [10] * 10, 71_680, 73_051, 64_100),
        ("resnet32", [50] + [10] * 5, 43_008, 44_123, 38_500),
        ("resnet18", [40] * 5, 430_080, 453_677, 512_200),
        ("resnet18", [50] + [10] * 5, 516_096, 524_815, 307_300),
    ],
)
def test_parameter_counts(backbone, task_sizes, weights, with_biases_and_auxiliary, wide_head):
    rank, gate_width = (8, 16) if backbone == "resnet32" else (16, 4)
    network = create_network(backbone, task_sizes, rank=rank, gate_width=gate_width)
    gate_weights = network.gate[0].weight.numel() + network.gate[2].weight.numel()
    assert count_parameters(network.plugins) + gate_weights == weights
    added_modules = nn.ModuleList([network.plugins, network.gate, network.auxiliary])
    assert count_parameters(added_modules) == with_biases_and_auxiliary
    assert count_parameters(network.head) == wide_head


def test_total_parameter_count_of_the_published_cifar_model():
    network = create_network("resnet32", [10] * 10)
    network.auxiliary = None
    assert count_parameters(network) == 606_440


@pytest.mark.parametrize(
    ("backbone", "side", "rank", "task_count", "expected_percent"),
    [
        ("resnet32", 32, 8, 10, 4.8),
        ("resnet32", 32, 8, 20, 9.5),
        ("resnet18-224px", 224, 16, 20, 4.4),
    ],
)
def test_branches_cost_only_their_adapters(backbone, side, rank, task_count, expected_percent):
    task_sizes = [100 // task_count] * task_count
    network = create_network(backbone, task_sizes, rank=rank, gate_width=0, side=side)
    network.auxiliary = None
    plain_macs = count_macs(network.base, (side, side)).direct
    head_macs = network.head.weight.numel() - network.base.head.weight.numel()
    adapter_macs = count_macs(network, (side, side)).direct - head_macs - plain_macs
    assert round(100 * adapter_macs / plain_macs, 1) == expected_percent


@pytest.mark.parametrize(
    ("backbone", "adapter_parameters", "gate_width"),
    [("resnet32", 5120, 16), ("resnet18", 81_920, 4)],
)
def test_default_sizes_depend_on_the_backbone(backbone, adapter_parameters, gate_width):
    learner = make_learner("wa", ["dlc"], {"backbone": backbone, "epochs": 1}, recipe="paper")
    learner.learn(make_images("ab", 2, side=8))
    network = learner.state.networks["dlc"]
    assert count_parameters(network.plugins) == adapter_parameters
    assert network.gate[0].out_features == gate_width
    assert network.layout.scale == 1


def test_the_learner_trains_the_public_wrappers(default_learner, tmp_path):
    assert isinstance(default_learner.state.networks["dlc"], DLCModel)
    assert isinstance(default_learner.state.main, EarlyExitModel)
    for network in default_learner.state.networks.values():
        with pytest.raises(UserError, match=r"Learner\.load"):
            network.save(tmp_path / "network.safetensors")


def test_an_adapter_is_trained_in_its_task_and_then_frozen():
    learner = train_tasks(make_learner("icarl", ["dlc"]), TASKS[:2])
    earlier_adapters = copy.deepcopy(learner.state.networks["dlc"].plugins)
    network = train_tasks(learner).state.networks["dlc"]
    assert_tensors_equal(network.plugins[:2].state_dict(), earlier_adapters.state_dict())
    assert all(adapters[0].up.any() for adapters in network.plugins)
    assert network.auxiliary is None


@pytest.mark.parametrize(
    ("recipe", "task_count", "lr"), [("fast", 10, 0.1), ("fast", 50, 0.02), ("paper", 50, 0.1)]
)
def test_the_residual_heads_learning_rate_decreases_after_ten_tasks(recipe, task_count, lr):
    plan = Plan.make("replay", ["dlc"], recipe)
    stages = plan.build_stages(Task(task_count - 1, make_images("ab", 1), 1, 60, plan.settings))
    (phase_two,) = [stage for stage in stages if stage.name == "dlc"]
    assert phase_two.schedule.lr == pytest.approx(lr)


def test_the_control_equals_a_run_without_adapters_and_does_not_affect_dlc(default_learner):
    with_control = train_two_tasks({"dlc.control": True})
    without_adapters = train_two_tasks({"dlc.plugins": 0})
    assert count_parameters(without_adapters.state.networks["dlc"].plugins) == 0
    assert torch.equal(predict_logits(with_control), predict_logits(default_learner))
    assert torch.equal(predict_logits(with_control, "control"), predict_logits(without_adapters))


@pytest.mark.parametrize(
    "settings",
    [
        {"dlc.gate": False},
        {"dlc.importance": "off"},
        {"dlc.importance": "norm"},
        {"dlc.auxiliary": 0},
        {"dlc.adjustment": 0},
        {"dlc.residual": False},
        {"dlc.distillation": 0},
        {"dlc.recalibrate": True},
        {"dlc.plugins": 2},
        {"dlc.alpha": 16},
    ],
    ids=str,
)
def test_each_setting_changes_only_the_served_model(default_learner, settings):
    learner = train_two_tasks(settings)
    assert not torch.equal(predict_logits(learner), predict_logits(default_learner))
    assert_tensors_equal(learner.state.main.state_dict(), default_learner.state.main.state_dict())
    assert (learner.state.networks["dlc"].gate is None) == ("dlc.gate" in settings)


@pytest.mark.parametrize(("backbone", "max_count"), [("resnet32", 4), ("resnet18", 2)])
def test_no_adapter_may_precede_an_early_exit(backbone, max_count):
    def validate_adapter_count(count):
        settings = {"backbone": backbone, "dlc.plugins": count}
        make_learner("wa", ["dlc", "exits"], settings).rehearse(make_images("ab", side=8))

    validate_adapter_count(max_count)
    with pytest.raises(UserError, match=f"at most {max_count}"):
        validate_adapter_count(max_count + 1)
