"""One update from photos: selecting the unseen ones, training, and the regression check."""

import time
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from everlearn.callbacks import Progress
from everlearn.core import State
from everlearn.data.images import Images
from everlearn.data.listing.directories import Listing, SkippedFile
from everlearn.data.photos import deduplicate_photos, load_photos, summarize_skipped, warn_skipped
from everlearn.errors import UserError
from everlearn.inference.batched import get_batch_size
from everlearn.inference.predictor import create_predictor
from everlearn.learner.erasure import remove_relabelled
from everlearn.learner.learner import Learner
from everlearn.learner.plan import Plan
from everlearn.photos.audit import rank_photos, select_suspects
from everlearn.photos.evaluation import (
    CHECK_FILES,
    Evaluation,
    EvaluationSet,
    serialize_skipped,
)
from everlearn.photos.forgetting import is_removal_exact
from everlearn.photos.quality import (
    choose_photo_fit,
    warn_about_cropping,
    warn_about_trained_weights,
)
from everlearn.photos.regression_check import RegressionCheck, estimate_accuracy
from everlearn.photos.results import AccuracyEstimate, LearnResult, RegressionResult, SuspectPhoto
from everlearn.runtime.device import Device
from everlearn.storage import Json, ModelStore
from everlearn.storage.checkpoint_file import read_checkpoint_header

_MAX_SUSPECT_COUNT = 5


def resolve_fit(
    plan: Plan, listing: Listing, store: ModelStore, user_settings: Collection[str]
) -> Plan:
    """Return `plan` with fit="auto" resolved from the aspect ratios of the first photos.

    Args:
        plan: The plan of a model that has no version yet.
        listing: The photos of its first task.
        store: The model's directory, which may hold an unfinished first task.
        user_settings: The keys of the settings that the user gave, which stay as they are.
    """
    if plan.settings.fit != "auto":
        return plan
    fit = choose_photo_fit(listing)
    if fit == "crop":
        return plan
    if store.checkpoint_path.exists():
        # An unfinished task from before the setting existed resumes with the same pixels.
        origin = read_checkpoint_header(store.checkpoint_path)["origin"]
        if "fit" not in origin["plan"]:
            return plan
    method_settings = {
        name: value
        for name, value in plan.method.uncropped_defaults.items()
        if f"{plan.method_name}.{name}" not in user_settings
    }
    return replace(
        plan,
        method=plan.method.model_copy(update=method_settings),
        settings=plan.settings.model_copy(update={"fit": fit}),
    )


def learn_photos(
    learner: Learner,
    store: ModelStore,
    listing: Listing,
    check_listing: Listing | None,
    max_drop: float,
    progress: Progress,
    *,
    source_names: Mapping[Path, str] | None = None,
    relabel: bool = False,
) -> LearnResult:
    """Learn the photos that the model has not seen, and commit if the regression check passes.

    Args:
        learner: The model, whose write lock the caller holds.
        store: The model's directory.
        listing: The photos to learn.
        check_listing: Labelled photos for the regression check, or for evaluating a new model.
        max_drop: The largest accepted drop in the known classes' accuracy, in points.
        progress: Receives progress callbacks.
        source_names: The name to record for each path in `listing`. By default, its file name.
        relabel: Whether a photo that was learned as another class takes its label in `listing`.
    """
    learner.check_class_names({name for _, name in listing.photos})
    source_names = source_names or {path: path.name for path, _ in listing.photos}
    images, skipped = _load_unseen_photos(learner, listing, source_names, relabel, progress)
    counts = dict(zip(images.classes, images.count_by_class().tolist(), strict=True))
    new_classes = sorted(counts.keys() - set(learner.classes))
    progress.photos_found(counts, new_classes, skipped)
    revived_classes = []
    relabelled_count = 0
    old_classes = set(learner.classes)
    if learner.version:
        revived_classes = list(filter(learner.state.label_map.was_retired, new_classes))
        is_learned = torch.isin(images.get_content_hashes(), learner.state.seen.content_hashes)
        relabelled_count = int(is_learned.sum())

    measurements = _Measurements()
    if len(images):
        if learner.version and learner.plan.settings.fit == "auto":
            warn_about_cropping(listing, learner.preprocess)
        check_set = None
        if check_listing is not None:
            check_set = EvaluationSet.create(learner, check_listing, progress, images)
        measurements = _train_and_check(
            learner, images, bool(relabelled_count), check_set, max_drop, progress
        )
        ranking = rank_photos(learner.state, images.get_content_hashes(), learner.device)
        measurements.suspects = select_suspects(ranking)[:_MAX_SUSPECT_COUNT]
    if new_classes:
        measurements.estimate = estimate_accuracy(learner.state, new_classes, learner.device)
    if relabelled_count and not is_removal_exact(learner):
        warn_about_trained_weights(learner.plan, "the earlier labels")
    evaluation = measurements.evaluation
    return LearnResult(
        version=learner.version,
        learned=counts,
        new=new_classes,
        revived=revived_classes,
        relabelled=relabelled_count,
        retired=sorted(old_classes - set(learner.classes)),
        estimate=measurements.estimate,
        suspects=measurements.suspects,
        fit=learner.preprocess.fit,
        gate=measurements.regression,
        check=evaluation.to_dict(learner.version) if evaluation else None,
        photos_per_second=measurements.photos_per_second,
        calibrated=learner.state.serving.calibration is not None,
        skipped=serialize_skipped(skipped),
        bytes=store.get_size(),
    )


