"""Early exits: classifiers along the backbone, each trained with the method's whole loss."""

import warnings
from functools import cache, partial
from typing import Any, ClassVar, Literal

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor
from torch.nn import functional as F

from everlearn.core import AddOn, Context, Edit, LabelMap, Stage, State, Task, View
from everlearn.core.calibration import HeldOutLogits
from everlearn.data.transforms.augment import augment_rows
from everlearn.edits.drift import TRAINED_HEADS_VIEW, add_drift_correction, find_corrected_view
from everlearn.errors import UserError
from everlearn.inference.batched import compute_exit_logits
from everlearn.inference.exit_weights import fit_exit_weights
from everlearn.inference.held_out import compute_held_out_logits
from everlearn.nn.early_exit import INITIAL_LOSS_WEIGHT, ExitSpec
from everlearn.nn.heads import Pooling
from everlearn.nn.network import Network
from everlearn.nn.routing import ConfidenceMeasure, ExitPolicy, FallbackName, compute_confidence
from everlearn.nn.tlc import fit_offsets

_TLC_STRENGTHS = (0, 0.25, 0.5, 0.75, 1)
_MAX_TLC_IMAGES = 2000  # enough to fit two parameters
_UNCORRECTED_VIEW = "without_tlc"
_NO_HELD_OUT_WARNING = (
    "No images are held out, so exit thresholds come from training images and will "
    "overshoot a compute budget. Call Learner.calibrate on real inputs."
)
_PAPER_DEFAULTS = {
    "exits.heads": "published",
    "exits.progressive": True,
    "exits.tlc": "on",
    "exits.confidence": "top",
    "exits.fallback": "confident",
}


