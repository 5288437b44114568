"""The images on which a graph is traced, calibrated and verified when the user gives none."""

import numpy as np
from PIL import Image
from torch import Tensor

from everlearn.data.encoded import stack_images

SAMPLE_COUNT = 32


def create_generic_images(size: tuple[int, int]) -> Tensor:
    """Return `SAMPLE_COUNT` uint8 crops of scikit-learn's sample photos, with shuffled channels.

    Args:
        size: The height and width of the crops.
    """
    from sklearn.datasets import load_sample_images

    rng = np.random.default_rng(0)
    photos = load_sample_images().images
    crops = []
    for index in range(SAMPLE_COUNT):
        photo = Image.fromarray(rng.permutation(photos[index % len(photos)], axis=2))
        side = rng.uniform(0.3, 1) * photo.height
        left, top = rng.uniform(0, [photo.width - side, photo.height - side])
        crops.append(photo.resize(size[::-1], box=(left, top, left + side, top + side)))
    return stack_images(crops)
