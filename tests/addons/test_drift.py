"""The drift correction: its statistics, and the add-on `drift`."""

import copy
import functools

import pytest
import torch
from helpers import TASKS, assert_tensors_equal, make_images, make_learner, train_tasks

from everlearn import Plan
from everlearn.edits.drift import fit_factors
from everlearn.nn.backbones.base import Backbone
from everlearn.nn.corrected_network import CorrectedNetwork
from everlearn.nn.discriminant_head import DiscriminantHead
from everlearn.nn.moments import pool_moments
from everlearn.nn.network import BackboneNetwork

TEST_IMAGES = make_images("abcdef", 10, seed=1)
LABELS = torch.arange(3).repeat(400)


def sample_features():
    return 3 * torch.eye(3, 4)[LABELS] + torch.randn(len(LABELS), 4) * torch.arange(1, 5) / 2


def create_head(features):
    head = DiscriminantHead(4, 3)
    head.add_features(features, LABELS)
    return head


@functools.cache
def get_trained_learner(method, *addons):
    return train_tasks(make_learner(method, addons))


def test_recurring_classes_give_the_statistics_of_all_their_features():
    features = sample_features()
    features[500:] += 1
    head = DiscriminantHead(4, 3)
    for rows in (slice(2), slice(2, 500), slice(500, None)):
        head.add_features(features[rows], LABELS[rows])
    means = torch.stack([features[label == LABELS].mean(0) for label in range(3)])
    assert head.counts.tolist() == [400] * 3
    torch.testing.assert_close(head.means, means)
    torch.testing.assert_close(head.covariance, (features - means[LABELS]).T.cov(correction=0))


def test_statistics_follow_an_affine_drift_that_is_seen_on_other_classes():
    matrix = torch.eye(4) + torch.randn(4, 4) / 2
    features = sample_features()
    other_features = 2 * torch.randn(2000, 4) - 1
    head = create_head(features)
    head.move_statistics(other_features, other_features @ matrix + 5)
    expected = create_head(features @ matrix + 5)
    torch.testing.assert_close(head.means, expected.means, atol=0.02, rtol=0)
    torch.testing.assert_close(head.covariance, expected.covariance, atol=0.03, rtol=0)


def test_unpredictable_drift_widens_the_covariance():
    head = create_head(sample_features())
    expected = head.covariance + 0.25 * torch.eye(4)
    other_features = 3 * torch.randn(5000, 4)
    head.move_statistics(other_features, other_features + torch.randn(5000, 4) / 2)
    torch.testing.assert_close(head.covariance, expected, atol=0.05, rtol=0)


def test_solved_logits_are_the_gaussian_posterior_for_equidistant_means():
    head = DiscriminantHead(4, 2)
    head.counts += 1e6
    head.means = torch.tensor([[1.0, 0, 2, 0], [0, 1, 0, 0]])
    head.covariance = torch.eye(4) + 0.5
    head.solve_weights()
    features = torch.randn(5, 4)
    gaussians = torch.distributions.MultivariateNormal(head.means, head.covariance)
    expected = gaussians.log_prob(features[:, None]).softmax(1)
    torch.testing.assert_close(head(features).softmax(1), expected, atol=0.005, rtol=0)


def test_moments_of_a_known_map_and_of_its_flip():
    feature_map = torch.tensor([[[[4.0, 2], [0, 2]]]])
    assert pool_moments(feature_map)[0].tolist() == pytest.approx(
        [2, 0.5**0.5, 0, 0, 6**0.5], abs=1e-5
    )
    feature_map = torch.randn(2, 3, 5, 4)
    torch.testing.assert_close(pool_moments(feature_map.flip(3)), pool_moments(feature_map))


def test_factors_recover_the_combination_that_generated_the_labels():
    terms = torch.randn(4000, 5, 4)
    expected = torch.tensor([1.5, 0.5, -1, 0])
    labels = torch.distributions.Categorical(logits=terms @ expected).sample()
    torch.testing.assert_close(fit_factors(terms, labels), expected, atol=0.1, rtol=0)


