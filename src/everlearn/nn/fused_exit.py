"""An early exit for inference, in few operations: on one image, each costs more than its math."""

from collections.abc import Callable

import torch
from torch import Tensor

from everlearn.nn.heads import Head, PooledExit
from everlearn.nn.network import BackboneNetwork, Network


@torch.no_grad()
def fuse_exit(
    network: Network, exit_index: int, offsets: Tensor
) -> Callable[[Tensor], Tensor] | None:
    """Return a function from a segment's result to an exit's logits plus `offsets`.

    It has a copy of the exit's weights, and must be called without gradients.

    Args:
        network: The network.
        exit_index: One of its exits.
        offsets: A value for each output.

    Returns:
        None, unless the exit is a linear head on a max-pool with equal windows, in a built-in
        backbone.
    """
    network = network.early_exit_network
    if type(network) is not BackboneNetwork or exit_index == network.exit_count - 1:
        return None
    classifier = network.early[exit_index]
    if type(classifier) is not PooledExit or type(classifier.head) is not Head:
        return None
    channels, height, width = network.map_shapes[network.exit_specs[exit_index].block]
    row_count, column_count = classifier.grid
    if "blocks" not in network.backbone.spec or height % row_count or width % column_count:
        return None
    window = (height // row_count, width // column_count)
    if window == (1, 1):  # also a dense block, whose output is not a feature map
        return None
    head = classifier.head
    # In channels_last order, so that flattening the pooled map copies nothing.
    weight = head.weight.unflatten(1, (channels, -1)).permute(2, 1, 0).flatten(0, 1).contiguous()
    bias = head.bias + offsets.to(head.bias)

    def compute_logits(x: Tensor) -> Tensor:
        features = torch.max_pool2d(x, window).permute(0, 2, 3, 1).flatten(1).float()
        # Autocast leaves a call with `out` in float32.
        return torch.addmm(bias, features, weight, out=bias.new_empty(0))

    return compute_logits
