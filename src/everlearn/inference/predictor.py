"""Prediction with one view of a state, at full cost or within a compute budget."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean

import torch
from torch import Tensor

from everlearn.core import Calibration, HeldOutLogits, LabelMap, State
from everlearn.core.calibration import compute_softmax
from everlearn.data.encoded import Pixels
from everlearn.errors import UserError, make_unknown_name_error
from everlearn.inference.batched import compute_batch_logits, get_batch_size
from everlearn.inference.mirroring import blend_logits, compute_flip_weights
from everlearn.nn.cost import MacCounts, count_macs
from everlearn.nn.fused_exit import fuse_exit
from everlearn.nn.fusion import fuse_frozen_layers
from everlearn.nn.network import BackboneNetwork, Network
from everlearn.nn.routing import (
    ExitPolicy,
    Fallback,
    RoutingResult,
    SegmentFunction,
    apply_fallback,
    compute_confidence,
    find_threshold,
    route_batch,
)
from everlearn.runtime.device import Device

# This many batches are routed together, so that the deeper segments still get full batches.
_BATCHES_PER_CHUNK = 8


@dataclass(frozen=True, eq=False)
class Prediction:
    """The result of `Learner.predict`.

    Attributes:
        classes: The class names, in the order of the logits.
        logits: (image, class).
        exit: The index of the exit whose logits each image got.
        depth: The index of the deepest exit that ran for each image.
        cost: The mean multiply-adds, as a fraction of the plain network's.
        calibration: The model's calibration, if it has one.
        image_costs: Each image's multiply-adds, in the unit of `cost`, which is their mean.
    """

    classes: Sequence[str]
    logits: Tensor
    exit: Tensor
    depth: Tensor
    cost: float
    calibration: Calibration | None = None
    image_costs: Sequence[float] = ()

    @property
    def labels(self) -> list[str]:
        """Each image's predicted class name."""
        return [self.classes[index] for index in self.logits.argmax(1).tolist()]

    @property
    def probabilities(self) -> Tensor:
        """(image, class); calibrated if the model is."""
        if self.calibration is None:
            return compute_softmax(self.logits)
        return self.calibration.compute_probabilities(self.logits, self.exit)

    @property
    def confidence(self) -> Tensor:
        """Each image's largest probability."""
        return self.probabilities.amax(1)

    @property
    def novelty(self) -> Tensor:
        """Positive for an image that is unlike every known class; -1 if uncalibrated."""
        if self.calibration is None:
            return torch.full_like(self.logits[:, 0], -1)
        return self.calibration.compute_novelty(self.logits, self.exit)

    @property
    def unknown(self) -> Tensor:
        """Whether each image's `novelty` is positive."""
        return self.novelty > 0


