"""The regression check: the effect of an update on the accuracy of the known classes."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from statistics import fmean
from typing import NamedTuple

from everlearn.callbacks import Progress
from everlearn.core import State
from everlearn.core.calibration import MIN_IMAGE_COUNT
from everlearn.data.photos import warn_skipped
from everlearn.errors import UpdateRefused
from everlearn.inference.held_out import compute_held_out_logits
from everlearn.inference.predictor import create_predictor
from everlearn.photos.evaluation import (
    CHECK_FILES,
    UNKNOWN_CLASS,
    CorrectnessRecords,
    Evaluation,
    EvaluationSet,
    compute_accuracy,
    compute_class_accuracies,
)
from everlearn.photos.results import (
    AccuracyEstimate,
    ClassAccuracy,
    ClassChange,
    ClassEstimate,
    RegressionResult,
)
from everlearn.runtime.device import Device

# For each photo, its true class and its predicted class.
LabelPairs = list[tuple[str, str]]


class RegressionCheck:
    """Scores the same photos before an update, on construction, and after it.

    Args:
        old_state: The state before the update.
        reference: The state whose classes and held-out photos are scored: `old_state`, less any
            photos that the update forgets or relabels.
        device: Where to predict.
        check_set: The user's check photos. A class that they lack is scored on held-out photos.
        progress: Receives the progress of scoring `check_set`.
    """

    def __init__(
        self,
        old_state: State,
        reference: State,
        device: Device,
        check_set: EvaluationSet | None,
        progress: Progress,
    ) -> None:
        self.classes = reference.label_map.classes
        self._reference = reference
        self._device = device
        self._check_set = check_set
        self._progress = progress
        self._check_before: LabelPairs = []
        sources = []
        if check_set:
            evaluation = check_set.evaluate(old_state, progress)
            skipped = [
                file for file in evaluation.skipped if not file.reason.startswith(UNKNOWN_CLASS)
            ]
            warn_skipped(skipped, CHECK_FILES)
            self._check_before = _select_classes(_list_label_pairs(evaluation), self.classes)
            sources.append("the --check photos")

        self._unchecked_classes = set(self.classes) - {name for name, _ in self._check_before}
        held_out = (
            classify_held_out(old_state, reference, device) if self._unchecked_classes else []
        )
        self._held_out_before: LabelPairs = []
        if len(held_out) >= MIN_IMAGE_COUNT and _select_classes(held_out, self._unchecked_classes):
            self._held_out_before = held_out
            sources.append(_describe_held_out(old_state))
        self.measure = " and, for the other classes, ".join(sources) or None

    def _classify_held_out_photos(self, new_state: State) -> tuple[LabelPairs, LabelPairs]:
        """Return the unchecked classes' held-out predictions, before and after the update."""
        if not self._held_out_before:
            return [], []
        after = classify_held_out(new_state, self._reference, self._device)
        before = self._held_out_before[: len(after)]  # with more classes, fewer may be scored
        classes = self._unchecked_classes
        return _select_classes(before, classes), _select_classes(after, classes)

    def check_update(self, new_state: State, max_drop: float) -> RegressionResult:
        """Return the change in accuracy from the old state to `new_state`.

        Raises:
            UpdateRefused: If the accuracy drops by more than `max_drop` points.
        """
        check_after = []
        if self._check_set:
            evaluation = self._check_set.evaluate(new_state, self._progress)
            check_after = _select_classes(_list_label_pairs(evaluation), self.classes)
        held_out_before, held_out_after = self._classify_held_out_photos(new_state)
        pairs_before = self._check_before + held_out_before
        pairs_after = check_after + held_out_after
        before = compute_class_accuracies(_to_correctness(pairs_before), self.classes)
        after = compute_class_accuracies(_to_correctness(pairs_after), self.classes)
        added_errors = _group_errors(Counter(pairs_after) - Counter(pairs_before))
        # The two sources have unrelated sizes, so neither may outweigh the other by its size.
        is_mixed = bool(check_after and held_out_after)
        result = RegressionResult(
            measure=self.measure,
            images=len(pairs_after),
            before=_average_accuracy(before, is_mixed),
            after=_average_accuracy(after, is_mixed),
            classes={
                name: ClassChange(
                    before=before[name]["accuracy"],
                    after=score["accuracy"],
                    images=score["images"],
                    taken_by=added_errors.get(name, {}),
                )
                for name, score in after.items()
            },
        )
        if result["before"] is None or result["after"] is None:
            return result

        comparisons = [_Comparison("the known classes", result["before"], result["after"])]
        if is_mixed:
            accuracy_before = compute_accuracy(_to_correctness(self._check_before))
            accuracy_after = compute_accuracy(_to_correctness(check_after))
            comparisons.append(_Comparison("the `check` photos", accuracy_before, accuracy_after))
        worst = max(comparisons, key=lambda comparison: comparison.drop)
        if worst.drop > max_drop + 1e-9:
            raise UpdateRefused(
                f"This update is refused, and the model is unchanged: accuracy on {worst.subject} "
                f"drops from {worst.before:.1f}% to {worst.after:.1f}%, more than "
                f"`max_drop={max_drop:g}`. Check the photos and their labels, or repeat the update "
                f"with `max_drop={int(worst.drop) + 1}` to accept it.",
                dict(result),
            )
        return result


