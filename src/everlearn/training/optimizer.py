"""A stage's optimizer: SGD or AdamW, optionally with Muon for the convolution filters."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from everlearn.config.settings import Schedule
from everlearn.errors import ModelFormatError

_MUON_MOMENTUM = 0.8
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_STEPS = 3
_ADAM_BETA2 = 0.999
_ADAM_EPSILON = 1e-8


def compute_lr_factor(schedule: Schedule, step: int, step_count: int) -> float:
    """Return the fraction of the peak learning rate at `step`, from 0, of `step_count` steps."""
    elapsed = (step + 0.5) / step_count
    if elapsed < schedule.warmup:
        return elapsed / schedule.warmup
    if schedule.decay == "linear":
        return (1 - elapsed) / (1 - schedule.warmup)
    if schedule.decay == "cosine":
        return (1 + math.cos(math.pi * (elapsed - schedule.warmup) / (1 - schedule.warmup))) / 2
    if schedule.decay == "quarter-cosine":
        return math.cos(math.pi / 2 * (elapsed - schedule.warmup) / (1 - schedule.warmup))
    return schedule.decay_factor ** sum(elapsed > milestone for milestone in schedule.milestones)


def orthogonalize_matrices(matrices: Sequence[Tensor]) -> list[Tensor]:
    """Move the singular values of `matrices` towards 1. Their shorter sides must be equal.

    The Newton-Schulz iteration runs on the Gram matrices, which are small and form one batch.
    """
    wide_matrices = [x.T if len(x) > x.shape[1] else x for x in matrices]
    gram = torch.stack([x @ x.T for x in wide_matrices])
    trace = gram.diagonal(0, 1, 2).sum(1)[:, None, None] + 1e-14
    gram /= trace
    factors = torch.eye(gram.shape[1], dtype=gram.dtype, device=gram.device) * trace.rsqrt()
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    for remaining_steps in reversed(range(_NEWTON_SCHULZ_STEPS)):
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        factors = torch.baddbmm(factors, polynomial, factors, beta=linear)
        if remaining_steps:
            gram = torch.baddbmm(gram, polynomial, gram, beta=linear)
            gram = torch.baddbmm(gram, gram, polynomial, beta=linear)
    pairs = zip(matrices, factors, strict=True)
    return [x @ factor.T if len(x) > x.shape[1] else factor @ x for x, factor in pairs]


class StageOptimizer(torch.optim.Optimizer):
    """An optimizer with a parameter group for each algorithm and learning rate of `schedule`.

    The state is allocated at construction and the learning rates are tensors, so that a step can
    be captured in a CUDA graph. This Muon differs from timm's in two ways that the recipe `fast`
    needs: it keeps each filter bank's norm constant, and it iterates in `dtype`, which is float32
    where bfloat16 would be emulated.

    Args:
        parameters: The parameters to train.
        schedule: The algorithm and its hyperparameters.
        dtype: The dtype of Muon's orthogonalization.
        backbone_parameters: The parameters that `schedule.backbone_lr` applies to.
    """

    def __init__(
        self,
        parameters: Sequence[nn.Parameter],
        schedule: Schedule,
        dtype: torch.dtype,
        backbone_parameters: Collection[nn.Parameter] = frozenset(),
    ) -> None:
        self._parameters = parameters
        self._schedule = schedule
        self._dtype = dtype
        grouped: dict[tuple[str, float], list[nn.Parameter]] = defaultdict(list)
        for parameter in parameters:
            if schedule.filter_lr and parameter.ndim == 4:
                grouped["muon", schedule.filter_lr].append(parameter)
            elif schedule.backbone_lr is not None and parameter in backbone_parameters:
                grouped[schedule.optimiser, schedule.backbone_lr].append(parameter)
            else:
                grouped[schedule.optimiser, schedule.lr].append(parameter)
        groups = []
        for (algorithm, lr), members in grouped.items():
            peak_lr = torch.tensor(float(lr), device=members[0].device)
            groups.append(
                {
                    "params": members,
                    "algorithm": algorithm,
                    "lr": peak_lr.clone(),
                    "initial_lr": peak_lr,
                }
            )
        defaults = {
            "momentum": schedule.momentum,
            "nesterov": schedule.nesterov and schedule.momentum > 0,
            "weight_decay": schedule.weight_decay,
            "fused": True,
        }
        super().__init__(groups, defaults)
        for group in self.param_groups:
            for parameter in group["params"]:
                self.state[parameter] = _create_state(parameter, group["algorithm"])

    def set_lr_factor(self, factor: float) -> None:
        """Set every group's learning rate to `factor` times its peak."""
        for group in self.param_groups:
            torch.mul(group["initial_lr"], factor, out=group["lr"])

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Clip the gradients and update the parameters. Muon overwrites its gradients.

        Args:
            closure: Computes the gradients first, and returns the loss, which `step` returns.
        """
        with torch.enable_grad():
            loss = closure() if closure else None
        if self._schedule.max_grad_value is not None:
            nn.utils.clip_grad_value_(self._parameters, self._schedule.max_grad_value)
        if self._schedule.max_grad_norm is not None:
            nn.utils.clip_grad_norm_(self._parameters, self._schedule.max_grad_norm)
        updates = {"sgd": self._apply_sgd, "adamw": self._apply_adamw, "muon": self._apply_muon}
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            if parameters:
                updates[group["algorithm"]](parameters, group)
        return loss

    def _get_buffers(self, parameters: Sequence[Tensor], key: str) -> list[Any]:
        return [self.state[parameter][key] for parameter in parameters]

    def _apply_sgd(self, parameters: list[Any], group: Mapping[str, Any]) -> None:
        sgd(
            parameters,
            [parameter.grad for parameter in parameters],
            self._get_buffers(parameters, "momentum_buffer"),
            fused=True,
            lr=group["lr"],
            momentum=group["momentum"],
            nesterov=group["nesterov"],
            weight_decay=group["weight_decay"],
            dampening=0,
            maximize=False,
        )

    def _apply_adamw(self, parameters: list[Any], group: Mapping[str, Any]) -> None:
        adamw(
            parameters,
            [parameter.grad for parameter in parameters],
            self._get_buffers(parameters, "exp_avg"),
            self._get_buffers(parameters, "exp_avg_sq"),
            [],
            self._get_buffers(parameters, "step"),
            fused=True,
            capturable=True,
            lr=group["lr"],
            beta1=min(group["momentum"], _ADAM_BETA2),
            beta2=_ADAM_BETA2,
            eps=_ADAM_EPSILON,
            weight_decay=group["weight_decay"],
            amsgrad=False,
            maximize=False,
        )

    def _apply_muon(self, parameters: list[Any], group: Mapping[str, Any]) -> None:
        filters_by_rank = defaultdict(list)
        for filters in parameters:
            rank = min(len(filters), math.prod(filters.shape[1:]))
            filters_by_rank[rank].append(filters)
        for batch in filters_by_rank.values():
            directions = []
            for filters in batch:
                momentum = self.state[filters]["momentum_buffer"]
                torch.add(filters.grad, momentum, alpha=_MUON_MOMENTUM, out=momentum)
                # In this order of axes, channels_last filters flatten without a copy.
                directions.append(filters.grad.add_(momentum, alpha=_MUON_MOMENTUM).movedim(1, -1))
            updates = orthogonalize_matrices([x.flatten(1).to(self._dtype) for x in directions])
            for filters, direction, update in zip(batch, directions, updates, strict=True):
                direction.copy_(update.view(direction.shape))  # a view of `filters.grad`
                filters.mul_(len(filters) ** 0.5 / filters.norm().clamp(min=1e-7))
                filters.addcmul_(filters.grad, group["lr"], value=-1)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the result of `state_dict`."""
        super().load_state_dict(state_dict)
        # The fused kernels need each buffer in its parameter's memory format, on its device.
        for group in self.param_groups:
            for key in ("lr", "initial_lr"):
                group[key] = group[key].to(group["params"][0].device)
            for parameter in group["params"]:
                loaded = self.state[parameter]
                self.state[parameter] = _create_state(parameter, group["algorithm"])
                for key, buffer in self.state[parameter].items():
                    buffer.copy_(loaded[key])

    def get_state_tensors(self) -> dict[str, Tensor]:
        """Return the live tensors of `state_dict()["state"]`, under names such as "3.exp_avg"."""
        return {
            f"{index}.{key}": tensor
            for index, state in self.state_dict()["state"].items()
            for key, tensor in state.items()
        }

    def load_state_tensors(self, tensors: Mapping[str, Tensor] | Sequence[Tensor]) -> None:
        """Copy a checkpoint's optimizer state into this optimizer.

        Args:
            tensors: A result of `get_state_tensors`, or the list that older checkpoints hold.

        Raises:
            ModelFormatError: The names or shapes are not those of this optimizer's state.
        """
        buffers = self.get_state_tensors()
        if not isinstance(tensors, Mapping):
            buffers = {str(index): x for index, x in enumerate(self._list_positional_state())}
            tensors = {str(index): x for index, x in enumerate(tensors)}
        expected_shapes = {name: buffer.shape for name, buffer in buffers.items()}
        if {name: tensor.shape for name, tensor in tensors.items()} != expected_shapes:
            raise ModelFormatError(
                "The checkpoint's optimizer state does not match the parameters of its stage. "
                "Delete the checkpoint to start that task again."
            )
        for name, buffer in buffers.items():
            buffer.copy_(tensors[name])

    def _list_positional_state(self) -> list[Tensor]:
        """Return the state in the order of older checkpoints: all first moments, then the rest."""
        first_moments = []
        adam_tensors = []
        for parameter in self._parameters:
            state = self.state[parameter]
            if "exp_avg" in state:
                first_moments.append(state["exp_avg"])
                adam_tensors += [state["exp_avg_sq"], state["step"]]
            else:
                first_moments.append(state["momentum_buffer"])
        return first_moments + adam_tensors


def _create_state(parameter: Tensor, algorithm: str) -> dict[str, Tensor]:
    if algorithm != "adamw":
        return {"momentum_buffer": torch.zeros_like(parameter)}
    return {
        "exp_avg": torch.zeros_like(parameter),
        "exp_avg_sq": torch.zeros_like(parameter),
        "step": torch.zeros((), device=parameter.device),
    }
