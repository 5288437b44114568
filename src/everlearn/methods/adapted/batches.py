"""Running any method of an `AdaptedNetwork` on batches of images."""

from collections.abc import Callable, Iterator

from torch import Tensor

from everlearn.data.encoded import Pixels
from everlearn.inference.batched import get_batch_size
from everlearn.methods.adapted.network import AdaptedNetwork
from everlearn.nn.fusion import fuse_frozen_layers
from everlearn.runtime.device import Device


def iterate_batches[Result](
    function: Callable[[AdaptedNetwork, Tensor], Result],
    network: AdaptedNetwork,
    pixels: Pixels,
    device: Device,
) -> Iterator[Result]:
    """Yield `function(network, batch)` for each batch of `pixels`, computed on `device`."""
    fused_network = fuse_frozen_layers(network.eval(), device.dtype)
    for batch in pixels.split(get_batch_size(network, device)):
        with device.autocast():
            result = function(fused_network, batch.to(device.torch_device))
        yield result
