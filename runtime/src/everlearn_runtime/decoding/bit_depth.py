"""Scaling samples of more than 8 bits to 0..255.

Files do not say which range their samples use: cameras and scanners store 10, 12 or 14 bits in
16, and floats may span anything. The range is inferred from each image.
"""

from typing import IO

import numpy as np

from everlearn_runtime.decoding.image_file import UnreadableImageError, open_image
from everlearn_runtime.decoding.private_pillow import Image, ImageFile, TiffImagePlugin

_BIT_DEPTHS = (8, 10, 12, 14, 16)
_MAX_SAMPLE_COUNT = 1_000_000
_OUTLIER_FRACTION = 0.001
_MIN_CONTRAST = 1 / 32
_LOW_BYTE_RAW_MODES = {";16B": ";16L", ";16L": ";16B", ";16N": ";16B"}


def load_as_8_bit(image: ImageFile.ImageFile, file: IO[bytes]) -> Image.Image:
    """Decode `image`, which was opened from `file`, to 8 bits a channel."""
    has_16_bit_color = image.mode in ("RGB", "RGBA") and bool(_get_low_byte_tiles(image))
    image.load()
    return _scale_color_image(image, file) if has_16_bit_color else scale_gray_to_8_bit(image)


def _get_low_byte_tiles(image: ImageFile.ImageFile) -> list[ImageFile._Tile]:
    """Return tiles that decode the low byte of 16-bit channels; Pillow keeps the high byte."""
    if image.format not in ("PNG", "TIFF"):
        return []
    tiles = []
    for tile in image.tile:
        raw_mode, *other_args = tile.args if isinstance(tile.args, tuple) else (str(tile.args),)
        suffix = _LOW_BYTE_RAW_MODES.get(raw_mode[-4:])
        if not suffix or raw_mode.startswith(("LA", "RGBa")):
            return []
        tiles.append(tile._replace(args=(raw_mode[:-4] + suffix, *other_args)))
    return tiles


def _scale_color_image(image: Image.Image, file: IO[bytes]) -> Image.Image:
    high_bytes = np.asarray(image)
    if _find_value_range(_sample_values(high_bytes[..., :3]))[1] >= 2 ** (_BIT_DEPTHS[-2] - 8):
        return image
    low_byte_image = open_image(file)
    low_byte_image.tile = _get_low_byte_tiles(low_byte_image)
    values = high_bytes.astype(np.uint16) << 8 | np.asarray(low_byte_image)
    pixels = high_bytes.copy()
    pixels[..., :3] = _scale_values(values[..., :3])
    if image.mode == "RGBA":
        pixels[..., 3] = _scale_values(values[..., 3])
    return Image.fromarray(pixels)


def scale_gray_to_8_bit(image: Image.Image) -> Image.Image:
    """Return `image` with 8 bits if its mode is an integer or float one, and otherwise as it is."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.asarray(image)
    tags = getattr(image, "tag_v2", {})
    if image.mode == "I" and tags and tags.get(TiffImagePlugin.SAMPLEFORMAT, (1,))[0] == 1:
        values = values.view(np.uint32)
    pixels = _scale_values(values)
    if tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 0:  # zero is white
        pixels = 255 - pixels
    if "transparency" in image.info:
        alpha = np.where(values == image.info["transparency"], 0, 255).astype(np.uint8)
        pixels = np.dstack([pixels, alpha])
    return Image.fromarray(pixels)


def _scale_values(values: np.ndarray) -> np.ndarray:
    black, white = _choose_levels(_sample_values(values))
    with np.errstate(all="ignore"):
        scaled = values.astype(np.float32)
        scaled -= np.float32(black)
        scaled *= np.float32(255 / (white - black))
    np.nan_to_num(scaled, copy=False)
    return scaled.clip(0, 255, out=scaled).round(out=scaled).astype(np.uint8)


def _sample_values(values: np.ndarray) -> np.ndarray:
    """Return the finite values on a grid of about `_MAX_SAMPLE_COUNT` points, sorted."""
    step = 1 + int((values.size / _MAX_SAMPLE_COUNT) ** 0.5)
    sample = values[::step, ::step]
    sample = sample[np.isfinite(sample)]
    if not sample.size:
        raise UnreadableImageError("its values are NaN or infinite")
    return np.sort(sample)


def _find_value_range(sample: np.ndarray) -> tuple[float, float]:
    """Return the extremes of the sorted `sample` without outliers, unless they are all it shows."""
    outlier_count = max(1, int(len(sample) * _OUTLIER_FRACTION))
    inliers = sample[outlier_count:-outlier_count]
    if not inliers.size or inliers[0] == inliers[-1]:
        inliers = sample
    return float(inliers[0]), float(inliers[-1])


def _choose_levels(sample: np.ndarray) -> tuple[float, float]:
    """Return the values that map to black and to white, given the sorted `sample`."""
    low, high = _find_value_range(sample)
    if sample.dtype.kind == "f" or low < 0:
        white = 255 if 64 <= high <= 255 else max(high, 1)
    elif high < 2**16 and _is_scaled_to_16_bits(sample):
        return 0, 2**16 - 1
    else:
        white = next((2**bits - 1 for bits in _BIT_DEPTHS if high < 2**bits), high)
    black = min(low, 0)
    if 0 < high - low < _MIN_CONTRAST * (white - black):
        return low, high
    return black, white


def _is_scaled_to_16_bits(sample: np.ndarray) -> bool:
    """Return whether `sample` was scaled up from 8 bits, so that low values are just dark."""
    return not (sample % 257).any() or not (sample % 256).any()