@dataclass(frozen=True, eq=False)
class Predictor:
    """A network with everything that turns its outputs into predictions.

    Attributes:
        network: The network to run.
        plain_network: The network whose last exit is the unit of cost.
        policy: How early exits are used; None without them.
        label_map: The class of each output.
        device: Where the network is.
        calibration: Passed on to each `Prediction`.
        mirrored: Whether, without a threshold, logits are averaged with the flipped image's.
        mirror_margin: Only an image whose two largest logits are closer than this is flipped.
            With None, every image is.
    """

    network: Network
    plain_network: BackboneNetwork
    policy: ExitPolicy | None
    label_map: LabelMap
    device: Device
    calibration: Calibration | None = None
    mirrored: bool = False
    mirror_margin: float | None = None

    def __post_init__(self) -> None:
        self.network.eval()

    @cached_property
    def _fused_network(self) -> Network:
        return fuse_frozen_layers(self.network.eval(), self.device.dtype)

    @cached_property
    def _fused_exits(self) -> dict[int, Callable[[Tensor], Tensor] | None]:
        if self.policy is None:
            return {}
        offsets_by_exit = enumerate(self.policy.offsets)
        return {
            index: fuse_exit(self.network, index, offsets) for index, offsets in offsets_by_exit
        }

    @cached_property
    def macs(self) -> MacCounts:
        """The multiply-adds of `network` for one image."""
        return count_macs(self.network, self.plain_network.size)

    @cached_property
    def plain_macs(self) -> int:
        """The multiply-adds of `plain_network` for one image, without its early exits."""
        if self.network is self.plain_network:
            return self.macs.direct
        return count_macs(self.plain_network, self.plain_network.size).direct

    @cached_property
    def costs(self) -> list[float]:
        """The cost of stopping at each exit, as a fraction of `plain_macs`."""
        if self.network is self.plain_network and self.network.exit_count == 1:
            return [1.0]  # this avoids the counter's import time of about a second
        return [macs / self.plain_macs for macs in self.macs.by_exit]

    def check_has_exits(self) -> None:
        """Raise `UserError` if there is no `policy`."""
        if self.policy is None:
            raise UserError(
                'This model has no early exits. Train one with addons=["exits"] (--add exits).'
            )

    @property
    def exit_policy(self) -> ExitPolicy:
        """`policy`, or a `UserError` if there is none."""
        self.check_has_exits()
        assert self.policy
        return self.policy

    @property
    def fallback(self) -> Fallback | Tensor:
        """The answer for an image that reaches the last exit."""
        return self.policy.fallback if self.policy else "last"

    def get_threshold(self, budget: float | None) -> float | None:
        """Return the largest threshold whose expected cost is within `budget`; None for None."""
        if budget is None:
            return None
        policy = self.exit_policy
        return find_threshold(budget, policy.confidences, self.costs, policy.margin)

    def refit_policy(self, logits: Tensor, mirrored_logits: Tensor | None = None) -> ExitPolicy:
        """Return `policy`, with thresholds to be chosen from the uncorrected `logits`.

        Args:
            logits: (image, exit, output), of images like those in deployment.
            mirrored_logits: The same after `average_with_flips`. Without them, the policy
                of a `mirrored` predictor has no `agreements`.
        """
        policy = self.exit_policy
        full_logits = self.compute_full_logits(
            logits if mirrored_logits is None else mirrored_logits
        )
        logits = self.correct_logits(logits)
        confidences = compute_confidence(logits, policy.measure)
        if self.mirrored and mirrored_logits is None:
            return replace(policy, confidences=confidences, agreements=None)
        class_indices = logits.argmax(2)
        class_indices[:, -1] = apply_fallback(logits, policy.fallback)[0].argmax(1)
        agreements = class_indices == full_logits.argmax(1)[:, None]
        return replace(policy, confidences=confidences, agreements=agreements)

    def correct_logits(self, logits: Tensor, exit_index: int | slice = slice(None)) -> Tensor:
        """Add the policy's offsets to the `logits` of `exit_index`, and map outputs to classes."""
        if self.policy is not None:
            logits = logits + self.policy.offsets[exit_index].to(logits.device)
        return self.label_map.merge_logits(logits)

    def compute_full_logits(self, logits: Tensor) -> Tensor:
        """Return the fallback's logits (image, class) for uncorrected (image, exit, output)."""
        return apply_fallback(self.correct_logits(logits), self.fallback)[0]

    def compute_flip_weights(self, logits: Tensor) -> Tensor:
        """Return each flipped image's weight, from the uncorrected `logits` of the first pass."""
        return compute_flip_weights(self.compute_full_logits(logits), self.mirror_margin)

    def average_with_flips(
        self, logits: Tensor, compute_flipped_logits: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Apply `mirrored` and `mirror_margin` to the first pass over some images.

        Args:
            logits: The images' uncorrected logits (image, exit, output).
            compute_flipped_logits: Returns the same for the flipped images at the given indices.

        Returns:
            The uncorrected averages, and whether each image was flipped.
        """
        if not self.mirrored:
            return logits, logits.new_zeros(len(logits), dtype=torch.bool)
        weights = self.compute_flip_weights(logits)
        is_flipped = weights > 0
        rows = is_flipped.nonzero()[:, 0]
        if len(rows):
            blended = blend_logits(logits[rows], compute_flipped_logits(rows), weights[rows])
            logits = logits.index_copy(0, rows, blended)
        return logits, is_flipped

    def map_held_out_logits(self, held_out: HeldOutLogits) -> HeldOutLogits:
        """Return `held_out` corrected and by class. The last exit has the fallback's logits."""
        labels = self.label_map.class_indices[held_out.labels]
        is_active = labels >= 0
        logits = self.correct_logits(held_out.logits[is_active])
        if self.policy:
            logits[:, -1] = apply_fallback(logits, self.policy.fallback)[0]
        return HeldOutLogits(logits, labels[is_active])

    @torch.no_grad()
    def predict(self, pixels: Pixels, threshold: float | None = None) -> Prediction:
        """Classify images.

        Args:
            pixels: uint8 images (N, height, width, 3).
            threshold: An image stops at the first exit whose confidence reaches this.
        """
        batch_size = get_batch_size(self.network, self.device)
        device = self.device.torch_device
        chunks = (
            chunk.to(device) for chunk in _split_rows(pixels, batch_size * _BATCHES_PER_CHUNK)
        )
        if self.mirrored and threshold is None:
            with self.device.autocast():
                passes = [self._run_mirrored(chunk, batch_size) for chunk in chunks]
            logits, is_flipped = map(_concatenate_batches, zip(*passes, strict=True))
            return self.simulate_routing(logits, is_flipped=is_flipped)

        def run_segment(exit_index: int, x: Tensor) -> tuple[Tensor, Tensor]:
            if x.shape[0] <= batch_size:
                return self._run_exit(exit_index, x)
            outputs = [self._run_exit(exit_index, batch) for batch in x.split(batch_size)]
            maps, logits = zip(*outputs, strict=True)
            return torch.cat(maps), torch.cat(logits)

        with self.device.autocast():
            results = [self._route_rows(run_segment, chunk, threshold) for chunk in chunks]
        return self._create_prediction(results)

    def _run_exit(self, exit_index: int, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return a segment's result for the batch `x`, and its exit's corrected logits."""
        x = self._fused_network.forward_segment(exit_index, x)
        fused_exit = self._fused_exits.get(exit_index)
        if fused_exit:
            return x, self.label_map.merge_logits(fused_exit(x))
        logits = self._fused_network.forward_head(exit_index, x).logits
        return x, self.correct_logits(logits, exit_index)

    def _run_mirrored(self, pixels: Tensor, batch_size: int) -> tuple[Tensor, Tensor]:
        """Return the result of `average_with_flips` for `pixels`, which are on the device."""

        def compute_logits(images: Tensor) -> Tensor:
            batches = _split_rows(images, batch_size)
            return _concatenate_batches(
                [compute_batch_logits(self._fused_network, batch) for batch in batches]
            )

        return self.average_with_flips(
            compute_logits(pixels), lambda rows: compute_logits(pixels[rows].flip(2))
        )

    def simulate_routing(
        self, logits: Tensor, threshold: float | None = None, is_flipped: Tensor | None = None
    ) -> Prediction:
        """Return what `predict` would, without running the network.

        Args:
            logits: The images' uncorrected logits (image, exit, output).
            threshold: As for `predict`.
            is_flipped: If `logits` are from `average_with_flips`, its second result.
        """

        def select_exit(exit_index: int, all_logits: Tensor) -> tuple[Tensor, Tensor]:
            return all_logits, all_logits[:, exit_index]

        result = self._route_rows(select_exit, self.correct_logits(logits), threshold)
        return self._create_prediction([result], is_flipped)

    def _route_rows(
        self, run_segment: SegmentFunction, x: Tensor, threshold: float | None
    ) -> RoutingResult:
        exit_count = self.network.exit_count
        if threshold is None:
            threshold = math.inf
        if self.policy is None and threshold == math.inf:
            return route_batch(run_segment, exit_count, x, threshold, "last")
        policy = self.exit_policy
        return route_batch(run_segment, exit_count, x, threshold, policy.fallback, policy.measure)

    def _create_prediction(
        self, results: Sequence[RoutingResult], is_flipped: Tensor | None = None
    ) -> Prediction:
        columns = zip(*results, strict=True)
        logits, exit_indices, depths = (_concatenate_batches(column).cpu() for column in columns)
        costs = [self.costs[depth] for depth in depths.tolist()]
        if is_flipped is not None:
            for row in is_flipped.nonzero()[:, 0].tolist():
                costs[row] *= 2
        classes = self.label_map.classes
        return Prediction(
            classes, logits, exit_indices, depths, fmean(costs), self.calibration, costs
        )


def create_predictor(state: State, device: Device, view_name: str = "served") -> Predictor:
    """Return a predictor that shares the networks of `state`.

    Args:
        state: A trained state.
        device: Where its networks are.
        view_name: A key of `state.serving.views`. Only "served" is calibrated.
    """
    serving = state.serving
    if view_name not in serving.views:
        raise make_unknown_name_error("view", view_name, serving.views)
    view = serving.views[view_name]
    return Predictor(
        network=state.networks[view.network],
        plain_network=state.main,
        policy=view.policy,
        label_map=state.label_map,
        device=device,
        calibration=serving.calibration if view_name == "served" else None,
        mirrored=serving.mirrored,
        mirror_margin=serving.mirror_margins.get(view_name),
    )


def _split_rows(pixels: Pixels, size: int) -> Iterable[Tensor]:
    """As `pixels.split`, without its overhead for a tensor of at most `size` rows."""
    if isinstance(pixels, Tensor) and pixels.shape[0] <= size:
        return [pixels]
    return pixels.split(size)


def _concatenate_batches(tensors: Sequence[Tensor]) -> Tensor:
    """As `torch.cat`, but a single tensor is not copied."""
    return torch.cat(list(tensors)) if len(tensors) > 1 else tensors[0]
