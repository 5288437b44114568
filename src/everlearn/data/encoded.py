"""Images of one size that stay encoded, on disk, until a batch needs them."""

import io
import math
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from everlearn.data.io.codec import RESIZED_PREFIX, TINY_PIXELS, encode_image, restore_image_file
from everlearn.errors import UserError
from everlearn_runtime.decoding.decode import CROP_ATTEMPT_COUNT, Preprocess, decode_image
from everlearn_runtime.decoding.image_file import UnreadableImageError

_MAX_DECODED_BYTES = 2**30


def get_decode_thread_count() -> int:
    """Return PyTorch's thread count or, under torchrun, this rank's share of the cores if larger.

    torchrun sets `OMP_NUM_THREADS=1`, and one thread cannot decode as fast as a GPU trains.
    """
    if "LOCAL_WORLD_SIZE" not in os.environ:
        return torch.get_num_threads()
    has_affinity = hasattr(os, "sched_getaffinity")
    core_count = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    return max(torch.get_num_threads(), core_count // int(os.environ["LOCAL_WORLD_SIZE"]))


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item]
) -> list[Result]:
    """Return `function` of each of `items`, in order. Pillow releases the GIL while it decodes."""
    with ThreadPoolExecutor(get_decode_thread_count()) as pool:
        return list(pool.map(function, items))


def stack_images(images: Iterable[Image.Image | np.ndarray]) -> Tensor:
    """Return `images`, which have one size, as a tensor (N, height, width, 3)."""
    return torch.from_numpy(np.stack([np.asarray(image) for image in images]))


class Spool:
    """An append-only store of encoded images in `file`, or by default in a temporary file."""

    def __init__(self, file: IO[bytes] | None = None) -> None:
        self._file = file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def __reduce__(self) -> tuple[Any, ...]:
        return Spool, (io.BytesIO(self.read(0, -1)),)

    def add(self, content: bytes) -> SpoolEntry:
        """Append `content`, and return its entry."""
        with self._lock:
            start = self._file.seek(0, io.SEEK_END)
            written_count = 0
            while written_count < len(content):
                written_count += self._file.write(content[written_count:])
        return SpoolEntry(self, start, written_count)

    def read(self, start: int, length: int) -> bytes:
        with self._lock:
            self._file.seek(start)
            return self._file.read(length)


class SourceFile(NamedTuple):
    """An image's original file, with the interface of a `Spool` that has one entry."""

    path: Path

    def read(self, start: int, length: int) -> bytes:
        return self.path.read_bytes()


@dataclass(frozen=True)
class _ResizedEntry:
    """A one-entry spool that adds `RESIZED_PREFIX` to `entry`, which exempts it from cropping."""

    entry: SpoolEntry

    def read(self, start: int, length: int) -> bytes:
        return RESIZED_PREFIX + self.entry.read()


def _mark_resized(entry: SpoolEntry) -> SpoolEntry:
    return SpoolEntry(_ResizedEntry(entry), 0, len(RESIZED_PREFIX) + entry.length)


class SpoolEntry(NamedTuple):
    """The byte range of one encoded image."""

    spool: Spool | SourceFile | _ResizedEntry
    start: int
    length: int

    def read(self) -> bytes:
        return self.spool.read(self.start, self.length)


