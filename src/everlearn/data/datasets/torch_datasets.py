"""Converting a torch `Dataset` to `Images`."""

import hashlib
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import batched
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset as TorchDataset

from everlearn.data.datasets.torch_items import ItemReader, Label
from everlearn.data.encoded import (
    EncodedImages,
    Pixels,
    Spool,
    get_decode_thread_count,
    map_in_threads,
)
from everlearn.data.images import Images, digest_to_integer
from everlearn.data.io.codec import LOSSLESS_QUALITY, choose_dataset_quality, encode_image
from everlearn.data.io.geometry import MixedSizesError, Size, choose_preprocess
from everlearn.errors import UserError
from everlearn_runtime.decoding.decode import Preprocess, resize_pixels

type LabeledData = Images | TorchDataset[Any]
MAX_DECODED_BYTES = 2**31  # a larger split is kept encoded, in a temporary file
_ITEMS_PER_THREAD = 8


def to_images(
    data: LabeledData, size: Size | None, get_preprocess: Callable[[], Preprocess]
) -> Images:
    """Return one task's `data` as a model's input. `Images` are returned unchanged.

    Args:
        data: `Images`, or a map-style dataset of (image, label, ...) items.
        size: The model's input size, or None if the first task has not yet fixed it.
        get_preprocess: Returns the model's preprocessing. It is called unless all images have
            the same size and that is `size`, or `size` is None.
    """
    if isinstance(data, Images):
        return data
    reader = ItemReader(data, "The dataset")
    sizes = reader.sample_sizes()
    with suppress(MixedSizesError):
        if set(sizes) == {size or sizes[0]}:
            return _read_images(reader, sizes[0], None)
    preprocess = get_preprocess()
    return _read_images(reader, preprocess.size, preprocess)


def read_splits(
    train: LabeledData, test: LabeledData, fit: str = "auto", photo_size: int | None = None
) -> tuple[Images, Images, Preprocess | None]:
    """Return the training images, the test images and the preprocessing that was applied.

    Images that all have one size keep it. Otherwise, or if `fit` or `photo_size` is set, they are
    resized as photo directories are: see `choose_preprocess`.
    """
    if isinstance(train, Images) or isinstance(test, Images):
        if fit != "auto" or photo_size is not None:
            raise UserError("fit and photo_size have no effect on Images. Remove them.")
        size = next(split.size for split in (train, test) if isinstance(split, Images))
        convert = partial(to_images, size=size, get_preprocess=lambda: Preprocess(size))
        return convert(train), convert(test), None

    train_images, test_images, preprocess = _read_torch_splits(train, test, fit, photo_size)
    _check_overlap(train_images, test_images)
    return train_images, test_images, preprocess


def _check_overlap(train: Images, test: Images) -> None:
    """Report test images that are training images too. They stay, as in CIFAR's own splits."""
    count = int(torch.isin(test.get_content_hashes(), train.get_content_hashes()).sum())
    if count == len(test):
        raise UserError(
            "Every image of the test dataset is in the training dataset too, so its accuracy "
            "would measure memorization. Pass a separate split, such as one of random_split."
        )
    if count:
        warnings.warn(
            f"{count} of the {len(test)} test images are in the training dataset too, and are "
            "scored nonetheless.",
            stacklevel=1,
        )


def _read_torch_splits(
    train: TorchDataset[Any], test: TorchDataset[Any], fit: str, photo_size: int | None
) -> tuple[Images, Images, Preprocess | None]:
    train_reader = ItemReader(train, "The training dataset")
    test_reader = ItemReader(test, "The test dataset")
    train_sizes = train_reader.sample_sizes()
    distinct_sizes = {*train_sizes, *test_reader.sample_sizes()}
    with suppress(MixedSizesError):
        if fit == "auto" and photo_size is None and len(distinct_sizes) == 1:
            read = partial(_read_images, size=train_sizes[0], preprocess=None)
            return read(train_reader), read(test_reader), None
    preprocess = choose_preprocess(train_sizes, fit, photo_size)
    read = partial(_read_images, size=preprocess.size, preprocess=preprocess)
    return read(train_reader), read(test_reader), preprocess


def _read_images(reader: ItemReader, size: Size, preprocess: Preprocess | None) -> Images:
    """Return every item. Without `preprocess`, raise `MixedSizesError` unless all have `size`."""
    labels: list[Label] = []

    def read_chunks() -> Iterator[list[np.ndarray]]:
        chunk_size = _ITEMS_PER_THREAD * get_decode_thread_count()
        for indices in batched(range(len(reader)), chunk_size, strict=False):
            items = [reader.read_item(index) for index in indices]
            labels.extend(label for _, label in items)
            chunk = [pixels for pixels, _ in items]
            if preprocess:
                chunk = map_in_threads(partial(resize_pixels, preprocess=preprocess), chunk)
            elif any(pixels.shape[:2] != size for pixels in chunk):
                raise MixedSizesError
            yield chunk

    shape = (len(reader), *size, 3)
    quality = choose_dataset_quality(size) if preprocess else LOSSLESS_QUALITY
    pixels: Pixels
    content_hashes = None
    if quality == LOSSLESS_QUALITY and math.prod(shape) <= MAX_DECODED_BYTES:
        arrays = (array for chunk in read_chunks() for array in chunk)
        pixels = torch.from_numpy(np.fromiter(arrays, np.dtype((np.uint8, shape[1:])), shape[0]))
    else:
        pixels, content_hashes = _encode_chunks(read_chunks(), size, quality)
    indices, classes = reader.index_labels(labels)
    return Images(pixels, indices, classes, content_hashes)


def _encode_chunks(
    chunks: Iterator[list[np.ndarray]], size: Size, quality: int
) -> tuple[EncodedImages, torch.Tensor]:
    """Return the images of `chunks` in a temporary file, and the content hash of each."""

    def encode_pixels(pixels: np.ndarray) -> tuple[bytes, int]:
        content_hash = digest_to_integer(hashlib.sha256(pixels.tobytes()).digest())
        return encode_image(Image.fromarray(pixels), quality), content_hash

    spool = Spool()
    entries = []
    content_hashes = []
    for chunk in chunks:
        for content, content_hash in map_in_threads(encode_pixels, chunk):
            entries.append(spool.add(content))
            content_hashes.append(content_hash)
    return EncodedImages(entries, size), torch.tensor(content_hashes)
