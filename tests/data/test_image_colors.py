"""Colour profiles, bit depths and transparency."""

import io

import numpy as np
import pillow_heif
import pytest
from image_files import (
    ADOBE_PRIMARIES,
    BT2020_PRIMARIES,
    P3_PRIMARIES,
    QUADRANTS,
    SRGB_PROFILE,
    build_16_bit_color_png,
    build_cmyk_profile,
    build_exif,
    build_icc_profile,
    build_png_chunk,
    build_tiff,
    convert_from_srgb,
    encode_image,
    insert_png_chunk,
    measure_color_error,
    read_pixels,
)
from PIL import Image

from everlearn_runtime.decoding.image_file import UnreadableImageError

P3_PROFILE = build_icc_profile(P3_PRIMARIES)
P3_IMAGE = convert_from_srgb(QUADRANTS, P3_PROFILE)
RAMP = np.linspace(0, 1, 64 * 64).reshape(64, 64)


def encode_heic(image, **options):
    file = io.BytesIO()
    pillow_heif.from_pillow(image).save(file, quality=95, **options)
    return file.getvalue()


def encode_cicp_png(image, primaries, transfer):
    chunk = build_png_chunk(b"cICP", bytes([primaries, transfer, 0, 1]))
    return insert_png_chunk(encode_image(image, "PNG"), chunk)


def measure_ramp_error(pixels):
    return np.percentile(np.abs(pixels[..., 0] - 255 * RAMP), 99)


@pytest.mark.parametrize(
    ("image_format", "mode"),
    [
        *((name, "RGB") for name in ("JPEG", "PNG", "WEBP", "TIFF", "AVIF")),
        ("PNG", "RGBA"),
        ("PNG", "P"),
    ],
)
def test_icc_profile_is_applied(tmp_path, image_format, mode):
    image = P3_IMAGE.quantize(4) if mode == "P" else P3_IMAGE.convert(mode)
    content = encode_image(image, image_format, icc_profile=P3_PROFILE)
    assert measure_color_error(np.asarray(P3_IMAGE).astype(int)) > 20
    assert measure_color_error(read_pixels(tmp_path, content)) <= 6


@pytest.mark.parametrize(
    "options",
    [{"icc_profile": P3_PROFILE}, {"color_primaries": 12, "transfer_characteristics": 13}],
    ids=["icc", "nclx"],
)
def test_heic_color_space_is_applied(tmp_path, options):
    assert measure_color_error(read_pixels(tmp_path, encode_heic(P3_IMAGE, **options))) <= 6


def test_avif_nclx_primaries_are_applied(tmp_path):
    content = encode_image(P3_IMAGE, "AVIF").replace(b"nclx\0\x01", b"nclx\0\x0c")
    assert measure_color_error(read_pixels(tmp_path, content)) <= 6


@pytest.mark.parametrize(("code", "primaries"), [(12, P3_PRIMARIES), (9, BT2020_PRIMARIES)])
def test_png_cicp_primaries_are_applied(tmp_path, code, primaries):
    image = convert_from_srgb(QUADRANTS, build_icc_profile(primaries))
    assert measure_color_error(read_pixels(tmp_path, encode_cicp_png(image, code, 13))) <= 3


# ITU-R BT.2408 puts an 18% grey card, which is 118 in sRGB, at 38% signal in both PQ and HLG.
@pytest.mark.parametrize(("transfer", "reference_white"), [(16, 0.58), (18, 0.75)])
def test_hdr_transfer_is_mapped_to_standard_range(tmp_path, transfer, reference_white):
    signal = np.array([[0, 0.38, reference_white, 1]])
    image = Image.fromarray((255 * signal).round().astype(np.uint8)).convert("RGB")
    levels = read_pixels(tmp_path, encode_cicp_png(image, 9, transfer), (1, 4))[0, :, 1]
    assert levels.tolist() == [0, pytest.approx(108, abs=12), pytest.approx(248, abs=5), 255]


def test_camera_adobe_rgb_without_a_profile_is_applied(tmp_path):
    image = convert_from_srgb(QUADRANTS, build_icc_profile(ADOBE_PRIMARIES, 2.2))
    exif = build_exif((1, 2, 4, int.from_bytes(b"R03\0", "little")))
    assert measure_color_error(read_pixels(tmp_path, encode_image(image, "JPEG", exif=exif))) <= 4


@pytest.mark.parametrize("mode", ["L", "LA"])
def test_grey_profile_is_applied(tmp_path, mode):
    image = Image.new("L", (64, 64), 55).convert(mode)
    content = encode_image(image, "PNG", icc_profile=build_icc_profile(gamma=1))
    assert np.abs(read_pixels(tmp_path, content) - 128).max() <= 1


