"""A new model of the same photos and classes, on another backbone."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from everlearn.callbacks import Progress
from everlearn.config.setting_keys import NAME_KEYS
from everlearn.core import LabelMap, State
from everlearn.data.images import Images
from everlearn.data.listing.directories import (
    Listing,
    find_image_files,
    resolve_existing_path,
)
from everlearn.data.photos import Photo, deduplicate_photos, load_photos
from everlearn.errors import ModelQualityWarning, UserError
from everlearn.learner.erasure import apply_label_map
from everlearn.learner.learner import Learner
from everlearn.learner.plan import Plan
from everlearn.learner.stored_plan import describe_for_storage
from everlearn.learner.versions import TaskReport, save_version
from everlearn.nn.backbones.user_module import ModuleBackbone
from everlearn.photos.comparison import ModelComparison
from everlearn.photos.plans import list_requested_addons, make_photo_plan
from everlearn.photos.records import list_learned_photos, parse_hash
from everlearn.photos.results import LearnedPhoto, ModelScore, RebuildResult
from everlearn.storage import ModelStore, PathLike
from everlearn.text import format_count
from everlearn_runtime.files import make_unreadable_error

_BACKBONE_KEYS = ("backbone", "weights", "normalize", "resize")
_MAX_LISTED_ITEMS = 5


def make_rebuild_plan(
    old: Learner,
    backbone: str | nn.Module | ModuleBackbone,
    method: str | None,
    addons: Sequence[str] | None,
    recipe: str | None,
    settings: Mapping[str, Any],
) -> Plan:
    """Return the plan of `old` with the changes in the arguments, which `Plan.make` documents.

    The settings in which `old` differs from its recipe are kept. Under another method or recipe,
    only `fit` is.
    """
    old_plan = old.plan
    method = method or old_plan.method_name
    recipe = recipe or old_plan.recipe
    if addons is None:
        addons = list_requested_addons(old_plan)
    inherited: dict[str, Any] = {"fit": old_plan.settings.fit}
    if (method, recipe) == (old_plan.method_name, old_plan.recipe):
        assert old.store is not None
        stored = old.store.read_manifest(old.version)["plan"]  # it lacks any newer settings
        for key, default in make_photo_plan(method, addons, recipe, {}, None).to_dict().items():
            if key not in (*NAME_KEYS, *_BACKBONE_KEYS) and stored.get(key, default) != default:
                inherited[key] = stored[key]
    return make_photo_plan(method, addons, recipe, settings, backbone, inherited)


def rebuild_model(
    old: Learner,
    inputs: PathLike | Iterable[PathLike],
    plan: Plan,
    store: ModelStore,
    check_listing: Listing | None,
    progress: Progress,
) -> RebuildResult:
    """Learn the photos of `old` under `plan`, and commit the result as version 1 of `store`.

    Args:
        old: The model to rebuild. It is not changed.
        inputs: The files and directories in which to find its photos, by their content.
        plan: The new model's plan.
        store: The new model's directory.
        check_listing: Labelled photos on which to compare the two models.
        progress: Receives progress callbacks.
    """
    if store.get_current_version():
        raise UserError(f"{store.path} holds a model already. Give a new directory as `out`.")
    records = list_learned_photos(old.state)
    if not records:
        raise UserError(
            "The model has no record of a photo file, since it learned from arrays or a data set. "
            "Train a new model on the same data."
        )
    if isinstance(inputs, str | os.PathLike):
        inputs = [inputs]
    with store.lock_for_update(0):
        comparison = ModelComparison(old, check_listing, progress)
        photos, unused_count = _find_learned_photos(old.state, inputs, progress)
        new = Learner(None, plan)
        new.device = old.device
        images, unreadable = load_photos(photos, new.preprocess, plan.settings.quality, progress)
        if not len(images):
            raise make_unreadable_error(unreadable)
        source_names = {parse_hash(record["hash"]): record["source"] or "" for record in records}
        found_hashes = set(images.get_content_hashes().tolist())
        missing = [record for record in records if parse_hash(record["hash"]) not in found_hashes]
        label_map = _select_outputs(old.state.label_map, map(int, images.classes))
        counts = _count_by_class(images, label_map)
        lost_classes = [name for name in old.classes if name not in counts]
        _warn_of_missing(missing, lost_classes)
        progress.photos_found(counts, counts, unreadable)

        report = new.learn(replace(images, source_names=source_names), progress)
        state = apply_label_map(new.state, label_map, new.device)
        state.seen = replace(state.seen, versions=torch.ones_like(state.seen.versions))
        photos = [photo for photo in photos if photo.content_hash in found_hashes]
        old_score, new_score = comparison.score_models(new, state, photos)
        _commit_state(store, new, state, replace(report, classes=label_map.classes), new_score)

    return RebuildResult(
        out=str(store.path),
        learned=counts,
        missing=missing,
        lost_classes=lost_classes,
        unused=unused_count,
        old=old_score,
        new=new_score,
    )


def _find_learned_photos(
    state: State, inputs: Iterable[PathLike], progress: Progress
) -> tuple[list[Photo], int]:
    """Return the learned photos in `inputs`, and the number of other distinct photos there.

    Each photo's label is its output index, so that the parts of a merged class stay separate
    outputs. The indices are padded to sort in the order of the outputs.
    """
    paths: list[Path] = []
    for path in map(resolve_existing_path, inputs):
        paths += [path] if path.is_file() else find_image_files(path)[0]
    candidates, _ = deduplicate_photos(Listing([(path, "") for path in paths]), progress)
    output_names = state.label_map.output_names
    outputs = dict(state.seen.file_hashes.tolist())
    photos = [
        replace(photo, name=f"{outputs[photo.content_hash]:09}")
        for photo in candidates
        if photo.content_hash in outputs and output_names[outputs[photo.content_hash]]
    ]
    if not photos:
        raise UserError(
            f"The given paths contain {format_count(len(paths), 'photo')}, but none that the model "
            "has learned. Give the original files: a resized or edited copy has another hash. "
            "everlearn photos lists them."
        )
    return photos, len(candidates) - len(photos)


def _select_outputs(label_map: LabelMap, indices: Iterable[int]) -> LabelMap:
    """Return `label_map` with only the outputs `indices`, and the history of their names."""
    outputs = tuple(label_map.outputs[index] for index in indices)
    names = {output.name for output in outputs}
    former_names = tuple(former for former in label_map.former_names if former.current in names)
    return replace(label_map, outputs=outputs, former_names=former_names)


def _count_by_class(images: Images, label_map: LabelMap) -> dict[str, int]:
    counts = label_map.class_indices[images.labels].bincount()
    return dict(zip(label_map.classes, counts.tolist(), strict=True))


def _warn_of_missing(missing: Sequence[LearnedPhoto], lost_classes: Sequence[str]) -> None:
    messages = []
    if missing:
        names = [record["source"] or record["hash"] for record in missing[:_MAX_LISTED_ITEMS]]
        messages.append(
            f"The new model lacks {format_count(len(missing), 'photo')} that cannot be found or "
            f"read, such as {names}. Add them to it with everlearn learn."
        )
    if lost_classes:
        messages.append(
            f"The new model lacks {format_count(len(lost_classes), 'class')} of which no photo is "
            f"found, such as {lost_classes[:_MAX_LISTED_ITEMS]}."
        )
    for message in messages:
        warnings.warn(message, ModelQualityWarning, stacklevel=4)


def _commit_state(
    store: ModelStore, learner: Learner, state: State, report: TaskReport, score: ModelScore
) -> None:
    """Write the only version, so that an interruption leaves no model with interim class names."""
    manifest_keys = {
        "change": f"rebuilt from {format_count(report.images, 'image')}",
        "notes": {"photos_per_second": score["photos_per_second"]},
        "plan": describe_for_storage(learner.plan),
    }
    save_version(store, state, (report,), learner.device, manifest_keys, completes_task=False)
