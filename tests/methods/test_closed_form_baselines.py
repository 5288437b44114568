"""simplecil, ranpac, acil, fecam and fetril, against values computed from their formulas."""

import math

import pytest
import torch
from helpers import TASKS, get_vit_settings, make_images, make_learner, train_tasks
from torch.nn import functional as F

from everlearn import Learner, Plan, UserError
from everlearn.core import FeatureStatistics
from everlearn.methods.closed_form.fecam import MahalanobisHead, shrink_covariance
from everlearn.methods.closed_form.fetril import SupportVectorHead, translate_features
from everlearn.methods.closed_form.ridge import RidgeHead
from everlearn.methods.closed_form.simplecil import PrototypeHead
from everlearn.nn.adapters import BottleneckAdapter
from everlearn.nn.backbones.factory import create_backbone

PROBE_PIXELS = make_images("abcdef", 2, seed=1).pixels


@torch.no_grad()
def fit_head(head, *tasks):
    """Fit `head`, which has no classes, to each pair of features and labels in turn."""
    statistics = head.create_statistics()
    for features, labels in tasks:
        labels = torch.as_tensor(labels)
        head.add_classes(max(0, int(labels.max()) + 1 - head.class_count))
        statistics = head.fit_task(statistics, torch.as_tensor(features).float(), labels)
    return head


def assert_values(actual, expected):
    torch.testing.assert_close(actual, torch.as_tensor(expected).to(actual), atol=1e-5, rtol=1e-5)


def test_simplecil_scores_the_cosine_to_the_mean_of_unnormalized_features():
    head = fit_head(PrototypeHead(2), ([[1, 0], [3, 2]], [0, 0]), ([[0, 2]], [1]))
    assert_values(head(torch.tensor([[1.0, 1]])), [[0.948683, 0.707107]])


def test_ranpac_solves_ridge_regression_on_rectified_projections():
    head = RidgeHead(2, 0, width=3, fixed_penalty=1)
    head.projection.copy_(torch.tensor([[1, 0, 1], [0, 1, -1]]))
    fit_head(head, ([[1, 0]], [0]), ([[0, 1], [1, 2]], [1, 1]))
    assert_values(head.weight.T, [[3 / 11, 0], [-1 / 11, 1 / 2], [4 / 11, 0]])
    assert_values(head(torch.tensor([[2.0, 1]])), [[0.818182, 0.5]])


@pytest.mark.parametrize("width", [8, 40])  # the primal and the dual form
def test_ranpac_validation_errors_equal_those_of_separate_solves(width):
    head = RidgeHead(4, 3, width)
    features = torch.randn(30, 4)
    labels = torch.arange(30) % 3
    errors = head.compute_validation_errors(features[:24], labels[:24], features[24:], labels[24:])
    assert list(errors) == [10.0**exponent for exponent in range(-8, 9)]
    training, validation = head.expand_features(features).double().split(24)
    targets, expected = F.one_hot(labels).double().split(24)
    for penalty in (0.01, 1, 1000):
        gram = training.T @ training + penalty * torch.eye(width).double()
        predicted = validation @ torch.linalg.solve(gram, training.T @ targets)
        assert errors[penalty] == pytest.approx(float(F.mse_loss(predicted, expected)))


def test_ranpac_selects_a_larger_penalty_for_noisier_features():
    labels = torch.arange(100) % 2
    noise = torch.randn(100, 40)
    penalties = []
    for noise_scale in (1e-3, 10):
        features = F.one_hot(labels, 40) + noise_scale * noise
        penalties.append(float(fit_head(RidgeHead(40, 0, width=0), (features, labels)).penalty))
    assert penalties[0] < 1 < 1000 < penalties[1]


def test_acil_equals_the_recursive_solution():
    head = fit_head(RidgeHead(2, 0, width=0, fixed_penalty=1), ([[1, 0]], [0]), ([[1, 1]], [1]))
    assert_values(head.weight.T, [[0.4, 0.2], [-0.2, 0.4]])
    projection = Plan.make("acil").method.create_head(16, 0).projection
    assert projection.shape == (16, 8192)
    assert 0.249 < projection.abs().max() <= 0.25


def test_fecam_with_square_roots_shrinks_twice():
    shrunk = shrink_covariance(shrink_covariance(torch.tensor([[1.0, 1], [1, 4]]), 1, 1), 1, 1)
    assert_values(shrunk, [[8.5, 4], [4, 11.5]])
    head = MahalanobisHead(2, 0, off_diagonal_shrinkage=1, square_root=True)
    fit_head(head, ([[1, 1], [4, 25], [9, 9]], [0, 0, 0]))
    assert_values(head(torch.tensor([[16.0, 9]])), [[-0.219105]])


def test_fecam_on_signed_features_uses_the_statistics_of_unit_vectors():
    features = torch.randn(9, 3)
    head = fit_head(MahalanobisHead(3, 0), (features[:4], [0] * 4), (features[4:8], [0] * 4))
    vectors = F.normalize(features)
    covariance = vectors[:8].T.cov()
    covariance += covariance.diag().mean() * torch.eye(3)
    correlation = covariance / torch.outer(covariance.diag(), covariance.diag()).sqrt()
    offset = vectors[8] - vectors[:8].mean(0)
    assert_values(head(features[8:])[0, 0], -offset @ correlation.inverse() @ offset)


@pytest.mark.parametrize("copy_count", [1, 7])
def test_fecam_uses_the_identity_for_a_class_without_variance(copy_count):
    head = fit_head(MahalanobisHead(2, 0), ([[1, 3]] * copy_count, [0] * copy_count))
    assert_values(head(torch.tensor([[1.0, 0]])), [[2 / math.sqrt(10) - 2]])


