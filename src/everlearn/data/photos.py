"""Deduplicating and decoding labeled photos."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

import torch
from PIL import Image

from everlearn.callbacks import Progress
from everlearn.data.class_names import index_class_names
from everlearn.data.encoded import EncodedImages, Spool, get_decode_thread_count, map_in_threads
from everlearn.data.images import Images, digest_to_integer
from everlearn.data.io.codec import encode_image
from everlearn.data.listing.directories import Listing, SkippedFile
from everlearn_runtime.decoding.decode import Preprocess, read_photo
from everlearn_runtime.decoding.image_file import UnreadableImageError
from everlearn_runtime.files import summarize_skipped as summarize_skipped
from everlearn_runtime.files import warn_skipped as warn_skipped

_MIN_CHUNK_SIZE = 40


@dataclass(frozen=True, eq=False)
class Photo:
    """A labeled image file."""

    path: Path
    name: str  # of its class
    content_hash: int  # of the file's bytes, so that a renamed copy has the same


def _map_in_chunks[Result](
    function: Callable[[Path], Result], paths: Sequence[Path], stage: str, progress: Progress
) -> Iterator[list[Result]]:
    size = max(_MIN_CHUNK_SIZE, 4 * get_decode_thread_count())
    for start in range(0, len(paths), size):
        yield map_in_threads(function, paths[start : start + size])
        progress.stage_advanced(stage, min(start + size, len(paths)), len(paths))


def _hash_file(path: Path) -> int | SkippedFile:
    try:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").digest()
            return digest_to_integer(digest) if file.tell() else SkippedFile(path, "it is empty")
    except OSError as error:
        return SkippedFile(path, str(error.strerror))


def deduplicate_photos(
    listing: Listing, progress: Progress
) -> tuple[list[Photo], list[SkippedFile]]:
    """Return the distinct photos of `listing`, and the skipped files.

    Copies of one file that have different labels are all skipped.
    """
    copies: dict[int, list[Photo]] = defaultdict(list)
    skipped = list(listing.skipped)
    chunks = _map_in_chunks(
        _hash_file, [path for path, _ in listing.photos], "find copies", progress
    )
    for (path, name), result in zip(listing.photos, chain.from_iterable(chunks), strict=True):
        if isinstance(result, SkippedFile):
            skipped.append(result)
        else:
            copies[result].append(Photo(path, name, result))

    photos = []
    for first, *others in copies.values():
        conflicting = next((photo for photo in others if photo.name != first.name), None)
        if conflicting:
            for photo in (first, *others):
                other = conflicting if photo.name == first.name else first
                reason = f"conflict: it is {photo.name!r}, but also {other.name!r} as {other.path}"
                skipped.append(SkippedFile(photo.path, reason))
        else:
            photos.append(first)
            skipped += [
                SkippedFile(photo.path, f"it is a copy: {first.path} is the same")
                for photo in others
            ]
    return photos, skipped


def read_in_chunks[Result](
    paths: Sequence[Path],
    preprocess: Preprocess,
    convert: Callable[[Image.Image], Result],
    stage: str,
    progress: Progress,
) -> Iterator[list[Result | SkippedFile]]:
    """Yield, in chunks, the result for each of `paths`, or a `SkippedFile` if it is unreadable.

    Args:
        paths: The image files.
        preprocess: How to resize them.
        convert: Converts a decoded image to its result, in a worker thread.
        stage: The stage name that `progress` receives.
        progress: Is notified after each chunk.
    """

    def read_file(path: Path) -> Result | SkippedFile:
        try:
            photo = read_photo(path, preprocess)
        except UnreadableImageError as error:
            return SkippedFile(path, str(error))
        return convert(photo)

    return _map_in_chunks(read_file, paths, stage, progress)


def load_photos(
    photos: Sequence[Photo], preprocess: Preprocess, quality: int, progress: Progress
) -> tuple[Images, list[SkippedFile]]:
    """Return the readable `photos`, encoded in a temporary file, and the unreadable ones.

    Args:
        photos: The files. Each is decoded once.
        preprocess: How to resize them.
        quality: The quality at which they are encoded, as for `encode_image`.
        progress: Is notified after each chunk.
    """
    spool = Spool()
    entries = []
    loaded_photos = []
    skipped = []
    paths = [photo.path for photo in photos]
    encode = partial(encode_image, quality=quality)
    chunks = read_in_chunks(paths, preprocess, encode, "read", progress)
    for photo, result in zip(photos, chain.from_iterable(chunks), strict=True):
        if isinstance(result, SkippedFile):
            skipped.append(result)
        else:
            entries.append(spool.add(result))
            loaded_photos.append(photo)
    class_indices, classes = index_class_names([photo.name for photo in loaded_photos])
    labels = torch.tensor(class_indices, dtype=torch.long)
    hashes = torch.tensor([photo.content_hash for photo in loaded_photos], dtype=torch.long)
    return Images(EncodedImages(entries, preprocess.size), labels, classes, hashes), skipped
