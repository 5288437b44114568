"""Batched inference without gradients. Results are float32 tensors on the CPU."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from everlearn.data.encoded import Pixels
from everlearn.inference.cached_features import CACHED_BATCH_SIZE, attach_feature_cache
from everlearn.nn.fusion import fuse_frozen_layers
from everlearn.nn.network import BackboneNetwork, Network
from everlearn.runtime import distributed
from everlearn.runtime.device import Device

_PIXELS_PER_BATCH = {"cpu": 256 * 32 * 32, "cuda": 64 * 224 * 224}


class NetworkOutputs(NamedTuple):
    """A network's outputs for many images.

    Attributes:
        logits: (image, exit, output), without logit correction.
        features: The last exit's. They have width 0 unless the network is a `BackboneNetwork`.
        diagnostics: The result of the network's `compute_diagnostics`.
    """

    logits: Tensor
    features: Tensor
    diagnostics: dict[str, Tensor]


def get_batch_size(network: Network, device: Device) -> int:
    """Return a batch size that bounds the size of the feature maps of `network` on `device`."""
    row_size = math.prod(network.working_size) * network.batch_size_divisor
    return max(1, _PIXELS_PER_BATCH[device.torch_device.type] // row_size)


@torch.no_grad()
def _map_batches[Key](
    function: Callable[[Network, Tensor], Mapping[Key, Tensor]],
    network: Network,
    pixels: Pixels,
    device: Device,
) -> dict[Key, Tensor]:
    """Apply `function` to batches of `pixels` on all ranks, and concatenate the results by key."""
    batch_size = get_batch_size(network, device)
    cached_network = attach_feature_cache(network.eval(), device, batch_size)
    if cached_network is None:
        runner = fuse_frozen_layers(network, device.dtype)
    else:
        runner = cached_network
        batch_size = CACHED_BATCH_SIZE

    def process_rows(rows: slice) -> list[dict[Key, Tensor]]:
        results = []
        with device.autocast():
            for batch in pixels[rows].split(batch_size):
                result = function(runner, batch.to(device.torch_device))
                results.append({key: tensor.cpu() for key, tensor in result.items()})
        return results

    results = distributed.map_across_ranks(process_rows, len(pixels))
    return {key: torch.cat([result[key] for result in results]).float() for key in results[0]}


def extract_features(network: Network, pixels: Pixels, device: Device) -> Tensor:
    """Return the last exit's features (N, width).

    Args:
        network: The network. It is left in eval mode.
        pixels: uint8 images (N, height, width, 3).
        device: Where the network is.
    """

    def process_batch(network: Network, batch: Tensor) -> dict[str, Tensor]:
        return {"features": network.forward_last_exit(batch).features}

    return _map_batches(process_batch, network, pixels, device)["features"]


def extract_exit_features(network: Network, pixels: Pixels, device: Device) -> list[Tensor]:
    """Return each exit's features (N, width). The arguments are those of `extract_features`."""

    def process_batch(network: Network, batch: Tensor) -> dict[int, Tensor]:
        outputs = network.forward_all_exits(batch)
        return {exit_index: output.features for exit_index, output in enumerate(outputs)}

    return list(_map_batches(process_batch, network, pixels, device).values())


def compute_exit_logits(network: Network, pixels: Pixels, device: Device) -> Tensor:
    """Return uncorrected logits (image, exit, output). See `extract_features` for the arguments."""
    return compute_outputs(network, pixels, device).logits


def compute_batch_logits(network: Network, batch: Tensor) -> Tensor:
    """Return uncorrected logits (image, exit, output) for one `batch` of images, on its device."""
    return torch.stack([output.logits for output in network.forward_all_exits(batch)], 1)


def compute_outputs(
    network: Network, pixels: Pixels, device: Device, flipped: bool = False
) -> NetworkOutputs:
    """Return logits, features and diagnostics from one pass over `pixels`, optionally `flipped`."""
    # A wrapper's features may grow with the tasks, and no caller reads them.
    feature_width = None if isinstance(network, BackboneNetwork) else 0

    def process_batch(network: Network, batch: Tensor) -> dict[str, Tensor]:
        outputs = network.forward_all_exits(batch.flip(2) if flipped else batch)
        return {
            **network.compute_diagnostics(outputs[-1]),
            "logits": torch.stack([output.logits for output in outputs], 1),
            "features": outputs[-1].features[:, :feature_width].clone(),
        }

    results = _map_batches(process_batch, network, pixels, device)
    return NetworkOutputs(results.pop("logits"), results.pop("features"), results)
