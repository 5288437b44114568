"""ANCL, DER++, LODE, LUCIR and PODNet, which use only the API that plugins have."""

import ast
import importlib
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import (
    TASKS,
    create_photo_model,
    load_photo_model,
    make_images,
    make_learner,
    train_tasks,
    write_photos,
)
from loss_inputs import approximate, compute_stage_loss, get_training_stage, make_second_task
from torch.nn import functional as F

from everlearn import Plan, Progress, UserError, edits
from everlearn.core import Batch, Context, State, Train
from everlearn.learner.task_setup import prepare_task
from everlearn.losses import pooled_outputs_distillation
from everlearn.methods.ancl import delete_auxiliary_network
from everlearn.methods.derpp import compute_logit_replay_loss
from everlearn.methods.lucir import LUCIR
from everlearn.methods.podnet import PODNet, compute_nca_loss
from everlearn.nn.backbones.factory import create_backbone
from everlearn.nn.cosine_heads import CosineHead, MultiProxyHead
from everlearn.nn.heads import ExitOutput
from everlearn.nn.network import BackboneNetwork
from everlearn.training.objective import Objective
from everlearn.training.optimizer import compute_lr_factor
from everlearn.training.stages import apply_edit

pytestmark = pytest.mark.usefixtures("shallow_backbone")

PUBLIC_MODULES = {
    "everlearn",
    "everlearn.core",
    "everlearn.edits",
    "everlearn.losses",
    "everlearn.nn",
}
MAX_LINE_COUNTS = {"ancl": 130, "derpp": 75, "lode": 65, "lucir": 60, "podnet": 60}


def make_batch(labels, class_count, n_old, **fields):
    targets = F.one_hot(torch.tensor(labels), class_count).float()
    return Batch(targets, n_old, torch.empty(0), torch.empty(0), **fields)


def make_map_output(feature_map):
    return ExitOutput(torch.empty(0), torch.empty(0), block_outputs=[feature_map])


