"""Tiny-ImageNet, ImageNet-R and subsets of ImageNet's classes, each in its own layout."""

import hashlib
import re
import warnings
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch

from everlearn.data.class_names import index_class_names
from everlearn.data.datasets.downloads import download_once
from everlearn.data.encoded import EncodedImages, SourceFile, SpoolEntry
from everlearn.data.images import Images, digest_to_integer
from everlearn.data.io.geometry import choose_preprocess, sample_sizes
from everlearn.data.listing.directories import find_image_files, list_children
from everlearn.data.listing.split_directories import find_dataset_root, find_split_directory
from everlearn.data.listing.splits import Split
from everlearn.data.listing.text_files import ENCODING_REMEDY, normalize_text, read_text_file
from everlearn.errors import UserError
from everlearn_runtime.decoding.decode import Preprocess

TINY_URL = "http://cs231n.stanford.edu/tiny-imagenet-200.zip"
_TINY_MD5 = "90528d7ca1a48142e341f4ef8d21d0de"
_TINY_DIRECTORY_NAME = "tiny-imagenet-200"
_FLIP_ONLY = {"augment.shift": 0, "augment.brightness": 0, "augment.contrast": 0}
# The default settings of each data set under the recipe "paper".
PUBLISHED: dict[str, dict[str, Any]] = {
    "tiny-imagenet": {"backbone": "resnet18-64px", **_FLIP_ONLY},
    "imagenet100": {"backbone": "resnet18-224px", "augment.resized_crop": True, **_FLIP_ONLY},
    "imagenet-r": {"augment.resized_crop": True, **_FLIP_ONLY},
    "cub": {"augment.resized_crop": True, **_FLIP_ONLY},
}
_DECODE_BATCH_SIZE = 4096
_IMAGENET_SIDE = 224
_IMAGENET_R_DIRECTORY_NAME = "imagenet-r"
_IMAGENET_R_TEST_STEP = 5

type LabeledPaths = list[tuple[Path, str]]  # each image's file and class name


def download_tiny_imagenet() -> Path:
    """Return the directory of Tiny-ImageNet in torch's cache, and download it if necessary."""
    from torchvision.datasets import utils

    def download_and_unpack(path: Path) -> None:
        # The rename is atomic, so a partly unpacked copy is never used.
        staging_directory = path.with_name(".unpacking")
        utils.download_and_extract_archive(TINY_URL, path.parent, staging_directory, md5=_TINY_MD5)
        (staging_directory / _TINY_DIRECTORY_NAME).rename(path)

    return download_once(_TINY_DIRECTORY_NAME, TINY_URL, Path.is_dir, download_and_unpack)


def find_tiny_imagenet(path: Path) -> Path | None:
    """Return the root of Tiny-ImageNet, at `path` or inside it, or None."""
    for candidate in (path, path / _TINY_DIRECTORY_NAME):
        if (candidate / "val/val_annotations.txt").is_file():
            return candidate
    return None


def read_tiny_imagenet(root: Path) -> tuple[Images, Images]:
    """Return the training and validation images under `root`, decoded."""
    train_paths, _ = find_image_files(root / "train")
    train = [(path, path.relative_to(root).parts[1]) for path in train_paths]
    lines = read_text_file(root / "val/val_annotations.txt", None).text.splitlines()
    rows = [cells for cells in map(str.split, lines) if cells[1:]]
    test = [(root / "val/images" / file, name) for file, name, *_ in rows]
    for path, _ in test:
        if not path.is_file():
            raise UserError(f"{path} is annotated but missing. Unpack the archive again.")
    preprocess = Preprocess((64, 64))
    return decode_all(_reference_files(train, preprocess)), decode_all(
        _reference_files(test, preprocess)
    )


def find_imagenet_r(path: Path) -> Path | None:
    """Return the unpacked archive of ImageNet-R, at `path` or inside it, or None.

    A copy that has been divided into splits is an ordinary directory of photos.
    """
    for candidate in (path, path / _IMAGENET_R_DIRECTORY_NAME):
        name = candidate.resolve().name.lower().replace("_", "-")
        if name == _IMAGENET_R_DIRECTORY_NAME and candidate.is_dir():
            names = [child.name for child in list_children(candidate) if child.is_dir()]
            if names and all(re.fullmatch(r"n\d{8}", name) for name in names):
                return candidate
    return None


def list_imagenet_r_splits(root: Path) -> tuple[LabeledPaths, LabeledPaths]:
    """Return the training images, and the test images: every fifth of each class, by name."""
    train: LabeledPaths = []
    test: LabeledPaths = []
    for directory in filter(Path.is_dir, list_children(root)):
        for number, path in enumerate(sorted(find_image_files(directory)[0]), 1):
            split = train if number % _IMAGENET_R_TEST_STEP else test
            split.append((path, directory.name))
    return train, test


