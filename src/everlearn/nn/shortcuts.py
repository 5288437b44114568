"""Starting LoRA branches inside a block, so that the block's earlier layers run only once."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from everlearn.nn.backbones.blocks import Block

# By class, the children after which at most an addition reads a value from before the child.
_BRANCHING_CHILDREN = {
    "timm.layers.mlp.GlobalResponseNormMlp": ("fc1", "fc2"),
    "timm.layers.mlp.Mlp": ("fc1", "fc2"),
    "timm.models.convnext.ConvNeXtBlock": ("mlp",),
    "timm.models.resnet.BasicBlock": ("conv1", "conv2"),
    "timm.models.resnet.Bottleneck": ("conv1", "conv2", "conv3"),
    "timm.models.vision_transformer.Block": ("mlp",),
    "torchvision.models.resnet.BasicBlock": ("conv1", "conv2"),
    "torchvision.models.resnet.Bottleneck": ("conv1", "conv2", "conv3"),
    "torchvision.models.resnet.ResNet": ("layer1", "layer2", "layer3", "layer4"),
}


def can_branch_at(module: nn.Module, path: Sequence[str]) -> bool:
    """Whether a layer may return one copy of the batch for each branch, while `module` gets one.

    Args:
        module: It must run under `BroadcastShortcuts`.
        path: The names of the submodules that lead from `module` to the layer.
    """
    if not path or isinstance(module, Block):
        return True
    module_class = type(module)
    children = _BRANCHING_CHILDREN.get(f"{module_class.__module__}.{module_class.__name__}", ())
    if path[0] not in children and module_class.forward is not nn.Sequential.forward:
        return False
    return can_branch_at(module.get_submodule(path[0]), path[1:])


class BroadcastShortcuts(TorchFunctionMode):
    """Makes `+` and `+=` add a batch to each copy of the batch that the other operand stacks."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (Tensor.add, Tensor.add_) or kwargs or not _differ_in_batch_size(*args):
            return func(*args, **(kwargs or {}))
        first, second = args
        if first.shape[0] < second.shape[0]:
            return func(first, second.unflatten(0, (-1, first.shape[0]))).flatten(0, 1)
        return func(first.unflatten(0, (-1, second.shape[0])), second).flatten(0, 1)


def _differ_in_batch_size(first: Tensor, second: Any) -> bool:
    if not isinstance(second, Tensor) or first.ndim < 2 or first.shape[1:] != second.shape[1:]:
        return False
    return first.shape[0] != second.shape[0]
