"""Builders of image files that Pillow cannot write."""

import io
import struct
import zlib

import numpy as np
from PIL import Image, ImageCms

from everlearn_runtime.decoding.decode import Preprocess, read_photo

COLORS = np.array([[[200, 60, 50], [70, 180, 60]], [[50, 60, 200], [120, 120, 120]]], np.uint8)
QUADRANTS = Image.fromarray(COLORS.repeat(32, 0).repeat(32, 1))
SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
D50 = (0.9642, 1, 0.8249)
P3_PRIMARIES = ((0.5151, 0.2412, -0.0011), (0.2920, 0.6922, 0.0419), (0.1571, 0.0666, 0.7841))
BT2020_PRIMARIES = ((0.6735, 0.2790, -0.0019), (0.1657, 0.6753, 0.0300), (0.1250, 0.0456, 0.7969))
ADOBE_PRIMARIES = ((0.6097, 0.3111, 0.0195), (0.2053, 0.6257, 0.0609), (0.1492, 0.0632, 0.7446))


def encode_image(image, image_format, **options):
    file = io.BytesIO()
    image.save(file, image_format, **options)
    return file.getvalue()


def read_pixels(directory, content, size=(64, 64), **options):
    """Return what `read_photo` gives for a file of `content`, whose extension says nothing."""
    path = directory / "image.jpg"
    path.write_bytes(content)
    return np.asarray(read_photo(path, Preprocess(size, **options))).astype(int)


def measure_color_error(pixels):
    """Return the largest difference of 64 x 64 `pixels` from `QUADRANTS`, away from the edges."""
    return np.abs(pixels[16::32, 16::32] - COLORS).max()


def build_png_chunk(chunk_type, data):
    checksum = zlib.crc32(chunk_type + data)
    return struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", checksum)


def insert_png_chunk(content, chunk):
    header_end = 33
    return content[:header_end] + chunk + content[header_end:]


def build_16_bit_color_png(values):
    height, width, channel_count = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, 2 if channel_count == 3 else 6, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = [(b"IHDR", header), (b"IDAT", zlib.compress(rows)), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(build_png_chunk(*chunk) for chunk in chunks)


def build_tiff(values, photometric, deflate=False, extra_entries=()):
    """Return a TIFF file of `values`. An entry is (tag, type, count, inline value)."""
    data = zlib.compress(values.tobytes()) if deflate else values.tobytes()
    tags = {
        256: values.shape[1],
        257: values.shape[0],
        258: 8 * values.itemsize,
        259: 8 if deflate else 1,
        262: photometric,
        273: 8,
        277: 1 if values.ndim == 2 else values.shape[2],
        279: len(data),
        339: "uif".index(values.dtype.kind) + 1,
    }
    entries = sorted([*((tag, 4, 1, value) for tag, value in tags.items()), *extra_entries])
    directory = b"".join(struct.pack("<HHII", *entry) for entry in entries)
    header = b"II*\0" + struct.pack("<I", 8 + len(data))
    return header + data + struct.pack("<H", len(entries)) + directory + bytes(4)


def build_exif(*entries):
    """Return EXIF data with one directory of (tag, type, count, value or offset) entries."""
    directory = b"".join(struct.pack("<HHII", *entry) for entry in entries)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + directory + bytes(4)


def build_icc_profile(primaries=None, gamma=None):
    """Return a display profile: grey without `primaries`, with sRGB's curve without `gamma`."""

    def pack_numbers(numbers):
        return b"".join(struct.pack(">i", round(number * 2**16)) for number in numbers)

    parameters = (gamma, 1, 0, 0, 0) if gamma else (2.4, 1 / 1.055, 0.055 / 1.055, 1 / 12.92, 0.04)
    curve = b"para\0\0\0\0\0\x03\0\0" + pack_numbers(parameters)
    tags = {b"wtpt": b"XYZ \0\0\0\0" + pack_numbers(D50)}
    if primaries:
        for channel, primary in zip((b"r", b"g", b"b"), primaries, strict=True):
            tags[channel + b"XYZ"] = b"XYZ \0\0\0\0" + pack_numbers(primary)
            tags[channel + b"TRC"] = curve
    else:
        tags[b"kTRC"] = curve
    return pack_icc_profile(b"mntr" + (b"RGB " if primaries else b"GRAY") + b"XYZ ", tags)


def build_cmyk_profile():
    """Return a press profile where black ink alone sets the lightness and the others are clear."""
    identity_matrix = struct.pack(">9i", 2**16, 0, 0, 0, 2**16, 0, 0, 0, 2**16)
    lab_grid = bytes([255, 128, 128, 0, 128, 128]) * 8
    curve = bytes(range(256))
    table = b"mft1\0\0\0\0\x04\x03\x02\0" + identity_matrix + 4 * curve + lab_grid + 3 * curve
    return pack_icc_profile(b"prtrCMYKLab ", {b"A2B0": table})


def pack_icc_profile(class_and_color_spaces, tags):
    offset = 132 + 12 * len(tags)
    table = struct.pack(">I", len(tags))
    for signature, data in tags.items():
        table += signature + struct.pack(">II", offset, len(data))
        offset += len(data)
    header = (
        struct.pack(">I", offset)
        + SRGB_PROFILE[4:12]
        + class_and_color_spaces
        + SRGB_PROFILE[24:128]
    )
    return header + table + b"".join(tags.values())


def convert_from_srgb(image, profile):
    converted = ImageCms.profileToProfile(image, io.BytesIO(SRGB_PROFILE), io.BytesIO(profile))
    converted.info.clear()
    return converted
