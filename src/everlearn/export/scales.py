"""The arithmetic of 8-bit quantization for one linear or convolutional layer.

Weights have the axes (group, output channel, input channel, kernel position).
"""

from typing import NamedTuple

import numpy as np

from everlearn.export.activations import ChannelStatistics

_UINT8_MAX = 255
_INT8_MAX = 127
# Without VNNI, x86 kernels add the products of two adjacent input channels in a saturating int16.
# 255 * 128 fits, so this bounds the sum of two such weights, which is finer than 7-bit weights.
_MAX_PAIR_SUM = 128
_SMOOTHING_EXPONENTS = (0.25, 0.5, 0.75)
_MIN_RELATIVE_RANGE = 1e-3  # of a channel that is inactive on the calibration images
_MIN_SCALE = 1e-12
_MAX_INTEGER_BIAS = 2**30  # a convolution adds its bias in int32


class ActivationScale(NamedTuple):
    """A value is represented as `round(value / channel_divisors / step) + zero_point`."""

    channel_divisors: np.ndarray
    step: np.float32
    zero_point: np.uint8


class QuantizedLayer(NamedTuple):
    """A layer that takes a uint8 input. `weight_steps` and `bias` are by output channel."""

    input_scale: ActivationScale
    weight: np.ndarray
    weight_steps: np.ndarray
    bias: np.ndarray


def quantize_layer(
    weight: np.ndarray, bias: np.ndarray, inputs: ChannelStatistics
) -> QuantizedLayer:
    """Quantize a layer with an even number of input channels in each group.

    The input has one range for all channels, which a few outlier channels would dominate. So each
    channel is divided by a constant that its weights absorb, as in SmoothQuant. The bias cancels
    the mean error of the rounded weights.

    Args:
        weight: The float weights.
        bias: The float bias, by output channel.
        inputs: The statistics of the layer's input.
    """
    input_ranges = _clip_small_values(inputs.maximum - inputs.minimum)
    weight_norms = _clip_small_values(np.sqrt(np.square(weight).sum((1, 3))).ravel())
    candidates = [
        _fit_scale(inputs, input_ranges**exponent / weight_norms ** (1 - exponent))
        for exponent in _SMOOTHING_EXPONENTS
    ]
    scale = min(candidates, key=lambda scale: _estimate_error(weight, inputs, scale))
    smoothed = weight * _align_with_weight(scale.channel_divisors, weight)
    min_steps = np.abs(bias).reshape(len(weight), -1, 1, 1) / scale.step / _MAX_INTEGER_BIAS
    steps = np.maximum(_compute_weight_steps(smoothed), min_steps)
    rounded = np.round(smoothed / steps)
    means = _align_with_weight(inputs.mean / scale.channel_divisors, weight)
    mean_error = ((rounded * steps - smoothed) * means).sum((2, 3)).ravel()
    return QuantizedLayer(scale, rounded.astype(np.int8), steps.ravel(), bias - mean_error)


def fit_output_scale(outputs: ChannelStatistics) -> ActivationScale:
    """Return the scale of a convolution's 8-bit `outputs`.

    The ranges are only partly equalized, which leaves narrow channels a margin for other images.
    """
    return _fit_scale(outputs, np.sqrt(_clip_small_values(outputs.maximum - outputs.minimum)))


def _clip_small_values(values: np.ndarray) -> np.ndarray:
    return values.clip(min=max(_MIN_RELATIVE_RANGE * values.max(), _MIN_SCALE))


def _align_with_weight(channel_values: np.ndarray, weight: np.ndarray) -> np.ndarray:
    return channel_values.reshape(len(weight), 1, -1, 1)


def _fit_scale(statistics: ChannelStatistics, channel_divisors: np.ndarray) -> ActivationScale:
    minimum = (statistics.minimum / channel_divisors).min()
    maximum = (statistics.maximum / channel_divisors).max()
    step = max((maximum - minimum) / _UINT8_MAX, _MIN_SCALE)
    return ActivationScale(channel_divisors, np.float32(step), np.uint8(round(-minimum / step)))


def _compute_weight_steps(weight: np.ndarray) -> np.ndarray:
    """Return each output channel's smallest step at which no product saturates."""
    largest = np.abs(weight).max((2, 3), keepdims=True)
    largest_pair = np.abs(weight[:, :, ::2] + weight[:, :, 1::2]).max((2, 3), keepdims=True)
    # Rounding two weights adds at most 1 to their sum.
    steps = np.maximum(largest / _INT8_MAX, largest_pair / (_MAX_PAIR_SUM - 1))
    return steps.clip(min=_MIN_SCALE)


def _estimate_error(weight: np.ndarray, inputs: ChannelStatistics, scale: ActivationScale) -> float:
    """Return a multiple of the output's mean squared error, for independent rounding errors."""
    smoothed = weight * _align_with_weight(scale.channel_divisors, weight)
    input_error = scale.step**2 * np.square(smoothed).sum()
    variances = _align_with_weight(inputs.variance / scale.channel_divisors**2, weight)
    total_variances = weight.shape[3] * variances.sum(2, keepdims=True)
    weight_error = (np.square(_compute_weight_steps(smoothed)) * total_variances).sum()
    return float(input_error + weight_error)
