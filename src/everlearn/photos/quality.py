"""Warnings that a result is unreliable, for the command line and the Python API alike."""

import warnings
from pathlib import Path

from everlearn.core.calibration import MIN_IMAGE_COUNT
from everlearn.data.io.geometry import choose_fit, sample_sizes
from everlearn.data.listing.directories import Listing
from everlearn.errors import ModelQualityWarning
from everlearn.learner.plan import Plan
from everlearn.photos.results import AccuracyChange, EvaluationResult, LearnResult, RegressionResult
from everlearn.text import format_count
from everlearn_runtime.decoding.decode import Preprocess

_COLLAPSE_POINTS = 30  # a class that loses more accuracy than this is named
_COLLAPSE_MIN_IMAGES = 5  # with fewer, one prediction changes the accuracy too much
_MAX_LISTED_CLASSES = 5


def warn_about_update(update: LearnResult, plan: Plan, is_cross_validated: bool) -> None:
    """Warn of unmeasured or collapsed classes, and of missing calibration.

    Args:
        update: The result of `PhotoModel.learn`.
        plan: The plan that the model was trained with.
        is_cross_validated: Whether the model's estimator provides the held-out logits.
    """
    if update["gate"]:
        warn_about_regression(update["gate"])
    if not update["calibrated"]:
        _emit_warning(
            "Confidence is not calibrated, and no photo will be flagged unknown: "
            + _explain_missing_calibration(plan, is_cross_validated)
        )


def warn_about_evaluation(scores: EvaluationResult) -> None:
    """Warn of the classes that `scores`, the result of `PhotoModel.evaluate`, has no photo of."""
    unscored = _find_unscored_classes(scores)
    if unscored:
        _emit_warning(f"There is no photo to score for {_format_classes(unscored)}.")


def choose_photo_fit(listing: Listing) -> str:
    """Return the fit mode for the photos in `listing`: "crop", unless they are far from square."""
    return choose_fit(sample_sizes([path for path, _ in listing.photos]))


def warn_about_cropping(listing: Listing, preprocess: Preprocess) -> None:
    """Warn if `preprocess` crops the photos of `listing`, which are far from square."""
    if preprocess.fit == "crop" and choose_photo_fit(listing) != "crop":
        _emit_warning(
            "These photos are far from square, and the model crops every photo to its centre, "
            "which may cut off the subject. To avoid that, start a model with fit=squash."
        )


def warn_about_trained_weights(plan: Plan, subject: str) -> None:
    """Warn that the weights that `plan` has trained still reflect `subject`."""
    _emit_warning(
        f"The method {plan.method_name} trains weights, and they learned from {subject}. No "
        "stored copy remains in this version, but only a new model undoes that training."
    )


def warn_about_regression(regression: RegressionResult) -> None:
    """Warn of the classes that `regression` could not measure, and of those that collapsed."""
    if not regression["measure"]:
        _emit_warning(
            "The effect on the known classes is not measured: the model holds too few "
            "held-out photos. Give `check` photos, or run evaluate."
        )
        return
    unscored = _find_unscored_classes(regression)
    if unscored:
        _emit_warning(
            f"The effect on {_format_classes(unscored)} is not measured: there is no held-out "
            "or `check` photo. Include them in the `check` photos, or run evaluate."
        )
    collapsed = [name for name, change in regression["classes"].items() if _has_collapsed(change)]
    if collapsed:
        names = _format_classes(collapsed) if len(collapsed) > _MAX_LISTED_CLASSES else collapsed
        _emit_warning(
            f"{names} lost over {_COLLAPSE_POINTS} points. everlearn rollback undoes that."
        )


def _has_collapsed(change: AccuracyChange) -> bool:
    if change["before"] is None or change["after"] is None:
        return False
    drop = change["before"] - change["after"]
    return change["images"] >= _COLLAPSE_MIN_IMAGES and drop > _COLLAPSE_POINTS


def _explain_missing_calibration(plan: Plan, is_cross_validated: bool) -> str:
    requirement = f"calibration needs {MIN_IMAGE_COUNT} held-out photos"
    if is_cross_validated:
        return (
            f"{requirement}, and only a class with two or more different photos can hold one "
            "out. Learn more photos of each class."
        )
    if not plan.method.keeps_exemplars:
        return (
            f"{requirement}, and the method {plan.method_name} stores none. "
            "Start a model with the method frozen, or with one that keeps exemplars."
        )
    if not plan.settings.held_out:
        return f"{requirement}, and the setting held_out is 0. Start a model with held_out=0.2."
    return (
        f"{requirement}, which come from classes of ten or more photos, within the share "
        f"held_out={plan.settings.held_out:g} of the memory. Learn more photos, or raise `memory`."
    )


def _find_unscored_classes(result: EvaluationResult | RegressionResult) -> list[str]:
    return [name for name, scores in result["classes"].items() if not scores["images"]]


def _format_classes(names: list[str]) -> str:
    return f"{format_count(len(names), 'class')} (such as {names[:_MAX_LISTED_CLASSES]})"


def _emit_warning(message: str) -> None:
    """Attribute the warning to the caller of `PhotoModel`."""
    warnings.warn(message, ModelQualityWarning, skip_file_prefixes=(str(Path(__file__).parent),))
