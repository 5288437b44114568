"""adapted: merging, the branches' scores and statistics, the token cache, exits and settings."""

import copy
import functools

import pytest
import torch
from helpers import TASKS, make_images, make_learner, save_tiny_transformer

from everlearn import Images, Learner, Plan, UserError
from everlearn.methods.adapted import training
from everlearn.methods.adapted.network import AdaptedLayout, AdaptedNetwork
from everlearn.nn.backbones.factory import create_backbone
from everlearn.nn.cost import count_macs

pytestmark = pytest.mark.filterwarnings("ignore:No images are held out")

TRAINING_TASKS = [make_images(names, 12) for names in TASKS]
PROBE_PIXELS = make_images("abcdef", 2, seed=1).pixels
CONTROL = {"adapted.adapt_trunk": False, "adapted.branch_blocks": 0}


class LastExit(torch.nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, pixels):
        return self.network.forward_last_exit(pixels).logits


def create_learner(settings=(), addons=(), directory=None):
    backbone = save_tiny_transformer("vit_tiny_patch16_224", random_vectors=False).name
    defaults = {
        "backbone": backbone,
        "adapted.head_stride": 2,
        "first.lr": 0.005,
        "later.lr": 0.005,
    }
    return make_learner("adapted", addons, defaults | dict(settings), directory)


@functools.cache
def get_states(adapt_trunk=True, addons=()):
    """Return the learner after all tasks, and its network after each."""
    learner = create_learner({"adapted.adapt_trunk": adapt_trunk}, addons)
    networks = []
    for images in TRAINING_TASKS:
        learner.learn(images)
        networks.append(learner.state.main)
    return learner, networks


def has_equal_parameters(module, other_module):
    return all(map(torch.equal, module.parameters(), other_module.parameters(), strict=True))


def find_changed_blocks(backbone, other_backbone):
    pairs = zip(backbone.transformer_blocks, other_backbone.transformer_blocks, strict=True)
    return [
        index
        for index, (block, other_block) in enumerate(pairs)
        if not has_equal_parameters(block, other_block)
    ]


@pytest.mark.parametrize(("adapt_trunk", "first_blocks"), [(True, [0, 1]), (False, [])])
def test_only_the_first_task_changes_the_trunk(adapt_trunk, first_blocks):
    learner, (first, second, last) = get_states(adapt_trunk=adapt_trunk)
    pretrained = create_backbone(learner.plan.settings.backbone, pretrained=True, weights=None)
    assert find_changed_blocks(pretrained, first.backbone) == first_blocks
    assert find_changed_blocks(first.backbone, last.backbone) == []
    assert [branch.task_index for branch in last.branches] == [0, 1, 2]
    old_adapters = second.branches[1].adapters
    assert all(adapter.up.any() for adapter in old_adapters)
    assert has_equal_parameters(old_adapters, last.branches[1].adapters)
    assert learner.evaluate(make_images("abcdef", 10, seed=1)).accuracy >= 90


