"""l2p, dualprompt, coda-prompt, ease and rsiat: their formulas' values, invariants and costs."""

import functools
import math
from dataclasses import replace

import pytest
import torch
from helpers import (
    TASKS,
    TRANSFORMER_METHODS,
    assert_tensors_equal,
    make_images,
    make_learner,
    save_tiny_transformer,
)
from loss_inputs import approximate, compute_stage_loss, get_training_stage, make_second_task
from torch.nn import functional as F

from everlearn import Plan, UserError
from everlearn.core import Batch
from everlearn.methods.transformer.alignment import FeatureSampler, GaussianCosineHead
from everlearn.methods.transformer.coda_prompt import mix_components, sample_orthonormal_rows
from everlearn.methods.transformer.ease import SubspaceHead
from everlearn.methods.transformer.l2p import select_keys
from everlearn.methods.transformer.rsiat import Projector
from everlearn.methods.transformer.rsiat_losses import MarginLoss, compute_pair_loss
from everlearn.nn import BackboneNetwork, ExitOutput
from everlearn.nn.backbones.factory import create_backbone
from everlearn.nn.cost import count_macs
from everlearn.training.optimizer import compute_lr_factor

PROBE_PIXELS = make_images("abcdef", 2, seed=1).pixels
parametrize_methods = pytest.mark.parametrize(
    "method", [name for name in TRANSFORMER_METHODS if name != "adapted"]
)


def to_tensor(values):
    return torch.tensor(values, dtype=torch.float32)


def assert_values(actual, expected):
    torch.testing.assert_close(actual, torch.as_tensor(expected).to(actual), atol=1e-5, rtol=1e-5)


def make_batch(labels, prior):
    targets = F.one_hot(torch.tensor(labels), len(prior)).float()
    return Batch(targets, 0, to_tensor(prior), torch.empty(0))


def create_network(method, architecture="vit_tiny_patch16_224", **model_args):
    """Return the method's untrained network after `add_task`, and a plain one on its backbone."""
    directory = save_tiny_transformer(architecture, random_vectors=False, depth=2, **model_args)
    backbone = create_backbone(directory.name, pretrained=True)
    plan = Plan.make(method, settings=TRANSFORMER_METHODS[method])
    networks = (plan.method.create_network(backbone, (16, 16)), BackboneNetwork(backbone, (16, 16)))
    for network in networks:
        network.eval().add_task(2)
    return networks


@functools.cache
def get_trained_networks(method):
    """Return the network after each of three tasks, trained with weight decay."""
    settings = {"epochs": 2, "first.weight_decay": 0.1, "later.weight_decay": 0.1}
    learner = make_learner(method, (), settings)
    networks = []
    for names in TASKS:
        learner.learn(make_images(names, 4))
        networks.append(learner.state.main.eval())
    return networks


def test_l2p_selects_the_nearest_keys_and_subtracts_their_cosines():
    indices, cosines = select_keys(to_tensor([[3, 4]]), to_tensor([[1, 0], [0, 1], [-1, 0]]), 2)
    assert indices.tolist() == [[1, 0]]
    plan = Plan.make("l2p")
    output = ExitOutput(torch.empty(0), to_tensor([[9, 9, 1, 0]]), {"key_cosines": cosines})
    stage = get_training_stage(plan, make_second_task(plan))
    loss = compute_stage_loss(stage, output, None, make_batch([2], [0, 0, 0.5, 0.5]))
    assert loss == approximate(0.173262)


def test_l2p_classifies_the_mean_output_of_its_prompts():
    network, plain = create_network("l2p")
    model = plain.backbone.whole
    queries = plain.forward_last_exit(PROBE_PIXELS).features
    indices, _ = select_keys(queries, network.pool.keys, 2)
    prompts = network.pool.prompts[indices].flatten(1, 2) + model.pos_embed[:, :1]
    tokens = model._pos_embed(model.patch_embed(plain.normalize_images(PROBE_PIXELS)))
    outputs = model.norm(model.blocks(torch.cat([tokens[:, :1], prompts, tokens[:, 1:]], 1)))
    assert_values(network.forward_last_exit(PROBE_PIXELS).features, outputs[:, 1:5].mean(1))


