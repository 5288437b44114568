"""3x3 convolutions in a quarter of the multiplications (Lavin and Gray, 2016).

A map is cut into tiles. Each tile and each filter is evaluated at a few points, where convolving
is one matrix product over the channels. The results are then interpolated back to pixels.
"""

import copy
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)  # and infinity; any more would cost precision
# Below any of these, the transforms outweigh the saving.
_MIN_CHANNELS, _MIN_PIXELS, _MIN_MACS = 32, 512, 50_000_000
_MIN_CHANNEL_PRODUCT = 32 * 64  # of the input and output channels
_CHUNK_PIXELS = 8192  # stays in the cache

LinearMap = Callable[[Tensor], Tensor]


def replace_with_winograd(layer: nn.Module) -> nn.Module:
    """Return a Winograd convolution that shares `layer`'s weights if it is faster, else `layer`."""
    if (
        type(layer) is nn.Conv2d
        and (layer.kernel_size, layer.padding_mode, layer.groups) == ((3, 3), "zeros", 1)
        and layer.stride == layer.padding == layer.dilation == (1, 1)
        and min(layer.in_channels, layer.out_channels) >= _MIN_CHANNELS
        and layer.in_channels * layer.out_channels >= _MIN_CHANNEL_PRODUCT
    ):
        layer = copy.copy(layer)
        layer.__class__ = _WinogradConv
    return layer


class _WinogradConv(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        pixels = input.numel() // self.in_channels
        if pixels < _MIN_PIXELS or pixels * self.weight.numel() < _MIN_MACS:
            return super().forward(input)
        return convolve(input, self.weight, self.bias)


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.conv2d(x, weight, bias, padding=1)`, with the channels last in memory."""
    count, _, height, width = x.shape
    filters = _build_transform(_build_filter_matrix, len(weight), height, width)(
        weight.permute(0, 2, 3, 1)
    ).mT
    parts = []
    for maps in x.permute(0, 2, 3, 1).split(max(1, _CHUNK_PIXELS // (height * width))):
        products = _build_transform(_build_input_matrix, len(maps), height, width)(maps) @ filters
        parts.append(
            _build_transform(_build_output_matrix, len(maps), height, width).transposed(products)
        )
    pixels = torch.cat(parts) if bias is None else torch.cat(parts).add_(bias)
    return pixels.view(count, height, width, -1).permute(0, 3, 1, 2)


class _LinearMapFunction(torch.autograd.Function):
    """A linear map, whose transpose gives its gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, linear: LinearMap, transposed: LinearMap) -> Tensor:
        ctx.maps = transposed, linear
        return linear(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _LinearMapFunction.apply(gradient, *ctx.maps), None, None


class _Transform(NamedTuple):
    """From (pixel, channel) to (point, tile, channel)."""

    forward_map: LinearMap
    transposed_map: LinearMap

    def __call__(self, maps: Tensor) -> Tensor:
        return _LinearMapFunction.apply(maps.flatten(0, 2), self.forward_map, self.transposed_map)

    def transposed(self, tiles: Tensor) -> Tensor:
        return _LinearMapFunction.apply(tiles, self.transposed_map, self.forward_map)


def _choose_tile_size(side: int) -> int:
    """The tile's side that needs the fewest products."""
    return min(range(1, len(_POINTS)), key=lambda tile: -(-side // tile) * (tile + 2))


def _build_evaluation_matrix(tile: int, coefficients: int) -> np.ndarray:
    """From a polynomial's coefficients to its values at the tile's points."""
    finite = np.vander(_POINTS[: tile + 1], coefficients, increasing=True)
    return np.vstack([finite, np.eye(coefficients)[-1]])


# Each of these transforms one row or column of a map, and has the axes (tile, point, pixel).
def _build_filter_matrix(side: int, tile: int) -> np.ndarray:
    return _build_evaluation_matrix(tile, 3)[None]


def _build_input_matrix(side: int, tile: int) -> np.ndarray:
    matrix = np.linalg.inv(_build_evaluation_matrix(tile, tile + 2)).T.round(12)
    return np.stack([matrix @ np.eye(tile + 2, side, start - 1) for start in range(0, side, tile)])


def _build_output_matrix(side: int, tile: int) -> np.ndarray:
    matrix = _build_evaluation_matrix(tile, tile)
    return np.stack([matrix @ np.eye(tile, side, start) for start in range(0, side, tile)])


@lru_cache(maxsize=128)
def _build_transform(
    build_matrix: Callable[..., np.ndarray], count: int, height: int, width: int
) -> _Transform:
    """Apply `build_matrix` along the rows of `count` maps, and then along their columns."""
    from scipy import sparse  # slow to load, and most commands never get here

    vertical = build_matrix(height, _choose_tile_size(height))
    horizontal = build_matrix(width, _choose_tile_size(width))
    points = vertical.shape[1] * horizontal.shape[1]
    eye = sparse.eye_array
    kron = partial(sparse.kron, format="csr")  # the default format would store zeros
    row_matrix, column_matrix = (axes.reshape(-1, axes.shape[2]) for axes in (horizontal, vertical))
    rows = kron(eye(count * vertical.shape[2]), row_matrix)
    columns = kron(eye(count), kron(column_matrix, eye(len(row_matrix))))
    # Writing tile by tile is quicker, but a matrix product writes point by point.
    indices = np.arange(columns.shape[0]).reshape(-1, vertical.shape[1], *horizontal.shape[:2])
    by_tile = indices.swapaxes(1, 2).reshape(-1, points)
    forward_map = _compose_sparse_products([rows, columns[by_tile.ravel()]])
    transposed_map = _compose_sparse_products([columns[by_tile.T.ravel()].T, rows.T])
    return _Transform(
        lambda pixels: forward_map(pixels).unflatten(0, (-1, points)).transpose(0, 1),
        lambda tiles: transposed_map(tiles.flatten(0, 1)),
    )


def _compose_sparse_products(matrices: Sequence[Any]) -> LinearMap:
    """Multiplies by each SciPy matrix in turn. Weighted bags are torch's quickest way to."""
    bags = [
        partial(
            F.embedding_bag,
            torch.tensor(matrix.indices, dtype=torch.int32),
            offsets=torch.tensor(matrix.indptr, dtype=torch.int32),
            per_sample_weights=torch.tensor(matrix.data, dtype=torch.float32),
            mode="sum",
            include_last_offset=True,
        )
        for matrix in (sparse_matrix.tocsr() for sparse_matrix in matrices)
    ]

    def multiply(x: Tensor) -> Tensor:
        x = x.detach().contiguous()  # or it would keep records for a gradient of its own
        for bag in bags:
            x = bag(x)
        return x

    return multiply
