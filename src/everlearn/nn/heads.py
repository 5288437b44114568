"""Classifier heads that grow by one task at a time, and the early-exit classifiers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from everlearn.nn.backbones.base import pool_center_weighted

Pooling = Literal["pooled", "mean", "published", "published-quarter", "published-4x4"]
_MAX_GRID_SIDES = {"pooled": 2, "published-4x4": 4}
_SIDE_DIVISORS = {"published": 2, "published-quarter": 4}


@dataclass(frozen=True, eq=False)
class ExitOutput:
    """The output of one exit for a batch.

    Attributes:
        features: The input of the exit's head, (N, width).
        logits: (N, classes).
        extra: Further outputs by name, for the losses of the network that produces them.
        block_outputs: At the last exit, the outputs of the blocks in the network's
            `output_blocks`, in that order. Empty at the other exits.
    """

    features: Tensor
    logits: Tensor
    extra: dict[str, Tensor] = field(default_factory=dict)
    block_outputs: Sequence[Tensor] = ()


def append_rows(parameter: Tensor, rows: Tensor) -> nn.Parameter:
    """Return a new parameter: `parameter`, then `rows` on the same device and in the same dtype."""
    return nn.Parameter(torch.cat([parameter.detach(), rows.to(parameter)]))


def promote_to_float32(x: Tensor) -> Tensor:
    """Return `x` in float32, or in float64 if that is its dtype."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


class Head(nn.Module):
    """A linear classifier that computes in float32, so that close logits do not tie.

    A subclass keeps one row of `weight` and of `bias` for each class. If it has further
    per-class tensors, it extends `add_classes` and `erase_classes`. Register it with
    `register("heads", name)`; it is rebuilt as `cls(in_features, class_count, **head.to_config())`.

    Args:
        in_features: The width of the features.
        class_count: The initial number of classes.

    Attributes:
        is_closed_form: Whether it is solved, not trained. TLC skips such a head.
    """

    is_closed_form: ClassVar[bool] = False

    def __init__(self, in_features: int, class_count: int = 0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(0, in_features))
        self.bias = nn.Parameter(torch.empty(0))
        Head.add_classes(self, class_count)

    @property
    def in_features(self) -> int:
        """The width of the features."""
        return self.weight.shape[-1]

    @property
    def class_count(self) -> int:
        """The number of classes."""
        return len(self.bias)

    def add_classes(self, class_count: int) -> None:
        """Append `class_count` random rows. The parameters are replaced; the old rows are kept."""
        bound = math.sqrt(3 / self.in_features)
        rows = torch.empty(class_count, *self.weight.shape[1:]).uniform_(-bound, bound)
        self.weight = append_rows(self.weight, rows)
        self.bias = append_rows(self.bias, torch.zeros(class_count))

    @torch.no_grad()
    def erase_classes(self, mask: Tensor) -> None:
        """Zero the parameters of the classes where the boolean `mask` is true."""
        mask = mask.to(self.bias.device)
        self.weight[mask] = 0
        self.bias[mask] = 0

    def reset_parameters(self) -> None:
        """Reinitialize every parameter in place."""
        initial = type(self)(self.in_features, self.class_count, **self.to_config())
        self.load_state_dict(initial.state_dict())

    def to_config(self) -> dict[str, Any]:
        """Return the constructor's further keyword arguments, as JSON values."""
        return {}

    def compute_extras(self, features: Tensor) -> dict[str, Tensor]:
        """Return further outputs for `features`, which become the last exit's `extra`."""
        return {}

    def forward(self, features: Tensor, rows: slice = slice(None)) -> Tensor:
        """Return the logits of the classes in `rows`."""
        with torch.autocast(features.device.type, enabled=False):
            weight = promote_to_float32(self.weight[rows])
            return F.linear(features.to(weight.dtype), weight, self.bias[rows].to(weight.dtype))


class GaussianHead(Head):
    """A linear classifier on L2-normalized features, minus a quadratic term shared by all classes.

    The shared term does not change the softmax. It makes the largest logit a log-density.
    """

    is_closed_form = True
    quadratic: Tensor

    def __init__(self, in_features: int, class_count: int = 0) -> None:
        super().__init__(in_features, class_count)
        self.register_buffer("quadratic", torch.zeros(in_features, in_features))

    def forward(self, features: Tensor, rows: slice = slice(None)) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            normalized = F.normalize(features.float())
            shared_term = (normalized @ self.quadratic * normalized).sum(1, keepdim=True)
            return super().forward(normalized, rows) - shared_term