def reference_splits(
    train: LabeledPaths, test: LabeledPaths, fit: str, photo_size: int | None = None
) -> tuple[Images, Images, Preprocess]:
    """Return `train` and `test` as images that are decoded on demand, and their preprocessing.

    `fit` and `photo_size` are as for `choose_preprocess`, but the default size is ImageNet's.
    """
    sizes = sample_sizes([path for path, _ in train])
    preprocess = choose_preprocess(sizes, fit, photo_size or _IMAGENET_SIDE)
    return _reference_files(train, preprocess), _reference_files(test, preprocess), preprocess


def decode_all(images: Images) -> Images:
    """Return `images` with their pixels in one tensor."""
    pixels = torch.empty(images.pixels.shape, dtype=torch.uint8)
    for target, batch in zip(
        pixels.split(_DECODE_BATCH_SIZE), images.pixels.split(_DECODE_BATCH_SIZE), strict=True
    ):
        target.copy_(batch)
    return Images(pixels, images.labels, images.classes)


def read_listed_classes(
    path: Path, class_list: Path, encoding: str | None = None, fit: str = "auto"
) -> tuple[Images, Images, Preprocess]:
    """Return the training and evaluation images of some classes, and their preprocessing.

    Args:
        path: A directory of splits, each with a directory for each class.
        class_list: A text file with a class directory's name at the start of each line.
        encoding: The encoding of `class_list`, as for `read_text_file`.
        fit: The fit mode, as for `choose_preprocess`.
    """
    if not class_list.is_file():
        raise UserError(
            f"The class list {class_list} does not exist. Give a file of directory names."
        )
    content = read_text_file(class_list, encoding)
    root = find_dataset_root(path) or path
    train = _find_class_directories(root, "train")
    # ImageNet's convention is to score on the validation split.
    evaluation = _find_class_directories(root, "validation")
    if evaluation.keys().isdisjoint(train):
        evaluation = _find_class_directories(root, "test")
    names = _parse_class_list(content.text, {*train, *evaluation})

    splits = []
    for split, directories in (("training", train), ("validation", evaluation)):
        missing = [name for name in names if name not in directories]
        if missing:
            remedy = "Correct the list, or sort the images into a directory for each class."
            if content.is_encoding_assumed:
                remedy = f"The list is not UTF-8. {ENCODING_REMEDY}"
            raise UserError(
                f"The {split} split of {root} has no directory for {len(missing)} listed classes, "
                f"such as {missing[0]!r}. {remedy}"
            )
        splits.append(
            [(file, name) for name in names for file in find_image_files(directories[name])[0]]
        )
    return reference_splits(splits[0], splits[1], fit)


def _find_class_directories(root: Path, split: Split) -> dict[str, Path]:
    """Return the subdirectories of `split` in `root`, by name."""
    directory = find_split_directory(root, split)
    children = [] if directory is None else list_children(directory)
    return {normalize_text(child.name): child for child in children if child.is_dir()}


def _parse_class_list(text: str, directory_names: Collection[str]) -> list[str]:
    """Return the longest run of words at the start of each line that is in `directory_names`."""
    names = []
    for line in filter(None, map(str.strip, text.splitlines())):
        ends = [separator.start() for separator in re.finditer(r"[\s,;]+", line)]
        prefixes = [line[:end].strip('"') for end in (len(line), *reversed(ends))]
        name = next((prefix for prefix in prefixes if prefix in directory_names), line)
        # `n01440764 tench` is an id with a description, but `Apple Juice` may be another class.
        if re.match(rf"{re.escape(name)} +[^\W\d]", line) and not re.search(r"\d", name):
            warnings.warn(
                f"No directory is named {line!r}, so that line of the class list selects {name!r}.",
                stacklevel=1,
            )
        names.append(name)
    return list(dict.fromkeys(names))


def _reference_files(photos: Sequence[tuple[Path, str]], preprocess: Preprocess) -> Images:
    """Return the (path, class name) pairs `photos` as images that are decoded from their files."""
    if not photos:
        raise UserError(
            "The data has a split without images. Check its directories and class list."
        )
    entries = [SpoolEntry(SourceFile(path), 0, path.stat().st_size) for path, _ in photos]
    labels, classes = index_class_names([name for _, name in photos])
    hashes = []
    for (path, name), entry in zip(photos, entries, strict=True):
        # Hashing the content of so many files would take minutes.
        description = ascii((path.name, name, entry.length))
        hashes.append(digest_to_integer(hashlib.sha256(description.encode()).digest()))
    pixels = EncodedImages(entries, preprocess.size, preprocess.crop, preprocess.fit)
    return Images(pixels, torch.tensor(labels, dtype=torch.long), classes, torch.tensor(hashes))
