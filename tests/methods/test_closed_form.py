"""Closed-form heads and their calibration, on synthetic features."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from everlearn import Images
from everlearn.core import Calibration
from everlearn.methods.frozen.discriminant import Solution, solve_discriminant
from everlearn.methods.frozen.estimator import GaussianEstimator

WIDTH = 24


def fit_estimator(features, labels, task_rows=None, batch_size=7):
    """Learn `features`, (image, width) or (image, view, width), in one task for each row set."""
    features = features.view(len(labels), -1, WIDTH)
    estimator = GaussianEstimator.create_empty([WIDTH], 0.2, features.shape[1])
    images = Images(
        pixels=torch.empty(len(labels), 0, 0, 3),
        labels=labels,
        classes=tuple(map(str, range(int(labels.max()) + 1))),
        files=torch.arange(len(labels)) * 7919 % 100_003,
    )
    for rows in task_rows or [torch.arange(len(labels))]:
        batches = ([batch] for batch in features[rows].split(batch_size))
        estimator = estimator.update(images.select_rows(rows), batches)
    return estimator


def compute_logits(estimator, features):
    return Solution(**estimator.solve(0)).compute_logits(F.normalize(features).double())


def make_features(centers, object_count, duplicate_count):
    """Return `duplicate_count` near-duplicates of `object_count` objects a class, and labels."""
    objects = centers.repeat_interleave(object_count, 0)
    features = (objects + 1.5 * torch.randn_like(objects)).repeat_interleave(duplicate_count, 0)
    labels = torch.arange(len(centers)).repeat_interleave(object_count * duplicate_count)
    return features + 0.3 * torch.randn_like(features), labels


def make_views(features, view_count):
    return features[:, None] + torch.randn(len(features), view_count, WIDTH)


def compute_accuracy(logits, labels):
    return float((logits.argmax(-1) == labels).float().mean())


def solve_isotropic(means):
    return solve_discriminant(means.double(), torch.eye(WIDTH).double(), 100, 0.1)


def test_logits_are_relative_mahalanobis_distances_to_equalized_means():
    means = torch.randn(5, WIDTH).double()
    x = torch.randn(9, WIDTH).double()
    scatter = torch.randn(WIDTH, 99).double().cov() * 1e6
    covariance = scatter / 1e6
    covariance = 0.8 * covariance + 0.2 * covariance.trace() / WIDTH * torch.eye(WIDTH)
    total_covariance = covariance + means.T.cov(correction=0)

    def compute_distances(offsets, covariance):
        return (offsets @ covariance.inverse() * offsets).sum(-1)

    center = means.mean(0)
    squared_distances = compute_distances(means - center, covariance)
    distances = (squared_distances + squared_distances.mean() / 4).sqrt()
    scales = distances.mean() / distances
    equalized_means = center + (means - center) * scales[:, None]
    expected = compute_distances(x[:, None] - equalized_means, covariance)
    expected += squared_distances.mean() / 4 * (1 - scales) ** 2
    expected -= 0.9 * compute_distances(x - center, total_covariance)[:, None]
    logits = solve_discriminant(means, scatter, 10**6 - 1, 0.2).compute_logits(x)
    torch.testing.assert_close(logits, -expected / 2 * 25 / WIDTH, atol=1e-4, rtol=1e-4)


def test_score_normalization_subtracts_one_cohort_term_from_all_logits():
    means = torch.randn(5, WIDTH).double()
    x = torch.randn(9, WIDTH).double()
    arguments = (means, 1e6 * torch.eye(WIDTH).double(), 10**6 - 1, 0.2)  # a unit covariance
    offsets = means - means.mean(0)
    centered = x - means.mean(0)
    total_covariance = torch.eye(WIDTH) + means.T.cov(correction=0)
    background = (centered @ total_covariance.inverse() * centered).sum(1)
    cohort = (centered @ offsets.T).square().mean(1) / (offsets @ offsets.T).square().mean()
    expected = 0.05 * background - 0.1 * offsets.square().sum(1).mean() * cohort
    plain = solve_discriminant(*arguments).compute_logits(x)
    normalized = solve_discriminant(*arguments, normalizes_scores=True).compute_logits(x)
    torch.testing.assert_close(
        normalized, plain + expected[:, None] / 2 * 25 / WIDTH, atol=1e-4, rtol=1e-4
    )


def test_atypical_features_do_not_go_to_the_class_nearest_to_the_center():
    means = torch.eye(WIDTH)[:8] * torch.tensor([4.0, 4, 4, 4, 4, 4, 4, 1])[:, None]
    features = means.mean(0).lerp(means, 0.25)
    assert torch.cdist(features, means).argmin(1).tolist() == [7] * 8
    logits = solve_isotropic(means).compute_logits(features.double())
    assert logits.argmax(1).tolist() == list(range(8))


def test_class_between_two_others_keeps_a_decision_region():
    def make_points(*coordinates):
        return torch.tensor(coordinates).double()[:, None] * torch.eye(WIDTH)[0]

    logits = solve_isotropic(make_points(-1, 0, 1)).compute_logits(make_points(-1, -0.2, 0, 0.2, 1))
    assert logits.argmax(1).tolist() == [0, 1, 1, 1, 2]


def test_classes_stay_separable_if_the_center_crop_of_one_resembles_the_other():
    small, large, larger = 1 + torch.arange(3)[:, None] * torch.eye(WIDTH)[0] / 2
    views = torch.stack([small, large, large, larger]).view(2, 2, WIDTH).repeat_interleave(40, 0)
    views += 0.03 * torch.randn_like(views)
    labels = torch.arange(2).repeat_interleave(40)
    logits = compute_logits(fit_estimator(views, labels), views[:, 0])
    assert compute_accuracy(logits, labels) > 0.95


@settings(max_examples=10)
@given(st.integers(0, 1000), st.integers(2, 4), st.integers(1, 2))
def test_any_split_into_tasks_is_bit_identical(seed, task_count, view_count):
    torch.manual_seed(seed)
    features, labels = make_features(torch.randn(3, WIDTH), 20, 4)
    features = make_views(features, view_count)
    expected = fit_estimator(features, labels).to_tensors()
    task_rows = torch.randperm(len(labels)).chunk(task_count)
    actual = fit_estimator(features, labels, task_rows).to_tensors()
    assert [name for name in expected if not torch.equal(expected[name], actual[name])] == []


@pytest.mark.parametrize("view_count", [1, 2])
def test_subtracting_a_fold_equals_never_adding_it(view_count):
    features, labels = make_features(torch.randn(3, WIDTH), 6, 2)
    estimator = fit_estimator(make_views(features, view_count), labels)
    sample = estimator.sample
    is_held_out = sample.assign_folds() == 0
    reference = fit_estimator(sample.vectors[0][~is_held_out].float(), sample.labels[~is_held_out])
    solution = estimator.solve_without(0, sample.select_rows(is_held_out), sample)
    expected = reference.solve(0)["weight"] * reference.temperatures
    actual = solution.weight * estimator.temperatures
    torch.testing.assert_close(actual, expected, atol=0.02, rtol=0.01)


@pytest.mark.parametrize("duplicate_count", [8, 60])
def test_near_duplicates_do_not_inflate_the_cross_validated_accuracy(duplicate_count):
    centers = torch.randn(30, WIDTH)
    features, labels = make_features(centers, 6, duplicate_count)
    estimator = fit_estimator(features, labels, batch_size=500)
    test_features, test_labels = make_features(centers, 50, 1)
    test_accuracy = compute_accuracy(compute_logits(estimator, test_features), test_labels)
    assert compute_accuracy(compute_logits(estimator, features), labels) > test_accuracy + 0.2
    held_out = estimator.cross_validate(estimator)
    held_out_accuracy = compute_accuracy(held_out.logits[:, 0], held_out.labels)
    assert held_out_accuracy == pytest.approx(test_accuracy, abs=0.1)


@pytest.mark.parametrize("logit_scale", [0.2, 5])
def test_confidence_matches_accuracy_at_any_logit_scale(logit_scale):
    labels = torch.randint(10, (4000,))
    logits = logit_scale * (torch.randn(4000, 10) + 2 * F.one_hot(labels))
    calibration = Calibration.fit(logits[:2000, None], labels[:2000])
    confidence = calibration.compute_probabilities(logits[2000:], 0).amax(1)
    assert float(confidence.mean()) == pytest.approx(compute_accuracy(logits, labels), abs=0.04)
    is_unknown = calibration.compute_novelty(logits[2000:], 0) > 0
    assert float(is_unknown.float().mean()) == pytest.approx(0.05, abs=0.02)


def test_too_few_images_give_no_calibration():
    assert Calibration.fit(torch.randn(7, 1, 3), torch.zeros(7).long()) is None


def test_sample_is_bounded_with_ten_thousand_classes():
    labels = torch.arange(10_000).repeat(3)
    centers = torch.randn(10_000, WIDTH)
    features = centers[labels] + 0.05 * torch.randn(len(labels), WIDTH)
    estimator = fit_estimator(features, labels, batch_size=500)
    held_out = estimator.cross_validate(estimator)
    assert len(estimator.sample.labels) == 20_000
    assert held_out.logits.numel() <= 10**7
    assert compute_accuracy(held_out.logits[:, 0], held_out.labels) > 0.99
