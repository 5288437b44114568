"""Rewriting a file whose pixel data is complete but whose metadata or end marker is not."""

import io
import re
import zlib
from collections.abc import Iterator

from everlearn_runtime.decoding.image_file import open_image

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_CRITICAL_CHUNKS = {b"IHDR", b"PLTE", b"IDAT"}
_PNG_DISPLAY_CHUNKS = {b"tRNS", b"eXIf", b"cICP"}
_JPEG_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
_START_OF_IMAGE = b"\xff\xd8"
_END_OF_IMAGE = b"\xff\xd9"
_START_OF_SCAN = 0xDA
_PHOTOSHOP_SEGMENT = 0xED
_ADOBE_SEGMENT = 0xEE
_APPLICATION_SEGMENTS = range(0xE0, 0xF0)
_COEFFICIENT_COUNT = 64
_READ_AHEAD_BYTES = 8  # libjpeg fills a 64-bit buffer before it decodes the last block


def generate_repairs(content: bytes) -> Iterator[bytes]:
    """Yield rewritten copies of the file `content`, the least changed first.

    No repair supplies pixel data, so a truncated file still fails to decode.
    """
    if content.startswith(_START_OF_IMAGE):
        yield from _repair_jpeg(content)
    elif content.startswith(_PNG_SIGNATURE):
        yield _filter_png_chunks(content, _PNG_DISPLAY_CHUNKS | {b"iCCP"})
        yield _filter_png_chunks(content, _PNG_DISPLAY_CHUNKS)
    elif content[4:8] == b"ftyp":
        # AVIF and HEIF decoders skip an item of an unknown type.
        yield re.sub(rb"(?s)(infe\x02.{5}\0\0)Exif", rb"\1skip", content, count=1)


def _filter_png_chunks(content: bytes, optional_types: set[bytes]) -> bytes:
    """Keep the critical chunks, and those of `optional_types` whose checksum is correct."""
    chunks = [_PNG_SIGNATURE]
    position = len(_PNG_SIGNATURE)
    while content[position + 4 : position + 8].isalpha():
        length = int.from_bytes(content[position : position + 4])
        chunk = content[position : position + length + 12]
        chunk_type = chunk[4:8]
        is_intact = zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:])
        if chunk_type in _PNG_CRITICAL_CHUNKS or (chunk_type in optional_types and is_intact):
            chunks.append(chunk)
        position += len(chunk)
    return b"".join(chunks)


def _repair_jpeg(content: bytes) -> Iterator[bytes]:
    """Drop unparsable metadata segments and all that follows the last scan."""
    parts = [_START_OF_IMAGE]
    position = len(_START_OF_IMAGE)
    scan_count = 0
    pending: dict[int, set[int]] = {}  # by component, the coefficients that lack their last bit
    while not scan_count or any(pending.values()):
        match = _JPEG_MARKER.search(content, position)
        if not match or match[0] == _END_OF_IMAGE:
            return
        marker = match[0][1]
        position = match.end() + int.from_bytes(content[match.end() : match.end() + 2])
        payload = content[match.end() + 2 : position]
        if marker in (0xC0, 0xC1, 0xC2):  # start of frame
            pending = {component: set(range(_COEFFICIENT_COUNT)) for component in payload[6::3]}
        elif marker == _START_OF_SCAN:
            scan_count += 1
            first, last, bit_positions = payload[-3:]
            if bit_positions & 0x0F == 0:
                for component in payload[1:-3:2]:
                    pending[component] -= set(range(first, last + 1))
            next_marker = _JPEG_MARKER.search(content, position)
            position = next_marker.start() if next_marker else len(content)
        if not _is_unparsable_metadata(marker, payload):
            parts.append(content[match.start() : position])

    scans = b"".join(parts)
    if scan_count == 1:
        # With an end marker, libjpeg would fill the rest of a truncated scan with grey.
        yield scans + bytes(_READ_AHEAD_BYTES)
    elif _is_last_scan_complete(scans):
        yield scans + _END_OF_IMAGE


def _is_unparsable_metadata(marker: int, payload: bytes) -> bool:
    minimum_length = 12 if marker == _ADOBE_SEGMENT else 14
    is_short = marker in _APPLICATION_SEGMENTS and len(payload) < minimum_length
    return is_short or marker == _PHOTOSHOP_SEGMENT


def _is_last_scan_complete(scans: bytes) -> bool:
    """Return whether data appended to `scans` leaves the decoded pixels unchanged."""
    checksums = set()
    for padding in (b"", bytes(range(255))):
        image = open_image(io.BytesIO(scans + padding + _END_OF_IMAGE))
        checksums.add(zlib.crc32(image.tobytes()))
    return len(checksums) == 1
