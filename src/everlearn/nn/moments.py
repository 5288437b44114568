"""Pooling a feature map to a few spatial moments of each channel."""

import math

import torch
from torch import Tensor

MOMENT_COUNT = 5
_EPSILON = 1e-6


def pool_moments(x: Tensor) -> Tensor:
    """Return `MOMENT_COUNT` float32 values for each channel, as (N, MOMENT_COUNT * C).

    They are the mean, three cosine coefficients and the root mean square. None changes when the
    map is flipped horizontally, and each has the same meaning at any size of the map.

    Args:
        x: A feature map (N, C, H, W).
    """
    height, width = x.shape[2:]
    rows = torch.arange(0.5, height, device=x.device)[:, None] * (math.pi / height)
    columns = torch.arange(0.5, width, device=x.device) * (math.pi / width)
    angles = torch.broadcast_tensors(0 * rows, rows, 2 * rows, 2 * columns)
    basis = torch.stack(angles).cos().flatten(1) / (height * width)
    with torch.autocast(x.device.type, enabled=False):
        values = x.permute(0, 2, 3, 1).flatten(1, 2).float()
        coefficients = basis.expand(x.shape[0], -1, -1) @ values
        root_mean_square = (values.square().mean(1) + _EPSILON).sqrt()
        return torch.cat([coefficients.flatten(1), root_mean_square], 1)
