"""Held-out logits of a state, and the calibration and exit confidences that are fitted to them."""

from dataclasses import replace

import torch
from torch import Tensor

from everlearn.core import Calibration, HeldOutLogits, State, View
from everlearn.inference.batched import compute_exit_logits
from everlearn.inference.predictor import create_predictor
from everlearn.nn.network import Network
from everlearn.runtime.device import Device


def compute_held_out_logits(
    state: State, network: Network, device: Device, reference: State | None = None
) -> HeldOutLogits:
    """Return logits for held-out images, or the estimator's cross-validation if it has one.

    Args:
        state: The state to score.
        network: One of its networks.
        device: Where the network is.
        reference: An earlier state, whose held-out data is scored in place of that of `state`.
    """
    reference = reference or state
    if state.estimator is not None and reference.estimator is not None:
        validated = state.estimator.cross_validate(reference.estimator)
        if validated is not None:
            return validated
    images = reference.held_out
    if not len(images):
        logits = torch.empty(0, network.exit_count, len(state.label_map.outputs))
        return HeldOutLogits(logits, images.labels)
    return HeldOutLogits(compute_exit_logits(network, images.pixels, device), images.labels)


def fit_calibration(state: State, device: Device) -> Calibration | None:
    """Return the calibration of the view "served"; None if `state` has too little held-out data."""
    predictor = create_predictor(state, device)
    held_out = compute_held_out_logits(state, predictor.network, device)
    return Calibration.fit(*predictor.map_held_out_logits(held_out))


def refit_exit_confidences(state: State, view_name: str, logits: Tensor, device: Device) -> View:
    """Return a view of `state` whose exit thresholds are chosen from `logits`.

    Args:
        state: The state. It is not changed.
        view_name: A view with early exits.
        logits: Uncorrected logits (image, exit, output) of that view's network.
        device: Where the network is.
    """
    predictor = create_predictor(state, device, view_name)
    return replace(state.serving.views[view_name], policy=predictor.refit_policy(logits))
