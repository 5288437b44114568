"""Identifying an image file by its content, and reading its header."""

import importlib.util
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

import numpy as np

from everlearn_runtime.decoding.private_pillow import (
    Image,
    ImageFile,
    JpegImagePlugin,
    TiffImagePlugin,
    check_pixel_limit,
)

_HEIF_BRANDS = re.compile(rb"....ftyp(hei[cxms]|hev[cxms]|mif1|msf1)", re.DOTALL)
_AVIF_BRANDS = re.compile(rb"avi[fs]")
_UNSUPPORTED_SIGNATURES = {
    rb"\xff\x0a|\0\0\0\x0cJXL ": "a JPEG XL file",
    rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  ": "a JPEG 2000 file",
    rb"%PDF": "a PDF file",
    rb"8BPS": "a Photoshop file",
}
_HEADER_BYTES = 2**16
_DECODER_BYTES_PER_PIXEL = 12
_ORIENTATION_TAG = 0x0112
_NEW_SUBFILE_TYPE_TAG = 254
_XMP_ORIENTATION = re.compile(rb"tiff:Orientation\s*(?:=\s*[\"']|>)\s*([1-8])")
_EXIF_INTEGER_FORMATS = {1: "B", 3: "H", 4: "I", 8: "h", 9: "i"}


class UnreadableImageError(Exception):
    """An image cannot be decoded. The message is the cause, without the name of the file."""


class ImageTooLargeError(UnreadableImageError):
    """An image's header declares more than `max_pixels` pixels."""

    def __init__(self, max_pixels: float) -> None:
        super().__init__(
            f"it is over the limit of {max_pixels / 1e6:g} megapixels; make it smaller"
        )


class _JpegFile(JpegImagePlugin.JpegImageFile):
    def _read_dpi_from_exif(self) -> None:
        """Do not parse EXIF data, which may be malformed, for a resolution that is unused."""


class _TiffFile(TiffImagePlugin.TiffImageFile):
    def _open(self) -> None:
        """Open the first page that is not a reduced-resolution preview."""
        super()._open()
        while self.tag_v2.get(_NEW_SUBFILE_TYPE_TAG) == 1:
            has_sub_images = TiffImagePlugin.SUBIFD in self.tag_v2
            if has_sub_images:
                raise UnreadableImageError("it is a camera raw file; export it as JPEG or TIFF")
            if not self.tag_v2.next:
                break
            self.seek(self.tell() + 1)

    def _setup(self) -> None:
        """Drop the optional tags whose malformed values would stop Pillow."""
        self.tag_v2.pop(TiffImagePlugin.X_RESOLUTION, None)
        if not isinstance(self.info.get("xmp"), bytes):
            self.info.pop("xmp", None)
            self.tag_v2.pop(TiffImagePlugin.XMP, None)
        super()._setup()


class _HeifFile(ImageFile.ImageFile):
    """The primary image of a HEIF file, which libheif turns upright. Never its thumbnail."""

    format = "HEIF"

    def _open(self) -> None:
        if not importlib.util.find_spec("pillow_heif"):
            raise UnreadableImageError(
                "HEIC needs the extra everlearn[heic] or everlearn-runtime[heic]: "
                "pip install pillow-heif"
            )
        import pillow_heif

        container = pillow_heif.open_heif(self.fp)
        self._primary = container[container.primary_index]
        self._size = self._primary.size
        self._mode = self._primary.mode
        self.info["icc_profile"] = self._primary.info.get("icc_profile")
        nclx: Any = self._primary.info.get("nclx_profile")
        if nclx:
            self.info["cicp"] = (nclx["color_primaries"], nclx["transfer_characteristics"])

    def load(self) -> Any:
        if self._im is None:
            data = self._primary.data
            self._size = self._primary.size
            self.load_prepare()
            self.frombytes(data, "raw", self.mode, self._primary.stride)
            del self._primary
        return super().load()


_FACTORY_OVERRIDES = {"JPEG": _JpegFile, "TIFF": _TiffFile}


@contextmanager
def detect_memory_exhaustion(pixel_count: int) -> Iterator[None]:
    """Raise `MemoryError` in place of a decoder's error if its buffers cannot be allocated.

    Several of the C libraries report a failed allocation as broken data.
    """
    try:
        yield
    except (OSError, RuntimeError, ValueError, EOFError) as error:
        if "truncated" not in str(error):
            np.empty(pixel_count * _DECODER_BYTES_PER_PIXEL, np.uint8)
        raise


