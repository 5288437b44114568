"""The fallback "weighted"."""

import pytest
import torch
from torch.nn import functional as F

from everlearn.core import HeldOutLogits, LabelMap
from everlearn.inference.exit_weights import fit_exit_weights
from everlearn.nn.routing import apply_fallback

LABEL_MAP = LabelMap().add_classes(list("abcde"))


def make_held_out(signals, image_count):
    """Return calibrated logits of independent exits, each with a signal-to-noise ratio."""
    labels = torch.arange(image_count) % 5
    signals = torch.tensor(signals)[:, None]
    noise = torch.randn(image_count, len(signals), 5)
    return HeldOutLogits(signals * (signals * F.one_hot(labels, 5)[:, None] + noise), labels)


def fit_weights(held_out, label_map=LABEL_MAP):
    return fit_exit_weights(held_out, torch.zeros(held_out.logits.shape[1:]), label_map)


def test_weighted_average_is_more_accurate_than_every_exit():
    weights = fit_weights(make_held_out([2.0, 1.5, 1.5], 300))
    logits, labels = make_held_out([2.0, 1.5, 1.5], 2000)
    averaged, exit_indices = apply_fallback(logits, weights)
    best_accuracy = (logits.argmax(2) == labels[:, None]).float().mean(0).max()
    assert (averaged.argmax(1) == labels).float().mean() > best_accuracy + 0.08
    assert exit_indices.unique().tolist() == [2]


def test_exits_that_are_noise_get_no_weight():
    held_out = make_held_out([2.0, 2.0, 2.0], 500)
    held_out.logits[:, 1:] = 2 * torch.randn(500, 2, 5)
    assert fit_weights(held_out).tolist() == pytest.approx([1, 0, 0], abs=0.1)


def test_last_exit_has_all_the_weight_without_evidence():
    assert fit_weights(make_held_out([2.0, 1.0], 0)).tolist() == [0, 1]
    logits, labels = make_held_out([2.0, 2.0], 100)
    assert fit_weights(HeldOutLogits(-logits, labels)).tolist() == [0, 1]


def test_last_exit_has_all_the_weight_if_the_average_is_no_more_accurate():
    logits, labels = make_held_out([1.5], 200)
    assert fit_weights(HeldOutLogits(logits.repeat(1, 2, 1) / 4, labels)).tolist() == [0, 1]


def test_retired_outputs_are_ignored():
    logits, labels = make_held_out([2.0, 1.0], 100)
    is_active = labels > 0
    active = HeldOutLogits(logits[is_active, :, 1:], labels[is_active] - 1)
    expected = fit_weights(active, LabelMap().add_classes(list("bcde")))
    actual = fit_weights(HeldOutLogits(logits, labels), LABEL_MAP.retire_classes(["a"]))
    torch.testing.assert_close(actual, expected)
