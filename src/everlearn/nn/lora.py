"""LoRA adapters, and running several of them over one frozen backbone in a single pass."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from everlearn.nn.backbones.base import Backbone
from everlearn.nn.shortcuts import BroadcastShortcuts, can_branch_at

TargetModule = nn.Conv2d | nn.Linear
LoraFactors = tuple[Tensor, Tensor]  # down (rank, inputs...) and up (outputs, rank)
_SHORTCUT_NAMES = {"shortcut", "downsample"}
_MAX_STACKED_ELEMENTS = 2**21  # of a tail's input, over all branches, at a time on a CPU
_MAX_ACCELERATOR_ELEMENTS = 2**27


def find_target_modules(backbone: Backbone) -> list[str]:
    """Return the paths in `backbone.blocks` of the main-path conv and linear layers, in order."""
    return [
        path
        for path, layer in backbone.blocks.named_modules(remove_duplicate=False)
        if isinstance(layer, TargetModule) and _SHORTCUT_NAMES.isdisjoint(path.split("."))
    ]


def get_block_index(path: str) -> int:
    """Return the index of the block that contains the module `path` of `backbone.blocks`."""
    return int(path.partition(".")[0])


class LoraAdapter(nn.Module):
    """A low-rank term that is added to the output of `target`. It is initially zero."""

    def __init__(self, target: TargetModule, rank: int, scale: float) -> None:
        super().__init__()
        output_count, *input_shape = target.weight.shape
        if isinstance(target, nn.Conv2d):
            input_shape[0] = target.in_channels  # a grouped convolution gets a dense adapter too
        down = nn.init.kaiming_uniform_(torch.empty(rank, *input_shape), a=5**0.5)
        self.down = nn.Parameter(down)
        self.up = nn.Parameter(torch.zeros(output_count, rank))
        self.scale = scale

    def get_factors(self) -> LoraFactors:
        return self.down, self.scale * self.up


class TargetWrapper(nn.Module):
    """A module that replaces `target`, and still exposes the attributes that its parent reads."""

    def __init__(self, target: TargetModule) -> None:
        super().__init__()
        self.target = target

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "target":
                raise
            return getattr(self.target, name)


def project_input(target: TargetModule, x: Tensor, down: Tensor) -> Tensor:
    """Apply the weight `down` to `x` with the geometry of `target`. Channels come last."""
    if isinstance(target, nn.Linear):
        return F.linear(x, down)
    if _pads_dynamically(target):
        from timm.layers.padding import pad_same

        x = pad_same(x, list(target.kernel_size), list(target.stride), list(target.dilation))
    return F.conv2d(x, down, None, target.stride, target.padding, target.dilation).movedim(1, -1)


def _pads_dynamically(conv: nn.Conv2d) -> bool:
    """Whether `conv` is one of timm's, which apply TensorFlow's "same" padding in `forward`."""
    return getattr(conv, "same_pad", False) is True or type(conv).__name__ == "Conv2dSame"


def _is_pointwise(target: TargetModule) -> bool:
    """Whether each output position of `target` depends on the same input position only."""
    if isinstance(target, nn.Linear):
        return True
    return target.kernel_size == target.stride == (1, 1) and target.padding == (0, 0)


class MultiAdapterLayer(TargetWrapper):
    """A target module with several adapters. Its output stacks one batch for each adapter.

    Args:
        target: The conv or linear layer.
        adapters: The factors of each adapter.
        shared: If true, all adapters read the same batch, so `target` runs once and their
            down-projections are one operation. If false, the input is already stacked.
        norm_scale: A factor on each channel of the adapters' outputs. If a BatchNorm is fused
            into `target`, its scale is applied as well.
    """

    def __init__(
        self,
        target: TargetModule,
        adapters: Sequence[LoraFactors],
        shared: bool,
        norm_scale: Tensor | float = 1,
    ) -> None:
        super().__init__(target)
        self.shared = shared
        self.channel_axis = -1 if isinstance(target, nn.Linear) else 1
        downs, ups = zip(*adapters, strict=True)
        norm_scale = norm_scale * getattr(target, "fused_norm_scale", 1)
        self.downs = torch.cat(downs).to(target.weight.dtype)
        self.ups = (torch.stack(ups).mT * norm_scale).to(target.weight.dtype).contiguous()

    def project_down(self, x: Tensor) -> Tensor:
        """Return (adapter, row, rank), with one row for each position of each input in `x`."""
        adapter_count, rank, _ = self.ups.shape
        if self.shared:
            hidden = project_input(self.target, x, self.downs)
            return hidden.reshape(-1, adapter_count, rank).transpose(0, 1)
        if _is_pointwise(self.target):
            downs = self.downs.reshape(adapter_count, rank, -1).mT
            rows = x.movedim(self.channel_axis, -1).reshape(adapter_count, -1, downs.shape[1])
            return torch.bmm(rows, downs)
        pairs = zip(x.unflatten(0, (adapter_count, -1)), self.downs.split(rank), strict=True)
        return torch.stack([project_input(self.target, *pair).reshape(-1, rank) for pair in pairs])

    def forward(self, x: Tensor) -> Tensor:
        adapter_count, _, output_count = self.ups.shape
        target_output = self.target(x)
        base = target_output.movedim(self.channel_axis, -1)
        base_rows = base.reshape(1 if self.shared else adapter_count, -1, output_count)
        summed = torch.baddbmm(base_rows, self.project_down(x), self.ups)
        output = summed.view(-1, *base.shape[1:]).movedim(-1, self.channel_axis)
        # The parent may call `view`, which needs the memory format that `target` gives.
        return output.contiguous() if target_output.is_contiguous() else output


def replace_submodule(module: nn.Module, path: Sequence[str], layer: nn.Module) -> nn.Module:
    """Return a shallow copy of `module` with `layer` at `path`. `module` is not changed."""
    if not path:
        return layer
    if hasattr(module, "get_base"):  # torch.export's proxy, in a network that shares modules
        module = module.get_base()  # type: ignore[operator]
    clone = copy.copy(module)
    child = replace_submodule(module.get_submodule(path[0]), path[1:], layer)
    clone._modules = {**module._modules, path[0]: child}
    return clone


def map_row_chunks(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], row_elements: int, cpu_limit: int
) -> Tensor:
    """Apply `function` to chunks of rows, so that memory does not grow with the branch count.

    Args:
        function: Maps one chunk of each of `inputs` to features (branch, row, width).
        inputs: Tensors with the same length.
        row_elements: The number of elements of one row's activations, over all branches.
        cpu_limit: The largest number of elements of a chunk's activations on a CPU.
    """
    if torch.compiler.is_exporting():  # the batch size is symbolic
        return function(*inputs)
    limit = cpu_limit if inputs[0].is_cpu else _MAX_ACCELERATOR_ELEMENTS
    row_count = max(1, limit // row_elements)
    if row_count >= len(inputs[0]):
        return function(*inputs)
    chunks = zip(*(tensor.split(row_count) for tensor in inputs), strict=True)
    return torch.cat([function(*chunk) for chunk in chunks], 1)


class MultiAdapterTail:
    """The blocks from the first target module's on, and the pooling, once for each branch.

    Args:
        backbone: It is not changed.
        paths: The target modules' paths in `backbone.blocks`, in execution order.
        branches: For each branch, one adapter's factors for each target module.
    """

    def __init__(
        self, backbone: Backbone, paths: Sequence[str], branches: Sequence[Sequence[LoraFactors]]
    ) -> None:
        blocks: nn.Module = backbone.blocks
        first_block = get_block_index(paths[0])
        self._branches_inside_block = can_branch_at(
            backbone.blocks[first_block], paths[0].split(".")[1:]
        )
        for index, path in enumerate(paths):
            target = backbone.blocks.get_submodule(path)
            assert isinstance(target, TargetModule)
            adapters = [branch[index] for branch in branches]
            layer = MultiAdapterLayer(target, adapters, self._branches_inside_block and index == 0)
            blocks = replace_submodule(blocks, path.split("."), layer)
        self._layers: list[Any] = [*blocks._modules.values(), backbone.pool][first_block:]
        self._branch_count = len(branches)

    def __call__(self, x: Tensor) -> Tensor:
        """Return the features (branch, N, width) for the first block's input `x`."""
        row_elements = self._branch_count * x.shape[1:].numel()
        return map_row_chunks(self._run_layers, [x], row_elements, _MAX_STACKED_ELEMENTS)

    def _run_layers(self, x: Tensor) -> Tensor:
        first_block, *later_layers = self._layers
        if self._branches_inside_block:
            with BroadcastShortcuts():
                x = first_block(x)
        else:
            x = first_block(torch.cat([x] * self._branch_count))
        for layer in later_layers:
            x = layer(x)
        return x.unflatten(0, (self._branch_count, -1))
