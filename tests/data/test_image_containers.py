"""Orientations, malformed metadata, missing end markers, pages and limits."""

import io
import struct
import subprocess
import sys
import warnings

import numpy as np
import pillow_heif
import pytest
from image_files import (
    QUADRANTS,
    build_exif,
    build_png_chunk,
    build_tiff,
    encode_image,
    insert_png_chunk,
    measure_color_error,
    read_pixels,
)
from PIL import Image, ImageFile, ImageOps

from everlearn_runtime.decoding import decode
from everlearn_runtime.decoding.image_file import UnreadableImageError

STORED_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}
ROTATED = QUADRANTS.transpose(STORED_TRANSPOSES[6])
ORIENTATION_ENTRY = (0x0112, 3, 1, 6)
NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8))
VIDEO_TRAILER = b"\0\0\0\x18ftypmp42" + np.random.default_rng(0).bytes(5000)
JPEG_OPTIONS = [{}, {"optimize": True}, {"progressive": True}, {"restart_marker_rows": 1}]


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF", "XMP"])
def test_every_orientation_is_applied_once(tmp_path, image_format):
    for orientation, transpose in STORED_TRANSPOSES.items():
        image = QUADRANTS.resize((128, 64)).transpose(transpose)
        exif = build_exif((0x0112, 3, 1, orientation))
        if image_format == "XMP":
            xmp = f"<rdf:Description tiff:Orientation='{orientation}'/>".encode()
            content = encode_image(image, "JPEG", xmp=xmp)
        elif image_format == "HEIF":
            file = io.BytesIO()
            pillow_heif.encode("RGB", image.size, image.tobytes(), file, exif=exif)
            content = file.getvalue()
        else:
            content = encode_image(image, image_format, exif=exif)
        assert measure_color_error(read_pixels(tmp_path, content, fit="squash")) < 10
        assert decode.read_upright_size(io.BytesIO(content)) == (64, 128)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    "exif",
    [
        build_exif(ORIENTATION_ENTRY, (0x011A, 2, 3, int.from_bytes(b"72\0", "little"))),
        build_exif(ORIENTATION_ENTRY, (0x011A, 5, 2, 38)) + struct.pack("<4I", 72, 1, 72, 1),
        build_exif(ORIENTATION_ENTRY, (0x9204, 10, 1, 38)) + struct.pack("<ii", -1, 0),
        build_exif((0x010F, 2, 100, 60_000), ORIENTATION_ENTRY),
        build_exif(ORIENTATION_ENTRY, (0x8769, 4, 1, 60_000)),
        b"Exif\0\0" + build_exif(ORIENTATION_ENTRY),
    ],
    ids=["text", "two_values", "zero_denominator", "bad_offset", "bad_sub_ifd", "two_prefixes"],
)
def test_orientation_survives_other_malformed_exif_entries(tmp_path, image_format, exif):
    content = encode_image(ROTATED, image_format, exif=exif)
    assert measure_color_error(read_pixels(tmp_path, content)) < 10


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "AVIF"])
def test_exif_without_a_tiff_header_is_ignored(tmp_path, image_format):
    exif = build_exif((0x0100, 3, 1, 64))
    content = encode_image(QUADRANTS, image_format, exif=exif)
    assert content.count(b"II*\0") == 1
    content = content.replace(b"II*\0", b"????")
    assert measure_color_error(read_pixels(tmp_path, content)) < 10


