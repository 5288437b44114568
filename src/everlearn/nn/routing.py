"""Routing each row of a batch to its first confident exit, and choosing the threshold."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from everlearn.errors import UserError
from everlearn.nn.batch_axes import select_tensor_rows

Fallback = Literal["blend", "confident", "last"]  # the answer if no early exit is confident
FallbackName = Literal[Fallback, "weighted"]  # "weighted" stands for a weight for each exit
ConfidenceMeasure = Literal["top", "lead"]  # the top probability, or that minus the second
# From an exit's index and its segment's input to the next segment's input and the exit's logits.
# An input is a tensor, or an object with a method `select_rows`.
SegmentFunction = Callable[[int, Any], tuple[Any, Tensor]]

_SATURATION_SCALE = 1e-3
_MAX_RANKED_GAP = 2e4
_MAX_PYTHON_CLASS_COUNT = 200  # sorting one such row in Python is faster than torch's calls
_FLOAT32_TOLERANCE = 1e-6


class RoutingResult(NamedTuple):
    logits: Tensor
    exit: Tensor  # the index of the exit that gave the logits
    depth: Tensor  # the index of the deepest exit that ran


@dataclass(frozen=True, eq=False)
class ExitPolicy:
    """The inference parameters of a network with early exits."""

    offsets: Tensor  # (exit, class), added to the logits
    confidences: Tensor  # (image, exit), on the images that thresholds are chosen from
    measure: ConfidenceMeasure
    fallback: Fallback | Tensor  # a tensor holds the weights of an average over the exits
    margin: float  # standard errors kept between the expected cost and a budget
    # (image, exit), as `confidences`: whether the exit predicts the full network's class. If it is
    # None, it is computed from the held-out data when needed.
    agreements: Tensor | None = None


def compute_confidence(logits: Tensor, measure: ConfidenceMeasure = "top") -> Tensor:
    """Return the confidence `measure` of the softmax over the last axis of `logits`.

    Where that rounds to 1, the result exceeds 1 by under 0.01, and grows with the gap between the
    two largest logits. A threshold can then separate those images too.
    """
    confidence = _compute_softmax_measure(logits, measure)
    gap = compute_top_two_gap(logits).clamp(max=_MAX_RANKED_GAP)
    return torch.where(confidence == 1, 1 + _SATURATION_SCALE * gap.log1p(), confidence)


def _compute_softmax_measure(logits: Tensor, measure: ConfidenceMeasure = "top") -> Tensor:
    if measure == "top" or logits.shape[-1] == 1:
        return logits.softmax(-1).amax(-1)
    return compute_top_two_gap(logits.softmax(-1))


def compute_top_two_gap(logits: Tensor) -> Tensor:
    """Return the largest minus the second largest along the last axis; infinite for one class."""
    if logits.shape[-1] == 1:
        return torch.full_like(logits[..., 0], math.inf)
    first, second = logits.topk(2).values.unbind(-1)
    return first - second


def route_batch(
    run_segment: SegmentFunction,
    exit_count: int,
    x: Tensor,
    threshold: float,
    fallback: Fallback | Tensor,
    measure: ConfidenceMeasure = "top",
) -> RoutingResult:
    """Run the segments in order, each on only the rows that have not exited.

    Args:
        run_segment: Runs one segment and its exit.
        exit_count: The number of exits, including the last.
        x: The first segment's input.
        threshold: A row exits where its confidence is at least this.
        fallback: The answer for the rows that reach the last exit.
        measure: The confidence measure.
    """
    # Row indices are lists, since a call of torch costs as much as a small exit's arithmetic.
    rows = list(range(x.shape[0]))
    state: Any = x
    logits_by_exit: list[Tensor] = []  # of the remaining rows
    exited_rows: list[int] = []
    results = []  # of each group of `exited_rows`
    for exit_index in range(exit_count):
        state, logits = run_segment(exit_index, state)
        logits_by_exit.append(logits)
        if exit_index == exit_count - 1:
            logits, exit_indices = apply_fallback(torch.stack(logits_by_exit, 1), fallback)
            depth = torch.full_like(exit_indices, exit_index)
            results.append(RoutingResult(logits, exit_indices, depth))
            break
        is_confident = _compare_confidence(logits, measure, threshold)
        if not any(is_confident):
            continue
        depth = torch.full((sum(is_confident),), exit_index, device=logits.device)
        if all(is_confident):
            results.append(RoutingResult(logits, depth, depth))
            break
        mask = torch.tensor(is_confident, device=logits.device)
        results.append(RoutingResult(logits[mask], depth, depth))
        exited_rows += compress(rows, is_confident)
        rows = list(compress(rows, map(operator.not_, is_confident)))
        remaining = (~mask).nonzero()[:, 0]
        state = _select_rows(state, remaining)
        logits_by_exit = [_select_rows(earlier, remaining) for earlier in logits_by_exit]
    if len(results) == 1:
        return results[0]
    order = torch.tensor(exited_rows + rows, device=logits.device).argsort()
    return RoutingResult(*(torch.cat(column)[order] for column in zip(*results, strict=True)))


def _compare_confidence(logits: Tensor, measure: ConfidenceMeasure, threshold: float) -> list[bool]:
    """Return whether `compute_confidence` reaches `threshold`, for each row of `logits`."""
    if threshold == math.inf:
        return [False] * logits.shape[0]
    if threshold > 1:
        return (compute_confidence(logits, measure) >= threshold).tolist()
    if logits.shape[0] == 1 and logits.shape[1] <= _MAX_PYTHON_CLASS_COUNT:
        *_, second, first = sorted([0, *logits.softmax(1).tolist()[0]])
        confidence = first - second if measure == "lead" else first
        if abs(confidence - threshold) > _FLOAT32_TOLERANCE:  # otherwise the rounding decides
            return [confidence > threshold]
    return (_compute_softmax_measure(logits, measure) >= threshold).tolist()


def _select_rows(value: Any, rows: Tensor) -> Any:
    return select_tensor_rows(value, rows) if isinstance(value, Tensor) else value.select_rows(rows)


def apply_fallback(logits: Tensor, fallback: Fallback | Tensor) -> tuple[Tensor, Tensor]:
    """Return the logits and the exit index that `fallback` selects from (image, exit, class)."""
    image_count, exit_count, _ = logits.shape
    last = logits.new_full((image_count,), exit_count - 1, dtype=torch.long)
    if isinstance(fallback, Tensor):
        return (logits * fallback.to(logits)[:, None]).sum(1), last
    if fallback == "confident":
        best = _compute_softmax_measure(logits).argmax(1)
        return logits[torch.arange(image_count, device=best.device), best], best
    if fallback == "blend" and exit_count > 1:
        return (logits[:, :-1].mean(1) + logits[:, -1]) / 2, last
    return logits[:, -1], last


def find_threshold(
    budget: float, confidences: Tensor, costs: Sequence[float], margin: float
) -> float:
    """Return the largest threshold whose mean cost is within `budget`.

    Args:
        budget: The mean cost, as a fraction of the plain network's.
        confidences: (image, exit), on images like those in deployment.
        costs: The cumulative cost of each exit.
        margin: The standard errors to keep between the mean cost and `budget`.
    """
    if not budget >= costs[0]:
        raise UserError(
            f"A compute budget of {budget} is out of reach: the cheapest exit costs "
            f"{costs[0]:.3f} of the plain network. Give at least {math.ceil(costs[0] * 100) / 100}."
        )
    # An image continues past exit k once the threshold exceeds its best confidence up to k.
    breakpoints, order = confidences[:, :-1].cummax(1).values.flatten().sort(stable=True)
    thresholds = torch.cat([breakpoints, torch.tensor([math.inf])])
    passed_counts = torch.searchsorted(breakpoints, thresholds)
    image_count = len(confidences)
    exit_costs = torch.tensor(costs, dtype=torch.float64)

    def compute_means(value_by_exit: Tensor) -> Tensor:
        increments = value_by_exit.diff().repeat(image_count)[order] / image_count
        return torch.cat([value_by_exit[:1], increments]).cumsum(0)[passed_counts]

    mean = compute_means(exit_costs)
    variance = (compute_means(exit_costs**2) - mean**2).clamp(min=0)
    is_within_budget = mean + margin * (variance / image_count).sqrt() <= budget + 1e-9
    is_within_budget[0] = True  # every image takes the first exit, so any variance is rounding
    return float(thresholds[is_within_budget].max())
