"""The add-on `exits`, and routing."""

import copy
import functools
import math

import pytest
import torch
from helpers import TASKS, make_images, make_learner, train_tasks
from hypothesis import given
from hypothesis import strategies as st

from everlearn import Learner, Plan, Progress, UserError
from everlearn.addons.early_exit.addon import EarlyExits
from everlearn.core import Task, Train
from everlearn.core.calibration import HeldOutLogits
from everlearn.inference import batched
from everlearn.nn.network import ExitSpec
from everlearn.nn.routing import compute_confidence, find_threshold, route_batch
from everlearn.training.loop import Trainer

COSTS = (0.25, 0.5, 1)
CONFIDENCES = torch.tensor([[0.9, 0.6, 0.7], [0.5, 0.8, 0.9], [0.6, 0.7, 0.4], [0.4, 0.5, 0.6]])
CORRECT = torch.tensor([[1, 1, 0], [0, 1, 1], [0, 1, 0], [0, 0, 0]]).bool()
TEST_IMAGES = make_images("abcdef", 25, seed=1)


def route_confidences(confidences, threshold, fallback="confident"):
    other_probabilities = (1 - confidences[..., None]).expand(*confidences.shape, 50) / 50
    logits = torch.cat([confidences[..., None], other_probabilities], 2).double().log()
    exit_count = confidences.shape[1]
    return route_batch(lambda index, x: (x, x[:, index]), exit_count, logits, threshold, fallback)


@pytest.mark.parametrize(
    ("threshold", "cost", "accuracy", "with_last"),
    [
        (0, 0.25, 0.25, 0.25),
        (0.6, 0.5, 0.5, 0.5),
        (0.7, 0.5625, 0.75, 0.75),
        (0.8, 0.6875, 0.75, 0.5),
        (1, 1, 0.75, 0.25),
    ],
)
def test_cost_and_accuracy_by_threshold(threshold, cost, accuracy, with_last):
    for fallback, expected in (("confident", accuracy), ("last", with_last)):
        result = route_confidences(CONFIDENCES, threshold - 1e-6, fallback)
        assert torch.tensor(COSTS)[result.depth].mean() == cost
        assert CORRECT[range(4), result.exit].float().mean() == expected


def test_a_confidence_equal_to_the_threshold_exits_and_ties_go_to_the_earliest_exit():
    def run_segment(index, x):
        return x, torch.zeros(len(x), 2)

    assert route_batch(run_segment, 3, torch.zeros(1), 0.5, "confident").depth == 0
    result = route_batch(run_segment, 3, torch.zeros(1), 0.6, "confident")
    assert (result.exit, result.depth) == (0, 2)


def test_a_close_runner_up_prevents_an_exit_under_the_lead_measure():
    logits = torch.tensor([[0.5, 0.45, 0.05], [0.5, 0.25, 0.25]]).log()
    assert compute_confidence(logits, "lead").tolist() == pytest.approx([0.05, 0.25])
    for measure, depths in (("top", [0, 0]), ("lead", [1, 0])):
        assert (
            route_batch(lambda index, x: (x, x), 2, logits, 0.2, "last", measure).depth.tolist()
            == depths
        )


def test_a_blend_weighs_the_last_exit_as_much_as_all_the_others():
    logits = torch.tensor([[[1.0, 0], [0, 0.5], [0, 0.25]], [[0, 0], [9, 0], [0, 9]]])
    result = route_batch(lambda index, x: (x, x[:, index]), 3, logits, 0.9, "blend")
    assert result.logits.tolist() == [[0.25, 0.25], [9, 0]]
    assert result.exit.tolist() == [2, 1]


def test_the_threshold_for_a_budget():
    assert find_threshold(0.6, CONFIDENCES, COSTS, margin=0) == pytest.approx(0.7)
    assert find_threshold(1, CONFIDENCES, COSTS, margin=0) == math.inf
    # At 0.6 the costs are .25, .5, .25 and 1: a mean of .5 with a standard error of .153.
    assert find_threshold(0.66, CONFIDENCES, COSTS, margin=1) == pytest.approx(0.6)
    assert find_threshold(0.65, CONFIDENCES, COSTS, margin=1) == pytest.approx(0.5)


@pytest.mark.parametrize("budget", [0.2, -1, math.nan])
def test_a_budget_below_the_first_exit_is_refused(budget):
    with pytest.raises(UserError, match=r"at least 0\.25"):
        find_threshold(budget, CONFIDENCES, COSTS, margin=0)


