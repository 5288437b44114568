"""Each method's components, against reference values and published parameter counts."""

import math
from dataclasses import replace

import pytest
import torch
from helpers import TASKS, make_images, make_learner, train_tasks
from loss_inputs import (
    LABELS,
    LOGITS,
    TEACHER_LOGITS,
    approximate,
    compute_method_loss,
    compute_stage_loss,
    get_training_stage,
    make_batch,
    make_output,
    make_second_task,
)
from torch.nn import functional as F

from everlearn import Images, Plan
from everlearn.addons.dlc.network import AdapterLayout, DLCNetwork
from everlearn.addons.inter_intra import compute_inter_class_loss, compute_intra_class_loss
from everlearn.core import State, Task
from everlearn.learner.task_setup import prepare_task
from everlearn.losses import TaskwiseDistillation, compute_kl_divergence, cross_entropy
from everlearn.methods import bic, dakd, ewc, mkd, ssil
from everlearn.methods.expansion import foster, tagfex
from everlearn.methods.expansion.network import ExpandedNetwork
from everlearn.methods.expansion.tagfex_network import TagFexNetwork
from everlearn.nn.backbones.factory import create_backbone
from everlearn.nn.cost import count_macs, count_parameters
from everlearn.nn.heads import Head
from everlearn.nn.lora import find_target_modules
from everlearn.nn.network import BackboneNetwork
from everlearn.training.batches import BatchSampler

pytestmark = pytest.mark.usefixtures("shallow_backbone")

CE = 0.386119
KD = 0.577272
INTER = 0.015935
INTRA = 0.264071
INPUTS = make_output(LOGITS), make_output(TEACHER_LOGITS), make_batch()


def compute_total_loss(plan, task):
    return compute_stage_loss(get_training_stage(plan, task), *INPUTS)


def test_lwf_and_bics_first_stage():
    assert compute_method_loss("lwf", slice(1, None), prior=(0, 0, 0.5, 0.5)) == approximate(
        1.688446
    )
    assert compute_method_loss("bic") == approximate(0.481695)


def test_inter_and_intra_losses_are_invariant_to_scale_and_shift():
    assert compute_inter_class_loss(*INPUTS) == approximate(INTER)
    assert compute_intra_class_loss(*INPUTS) == approximate(INTRA)
    rows = torch.tensor([[2.0], [0.5], [7]])
    columns = torch.tensor([3.0, 0.2, 1, 9])
    assert compute_inter_class_loss(make_output(LOGITS * rows + rows), *INPUTS[1:]) == approximate(
        INTER
    )
    assert compute_intra_class_loss(
        make_output(LOGITS * columns - columns), *INPUTS[1:]
    ) == approximate(INTRA)
    assert (
        compute_intra_class_loss(
            make_output(LOGITS[:1]), make_output(TEACHER_LOGITS[:1]), make_batch([0])
        )
        == 0
    )


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        ("icarl", CE + INTER + INTRA),
        ("wa", CE + INTER + INTRA / 3),
        ("replay", CE + INTER + INTRA / 2),
        ("bic", CE / 2 + (INTER + INTRA) / 4),
    ],
)
def test_inter_intra_replaces_distillation_with_the_published_weights(method, expected):
    plan = Plan.make(method, ["inter-intra"])
    assert compute_total_loss(plan, make_second_task(plan)) == approximate(expected)


@pytest.mark.parametrize(
    ("discarded", "evenness", "loss"), [((300, 100), 0.811280, 0.575134), ((480, 480), 1, KD)]
)
def test_dakd_weights_distillation_by_discarded_images(discarded, evenness, loss):
    plan = Plan.make("dakd")
    exemplar_counts = torch.tensor([20, 20, 0, 0])
    seen_counts = exemplar_counts + torch.tensor([*discarded, 0, 0])
    task = Task(
        1, make_images("cd", 5).select("abcd"), 2, 100, plan.settings, seen_counts, exemplar_counts
    )
    assert dakd.compute_evenness(torch.tensor(discarded)) == approximate(evenness)
    weight = 2.8 * math.sqrt(seen_counts.sum() / 10)
    assert (compute_total_loss(plan, task) - CE) / weight == approximate(loss)


def test_fosters_two_losses():
    counts = torch.tensor([20, 20, 500, 500])
    weights = foster.compute_class_weights(0.96, counts)
    assert weights[1:3].tolist() == [approximate(1.283699), approximate(0.716301)]
    assert foster.BoostingLoss(weights)(
        make_output(LOGITS, auxiliary=LOGITS), None, make_batch()
    ) == approximate(0.351143 + CE)
    compression = foster.CompressionLoss(foster.compute_class_weights(0.97, counts))
    assert compression(make_output(LOGITS), make_output(0 * LOGITS), make_batch()) == approximate(
        1.587364
    )


