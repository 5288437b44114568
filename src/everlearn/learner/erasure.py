"""Removing a state's data of its retired classes, or of single photos.

A retired class keeps its output index, so that every per-output tensor stays aligned.
"""

import copy
from collections.abc import Collection
from dataclasses import replace
from itertools import compress

import torch
from torch import Tensor

from everlearn.core import LabelMap, State
from everlearn.data.images import Images
from everlearn.errors import UserError
from everlearn.inference.exit_weights import fit_exit_weights
from everlearn.inference.held_out import (
    compute_held_out_logits,
    fit_calibration,
    refit_exit_confidences,
)
from everlearn.runtime.device import Device


def apply_label_map(state: State, label_map: LabelMap, device: Device) -> State:
    """Return `state` under `label_map`: recalibrated, and with its retired classes erased."""
    state = replace(
        state,
        label_map=label_map,
        memory=state.memory.with_classes(label_map.output_names),
        held_out=state.held_out.with_classes(label_map.output_names),
    )
    state = erase_retired(state, device)
    serving = replace(state.serving, calibration=fit_calibration(state, device))
    return replace(state, serving=serving)


@torch.no_grad()
def erase_head_rows(state: State) -> None:
    """Zero the retired classes' rows in every head of `state`. No prediction changes."""
    is_retired = state.label_map.class_indices < 0
    for network in state.networks.values():
        for head in network.get_heads():
            head.erase_classes(is_retired[: head.class_count].to(head.bias.device))
    views = state.serving.views
    for name, view in views.items():
        if view.policy:
            policy = replace(view.policy, offsets=view.policy.offsets.masked_fill(is_retired, 0))
            views[name] = replace(view, policy=policy)


def erase_retired(state: State, device: Device) -> State:
    """Return a copy of `state` without its retired classes' images, hashes, features and rows.

    If there is nothing left to erase, `state` itself is returned.
    """
    is_retired = state.label_map.class_indices < 0
    if not state.seen.counts[is_retired].any():
        return state
    previous_count = _count_held_out_confidences(state, device)
    state = copy.deepcopy(state)
    state.memory = state.memory.select_rows(~is_retired[state.memory.labels])
    state.held_out = state.held_out.select_rows(~is_retired[state.held_out.labels])
    seen = state.seen.select_files(~is_retired[state.seen.outputs])
    state.seen = replace(seen, counts=seen.counts.masked_fill(is_retired, 0))
    erase_head_rows(state)
    if state.estimator is not None:
        # Every row of a closed-form head may depend on every class's statistics.
        state.estimator = state.estimator.remove_classes(is_retired)
        state.estimator.load_heads(state.main.get_heads())
    _refit_exit_weights(state, device)
    _refit_held_out_confidences(state, previous_count, device)
    return state


def erase_photos(state: State, content_hashes: Tensor, device: Device) -> State:
    """Return a copy of `state` without the photos' data, with its heads and calibration refitted.

    Args:
        state: The state. It is not changed.
        content_hashes: Those of learned photos.
        device: Where its networks are.
    """
    state = erase_retired(state, device)  # an earlier release may have left that undone
    content_hashes = content_hashes[torch.isin(content_hashes, state.seen.content_hashes)]
    previous_count = _count_held_out_confidences(state, device)
    state = copy.deepcopy(remove_photo_data(state, content_hashes))
    erase_head_rows(state)
    if state.estimator is not None:
        state.estimator.load_heads(state.main.get_heads())
    _refit_exit_weights(state, device)
    _refit_held_out_confidences(state, previous_count, device)
    state.serving.calibration = fit_calibration(state, device)
    return state


def remove_relabelled(state: State, images: Images) -> State:
    """Return `remove_photo_data` for those of `images` that `state` has learned already."""
    content_hashes = images.get_content_hashes()
    is_learned = torch.isin(content_hashes, state.seen.content_hashes)
    if not is_learned.any():
        return state
    return remove_photo_data(state, content_hashes[is_learned], images.get_present_classes())