@dataclass(frozen=True, eq=False)
class EncodedImages:
    """A lazily decoded substitute for a uint8 tensor (N, height, width, 3)."""

    entries: Sequence[SpoolEntry]
    size: tuple[int, int]
    # The fields of `Preprocess`, for entries that are original files. Entries that were resized
    # before they were encoded keep the defaults, which leave them unchanged.
    crop: float = 1
    fit: str = "crop"
    interpolation: str = "bicubic"

    @classmethod
    def from_pixels(cls, pixels: Tensor, quality: int) -> Self:
        """Encode the uint8 `pixels` (N, height, width, 3) at `quality`, from 1 to 100."""
        spool = Spool()
        files = map_in_threads(
            lambda x: encode_image(Image.fromarray(x), quality), [*pixels.numpy()]
        )
        return cls([spool.add(file) for file in files], (pixels.shape[1], pixels.shape[2]))

    @classmethod
    def from_packed(
        cls,
        files: Tensor,
        lengths: Tensor,
        size: tuple[int, int],
        crop: float,
        fit: str = "crop",
        interpolation: str = "bicubic",
    ) -> Self:
        """Return the images that `pack_files` and `get_lengths` gave as `files` and `lengths`."""
        spool = Spool(io.BytesIO(files.numpy().data))
        entries = []
        start = 0
        for length in lengths.tolist():
            entries.append(SpoolEntry(spool, start, length))
            start += length
        return cls(entries, size, crop, fit, interpolation)

    def pack_files(self) -> Tensor:
        """Return the concatenated bytes of every image."""
        files = b"".join(entry.read() for entry in self.entries)
        return torch.tensor(np.frombuffer(files, np.uint8))

    def get_lengths(self) -> Tensor:
        """Return the byte count of each image."""
        return torch.tensor([entry.length for entry in self.entries], dtype=torch.long)

    @property
    def preprocess(self) -> Preprocess:
        return Preprocess(self.size, self.crop, self.fit, self.interpolation)

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self.size, 3

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, rows: Tensor | slice) -> EncodedImages:
        if isinstance(rows, slice):
            return replace(self, entries=self.entries[rows])
        rows = rows.nonzero()[:, 0] if rows.dtype == torch.bool else rows
        return replace(self, entries=[self.entries[row] for row in rows.tolist()])

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def to(self, device: torch.device) -> Pixels:
        """Decode small images to `device` if they fit: decoding costs as much as training."""
        if math.prod(self.size) <= TINY_PIXELS and math.prod(self.shape) <= _MAX_DECODED_BYTES:
            return self.decode_all().to(device)
        return self

    def decode_all(self, random_crops: bool = False) -> Tensor:
        """Return every image's pixels. `random_crops` selects ImageNet's random resized crop."""
        if not self.entries:
            return torch.empty(self.shape, dtype=torch.uint8)
        draws = [()] * len(self)
        if random_crops:
            draws = torch.rand(len(self), CROP_ATTEMPT_COUNT, 4).tolist()
        jobs = list(zip(self.entries, draws, strict=True))
        return stack_images(map_in_threads(self._decode_entry, jobs))

    def _decode_entry(self, job: tuple[SpoolEntry, Sequence[Sequence[float]]]) -> np.ndarray:
        entry, draws = job
        source = entry.spool.path if isinstance(entry.spool, SourceFile) else "A stored image"
        try:
            content = entry.read()
            preprocess = self.preprocess
            if content.startswith(RESIZED_PREFIX):
                preprocess = Preprocess(self.size)
            return decode_image(restore_image_file(content), preprocess, draws)
        except (OSError, UnreadableImageError) as error:
            raise UserError(
                f"{source} cannot be read ({error}). Replace it or remove it."
            ) from None

    def concatenate(self, other: EncodedImages) -> EncodedImages:
        """Return these images, then `other`, each of which still decodes to the same pixels."""
        if self.preprocess == other.preprocess:
            return replace(self, entries=[*self.entries, *other.entries])
        if self.preprocess == Preprocess(self.size):
            return replace(other, entries=[*map(_mark_resized, self.entries), *other.entries])
        return replace(self, entries=[*self.entries, *map(_mark_resized, other.entries)])

    def split(self, size: int) -> Iterator[Tensor]:
        """Yield the decoded pixels in batches of `size`."""
        chunk_size = size * max(1, 32 // size)  # enough to use every thread
        for start in range(0, len(self), chunk_size):
            yield from self[start : start + chunk_size].decode_all().split(size)


Pixels = Tensor | EncodedImages


def decode_rows(pixels: Pixels, rows: Tensor, random_crops: bool = False) -> Tensor:
    """Return the `rows` of `pixels` as a tensor. `random_crops` applies to encoded images only."""
    if isinstance(pixels, EncodedImages):
        return pixels[rows].decode_all(random_crops)
    return pixels.index_select(0, rows)