@pytest.mark.parametrize(
    ("marker", "payload"),
    [
        (b"\xff\xe0", b"JFIF\0"),
        (b"\xff\xe2", b"ICC_PROFILE\0"),
        (b"\xff\xe2", b"MPF\0" + bytes(20)),
        (b"\xff\xed", b"Photoshop 3.0\08BIM\x04\x04"),
        (b"\xff\xee", b"Adobe"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_malformed_jpeg_segment_is_ignored(tmp_path, marker, payload):
    content = encode_image(ROTATED, "JPEG", exif=build_exif(ORIENTATION_ENTRY))
    segment = marker + struct.pack(">H", len(payload) + 2) + payload
    assert measure_color_error(read_pixels(tmp_path, content[:2] + segment + content[2:])) < 10


@pytest.mark.parametrize(
    "chunk",
    [
        build_png_chunk(b"tEXt", b"Comment\0text")[:-4] + bytes(4),
        build_png_chunk(b"iCCP", b"name\0\x07profile"),
        build_png_chunk(b"zTXt", b"Comment\0\x07text"),
        build_png_chunk(b"pHYs", b"\0"),
        build_png_chunk(b"tEXt", b"Raw profile type exif\0\nexif\n8\nnot hex"),
        build_png_chunk(b"tEXt", b"transparency\0none"),
    ],
    ids=["checksum", "profile", "compression", "short", "raw_exif", "reserved_keyword"],
)
def test_malformed_png_chunk_is_ignored(tmp_path, chunk):
    content = insert_png_chunk(encode_image(QUADRANTS, "PNG"), chunk)
    assert measure_color_error(read_pixels(tmp_path, content)) == 0


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "entries",
    [
        [(282, 2, 3, 0x3237), (283, 2, 3, 0x3237), (296, 3, 1, 3)],
        [(700, 2, 4, 0x3E783C)],
        [(34675, 3, 1, 7)],
        [(34665, 4, 1, 10**6)],
        [(40000, 2, 100, 10**6)],
    ],
    ids=["resolution", "xmp", "profile", "exif_offset", "value_offset"],
)
def test_malformed_tiff_tag_is_ignored(tmp_path, entries):
    content = build_tiff(np.asarray(QUADRANTS), 2, extra_entries=entries)
    assert measure_color_error(read_pixels(tmp_path, content)) == 0


@pytest.mark.parametrize("trailer", [b"", VIDEO_TRAILER], ids=["bare", "video"])
@pytest.mark.parametrize("options", JPEG_OPTIONS, ids=str)
def test_jpeg_without_end_marker_gives_the_same_pixels(tmp_path, options, trailer):
    content = encode_image(NOISE, "JPEG", **options)
    expected = read_pixels(tmp_path, content)
    assert (read_pixels(tmp_path, content[:-2] + trailer) == expected).all()


@pytest.mark.parametrize("options", JPEG_OPTIONS, ids=str)
def test_truncated_jpeg_is_reported_wherever_it_ends(tmp_path, options):
    content = encode_image(NOISE, "JPEG", **options)
    for length in [*range(10, len(content) - 50, 61), content.rindex(b"\xff\xda")]:
        with pytest.raises(UnreadableImageError, match="damaged"):
            read_pixels(tmp_path, content[:length], (8, 8))


@pytest.mark.parametrize("image_format", ["GIF", "PNG", "WEBP", "TIFF", "MPO", "AVIF"])
def test_first_frame_is_read(tmp_path, image_format):
    first, second = QUADRANTS.copy(), ROTATED.copy()  # saving leaves encoder options on them
    content = encode_image(first, image_format, save_all=True, append_images=[second])
    assert measure_color_error(read_pixels(tmp_path, content)) < 10


def test_tiff_preview_page_is_skipped(tmp_path):
    preview = ROTATED.resize((8, 8))
    page = QUADRANTS.copy()
    page.encoderinfo = {"tiffinfo": {254: 0}}
    content = encode_image(preview, "TIFF", tiffinfo={254: 1}, save_all=True, append_images=[page])
    assert measure_color_error(read_pixels(tmp_path, content)) == 0


def test_heic_thumbnail_is_not_decoded(tmp_path):
    image = NOISE.resize((256, 256), Image.Resampling.NEAREST)
    pixels = []
    for thumbnails in ([], [64]):
        file = io.BytesIO()
        pillow_heif.from_pillow(image).save(file, thumbnails=thumbnails)
        pixels.append(read_pixels(tmp_path, file.getvalue(), (56, 56), crop=0.95))
    assert (pixels[0] == pixels[1]).all()


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"%PDF-1.7\n", "a PDF file"),
        (b"\xff\x0a" + bytes(20), "JPEG XL"),
        (b"\0\0\0\x14ftypqt  " + bytes(20), "a video"),
        (build_tiff(np.zeros((4, 4)), 1), "not supported"),
        (build_tiff(np.zeros((4, 4), "u1"), 1, False, [(254, 4, 1, 1), (330, 4, 1, 8)]), "raw"),
    ],
    ids=["pdf", "jpeg_xl", "video", "float64", "dng"],
)
def test_unsupported_format_is_named(tmp_path, content, reason):
    with pytest.raises(UnreadableImageError, match=reason):
        read_pixels(tmp_path, content)