@torch.no_grad()
def test_a_prefix_has_its_key_rows_before_its_value_rows():
    """Each of 5 tokens has the key 0 and the value 0. The prefix gets 3/4 of the attention."""
    network, _ = create_network("dualprompt")
    attention = network.backbone.transformer_blocks[0].attn
    attention.qkv.weight.zero_()
    attention.qkv.bias.copy_(to_tensor([1, 0, 0]).repeat_interleave(16))
    attention_outputs = []
    attention.proj.register_forward_pre_hook(lambda _, inputs: attention_outputs.extend(inputs))
    prefix = to_tensor([math.log(3 * 5) / math.sqrt(attention.head_dim), 4])
    network.forward_prefixed(torch.randn(1, 5, 16), prefix[:, None].expand(1, 1, 2, 16))
    assert_values(attention_outputs[0], torch.full((1, 5, 16), 3))


@torch.no_grad()
def test_dualprompt_copies_prefixes_and_selects_a_task_for_each_image():
    network, plain = create_network("dualprompt")
    first_task_features = network(PROBE_PIXELS)[0].features
    network.add_task(2)
    first, second = network.tasks
    assert torch.equal(first.prompts, second.prompts)
    assert not torch.equal(first.keys, second.keys)

    second.prompts.neg_()
    queries = plain.forward_last_exit(PROBE_PIXELS).features
    first.keys.copy_(queries[0])
    second.keys.copy_(queries[-1])
    second_task_features = network(PROBE_PIXELS)[0].features
    features = network.forward_last_exit(PROBE_PIXELS).features
    assert not torch.allclose(first_task_features, second_task_features)
    assert_values(features[0], first_task_features[0])
    assert_values(features[-1], second_task_features[-1])


def test_coda_prompt_weights_its_components_without_softmax():
    feature_weights = to_tensor([[[1, 0], [1, 1]]])
    keys = to_tensor([[[1, 0], [0, 1]]])
    prompts = to_tensor([[[1, 0, 0, 1], [0, 2, 2, 0]]])
    prefixes = mix_components(to_tensor([[3, 4]]), feature_weights, keys, prompts)
    assert_values(prefixes, [[[1, 1.6, 1.6, 1]]])


def test_coda_prompt_orthonormalizes_new_components():
    previous = torch.randn(2, 3, 5)
    rows = sample_orthonormal_rows(previous, 2)
    assert_values(rows @ rows.mT, torch.eye(2).expand(2, 2, 2))
    assert_values(rows @ previous.mT, torch.zeros(2, 2, 3))


def test_coda_prompt_refuses_more_components_than_the_width():
    network, _ = create_network("coda-prompt")
    for _ in range(7):
        network.add_task(1)
    with pytest.raises(UserError, match=r"Task 9 needs 18 orthogonal components.* width is 16"):
        network.add_task(1)


def create_subspace_head():
    head = SubspaceHead(2, other_weight=0.1)
    head.add_classes(1)
    head.add_features(to_tensor([[1, 0]]), torch.tensor([0]))
    head.add_classes(2)
    head.add_features(to_tensor([[1, 0, 2, 0], [0, 1, 0, 2]]), torch.tensor([1, 2]))
    return head


def test_ease_estimates_old_prototypes_and_weights_the_subspaces():
    head = create_subspace_head()
    assert_values(head.weight[0], [[1, 0], [1.462117, 0.537883]])
    assert_values(head(to_tensor([[1, 0, 0, 1]])), [[1.034526, 0.1, 1]])


def test_ease_erases_a_retired_class_from_the_estimates():
    head = create_subspace_head()
    head.erase_classes(torch.tensor([False, True, False]))
    assert_values(head.weight, [[[1, 0], [0, 2]], [[0, 0], [0, 0]], [[0, 1], [0, 2]]])


def test_ease_averages_new_images_of_a_known_class_into_its_prototypes():
    head = create_subspace_head()
    head.add_classes(0)
    head.add_features(to_tensor([[3, 2, 5, 6, 7, 8]]), torch.tensor([0]))
    assert_values(head.weight[0], [[2, 1], [5, 6], [7, 8]])
    assert_values(head.weight[1], [[1, 0], [2, 0], [7, 8]])


def test_rsiat_margin_loss():
    output = ExitOutput(None, None, {"similarities": to_tensor([[0.5, 0.45, 0.9]])})
    loss = MarginLoss(40, 0.1)(output, None, make_batch([0], [0.5, 0.5, 0]))
    assert float(loss) == approximate(2.126928)


@pytest.mark.parametrize(("labels", "expected"), [([0, 0, 1], 0.525), ([0, 1, 2], 0.4 / 3)])
def test_rsiat_pair_loss(labels, expected):
    output = ExitOutput(to_tensor([[1, 0], [0.6, 0.8], [0, 1]]), None)
    batch = make_batch(labels, [1, 1, 1])
    assert float(compute_pair_loss(output, None, replace(batch, exit_index=-2))) == approximate(
        expected
    )
    assert compute_pair_loss(output, None, batch) == 0
    weights = [get_trained_networks("rsiat")[0].get_loss_weights(epoch, 10) for epoch in (0, 1, 9)]
    assert weights == [[0, 1], [1 / 7, 1], [1, 1]]


