"""Decoding an image file to a network's input pixels."""

import io
import math
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import PIL.Image

from everlearn_runtime.decoding.bit_depth import load_as_8_bit, scale_gray_to_8_bit
from everlearn_runtime.decoding.color import BACKGROUND, convert_to_srgb, flatten_image
from everlearn_runtime.decoding.image_file import (
    ImageTooLargeError,
    UnreadableImageError,
    detect_memory_exhaustion,
    get_orientation,
    open_image,
)
from everlearn_runtime.decoding.private_pillow import (
    MAX_PIXELS,
    Image,
    ImageOps,
    to_private_image,
    to_public_image,
)
from everlearn_runtime.decoding.repair import generate_repairs
from everlearn_runtime.errors import UserError

IMAGE_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".avif"}
IMAGE_SUFFIXES |= {".heic", ".heif", ".hif", ".bmp", ".gif", ".tif", ".tiff"}
IMAGE_SUFFIXES |= {".ppm", ".pgm", ".pbm", ".pnm"}
CROP_ATTEMPT_COUNT = 10
_FIT_DESCRIPTIONS = {
    "crop": "crop that centrally to the shape of the input, and resize it to `height` by `width`.",
    "pad": "resize that to fit inside `height` by `width`, and centre it on `background`.",
    "squash": "and resize that to `height` by `width`, whatever its aspect ratio.",
}
FIT_MODES = tuple(_FIT_DESCRIPTIONS)
INTERPOLATIONS = tuple(resampling.name.lower() for resampling in Image.Resampling)
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_MEMORY_MESSAGE = re.compile("out of memory|memory allocation", re.IGNORECASE)
_PIXEL_FORMAT_MESSAGE = re.compile("unknown pixel mode|cannot handle|unsupported", re.IGNORECASE)
_HUGE_PIXELS = 64_000_000
_huge_image_lock = threading.Lock()

ImageSource = Path | IO[bytes]


@dataclass(frozen=True)
class Preprocess:
    """How an upright RGB image is resized to a network's input.

    Attributes:
        size: The input's height and width.
        crop: The central fraction of each side that is kept, before `fit` applies.
        fit: How another aspect ratio is handled: one of `FIT_MODES`.
        interpolation: The resampling filter: one of `INTERPOLATIONS`.
    """

    size: tuple[int, int]
    crop: float = 1
    fit: str = "crop"
    interpolation: str = "bicubic"

    def __post_init__(self) -> None:
        for name, choices in (("fit", FIT_MODES), ("interpolation", INTERPOLATIONS)):
            value = getattr(self, name)
            if value not in choices:
                raise UserError(f"{name}={value!r} is unknown. Use one of {', '.join(choices)}.")

    def to_dict(self) -> dict[str, Any]:
        """Return the `preprocess` metadata of an exported model."""
        height, width = self.size
        return {
            "height": height,
            "width": width,
            "crop": self.crop,
            "fit": self.fit,
            "interpolation": self.interpolation,
            "background": BACKGROUND,
            "steps": "Turn upright, convert to sRGB, keep the central `crop` of each side, "
            + _FIT_DESCRIPTIONS[self.fit],
        }


def decode_image(
    source: ImageSource, preprocess: Preprocess | None, draws: Sequence[Sequence[float]] = ()
) -> np.ndarray:
    """Return the upright sRGB pixels of `source`, as uint8 of shape (height, width, 3).

    Args:
        source: A path, or a seekable binary file.
        preprocess: How to resize the image. None keeps its own size.
        draws: Random numbers that select a crop instead of the central one, four per attempt.

    Raises:
        UnreadableImageError: The message gives the cause.
    """
    return np.asarray(_decode_image(source, preprocess, draws))


def read_photo(path: Path, preprocess: Preprocess) -> PIL.Image.Image:
    """Return what `decode_image` gives for `path`, as a Pillow image."""
    return to_public_image(_decode_image(path, preprocess, ()))


def convert_image(image: PIL.Image.Image, preprocess: Preprocess | None) -> np.ndarray:
    """Return what `decode_image` gives for a lossless file of `image` and its metadata."""
    with translate_decoder_errors():
        if not image.width * image.height:
            raise UnreadableImageError("it is empty")
        private_image = to_private_image(image)
        upright_image = _make_upright(scale_gray_to_8_bit(private_image), private_image)
        if preprocess:
            upright_image = _resize_image(upright_image, preprocess, ())
        return np.asarray(_finish_image(upright_image, private_image, preprocess))


def resize_pixels(pixels: np.ndarray, preprocess: Preprocess) -> np.ndarray:
    """Return uint8 RGB `pixels` (height, width, 3), resized as `decode_image` resizes a file."""
    return np.asarray(
        _pad_image(_resize_image(Image.fromarray(pixels), preprocess, ()), preprocess)
    )


def read_upright_size(source: ImageSource) -> tuple[int, int]:
    """Return the upright height and width of `source`, from its header.

    Raises:
        UnreadableImageError: The header cannot be read.
    """

    def read_size(file: IO[bytes]) -> tuple[int, int]:
        image = open_image(file)
        return image.size if get_orientation(image) > 4 else (image.height, image.width)

    return _read_with_repairs(source, read_size)


