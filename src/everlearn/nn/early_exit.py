"""Early exits with task-wise logits correction (TLC), around any backbone."""

import math
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, get_args

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from everlearn.errors import UserError, make_unknown_name_error
from everlearn.nn.cost import count_segment_macs
from everlearn.nn.feature_maps import infer_map_layout
from everlearn.nn.heads import ExitOutput, Head, Pooling, build_exit
from everlearn.nn.modes import get_reference_tensor, use_eval_mode
from everlearn.nn.routing import (
    ConfidenceMeasure,
    Fallback,
    compute_confidence,
    find_threshold,
    route_batch,
)
from everlearn.nn.splitting import ModuleSplit, check_module_names
from everlearn.nn.tlc import fit_offsets
from everlearn.nn.tracing import find_first_instance
from everlearn.nn.wrapper import IncrementalWrapper, check_integer

INITIAL_LOSS_WEIGHT = 0.01  # of an early exit, under the paper's progressive weighting


@dataclass(frozen=True)
class ExitSpec:
    """An early exit's position, its pooling, and its loss weight in the first and last epoch.

    With `detached`, its loss trains only its own classifier, and not the backbone.
    """

    block: int
    pooling: Pooling
    first_weight: float
    last_weight: float
    detached: bool = False

    def get_loss_weight(self, epoch: int, epoch_count: int) -> float:
        progress = epoch / (epoch_count - 1) if epoch_count > 1 else 1
        return self.first_weight + (self.last_weight - self.first_weight) * progress


