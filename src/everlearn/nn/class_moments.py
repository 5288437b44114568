"""The update of a class's mean and scatter matrix, for heads that store centered statistics."""

import torch
from torch import Tensor


def merge_class_features(count: int, mean: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
    """Return a class's mean with `features` included, and the deviations that its scatter gains.

    The sum of outer products around the mean grows by `deviations.T @ deviations`.

    Args:
        count: The class's number of earlier vectors, which may be 0.
        mean: Their mean.
        features: The class's new vectors, (N, width).
    """
    shift = (features - mean).sum(0) / (count + len(features))
    merged_mean = mean + shift
    # The last row accounts for the earlier vectors, which are further from the merged mean.
    return merged_mean, torch.cat([features - merged_mean, count**0.5 * shift[None]])