def remove_photo_data(
    state: State, content_hashes: Tensor, kept_classes: Collection[str] = ()
) -> State:
    """Return `state` without the photos' records, stored images and share of the estimator.

    The result shares the networks of `state`, whose heads are not solved again.

    Args:
        state: The state. It is not changed.
        content_hashes: Those of learned photos.
        kept_classes: Classes that are not retired, as any other is if it loses its last image.

    Raises:
        UserError: If no class would remain, or `state` lacks what is needed to remove a photo.
    """
    is_removed = torch.isin(state.seen.content_hashes, content_hashes)
    _check_stored_images_are_identified(state, is_removed)
    seen = state.seen.remove_files(is_removed)
    label_map = state.label_map
    remaining = {*kept_classes, *compress(label_map.output_names, seen.counts.tolist())}
    emptied = [name for name in label_map.classes if name not in remaining]
    if len(emptied) == len(label_map.classes):
        raise UserError(
            "That would leave none of the model's classes with a photo. Rename the classes with "
            "everlearn classes rename, or start a new model."
        )
    if emptied:
        label_map = label_map.retire_classes(emptied)

    def remove_stored(images: Images) -> Images:
        if images.files is not None:
            images = images.select_rows(~torch.isin(images.files, content_hashes))
        return images.with_classes(label_map.output_names)

    return replace(
        state,
        label_map=label_map,
        seen=seen,
        memory=remove_stored(state.memory),
        held_out=remove_stored(state.held_out),
        estimator=state.estimator and state.estimator.remove_images(content_hashes),
    )


def _check_stored_images_are_identified(state: State, is_removed: Tensor) -> None:
    """Refuse if a stored image without a file hash could be a copy of a removed file."""
    seen = state.seen
    is_unlocated = is_removed.clone()
    unidentified_labels = []
    for images in (state.memory, state.held_out):
        labels = images.labels
        if images.files is not None:
            is_unlocated &= ~torch.isin(seen.content_hashes, images.files)
            labels = labels[~torch.isin(images.files, seen.content_hashes)]
        unidentified_labels.append(labels)
    if torch.isin(seen.outputs[is_unlocated], torch.cat(unidentified_labels)).any():
        raise UserError(
            "The model stores images of these photos' classes without their file hashes, as "
            "earlier releases did, so it cannot tell which to drop, and is unchanged. Retire the "
            "class and learn it again, or learn a new model, as everlearn rebuild does."
        )


def _count_held_out_confidences(state: State, device: Device) -> int:
    """Return the number of rows that exit confidences have if they came from held-out images."""
    if not any(view.policy for view in state.serving.views.values()):
        return 0
    return len(compute_held_out_logits(state, state.main, device).labels)


def _refit_exit_weights(state: State, device: Device) -> None:
    """Fit the weights of each fallback "weighted" again, in place, after images were erased."""
    views = state.serving.views
    for name, view in views.items():
        if view.policy and isinstance(view.policy.fallback, Tensor):
            held_out = compute_held_out_logits(state, state.networks[view.network], device)
            weights = fit_exit_weights(held_out, view.policy.offsets, state.label_map)
            views[name] = replace(view, policy=replace(view.policy, fallback=weights))


def _refit_held_out_confidences(state: State, previous_count: int, device: Device) -> None:
    """Recompute the exit confidences that came from held-out images, after some were erased.

    Args:
        state: The state to change in place.
        previous_count: The number of held-out logits before the erasure. Confidences with another
            number of rows came from `Learner.calibrate` and are kept.
        device: Where the networks run.
    """
    views = state.serving.views
    for name, view in views.items():
        if view.policy and len(view.policy.confidences) == previous_count:
            logits = compute_held_out_logits(state, state.networks[view.network], device).logits
            if len(logits):
                policy = refit_exit_confidences(state, name, logits, device).policy
                assert policy is not None
                # Without agreements, as after training, they are computed from held-out images.
                views[name] = replace(view, policy=replace(policy, agreements=None))