class NearestMeanHead(Head):
    """A linear classifier on L2-normalized features, which implements iCaRL's nearest-mean rule.

    With `weight = 2 * unit_mean` and `bias = -2`, a logit is the negative squared distance.
    """

    def forward(self, features: Tensor, rows: slice = slice(None)) -> Tensor:
        return super().forward(F.normalize(features.float()), rows)


def _max_pool(x: Tensor, grid: tuple[int, int]) -> Tensor:
    if not torch.compiler.is_exporting():
        return F.adaptive_max_pool2d(x, grid)
    for axis, window_count in enumerate(grid, 2):  # ONNX has no pooling over uneven windows
        size = x.shape[axis]
        maxima = []
        for index in range(window_count):
            start = index * size // window_count
            stop = math.ceil((index + 1) * size / window_count)
            maxima.append(x.narrow(axis, start, stop - start).amax(axis))
        x = torch.stack(maxima, axis)
    return x


class PooledExit(nn.Module):
    """An early-exit classifier on a feature map that is max-pooled to `grid`."""

    def __init__(self, channels: int, grid: tuple[int, int]) -> None:
        super().__init__()
        self.grid = grid
        self.head = Head(channels * math.prod(grid))

    def add_classes(self, class_count: int) -> None:
        self.head.add_classes(class_count)

    def forward(self, x: Tensor) -> ExitOutput:
        features = _max_pool(x, self.grid).flatten(1)
        return ExitOutput(features, self.head(features))


class MeanExit(PooledExit):
    """An early-exit classifier on the layer-normalized mean, for pretrained maps of any scale."""

    def forward(self, x: Tensor) -> ExitOutput:
        features = F.layer_norm(pool_center_weighted(x, 1).flatten(1), x.shape[1:2])
        return ExitOutput(features, self.head(features))


class PublishedExit(PooledExit):
    """The exit paper's classifier: each task learns its own mix of max and average pooling."""

    def __init__(self, channels: int, grid: tuple[int, int]) -> None:
        super().__init__(channels, grid)
        self.blends = nn.Parameter(torch.empty(0))
        self.task_rows: list[slice] = []

    def add_classes(self, class_count: int) -> None:
        if class_count:
            start = self.head.class_count
            self.task_rows.append(slice(start, start + class_count))
            self.blends = append_rows(self.blends, torch.rand(1))
            super().add_classes(class_count)

    def forward(self, x: Tensor) -> ExitOutput:
        maxima = promote_to_float32(_max_pool(x, self.grid).flatten(1))
        means = F.adaptive_avg_pool2d(x, self.grid).flatten(1).to(maxima.dtype)
        tasks = zip(self.blends.to(maxima.dtype).unbind(), self.task_rows, strict=True)
        if self.training and type(self.head) is Head:
            # Equal because `Head` is linear, and the kernel count does not grow with the tasks.
            blends = torch.cat([blend.expand(rows.stop - rows.start) for blend, rows in tasks])
            return ExitOutput(maxima, self.head(means).lerp(self.head(maxima), blends))
        logits = [self.head(means.lerp(maxima, blend), rows) for blend, rows in tasks]
        return ExitOutput(maxima, torch.cat(logits, 1))


def build_exit(pooling: Pooling, shape: Sequence[int]) -> PooledExit:
    """Return an early-exit classifier with no classes.

    Args:
        pooling: The kind of classifier.
        shape: The channels, height and width of its input.
    """
    channels, height, width = shape
    if pooling == "mean":
        return MeanExit(channels, (1, 1))
    if pooling in _SIDE_DIVISORS:
        divisor = _SIDE_DIVISORS[pooling]
        return PublishedExit(channels, (math.ceil(height / divisor), math.ceil(width / divisor)))
    exit_class = PooledExit if pooling == "pooled" else PublishedExit
    max_side = _MAX_GRID_SIDES[pooling]
    return exit_class(channels, (min(max_side, height), min(max_side, width)))
