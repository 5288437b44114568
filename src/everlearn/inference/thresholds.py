"""Choosing the exit threshold for a compute budget or for a bound on disagreement."""

from torch import Tensor

from everlearn.core import State
from everlearn.data.encoded import Pixels
from everlearn.errors import UserError
from everlearn.inference.batched import compute_exit_logits, compute_outputs
from everlearn.inference.disagreement import (
    check_image_count,
    check_max_disagreement,
    find_lowest_threshold,
)
from everlearn.inference.held_out import compute_held_out_logits
from everlearn.inference.predictor import Predictor
from everlearn.nn.routing import ExitPolicy


def check_exit_options(
    predictor: Predictor, compute: float | None, max_disagreement: float | None
) -> None:
    """Raise `UserError` if `choose_threshold` would refuse these arguments on any images."""
    if max_disagreement is None:
        predictor.get_threshold(compute)
        return
    if compute is not None:
        raise UserError(
            "`compute` and `max_disagreement` both choose the exit threshold. Give one of them."
        )
    check_max_disagreement(max_disagreement)
    predictor.check_has_exits()


def calibrate_policy(predictor: Predictor, pixels: Pixels) -> ExitPolicy:
    """Return the policy of `predictor`, with thresholds to be chosen from the uint8 `pixels`."""
    predictor.check_has_exits()
    logits = compute_exit_logits(predictor.network, pixels, predictor.device)

    def compute_flipped_logits(rows: Tensor) -> Tensor:
        return compute_outputs(
            predictor.network, pixels[rows], predictor.device, flipped=True
        ).logits

    mirrored_logits, _ = predictor.average_with_flips(logits, compute_flipped_logits)
    return predictor.refit_policy(logits, mirrored_logits)


def choose_threshold(
    state: State, predictor: Predictor, compute: float | None, max_disagreement: float | None
) -> float | None:
    """Return the exit threshold that the options ask for; None for the full network.

    Args:
        state: Its held-out data is used, unless the exits were calibrated on other images.
        predictor: A predictor of `state`.
        compute: The mean multiply-adds, as a fraction of the plain network's.
        max_disagreement: The percentage of images, at 95% confidence, whose class may differ from
            the one that they get without a threshold.
    """
    check_exit_options(predictor, compute, max_disagreement)
    if max_disagreement is None:
        return predictor.get_threshold(compute)
    policy = predictor.exit_policy
    if policy.agreements is None and predictor.mirrored:
        check_image_count(max_disagreement, len(state.held_out))
        policy = calibrate_policy(predictor, state.held_out.pixels)
    elif policy.agreements is None:
        held_out = compute_held_out_logits(state, predictor.network, predictor.device)
        policy = predictor.refit_policy(held_out.logits)
    assert policy.agreements is not None
    return find_lowest_threshold(max_disagreement, policy.confidences, policy.agreements)