def test_rsiat_later_loss_adds_the_projection_and_the_old_classes_cosines():
    extra = {
        "similarities": to_tensor([[0, 0, 0.5, 0.45]]),
        "projected_features": to_tensor([[3, 4]]),
        "projected_means": to_tensor([[-1, 0], [0, 1], [1, 1], [1, 1]]),
        "has_mean": torch.tensor([True, True, True, False]),
    }
    plan = Plan.make("rsiat")
    stage = get_training_stage(plan, make_second_task(plan))
    output = ExitOutput(to_tensor([[3, 2]]), None, extra)
    loss = compute_stage_loss(stage, output, None, make_batch([2], [0, 0, 0.5, 0.5]))
    assert loss == approximate(2.126928 + 2 + 0.4 * (0.8 - 0.6) / 2)


def test_rsiat_scales_only_the_gradients_of_the_projector():
    projector = Projector(3, gradient_scale=0.25)
    x = torch.randn(2, 3)
    parameters = list(projector.parameters())
    actual = projector(x)
    expected = x + projector.mlp(x).sigmoid()
    assert torch.equal(actual, expected)
    gradients = [torch.autograd.grad(output.sum(), parameters) for output in (actual, expected / 4)]
    torch.testing.assert_close(*gradients)


def test_rsiat_shifts_a_mean_by_the_displacements_near_it():
    head = GaussianCosineHead(2, 40)
    head.add_classes(2)
    head.add_features(torch.zeros(1, 2), torch.tensor([0]))
    previous_features = to_tensor([[0, 0], [4, 0]])
    head.compensate_drift(previous_features, previous_features + torch.eye(2))
    assert_values(head.means, [[0.622458, 0.377542], [0, 0]])


def test_rsiat_pools_a_class_over_tasks_and_erases_it():
    head = GaussianCosineHead(3, 40)
    head.add_classes(2)
    features = torch.randn(9, 3)
    head.add_features(features[:5], torch.tensor([1, 0, 0, 0, 0]))
    head.add_features(features[5:], torch.tensor([0, 0, 0, 0]))
    assert_values(head.means, torch.stack([features[1:].mean(0), features[0]]))
    covariances = torch.stack([features[1:].T.cov(), torch.zeros(3, 3)])
    assert_values(head.factors @ head.factors.mT, covariances + 1e-3 * torch.eye(3))
    head.erase_classes(torch.tensor([True, False]))
    assert not any(tensor[0].any() for tensor in (head.image_counts, head.means, head.factors))


def test_rsiat_samples_each_class_around_its_scaled_mean():
    network, _ = create_network("rsiat")
    network.add_task(1)
    head = network.head
    head.add_features(3 + torch.randn(12, 16) / 2, torch.arange(12) % 3)
    samples = FeatureSampler(network)(torch.empty(3 * 4000))[0].features.unflatten(0, (-1, 3))
    expected_means = to_tensor([[0.95], [0.95], [1]]) * head.means
    torch.testing.assert_close(samples.mean(0), expected_means, atol=0.06, rtol=0)
    expected_covariance = head.factors[1] @ head.factors[1].T
    torch.testing.assert_close(samples[:, 1].T.cov(), expected_covariance, atol=0.06, rtol=0)


@pytest.mark.parametrize("method", ["ease", "rsiat"])
def test_new_adapters_leave_the_features_unchanged(method):
    network, plain = create_network(method)
    expected = plain.forward_last_exit(PROBE_PIXELS).features
    assert torch.equal(network.forward_last_exit(PROBE_PIXELS).features, expected)
    trained = get_trained_networks(method)[0]
    assert not torch.equal(trained.forward_last_exit(PROBE_PIXELS).features, expected)


@parametrize_methods
@torch.no_grad()
def test_a_prediction_does_not_depend_on_its_batch(method):
    network = get_trained_networks(method)[-1]
    single_logits = [network.forward_last_exit(image).logits for image in PROBE_PIXELS.split(1)]
    logits = network.forward_last_exit(PROBE_PIXELS).logits
    torch.testing.assert_close(torch.cat(single_logits), logits, atol=1e-4, rtol=1e-4)