def test_mkds_term_and_average():
    views = LOGITS[:, :2].repeat(2, 1)
    teacher_views = torch.cat([TEACHER_LOGITS, -TEACHER_LOGITS])  # only the first is a target
    assert mkd.ConsistencyLoss(4)(
        make_output(views), make_output(teacher_views), make_batch()
    ) == approximate(0.220882)
    state = State({name: Head(1, 1) for name in ("main", "average")}, None, None, None)
    state.networks["main"].bias.data.fill_(1)
    state.stats["steps"] = torch.tensor(1000.0)  # after the warm-up
    for _ in range(50):
        mkd.MKD()._update_average(state)
    assert state.networks["average"].bias.item() == approximate(1 - 0.99**50)


def test_mkd_predicts_with_the_midpoint_and_resumes_from_the_student():
    learner = train_tasks(make_learner("mkd"), TASKS[:1])
    main, student, average = (
        learner.state.networks[name].head.weight for name in ("main", "student", "average")
    )
    assert not torch.allclose(student, average)
    torch.testing.assert_close(main, (student + average) / 2)
    learner.set_plan(learner.plan.with_overrides({"later.lr": 1e-12, "later.filter_lr": 0}))
    learner.learn(make_images("cd"))
    torch.testing.assert_close(learner.state.networks["student"].head.weight[:2], student)


def test_tagfex_contrasts_the_two_views():
    views = torch.eye(2).repeat(2, 1)
    assert tagfex.compute_info_nce(views, views) == approximate(0.013386)


@pytest.mark.parametrize(("sign", "transfers"), [(1, True), (-1, False)])
def test_tagfex_transfers_only_from_a_better_merged_head(sign, transfers):
    merged = sign * torch.tensor([[9.0, 9], [3, 0], [0, 3]])
    expected = F.cross_entropy(merged[1:], torch.tensor([0, 1]))
    if transfers:
        expected += compute_kl_divergence(LOGITS[1:, 2:], merged[1:], 2).mean()
    assert tagfex.compute_merge_and_transfer_loss(
        make_output(LOGITS, merged=merged), None, make_batch()
    ) == approximate(expected)


def test_ssil_has_separate_softmaxes_for_old_and_new_classes():
    old = F.cross_entropy(LOGITS[:1, :2], torch.tensor([0]))
    assert ssil.separated_cross_entropy(*INPUTS) == approximate((old + 2 * 0.126928) / 3)


def test_taskwise_distillation_sums_over_the_old_tasks():
    teacher_logits = torch.randn(3, 4)
    batch = replace(make_batch(), n_old=4)
    parts = zip(LOGITS.chunk(2, 1), teacher_logits.chunk(2, 1), strict=True)
    expected = sum(
        4 * compute_kl_divergence(student, teacher, 2).mean() for student, teacher in parts
    )
    assert TaskwiseDistillation(task_count=2)(
        make_output(LOGITS), make_output(teacher_logits), batch
    ) == approximate(expected)


def test_bic_fits_the_inverse_of_a_bias():
    assert cross_entropy(
        make_output(torch.cat([LOGITS[:, :2], LOGITS[:, 2:] / 2 - 1], 1)), None, make_batch()
    ) == approximate(1.000795)
    assert F.cross_entropy(LOGITS.softmax(1), torch.tensor(LABELS)) == approximate(0.990760)
    unbiased = 2 * torch.randn(20000, 4)
    labels = torch.multinomial(unbiased.softmax(1), 1)[:, 0]
    is_new = torch.tensor([0, 0, 1, 1])
    correction = bic.fit_scale_and_shift(
        unbiased * (1 - is_new), (2 * unbiased + 2) * is_new, labels, 2, double_softmax=False
    )
    assert correction.tolist() == pytest.approx([0.5, -1], abs=0.07)


