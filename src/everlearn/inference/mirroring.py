"""Averaging with the horizontally flipped image, where the flip is likely to change the class.

The flip changes the predicted class if it moves the gap between the two largest logits by more than
that gap. So an image is flipped if its gap is below a margin, which is a multiple of the typical
change. That unit suits heads of any scale and any number of classes, and takes no labels.
"""

import torch
from torch import Tensor

from everlearn.nn.routing import compute_top_two_gap

# Over this last fraction of the margin, the flipped image's weight falls to 0. The logits are then
# continuous in the gap, so the rounding of another batch size or runtime cannot make them jump.
_RAMP_FRACTION = 0.05


def compute_median_gap_change(logits: Tensor, flipped_logits: Tensor) -> float:
    """Return the median change, under the flip, of the gap between an image's top two classes.

    Args:
        logits: (image, class), with at least two classes.
        flipped_logits: Those of the flipped images.
    """
    changes = (flipped_logits - logits).gather(1, logits.topk(2).indices)
    return float(changes.diff().abs().median())


def compute_flip_weights(logits: Tensor, margin: float | None) -> Tensor:
    """Return the weight of each flipped image: 0.5 below `margin`, and 0 from there on.

    Args:
        logits: (image, class), of the first pass.
        margin: A positive gap between the two largest logits. With None, every weight is 0.5.
    """
    if margin is None:
        return torch.full_like(logits[:, 0], 0.5)
    ramp = (margin - compute_top_two_gap(logits)) / (_RAMP_FRACTION * margin)
    return ramp.clamp(0, 1) / 2


def blend_logits(logits: Tensor, flipped_logits: Tensor, flip_weights: Tensor) -> Tensor:
    """Return the average of two passes' logits (image, exit, output), weighted for each image."""
    weights = flip_weights[:, None, None]
    return (1 - weights) * logits + weights * flipped_logits
