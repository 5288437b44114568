"""Per-channel statistics of a graph's activations on calibration images."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import onnx
from torch import Tensor

from everlearn.export.session import create_session, encode_threshold

Activation = tuple[str, int]  # the name of a value, and its channel axis
_MARGIN_QUANTILE = 0.99  # over the channels; those above it may be outliers


class ChannelStatistics(NamedTuple):
    """One value for each channel, over all images and positions.

    The range includes zero, and a margin for other images.
    """

    minimum: np.ndarray
    maximum: np.ndarray
    mean: np.ndarray
    variance: np.ndarray


def collect_statistics(
    segments: Sequence[onnx.ModelProto], activations: Sequence[Sequence[Activation]], pixels: Tensor
) -> Iterator[dict[Activation, ChannelStatistics]]:
    """Run the segments in order, and yield the statistics of each one's activations.

    Args:
        segments: The `segments` of a `TracedPredictor`.
        activations: For each segment, the values to measure.
        pixels: The uint8 calibration images.
    """
    inputs = [image[None] for image in pixels.numpy()]  # a batch's activations could fill the RAM
    for index, segment in enumerate(segments):
        summaries: dict[Activation, list[np.ndarray]] = {key: [] for key in activations[index]}
        session = create_session(segment, (name for name, _ in summaries))
        names = [output.name for output in session.get_outputs()]
        for row, x in enumerate(inputs):
            feed = {f"input_{index}": x, "threshold": encode_threshold(None)}
            values = dict(zip(names, session.run(names, feed), strict=True))
            for (name, channel_axis), rows in summaries.items():
                rows.append(_summarize_image(values[name], channel_axis))
            inputs[row] = values.get(f"output_{index}")
        yield {key: _merge_summaries(rows) for key, rows in summaries.items()}


def _summarize_image(values: np.ndarray, channel_axis: int) -> np.ndarray:
    axes = tuple(np.delete(range(values.ndim), channel_axis))
    mean_square = np.square(values).mean(axes)
    return np.stack([values.min(axes), values.max(axes), values.mean(axes), mean_square])


def _merge_summaries(summaries: list[np.ndarray]) -> ChannelStatistics:
    minima, maxima, means, mean_squares = np.stack(summaries, 1)
    mean = means.mean(0)
    variance = (mean_squares.mean(0) - mean**2).clip(min=0)
    return ChannelStatistics(-_predict_maximum(-minima), _predict_maximum(maxima), mean, variance)


def _predict_maximum(maxima: np.ndarray) -> np.ndarray:
    """Return each channel's maximum on other images, from its `maxima` (image, channel).

    Deep features are sparse. A channel that no calibration image activates can be among the
    largest for another image, and clipping it changes that image's class. So every channel gets
    the margin by which the most variable ones exceed their median.
    """
    maximum = maxima.max(0)
    margin = np.quantile(maximum - np.median(maxima, 0), _MARGIN_QUANTILE)
    return (maximum + margin.astype(maximum.dtype)).clip(min=0)
