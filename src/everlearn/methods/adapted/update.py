"""Installing a task's trained adapters, and solving every head from class statistics."""

from typing import Any

import torch
from torch import Tensor, nn

from everlearn.core import Context
from everlearn.methods.adapted.batches import iterate_batches
from everlearn.methods.adapted.network import AdaptedNetwork, Branch
from everlearn.methods.adapted.training import TRAINING_NETWORK, AdapterTrainingNetwork
from everlearn.nn import Head
from everlearn.nn.discriminant_head import DiscriminantHead
from everlearn.nn.lora import get_block_index

_LOGIT_SCALE = 0.5  # a Gaussian's log-densities are overconfident
# All exits share one threshold. An exit inside the trunk saves little and loses much accuracy,
# so it should need a larger margin than the trunk's head.
_EXIT_LOGIT_SCALE = 0.1


def update_network(context: Context) -> None:
    """Install the task's adapters, if it trained any, and solve every head."""
    network = context.state.main
    assert isinstance(network, AdaptedNetwork)
    trained = context.state.networks.pop(TRAINING_NETWORK, None)
    branch = None
    if isinstance(trained, AdapterTrainingNetwork):
        branch = _install_adapters(network, trained, context.task.index)
    features = _extract_head_inputs(network, context)
    if branch is not None and network.head.counts.any():
        _infer_statistics(branch.head, network.head, features)
    for head, head_input in features.items():
        head.add_features(head_input, context.task.data.labels)
        head.solve_weights()
        scale = _EXIT_LOGIT_SCALE if head in network.exit_heads else _LOGIT_SCALE
        head.weight.mul_(scale)
        head.bias.mul_(scale)


def _install_adapters(
    network: AdaptedNetwork, trained: AdapterTrainingNetwork, task_index: int
) -> Branch | None:
    """Merge the trunk's adapters, and return the branch with the others if there are any."""
    trunk_adapters: dict[str, Any] = {}
    branch_adapters = nn.ModuleList()
    paths = network.list_target_paths(trained.start_block)
    for path, adapter in zip(paths, trained.adapters, strict=True):
        if get_block_index(path) < network.branch_start:
            trunk_adapters[path] = adapter
        else:
            branch_adapters.append(adapter)
    network.merge_adapters(trunk_adapters)
    if not branch_adapters:
        return None
    return network.add_branch(task_index, branch_adapters)


def _extract_head_inputs(network: AdaptedNetwork, context: Context) -> dict[Any, Tensor]:
    """Return the features of the task's images for each head of `network`."""
    pixels = context.task.data.pixels
    batches = []
    image_count = 0
    compute_inputs = AdaptedNetwork.compute_head_inputs
    for head_inputs in iterate_batches(compute_inputs, network, pixels, context.device):
        batches.append(head_inputs)
        image_count += len(head_inputs[0])
        context.report_progress(image_count, len(pixels))
    features = map(torch.cat, zip(*batches, strict=True))
    return dict(zip(network.get_heads(), features, strict=True))


def _infer_statistics(
    head: DiscriminantHead, trunk_head: DiscriminantHead, features: dict[Head, Tensor]
) -> None:
    """Give a new branch's `head` the earlier classes, mapped from the trunk's last block."""
    width = head.in_features
    head.counts.copy_(trunk_head.counts)
    head.means.copy_(trunk_head.means[:, :width])
    head.covariance.copy_(trunk_head.covariance[:width, :width])
    head.move_statistics(features[trunk_head][:, :width], features[head])
