"""Forgetting photos: finding their records, the regression check, and what remains of them."""

from collections.abc import Collection, Sequence
from pathlib import Path

from safetensors import SafetensorError, safe_open

from everlearn.callbacks import Progress
from everlearn.core import State
from everlearn.data.listing.directories import Listing, SkippedFile
from everlearn.data.photos import deduplicate_photos, summarize_skipped
from everlearn.errors import ModelFormatError, UserError
from everlearn.learner.learner import Learner
from everlearn.photos.correction_results import ForgetResult
from everlearn.photos.evaluation import EvaluationSet, serialize_skipped
from everlearn.photos.quality import warn_about_regression, warn_about_trained_weights
from everlearn.photos.records import list_learned_photos, parse_hash
from everlearn.photos.regression_check import RegressionCheck
from everlearn.serialization.schema import SEEN_FILE_HASHES
from everlearn.storage import Json, ModelStore


def forget_photos(
    learner: Learner,
    store: ModelStore,
    paths: Sequence[Path],
    hashes: Sequence[str],
    check_listing: Listing | None,
    max_drop: float,
    progress: Progress,
) -> ForgetResult:
    """Commit a version without some photos, if the regression check passes.

    Args:
        learner: The model, whose write lock the caller holds.
        store: The model's directory.
        paths: The files of photos to forget.
        hashes: The hexadecimal hashes of further photos.
        check_listing: Labelled photos for the regression check.
        max_drop: The largest accepted drop in the remaining classes' accuracy, in points.
        progress: Receives progress callbacks.
    """
    if not paths and not hashes:
        raise UserError("No photo is given. Give files, directories that contain some, or hashes.")
    requested = {parse_hash(text): Path(text) for text in hashes}
    photos, skipped = deduplicate_photos(Listing([(path, "") for path in paths]), progress)
    requested |= {photo.content_hash: photo.path for photo in photos}
    old_state = learner.state
    records = list_learned_photos(old_state)
    # Unlike `records`, this includes any retired class that an earlier release did not erase.
    forgotten = requested.keys() & old_state.seen.content_hashes.tolist()
    for content_hash, path in requested.items():
        if content_hash not in forgotten:
            skipped.append(SkippedFile(path, "the current version has not learned it"))
    holding_versions = find_holding_versions(store, requested)
    is_in_checkpoint = store.checkpoint_path.exists() and _may_hold(
        store.checkpoint_path, requested
    )
    if not (holding_versions or is_in_checkpoint):
        raise UserError(
            f"No version of the model has learned these photos: {summarize_skipped(skipped)}. A "
            "photo is identified by its bytes, so give the original file, or the hash that "
            "everlearn photos shows for it."
        )

    regression = None
    check_set = None
    if forgotten and check_listing is not None:
        check_set = EvaluationSet.create(learner, check_listing, progress)

    def review_state(state: State) -> Json:
        nonlocal regression
        check = RegressionCheck(old_state, state, learner.device, check_set, progress)
        regression = check.check_update(state, max_drop)
        return {}

    if forgotten:
        learner.forget(forgotten, review_state)
    elif is_in_checkpoint:
        store.discard_checkpoint()
    is_exact = is_removal_exact(learner)
    if regression:
        warn_about_regression(regression)
    if forgotten and not is_exact:
        warn_about_trained_weights(learner.plan, "the forgotten photos")
    return ForgetResult(
        version=learner.version,
        forgotten=[record for record in records if parse_hash(record["hash"]) in forgotten],
        retired=sorted(set(old_state.label_map.classes) - set(learner.classes)),
        erased_images=_count_stored_images(old_state) - _count_stored_images(learner.state),
        exact=is_exact,
        held_by=holding_versions,
        gate=regression,
        skipped=serialize_skipped(skipped),
    )


def is_removal_exact(learner: Learner) -> bool:
    """Whether all that `learner` derives from a photo is in its estimator, which subtracts it."""
    state = learner.state
    has_trained_weights = learner.plan.method.uses_gradients or len(state.networks) > 1
    return state.estimator is not None and not has_trained_weights and not state.stats


def find_holding_versions(store: ModelStore, content_hashes: Collection[int]) -> list[int]:
    """Return the versions of `store` that have learned one of the photos, or are unreadable."""
    versions = []
    for version in store.list_versions():
        try:
            is_holding = _may_hold(store.get_state_path(version), content_hashes)
        except ModelFormatError:
            is_holding = True
        if is_holding:
            versions.append(version)
    return versions


def _may_hold(path: Path, content_hashes: Collection[int]) -> bool:
    """Whether the tensor file at `path` records one of the photos, or is unreadable."""
    try:
        with safe_open(path, "numpy") as file:
            learned_hashes = file.get_tensor(SEEN_FILE_HASHES)[:, 0].tolist()
    except SafetensorError, OSError:
        return True
    return not set(content_hashes).isdisjoint(learned_hashes)


def _count_stored_images(state: State) -> int:
    return len(state.memory) + len(state.held_out)