@pytest.mark.parametrize("method", MAX_LINE_COUNTS)
def test_the_source_is_short_and_uses_only_public_names(method):
    source = Path(importlib.import_module(f"everlearn.methods.{method}").__file__).read_text()
    assert len(source.splitlines()) <= MAX_LINE_COUNTS[method]
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            assert node.attr == "__init__" or not node.attr.startswith("_")
        elif isinstance(node, ast.Import):
            assert not any(alias.name.startswith("everlearn") for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("everlearn"):
            assert node.module in PUBLIC_MODULES
            module = importlib.import_module(node.module)
            for alias in node.names:
                is_public_module = f"{node.module}.{alias.name}" in PUBLIC_MODULES
                assert is_public_module or alias.name in getattr(module, "__all__", vars(module))
                assert not alias.name.startswith("_")


@pytest.mark.parametrize(
    ("method", "batch_size", "epochs", "learning_rates"),
    [
        ("derpp", 32, 50, {0: 0.03, 34: 0.03, 35: 0.006, 44: 0.006, 45: 0.0012}),
        ("lucir", 128, 160, {0: 0.1, 79: 0.1, 80: 0.01, 119: 0.01, 120: 0.001}),
        ("podnet", 128, 160, {0: 0.1, 80: 0.0495}),
    ],
)
def test_the_published_schedule(method, batch_size, epochs, learning_rates):
    settings = Plan.make(method, recipe="paper").settings
    for schedule in (settings.first, settings.later):
        assert (schedule.batch_size, schedule.epochs) == (batch_size, epochs)
        actual = {
            epoch: schedule.lr * compute_lr_factor(schedule, epoch, epochs)
            for epoch in learning_rates
        }
        assert actual == pytest.approx(learning_rates, rel=1e-3)


def test_derpp_total_loss():
    plan = Plan.make("derpp")
    logits = torch.tensor([[0, 0], [1, 2], [math.log(3), 0]])
    tensors = {"logits": torch.zeros(3, 2), "logit_count": torch.tensor([0, 2, 2])}
    is_replayed = torch.tensor([False, True, True])
    batch = make_batch([0, 1, 0], 2, 2, is_replayed=is_replayed, tensors=tensors)
    stage = get_training_stage(plan, make_second_task(plan))
    loss = compute_stage_loss(stage, ExitOutput(logits, logits), None, batch)
    assert loss == approximate(1.586988)


@pytest.mark.parametrize(("is_replayed", "expected"), [(True, 1), (False, 0)])
def test_derpp_ignores_outputs_that_an_exemplar_predates(is_replayed, expected):
    logits = torch.tensor([[1.0, 2, 3]])
    tensors = {"logits": torch.zeros(1, 2), "logit_count": torch.tensor([1])}
    batch = make_batch([0], 3, 2, is_replayed=torch.tensor([is_replayed]), tensors=tensors)
    assert compute_logit_replay_loss(ExitOutput(logits, logits), None, batch) == expected


def test_derpp_stores_each_exemplars_logits_once_and_within_the_byte_budget():
    learner = train_tasks(make_learner("derpp", (), {"memory": "8kB"}), TASKS[:1])
    first = learner.state.memory
    expected = edits.compute_exit_logits(learner.state.main, first.pixels, learner.device)[:, -1]
    torch.testing.assert_close(first.tensors["logits"], expected, atol=1e-4, rtol=1e-4)

    memory = train_tasks(learner, TASKS[:2]).state.memory
    assert torch.equal(memory.tensors["logit_count"], torch.where(memory.labels < 2, 2, 4))
    old_logits = memory.select("a").tensors["logits"]
    assert torch.equal(old_logits[:, :2], first.tensors["logits"][: len(old_logits)])
    index_and_tensor_bytes = 16 + 4 * 4 + 8
    assert 7000 < (memory.pixels.get_lengths() + index_and_tensor_bytes).sum() <= 8000


def test_derpp_replays_each_exits_own_logits():
    learner = train_tasks(make_learner("derpp", ["exits"]), TASKS[:1])
    state, task = prepare_task(learner.state, make_images("cd"), 1, learner.plan, learner.device)
    stage = get_training_stage(learner.plan, task)
    stage = replace(stage, terms=[(1, compute_logit_replay_loss)])
    memory = state.memory
    is_replayed = torch.ones(len(memory), dtype=torch.bool)
    batch = make_batch(
        memory.labels.tolist(), 2, 2, is_replayed=is_replayed, tensors=memory.tensors
    )
    state.main.eval()
    with torch.no_grad():
        state.main.early[0].head.bias += 3
        losses = Objective(stage, state, learner.device)(memory.pixels.float(), batch)
    assert losses.tolist() == pytest.approx([9, 0, 0], abs=1e-3)


def test_derpp_skips_an_exit_whose_logits_were_not_stored():
    logits = torch.ones(1, 2)
    tensors = {"logits": torch.zeros(1, 2), "logit_count": torch.tensor([2])}
    batch = make_batch([0], 2, 2, is_replayed=torch.tensor([True]), tensors=tensors, exit_index=-2)
    assert compute_logit_replay_loss(ExitOutput(logits, logits), None, batch) == 0


def test_lode_total_loss():
    plan = Plan.make("lode", settings={"lode.within": 4, "lode.between": 0.5})
    stage = get_training_stage(plan, make_second_task(plan, n_old=1))
    # A new image of class 3 and an exemplar of class 0, with these probabilities.
    logits = torch.tensor([[0.4, 0.1, 0.2, 0.3], [0.25, 0.25, 0.4, 0.1]]).log() + 7
    batch = make_batch([3, 0], 4, 1, is_replayed=torch.tensor([False, True]))
    expected = -4 * math.log(0.3 / 0.6) - 0.5 * 3 * math.log(0.6) - math.log(0.25)
    assert compute_stage_loss(stage, ExitOutput(logits, logits), None, batch) == approximate(
        expected
    )
    assert (stage.schedule.batch_size, stage.replayed) == (32, 32)


def test_ancl_total_loss_and_auxiliary_schedule():
    plan = Plan.make("ancl", settings={"ancl.weight_decay": 0.25})
    task = make_second_task(plan)
    auxiliary, main = [stage for stage in plan.build_stages(task) if isinstance(stage, Train)]
    assert auxiliary.schedule == task.schedule.model_copy(update={"weight_decay": 0.25})
    assert main.schedule == task.schedule
    # At temperature 2, the student has (1/2, 1/2 | 1/4, 3/4) and the teacher (1/4, 3/4 | 1/2, 1/2).
    logits = 2 * torch.tensor([[1.0, 1, 1, 3]]).log()
    teacher_logits = 2 * torch.tensor([[1.0, 3, 1, 1]]).log()
    batch = replace(
        make_batch([3], 4, 2),
        prior=torch.tensor([0, 0, 0.5, 0.5]),
        class_task=torch.tensor([0, 0, 1, 1]),
    )
    old_divergence = math.log(0.5) / 4 + 3 * math.log(1.5) / 4
    new_cross_entropy = -(math.log(0.25) + math.log(0.75)) / 2
    expected = -math.log(0.9) + 4 * old_divergence + 2 * new_cross_entropy
    outputs = [ExitOutput(values, values) for values in (logits, teacher_logits)]
    assert compute_stage_loss(main, *outputs, batch) == approximate(expected)


@pytest.mark.filterwarnings("ignore:No images are held out")
def test_ancl_distills_from_both_networks_and_keeps_neither(monkeypatch):
    learner = train_tasks(make_learner("ancl", ["exits"], {"epochs": 1}), TASKS[:1])
    old = learner.state.main
    networks = {}

    def record_and_delete(context):
        networks.update(context.state.networks)
        delete_auxiliary_network(context)

    monkeypatch.setattr("everlearn.methods.ancl.delete_auxiliary_network", record_and_delete)
    state = train_tasks(learner, TASKS[:2]).state
    assert not {"teacher", "teachers", "auxiliary"} & state.networks.keys()
    pixels = make_images("cd", 2).pixels
    teachers_logits, old_logits, auxiliary_logits, main_logits = (
        edits.compute_exit_logits(network, pixels, learner.device)
        for network in (networks["teachers"], old, networks["auxiliary"], networks["main"])
    )
    expected = torch.cat([old_logits, auxiliary_logits[..., 2:]], 2)
    torch.testing.assert_close(teachers_logits, expected, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(auxiliary_logits, main_logits)
    assert torch.equal(networks["main"].head.weight[:2], old.head.weight)


@pytest.mark.parametrize("method", ["derpp", "lode"])
def test_cutmix_is_refused_before_training(method):
    with pytest.raises(UserError, match=r"Set later\.cutmix_every to 0"):
        make_learner(method, (), {"later.cutmix_every": 2}).learn(make_images("ab"))


def test_lucir_total_loss():
    plan = Plan.make("lucir", recipe="paper")
    cosines = torch.tensor([[0.6, 0.4, 0, -0.2]])
    output = ExitOutput(torch.tensor([[1.0, 0]]), cosines, {"similarities": cosines})
    teacher = ExitOutput(torch.tensor([[3.0, 4]]), cosines[:, :1])
    batch = make_batch([0], 4, 1)
    stage = get_training_stage(plan, make_second_task(plan, n_old=1))
    assert compute_stage_loss(stage, output, teacher, batch) == approximate(2.340327)
    assert LUCIR().compute_margin_ranking_loss(output, teacher, batch) == approximate(0.15)
    assert LUCIR().compute_margin_ranking_loss(output, teacher, make_batch([2], 4, 1)) == 0


@torch.no_grad()
def test_a_cosine_head_scales_the_cosines():
    head = CosineHead(2, 2, initial_scale=3)
    head.weight.copy_(torch.tensor([[[5.0, 0]], [[0, 0.1]]]))
    features = torch.tensor([[3.0, 4]])
    assert head(features)[0].tolist() == pytest.approx([1.8, 2.4])
    assert head.compute_extras(features)["similarities"][0].tolist() == pytest.approx([0.6, 0.8])


def test_a_retired_class_gets_no_gradient_in_a_cosine_head():
    head = CosineHead(2, 2)
    head.weight.data[0] = 0
    head(torch.tensor([[3.0, 4]])).sum().backward()
    assert head.weight.grad[0].count_nonzero() == 0


@torch.no_grad()
def test_podnet_class_score_and_loss():
    head = MultiProxyHead(2, 1, proxy_count=2)
    head.weight.copy_(torch.eye(2))
    assert head(torch.tensor([[1.0, 0]])).item() == approximate(-0.238406)
    scores = torch.tensor([[-0.5, -1, -2]])
    loss = compute_nca_loss(ExitOutput(scores, scores), None, make_batch([0], 3, 0))
    assert loss == approximate(0.604131)


def test_podnet_spatial_loss_and_its_gradient_at_zero():
    feature_map = torch.tensor([[[[1.0, 0], [0, 0]]]], requires_grad=True)
    output = make_map_output(feature_map)
    teacher = make_map_output(torch.tensor([[[[1.0, 0], [0, 2]]]]))
    assert pooled_outputs_distillation(output, teacher, None).item() == approximate(1.230824)
    pooled_outputs_distillation(output, make_map_output(feature_map.detach()), None).backward()
    assert feature_map.grad.count_nonzero() == 0


def test_podnet_weights_and_blocks_are_the_published_ones():
    plan = Plan.make("podnet", recipe="paper")
    stage = get_training_stage(plan, make_second_task(plan))
    assert [weight for weight, _ in stage.terms] == pytest.approx([1, 3 * 2**0.5, 2**0.5])
    network = BackboneNetwork(create_backbone("resnet32"), (32, 32))
    PODNet().prepare_network(
        Context(State({"main": network}, None, None, None), None, None, "main")
    )
    assert network.output_blocks == [5, 10, 14, 15]


def test_lucir_imprints_new_classes_and_freezes_old_ones():
    learner = train_tasks(make_learner("lucir"), TASKS[:1])
    old_weight = learner.state.main.head.weight.detach().clone()
    state, task = prepare_task(learner.state, make_images("cd"), 1, learner.plan, learner.device)
    for edit in (edits.grow_heads, edits.imprint_weights):
        apply_edit(edit, state, task, learner.device, Progress())
    features = edits.extract_features(state.main, task.data.select("c").pixels, learner.device)
    direction = F.normalize(F.normalize(features).mean(0), dim=0)
    expected = direction * old_weight.norm(dim=2).mean()
    torch.testing.assert_close(state.main.head.weight[2, 0], expected)
    assert torch.equal(train_tasks(learner, TASKS[:2]).state.main.head.weight[:2], old_weight)


def test_podnet_finetunes_on_balanced_images():
    learner = train_tasks(make_learner("podnet", (), {"memory": 20}), TASKS[:1])
    state, task = prepare_task(learner.state, make_images("cd"), 1, learner.plan, learner.device)
    (stage,) = [stage for stage in learner.plan.build_stages(task) if stage.role == "calibrate"]
    assert stage.feed(state, task).count_by_class().tolist() == [10] * 4
    assert stage.trained(state.main) == [state.main.head]


@pytest.mark.filterwarnings(
    "ignore:TLC is left", "ignore:Confidence is not", "ignore:The effect on"
)
@pytest.mark.parametrize(
    ("method", "addons"), [("derpp", []), ("lucir", ["exits"]), ("podnet", ["dlc"])]
)
def test_a_reopened_model_learns_and_exports_to_onnx(tmp_path, method, addons):
    directory = tmp_path / "model"
    create_photo_model(directory, write_photos(tmp_path / "1", "cde"), method, addons=addons)
    load_photo_model(directory).retire("d")
    model = load_photo_model(directory)
    model.learn(write_photos(tmp_path / "2", "ab"), max_drop=100)
    load_photo_model(directory).export(tmp_path / "model.onnx")
    pixels = make_images("abcez", 1).pixels
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    probabilities, _ = session.run(None, {"pixels": pixels.numpy()})
    np.testing.assert_allclose(
        probabilities, model.learner.predict(pixels).probabilities, atol=2e-3
    )