def classify_held_out(state: State, reference: State, device: Device) -> LabelPairs:
    """Return the predictions of `state` for the held-out photos of `reference`."""
    predictor = create_predictor(state, device)
    logits, labels = predictor.map_held_out_logits(
        compute_held_out_logits(state, predictor.network, device, reference)
    )
    classes = state.label_map.classes
    rows = zip(labels.tolist(), logits[:, -1].argmax(1).tolist(), strict=True)
    return [(classes[label], classes[predicted]) for label, predicted in rows]


def estimate_accuracy(
    state: State, classes: Collection[str], device: Device
) -> AccuracyEstimate | None:
    """Return the accuracy of `state` on its held-out photos of `classes`; None if it has none."""
    pairs = _select_classes(classify_held_out(state, state, device), classes)
    if not pairs:
        return None
    records = _to_correctness(pairs)
    errors = _group_errors(Counter(pairs))
    return AccuracyEstimate(
        measure=_describe_held_out(state),
        accuracy=compute_accuracy(records),
        images=len(records),
        classes={
            name: ClassEstimate(**score, taken_by=errors.get(name, {}))
            for name, score in compute_class_accuracies(records, classes).items()
        },
    )


def _describe_held_out(state: State) -> str:
    if len(state.held_out):
        return "stored photos that are never trained on"
    return "learned photos' stored features, each held out with its near-duplicates"


def _list_label_pairs(evaluation: Evaluation) -> LabelPairs:
    return [(photo.true_label, photo.prediction.label) for photo in evaluation.scored_photos]


def _select_classes(pairs: LabelPairs, classes: Collection[str]) -> LabelPairs:
    selected = set(classes)
    return [(label, predicted) for label, predicted in pairs if label in selected]


def _to_correctness(pairs: LabelPairs) -> CorrectnessRecords:
    return [(label, label == predicted) for label, predicted in pairs]


def _group_errors(pair_counts: Counter[tuple[str, str]]) -> dict[str, dict[str, int]]:
    """Return, for each true class, its photo count in each other class, in descending order."""
    errors: dict[str, dict[str, int]] = defaultdict(dict)
    for (label, predicted), count in pair_counts.most_common():
        if label != predicted:
            errors[label][predicted] = count
    return errors


class _Comparison(NamedTuple):
    subject: str
    before: float
    after: float

    @property
    def drop(self) -> float:
        return self.before - self.after


def _average_accuracy(
    class_scores: Mapping[str, ClassAccuracy], equal_weights: bool
) -> float | None:
    """Average over the photos of `class_scores`, or with `equal_weights` over its classes."""
    accuracies = []
    weights = []
    for score in class_scores.values():
        if score["accuracy"] is not None:
            accuracies.append(score["accuracy"])
            weights.append(1 if equal_weights else score["images"])
    return fmean(accuracies, weights) if accuracies else None
