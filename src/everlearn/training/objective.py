"""The loss of a training stage, as a vector of named components."""

from collections.abc import Sequence
from dataclasses import is_dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from everlearn.core import Batch, LossFunction, State, Train
from everlearn.core.loss_terms import resolve_loss_term
from everlearn.errors import UserError
from everlearn.nn.fusion import fuse_frozen_layers
from everlearn.runtime.device import Device
from everlearn.training.winograd import replace_with_winograd

_RESERVED_NAMES = ("loss", "total")  # loggers use them for the sum


def move_loss_to_device(function: Any, device: Device) -> LossFunction:
    """Return `function`, with its tensor fields on `device` if it is a dataclass."""
    fields = vars(function) if is_dataclass(function) else {}
    tensors = {
        name: value.to(device.torch_device)
        for name, value in fields.items()
        if isinstance(value, Tensor)
    }
    return replace(function, **tensors) if tensors else function


def _deduplicate_names(names: Sequence[str]) -> list[str]:
    """Append "_2", "_3" and so on to repeated names, and "_term" to reserved ones."""
    unique_names: list[str] = []
    for name in names:
        stem = f"{name}_term" if name in _RESERVED_NAMES else name
        candidate = stem
        number = 1
        while candidate in unique_names:
            number += 1
            candidate = f"{stem}_{number}"
        unique_names.append(candidate)
    return unique_names


class Objective(nn.Module):
    """Computes a stage's loss components: each term at each of its exits, then the penalty.

    Attributes:
        component_names: The name of each component. A term has one name at all of its exits.
    """

    def __init__(self, stage: Train, state: State, device: Device) -> None:
        super().__init__()
        self.stage = stage
        self.state = state
        self.device = device
        self.student = self._fuse_network(stage.net)
        # A bound method is not a submodule, so DistributedDataParallel ignores the teacher.
        self._run_teacher = self._fuse_network(stage.teacher).forward if stage.teacher else None

        terms = [resolve_loss_term(function) for _, function in stage.terms]
        self._functions = [move_loss_to_device(term.function, device) for term in terms]
        self._exit_count = len(state.networks[stage.net].get_loss_weights(0, 1))
        self._components = [
            (exit_index, term_index)
            for exit_index in range(self._exit_count)
            for term_index, term in enumerate(terms)
            if exit_index == self._exit_count - 1 or not term.final_exit_only
        ]
        names = [str(term.name) for term in terms]
        name_indices = [term_index for _, term_index in self._components]
        if stage.penalty:
            name = str(resolve_loss_term(stage.penalty).name)
            names.append("penalty" if name == "lambda" else name)
            name_indices.append(len(terms))
        names = _deduplicate_names(names)
        self.component_names = [names[index] for index in name_indices]

    def _fuse_network(self, name: str) -> nn.Module:
        network = self.state.networks[name]
        if self.stage.after_step:  # it may change any weight, which a fused copy would miss
            return network
        replace_layer = replace_with_winograd if self.device.use_winograd else None
        return fuse_frozen_layers(network, self.device.dtype, replace_layer)

    def compute_weights(self, epoch: int, epoch_count: int) -> Tensor:
        """Return each component's weight in epoch `epoch` of `epoch_count`, on the CPU."""
        exit_weights = self.state.networks[self.stage.net].get_loss_weights(epoch, epoch_count)
        weights = [
            exit_weights[exit_index] * self.stage.terms[term_index][0]
            for exit_index, term_index in self._components
        ]
        if self.stage.penalty:
            weights.append(1.0)
        return torch.tensor(weights)

    def forward(self, images: Tensor, batch: Batch) -> Tensor:
        """Return the unweighted components for `images`."""
        teacher_outputs = [None] * self._exit_count
        with self.device.autocast():
            if self._run_teacher:
                with torch.no_grad():  # a student may train only its final exit
                    teacher_outputs = self._run_teacher(images)[-self._exit_count :]
            outputs = self.student(images)
        batches = [replace(batch, exit_index=index) for index in range(-self._exit_count, 0)]
        inputs = list(zip(outputs, teacher_outputs, batches, strict=True))
        values = [
            self._functions[term_index](*inputs[exit_index])
            for exit_index, term_index in self._components
        ]
        if self.stage.penalty:
            values.append(self.stage.penalty(self.state))
        named_values = zip(values, self.component_names, strict=True)
        return torch.stack([_to_scalar(value, name) for value, name in named_values])


def _to_scalar(value: object, name: str) -> Tensor:
    if not isinstance(value, Tensor) or value.numel() != 1:
        actual = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
        raise UserError(
            f"The loss {name!r} returned {actual}. Return a scalar tensor, such as the batch mean."
        )
    return value.reshape(()) if value.ndim else value
