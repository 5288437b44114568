"""The settings `normalize` and `resize`, which a backbone's spec stores and its network applies."""

from torch import Tensor
from torch.nn import functional as F

from everlearn.config.settings import Settings
from everlearn.errors import UserError
from everlearn.nn.backbones.base import Spec

_CROP_FRACTION = 224 / 256


def apply_input_settings(spec: Spec, settings: Settings, size: tuple[int, int] | None) -> Spec:
    """Return `spec` with the keys that `settings.normalize` and `settings.resize` select.

    Args:
        spec: The spec of a new backbone.
        settings: The plan's settings.
        size: The height and width of the images; None if they are resized to the backbone's.
    """
    has_input_size = size is None or size == tuple(spec.get("size", size))
    if settings.resize == "bicubic-crop" and has_input_size:
        raise UserError(
            "resize=bicubic-crop has no effect, since the images have the backbone's input size. "
            "Leave it out. The setting fit=crop crops photos as they are loaded."
        )
    if not settings.normalize:
        spec = spec | {"mean": [0.0] * 3, "std": [1.0] * 3}
    if settings.resize != "bilinear":
        spec = spec | {"resize": settings.resize}
    return spec


def resize_input(x: Tensor, size: tuple[int, int], spec: Spec, mean: Tensor, std: Tensor) -> Tensor:
    """Return the normalized images `x` (N, 3, H, W) at `size`, resized as `spec` selects.

    Args:
        x: The images, after `mean` was subtracted and the result divided by `std`.
        size: The height and width of the backbone's input.
        spec: The backbone's spec.
        mean: For each channel, on the scale 0..255.
        std: Likewise.
    """
    if "resize" not in spec:
        return F.interpolate(x, size, mode="bilinear")
    fraction = _CROP_FRACTION if spec["resize"] == "bicubic-crop" else 1
    height, width = (round(side / fraction) for side in size)
    # `antialias` selects Pillow's kernel, whose overshoot Pillow clips to the range of uint8.
    x = F.interpolate(x, (height, width), mode="bicubic", antialias=True)
    x = x.narrow(2, (height - size[0]) // 2, size[0]).narrow(3, (width - size[1]) // 2, size[1])
    return x.clamp((-mean / std)[:, None, None], ((255 - mean) / std)[:, None, None])
