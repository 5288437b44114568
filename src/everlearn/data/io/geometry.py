"""Choosing the input size and the fit mode from the sizes of a data set's images."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from statistics import median_high

from everlearn_runtime.decoding.decode import Preprocess, read_upright_size
from everlearn_runtime.decoding.image_file import UnreadableImageError

Size = tuple[int, int]  # height, width
SAMPLE_COUNT = 200
_MAX_CROPPED_ASPECT_RATIO = 1.8  # just above 16:9
_DEFAULT_SIDE = 224
_DEFAULT_CROP = 0.875
_MIN_SIDE = 16


class MixedSizesError(Exception):
    """An image differs in size from the sampled ones, so the data set must be resized."""


def sample_sizes(paths: Sequence[Path]) -> list[Size]:
    """Return the upright sizes of up to `SAMPLE_COUNT` evenly spaced, readable `paths`."""
    sizes = []
    for path in paths[:: len(paths) // SAMPLE_COUNT + 1]:
        with suppress(UnreadableImageError):
            sizes.append(read_upright_size(path))
    return sizes


def choose_fit(sizes: Sequence[Size], default: str = "crop") -> str:
    """Return "squash" if a quarter or more of `sizes` are far from square, else `default`.

    Padding would leave most of the input blank, which costs accuracy.
    """
    elongated_count = sum(max(size) / min(size) > _MAX_CROPPED_ASPECT_RATIO for size in sizes)
    if sizes and elongated_count >= len(sizes) / 4:
        return "squash"
    return default


def choose_preprocess(
    sizes: Sequence[Size], fit: str = "auto", photo_size: int | None = None
) -> Preprocess:
    """Return the preprocessing of a benchmark's images.

    Args:
        sizes: The sizes of a sample of the training images.
        fit: The fit mode. "auto" squashes images that are far from square, and crops others.
        photo_size: The side of the input. None selects 224, or the images' median side if that
            is smaller, in which case no margin is cropped.
    """
    if fit == "auto":
        fit = choose_fit(sizes)
    if photo_size is None and sizes:
        side = median_high(min(size) if fit == "crop" else max(size) for size in sizes)
        if side < _DEFAULT_SIDE:
            side = max(side, _MIN_SIDE)
            return Preprocess((side, side), 1, fit)
    side = photo_size or _DEFAULT_SIDE
    return Preprocess((side, side), _DEFAULT_CROP if fit == "crop" else 1, fit)
