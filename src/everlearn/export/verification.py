"""Comparing the outputs of an ONNX graph with those of torch."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import onnx
import torch
from torch import Tensor

from everlearn.errors import UserError
from everlearn.export.session import create_session, encode_threshold, run_session
from everlearn.inference.predictor import Predictor
from everlearn.runtime.device import Device

Batches = Iterable[tuple[Tensor, list[str]]]  # uint8 images, and their true labels if known

EXPORT_DEVICE = Device(torch.device("cpu"), torch.float32)

_CONFIDENCE_TOLERANCE = 0.005  # absolute, before quantization
# Pairs (min_ratio, max_fraction): for at most max_fraction of the images may the graph predict a
# class that has less than min_ratio of torch's top confidence. Near ties may break either way.
_FLOAT_LIMITS = ((0.98, 0.0),)
_INT8_LIMITS = ((0.5, 0.1), (1.0, 0.5))
_INT8_REMEDY = "Give typical photos as `calibration`, or export without `int8`."
_UPGRADE_REMEDY = "Upgrade torch, onnxscript and onnxruntime."


@dataclass
class Comparison:
    """The predictions of a graph and of torch's full network. Each list is by image."""

    onnx_labels: list[str] = field(default_factory=list)
    torch_labels: list[str] = field(default_factory=list)
    true_labels: list[str] = field(default_factory=list)  # empty for unlabelled images
    # torch's confidence in the graph's prediction without early exits, as a fraction of that in
    # its own prediction.
    confidence_ratios: list[float] = field(default_factory=list)
    costs: list[float] = field(default_factory=list)  # the graph's output "compute"
    onnx_seconds: float = 0  # for all images
    torch_seconds: float = 0

    @property
    def agreement(self) -> float:
        return _compute_match_rate(self.onnx_labels, self.torch_labels)

    @property
    def onnx_accuracy(self) -> float | None:
        return self._compute_accuracy(self.onnx_labels)

    @property
    def torch_accuracy(self) -> float | None:
        return self._compute_accuracy(self.torch_labels)

    def _compute_accuracy(self, labels: list[str]) -> float | None:
        return _compute_match_rate(labels, self.true_labels) if self.true_labels else None


def _compute_match_rate(labels: list[str], reference: list[str]) -> float:
    return 100 * fmean(
        actual == expected for actual, expected in zip(labels, reference, strict=True)
    )


def verify_model(
    model: onnx.ModelProto,
    predictor: Predictor,
    image_sets: Iterable[Batches],
    int8: bool,
    exits_early: bool,
) -> Comparison:
    """Compare `model` with torch on all `image_sets`, and return the last one's comparison.

    Args:
        model: The exported graph.
        predictor: The predictor that was exported.
        image_sets: At least one set of batches.
        int8: Whether the graph is quantized, which allows more mismatches.
        exits_early: Whether the graph's default threshold is finite.

    Raises:
        UserError: If, without early exits, too many predictions differ.
    """
    session = create_session(model)
    comparisons = [
        _compare_predictions(session, predictor, batches, exits_early) for batches in image_sets
    ]
    _check_agreement(comparisons, int8)
    return comparisons[-1]


def _compare_predictions(
    session: Any, predictor: Predictor, batches: Batches, exits_early: bool
) -> Comparison:
    """Classify images with both implementations, and time them."""
    comparison = Comparison()
    for pixels, true_labels in batches:
        start_time = time.perf_counter()
        prediction = predictor.predict(pixels)
        comparison.torch_seconds += time.perf_counter() - start_time
        start_time = time.perf_counter()
        confidences, costs = run_session(session, ["confidence", "compute"], pixels)
        comparison.onnx_seconds += time.perf_counter() - start_time
        comparison.costs += costs.tolist()
        class_indices = confidences.argmax(1).tolist()
        comparison.onnx_labels += [prediction.classes[index] for index in class_indices]

        if exits_early:
            (confidences,) = run_session(session, ["confidence"], pixels, encode_threshold(None))
        indices = confidences.argmax(1, keepdim=True)
        ratios = prediction.probabilities.gather(1, indices)[:, 0] / prediction.confidence
        comparison.confidence_ratios += ratios.where(confidences.isfinite().all(1), 0).tolist()
        comparison.torch_labels += prediction.labels
        comparison.true_labels += true_labels
    return comparison


def check_confidences(actual: Tensor, expected: Tensor) -> None:
    """Raise `UserError` unless a float graph's confidences `actual` are close to `expected`."""
    if not torch.allclose(actual, expected, rtol=0.02, atol=_CONFIDENCE_TOLERANCE):
        raise UserError(
            f"The exported network differs from torch's by {(actual - expected).abs().max():.3f} "
            f"in confidence, so nothing is written. {_UPGRADE_REMEDY}"
        )


def _check_agreement(comparisons: Sequence[Comparison], int8: bool) -> None:
    """Raise `UserError` if `comparisons` have more mismatches than float or `int8` allows."""
    ratios = [ratio for comparison in comparisons for ratio in comparison.confidence_ratios]
    for min_ratio, max_fraction in _INT8_LIMITS if int8 else _FLOAT_LIMITS:
        mismatch_count = sum(not ratio >= min_ratio for ratio in ratios)  # NaN is a mismatch
        if mismatch_count > max_fraction * len(ratios):
            remedy = _INT8_REMEDY if int8 else _UPGRADE_REMEDY
            raise UserError(
                f"The exported network's prediction differs from torch's for {mismatch_count} of "
                f"{len(ratios)} images, so nothing is written. {remedy}"
            )
