"""The arithmetic of 8-bit quantization."""

import numpy as np
import pytest

from everlearn.export.activations import ChannelStatistics
from everlearn.export.scales import quantize_layer


def quantize_and_run(weight, bias, inputs):
    """Return the quantized layer, and its outputs for `inputs` (row, group, channel)."""
    rows = inputs.reshape(len(inputs), -1)
    minimum = rows.min(0, initial=0)
    statistics = ChannelStatistics(minimum, rows.max(0, initial=0), rows.mean(0), rows.var(0))
    layer = quantize_layer(weight, bias, statistics)
    divisors, step, zero_point = layer.input_scale
    codes = (np.round(rows / divisors / step) + zero_point).clip(0, 255)
    sums = np.einsum("ngc,gock->ngo", (codes - zero_point).reshape(inputs.shape), layer.weight)
    return layer, sums.reshape(len(inputs), -1) * step * layer.weight_steps + layer.bias


@pytest.mark.parametrize("group_count", [1, 4])
def test_outlier_channels_and_large_means_cause_little_error(group_count):
    rng = np.random.default_rng(0)
    weight = rng.normal(size=(group_count, 16, 32, 1))
    bias = rng.normal(size=16 * group_count)
    inputs = rng.normal(3, 1, size=(4000, group_count, 32))
    inputs[..., 0] *= 1000
    weight[:, :, 0] /= 1000
    layer, outputs = quantize_and_run(weight, bias, inputs)
    expected = np.einsum("ngc,gock->ngo", inputs, weight).reshape(len(inputs), -1) + bias
    errors = (outputs - expected) / expected.std(0)
    assert errors.std() < 0.03
    assert np.abs(errors.mean(0)).max() < 0.003

    pair_sums = layer.weight[:, :, ::2].astype(int) + layer.weight[:, :, 1::2]
    assert 255 * np.abs(pair_sums).max() < 2**15
    assert np.abs(layer.weight).max() > 64


def test_zero_weights_and_inputs_leave_the_bias_within_int32():
    bias = np.arange(4, dtype=np.float32)
    weight = np.zeros((1, 4, 8, 1), np.float32)
    layer, outputs = quantize_and_run(weight, bias, np.zeros((2, 1, 8), np.float32))
    np.testing.assert_allclose(outputs, [bias, bias])
    assert (layer.bias / layer.weight_steps / layer.input_scale.step).max() < 2**31
