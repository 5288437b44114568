"""Labeled images of one size."""

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from everlearn.data.encoded import EncodedImages, Pixels
from everlearn.errors import UserError

_INDEX_BYTES = 16  # the length and the label of an encoded image
_HASH_BATCH_SIZE = 64


def to_pixel_tensor(array: Any) -> Tensor:
    """Return `array`, which holds uint8 RGB images, as a tensor (N, height, width, 3)."""
    try:
        pixels = array if isinstance(array, Tensor) else torch.from_numpy(np.array(array))
    except TypeError, ValueError:
        raise UserError("The images do not form one array. Give pixels, all of one size.") from None
    if pixels.dtype != torch.uint8 or pixels.ndim != 4 or pixels.shape[3] != 3:
        raise UserError(
            f"The images are {pixels.dtype} of shape {tuple(pixels.shape)}. "
            "Give uint8 RGB values of shape (N, height, width, 3)."
        )
    return pixels


def digest_to_integer(digest: bytes) -> int:
    """Return the first 8 bytes of `digest` as an int64 value."""
    return int.from_bytes(digest[:8], signed=True)


@dataclass(frozen=True, eq=False)
class Images:
    """Labeled images of one size.

    Attributes:
        pixels: uint8 values (N, height, width, 3), as a tensor or as encoded files.
        labels: Each image's index in `classes`.
        classes: The class names.
        files: The content hash of each image's source file, if the images came from files.
        tensors: Further data by name, with one row for each image. See `with_tensors`.
        source_names: The name of each source file, by its content hash, if the images are a
            user's photos. A model records them, and stores what it needs to forget each one.
    """

    pixels: Pixels
    labels: Tensor
    classes: tuple[str, ...]
    files: Tensor | None = None
    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    source_names: Mapping[int, str] = field(default_factory=dict)

    @classmethod
    def from_arrays(cls, pixels: Any, names: Any) -> Self:
        """Create images from arrays or tensors.

        Args:
            pixels: uint8 RGB values (N, height, width, 3).
            names: The class name of each image. Numbers are converted to strings.
        """
        pixels = to_pixel_tensor(pixels).cpu()
        names = np.asarray(names.cpu() if isinstance(names, Tensor) else names)
        if names.shape != (len(pixels),):
            raise UserError(
                f"There are {len(pixels)} images, but class names of shape {names.shape}. "
                "Give one name for each image."
            )
        classes, labels = np.unique(names, return_inverse=True)
        return cls(pixels, torch.from_numpy(labels).long(), tuple(map(str, classes)))

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def size(self) -> tuple[int, int]:
        """The height and width."""
        return self.pixels.shape[1], self.pixels.shape[2]

    @property
    def is_encoded(self) -> bool:
        """Whether the pixels are stored as compressed files."""
        return isinstance(self.pixels, EncodedImages)

    def with_tensors(self, /, **tensors: Tensor) -> Images:
        """Return a copy with per-image `tensors` added or replaced.

        They follow their images into the memory, count towards its size in bytes, are saved with
        the model, and reach a loss as `Batch.tensors`.

        Args:
            tensors: Tensors whose first axis has one row for each image.
        """
        merged = dict(self.tensors)
        for name, tensor in tensors.items():
            if not isinstance(tensor, Tensor) or tensor.shape[:1] != (len(self),):
                actual = tuple(tensor.shape) if isinstance(tensor, Tensor) else type(tensor)
                raise UserError(
                    f"The per-image tensor {name!r} is {actual}, but there are {len(self)} images. "
                    "Give a tensor with one row for each image."
                )
            merged[name] = tensor.detach().cpu()
        return replace(self, tensors=merged)

    def with_classes(self, classes: tuple[str, ...]) -> Images:
        """Return a copy with the same labels and the extended or renamed list `classes`."""
        return replace(self, classes=classes)

    def get_stored_bytes(self) -> Tensor:
        """Return each image's size in bytes, including its rows of `tensors`."""
        tensor_bytes = sum(
            math.prod(tensor.shape[1:]) * tensor.element_size() for tensor in self.tensors.values()
        )
        if isinstance(self.pixels, EncodedImages):
            return self.pixels.get_lengths() + _INDEX_BYTES + tensor_bytes
        return torch.full_like(self.labels, math.prod(self.pixels.shape[1:]) + tensor_bytes)

    def get_content_hashes(self) -> Tensor:
        """Return an int64 hash of each image's source file, or otherwise of its pixels."""
        if self.files is not None:
            return self.files
        hashes = [
            digest_to_integer(hashlib.sha256(image.numpy().tobytes()).digest())
            for batch in self.pixels.split(_HASH_BATCH_SIZE)
            for image in batch
        ]
        return torch.tensor(hashes, dtype=torch.long)

    def compute_digest(self) -> str:
        """Return a SHA-256 hex digest of the classes, the images, the labels and `tensors`."""
        digest = hashlib.sha256(json.dumps([self.classes, self.size]).encode())
        content = self.pixels if isinstance(self.pixels, Tensor) else self.get_content_hashes()
        digest.update(content.contiguous().numpy().data)
        digest.update(self.labels.contiguous().numpy().data)
        for name, tensor in sorted(self.tensors.items()):
            digest.update(name.encode())
            digest.update(tensor.flatten().contiguous().view(torch.uint8).numpy().data)
        return digest.hexdigest()

    def count_by_class(self) -> Tensor:
        """Return the number of images of each class."""
        return torch.bincount(self.labels, minlength=len(self.classes))

    def get_present_classes(self) -> tuple[str, ...]:
        """Return the classes that have at least one image."""
        counts = self.count_by_class()
        return tuple(name for name, count in zip(self.classes, counts, strict=True) if count)

    def group_rows_by_class(self) -> list[Tensor]:
        """Return the row indices of each class, in ascending order."""
        return list(self.labels.argsort(stable=True).split(self.count_by_class().tolist()))

    def select_rows(self, rows: Tensor | slice) -> Images:
        """Return the images at `rows`: indices, a Boolean mask or a slice."""
        files = None if self.files is None else self.files[rows]
        tensors = {name: tensor[rows] for name, tensor in self.tensors.items()}
        labels = self.labels[rows]
        return Images(self.pixels[rows], labels, self.classes, files, tensors, self.source_names)

    def select(self, classes: Sequence[str]) -> Images:
        """Return the images of `classes`, labeled by their class's index in `classes`."""
        indices = {name: index for index, name in enumerate(classes)}
        labels = torch.tensor([indices.get(name, -1) for name in self.classes]).long()[self.labels]
        return replace(self, labels=labels, classes=tuple(classes)).select_rows(labels >= 0)

    def limit_per_class(self, per_class: int) -> Images:
        """Return the first `per_class` images of every class."""
        rows = [class_rows[:per_class] for class_rows in self.group_rows_by_class()]
        return self.select_rows(torch.cat(rows))

    def concatenate(self, other: Images) -> Images:
        """Return these images followed by `other`, whose classes must start with these classes.

        A per-image tensor that one side lacks, or has with shorter axes, is padded with zeros.
        """
        if isinstance(self.pixels, Tensor) and isinstance(other.pixels, Tensor):
            pixels: Pixels = torch.cat([self.pixels, other.pixels])
        else:
            assert isinstance(self.pixels, EncodedImages)
            assert isinstance(other.pixels, EncodedImages)
            pixels = self.pixels.concatenate(other.pixels)
        labels = torch.cat([self.labels, other.labels])
        names = {**self.tensors, **other.tensors}
        tensors = {name: _concatenate_padded(name, self, other) for name in names}
        files = None
        if self.files is not None or other.files is not None:
            files = torch.cat([self.get_content_hashes(), other.get_content_hashes()])
        return Images(pixels, labels, other.classes, files, tensors)

    def to_encoded(self, quality: int) -> Images:
        """Return the images compressed at `quality`, from 1 to 100, unless they are encoded."""
        if isinstance(self.pixels, Tensor):
            return replace(self, pixels=EncodedImages.from_pixels(self.pixels, quality))
        return self

    def match_encoding(self, other: Images, quality: int) -> Images:
        """Return the images encoded at `quality` if `other` is encoded, and otherwise decoded.

        Otherwise a network could tell exemplars from new images by their compression artifacts.
        """
        if other.is_encoded:
            return self.to_encoded(quality)
        if isinstance(self.pixels, EncodedImages):
            return replace(self, pixels=self.pixels.decode_all())
        return self


def _concatenate_padded(name: str, first: Images, second: Images) -> Tensor:
    """Concatenate the per-image tensor `name` of `first` and `second`, padded with zeros."""
    tensors_by_offset = [
        (offset, images.tensors[name])
        for offset, images in ((0, first), (len(first), second))
        if name in images.tensors
    ]
    tensors = [tensor for _, tensor in tensors_by_offset]
    if len({(tensor.ndim, tensor.dtype) for tensor in tensors}) > 1:
        forms = " and ".join(f"{tensor.dtype} {tuple(tensor.shape)}" for tensor in tensors)
        raise UserError(
            f"The per-image tensor {name!r} cannot be concatenated from {forms}. "
            "Give it the same dtype and number of axes in every task."
        )
    row_shape = [max(sizes) for sizes in zip(*(x.shape[1:] for x in tensors), strict=True)]
    result = tensors[0].new_zeros(len(first) + len(second), *row_shape)
    for offset, tensor in tensors_by_offset:
        result[offset:][tuple(map(slice, tensor.shape))] = tensor
    return result
