"""Fitting each view's margin for the setting `mirror_margin`, after a task."""

from functools import cache

import torch
from torch import Tensor

from everlearn.core import State, Task
from everlearn.inference.batched import compute_outputs
from everlearn.inference.mirroring import compute_median_gap_change
from everlearn.inference.predictor import create_predictor
from everlearn.nn.network import Network
from everlearn.runtime.device import Device

_MIN_IMAGE_COUNT = 20
_MAX_IMAGE_COUNT = 500  # the median then has a relative standard error of about 5%


def fit_mirror_margins(state: State, task: Task, device: Device) -> dict[str, float]:
    """Return the margin of each view. A view without one flips every image.

    The flip changes training images about as much as unseen ones, so none is held out for this.

    Args:
        state: The state after the stages of `task`.
        task: Its images are used, or the exemplars if it has too few.
        device: Where the networks are.
    """
    factor = task.settings.mirror_margin
    images = task.data if len(task.data) >= _MIN_IMAGE_COUNT else state.memory
    if factor == "always" or not state.serving.mirrored:
        return {}
    if len(images) < _MIN_IMAGE_COUNT or len(state.label_map.classes) < 2:
        return {}
    sample_count = min(len(images), _MAX_IMAGE_COUNT)
    pixels = images.pixels[torch.arange(sample_count) * len(images) // sample_count]

    @cache
    def compute_both_passes(network: Network) -> list[Tensor]:
        return [compute_outputs(network, pixels, device, flip).logits for flip in (False, True)]

    margins = {}
    for view_name in state.serving.views:
        predictor = create_predictor(state, device, view_name)
        logits, flipped_logits = map(
            predictor.compute_full_logits, compute_both_passes(predictor.network)
        )
        margin = factor * compute_median_gap_change(logits, flipped_logits)
        if margin > 0:
            margins[view_name] = margin
    return margins