@torch.no_grad()
def test_merged_adapters_give_the_features_of_separate_ones():
    network = copy.deepcopy(get_states()[1][0])
    start_block = network.backbone.find_block_range().start
    adapters = network.create_adapters(start_block)
    for adapter in adapters:
        adapter.up.normal_()
    tokens = network.compute_tokens(PROBE_PIXELS, start_block)
    expected = network.forward_adapted(tokens, start_block, [adapters])[0]
    paths = network.list_target_paths(start_block)
    network.merge_adapters(dict(zip(paths, adapters, strict=True)))
    actual = network.forward_last_exit(PROBE_PIXELS).features[:, : network.width]
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_logit_averages_the_trunk_with_the_branch_of_the_class():
    network = get_states()[1][-1]
    pairs = zip(network.get_heads(), network.compute_head_inputs(PROBE_PIXELS), strict=True)
    *branch_scores, trunk_scores = (head(features).log_softmax(1) for head, features in pairs)
    own_scores = torch.stack([branch_scores[label // 2][:, label] for label in range(6)], 1)
    logits = network.forward_last_exit(PROBE_PIXELS).logits
    torch.testing.assert_close(logits, (trunk_scores + own_scores) / 2)


def test_new_branch_infers_the_means_of_old_classes():
    learner = create_learner({"later.lr": 0.02})
    learner.learn(TRAINING_TASKS[0])
    old_means = learner.state.main.head.means
    similar_images = make_images(TASKS[0], 24, seed=1)
    learner.learn(similar_images.with_classes(("x", "y")))
    network = learner.state.main
    with torch.no_grad():
        head_inputs = network.compute_head_inputs(TRAINING_TASKS[0].pixels)
    head = network.branches[1].head
    expected = head_inputs[1].unflatten(0, (2, -1)).mean(1)
    unmoved_error = (old_means[:, : head.in_features] - expected).norm()
    assert (head.means[:2] - expected).norm() < 0.3 * unmoved_error


def test_control_trains_nothing_and_ignores_the_task_split():
    incremental = create_learner(CONTROL)
    for images in TRAINING_TASKS:
        incremental.learn(images)
    joint = create_learner(CONTROL)
    pixels = torch.cat([images.pixels for images in TRAINING_TASKS])
    joint.learn(Images.from_arrays(pixels, sorted("abcdef" * 12)))
    logits = [learner.predict(PROBE_PIXELS).logits for learner in (incremental, joint)]
    torch.testing.assert_close(*logits, atol=0.01, rtol=1e-3)


@pytest.mark.parametrize(("limit", "expected_pass_count"), [(2**20, 1), (0, 3 + 1)])
def test_frozen_trunk_runs_once_if_its_tokens_fit(monkeypatch, limit, expected_pass_count):
    image_counts = []
    compute_tokens = AdaptedNetwork.compute_tokens

    def count_images(network, images, block):
        image_counts.append(len(images))
        return compute_tokens(network, images, block)

    monkeypatch.setattr(AdaptedNetwork, "compute_tokens", count_images)
    monkeypatch.setattr(training, "MAX_TOKEN_BYTES", limit)
    settings = {"adapted.adapt_trunk": False, "epochs": 3, "mirror": False}
    create_learner(settings).learn(TRAINING_TASKS[0])
    other_pass_count = 2  # for the imprinted head, and for the statistics
    assert sum(image_counts) // 24 == other_pass_count + expected_pass_count


def test_branch_costs_one_block_and_the_trunk_is_an_exit():
    learner, (first, second, last) = get_states(addons=("exits",))
    block = last.backbone.transformer_blocks[-1]
    token_count = 5
    block_macs = token_count * sum(x.numel() for x in block.parameters() if x.ndim == 2)
    added_macs = count_macs(second, (16, 16)).direct - count_macs(first, (16, 16)).direct
    assert block_macs < added_macs < 1.5 * block_macs
    assert last.exit_count == 3
    assert learner.predictor().costs[-2] < 0.55
    expected = get_states()[0].predict(PROBE_PIXELS).logits
    torch.testing.assert_close(learner.predict(PROBE_PIXELS).logits, expected)


@torch.no_grad()
@pytest.mark.parametrize(("branch_blocks", "exit_count"), [(0, 3), (1, 4), (2, 3), (3, 2)])
def test_each_exit_reads_the_class_tokens_so_far(branch_blocks, exit_count):
    backbone = get_states()[1][0].backbone
    layout = AdaptedLayout(
        rank=2, branch_blocks=branch_blocks, head_blocks=3, head_stride=1, has_exits=True
    )
    network = AdaptedNetwork(backbone, (16, 16), layout).eval()
    network.add_task(2)
    if branch_blocks:
        network.add_branch(0, network.create_adapters(network.branch_start))
    x = backbone.embed_images(network.normalize_images(PROBE_PIXELS))
    class_tokens = []
    for block in backbone.transformer_blocks:
        x = block(x)
        class_tokens.insert(0, backbone.whole.norm(x)[:, 0])
    outputs = network.forward_all_exits(PROBE_PIXELS)
    assert len(outputs) == exit_count
    head_inputs = network.compute_head_inputs(PROBE_PIXELS)
    for index in range(len(network.exit_heads)):
        expected = torch.cat(class_tokens[-index - 1 :], 1)
        torch.testing.assert_close(outputs[index].features, expected)
        torch.testing.assert_close(head_inputs[index], expected)
    torch.testing.assert_close(outputs[-1].features, torch.cat(class_tokens, 1))
    if branch_blocks:  # its untrained adapters have no effect
        torch.testing.assert_close(head_inputs[-2], class_tokens[0])


def test_branches_can_be_traced_for_export():
    network = get_states()[1][-1]
    program = torch.export.export(LastExit(network), (PROBE_PIXELS,))
    torch.testing.assert_close(program.module()(PROBE_PIXELS), LastExit(network)(PROBE_PIXELS))


def test_only_a_task_with_new_classes_and_a_loss_adds_a_branch(tmp_path):
    learner = create_learner({"epochs": 1}, directory=tmp_path)
    for seed, names in enumerate(("ab", "c", "ab", "ad")):
        learner.learn(make_images(names, 6, seed))
    loaded = Learner.load(tmp_path, device="cpu", precision="float32")
    assert [branch.task_index for branch in loaded.state.main.branches] == [0, 3]
    assert torch.equal(loaded.predict(PROBE_PIXELS).logits, learner.predict(PROBE_PIXELS).logits)
    loaded.retire(["a"])
    assert not any(head.means[0].any() for head in loaded.state.main.get_heads())
    assert loaded.evaluate(make_images("bcd", 10, seed=9)).accuracy >= 90


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"adapted.branch_blocks": 4}, r"adapted.branch_blocks is 4.*at most 3\."),
        ({"adapted.head_blocks": 3}, r"adapted.head_blocks is 3.*at most 2\."),
        ({"adapted.head_blocks": 1, "adapted.branch_blocks": 0}, "no block for an early exit"),
        ({"adapted.rank": 17}, r"adapted.rank is 17.*at most 16\."),
        ({"backbone": "ours", "pretrained": False}, "needs the blocks of a plain timm ViT"),
    ],
)
def test_unsuitable_backbone_is_refused_before_training(settings, message):
    with pytest.raises(UserError, match=message):
        create_learner(settings, ["exits"]).rehearse(TRAINING_TASKS[0])


@pytest.mark.parametrize(
    "settings",
    [
        {"later.lr": 0.1, "adapted.branch_blocks": 0},
        {"later.cutmix_every": 2},
        {"augment.shift": 2, "adapted.adapt_trunk": False},
        {"adapted.rank": 4, **CONTROL},
        {"first.lr": 0.1, **CONTROL},
        {"adapted.head_stride": 3, "adapted.head_blocks": 1},
        {"exits.tlc": "on"},
        {"locked": 0.5},
    ],
)
def test_setting_without_effect_is_refused(settings):
    with pytest.raises(UserError, match=f"{next(iter(settings))} has no effect"):
        Plan.make("adapted", ["exits"], settings=settings)
