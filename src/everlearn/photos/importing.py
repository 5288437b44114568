"""A new model from a user's trained classifier, whose head labels the photos to learn."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from itertools import batched, chain
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional as F

from everlearn.callbacks import Progress
from everlearn.data.encoded import stack_images
from everlearn.data.listing.directories import (
    Listing,
    SkippedFile,
    find_image_files,
    resolve_existing_path,
)
from everlearn.data.listing.output_names import (
    find_output_names,
    parse_output_names,
    read_output_names,
)
from everlearn.data.listing.photos import check_class_names
from everlearn.data.photos import read_in_chunks
from everlearn.errors import ModelQualityWarning, UserError
from everlearn.inference.batched import get_batch_size
from everlearn.learner.learner import Learner
from everlearn.learner.plan import Plan
from everlearn.learner.task_setup import create_initial_state, resolve_preprocess
from everlearn.nn.backbones.checkpoint import TrainedClassifier, read_classifier
from everlearn.nn.backbones.local_files import find_weights_file
from everlearn.photos.quality import warn_about_update
from everlearn.photos.records import get_source_names
from everlearn.photos.results import ImportResult
from everlearn.photos.update import learn_photos, resolve_fit
from everlearn.runtime.device import Device
from everlearn.runtime.seeds import fork_seeded_rng
from everlearn.storage import PathLike
from everlearn.text import format_count

_LOW_MEAN_CONFIDENCE = 0.5
_MAX_LISTED_CLASSES = 50


class _LabelledPhoto(NamedTuple):
    path: Path
    output_index: int
    confidence: float


def import_classifier(
    learner: Learner,
    checkpoint: PathLike,
    photos: PathLike,
    *,
    backbone: str | None,
    class_names: PathLike | Sequence[str] | None,
    encoding: str | None,
    min_confidence: float,
    settings: Mapping[str, Any],
    make_plan: Callable[[Mapping[str, Any]], Plan],
    progress: Progress,
) -> ImportResult:
    """Return the result of `PhotoModel.import_checkpoint`, which documents the other parameters.

    Args:
        learner: A copy of the model directory's learner. Its plan is replaced.
        make_plan: Returns the plan for `settings` with the checkpoint's backbone and weights.
    """
    store = learner.store
    assert store is not None
    if learner.version:
        raise UserError(
            f"{store.path} holds a model already, and import creates one. Give a new directory."
        )
    _check_arguments(class_names, encoding, min_confidence, settings)
    paths, skipped = find_image_files(resolve_existing_path(photos))
    if not paths:
        raise UserError(f"{photos} contains no photos. Give about ten photos of each class.")
    weights = find_weights_file(resolve_existing_path(checkpoint))

    with learner.acquire_write_lock():
        with fork_seeded_rng(learner.device, 0, "import"):
            classifier = read_classifier(weights, backbone)
        names = _resolve_class_names(classifier, class_names, encoding, weights)
        plan = make_plan(
            {**settings, "backbone": classifier.backbone_name, "weights": str(weights)}
        )
        labelled, unreadable = _label_photos(classifier, plan, paths, learner.device, progress)
        listing = Listing(skipped=skipped + unreadable)
        for path, output_index, confidence in labelled:
            if confidence >= min_confidence:
                listing.photos.append((path, names[output_index]))
            else:
                reason = f"its confidence is too low: {confidence:.2f} for {names[output_index]!r}"
                listing.skipped.append(SkippedFile(path, reason))
        check_class_names(listing, weights)
        learner.set_plan(resolve_fit(plan, listing, store, settings))
        source_names = get_source_names(listing, photos)
        update = learn_photos(learner, store, listing, None, 0, progress, source_names=source_names)

    result = ImportResult(
        **update,
        backbone=classifier.backbone_name,
        missing=[name for name in names if name not in update["learned"]],
        confidence=fmean(photo.confidence for photo in labelled),
    )
    warn_about_update(update, learner.plan, learner.state.is_cross_validated)
    _warn_about_import(result, len(names))
    return result


def _check_arguments(
    class_names: object, encoding: str | None, min_confidence: float, settings: Mapping[str, Any]
) -> None:
    if not 0 <= min_confidence <= 1:
        raise UserError(f"`min_confidence` is {min_confidence}. Give a fraction from 0 to 1.")
    if encoding and not isinstance(class_names, str | os.PathLike):
        raise UserError("`encoding` has no effect without a file of `class_names`. Leave it out.")
    for key in sorted(settings.keys() & {"backbone", "weights", "pretrained"}):
        raise UserError(f"The setting {key} comes from the checkpoint. Leave it out.")


def _resolve_class_names(
    classifier: TrainedClassifier,
    class_names: PathLike | Sequence[str] | None,
    encoding: str | None,
    weights: Path,
) -> list[str]:
    output_count = len(classifier.weight)
    if isinstance(class_names, str | os.PathLike):
        return read_output_names(resolve_existing_path(class_names), output_count, encoding)
    if class_names is not None:
        return parse_output_names(class_names, output_count, "`class_names`")
    names = find_output_names(classifier.metadata, output_count, weights)
    if names is None:
        warnings.warn(
            f"{weights} holds no class names, so the classes are named 0 to {output_count - 1}. "
            "Give `class_names`, or rename them with everlearn classes rename.",
            stacklevel=1,
        )
    return names or [str(index) for index in range(output_count)]


@torch.no_grad()
def _label_photos(
    classifier: TrainedClassifier,
    plan: Plan,
    paths: Sequence[Path],
    device: Device,
    progress: Progress,
) -> tuple[list[_LabelledPhoto], list[SkippedFile]]:
    """Return the prediction of `classifier` for each readable photo, and the other files."""
    with fork_seeded_rng(device, 0, "import"):
        state = create_initial_state(plan, None)
    network = device.move_module(state.main).eval()
    preprocess = resolve_preprocess(state, plan.settings)
    items = chain.from_iterable(read_in_chunks(paths, preprocess, np.asarray, "label", progress))
    labelled = []
    unreadable = []
    batch_size = get_batch_size(network, device)
    for batch in batched(zip(paths, items, strict=True), batch_size):  # noqa: B911
        unreadable += [item for _, item in batch if isinstance(item, SkippedFile)]
        readable = {path: item for path, item in batch if not isinstance(item, SkippedFile)}
        if not readable:
            continue
        pixels = stack_images(list(readable.values())).to(device.torch_device)
        with device.autocast():
            # The head was trained on the network's own pooling, which `Backbone.pool` replaces.
            features = network.backbone.whole(network.normalize_images(pixels))
        logits = F.linear(features.float().cpu(), classifier.weight, classifier.bias)
        if not logits.isfinite().all():
            raise UserError("The checkpoint's outputs are not finite. Give an earlier checkpoint.")
        confidences, indices = logits.softmax(1).max(1)
        rows = zip(readable, indices.tolist(), confidences.tolist(), strict=True)
        labelled += [_LabelledPhoto(*row) for row in rows]
    return labelled, unreadable


def _warn_about_import(result: ImportResult, class_count: int) -> None:
    messages = []
    missing = result["missing"]
    if missing:
        listed = ", ".join(map(repr, missing[:_MAX_LISTED_CLASSES]))
        if len(missing) > _MAX_LISTED_CLASSES:
            listed += f" and {len(missing) - _MAX_LISTED_CLASSES} more"
        messages.append(
            f"{len(missing)} of the checkpoint's {format_count(class_count, 'class')} got no "
            f"photo, so the model does not predict them: {listed}. Add photos of them with "
            "everlearn learn."
        )
    if result["confidence"] < _LOW_MEAN_CONFIDENCE:
        messages.append(
            f"The head's mean confidence is only {result['confidence']:.0%}, so its labels may be "
            f"wrong. Check that the photos show its classes, and that it was trained as "
            f"{result['backbone']} with that network's input size and normalization."
        )
    for message in messages:
        warnings.warn(message, ModelQualityWarning, stacklevel=4)