class EarlyExitModel(IncrementalWrapper):
    """A backbone with a classifier after each of `exit_modules`, and one on its features.

    Args:
        backbone: A module that maps a batch to features (N, width). It is used, not copied.
        exit_modules: Names from `backbone.named_modules()`, in execution order.
        example_input: A batch that `backbone` accepts, to split it and to verify the split.
        pooling: How an early exit reduces its input: "pooled" is a max-pool to 2x2, "mean" a
            normalized mean, "published" the paper's mix of max and average pooling to half the
            size, and "published-4x4" that mix to 4x4.
        loss_weights: The loss weight of each early exit. The last exit's is 1. Default: evenly
            spaced between 0 and 1.
        confidence: What `predict` compares with its threshold: the "top" probability, or its
            "lead" over the second.
        fallback: The answer when no early exit is confident: the most "confident" exit's, the
            "last" exit's, or a "blend" of the last exit's and the mean of the others'.
        channel_axes: The channel axis of an exit module's output, by name. By default it is
            inferred from the layers' widths, which covers NCHW, NHWC and tokens.

    Attributes:
        backbone: The wrapped module.
        logit_offsets: TLC's offset for each class, which `predict` adds to the logits.

    Raises:
        UserError: `backbone` cannot be split at a module. The message names it.
    """

    _wrapper_name = "EarlyExitModel"
    logit_offsets: Tensor | None

    def __init__(
        self,
        backbone: nn.Module,
        exit_modules: Sequence[str],
        example_input: Tensor,
        *,
        pooling: Pooling = "pooled",
        loss_weights: Sequence[float] | None = None,
        confidence: ConfidenceMeasure = "top",
        fallback: Fallback = "confident",
        channel_axes: Mapping[str, int] | None = None,
    ) -> None:
        super().__init__(backbone, example_input)
        check_module_names(backbone, exit_modules, "exit_modules")
        _check_choice("pooling", pooling, Pooling)
        _check_choice("confidence", confidence, ConfidenceMeasure)
        _check_choice("fallback", fallback, Fallback)
        loss_weights = _resolve_loss_weights(loss_weights, len(exit_modules))
        self.backbone = backbone
        self.exit_modules = list(exit_modules)
        self.pooling = pooling
        self.confidence = confidence
        self.fallback = fallback
        self.map_shapes, self.width = self._split_backbone(example_input, channel_axes or {})

        self.exit_specs: list[ExitSpec] = []
        self.early: Any = nn.ModuleList()
        self.head = Head(self.width).to(get_reference_tensor(backbone))
        self.register_buffer("logit_offsets", None)
        for index, weight in enumerate(loss_weights):
            first_weight = min(INITIAL_LOSS_WEIGHT, weight)
            self.add_exit(ExitSpec(index, pooling, first_weight, weight))

    def _split_backbone(
        self, example_input: Tensor, channel_axes: Mapping[str, int]
    ) -> tuple[dict[int, torch.Size], int]:
        """Return the shape of one row's feature map at each cut, and the features' width."""
        for name in channel_axes:
            if name not in self.exit_modules:
                raise make_unknown_name_error("key of channel_axes", name, self.exit_modules)
        self._split = ModuleSplit(self.backbone, self.exit_modules, example_input)
        if self._split.names != self.exit_modules:
            raise UserError(f"exit_modules is not in execution order. Pass {self._split.names}.")
        self._map_layouts = []
        shapes = {}
        for index, name in enumerate(self.exit_modules):
            output = self._split.example_outputs[index]
            batch_layout = self._split.output_layouts[index]
            channel_axis = channel_axes.get(name)
            layout = infer_map_layout(self.backbone, name, output, batch_layout, channel_axis)
            self._map_layouts.append(layout)
            shapes[index] = layout.to_feature_map(output).shape[1:]
        return shapes, self._split.width

    def _get_options(self) -> dict[str, Any]:
        layouts = zip(self.exit_modules, self._map_layouts, strict=True)
        return {
            "exit_modules": self.exit_modules,
            "pooling": self.pooling,
            "loss_weights": [spec.last_weight for spec in self.exit_specs],
            "confidence": self.confidence,
            "fallback": self.fallback,
            "channel_axes": {name: layout.channel_axis for name, layout in layouts},
        }

    @property
    def exit_count(self) -> int:
        """The number of exits, including the last."""
        return len(self.exit_specs) + 1

    def add_exit(self, spec: ExitSpec) -> None:
        """Append the early exit `spec`, which must be deeper than the existing ones."""
        classifier = build_exit(spec.pooling, self.map_shapes[spec.block])
        for class_count in self.task_sizes:
            classifier.add_classes(class_count)
        self.early.append(classifier.to(get_reference_tensor(self.backbone)))
        self.exit_specs.append(spec)

    def add_task(self, class_count: int) -> None:
        """Add classes to every exit, and reset TLC. Create a new optimizer afterwards.

        Args:
            class_count: The number of new classes. Their labels follow the existing ones.
        """
        check_integer("class_count", class_count)
        self._grow_heads(int(class_count))
        self.logit_offsets = torch.zeros(sum(self.task_sizes), device=self.head.weight.device)

    def _grow_heads(self, class_count: int) -> None:
        self.task_sizes.append(class_count)
        for classifier in (self.head, *self.early):
            classifier.add_classes(class_count)

    def get_heads(self) -> list[Head]:
        """Return the head of each exit, deepest last."""
        return [*(classifier.head for classifier in self.early), self.head]

    def train(self, mode: bool = True) -> Self:
        """Set the mode. Parts of the backbone whose parameters are all frozen stay in eval mode."""
        super().train(mode)
        if mode:
            for module in self.backbone.modules():
                trainable = {parameter.requires_grad for parameter in module.parameters()}
                if module.training and trainable == {False}:
                    module.eval()
        return self

    def forward(self, x: Tensor) -> list[Tensor]:
        """Return the logits (N, classes) of each exit, deepest last, without TLC's offsets."""
        self._check_has_tasks()
        # The backbone's own forward method runs, so its train-mode behavior is unchanged.
        outputs: dict[int, Tensor] = {}
        thread = threading.get_ident()

        def record_output(index: int, module: nn.Module, inputs: Any, output: Any) -> None:
            tensor = find_first_instance(output, Tensor)
            if tensor is not None and threading.get_ident() == thread:
                outputs[index] = tensor.clone()  # a later layer may work in place

        with ExitStack() as hooks:
            for index, name in enumerate(self.exit_modules):
                module = self.backbone.get_submodule(name)
                hooks.enter_context(module.register_forward_hook(partial(record_output, index)))
            outputs[len(self.exit_modules)] = self.backbone(x)
        for index, name in enumerate(self.exit_modules):
            if index not in outputs:
                raise UserError(f"The backbone skipped {name!r}. Name modules that always run.")
        return [
            self._classify_exit(index, outputs[index]).logits for index in range(self.exit_count)
        ]

    def _classify_exit(self, exit_index: int, output: Any) -> ExitOutput:
        if exit_index == len(self.early):
            return ExitOutput(output, self.head(output))
        return self.early[exit_index](self._map_layouts[exit_index].to_feature_map(output))

    def forward_segment(self, exit_index: int, x: Any) -> Any:
        """In eval mode, run the layers before an exit on the previous segment's result `x`."""
        return self._split.run_segment(self.backbone, exit_index, x)

    def forward_head(self, exit_index: int, x: Any) -> ExitOutput:
        """Run an exit's classifier on its segment's result `x`."""
        return self._classify_exit(exit_index, x.output)

    def get_loss_weights(self, epoch: int, epoch_count: int) -> list[float]:
        """Return the loss weight of each exit in `epoch` (from 0) of `epoch_count`."""
        return [*(spec.get_loss_weight(epoch, epoch_count) for spec in self.exit_specs), 1.0]

    def compute_loss(
        self,
        logits_by_exit: Sequence[Tensor],
        labels: Tensor,
        *,
        epoch: int = 0,
        epoch_count: int = 1,
        criterion: Callable[[Tensor, Tensor], Tensor] = F.cross_entropy,
    ) -> Tensor:
        """Return the weighted sum of `criterion` over the exits.

        Args:
            logits_by_exit: The result of `forward`.
            labels: The second argument of `criterion`.
            epoch: The epoch within the task, from 0.
            epoch_count: The task's number of epochs. If it is above 1, the early exits' weights
                rise linearly from 0.01 to `loss_weights`, as in the paper.
            criterion: The loss of one exit, from its logits and `labels`.
        """
        if isinstance(logits_by_exit, Tensor) or len(logits_by_exit) != self.exit_count:
            raise UserError(f"logits_by_exit must be model(x): {self.exit_count} tensors.")
        if not 0 <= epoch < epoch_count:
            raise UserError(f"epoch is {epoch}. It must be in range(epoch_count={epoch_count}).")
        losses = zip(self.get_loss_weights(epoch, epoch_count), logits_by_exit, strict=True)
        return torch.stack([weight * criterion(logits, labels) for weight, logits in losses]).sum()

    def _run_exit(self, exit_index: int, x: Any, corrected: bool = True) -> tuple[Any, Tensor]:
        """Return the next segment's input, and the exit's logits."""
        x = self.forward_segment(exit_index, x)
        logits = self.forward_head(exit_index, x).logits
        if corrected and self.logit_offsets is not None:
            logits = logits + self.logit_offsets
        return x, logits

    def _collect_logits(self, batches: Iterable[Tensor], corrected: bool) -> tuple[Tensor, Tensor]:
        """Return the logits (row, exit, class) of `batches` on the CPU, and one input row."""
        self._check_has_tasks()
        if isinstance(batches, Tensor):
            raise UserError("batches is one tensor. Pass an iterable of batches, such as [x].")
        results = []
        with use_eval_mode(self):
            for batch in batches:
                if not isinstance(batch, Tensor):
                    raise UserError(
                        f"batches yields a {type(batch).__name__}. It must yield input tensors "
                        "without labels, such as (x for x, _ in loader)."
                    )
                x = batch = batch.to(self.head.weight.device)
                logits_by_exit = []
                for exit_index in range(self.exit_count):
                    x, logits = self._run_exit(exit_index, x, corrected)
                    logits_by_exit.append(logits)
                results.append(torch.stack(logits_by_exit, 1).cpu())
        if not results:
            raise UserError("batches is empty. Pass at least one batch of inputs.")
        return torch.cat(results), batch[:1]

    @torch.no_grad()
    def fit_logit_correction(self, batches: Iterable[Tensor]) -> None:
        """Fit `logit_offsets` by TLC, which removes the bias towards recent tasks.

        Args:
            batches: Input tensors from the newest task's training data. No labels are needed.
        """
        logits, _ = self._collect_logits(batches, corrected=False)
        self.logit_offsets = fit_offsets(logits, self.task_sizes).to(self.head.weight.device)

    @torch.no_grad()
    def find_threshold(self, batches: Iterable[Tensor], compute: float, margin: float = 0) -> float:
        """Return the largest threshold for which `predict` keeps to a compute budget.

        Args:
            batches: Input tensors like those in deployment. On training data the exits are more
                confident, so the budget would be exceeded later. Fit TLC first.
            compute: The mean multiply-adds, as a fraction of those without early exits.
            margin: The standard errors to keep between the mean cost and `compute`.
        """
        if not margin >= 0:
            raise UserError(f"margin is {margin}. Pass a number of at least 0.")
        logits, row = self._collect_logits(batches, corrected=True)
        with use_eval_mode(self):
            macs = count_segment_macs(self, row)
        costs = [count / macs.direct for count in macs.by_exit]
        return find_threshold(compute, compute_confidence(logits, self.confidence), costs, margin)

    @torch.no_grad()
    def predict(self, x: Tensor, threshold: float = math.inf) -> tuple[Tensor, Tensor]:
        """Classify each row at its first confident exit. Deeper layers see only the other rows.

        It runs in eval mode, whatever the model's mode is.

        Args:
            x: A batch of the backbone's input.
            threshold: The confidence at which a row exits. By default no row exits early.

        Returns:
            The logits (N, classes) with TLC's offsets, and the index of the exit that gave them.
        """
        self._check_has_tasks()
        if not threshold >= 0:
            raise UserError(f"threshold is {threshold}. Pass a probability, such as 0.9.")
        with use_eval_mode(self):
            result = route_batch(
                self._run_exit, self.exit_count, x, threshold, self.fallback, self.confidence
            )
        return result.logits, result.exit


def _check_choice(parameter: str, value: str, literal_type: Any) -> None:
    if value not in get_args(literal_type):
        raise make_unknown_name_error(parameter, str(value), get_args(literal_type))


def _resolve_loss_weights(weights: Sequence[float] | None, early_exit_count: int) -> list[float]:
    if weights is None:
        return [(index + 1) / (early_exit_count + 1) for index in range(early_exit_count)]
    if len(weights) != early_exit_count or not all(0 <= weight < math.inf for weight in weights):
        raise UserError(
            f"loss_weights is {weights}. Pass {early_exit_count} numbers of at least 0, one for "
            "each of exit_modules."
        )
    return [float(weight) for weight in weights]