@pytest.mark.parametrize(
    "profile",
    [SRGB_PROFILE, b"not a profile", P3_PROFILE[:150], build_icc_profile(gamma=1)],
    ids=["srgb", "garbage", "truncated", "grey"],
)
def test_srgb_or_invalid_profile_changes_no_pixel(tmp_path, profile):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8))
    assert (read_pixels(tmp_path, encode_image(image, "PNG", icc_profile=profile)) == image).all()


@pytest.mark.parametrize("image_format", ["JPEG", "TIFF"])
def test_cmyk_profile_is_applied(tmp_path, image_format):
    image = Image.new("CMYK", (128, 128), (255, 0, 0, 128))
    content = encode_image(image, image_format, icc_profile=build_cmyk_profile())
    assert np.abs(read_pixels(tmp_path, content) - 119).max() <= 6  # lightness 50, without cyan


def test_lab_tiff_is_converted(tmp_path):
    content = encode_image(QUADRANTS.convert("LAB"), "TIFF")
    assert measure_color_error(read_pixels(tmp_path, content)) <= 8


@pytest.mark.parametrize("image_format", ["PNG", "TIFF", "PPM"])
@pytest.mark.parametrize("bit_count", [8, 10, 12, 14, 16])
def test_fewer_bits_in_a_16_bit_file_are_scaled(tmp_path, image_format, bit_count):
    values = (RAMP * (2**bit_count - 1)).round().astype(np.uint16)
    values[5, 5] = 65535  # a hot pixel
    content = encode_image(Image.fromarray(values), image_format)
    assert measure_ramp_error(read_pixels(tmp_path, content)) <= 1


@pytest.mark.parametrize("bit_count", [12, 16])
@pytest.mark.parametrize("layout", ["png", "png_alpha", "tiff", "tiff_deflate"])
def test_16_bit_color_is_scaled(tmp_path, layout, bit_count):
    values = (np.dstack([RAMP] * 3) * (2**bit_count - 1)).astype(np.uint16)
    if layout == "png_alpha":
        values = np.dstack([values, np.full((64, 64), 65535, np.uint16)])
    if layout.startswith("png"):
        content = build_16_bit_color_png(values)
    else:
        content = build_tiff(values, 2, deflate=layout == "tiff_deflate")
    assert measure_ramp_error(read_pixels(tmp_path, content)) <= 1.1


def test_dark_16_bit_image_that_was_scaled_from_8_bits_stays_dark(tmp_path):
    levels = (RAMP * 12).astype(np.uint16)
    content = encode_image(Image.fromarray(levels * 257), "PNG")
    assert (read_pixels(tmp_path, content)[..., 0] == levels).all()


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [
        (np.int32, 0, 255),
        (np.int32, 0, 2**31 - 1),
        (np.uint32, 0, 2**32 - 1),
        (np.int16, -1024, 3071),
        (np.uint16, 29_000, 30_000),
        (np.float32, 0, 1),
        (np.float32, 0, 255),
        (np.float32, 0, 8),
        (np.float32, -1, 1),
        (np.float32, 0, 0.001),
    ],
)
def test_tiff_value_range_is_inferred(tmp_path, dtype, low, high):
    content = build_tiff((low + (high - low) * RAMP).astype(dtype), 1)
    assert measure_ramp_error(read_pixels(tmp_path, content)) <= 1.5


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("outlier", [1e6, 3e38, -9999, np.nan, np.inf])
def test_float_outlier_does_not_set_the_range(tmp_path, outlier):
    values = RAMP.astype(np.float32)
    values[5, 5] = outlier
    assert measure_ramp_error(read_pixels(tmp_path, build_tiff(values, 1))) <= 1


def test_image_without_finite_values_is_reported(tmp_path):
    with pytest.raises(UnreadableImageError, match="NaN"):
        read_pixels(tmp_path, build_tiff(np.full((8, 8), np.nan, np.float32), 1))


def test_16_bit_tiff_where_zero_is_white_is_inverted(tmp_path):
    content = build_tiff((65535 * (1 - RAMP)).astype(np.uint16), 0)
    assert measure_ramp_error(read_pixels(tmp_path, content)) <= 1


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize(("level", "expected_background"), [(255, 0), (0, 255), (200, 255)])
def test_shape_on_transparency_stays_visible(tmp_path, mode, level, expected_background):
    image = Image.new("RGBA", (64, 64), (level, level, level, 0))
    image.paste((level, level, level, 255), (16, 16, 48, 48))
    pixels = read_pixels(tmp_path, encode_image(image.convert(mode), "PNG"))
    assert (pixels[0, 0] == expected_background).all()
    assert (pixels[32, 32] == level).all()


def test_content_that_is_fully_transparent_is_reported(tmp_path):
    image = QUADRANTS.copy()
    image.putalpha(0)
    with pytest.raises(UnreadableImageError, match="fully transparent"):
        read_pixels(tmp_path, encode_image(image, "PNG"))
