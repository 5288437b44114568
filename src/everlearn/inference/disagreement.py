"""Choosing the exit threshold from a bound on the disagreement with the full network."""

import math

from torch import Tensor

from everlearn.errors import UserError

_SIGNIFICANCE_LEVEL = 0.05
_MIN_DISAGREEMENT = 1e-9  # the count of images for a smaller percentage could overflow


def check_max_disagreement(max_disagreement: float) -> None:
    """Raise `UserError` unless `max_disagreement` is a percentage that can be bounded."""
    if not _MIN_DISAGREEMENT <= max_disagreement < 100:
        raise UserError(
            f"`max_disagreement` is {max_disagreement:g}. Give a percentage above 0 and below 100."
        )


def check_image_count(max_disagreement: float, image_count: int) -> None:
    """Raise `UserError` if the bound exceeds `max_disagreement` even when all images agree."""
    required_count = math.ceil(math.log(_SIGNIFICANCE_LEVEL) / math.log1p(-max_disagreement / 100))
    if image_count < required_count:
        raise UserError(
            f"A 95% bound of {max_disagreement:g}% disagreement needs at least {required_count:,} "
            f"images that the model was not trained on, and there are {image_count:,}. Calibrate "
            "on more unlabelled photos (everlearn calibrate), or raise `max_disagreement`."
        )


def find_lowest_threshold(
    max_disagreement: float, confidences: Tensor, agreements: Tensor
) -> float | None:
    """Return the lowest threshold whose 95% upper bound on disagreement is `max_disagreement`.

    The bound is Clopper and Pearson's. Thresholds are tested from the highest down, until the
    first failure, so that testing many does not weaken it. The result is None if the last
    exit itself fails, as it can against a full network that averages with the flipped image.

    Args:
        max_disagreement: In percent.
        confidences: (image, exit), on images like those in deployment.
        agreements: (image, exit): whether the exit predicts the full network's class.

    Raises:
        UserError: If the images are too few for the bound, even with no disagreement.
    """
    check_image_count(max_disagreement, len(confidences))
    allowed_count = _count_allowed_disagreements(max_disagreement / 100, len(confidences))
    last_exit_count = int((~agreements[:, -1]).sum())
    if last_exit_count > allowed_count:
        return None
    # An image stops at exit k or earlier once the threshold is at most its best confidence up to k.
    breakpoints = confidences[:, :-1].cummax(1).values.flatten()
    increments = agreements.long().diff(dim=1).flatten()  # on moving from exit k + 1 to exit k
    thresholds, groups = breakpoints.unique(return_inverse=True)
    changes = increments.new_zeros(len(thresholds)).index_add(0, groups, increments)
    disagreement_counts = last_exit_count + changes.flip(0).cumsum(0).flip(0)
    failures = thresholds[disagreement_counts > allowed_count]
    if not len(failures):
        return 0
    passing = thresholds[thresholds > failures[-1]]
    if not len(passing):
        return math.inf
    # Halfway, so that another runtime's rounding moves neither image across the threshold.
    midpoint = (failures[-1] + passing[0]) / 2
    return float(midpoint if midpoint > failures[-1] else passing[0])


def _count_allowed_disagreements(max_rate: float, image_count: int) -> int:
    """Return the largest count in `image_count` images whose upper bound is within `max_rate`."""
    from scipy.special import bdtr

    p_values = bdtr(range(image_count), image_count, max_rate)
    return int((p_values <= _SIGNIFICANCE_LEVEL).sum()) - 1
