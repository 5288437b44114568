"""Converting an item of a torch `Dataset` (PIL, NumPy or torch) to uint8 RGB pixels."""

from typing import Any

import numpy as np
import PIL.Image
import torch
from torch import Tensor

from everlearn_runtime.decoding.arrays import convert_array_to_image
from everlearn_runtime.decoding.decode import convert_image
from everlearn_runtime.decoding.image_file import UnreadableImageError


def convert_to_rgb_pixels(image: Any) -> np.ndarray:
    """Return a copy of `image` as uint8 sRGB pixels of shape (height, width, 3).

    Args:
        image: A PIL image, or an array or tensor that `convert_array_to_image` accepts.

    Raises:
        UnreadableImageError: The message gives the cause and the remedy.
    """
    if isinstance(image, Tensor):
        tensor = image.detach().cpu()
        array = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
        image = convert_array_to_image(array, prefers_channels_first=True)
    elif isinstance(image, np.ndarray):
        image = convert_array_to_image(image)
    elif not isinstance(image, PIL.Image.Image):
        raise UnreadableImageError(
            f"it is a {type(image).__name__}; return one PIL image, array or tensor"
        )
    return convert_image(image, None).copy()  # the copy is writable