@pytest.mark.parametrize("fit", ["pad", "squash"])
@pytest.mark.parametrize("interpolation", ["bilinear", "lanczos"])
def test_fit_mode_matches_pillow(tmp_path, fit, interpolation):
    image = NOISE.crop((0, 0, 21, 64))
    resampling = Image.Resampling[interpolation.upper()]
    expected = image.resize((32, 24), resampling)
    if fit == "pad":
        expected = ImageOps.pad(image, (32, 24), resampling, "white")
    content = encode_image(image, "PNG")
    pixels = read_pixels(tmp_path, content, (24, 32), fit=fit, interpolation=interpolation)
    assert (pixels == expected).all()


@pytest.mark.parametrize(
    ("image_format", "layout", "side"),
    [
        ("JPEG", ">HH", 16_100),
        ("GIF", "<HH", 16_100),
        ("BMP", "<II", 16_100),
        ("AVIF", ">II", 16_100),
        ("AVIF", ">II", 30_000),
    ],
)
def test_pixel_limit_is_named_for_each_format(tmp_path, image_format, layout, side):
    content = encode_image(Image.new("RGB", (77, 77)), image_format)
    content = content.replace(struct.pack(layout, 77, 77), struct.pack(layout, side, side))
    with pytest.raises(UnreadableImageError, match="limit of 256 megapixels"):
        read_pixels(tmp_path, content)


def test_avif_over_64_megapixels_is_read(tmp_path):
    # libavif scales a frame to the size in the container, so no large image has to be encoded.
    content = encode_image(Image.new("L", (640, 640), 90), "AVIF", subsampling="4:0:0")
    content = content.replace(struct.pack(">II", 640, 640), struct.pack(">II", 8100, 8100))
    assert np.abs(read_pixels(tmp_path, content) - 90).max() <= 1


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "GIF"])
def test_host_pillow_settings_have_no_effect(tmp_path, monkeypatch, image_format):
    content = encode_image(NOISE, image_format)
    expected = read_pixels(tmp_path, content)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    with warnings.catch_warnings(action="error"):
        assert (read_pixels(tmp_path, content) == expected).all()
    with pytest.raises(UnreadableImageError, match="damaged"):
        read_pixels(tmp_path, content[: len(content) // 2])


def run_python(script, *arguments):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert process.returncode == 0, process.stderr
    return process.stdout


HOST_SCRIPT = """
import sys, warnings
from pathlib import Path
import numpy
from PIL import Image, ImageFile

def get_state():
    limits = Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES
    return *limits, Image._decompression_bomb_check, dict(Image.OPEN), list(warnings.filters)

Image.init()
Image.MAX_IMAGE_PIXELS = 1000
expected = get_state()
from everlearn_runtime.decoding.decode import Preprocess, read_photo
assert get_state() == expected

# Another thread could run at any function call, so the state must hold at each of them.
seen_limits = set()
sys.setprofile(lambda *_: seen_limits.add(get_state()[:2]))
images = [read_photo(Path(name), Preprocess((8, 8))) for name in sys.argv[1:]]
sys.setprofile(None)
assert seen_limits == {expected[:2]} and get_state() == expected
assert all(isinstance(image, Image.Image) for image in images)
assert "torch" not in sys.modules
"""


def test_decoder_changes_no_process_wide_state(tmp_path):
    pillow_heif.from_pillow(QUADRANTS).save(tmp_path / "image.heic")
    (tmp_path / "image.jpg").write_bytes(encode_image(QUADRANTS, "JPEG")[:-2])
    run_python(HOST_SCRIPT, *tmp_path.iterdir())


LOW_MEMORY_SCRIPT = """
import resource, sys
from pathlib import Path
from everlearn_runtime.decoding.decode import Preprocess, UnreadableImageError, read_photo

used_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used_bytes + 16 * 2**20, resource.RLIM_INFINITY))
for name in sys.argv[1:]:
    try:
        read_photo(Path(name), Preprocess((8, 8)))
    except UnreadableImageError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS and /proc")
def test_too_little_memory_is_named(tmp_path):
    image = Image.new("L", (5000, 5000))
    image.save(tmp_path / "image.png", compress_level=1)
    image.save(tmp_path / "image.jpg", progressive=True)
    image.save(tmp_path / "image.webp", lossless=True, method=0)
    assert run_python(LOW_MEMORY_SCRIPT, *tmp_path.iterdir()).count("too little memory") == 3