@pytest.mark.parametrize(("old", "held_out_count"), [(10, 20), (90, 2)])
def test_bic_holds_out_a_tenth_of_a_quota_from_every_class(old, held_out_count):
    def make_blank_images(classes, count):
        labels = torch.tensor(classes).repeat(count)
        return Images(torch.zeros(len(labels), 1, 1, 3), labels, tuple(map(str, range(old + 10))))

    state = State({}, None, make_blank_images(range(old), 2000 // old), None)
    task = Task(1, make_blank_images(range(old, old + 10), 500), old, 2000, Plan.make().settings)
    assert bic.split_correction_set(state, task)[1].count_by_class().tolist() == [
        held_out_count
    ] * (old + 10)


def test_bics_correction_changes_only_the_new_rows():
    heads = {}

    def train_with_correction(correction):
        learner = train_tasks(make_learner("bic"), TASKS[:1])
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(bic, "fit_scale_and_shift", lambda *_: torch.tensor(correction))
            learner.learn(make_images("cd"))
        heads[correction] = learner.state.main.head

    for correction in ((1.0, 0.0), (0.5, -1.0)):
        train_with_correction(correction)
    plain, corrected = (head(torch.ones(1, head.weight.shape[1]))[0] for head in heads.values())
    torch.testing.assert_close(corrected, torch.cat([plain[:2], plain[2:] / 2 - 1]))


@pytest.mark.parametrize(("method", "new", "old"), [("er", 8, 8), ("ssil", 15, 4)])
def test_replay_batches_have_a_fixed_exemplar_count(method, new, old):
    learner = train_tasks(make_learner(method), TASKS[:1])
    state, task = prepare_task(
        learner.state, make_images("cd", 60), 1, learner.plan, learner.device
    )
    sampler = BatchSampler(get_training_stage(learner.plan, task), state, task, learner.device)
    batches = [targets for _, targets, _ in sampler.iterate_epoch(0)]
    counts = {(int(targets[:, 2:].sum()), int(targets[:, :2].sum())) for targets in batches}
    assert counts == {(new, old)}
    assert len(batches) * new == 120


def test_ewc_reduces_the_weight_drift():
    def measure_drift(strength):
        learner = train_tasks(make_learner("ewc", (), {"ewc.strength": strength}), TASKS[:1])
        first_stats = dict(learner.state.stats)
        learner.learn(make_images("cd"))
        return ewc.compute_ewc_penalty(
            1, math.inf, State(learner.state.networks, None, None, None, stats=first_stats)
        )

    assert measure_drift(1e4) < measure_drift(0) / 2


def test_gdumb_depends_only_on_its_memory():
    def get_final_weights(first_epochs):
        learner = train_tasks(make_learner("gdumb", (), {"first.epochs": first_epochs}), TASKS[:1])
        learner.set_plan(learner.plan.with_overrides({"first.epochs": 2}))
        learner.learn(make_images("cd"))
        return learner.state.main.head.weight

    assert torch.equal(get_final_weights(1), get_final_weights(3))


@pytest.mark.parametrize(("last_stage_only", "parameters"), [(False, 4_635_040), (True, 3_626_896)])
def test_der_and_memo_have_the_published_parameters(last_stage_only, parameters):
    backbone = create_backbone("resnet32")
    shared_count = backbone.find_last_stage((32, 32)) if last_stage_only else 0
    network = ExpandedNetwork(backbone, (32, 32), shared_count)
    for _ in range(9):
        network.add_branch()
    assert count_parameters(network) - count_parameters(network.head) == parameters


def test_tagfex_has_the_published_parameters():
    network = TagFexNetwork(create_backbone("resnet32"), (32, 32), 0)
    for _ in range(9):
        network.add_branch()
    network.add_merge_attention(10)
    parts = [network.backbone, network.earlier, network.agnostic, network.previous.backbone]
    total = sum(map(count_parameters, parts))
    assert total - 12 * (count_parameters(network.backbone) - 460_000) == pytest.approx(
        5.62e6, abs=5e3
    )


@pytest.mark.parametrize("method", ["der", "tagfex"])
def test_an_earlier_branch_keeps_its_features(method):
    learner = train_tasks(make_learner(method, (), {"epochs": 1}), TASKS[:1])
    pixels = make_images("ab", 2).pixels
    before = learner.state.main.eval().forward_last_exit(pixels).features
    after = train_tasks(learner).state.main.eval().forward_last_exit(pixels).features
    assert after.shape[1] == 3 * before.shape[1]
    assert torch.equal(after[:, : before.shape[1]], before)


def test_foster_ends_with_one_backbone():
    sizes = []
    for method in ("foster", "wa"):
        state = train_tasks(make_learner(method, (), {"epochs": 1}), TASKS[:2]).state
        sizes.append(count_parameters(torch.nn.ModuleDict(state.networks)))
    assert sizes[0] == sizes[1]


def test_dlc_adds_under_5_percent_to_resnet18_at_20_tasks():
    base = BackboneNetwork(create_backbone("resnet18-224px"), (224, 224))
    base.add_task(100)
    layout = AdapterLayout(find_target_modules(base.backbone)[-1:], 16, 1, 4, residual=False)
    dlc_network = DLCNetwork(base, layout, [5] * 20, auxiliary=False)
    assert (
        1.04
        < count_macs(dlc_network, base.size).direct / count_macs(base, base.size).direct
        <= 1.05
    )


def test_from_scratch_locked_blocks_learn_in_the_first_task_only():
    def get_stem_weight(learner):
        return learner.state.main.backbone.blocks[0].conv.weight

    locked = train_tasks(make_learner("wa", (), {"locked": 0.3}), TASKS[:1])
    unlocked = train_tasks(make_learner("wa"), TASKS[:1])
    assert torch.equal(get_stem_weight(locked), get_stem_weight(unlocked))
    assert torch.equal(get_stem_weight(train_tasks(locked)), get_stem_weight(unlocked))