@parametrize_methods
def test_the_backbone_stays_bit_identical_under_weight_decay(method):
    network = get_trained_networks(method)[-1]
    initial_backbone = create_network(method)[0].backbone
    assert_tensors_equal(network.backbone.state_dict(), initial_backbone.state_dict())
    assert not network.temporary


@pytest.mark.parametrize("method", ["dualprompt", "coda-prompt", "ease"])
def test_earlier_tasks_stay_bit_identical_under_weight_decay(method):
    networks = get_trained_networks(method)
    for index, network in enumerate(networks[:-1]):
        expected = network.tasks[index].state_dict()
        assert_tensors_equal(networks[-1].tasks[index].state_dict(), expected)


@pytest.mark.parametrize("method", ["l2p", "dualprompt", "coda-prompt"])
def test_the_loss_has_a_gradient_for_every_trained_prompt_and_key(method):
    network, _ = create_network(method)
    plan = Plan.make(method)
    stage = get_training_stage(plan, make_second_task(plan))
    inputs = (network(PROBE_PIXELS[1:3])[0], None, make_batch([0, 1], [0.5, 0.5]))
    sum(weight * function(*inputs) for weight, function in stage.terms).backward()
    for name, parameter in torch.nn.ModuleList(stage.trained(network)).named_parameters():
        assert not parameter.numel() or parameter.grad.any(), name


@pytest.mark.parametrize(
    ("method", "pass_count"),
    [("l2p", 2.8), ("dualprompt", 2), ("coda-prompt", 2), ("ease", 3), ("rsiat", 1)],
)
def test_multiply_adds_count_every_pass(method, pass_count):
    """After three tasks. l2p's second pass has 9 tokens instead of 5."""
    embedding_macs = 4 * 3 * 8 * 8 * 16
    pass_macs = count_macs(create_network(method)[1], (16, 16)).direct - embedding_macs
    macs = count_macs(get_trained_networks(method)[-1], (16, 16)).direct - embedding_macs
    assert pass_count <= macs / pass_macs <= 1.07 * pass_count


@parametrize_methods
@pytest.mark.parametrize(
    ("architecture", "model_args"),
    [
        ("vit_small_patch14_reg4_dinov2", {}),
        ("vit_tiny_patch16_224", {"class_token": False, "global_pool": "avg", "pre_norm": True}),
    ],
)
def test_other_vits_give_equal_features_in_training_and_inference(method, architecture, model_args):
    network, _ = create_network(method, architecture, **model_args)
    features = network.forward_last_exit(PROBE_PIXELS).features
    assert features.shape == (len(PROBE_PIXELS), network.width)
    assert_values(network(PROBE_PIXELS)[-1].features, features)


@pytest.mark.parametrize(
    ("method", "settings", "message"),
    [
        ("ease", {"backbone": "mini", "pretrained": False}, "plain timm ViT, which the backbone"),
        ("dualprompt", {"dualprompt.task_blocks": 2}, "task_blocks is 3, but the backbone has 2"),
        ("coda-prompt", {"coda-prompt.blocks": 3}, "blocks is 3, but the backbone has 2"),
        ("l2p", {"l2p.top_k": 5}, "top_k is 5, above pool_size"),
    ],
)
def test_an_impossible_architecture_is_refused(method, settings, message):
    with pytest.raises(UserError, match=message):
        make_learner(method, (), settings).learn(make_images("ab", 1))


@pytest.mark.parametrize(
    "settings",
    [
        {"locked": 0.5},
        {"later.backbone_lr": 0.1},
        {"rsiat.projector_gradient_scale": 0.5, "later.optimiser": "adamw"},
    ],
)
def test_a_setting_without_effect_is_refused(settings):
    with pytest.raises(UserError, match="has no effect"):
        Plan.make("rsiat", settings=settings)


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        ("l2p", ("adamw", 5, 16, 0, 0.001875)),
        ("dualprompt", ("adamw", 5, 24, 0, 0.001)),
        ("coda-prompt", ("adamw", 20, 128, 0, 0.001 * math.cos(math.pi / 4))),
        ("ease", ("sgd", 20, 48, 5e-4, 0.025 / 2)),
        ("rsiat", ("sgd", 30, 64, 1.714e-4, 0.01846 / 2)),
    ],
)
def test_the_default_schedule_is_the_published_one(method, expected):
    """The last value is the learning rate after half of the steps."""
    schedule = Plan.make(method).settings.later
    lr = schedule.lr * compute_lr_factor(schedule, 0, 1)
    actual = (schedule.optimiser, schedule.epochs, schedule.batch_size, schedule.weight_decay, lr)
    assert actual == pytest.approx(expected)
