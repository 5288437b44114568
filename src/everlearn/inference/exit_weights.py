"""The weights with which the fallback "weighted" averages the logits of all exits."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from everlearn.core import HeldOutLogits, LabelMap

_MAX_LOGIT_COUNT = 10**6  # of one exit; a few weights need no more
_PRIOR_STRENGTH = 50.0  # of the L2 penalty towards the last exit alone, relative to the summed loss
_MIN_Z_SCORE = 1.0  # of the average's gain in accuracy over the last exit, by McNemar's test


def fit_exit_weights(held_out: HeldOutLogits, offsets: Tensor, label_map: LabelMap) -> Tensor:
    """Return a weight for each exit. They are non-negative and sum to 1.

    The last exit has all the weight unless the average is significantly more accurate, because the
    early exits tend to be worse at detecting unknown classes.

    Args:
        held_out: Uncorrected logits, and labels by output.
        offsets: TLC's offsets, (exit, output).
        label_map: The outputs of its retired classes are ignored.
    """
    is_active = label_map.class_indices >= 0
    rows = is_active[held_out.labels].nonzero()[:, 0]
    rows = rows[:: len(rows) * int(is_active.sum()) // _MAX_LOGIT_COUNT + 1]
    logits = (held_out.logits[rows] + offsets)[..., is_active].double()
    labels = (is_active.cumsum(0) - 1)[held_out.labels[rows]]
    last_only = F.one_hot(torch.tensor(len(offsets) - 1)).double()
    weights = _minimize_cross_entropy(logits, labels, last_only)

    is_correct = (weights @ logits).argmax(1) == labels
    was_correct = logits[:, -1].argmax(1) == labels
    gain = int(is_correct.sum() - was_correct.sum())
    standard_error = math.sqrt((is_correct != was_correct).sum())
    if gain <= _MIN_Z_SCORE * standard_error or not weights.any():
        return last_only.float()
    return (weights / weights.sum()).float()


def _minimize_cross_entropy(logits: Tensor, labels: Tensor, prior_mean: Tensor) -> Tensor:
    """Return non-negative weights for a sum over the exits of `logits` (image, exit, class)."""
    from scipy.optimize import minimize

    label_logits = logits[torch.arange(len(labels)), :, labels].sum(0)

    def compute_loss_and_gradient(values: np.ndarray) -> tuple[float, np.ndarray]:
        weights = torch.from_numpy(values)
        summed = weights @ logits
        deviation = weights - prior_mean
        loss = summed.logsumexp(1).sum() - weights @ label_logits
        gradient = (logits @ summed.softmax(1)[..., None]).sum((0, 2)) - label_logits
        penalty = _PRIOR_STRENGTH / 2 * deviation @ deviation
        return float(loss + penalty), (gradient + _PRIOR_STRENGTH * deviation).numpy()

    bounds = [(0, None)] * len(prior_mean)
    result = minimize(compute_loss_and_gradient, prior_mean.numpy(), jac=True, bounds=bounds)
    return torch.from_numpy(result.x)
