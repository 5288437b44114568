"""Counting a network's parameters and multiply-adds."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from everlearn.nn.heads import Head


class SegmentedModel(Protocol):
    @property
    def exit_count(self) -> int: ...

    def forward_segment(self, exit_index: int, x: Any, /) -> Any: ...

    def forward_head(self, exit_index: int, x: Any, /) -> Any: ...


@dataclass(frozen=True)
class MacCounts:
    """The multiply-adds of the conv and linear layers, for one image."""

    direct: int  # to the last exit, without the early exits' heads
    by_exit: tuple[int, ...]  # to each exit, with the heads of all earlier exits


class _DisableFusedAttention(TorchFunctionMode):
    """torch.nn's attention layers skip their fused, uncounted kernels under a function mode."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


class _DetachParameterViews(TorchFunctionMode):
    """Without gradients, a view of a parameter has no `grad_fn`, which the counter's hooks need."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        return result.detach() if isinstance(result, Tensor) and result.requires_grad else result


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def count_head_parameters(network: nn.Module) -> int:
    """Return the number of parameters in the classifier heads of `network`."""
    return sum(count_parameters(head) for head in network.modules() if isinstance(head, Head))


@torch.no_grad()
def count_segment_macs(model: SegmentedModel, x: Tensor) -> MacCounts:
    """Return the multiply-adds of `model`, which is in eval mode, for the batch `x` of one row."""
    segment_macs = []
    head_macs = []
    counter = FlopCounterMode(display=False)
    for exit_index in range(model.exit_count):
        with counter, _DisableFusedAttention(), _DetachParameterViews():
            x = model.forward_segment(exit_index, x)
        segment_macs.append(counter.get_total_flops() // 2)
        with counter, _DetachParameterViews():
            model.forward_head(exit_index, x)
        head_macs.append(counter.get_total_flops() // 2)
    by_exit = accumulate(map(sum, zip(segment_macs, head_macs, strict=True)))
    return MacCounts(sum(segment_macs) + head_macs[-1], tuple(by_exit))


def count_macs(network: Any, size: tuple[int, int]) -> MacCounts:
    """Put the `Network` in eval mode, and return its multiply-adds for an image of `size`."""
    image = next(network.parameters()).new_zeros(1, *size, 3)
    return count_segment_macs(network.eval(), image)