def open_image(file: IO[bytes]) -> ImageFile.ImageFile:
    """Parse the header of `file`, whatever its extension. No pixels are decoded.

    `info["cicp"]` holds the H.273 codes of the primaries and the transfer function, if any.

    Raises:
        UnreadableImageError: The format is not supported.
        DecompressionBombError: The image is over the pixel limit.
        Exception: The header is damaged; each of Pillow's plugins raises its own types.
    """
    file.seek(0)
    header = file.read(_HEADER_BYTES)
    file.seek(0)
    if header[4:8] == b"ftyp":
        image = _open_iso_media_file(file, header.partition(b"mdat")[0])
    elif header[8:12] == b"WEBP":  # its plugin allocates the pixels while opening
        with detect_memory_exhaustion(_count_webp_pixels(header)):
            image = _find_factory(header)(file, "")
    else:
        image = _find_factory(header)(file, "")
    if image.format == "PNG":
        image.info["cicp"] = _find_cicp(header.partition(b"IDAT")[0], b"\0\0\0\x04cICP", "BB")
    check_pixel_limit(image.size)
    return image


def _find_factory(header: bytes) -> Any:
    if not header:
        raise UnreadableImageError("it is empty")
    for name in ("JPEG", "PNG", "WEBP", "TIFF", "GIF", "BMP", "PPM"):
        factory, accept = Image.OPEN[name]
        if accept and accept(header[:16]):
            return _FACTORY_OVERRIDES.get(name, factory)
    for signature, description in _UNSUPPORTED_SIGNATURES.items():
        if re.match(signature, header):
            raise UnreadableImageError(f"it is {description}, which is not supported; convert it")
    raise UnreadableImageError("it is not a photo, or is damaged")


def _open_iso_media_file(file: IO[bytes], header: bytes) -> ImageFile.ImageFile:
    # libavif reports a size over its own limit as a parse error, so check the `ispe` boxes first.
    for extents in re.findall(rb"\0\0\0\x14ispe\0\0\0\0(.{8})", header, re.DOTALL):
        width, height = struct.unpack(">II", extents)
        check_pixel_limit((width, height))
    if _AVIF_BRANDS.search(header[: int.from_bytes(header[:4])]):
        image = Image.OPEN["AVIF"][0](file, "")
        image.info["cicp"] = _find_cicp(header, b"colrnclx", ">HH")
        image.info.pop("xmp", None)  # only the container's rotation counts, which is in the EXIF
        return image
    if _HEIF_BRANDS.match(header):
        return _HeifFile(file)
    raise UnreadableImageError("it is a video or a camera raw file, not a photo")


def _count_webp_pixels(header: bytes) -> int:
    if header[12:16] == b"VP8X":
        width = 1 + int.from_bytes(header[24:27], "little")
        height = 1 + int.from_bytes(header[27:30], "little")
    elif header[12:16] == b"VP8L":
        bits = int.from_bytes(header[21:25], "little")
        width = 1 + (bits & 0x3FFF)
        height = 1 + (bits >> 14 & 0x3FFF)
    else:
        width = int.from_bytes(header[26:28], "little") & 0x3FFF
        height = int.from_bytes(header[28:30], "little") & 0x3FFF
    check_pixel_limit((width, height))
    return width * height


def _find_cicp(header: bytes, signature: bytes, layout: str) -> tuple[int, ...] | None:
    content = header.partition(signature)[2]
    if len(content) < struct.calcsize(layout):
        return None
    return struct.unpack_from(layout, content)


def get_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation, 1 to 8, that is still to be applied to `image`.

    Only that one entry is parsed, so errors in the others have no effect. XMP is the fallback.
    """
    if image.format == "TIFF":  # Pillow applies it while loading
        return 1
    with suppress(struct.error, ValueError):
        exif = image.info.get("exif")
        if not exif and "Raw profile type exif" in image.info:  # ImageMagick's PNG files
            exif = bytes.fromhex("".join(image.info["Raw profile type exif"].split("\n")[3:]))
        orientation = _find_exif_orientation(exif) if isinstance(exif, bytes) else 0
        if 1 <= orientation <= 8:
            return orientation
    xmp = image.info.get("xmp")
    match = _XMP_ORIENTATION.search(xmp) if isinstance(xmp, bytes) else None
    return int(match[1]) if match else 1


def _find_exif_orientation(exif: bytes) -> int:
    header = re.search(rb"II\*\0|MM\0\*", exif)
    if not header:
        return 0
    data = exif[header.start() :]
    byte_order = "<" if data.startswith(b"II") else ">"
    (directory_offset,) = struct.unpack_from(f"{byte_order}I", data, 4)
    (entry_count,) = struct.unpack_from(f"{byte_order}H", data, directory_offset)
    for index in range(entry_count):
        offset = directory_offset + 2 + 12 * index
        tag, field_type = struct.unpack_from(f"{byte_order}HH", data, offset)
        if tag == _ORIENTATION_TAG and field_type in _EXIF_INTEGER_FORMATS:
            layout = byte_order + _EXIF_INTEGER_FORMATS[field_type]
            return struct.unpack_from(layout, data, offset + 8)[0]
    return 0