@given(
    st.lists(st.lists(st.integers(1, 9), min_size=3, max_size=3), min_size=1), st.floats(0.25, 1)
)
def test_the_threshold_is_the_largest_within_the_budget(tenths, budget):
    confidences = torch.tensor(tenths) / 10

    def compute_cost(threshold):
        return (
            torch.tensor(COSTS)
            .double()[route_confidences(confidences, threshold - 1e-4).depth]
            .mean()
        )

    threshold = find_threshold(budget, confidences, COSTS, margin=0)
    assert compute_cost(threshold) <= budget + 1e-8
    assert threshold == math.inf or compute_cost(threshold + 0.05) > budget


@functools.cache
def get_trained_learner(*addons):
    return train_tasks(make_learner("icarl", ["exits", *addons], {"exits.tlc": "on"}))


def compute_exit_logits(predictor):
    return batched.compute_exit_logits(predictor.network, TEST_IMAGES.pixels, predictor.device)


@pytest.mark.parametrize("addons", [(), ("dlc",)])
@pytest.mark.parametrize("batch_size", [1, 7, 256])
def test_deep_segments_run_on_only_the_remaining_images(addons, batch_size, monkeypatch):
    predictor = get_trained_learner(*addons).predictor()
    costs = predictor.costs
    logits = compute_exit_logits(predictor)
    best = compute_confidence(predictor.correct_logits(logits), "lead").cummax(1).values
    candidates = best.flatten().sort().values[len(best) : 2 * len(best)]
    widest_gap = candidates.diff().argmax()
    threshold = float(candidates[widest_gap : widest_gap + 2].mean())

    row_counts = [0] * predictor.network.exit_count
    network_class = type(predictor.network)
    forward_segment = network_class.forward_segment

    def count_rows(network, exit_index, x):
        row_counts[exit_index] += len(x)
        return forward_segment(network, exit_index, x)

    monkeypatch.setattr(network_class, "forward_segment", count_rows)
    monkeypatch.setattr("everlearn.inference.predictor.get_batch_size", lambda *_: batch_size)
    actual = predictor.predict(TEST_IMAGES.pixels, threshold)
    simulated = predictor.simulate_routing(logits, threshold)
    assert row_counts == [len(TEST_IMAGES), *(best[:, :-1] < threshold).sum(0).tolist()]
    assert 0 < row_counts[-1] < len(TEST_IMAGES)
    assert torch.equal(actual.exit, simulated.exit)
    assert torch.equal(actual.depth, simulated.depth)
    torch.testing.assert_close(actual.logits, simulated.logits, atol=1e-4, rtol=1e-4)
    total_cost = torch.tensor([0, *costs]).diff() @ torch.tensor(row_counts).float()
    assert actual.cost == pytest.approx(float(total_cost) / len(TEST_IMAGES))


def test_dlc_changes_only_the_last_exit_which_gets_its_own_correction():
    plain = get_trained_learner().predictor()
    with_dlc = get_trained_learner("dlc").predictor()
    plain_logits = compute_exit_logits(plain)
    dlc_logits = compute_exit_logits(with_dlc)
    assert torch.equal(plain_logits[:, :-1], dlc_logits[:, :-1])
    assert not torch.equal(plain_logits[:, -1], dlc_logits[:, -1])
    assert with_dlc.costs[:-1] == plain.costs[:-1]
    assert with_dlc.costs[-1] > plain.costs[-1] > 1
    assert len(plain.policy.offsets.unique(dim=0)) == 1
    assert len(with_dlc.policy.offsets.unique(dim=0)) == 2


def test_exits_affect_the_backbone_only_through_their_loss_weights():
    original = train_tasks(make_learner("icarl"), TASKS[:1])
    teacher = train_tasks(make_learner("icarl", (), {"seed": 1}), TASKS[:1]).state.main
    task = Task(1, make_images("ab"), 2, 60, original.plan.settings)
    (stage,) = [stage for stage in original.plan.build_stages(task) if isinstance(stage, Train)]

    def train_one_epoch(exit_blocks, loss_weight):
        state = copy.deepcopy(original.state)
        state.networks["teacher"] = copy.deepcopy(teacher)
        for network in state.networks.values():
            for block in exit_blocks:
                network.add_exit(ExitSpec(block, "published", loss_weight, loss_weight))
        next(Trainer(stage, state, task, original.device).run_epochs(0, Progress()))
        return state.main.backbone.blocks[0].conv.weight

    without_exits = train_one_epoch([], 0)
    assert torch.equal(train_one_epoch([2, 3], 0), without_exits)
    assert not torch.equal(train_one_epoch([2, 3], 0.5), without_exits)


