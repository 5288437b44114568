"""Decoding common image files: orientation, modes, bit depths and limits."""

import struct
import sys
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image

from everlearn_runtime.decoding.decode import Preprocess, read_photo
from everlearn_runtime.decoding.image_file import UnreadableImageError

SQUARE = Preprocess((16, 16))
COLORS = np.array([[[220, 30, 30], [30, 200, 30]], [[30, 30, 220], [120, 120, 120]]], np.uint8)
PHOTO = Image.fromarray(COLORS.repeat(32, 0).repeat(32, 1))


def read_quadrant_colors(path, preprocess=SQUARE):
    return np.asarray(read_photo(path, preprocess)).astype(int)[2::11, 2::11]


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif"])
@pytest.mark.parametrize(
    ("orientation", "stored"),
    [(2, "FLIP_LEFT_RIGHT"), (3, "ROTATE_180"), (6, "ROTATE_90"), (8, "ROTATE_270")],
)
def test_exif_orientation_is_applied(tmp_path, suffix, orientation, stored):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = tmp_path / f"x{suffix}"
    PHOTO.transpose(Image.Transpose[stored]).save(path, exif=exif)
    assert np.abs(read_quadrant_colors(path) - COLORS).max() < 15


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("x.jpg", "CMYK"),
        ("x.tif", "CMYK"),
        ("x.png", "P"),
        ("x.gif", "P"),
        ("x.png", "RGBA"),
        ("x.bmp", "RGB"),
        ("x.JPG", "RGB"),
    ],
)
def test_colors_are_preserved_in_every_mode_and_format(tmp_path, name, mode):
    path = tmp_path / name
    (PHOTO.quantize(4) if mode == "P" else PHOTO.convert(mode)).save(path)
    assert np.abs(read_quadrant_colors(path) - COLORS).max() < 15


@pytest.mark.parametrize(
    ("name", "dtype", "white"),
    [
        ("x.png", np.uint8, 255),
        ("x.png", np.uint16, 65535),
        ("x.tif", np.uint16, 65535),
        ("x.tif", np.float32, 1),
    ],
)
def test_grayscale_of_any_depth_is_rescaled_not_clipped(tmp_path, name, dtype, white):
    gray = np.asarray(PHOTO.convert("L"))
    path = tmp_path / name
    Image.fromarray((gray / 255 * white).astype(dtype)).save(path)
    assert np.abs(read_quadrant_colors(path) - gray[::32, ::32, None]).max() <= 1


def test_transparency_is_composited_on_white(tmp_path):
    Image.new("RGBA", (20, 20), (255, 0, 0, 0)).save(tmp_path / "alpha.png")
    Image.new("LA", (20, 20), (0, 0)).save(tmp_path / "gray.png")
    Image.new("P", (20, 20), 0).save(tmp_path / "palette.png", transparency=0)
    assert all((read_quadrant_colors(path) == 255).all() for path in tmp_path.iterdir())


def test_center_crop_preserves_the_aspect_ratio(tmp_path):
    wide = Image.new("RGB", (256, 128), "white")
    wide.paste(PHOTO, (96, 32))
    path = tmp_path / "x.png"
    wide.save(path)
    assert np.abs(read_quadrant_colors(path, Preprocess((16, 16), 0.5)) - COLORS).max() < 5


def test_a_200_megapixel_photo_is_read(tmp_path):
    path = tmp_path / "x.jpg"
    Image.new("L", (16320, 12240), 90).save(path)
    assert (read_quadrant_colors(path) == 90).all()


def test_a_photo_over_the_limit_is_refused_from_its_header(tmp_path):
    path = tmp_path / "x.png"
    PHOTO.save(path)
    content = bytearray(path.read_bytes())
    content[16:24] = struct.pack(">II", 20000, 20000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    path.write_bytes(content)
    with pytest.raises(UnreadableImageError, match="limit of 256 megapixels"):
        read_photo(path, SQUARE)


@pytest.mark.parametrize(
    ("fraction", "reason"), [(0, "empty"), (0.005, "damaged"), (0.8, "damaged")]
)
@pytest.mark.parametrize("suffix", [".jpg", ".png"])
def test_a_truncated_file_is_reported(tmp_path, suffix, fraction, reason):
    path = tmp_path / f"x{suffix}"
    Image.effect_noise((64, 64), 50).save(path)
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(UnreadableImageError, match=reason):
        read_photo(path, SQUARE)


def test_heic_without_its_extra_names_the_install_command(tmp_path, monkeypatch):
    path = tmp_path / "x.HEIC"
    pillow_heif.from_pillow(PHOTO).save(path)
    assert np.abs(read_quadrant_colors(path) - COLORS).max() < 15
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(UnreadableImageError, match=r"everlearn\[heic\]"):
        read_photo(path, SQUARE)
