"""Converting an image's colours to sRGB, and its transparency to a background."""

import io
import re
from collections.abc import Mapping
from functools import lru_cache
from itertools import product
from typing import Any

import numpy as np

from everlearn_runtime.decoding.image_file import UnreadableImageError
from everlearn_runtime.decoding.private_pillow import Image, ImageCms

BACKGROUND = "white"
_NEAR_WHITE_LEVEL = 230
_WHITE_CONTENT_FRACTION = 0.95

# Linear RGB to linear sRGB, by the H.273 code of the primaries. Adobe RGB has no such code.
_BT2020 = 9
_DISPLAY_P3 = 12
_ADOBE_RGB = -1
_PRIMARIES_TO_SRGB = {
    _BT2020: ((1.6605, -0.5876, -0.0728), (-0.1246, 1.1329, -0.0083), (-0.0182, -0.1006, 1.1187)),
    _DISPLAY_P3: ((1.2249, -0.2249, 0), (-0.0421, 1.0421, 0), (-0.0196, -0.0786, 1.0983)),
    _ADOBE_RGB: ((1.3984, -0.3984, 0), (0, 1, 0), (0, -0.0429, 1.0429)),
}
# H.273 transfer functions. The others are displayed with sRGB's curve.
_GAMMA_22 = 4
_LINEAR = 8
_PQ = 16
_HLG = 18
_REFERENCE_WHITE_NITS = 203
_HIGHLIGHT_KNEE = 0.75
# A camera set to Adobe RGB embeds no profile; it writes the EXIF interoperability index "R03".
_ADOBE_RGB_ENTRY = re.compile(rb"(\x01\0\x02\0\x04\0\0\0|\0\x01\0\x02\0\0\0\x04)R03\0")


def flatten_image(image: Image.Image) -> Image.Image:
    """Return `image` opaque and in a mode that can be resampled: L, RGB, or CMYK with a profile."""
    if image.mode in ("La", "RGBa"):
        image = image.convert(image.mode.upper())
    if image.has_transparency_data:
        rgba_image = image.convert("RGBA")
        background = Image.new("RGBA", image.size, _choose_background(rgba_image))
        flattened = Image.alpha_composite(background, rgba_image)
        return flattened.convert("L" if image.mode in ("1", "L", "LA") else "RGB")
    if image.mode in ("L", "RGB") or (image.mode == "CMYK" and image.info.get("icc_profile")):
        return image
    return image.convert("L" if image.mode == "1" else "RGB")


def _choose_background(image: Image.Image) -> str:
    """Return `BACKGROUND`, or black if what the RGBA `image` shows would vanish on it."""
    gray_image = image.convert("L")
    visible_counts = gray_image.histogram(mask=image.getchannel("A"))
    if not any(visible_counts):
        if np.count_nonzero(gray_image.histogram()) > 1:
            raise UnreadableImageError("it is fully transparent; remove its alpha channel")
        return BACKGROUND
    white_fraction = sum(visible_counts[_NEAR_WHITE_LEVEL:]) / sum(visible_counts)
    return "black" if white_fraction > _WHITE_CONTENT_FRACTION else BACKGROUND


def convert_to_srgb(image: Image.Image, metadata: Mapping[Any, Any]) -> Image.Image:
    """Return the flattened `image` as sRGB, given the `info` of the file that it came from.

    A malformed profile, or one for another colour space than the image's, is ignored.
    """
    profile = metadata.get("icc_profile")
    if profile and isinstance(profile, bytes):
        transform = _build_icc_transform(profile, image.mode)
        if transform and image.mode == "L":  # a lookup table is faster
            table = transform.apply(Image.frombytes("L", (256, 1), bytes(range(256))))
            return image.point(list(table.convert("L").tobytes())).convert("RGB")
        return transform.apply(image) if transform else image.convert("RGB")
    if image.mode != "RGB":
        image = image.convert("RGB")
    primaries, transfer = metadata.get("cicp") or (0, 0)
    exif = metadata.get("exif")
    if not primaries and isinstance(exif, bytes) and _has_adobe_rgb_entry(exif):
        primaries = _ADOBE_RGB
        transfer = _GAMMA_22
    if primaries in _PRIMARIES_TO_SRGB or transfer in (_GAMMA_22, _LINEAR, _PQ, _HLG):
        return _convert_cicp(image, primaries, transfer)
    return image


def _has_adobe_rgb_entry(exif: bytes) -> bool:
    return b"R03\0" in exif and bool(_ADOBE_RGB_ENTRY.search(exif))  # the first test is faster


@lru_cache(maxsize=16)
def _build_icc_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the transform from `profile` to sRGB, or None if it is invalid or changes nothing."""
    srgb_profile = ImageCms.createProfile("sRGB")
    # Little CMS's optimized grey transform is wrong by several levels in the shadows.
    flags = ImageCms.Flags.NOOPTIMIZE if mode == "L" else ImageCms.Flags.NONE
    try:
        transform = ImageCms.buildTransform(
            io.BytesIO(profile), srgb_profile, mode, "RGB", flags=flags
        )
    except ImageCms.PyCMSError:
        return None
    colors = list(product(range(0, 256, 51), repeat=Image.getmodebands(mode)))
    probe = Image.frombytes(mode, (len(colors), 1), np.array(colors, np.uint8).tobytes())
    difference = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(difference).max() > 1 else None


def _convert_cicp(image: Image.Image, primaries: int, transfer: int) -> Image.Image:
    linear = _decode_transfer(np.linspace(0, 1, 256, dtype=np.float32), transfer)[np.asarray(image)]
    if primaries in _PRIMARIES_TO_SRGB:
        linear = linear @ np.array(_PRIMARIES_TO_SRGB[primaries], np.float32).T
    if transfer in (_PQ, _HLG):  # compress the highlights into the standard range
        headroom = 1 - _HIGHLIGHT_KNEE
        compressed = _HIGHLIGHT_KNEE + headroom * np.tanh((linear - _HIGHLIGHT_KNEE) / headroom)
        linear = np.where(linear > _HIGHLIGHT_KNEE, compressed, linear)
    linear = linear.clip(0, 1)
    encoded = np.where(linear < 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)
    return Image.fromarray((255 * encoded).round().astype(np.uint8))


def _decode_transfer(signal: np.ndarray, transfer: int) -> np.ndarray:
    """Return the linear light of `signal` in 0..1, where 1 is reference white (BT.2100, sRGB)."""
    if transfer == _LINEAR:
        return signal
    if transfer == _GAMMA_22:
        return signal**2.2
    if transfer == _PQ:
        power = signal ** (1 / 78.84375)
        ratio = np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)
        return 10_000 * ratio ** (1 / 0.1593017578125) / _REFERENCE_WHITE_NITS
    if transfer == _HLG:
        highlights = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        scene_light = np.where(signal <= 0.5, signal**2 / 3, highlights)
        return 1000 * scene_light**1.2 / _REFERENCE_WHITE_NITS
    return np.where(signal < 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
