"""Loading a benchmark's training and test images from a name, a path or torch Datasets."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional as F

from everlearn.callbacks import Progress
from everlearn.data.datasets import cifar, cub, imagenet, parquet
from everlearn.data.datasets.source_paths import resolve_data_path
from everlearn.data.datasets.torch_datasets import LabeledData, read_splits
from everlearn.data.images import Images
from everlearn.data.io.codec import LOSSLESS_QUALITY, choose_dataset_quality
from everlearn.data.io.geometry import choose_preprocess, sample_sizes
from everlearn.data.listing.directories import SkippedFile, resolve_existing_path
from everlearn.data.listing.label_file import (
    LABEL_FILE_SUFFIXES,
    LabelFileOptions,
    make_unused_options_error,
)
from everlearn.data.listing.photos import check_class_names
from everlearn.data.listing.split_directories import find_dataset_root, list_splits
from everlearn.data.photos import deduplicate_photos, load_photos, warn_skipped
from everlearn.errors import UserError
from everlearn.storage import PathLike
from everlearn_runtime.decoding.decode import Preprocess

_VALIDATION_STEP = 10


type DataSource = PathLike | tuple[LabeledData, LabeledData]


@dataclass(frozen=True, eq=False, init=False)
class Dataset:
    """A benchmark's training and test images.

    Args:
        train: `Images`, or a torch Dataset of (image, label, ...) items, which is read at once.
        test: The same for the test split. Images of mixed sizes are resized to one.
        defaults: Default settings that suit these images.
        published: Further default settings, for the recipe "paper".
    """

    train: Images
    test: Images
    defaults: Mapping[str, Any]
    published: Mapping[str, Any]

    def __init__(
        self,
        train: LabeledData,
        test: LabeledData,
        defaults: Mapping[str, Any] | None = None,
        published: Mapping[str, Any] | None = None,
    ) -> None:
        train_images, test_images, preprocess = read_splits(train, test)
        vars(self).update(
            train=train_images,
            test=test_images,
            defaults={**_get_fit_defaults(preprocess), **(defaults or {})},
            published=published or {},
        )

    def split_validation(self) -> Dataset:
        """Return this data with every tenth training image of each class as the test split."""
        return Dataset(
            *_split_by_stride(self.train, _VALIDATION_STEP), self.defaults, self.published
        )


def _split_by_stride(images: Images, step: int) -> tuple[Images, Images]:
    """Return `images` without every `step`-th image of each class, and those images."""
    is_held_out = torch.zeros(len(images), dtype=torch.bool)
    for rows in images.group_rows_by_class():
        is_held_out[rows[step - 1 :: step]] = True
    return images.select_rows(~is_held_out), images.select_rows(is_held_out)


def _load_digits() -> Dataset:
    from sklearn.datasets import load_digits

    digits = load_digits()
    grayscale = F.interpolate(torch.from_numpy(digits.images)[:, None], size=16, mode="bilinear")
    pixels = (grayscale * 255 / 16).round().byte().permute(0, 2, 3, 1).repeat(1, 1, 1, 3)
    train, test = _split_by_stride(Images.from_arrays(pixels, digits.target), 5)
    return Dataset(train, test, {"augment.flip": False, "augment.shift": 1})


def _load_image_splits(
    source: Path, nesting: str | None, options: LabelFileOptions, fit: str, photo_size: int | None
) -> Dataset:
    """Return the splits of the directory or label file `source`, without their duplicates."""
    train, test = list_splits(source, nesting, options)
    check_class_names(train, source)
    sizes = sample_sizes([path for path, _ in train.photos])
    preprocess = choose_preprocess(sizes, fit, photo_size)
    quality = choose_dataset_quality(preprocess.size)

    train_paths: dict[int, Path] = {}
    loaded = []
    for split, listing in (("training", train), ("evaluation", test)):
        photos, skipped = deduplicate_photos(listing, Progress())
        skipped += [
            SkippedFile(
                photo.path, f"it is a training photo too: {train_paths[photo.content_hash]}"
            )
            for photo in photos
            if photo.content_hash in train_paths
        ]
        photos = [photo for photo in photos if photo.content_hash not in train_paths]
        train_paths |= {photo.content_hash: photo.path for photo in photos}
        images, unreadable = load_photos(photos, preprocess, quality, Progress())
        warn_skipped(skipped + unreadable)
        if not len(images):
            raise UserError(f"The {split} split of {source} has no usable photo. Add some.")
        loaded.append(imagenet.decode_all(images) if quality == LOSSLESS_QUALITY else images)
    return Dataset(loaded[0], loaded[1], _get_fit_defaults(preprocess))


def _get_fit_defaults(preprocess: Preprocess | None) -> dict[str, Any]:
    """Return the settings with which a model resizes new photos as `preprocess` does."""
    if preprocess is None or preprocess.fit == "crop":
        return {}
    return {"fit": preprocess.fit}


def _check_no_label_options(
    source: PathLike, classes: str | None, options: LabelFileOptions
) -> None:
    """Raise `UserError` for options that have no effect on a `source` with its own labels."""
    if classes is not None:
        raise UserError(f"--classes has no effect on {source} as it is given. Remove it.")
    if options != LabelFileOptions():
        raise make_unused_options_error(source)


def load_data(
    source: DataSource,
    class_list: PathLike | None = None,
    classes: str | None = None,
    label_options: LabelFileOptions | None = None,
    fit: str = "auto",
    photo_size: int | None = None,
) -> Dataset:
    """Return a data set's training and test images.

    Args:
        source: The name of a data set, the path of a directory, archive or label file, or a pair
            (train, test) of torch Datasets.
        class_list: A text file that selects class directories of an ImageNet-style `source`.
        classes: "top" or "leaf": the level of nested directories that names the classes.
        label_options: How to read label files. Its encoding also applies to `class_list`.
        fit: "crop", "pad" or "squash", for images that are resized. "auto" squashes those
            far from square, and crops others.
        photo_size: The side to which they are resized. None selects at most 224.
    """
    options = label_options or LabelFileOptions()
    if isinstance(source, tuple | list) and len(source) == 2:
        _check_no_label_options("a pair of datasets", classes, options)
        if class_list:
            raise UserError("class_list has no effect on a pair of datasets. Use a Subset.")
        train, test, resized_by = read_splits(*source, fit, photo_size)
        return Dataset(train, test, _get_fit_defaults(resized_by))
    if not isinstance(source, str | os.PathLike):
        raise UserError(
            f"The data is a {type(source).__name__}. Pass a name, a path, or a pair (train, test) "
            "of torch Datasets."
        )
    if source == "digits" and not class_list:
        _check_no_label_options(source, classes, options)
        return _load_digits()
    downloads = {
        "cifar100": cifar.download_archive,
        "tiny-imagenet": imagenet.download_tiny_imagenet,
    }
    is_named = isinstance(source, str) and source in downloads
    path = downloads[str(source)]() if is_named else resolve_data_path(source)
    if class_list:
        _check_no_label_options(source, classes, replace(options, encoding=None))
        train, test, preprocess = imagenet.read_listed_classes(
            path, resolve_existing_path(class_list), options.encoding, fit
        )
        published = imagenet.PUBLISHED["imagenet100"]
        return Dataset(train, test, _get_fit_defaults(preprocess), published)
    tiny_root = imagenet.find_tiny_imagenet(path)
    if tiny_root:
        _check_no_label_options(source, classes, options)
        train, test = imagenet.read_tiny_imagenet(tiny_root)
        return Dataset(train, test, published=imagenet.PUBLISHED["tiny-imagenet"])
    layouts = {
        "cub": (cub.find_cub, cub.list_cub_splits),
        "imagenet-r": (imagenet.find_imagenet_r, imagenet.list_imagenet_r_splits),
    }
    for name, (find_root, list_layout_splits) in layouts.items():
        layout_root = find_root(path)
        if layout_root:
            _check_no_label_options(source, classes, options)
            splits = list_layout_splits(layout_root)
            train, test, preprocess = imagenet.reference_splits(*splits, fit, photo_size)
            return Dataset(train, test, _get_fit_defaults(preprocess), imagenet.PUBLISHED[name])
    archive = cifar.find_archive(path)
    if archive:
        _check_no_label_options(source, classes, options)
        return Dataset(*cifar.read_archive(archive))
    shards = parquet.find_dataset(path)
    if shards:
        _check_no_label_options(source, classes, options)
        train, test, resized_by = parquet.read_dataset(shards, fit, photo_size)
        return Dataset(train, test, _get_fit_defaults(resized_by))
    is_label_file = path.is_file() and path.suffix.lower() in LABEL_FILE_SUFFIXES
    root = path if is_label_file else find_dataset_root(path)
    if root is not None:
        return _load_image_splits(root, classes, options, fit, photo_size)
    raise UserError(
        f"{path} is not a directory with data that everlearn reads. Give one that holds train "
        f"and test directories, train-*.parquet and test-*.parquet, or {cifar.DIRECTORY_NAME}; or "
        "give a label file with a split column."
    )