def test_detached_exits_train_their_heads_but_not_the_backbone(tmp_path):
    untrained = train_tasks(make_learner("icarl", ["exits"], {"exits.weight": 0}), TASKS[:1])
    train_tasks(make_learner("icarl", ["exits"], {"exits.detach": True}, tmp_path), TASKS[:1])
    probed = Learner.load(tmp_path, precision="float32").state.main
    expected = untrained.state.main
    assert all(spec.detached for spec in probed.exit_specs)
    assert torch.equal(
        probed.backbone.blocks[0].conv.weight, expected.backbone.blocks[0].conv.weight
    )
    assert not torch.equal(probed.early[0].head.weight, expected.early[0].head.weight)


@pytest.mark.parametrize(
    ("tlc", "held_out_bias", "strength"),
    [("auto", 1, 1), ("auto", 0.5, 0.5), ("auto", 0, 0), ("on", 0, 1)],
)
def test_auto_corrects_as_much_as_the_held_out_images_need(tlc, held_out_bias, strength):
    network = get_trained_learner().state.main
    labels = torch.arange(6).repeat(100)
    bias = torch.tensor([0, 0, 0, 0, 3, 3])
    unbiased = torch.randn(len(labels), network.exit_count, 6) + 2 * torch.eye(6)[labels][:, None]
    held_out = HeldOutLogits(unbiased + held_out_bias * bias, labels)
    offsets = EarlyExits(tlc=tlc)._fit_offsets(network, slice(None), unbiased + bias, held_out)
    assert offsets.tolist() == pytest.approx((strength * (3 - bias)).tolist(), abs=0.2)


@pytest.mark.filterwarnings("ignore:No images are held out")
@pytest.mark.parametrize("tlc", ["auto", "on"])
def test_without_a_memory_tlc_corrects_only_on_request(tlc):
    learner = train_tasks(make_learner("lwf", ["exits"], {"exits.tlc": tlc}))
    assert learner.predictor().policy.offsets.any() == (tlc == "on")


def test_tlc_can_be_disabled():
    learner = train_tasks(make_learner("icarl", ["exits"], {"exits.tlc": "off"}))
    assert not learner.predictor().policy.offsets.any()


def test_the_view_without_tlc_differs_by_the_offsets_alone():
    learner = get_trained_learner()
    served = learner.predictor().predict(TEST_IMAGES.pixels, math.inf)
    plain = learner.predictor("without_tlc").predict(TEST_IMAGES.pixels, math.inf)
    offsets = learner.predictor().policy.offsets[-1]
    assert offsets.any()
    torch.testing.assert_close(served.logits, plain.logits + offsets)


def test_thresholds_come_from_the_held_out_images_until_calibrated(tmp_path):
    settings = {"exits.margin": 0, "exits.tlc": "auto"}
    learner = train_tasks(make_learner("icarl", ["exits"], settings, tmp_path))
    assert len(learner.predictor().policy.confidences) == len(learner.state.held_out) == 6
    learner.calibrate(TEST_IMAGES.pixels)
    loaded = Learner.load(tmp_path, precision="float32")
    assert loaded.evaluate(TEST_IMAGES, compute=0.7).cost == pytest.approx(0.7, abs=0.01)


def test_without_held_out_images_the_user_is_warned():
    with pytest.warns(UserWarning, match="overshoot"):
        train_tasks(make_learner("finetune", ["exits"]), TASKS[:1])


def test_a_budget_needs_exits():
    with pytest.raises(UserError, match="no early exits"):
        train_tasks(make_learner(), TASKS[:1]).predict(TEST_IMAGES.pixels, compute=0.7)


def test_the_paper_recipe_selects_the_published_variants():
    addons = Plan.make("icarl", ["dlc", "exits"], "paper").addons
    exits = addons["exits"]
    dlc = addons["dlc"]
    assert (exits.heads, exits.tlc, exits.fallback) == ("published", "on", "confident")
    assert (exits.progressive, exits.confidence) == (True, "top")
    assert (dlc.adjustment, dlc.residual, dlc.distillation) == (0, False, 0)