@dataclass
class _Measurements:
    """What is measured on a trained state."""

    regression: RegressionResult | None = None
    evaluation: Evaluation | None = None
    photos_per_second: float | None = None
    estimate: AccuracyEstimate | None = None
    suspects: list[SuspectPhoto] = field(default_factory=list)


def _train_and_check(
    learner: Learner,
    images: Images,
    relabel: bool,
    check_set: EvaluationSet | None,
    max_drop: float,
    progress: Progress,
) -> _Measurements:
    measurements = _Measurements()
    regression_check = None
    if learner.version:
        old_state = learner.state
        reference = remove_relabelled(old_state, images) if relabel else old_state
        regression_check = RegressionCheck(
            old_state, reference, learner.device, check_set, progress
        )

    def review_state(state: State) -> Json:
        if regression_check:
            measurements.regression = regression_check.check_update(state, max_drop)
        elif check_set:
            measurements.evaluation = check_set.evaluate(state, progress)
            warn_skipped(measurements.evaluation.skipped, CHECK_FILES)
        measurements.photos_per_second = measure_throughput(state, images, learner.device)
        return {"photos_per_second": measurements.photos_per_second}

    learner.learn(images, progress, review_state, relabel=relabel)
    return measurements


def _load_unseen_photos(
    learner: Learner,
    listing: Listing,
    source_names: Mapping[Path, str],
    relabel: bool,
    progress: Progress,
) -> tuple[Images, list[SkippedFile]]:
    """Return the readable photos to learn or to relabel, and every other file."""
    photos, skipped = deduplicate_photos(listing, progress)
    output_by_hash = dict(learner.state.seen.file_hashes.tolist()) if learner.version else {}
    unseen_photos = []
    has_repeats = False
    for photo in photos:
        if photo.content_hash not in output_by_hash:
            unseen_photos.append(photo)
            continue
        learned_name = learner.state.label_map.output_names[output_by_hash[photo.content_hash]]
        if learned_name == photo.name:
            skipped.append(SkippedFile(photo.path, "it is learned already"))
            has_repeats = True
        elif relabel:
            unseen_photos.append(photo)
        else:
            reason = (
                f"conflict: it is {photo.name!r}, but was learned as {learned_name!r} "
                "(--relabel corrects that)"
            )
            skipped.append(SkippedFile(photo.path, reason))

    quality = learner.plan.settings.quality
    images, unreadable = load_photos(unseen_photos, learner.preprocess, quality, progress)
    skipped += unreadable
    if not len(images) and not has_repeats:
        raise UserError(
            f"No photo can be learned: {summarize_skipped(skipped)}. Fix or replace those files."
        )
    listed_classes = {name for _, name in listing.photos}
    empty_classes = sorted(listed_classes - {*images.classes, *learner.classes})
    if empty_classes:
        message = f"These classes have no usable photo to learn from: {empty_classes}."
        warnings.warn(message, stacklevel=1)
    names_by_hash = {photo.content_hash: source_names[photo.path] for photo in unseen_photos}
    return replace(images, source_names=names_by_hash), skipped


def measure_throughput(state: State, images: Images, device: Device) -> float:
    """Return the images per second that `state` classifies in one batch, after a warm-up."""
    predictor = create_predictor(state, device)
    batch = next(iter(images.pixels.split(get_batch_size(predictor.network, device))))
    predictor.predict(batch)
    start_time = time.perf_counter()
    predictor.predict(batch)
    return len(batch) / (time.perf_counter() - start_time)