def _read_with_repairs[Result](source: ImageSource, read: Callable[[IO[bytes]], Result]) -> Result:
    """Return `read` of `source`, or else of the first repaired copy for which it succeeds."""
    with (
        translate_decoder_errors(),
        source.open("rb") if isinstance(source, Path) else nullcontext(source) as file,
    ):
        try:
            return read(file)
        except UnreadableImageError, MemoryError, Image.DecompressionBombError:
            raise
        except Exception:  # each of Pillow's decoders fails in its own way
            file.seek(0)
            for content in generate_repairs(file.read()):
                with suppress(OSError, SyntaxError, ValueError):
                    return read(io.BytesIO(content))
            raise


@contextmanager
def translate_decoder_errors() -> Iterator[None]:
    """Raise `UnreadableImageError` with the cause, in place of any other exception."""
    try:
        yield
    except Image.DecompressionBombError:
        raise ImageTooLargeError(MAX_PIXELS) from None
    except Exception as error:
        raise UnreadableImageError(_describe_error(error)) from None


def _describe_error(error: Exception) -> str:
    message = " ".join(str(error).split())
    if isinstance(error, UnreadableImageError):
        return message
    if isinstance(error, MemoryError) or _MEMORY_MESSAGE.search(message):
        return "there is too little memory to decode it; free some, or make it smaller"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    if _PIXEL_FORMAT_MESSAGE.match(message):
        return f"its encoding is not supported ({message}); convert it"
    return f"it is damaged ({message})"


def _decode_image(
    source: ImageSource, preprocess: Preprocess | None, draws: Sequence[Sequence[float]]
) -> Image.Image:
    def read_pixels(file: IO[bytes]) -> Image.Image:
        image = open_image(file)
        pixel_count = image.width * image.height
        if preprocess and not draws:
            min_side = math.ceil(max(preprocess.size) / preprocess.crop)
            image.draft(None, (min_side, min_side))  # a large JPEG decodes straight to an eighth
        with (
            _huge_image_lock if image.width * image.height > _HUGE_PIXELS else nullcontext(),
            detect_memory_exhaustion(pixel_count),
        ):
            upright_image = _make_upright(load_as_8_bit(image, file), image)
            if preprocess:
                upright_image = _resize_image(upright_image, preprocess, draws)
        return _finish_image(upright_image, image, preprocess)

    return _read_with_repairs(source, read_pixels)


def _make_upright(image: Image.Image, original: Image.Image) -> Image.Image:
    """Return the 8-bit `image` flattened, and transposed as the metadata of `original` says."""
    flattened = flatten_image(image)
    transpose = _TRANSPOSE_BY_ORIENTATION.get(get_orientation(original))
    return flattened if transpose is None else flattened.transpose(transpose)


def _finish_image(
    image: Image.Image, original: Image.Image, preprocess: Preprocess | None
) -> Image.Image:
    """Return the resized `image` padded, and in sRGB given the metadata of `original`."""
    # After resizing, a colour profile costs the same for every image.
    srgb_image = convert_to_srgb(image, original.info)
    return _pad_image(srgb_image, preprocess) if preprocess else srgb_image


def _resize_image(
    image: Image.Image, preprocess: Preprocess, draws: Sequence[Sequence[float]]
) -> Image.Image:
    """Return `image` at the input's size or, for `fit="pad"`, at the largest size inside it."""
    size = preprocess.size[::-1]
    random_box = _choose_random_box(image.size, draws)
    if random_box:
        return image.resize(size, Image.Resampling.BILINEAR, random_box)
    resampling = Image.Resampling[preprocess.interpolation.upper()]
    margin = (1 - preprocess.crop) / 2
    if preprocess.fit == "crop":
        return ImageOps.fit(image, size, resampling, margin)
    width, height = image.size
    if preprocess.fit == "pad":
        scale = min(size[0] / width, size[1] / height)
        size = (max(1, round(width * scale)), max(1, round(height * scale)))
    box = (margin * width, margin * height, (1 - margin) * width, (1 - margin) * height)
    return image.resize(size, resampling, box)


def _pad_image(image: Image.Image, preprocess: Preprocess) -> Image.Image:
    size = preprocess.size[::-1]
    return image if image.size == size else ImageOps.pad(image, size, color=BACKGROUND)


def _choose_random_box(
    size: tuple[int, int], draws: Sequence[Sequence[float]]
) -> tuple[float, float, float, float] | None:
    """Return the first box that fits, of 8% to 100% of the area and an aspect of 3:4 to 4:3.

    Args:
        size: The image's width and height.
        draws: For each attempt, four numbers in 0..1: area, aspect ratio, left and top.
    """
    for area, aspect, x_fraction, y_fraction in draws:
        side = math.sqrt((0.08 + 0.92 * area) * math.prod(size))
        stretch = (4 / 3) ** (aspect - 0.5)
        width = side * stretch
        height = side / stretch
        if width <= size[0] and height <= size[1]:
            left = x_fraction * (size[0] - width)
            top = y_fraction * (size[1] - height)
            return left, top, min(left + width, size[0]), min(top + height, size[1])
    return None
