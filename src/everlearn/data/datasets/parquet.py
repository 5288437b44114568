"""The images in Parquet shards, as Hugging Face lays them out."""

import hashlib
import io
import math
from collections.abc import Sequence
from contextlib import closing, suppress
from itertools import chain, islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from everlearn.data.datasets.imagenet import decode_all
from everlearn.data.datasets.parquet_decoding import decode_row, decode_rows
from everlearn.data.datasets.parquet_shards import (
    Row,
    read_class_names,
    read_labels,
    read_rows,
    select_splits,
    translate_read_errors,
)
from everlearn.data.encoded import EncodedImages, Spool, get_decode_thread_count, map_in_threads
from everlearn.data.images import Images, digest_to_integer
from everlearn.data.io.codec import LOSSLESS_QUALITY, choose_dataset_quality, encode_image
from everlearn.data.io.geometry import SAMPLE_COUNT, MixedSizesError, Size, choose_preprocess
from everlearn.data.listing.splits import parse_split_name
from everlearn.errors import UserError
from everlearn_runtime.decoding.decode import Preprocess, read_upright_size

MAX_BYTES = 8 * 10**9  # of one split that is held in memory, decoded
_CHUNK_ROW_COUNT = 256
_CHUNK_BYTES = 2**20  # of the pixels that a worker process returns at a time
_MIN_BYTES_PER_PROCESS = 15 * 10**6  # fewer pixels decode faster than a process starts
_SHARD_PATTERN = "[!.]*.parquet"


def find_dataset(directory: Path) -> list[Path]:
    """Return the shards in `directory`, or else in `*/`, or else in `*/SPLIT/`, as on the Hub."""
    for pattern in (_SHARD_PATTERN, f"[!._]*/{_SHARD_PATTERN}"):
        shards = sorted(directory.glob(pattern))
        if shards:
            return shards
    split_directories = [
        path for path in directory.glob("[!._]*/*/") if parse_split_name(path.name)
    ]
    return sorted(shard for path in split_directories for shard in path.glob(_SHARD_PATTERN))


def read_dataset(
    shards: Sequence[Path], fit: str = "auto", photo_size: int | None = None
) -> tuple[Images, Images, Preprocess | None]:
    """Return the training images, the test images and the preprocessing that was applied.

    Images that all have one size keep it, and are held in memory. Otherwise, or if `fit` or
    `photo_size` is set, they are resized as photo directories are: see `choose_preprocess`.
    """
    train_shards, test_shards = select_splits(shards)
    class_names = read_class_names(train_shards[0])
    train_labels, train_classes = read_labels(train_shards, class_names)
    test_labels, test_classes = read_labels(test_shards, class_names)

    if fit == "auto" and photo_size is None:
        sizes = _read_sizes(train_shards, 1) + _read_sizes(test_shards, 1)
        with suppress(MixedSizesError):
            if len(set(sizes)) == 1:
                row_counts = [len(train_labels), len(test_labels)]
                train_pixels, test_pixels = _decode_same_size(
                    [*train_shards, *test_shards], row_counts, sizes[0]
                )
                train = Images(train_pixels, torch.tensor(train_labels), train_classes)
                test = Images(test_pixels, torch.tensor(test_labels), test_classes)
                return train, test, None

    step = len(train_labels) // SAMPLE_COUNT + 1
    preprocess = choose_preprocess(_read_sizes(train_shards, step), fit, photo_size)
    train = _decode_resized(train_shards, train_labels, train_classes, preprocess)
    test = _decode_resized(test_shards, test_labels, test_classes, preprocess)
    return train, test, preprocess


def _read_sizes(shards: Sequence[Path], step: int) -> list[Size]:
    """Return the upright size of every `step`-th row, up to `SAMPLE_COUNT` of them."""
    sizes = []
    for row in islice(read_rows(shards), 0, step * SAMPLE_COUNT, step):
        with translate_read_errors(row):
            sizes.append(read_upright_size(io.BytesIO(row.content)))
    return sizes


def _decode_same_size(
    shards: Sequence[Path], row_counts: Sequence[int], size: Size
) -> list[Tensor]:
    """Return the pixels of each split. Raise `MixedSizesError` unless all rows have `size`.

    Args:
        shards: The shards of all splits, in order.
        row_counts: The number of rows in each split.
        size: The height and width of the first row.
    """
    image_bytes = 3 * math.prod(size)
    if max(row_counts) * image_bytes > MAX_BYTES:
        raise UserError(
            f"{shards[0].parent} decodes to {max(row_counts) * image_bytes / 1e9:.0f} GB, and the "
            f"limit is {MAX_BYTES / 1e9:.0f} GB. Use fewer or smaller images."
        )
    splits = [np.empty((row_count, *size, 3), np.uint8) for row_count in row_counts]
    useful_count = sum(row_counts) * image_bytes // _MIN_BYTES_PER_PROCESS
    process_count = min(get_decode_thread_count(), useful_count)
    chunk_size = math.ceil(_CHUNK_BYTES / image_bytes)
    with closing(decode_rows(read_rows(shards), process_count, chunk_size)) as images:
        for image, destination in zip(images, chain(*splits), strict=True):
            if image.shape[:2] != size:
                raise MixedSizesError
            destination[:] = image
    return [torch.from_numpy(pixels) for pixels in splits]


def _decode_resized(
    shards: Sequence[Path], labels: list[int], classes: tuple[str, ...], preprocess: Preprocess
) -> Images:
    """Return the rows of `shards`, resized and encoded in a temporary file unless tiny."""
    quality = choose_dataset_quality(preprocess.size)

    def convert_row(row: Row) -> tuple[bytes, int]:
        content = encode_image(Image.fromarray(decode_row(row, preprocess)), quality)
        return content, digest_to_integer(hashlib.sha256(row.content).digest())

    spool = Spool()
    entries = []
    content_hashes = []
    rows = read_rows(shards)
    while batch := list(islice(rows, _CHUNK_ROW_COUNT)):
        for content, content_hash in map_in_threads(convert_row, batch):
            entries.append(spool.add(content))
            content_hashes.append(content_hash)
    pixels = EncodedImages(entries, preprocess.size)
    images = Images(pixels, torch.tensor(labels), classes, torch.tensor(content_hashes))
    return decode_all(images) if quality == LOSSLESS_QUALITY else images