class EarlyExits(AddOn):
    """Early-exit classifiers with task-wise logits correction (TLC)."""

    replaced_defaults: ClassVar = {
        "exits.tlc": ("auto", "drift"),
        "exits.fallback": ("last", "weighted"),
    }

    attach: Literal["on", "auto", "off"] = Field(
        default="on",
        description="Whether the network gets early exits. For a backbone without intermediate "
        "blocks, on is an error and auto gives none. A new photo model of frozen has auto.",
    )
    heads: Pooling = Field(
        default="pooled",
        description="An early exit's pooling: a max-pool to 2x2 (pooled), a center-weighted mean "
        "(mean), or the paper's mix of max and average pooling, to half the size (published), "
        "to a quarter (published-quarter) or to 4x4 (published-4x4).",
    )
    weight: NonNegativeFloat = Field(
        default=1, description="A factor on every early exit's loss weight."
    )
    progressive: bool = Field(
        default=False,
        description="The early exits' loss weights rise from 0.01 over each stage's epochs.",
    )
    detach: bool = Field(
        default=False,
        description="Linear probing: the early exits' inputs are detached, so that their losses "
        "do not train the backbone.",
    )
    tlc: Literal["auto", "on", "off", "drift"] = Field(
        default="auto",
        description="Task-wise logits correction. auto scales it to minimize the cross-entropy "
        "on held-out images, or on the exemplars if none are held out. drift predicts with the "
        "drift correction instead, and keeps auto in the view `trained_heads`.",
    )
    tlc_augment: bool = Field(default=False, description="Fit TLC on augmented training images.")
    confidence: ConfidenceMeasure = Field(
        default="lead",
        description="What is compared with the exit threshold: the top probability, or its lead "
        "over the second.",
    )
    fallback: FallbackName = Field(
        default="blend",
        description="The answer when no early exit is confident: the last exit's logits averaged "
        "with the mean of the others' (blend), an average whose weights are fitted on "
        "held-out images (weighted), the most confident exit's, or the last exit's.",
    )
    margin: NonNegativeFloat = Field(
        default=1.645,
        description="The standard errors kept between the expected cost and a compute budget.",
    )

    @classmethod
    def get_defaults(cls, recipe: str) -> dict[str, Any]:
        if recipe == "pretrained":  # its early exits are far less accurate than the last
            return {"exits.heads": "mean", "exits.fallback": "last"}
        if recipe == "paper":
            return {"held_out": 0.1, **_PAPER_DEFAULTS}
        if recipe == "fast":
            return {"held_out": 0.1, "exits.tlc": "drift"}
        return {"held_out": 0.1}

    def extend(self, stages: list[Stage], task: Task) -> list[Stage]:
        if self.attach == "off":
            return stages
        if self.tlc == "drift":
            stages = add_drift_correction(stages, only_if_served=True)
        if task.index == 0:
            stages = [Edit("attach exits", "prepare", self._attach_exits), *stages]
        return [*stages, Edit("correct exits", "serve", self._fit_policies)]

    def _attach_exits(self, context: Context) -> None:
        main = context.state.main
        if self.attach == "on" and not main.backbone.exit_weights:
            remedy = "Choose another, such as a ResNet, ConvNeXt or ViT"
            if "module" in main.backbone.spec:
                remedy = "Name them with ModuleBackbone(module, exit_modules=[...])"
            raise UserError(
                f"The backbone {context.task.settings.backbone} exposes no intermediate blocks, "
                f"which early exits require. {remedy}, or remove the add-on 'exits'."
            )
        for block, last_weight in main.backbone.exit_weights.items():
            first_weight = INITIAL_LOSS_WEIGHT if self.progressive else last_weight
            spec = ExitSpec(
                block,
                self.heads,
                self.weight * first_weight,
                self.weight * last_weight,
                self.detach,
            )
            main.add_exit(spec)

    def _fit_policies(self, context: Context) -> None:
        """Give each view an `ExitPolicy`, and add a view without TLC for each corrected one."""
        state = context.state
        if state.main.exit_count == 1:
            return
        images = context.task.data
        sample = images.pixels[torch.randperm(len(images))[:_MAX_TLC_IMAGES]]
        tlc_sample = sample
        if self.tlc_augment:
            rows = torch.arange(len(sample))
            tlc_sample = augment_rows(sample, rows, context.task.settings.augment)
        state.serving.views = {
            name: view
            for name, view in state.serving.views.items()
            if not name.endswith(_UNCORRECTED_VIEW)
        }
        for name, view in list(state.serving.views.items()):
            network = state.networks[view.network]
            held_out = compute_held_out_logits(state, network, context.device)
            compute_logits = cache(partial(compute_exit_logits, network, device=context.device))
            if len(held_out.labels):
                logits = held_out.logits
            else:
                if self.attach == "on":  # otherwise the user may have no use for thresholds
                    warnings.warn(_NO_HELD_OUT_WARNING, stacklevel=1)
                logits = compute_logits(sample)

            validation = _get_validation_logits(held_out, network, context)
            groups = []
            if self.tlc == "on" or (self.tlc != "off" and len(validation.labels)):
                groups = network.get_exit_groups()
            offsets = torch.zeros_like(logits[0])
            for group in groups:
                training_logits = compute_logits(tlc_sample)
                offsets[group] = self._fit_offsets(network, group, training_logits, validation)

            create_policy = partial(self._create_policy, logits, held_out, state.label_map)
            state.serving.views[name] = View(view.network, create_policy(offsets))
            if groups:
                policy = create_policy(torch.zeros_like(offsets))
                state.serving.views[_name_uncorrected_view(name, state)] = View(
                    view.network, policy
                )

    def _create_policy(
        self, logits: Tensor, held_out: HeldOutLogits, label_map: LabelMap, offsets: Tensor
    ) -> ExitPolicy:
        confidences = compute_confidence(logits + offsets, self.confidence)
        fallback = (
            fit_exit_weights(held_out, offsets, label_map)
            if self.fallback == "weighted"
            else self.fallback
        )
        return ExitPolicy(offsets, confidences, self.confidence, fallback, self.margin)

    def _fit_offsets(
        self, network: Network, group: slice, training_logits: Tensor, validation: HeldOutLogits
    ) -> Tensor:
        """Return TLC's offset for each class, for the exits in `group`."""
        offsets = fit_offsets(training_logits[:, group], network.task_sizes)
        if self.tlc != "on":
            # TLC overcorrects a head that is already partly balanced.
            logits = validation.logits[:, group]
            losses = {
                strength: _compute_mean_loss(logits + strength * offsets, validation.labels)
                for strength in _TLC_STRENGTHS
            }
            offsets *= min(losses, key=losses.__getitem__)
        return offsets


def _name_uncorrected_view(name: str, state: State) -> str:
    """Return the name of the view `name` without TLC. The drift correction does not change it."""
    if name == TRAINED_HEADS_VIEW:
        name = find_corrected_view(state)
    return _UNCORRECTED_VIEW if name == "served" else f"{name}_{_UNCORRECTED_VIEW}"


def _get_validation_logits(
    held_out: HeldOutLogits, network: Network, context: Context
) -> HeldOutLogits:
    """Return `held_out`, or the exemplars' logits if it is empty, to choose TLC's strength."""
    memory = context.state.memory
    if len(held_out.labels) or not len(memory):
        return held_out
    return HeldOutLogits(compute_exit_logits(network, memory.pixels, context.device), memory.labels)


def _compute_mean_loss(logits: Tensor, labels: Tensor) -> float:
    """Return the cross-entropy over all exits. On few images it varies less than the accuracy."""
    return float(F.cross_entropy(logits.flatten(0, 1), labels.repeat_interleave(logits.shape[1])))
