"""Scoring a model on labelled photos that it was not trained on."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import NamedTuple, Self

from everlearn.callbacks import Progress
from everlearn.core import State
from everlearn.data.images import Images
from everlearn.data.listing.directories import Listing, SkippedFile
from everlearn.data.photos import Photo, deduplicate_photos, summarize_skipped
from everlearn.errors import UserError
from everlearn.inference.predictor import create_predictor
from everlearn.learner.learner import Learner
from everlearn.photos.prediction import Classification, classify_files
from everlearn.photos.results import ClassAccuracy, EvaluationResult, SkippedEntry
from everlearn.runtime.device import Device
from everlearn_runtime.decoding.decode import Preprocess

UNKNOWN_CLASS = "the model has no class"  # the start of a reason for skipping a photo
CHECK_FILES = "`check` files"  # the subject of a warning about skipped files

# For each photo, its true class and whether the prediction was correct.
CorrectnessRecords = list[tuple[str, bool]]


class ScoredPhoto(NamedTuple):
    """One photo's true class and its prediction."""

    path: Path
    true_label: str
    prediction: Classification

    @property
    def is_correct(self) -> bool:
        return self.prediction.label == self.true_label


def compute_accuracy(records: CorrectnessRecords) -> float:
    """Return the percentage of `records` that are correct."""
    return 100 * fmean(is_correct for _, is_correct in records)


def compute_class_accuracies(
    records: CorrectnessRecords, classes: Iterable[str]
) -> dict[str, ClassAccuracy]:
    """Return the accuracy of each of `classes` in `records`."""
    correctness_by_class = defaultdict(list)
    for name, is_correct in records:
        correctness_by_class[name].append(is_correct)
    accuracies = {}
    for name in classes:
        correctness = correctness_by_class[name]
        accuracy = 100 * fmean(correctness) if correctness else None
        accuracies[name] = ClassAccuracy(accuracy=accuracy, images=len(correctness))
    return accuracies


@dataclass(frozen=True)
class Evaluation:
    """The predictions of one model state on an `EvaluationSet`."""

    classes: Sequence[str]
    scored_photos: list[ScoredPhoto]
    skipped: list[SkippedFile]
    seconds: float

    @property
    def correctness_records(self) -> CorrectnessRecords:
        return [(photo.true_label, photo.is_correct) for photo in self.scored_photos]

    def count_confusions(self) -> Counter[tuple[str, str]]:
        """Count each pair of true class and predicted class."""
        return Counter((photo.true_label, photo.prediction.label) for photo in self.scored_photos)

    def to_dict(self, version: int) -> EvaluationResult:
        """Summarize the evaluation of the model version `version`."""
        predictions = [photo.prediction for photo in self.scored_photos]
        return EvaluationResult(
            version=version,
            accuracy=compute_accuracy(self.correctness_records),
            images=len(predictions),
            classes=compute_class_accuracies(self.correctness_records, self.classes),
            confidence=fmean(prediction.confidence for prediction in predictions),
            unknown=sum(prediction.unknown for prediction in predictions),
            compute=fmean(prediction.compute for prediction in predictions),
            photos_per_second=len(predictions) / self.seconds,
            skipped=serialize_skipped(self.skipped),
        )


@dataclass(frozen=True)
class EvaluationSet:
    """Photos of known classes that are not training photos, and the files that were skipped."""

    photos: list[Photo]
    skipped: list[SkippedFile]
    preprocess: Preprocess
    device: Device

    @classmethod
    def create(
        cls,
        learner: Learner,
        listing: Listing,
        progress: Progress,
        training_images: Images | None = None,
    ) -> Self:
        """Select the photos that can be scored.

        Args:
            learner: The model to be evaluated.
            listing: The labelled photos.
            progress: Receives the progress of deduplication.
            training_images: Images that are about to be learned, which are excluded too. For a
                model with no version, their classes are the ones to score.
        """
        photos, skipped = deduplicate_photos(listing, progress)
        known_classes = set(learner.classes)
        training_hashes = set()
        if learner.version:
            training_hashes.update(learner.state.seen.file_hashes[:, 0].tolist())
        if training_images is not None:
            training_hashes.update(training_images.get_content_hashes().tolist())
            known_classes = known_classes or set(training_images.classes)
        selected = []
        for photo in photos:
            if photo.name not in known_classes:
                skipped.append(SkippedFile(photo.path, _explain_unknown_class(learner, photo.name)))
            elif photo.content_hash in training_hashes:
                skipped.append(SkippedFile(photo.path, "it is a training photo too"))
            else:
                selected.append(photo)
        if not selected:
            raise make_empty_evaluation_error(skipped)
        return cls(selected, skipped, learner.preprocess, learner.device)

    def evaluate(
        self, state: State, progress: Progress, compute: float | None = None
    ) -> Evaluation:
        """Classify the photos with `state`, within the early-exit budget `compute`."""
        predictor = create_predictor(state, self.device)
        paths = [photo.path for photo in self.photos]
        scored_photos = []
        skipped = list(self.skipped)
        start_time = time.perf_counter()
        outputs = classify_files(predictor, self.preprocess, paths, progress, compute)
        for photo, output in zip(self.photos, outputs, strict=True):
            if isinstance(output, SkippedFile):
                skipped.append(output)
            else:
                scored_photos.append(ScoredPhoto(photo.path, photo.name, output))
        if not scored_photos:
            raise make_empty_evaluation_error(skipped)
        seconds = time.perf_counter() - start_time
        return Evaluation(state.label_map.classes, scored_photos, skipped, seconds)


def _explain_unknown_class(learner: Learner, name: str) -> str:
    reason = f"{UNKNOWN_CLASS} {name!r}"
    former_names = learner.state.label_map.former_names if learner.version else ()
    for former_name, current_name, was_merged in former_names:
        if former_name == name:
            change = "merged into" if was_merged else "renamed to"
            return f"{reason}, which was {change} {current_name!r}"
    return reason


def make_empty_evaluation_error(skipped: Sequence[SkippedFile]) -> UserError:
    """Return the error for an evaluation in which every file is in `skipped`."""
    return UserError(
        f"No photo can be scored: {summarize_skipped(skipped)}. "
        "Give photos of the model's classes that it was not trained on."
    )


def serialize_skipped(skipped: Iterable[SkippedFile]) -> list[SkippedEntry]:
    """Convert `skipped` to JSON values."""
    return [SkippedEntry(path=str(path), reason=reason) for path, reason in skipped]
