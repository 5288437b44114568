"""The interface of a loss term: its inputs, its options and its name."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from everlearn.nn.heads import ExitOutput


@dataclass(frozen=True, eq=False)
class Batch:
    """The input of a loss term beside the networks' outputs. Its tensors are on the device.

    Under CutMix, `indices`, `is_replayed` and `tensors` describe the image that was pasted into.

    Attributes:
        targets: Class probabilities (N, classes). They are one-hot, except under CutMix.
        n_old: The number of classes before this task. They have the lowest indices.
        prior: Each class's fraction of the images that the stage samples.
        class_task: The index of the task that introduced each class.
        indices: Each image's row in the stage's `feed`, (N,). For an exemplar that
            `Train.replayed` added, it is the length of the feed plus its row in the memory.
        is_replayed: Whether each image is an exemplar from the memory, (N,).
        tensors: Each image's rows of `Images.tensors`. They are zero where an image has none.
        exit_index: The exit that the term is computed at, counted from the end: -1 is the last.
    """

    targets: Tensor
    n_old: int
    prior: Tensor
    class_task: Tensor
    indices: Tensor = field(default_factory=partial(torch.empty, 0, dtype=torch.long))
    is_replayed: Tensor = field(default_factory=partial(torch.empty, 0, dtype=torch.bool))
    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    exit_index: int = -1


# Maps the student's output and the teacher's at one exit, and the batch, to a scalar.
LossFunction = Callable[[ExitOutput, ExitOutput | None, Batch], Tensor]
WeightedLosses = Sequence[tuple[float, LossFunction]]


@dataclass(frozen=True)
class LossTerm[**Inputs]:
    """A loss function or a penalty with options. It is accepted wherever its function is.

    Attributes:
        function: The loss function, or the penalty.
        name: The name in logs and errors. By default it is derived from `function`.
        final_exit_only: Whether to compute it once, at the final exit, and not at every exit.
    """

    function: Callable[Inputs, Tensor]
    name: str | None = None
    final_exit_only: bool = False

    def __call__(self, *args: Inputs.args, **kwargs: Inputs.kwargs) -> Tensor:
        return self.function(*args, **kwargs)


def resolve_loss_term[**Inputs](function: Callable[Inputs, Tensor]) -> LossTerm[Inputs]:
    """Return `function` as a `LossTerm` that has a name and contains no other `LossTerm`.

    The default name is that of the function or class in snake case, without the prefix "compute_"
    and the suffix "_loss".
    """
    name = None
    final_exit_only = False
    while isinstance(function, LossTerm):
        name = name or function.name
        final_exit_only = final_exit_only or function.final_exit_only
        function = function.function
    return LossTerm(function, name or _derive_name(function), final_exit_only)


def _derive_name(function: object) -> str:
    while isinstance(function, partial):
        function = function.func
    name = getattr(function, "__name__", type(function).__name__).strip("_<>")
    name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()
    return name.removeprefix("compute_").removesuffix("_loss")
