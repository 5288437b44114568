"""The start of a task: from its images to the `State` and the `Task` that stages receive."""

import copy
import warnings
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.nn import functional as F

from everlearn.config.settings import Settings
from everlearn.core import LabelMap, ServingState, State, Task, View, get_memory_costs
from everlearn.data.encoded import EncodedImages, Pixels
from everlearn.data.images import Images, to_pixel_tensor
from everlearn.data.memory import split_held_out
from everlearn.errors import UserError
from everlearn.inference.batched import extract_features
from everlearn.learner.plan import Plan
from everlearn.nn.backbones.factory import create_backbone
from everlearn.nn.backbones.input_transform import apply_input_settings
from everlearn.nn.network import BackboneNetwork
from everlearn.runtime import distributed
from everlearn.runtime.device import Device
from everlearn.runtime.seeds import fork_seeded_rng
from everlearn.training.stages import move_state
from everlearn_runtime.decoding.decode import Preprocess


def prepare_task(
    previous_state: State | None, images: Images, index: int, plan: Plan, device: Device
) -> tuple[State, Task]:
    """Return a working copy of the state, with a part of `images` held out, and the task.

    Args:
        previous_state: The state to copy; None to create one for `images`.
        images: The task's images.
        index: The number of earlier tasks.
        plan: The plan.
        device: Where to move the copy.
    """
    settings = plan.settings
    with fork_seeded_rng(device, settings.seed, index, "begin"):
        if previous_state is None:
            # The first task sets the memory's encoding, and later tasks are converted to it.
            images = plan.encode_for_memory(images)
            state = create_initial_state(plan, images)
        else:
            state = copy.deepcopy(previous_state)
        move_state(state, device)
        state.serving.mirrored = settings.mirror and settings.augment.flip
        old_output_count = len(state.label_map.outputs)
        images = _record_images(state, images).match_encoding(state.memory, settings.quality)
        held_out_per_class, capacity = plan.compute_memory_budgets(images, len(images.classes))
        embed_pixels = None
        if settings.pretrained:
            embed_pixels = partial(extract_features, state.main, device=device)
        data, state.held_out = split_held_out(
            images, state.held_out, held_out_per_class, embed_pixels
        )
    previous_counts = F.pad(state.seen.counts, (0, len(data.classes) - old_output_count))
    state.seen = replace(state.seen, counts=previous_counts + data.count_by_class())
    task = Task(
        index=index,
        data=data,
        n_old=old_output_count,
        exemplar_budget=capacity - int(get_memory_costs(state.held_out, settings).sum()),
        settings=settings,
        seen_counts=previous_counts,
        exemplar_counts=state.memory.with_classes(data.classes).count_by_class(),
    )
    return state, task


def create_initial_state(plan: Plan, images: Images | None) -> State:
    """Return a state with no classes, at the size of `images`; or, for None, of resized photos."""
    settings = plan.settings
    size = (settings.photo_size, settings.photo_size) if images is None else images.size
    if plan.backbone_module:
        backbone = plan.backbone_module.create_backbone(size)
    else:
        backbone = create_backbone(settings.backbone, settings.pretrained, settings.weights)
    backbone.spec = apply_input_settings(backbone.spec, settings, None if images is None else size)
    if images is None:
        size = tuple(backbone.spec.get("size", size))
        images = Images(EncodedImages([], size), torch.zeros(0, dtype=torch.long), ())
    empty_images = images.select(())
    return State(
        networks={"main": BackboneNetwork(backbone, images.size)},
        serving=ServingState({"served": View("main")}),
        memory=empty_images,
        held_out=empty_images,
    )


def resolve_preprocess(state: State, settings: Settings) -> Preprocess:
    """Return the transform from a photo to the input of `state`.

    Photos are padded or squashed if the first task's data was. Otherwise `settings.fit` decides,
    and its value "auto" defers to the backbone.
    """
    spec = state.main.backbone.spec
    pixels = state.memory.pixels
    stored = pixels.preprocess if isinstance(pixels, EncodedImages) else Preprocess(state.main.size)
    if stored.fit != "crop":
        return stored
    crop = spec.get("crop", stored.crop)
    fit = spec.get("fit", stored.fit)
    if settings.fit != "auto":
        fit = settings.fit
    if settings.fit in ("pad", "squash"):
        crop = 1
    return Preprocess(state.main.size, crop, fit, spec.get("interpolation", stored.interpolation))


def validate_pixels(array: Any, expected_size: tuple[int, int] | None) -> Pixels:
    """Return `array` as pixels, or raise `UserError` if it is empty or not of `expected_size`."""
    pixels = array if isinstance(array, EncodedImages) else to_pixel_tensor(array)
    if not len(pixels):
        raise UserError("There are no images. Give at least one.")
    size = tuple(pixels.shape[1:3])
    if expected_size and size != expected_size:
        raise UserError(
            f"The images are {size} pixels, and the model takes {expected_size}. Resize them."
        )
    return pixels


def warn_of_revived_classes(label_map: LabelMap, images: Images) -> None:
    """Warn the caller of `Learner.learn` if `images` has a class that `label_map` has retired."""
    revived = [name for name in images.get_present_classes() if label_map.was_retired(name)]
    if revived and distributed.is_main_process():
        warnings.warn(
            f"These classes were retired and are now learned again: {revived}.", stacklevel=3
        )


def _record_images(state: State, images: Images) -> Images:
    """Add the classes and file hashes of `images` to `state`, and label `images` by output."""
    label_map = state.label_map.add_classes(images.get_present_classes())
    state.label_map = label_map
    outputs = torch.tensor([label_map.training_indices.get(name, -1) for name in images.classes])
    images = replace(images, labels=outputs[images.labels], classes=label_map.output_names)
    state.seen = state.seen.add_files(images)
    return images
