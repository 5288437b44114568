import pytest
import torch

from everlearn.core import FeatureStatistics, TensorReader
from everlearn.core.statistics import compute_moment

FEATURES = torch.randn(12, 4, generator=torch.Generator().manual_seed(0)).double()
LABELS = torch.tensor([0, 1, 0, 1, 0, 1, 1, 2, 2, 2, 0, 3])


def accumulate_two_tasks(moment_kind):
    statistics = FeatureStatistics.create_empty(4, moment_kind)
    statistics = statistics.add_features(FEATURES[:6], LABELS[:6], 2)
    return statistics.add_features(FEATURES[6:], LABELS[6:], 4)


def test_incremental_statistics_equal_those_of_all_features():
    statistics = accumulate_two_tasks("per_class")
    for label in range(3):
        rows = FEATURES[label == LABELS]
        torch.testing.assert_close(statistics.means[label], rows.mean(0))
        torch.testing.assert_close(statistics.compute_covariance(label), rows.T.cov())
    assert not statistics.compute_covariance(3).any()  # it has one vector
    torch.testing.assert_close(accumulate_two_tasks("shared").get_moment(), FEATURES.T @ FEATURES)


@pytest.mark.parametrize("moment_kind", ["none", "shared", "per_class"])
def test_adding_features_leaves_the_stored_statistics_unchanged(moment_kind):
    statistics = accumulate_two_tasks(moment_kind)
    reader = TensorReader({name: x.clone() for name, x in statistics.to_tensors().items()})
    statistics.add_features(FEATURES, LABELS, 4)
    stored = FeatureStatistics.from_tensors(reader, 4, 4, moment_kind)
    torch.testing.assert_close(stored.to_tensors(), statistics.to_tensors(), rtol=0, atol=0)


def test_a_removed_class_leaves_only_its_scatter_in_a_shared_moment():
    is_removed = torch.arange(4) == 1
    per_class = accumulate_two_tasks("per_class").remove_classes(is_removed)
    assert not any(tensor[1].any() for tensor in per_class.to_tensors().values())
    centered = FEATURES.clone()
    centered[LABELS == 1] -= FEATURES[LABELS == 1].mean(0)
    shared = accumulate_two_tasks("shared").remove_classes(is_removed)
    torch.testing.assert_close(shared.get_moment(), centered.T @ centered)


@pytest.mark.parametrize("width", [1, 4, 7])
def test_a_moment_of_several_blocks_equals_the_matrix_product(width, monkeypatch):
    monkeypatch.setattr("everlearn.core.statistics._BLOCK_ROW_COUNT", 2)
    vectors = torch.randn(5, width, dtype=torch.float64)
    torch.testing.assert_close(compute_moment(vectors), vectors.T @ vectors)
