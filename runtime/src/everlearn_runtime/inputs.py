"""The images that `predict` accepts: paths, bytes, file objects, PIL images and arrays."""

import io
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import PIL.Image
import PIL.ImageFile

from everlearn_runtime.decoding.arrays import convert_array_to_image
from everlearn_runtime.decoding.decode import (
    Preprocess,
    convert_image,
    decode_image,
    translate_decoder_errors,
)
from everlearn_runtime.decoding.image_file import UnreadableImageError
from everlearn_runtime.errors import UserError
from everlearn_runtime.files import (
    PathLike,
    find_image_files,
    resolve_existing_path,
    warn_skipped,
)

type ImageInput = (
    PathLike | bytes | bytearray | memoryview | IO[bytes] | PIL.Image.Image | np.ndarray
)
type LoadedSource = Path | bytes | PIL.Image.Image | np.ndarray
type ProgressCallback = Callable[[int, int], None]

_MIN_CHUNK_SIZE = 40
# Pillow reads these lazily. Their files decode faster, or with more metadata, than their pixels.
_LAZY_FORMATS = ("JPEG", "MPO", "PNG", "TIFF")


class NamedImage(NamedTuple):
    """One image, and the `path` of its result."""

    name: str
    source: LoadedSource | IO[bytes]


def list_images(images: ImageInput | Iterable[ImageInput]) -> list[NamedImage]:
    """Return each image in `images`, and the image files under each directory in it.

    A four-dimensional array is a batch. An image without a file name is named "<image INDEX>".

    Raises:
        UserError: If there is no image, or an item has an unsupported type.
    """
    is_collection = isinstance(images, Iterable) and not _is_image_input(images)
    items: Any = images if is_collection and not isinstance(images, Mapping) else [images]
    named_images: list[NamedImage] = []
    for item in items:
        for source in _expand_input(item):
            name = _get_file_name(source) or f"<image {len(named_images)}>"
            named_images.append(NamedImage(name, source))
    remedy = "Give photo files, or directories that contain some."
    if not named_images:
        raise UserError(f"The given paths contain no photos. {remedy}")
    if all(isinstance(source, Path) and not source.exists() for _, source in named_images):
        raise UserError(f"{named_images[0].name} does not exist. {remedy}")
    return named_images


def _is_image_input(value: object) -> bool:
    types = (str, os.PathLike, bytes, bytearray, memoryview, PIL.Image.Image)
    return isinstance(value, types) or hasattr(value, "read") or hasattr(value, "__array__")


def _expand_input(item: Any) -> Iterator[LoadedSource | IO[bytes]]:
    if not _is_image_input(item):
        raise UserError(
            f"An image has the type {type(item).__name__}. Give a path, bytes, a binary file "
            "object, a PIL image or an array."
        )
    if isinstance(item, str | os.PathLike):
        path = resolve_existing_path(item)
        if path.is_dir():
            paths, skipped = find_image_files(path)
            warn_skipped(skipped)
            yield from paths
        else:
            yield path
    elif isinstance(item, bytes | bytearray | memoryview):
        yield bytes(item)
    elif isinstance(item, PIL.Image.Image):
        yield item
    elif isinstance(item, io.TextIOBase):
        raise UserError('A file object is in text mode. Open it with the mode "rb".')
    elif hasattr(item, "read"):
        yield _make_seekable(item)
    else:
        array = np.asarray(item)
        yield from array if array.ndim == 4 else [array]


def _make_seekable(file: IO[bytes]) -> IO[bytes]:
    """Return `file`, or a copy of a stream, which could be read only once."""
    if getattr(file, "closed", False) or (hasattr(file, "seekable") and file.seekable()):
        return file
    return io.BytesIO(file.read())


def _get_file_name(source: object) -> str | None:
    if isinstance(source, Path):
        return str(source)
    name = getattr(source, "filename", None) or getattr(source, "name", None)
    return os.fspath(name) if isinstance(name, str | Path) else None


def _load_source(source: LoadedSource | IO[bytes]) -> LoadedSource:
    """Return `source` without its open file, if it has one, so that any thread may decode it.

    Raises:
        UnreadableImageError: The message gives the cause.
    """
    if isinstance(source, PIL.ImageFile.ImageFile):
        if source.tile and source.fp is None:
            raise UnreadableImageError("its file was closed before its pixels were loaded")
        if source.tile and source.fp and source.format in _LAZY_FORMATS and source.tell() == 0:
            return _read_whole_file(source.fp)
        with translate_decoder_errors():
            source.load()
    if isinstance(source, Path | bytes | PIL.Image.Image | np.ndarray):
        return source
    return _read_whole_file(source)


def _read_whole_file(file: IO[bytes]) -> bytes:
    """Read `file` from its start, as Pillow does, and restore its position."""
    if getattr(file, "closed", False):
        raise UnreadableImageError("its file object is closed")
    with translate_decoder_errors():
        position = file.tell()
        file.seek(0)
        content = file.read()
        file.seek(position)
    return content


def decode_named_image(image: NamedImage, preprocess: Preprocess) -> np.ndarray:
    """Return the input pixels of `image`, as uint8 of shape (height, width, 3).

    Raises:
        UnreadableImageError: The message gives the cause.
    """
    return _decode_source(_load_source(image.source), preprocess)


def _decode_source(source: LoadedSource, preprocess: Preprocess) -> np.ndarray:
    if isinstance(source, np.ndarray):
        source = convert_array_to_image(source)
    if isinstance(source, PIL.Image.Image):
        return convert_image(source, preprocess)
    return decode_image(io.BytesIO(source) if isinstance(source, bytes) else source, preprocess)


def decode_in_chunks(
    images: Sequence[NamedImage],
    preprocess: Preprocess,
    thread_count: int,
    on_progress: ProgressCallback | None = None,
) -> Iterator[list[np.ndarray | str]]:
    """Yield, in chunks, the pixels of each of `images`, or the reason why it is unreadable.

    Args:
        images: What `list_images` returned.
        preprocess: How to resize them.
        thread_count: The number of decoding threads.
        on_progress: Receives the number of finished images and their total, after each chunk.
    """
    chunk_size = max(_MIN_CHUNK_SIZE, 4 * thread_count)
    for start in range(0, len(images), chunk_size):
        chunk = images[start : start + chunk_size]
        yield _decode_chunk(chunk, preprocess, thread_count)
        if on_progress:
            on_progress(start + len(chunk), len(images))


def _decode_chunk(
    images: Sequence[NamedImage], preprocess: Preprocess, thread_count: int
) -> list[np.ndarray | str]:
    jobs: list[Future[np.ndarray] | str] = []
    with ThreadPoolExecutor(thread_count) as pool:
        for image in images:
            try:
                # File objects are read in this thread: the members of an archive share a handle.
                jobs.append(pool.submit(_decode_source, _load_source(image.source), preprocess))
            except UnreadableImageError as error:
                jobs.append(str(error))
    return [job if isinstance(job, str) else _get_pixels_or_reason(job) for job in jobs]


def _get_pixels_or_reason(job: Future[np.ndarray]) -> np.ndarray | str:
    try:
        return job.result()
    except UnreadableImageError as error:
        return str(error)
