"""Converting an array of any common layout and dtype to a Pillow image."""

import numpy as np
import PIL.Image

from everlearn_runtime.decoding.image_file import UnreadableImageError

_CHANNEL_COUNTS = (1, 3, 4)
_FLOAT_TOLERANCE = 1e-3  # rounding errors of a bilinear resize


def convert_array_to_image(
    array: np.ndarray, prefers_channels_first: bool = False
) -> PIL.Image.Image:
    """Return `array` as an image of mode L, RGB or RGBA.

    Args:
        array: Of shape (H, W), (C, H, W) or (H, W, C), with 1, 3 or 4 channels. Integers must
            be in 0..255, and floats in 0..1.
        prefers_channels_first: How to read a shape that fits both layouts.

    Raises:
        UnreadableImageError: The message gives the cause and the remedy.
    """
    pixels = _convert_to_uint8(_move_channels_last(array, prefers_channels_first))
    return PIL.Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _move_channels_last(array: np.ndarray, prefers_channels_first: bool) -> np.ndarray:
    if array.size and array.ndim == 2:
        return array[..., None]
    if array.size and array.ndim == 3:
        may_be_first = array.shape[0] in _CHANNEL_COUNTS
        may_be_last = array.shape[2] in _CHANNEL_COUNTS
        if may_be_first and (prefers_channels_first or not may_be_last):
            return np.moveaxis(array, 0, 2)
        if may_be_last:
            return array
    raise UnreadableImageError(
        f"its shape is {array.shape}; give (H, W), (C, H, W) or (H, W, C) with 1, 3 or 4 channels"
    )


def _convert_to_uint8(array: np.ndarray) -> np.ndarray:
    if array.dtype == np.uint8:
        return array
    if array.dtype.kind not in "biuf":
        raise UnreadableImageError(f"its dtype is {array.dtype}; give uint8 or float values")
    minimum = float(array.min())
    maximum = float(array.max())
    if array.dtype.kind in "iu":
        if minimum < 0 or maximum > 255:
            raise UnreadableImageError(
                f"its {array.dtype} values span {minimum:g}..{maximum:g}; scale them to 0..255"
            )
        return array.astype(np.uint8)
    if not np.isfinite([minimum, maximum]).all():
        raise UnreadableImageError("it contains NaN or infinity; give values in 0..1")
    if minimum < -_FLOAT_TOLERANCE or maximum > 1 + _FLOAT_TOLERANCE:
        raise UnreadableImageError(
            f"its float values span {minimum:.3g}..{maximum:.3g}, not 0..1. If it is normalized, "
            "remove the normalization, which everlearn applies itself. Otherwise scale or clamp "
            "the values to 0..1, or give uint8"
        )
    return np.rint(array.astype(np.float32) * 255).clip(0, 255).astype(np.uint8)
