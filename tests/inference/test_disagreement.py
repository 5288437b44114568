"""The exit threshold for a bound on disagreement."""

import pytest
import torch
from scipy.stats import beta

from everlearn import UserError
from everlearn.inference.disagreement import find_lowest_threshold


def compute_upper_bound(threshold, confidences, agreements):
    """Return Clopper and Pearson's one-sided 95% bound in percent, by routing each image."""
    is_confident = confidences >= threshold
    is_confident[:, -1] = True
    exit_indices = is_confident.long().argmax(1, keepdim=True)
    count = int((~agreements.gather(1, exit_indices)).sum())
    return 100 * beta.ppf(0.95, count + 1, len(confidences) - count)


@pytest.mark.parametrize("max_disagreement", [1, 2, 10])
def test_the_threshold_is_the_lowest_within_the_bound(max_disagreement):
    confidences = torch.rand(400, 4).round(decimals=2)  # with ties
    agreements = torch.rand(400, 4) < confidences.sqrt()
    agreements[:, -1] = True
    threshold = find_lowest_threshold(max_disagreement, confidences, agreements)
    for candidate in (threshold, *confidences[confidences > threshold].unique()):
        assert compute_upper_bound(candidate, confidences, agreements) <= max_disagreement
    next_lower = confidences[confidences < threshold].max()
    assert compute_upper_bound(next_lower, confidences, agreements) > max_disagreement


def test_the_error_gives_the_smallest_sufficient_image_count():
    confidences = torch.rand(299, 2)
    agreements = torch.ones(299, 2, dtype=torch.bool)
    assert find_lowest_threshold(1, confidences, agreements) == 0
    with pytest.raises(UserError, match=r"at least 299 images .* there are 298"):
        find_lowest_threshold(1, confidences[1:], agreements[1:])


def test_disagreement_at_the_last_exit_counts_against_the_bound():
    confidences = torch.rand(400, 3)
    agreements = torch.rand(400, 3) < confidences.sqrt()
    agreements[:, -1] = torch.arange(400) >= 8
    assert find_lowest_threshold(2, confidences, agreements) is None
    threshold = find_lowest_threshold(5, confidences, agreements)
    assert 4 < compute_upper_bound(threshold, confidences, agreements) <= 5
