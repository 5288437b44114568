"""Reading and validating the items of a torch `Dataset`."""

from collections.abc import Iterator, Sequence, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset

from everlearn.data.class_names import disambiguate_class_names, index_class_names
from everlearn.data.io.arrays import convert_to_rgb_pixels
from everlearn.data.io.geometry import SAMPLE_COUNT, Size
from everlearn.errors import UserError
from everlearn_runtime.decoding.image_file import UnreadableImageError

Label = int | str
_AUGMENTATION_PREFIXES = ("Rand", "AutoAugment", "TrivialAugment", "AugMix", "ColorJitter")
_MIN_COMPARISON_COUNT = 64
_AUGMENTATION_REMEDY = (
    "everlearn reads each image once, so one random draw would be used in every epoch and in "
    "evaluation. Remove the random transform, and use the settings augment.* instead."
)


class ItemReader:
    """Reads (image, label, ...) items from a map-style dataset.

    Args:
        dataset: The dataset. It is read in the calling thread only.
        description: Names it in error messages, such as "The training dataset".
    """

    def __init__(self, dataset: Any, description: str) -> None:
        self._dataset = dataset
        self.description = description
        self._check_dataset()
        self._check_transforms()

    def __len__(self) -> int:
        return len(self._dataset)

    def read_item(self, index: int) -> tuple[np.ndarray, Label]:
        """Return the uint8 RGB pixels and the label of the item at `index`."""
        item = self._dataset[index]
        if not isinstance(item, tuple | list) or len(item) < 2:
            raise UserError(
                f"{self.description} returns a {type(item).__name__} without a label at index "
                f"{index}. Return a tuple (image, label)."
            )
        try:
            pixels = convert_to_rgb_pixels(item[0])
        except UnreadableImageError as error:
            raise UserError(
                f"{self.description} has an invalid image at index {index}: {error}."
            ) from None
        return pixels, self._parse_label(item[1], index)

    def sample_sizes(self) -> list[Size]:
        """Return the sizes of evenly spaced images.

        Raises:
            UserError: An item changes between two reads, or every sampled image is nearly black.
        """
        indices = range(0, len(self), len(self) // SAMPLE_COUNT + 1)
        repeat_count = -(-_MIN_COMPARISON_COUNT // len(indices))
        sizes = []
        max_value = 0
        for index in indices:
            pixels, label = self.read_item(index)
            for _ in range(repeat_count):
                repeated_pixels, repeated_label = self.read_item(index)
                if label != repeated_label or not np.array_equal(pixels, repeated_pixels):
                    raise UserError(
                        f"{self.description} is randomly augmented: two reads of index {index} "
                        f"differ. {_AUGMENTATION_REMEDY}"
                    )
            sizes.append((pixels.shape[0], pixels.shape[1]))
            max_value = max(max_value, int(pixels.max()))
        if max_value <= 1:
            raise UserError(
                f"{self.description} has black images: the largest sampled value is {max_value} "
                "of 255. Scale integers to 0..255, and floats to 0..1."
            )
        return sizes

    def index_labels(self, labels: Sequence[Label]) -> tuple[Tensor, tuple[str, ...]]:
        """Return the class index of each item, and the class names in the order of the labels.

        Args:
            labels: The label of each item, as `read_item` returned it.
        """
        class_lists = _find_class_lists(self._dataset)
        kinds = {
            isinstance(label, str) or classes is not None
            for label, classes in zip(labels, class_lists, strict=True)
        }
        if len(kinds) > 1:
            raise UserError(
                f"{self.description} has class names for some items and only numbers for others. "
                "Give `classes` to every part of it, or return class names as labels."
            )
        names = []
        sort_keys: dict[str, tuple[int, str]] = {}
        for index, (label, classes) in enumerate(zip(labels, class_lists, strict=True)):
            name = str(label)
            if isinstance(label, int) and classes is not None:
                if label >= len(classes):
                    raise UserError(
                        f"{self.description} has the label {label} at index {index}, but its "
                        f"`classes` lists {len(classes)} names. Correct one of them."
                    )
                name = classes[label]
            names.append(name)
            sort_keys.setdefault(name, (label if isinstance(label, int) else 0, name))
        indices, class_names = index_class_names(names, sort_keys.__getitem__)
        return torch.tensor(indices, dtype=torch.long), class_names

    def _parse_label(self, label: Any, index: int) -> Label:
        value = label
        if hasattr(label, "reshape") and len(label.reshape(-1)) == 1:  # a tensor or NumPy value
            value = label.item()
        if isinstance(value, str) and value:
            return value
        if isinstance(value, int | float) and value >= 0 and float(value).is_integer():
            return int(value)
        raise UserError(
            f"{self.description} has the label {label!r:.80} at index {index}. Return one class "
            "name or non-negative class index, and leave unlabeled images out with a Subset."
        )

    def _check_dataset(self) -> None:
        dataset = self._dataset
        if isinstance(dataset, DataLoader):
            raise UserError(f"{self.description} is a DataLoader. Pass its `dataset` attribute.")
        if isinstance(dataset, IterableDataset):
            raise UserError(
                f"{self.description} is an IterableDataset, which has no indices. Pass a dataset "
                "with __getitem__ and __len__, or list(dataset)."
            )
        is_indexable = isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
        if not is_indexable or isinstance(dataset, str | dict) or hasattr(dataset, "dtype"):
            raise UserError(
                f"{self.description} is a {type(dataset).__name__}. Pass a torch Dataset with "
                "__getitem__ and __len__, or Images.from_arrays(pixels, labels)."
            )
        if not len(dataset):
            raise UserError(f"{self.description} is empty. Add at least one image.")

    def _check_transforms(self) -> None:
        """Refuse, by name, the transforms whose effect a sample of items might not show."""
        for transform in _iterate_transforms(self._dataset):
            name = type(transform).__name__
            if name == "Normalize":
                raise UserError(
                    f"{self.description} is normalized by its transform. Remove Normalize: "
                    "everlearn stores uint8 pixels, and normalizes them for the backbone."
                )
            if name.startswith(_AUGMENTATION_PREFIXES) and getattr(transform, "p", 1) != 0:
                raise UserError(
                    f"{self.description} is randomly augmented by {name}. {_AUGMENTATION_REMEDY}"
                )


def _iterate_transforms(node: Any) -> Iterator[Any]:
    """Yield the transforms of a dataset, including those of its parts and of any `Compose`."""
    if isinstance(node, Subset):
        yield from _iterate_transforms(node.dataset)
    if isinstance(node, ConcatDataset):
        for part in node.datasets:
            yield from _iterate_transforms(part)
    children = list(node) if isinstance(node, nn.Sequential) else []
    for attribute in ("transform", "transforms"):
        value = getattr(node, attribute, None)
        if value is not None:
            children += value if isinstance(value, list | tuple) else [value]
    for child in children:
        yield child
        yield from _iterate_transforms(child)


def _find_class_lists(dataset: Any) -> list[list[str] | None]:
    """Return, for each item, the class names that its label indexes, or None if it has none."""
    if getattr(dataset, "target_transform", None) is not None:
        return [None] * len(dataset)  # the transformed labels no longer index `classes`
    if getattr(dataset, "classes", None) is not None:
        return [_format_class_names(dataset.classes)] * len(dataset)
    # A subclass may remap labels, so only torch's own containers are searched.
    if type(dataset) is Subset:
        class_lists = _find_class_lists(dataset.dataset)
        return [class_lists[int(index)] for index in dataset.indices]
    if type(dataset) is ConcatDataset:
        return [classes for part in dataset.datasets for classes in _find_class_lists(part)]
    return [None] * len(dataset)


def _format_class_names(classes: Sequence[Any]) -> list[str]:
    """Return distinct names. torchvision's ImageNet has a tuple of synonyms for each class."""
    names = [", ".join(name) if isinstance(name, tuple) else str(name) for name in classes]
    return disambiguate_class_names(names)