def test_each_exit_reads_the_moments_of_the_blocks_before_it():
    main = get_trained_learner("replay", "exits").state.main.eval()
    corrected = CorrectedNetwork(main, max_features=400)
    corrected.base_factors += 2
    pixels = TEST_IMAGES.pixels[:3]
    maps = main.backbone.forward_intermediates(main.normalize_images(pixels))[1:-1]
    outputs = zip(corrected.forward_all_exits(pixels), main(pixels), (2, 3, 6), strict=True)
    for output, base_output, map_count in outputs:
        moments = torch.cat([pool_moments(x) for x in reversed(maps[:map_count])], 1)
        torch.testing.assert_close(output.features, moments[:, :400])
        torch.testing.assert_close(output.logits, 2 * base_output.logits)


def test_a_foreign_backbone_gives_its_own_features_averaged_to_the_limit():
    main = BackboneNetwork(Backbone({}, [torch.nn.Conv2d(3, 7, 3)]), (16, 16))
    main.add_task(2)
    pixels = TEST_IMAGES.pixels[:3]
    features = main.forward_last_exit(pixels).features
    assert CorrectedNetwork(main, 7).forward_last_exit(pixels).features.equal(features)
    averaged = CorrectedNetwork(main, 4).forward_last_exit(pixels).features
    torch.testing.assert_close(averaged, features[:, :6].unflatten(1, (3, 2)).mean(2))


def test_it_gains_without_exemplars_and_leaves_the_training_unchanged():
    corrected = get_trained_learner("finetune", "drift")
    plain = get_trained_learner("finetune")
    assert_tensors_equal(corrected.state.main.state_dict(), plain.state.main.state_dict())
    trained_logits = corrected.predictor("trained_heads").predict(TEST_IMAGES.pixels).logits
    assert trained_logits.equal(plain.predict(TEST_IMAGES.pixels).logits)
    assert corrected.evaluate(TEST_IMAGES).accuracy >= plain.evaluate(TEST_IMAGES).accuracy + 5
    assert list(corrected.state.networks) == ["main", "corrected"]


def test_exits_default_to_it_and_keep_tlc_as_views():
    learner = get_trained_learner("replay", "exits")
    with_tlc = train_tasks(make_learner("replay", ["exits"], {"exits.tlc": "auto"}))
    assert list(learner.state.serving.views) == ["served", "trained_heads", "without_tlc"]
    assert list(with_tlc.state.networks) == ["main"]
    for view, expected_view in (("trained_heads", "served"), ("without_tlc", "without_tlc")):
        expected = with_tlc.predictor(expected_view).predict(TEST_IMAGES.pixels).logits
        assert learner.predictor(view).predict(TEST_IMAGES.pixels).logits.equal(expected)
    assert learner.evaluate(TEST_IMAGES).accuracy >= 90
    assert Plan.make("replay", ["exits"], "paper").addons["exits"].tlc == "on"


def test_exits_leave_it_out_where_dlc_is_served():
    learner = train_tasks(make_learner("replay", ["dlc", "exits"], {"epochs": 1}), TASKS[:1])
    assert list(learner.state.networks) == ["main", "dlc"]


def test_a_retired_class_stays_erased_and_merged_classes_keep_their_statistics():
    learner = copy.copy(get_trained_learner("replay", "exits"))
    learner.retire(["a"])
    learner.merge(["b", "c"], "x")
    learner.learn(make_images("dg"))
    for head in learner.predictor().network.get_heads():
        assert not any(tensor[0].any() for tensor in (head.means, head.weight, head.bias))
        assert (head.counts[1:] > 0).all()
        assert head.counts[3] > 1.5 * head.counts[4]
    merged_pixels = TEST_IMAGES.select("bc").pixels
    assert learner.predict(merged_pixels).labels.count("x") >= 18


def test_a_locked_backbone_keeps_its_statistics():
    learner = train_tasks(make_learner("finetune", ["drift"], {"locked": 1}), TASKS[:1])
    means = learner.predictor().network.get_heads()[0].means
    train_tasks(learner, TASKS[:2])
    assert learner.predictor().network.get_heads()[0].means[:2].equal(means)