def test_fetril_translates_the_nearest_new_class():
    features = torch.tensor([[1.0, 1], [3, 1], [0, 2], [0, 4]])
    labels = torch.tensor([1, 1, 2, 2])
    statistics = FeatureStatistics.create_empty(2)
    statistics = statistics.add_features(torch.tensor([[4, 0]]), torch.tensor([0]), 1)
    statistics = statistics.add_features(features, labels, 3)
    translated, translated_labels = translate_features(statistics, features, labels)
    assert_values(translated, [[3, 0], [5, 0], *features.tolist()])
    assert translated_labels.tolist() == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize("class_count", [2, 3])
def test_fetril_minimizes_the_squared_hinge_loss_of_each_class(class_count):
    features = torch.randn(30, 4)
    labels = torch.arange(30) % class_count
    head = fit_head(SupportVectorHead(4, 0, hinge_weight=2), (features, labels))
    margins = (2 * F.one_hot(labels) - 1) * head(features)
    penalty = (head.weight.square().sum() + head.bias.square().sum()) / 2
    (2 * (1 - margins).relu().square().sum() + penalty).backward()
    assert head.weight.grad.abs().max() < 0.01 < head.weight.abs().max()


def test_new_adapters_leave_the_features_unchanged_and_read_the_residual_stream():
    assert 12 * sum(map(torch.numel, BottleneckAdapter(768).parameters())) == 1_189_632
    backbone = create_backbone(get_vit_settings("simplecil")["backbone"], pretrained=True).eval()
    images = torch.rand(2, 3, 16, 16)
    expected = backbone.forward_intermediates(images)[-1]
    backbone.add_adapters(4)
    assert torch.equal(backbone.forward_intermediates(images)[-1], expected)

    adapted = backbone.transformer_blocks[0]
    torch.nn.init.normal_(adapted.adapter.up.weight)
    tokens = backbone.embed_images(images)
    stream = tokens + adapted.block.attn(adapted.block.norm1(tokens))
    term = 0.1 * (stream @ adapted.adapter.down.weight.T).relu() @ adapted.adapter.up.weight.T
    assert_values(adapted(tokens), adapted.block(tokens) + term)


def test_ranpac_trains_only_its_adapters_and_only_in_the_first_task():
    settings = get_vit_settings("ranpac")
    learner = train_tasks(make_learner("ranpac", (), settings), TASKS[:1])
    first_weights = learner.state.main.backbone.state_dict()
    backbone = train_tasks(learner, TASKS[:2]).state.main.backbone
    torch.testing.assert_close(backbone.state_dict(), first_weights, rtol=0, atol=0)
    pretrained = create_backbone(settings["backbone"], pretrained=True).whole.state_dict()
    torch.testing.assert_close(backbone.whole.state_dict(), pretrained, rtol=0, atol=0)
    assert all(block.adapter.up.weight.any() for block in backbone.transformer_blocks)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("method", ["ranpac", "fecam"])
def test_heads_are_solved_on_the_device_of_the_network(method):
    learner = train_tasks(make_learner(method, (), get_vit_settings(method), device="cuda"))
    estimator = learner.state.estimator
    assert estimator.statistics[-1].packed_moments.is_cuda
    assert all(tensor.is_cuda for tensor in estimator.solve(-1).values())


@pytest.mark.parametrize("method", ["simplecil", "fecam", "acil"])
def test_incremental_and_joint_learning_agree(method):
    settings = get_vit_settings("simplecil")
    incremental = train_tasks(make_learner(method, (), settings))
    joint = make_learner(method, (), settings)
    images = [make_images(names) for names in TASKS]
    names = [task.classes[label] for task in images for label in task.labels]
    joint.learn(type(images[0]).from_arrays(torch.cat([task.pixels for task in images]), names))
    logits = incremental.predict(PROBE_PIXELS).logits
    torch.testing.assert_close(logits, joint.predict(PROBE_PIXELS).logits, atol=1e-3, rtol=1e-3)
    single_logits = incremental.predict(PROBE_PIXELS[:1]).logits
    torch.testing.assert_close(single_logits, logits[:1], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("method", ["simplecil", "fecam", "acil", "fetril"])
def test_retiring_erases_a_class_and_learning_continues(method, tmp_path):
    learner = make_learner(method, (), get_vit_settings("simplecil"), tmp_path)
    learner.learn(make_images("abc", 8))
    learner.retire(["b"])
    learner = Learner.load(tmp_path, device="cpu", precision="float32")
    learner.learn(make_images("d", 8))
    assert not learner.state.estimator.statistics[0].sums[1].any()
    assert not learner.state.main.head.weight[1].any()
    assert learner.evaluate(make_images("acd", 5, seed=1)).accuracy > 90


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("acil", {"later.lr": 0.1}),
        ("fecam", {"first.epochs": 3}),
        ("ranpac", {"locked": 0.5}),
        ("ranpac", {"ranpac.adapter": False, "augment.shift": 2}),
        ("ranpac", {"ranpac.adapter": False, "ranpac.adapter_width": 2}),
        ("acil", {"resize": "bicubic"}),
    ],
)
def test_a_setting_without_effect_is_refused(method, settings):
    with pytest.raises(UserError, match=f"{list(settings)[-1]} has no effect"):
        Plan.make(method, settings=settings)


def test_adapters_on_a_convolutional_backbone_are_refused():
    learner = make_learner("ranpac", (), {"ranpac.adapter": True})
    with pytest.raises(UserError, match=r"set ranpac\.adapter=false"):
        learner.rehearse(make_images("ab", 2))
