"""The accuracy and speed of a model and its rebuilt copy. No photo is scored by a fit to it."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

from everlearn.callbacks import Progress
from everlearn.core import State
from everlearn.data.listing.directories import Listing
from everlearn.data.photos import Photo, load_photos, warn_skipped
from everlearn.errors import ModelQualityWarning
from everlearn.learner.learner import Learner
from everlearn.learner.stored_plan import describe_for_storage
from everlearn.photos.evaluation import (
    CHECK_FILES,
    EvaluationSet,
    compute_accuracy,
    compute_class_accuracies,
)
from everlearn.photos.regression_check import classify_held_out
from everlearn.photos.results import ModelScore
from everlearn.photos.update import measure_throughput

_THROUGHPUT_PHOTO_COUNT = 32


class ModelComparison:
    """Scores two models on the user's check photos, or else each on its own held-out data.

    Args:
        old: The existing model.
        check_listing: Labelled photos. Those that `old` has learned are left out.
        progress: Receives progress callbacks.
    """

    def __init__(self, old: Learner, check_listing: Listing | None, progress: Progress) -> None:
        self._old = old
        self._progress = progress
        self._check_set = None
        if check_listing is not None:
            self._check_set = EvaluationSet.create(old, check_listing, progress)
            warn_skipped(self._check_set.skipped, CHECK_FILES)

    def score_models(
        self, new: Learner, new_state: State, photos: Sequence[Photo]
    ) -> tuple[ModelScore, ModelScore]:
        """Return the score of the old model and that of the new one.

        Args:
            new: The learner that trained the new model.
            new_state: The new model, with the old one's class names.
            photos: The photos that it learned, on which the throughput is measured.
        """
        old_state = self._old.state
        old_score = self._score_state(self._old, old_state, photos)
        new_score = self._score_state(new, new_state, photos)
        has_same_photos = (
            old_state.is_cross_validated
            and new_state.is_cross_validated
            and old_score["images"] == new_score["images"] > 0
            and len(old_state.seen.file_hashes) == len(new_state.seen.file_hashes)
        )
        if not (self._check_set or has_same_photos):
            warnings.warn(
                "The two models do not hold out the same photos, so their accuracies are not "
                "comparable. Give `check` photos, or run evaluate on each.",
                ModelQualityWarning,
                stacklevel=4,
            )
        return old_score, new_score

    def _score_state(self, learner: Learner, state: State, photos: Sequence[Photo]) -> ModelScore:
        if self._check_set:
            check_set = replace(self._check_set, preprocess=learner.preprocess)
            records = check_set.evaluate(state, self._progress).correctness_records
            measure = "the --check photos"
        else:
            pairs = classify_held_out(state, state, learner.device)
            records = [(label, label == predicted) for label, predicted in pairs]
            measure = "stored photos that are never trained on"
            if state.is_cross_validated:
                measure = "cross-validation, with near-duplicates held out together"
        quality = learner.plan.settings.quality
        sample = photos[:_THROUGHPUT_PHOTO_COUNT]
        images, _ = load_photos(sample, learner.preprocess, quality, Progress())
        return ModelScore(
            backbone=describe_for_storage(learner.plan)["backbone"],
            measure=measure if records else None,
            accuracy=compute_accuracy(records) if records else None,
            images=len(records),
            classes=compute_class_accuracies(records, self._old.classes),
            photos_per_second=measure_throughput(state, images, learner.device),
        )
