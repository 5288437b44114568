"""Winograd's convolutions against torch's own."""

from unittest.mock import Mock

import pytest
import torch
from helpers import make_learner, train_tasks
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from everlearn.runtime.device import Device
from everlearn.training import winograd


@pytest.fixture
def convolve(monkeypatch):
    """Counts the calls, which are made for inputs of any size."""
    monkeypatch.setattr(winograd, "_MIN_PIXELS", 0)
    monkeypatch.setattr(winograd, "_MIN_MACS", 0)
    monkeypatch.setattr(winograd, "convolve", spy := Mock(wraps=winograd.convolve))
    return spy


def compute_with_gradients(y, inputs):
    weights = torch.randn(y.shape, generator=torch.Generator().manual_seed(0))
    return y, *torch.autograd.grad(y, inputs, weights)


def assert_relatively_close(actual, expected, tolerance=1e-4):
    for ours, theirs in zip(actual, expected, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance * theirs.abs().max().item())


@given(*[st.integers(1, most) for most in (5, 26, 26, 5, 5)], st.booleans())
@example(19, 32, 32, 2, 3, True)  # in three parts, of which the last is shorter
@example(2, 97, 90, 2, 3, False)  # an image is more than a part
def test_values_and_gradients_are_torchs(count, height, width, inputs, outputs, biased):
    shapes = [(count, inputs, height, width), (outputs, inputs, 3, 3), *[(outputs,)] * biased]
    tensors = [torch.randn(shape, requires_grad=True) for shape in shapes]
    assert_relatively_close(
        compute_with_gradients(winograd.convolve(*tensors), tensors),
        compute_with_gradients(F.conv2d(*tensors, padding=1), tensors),
    )


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"kernel_size": (3, 1)},
        {"stride": 2},
        {"padding": 0},
        {"padding_mode": "reflect"},
        {"dilation": 2},
        {"groups": 2},
    ],
    ids=str,
)
def test_only_a_plain_conv_is_swapped_and_its_own_weights_get_the_gradients(change, convolve):
    layer = nn.Conv2d(32, 64, **{"kernel_size": 3, "padding": 1} | change)
    x, weights = torch.randn(4, 32, 16, 16), [*layer.parameters()]
    actual = compute_with_gradients(winograd.replace_with_winograd(layer)(x), weights)
    assert_relatively_close(actual, compute_with_gradients(layer(x), weights))
    assert convolve.call_count == (0 if change else 1)


def test_a_backbone_may_recompute_its_activations(convolve):
    layer = nn.Conv2d(32, 64, 3, padding=1)
    x = torch.randn(4, 32, 16, 16, requires_grad=True)
    actual = compute_with_gradients(
        checkpoint(winograd.replace_with_winograd(layer), x, use_reentrant=False), x
    )
    assert_relatively_close(actual, compute_with_gradients(layer(x), x))
    assert convolve.call_count == 2


@pytest.mark.parametrize("addons", [(), ("dlc", "exits")])
def test_training_matches_torchs_convolutions(addons, convolve, monkeypatch):
    def losses(tiled):
        monkeypatch.setattr(Device, "use_winograd", tiled)
        settings = {"backbone": "ours", "epochs": 1, "first.filter_lr": 0.001}
        settings |= {"first.lr": 0.01, "later.lr": 0.01, "later.filter_lr": 0.001}
        train_tasks(make_learner("balanced", addons, settings), ("ab", "cd"), progress := Mock())
        assert convolve.called == tiled
        return [call.args[-1] for call in progress.epoch_ended.call_args_list]

    direct = losses(False)
    assert len(direct) >= 2
    assert losses(True) == pytest.approx(direct, rel=0.01)
