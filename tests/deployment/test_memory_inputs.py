"""Images in memory give the answer of their file."""

import io
import os
import tarfile

import numpy as np
import pytest
import torch
from helpers import load_photo_model, make_images
from image_files import P3_PRIMARIES, build_icc_profile, encode_image
from PIL import Image

from everlearn import UserError
from everlearn_runtime.decoding.decode import Preprocess
from everlearn_runtime.inputs import decode_in_chunks, list_images

NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (90, 140, 3), np.uint8))
ROTATED = Image.Exif()
ROTATED[0x0112] = 6


def decode_images(images, fit="crop"):
    chunks = decode_in_chunks(list_images(images), Preprocess((16, 24), 0.9, fit), 2)
    return [item for chunk in chunks for item in chunk]


def load_image(path):
    with Image.open(path) as image:
        image.load()
    return image


@pytest.mark.parametrize("fit", ["crop", "pad"])
@pytest.mark.parametrize(
    ("image", "image_format", "options"),
    [
        (NOISE, "PNG", {"exif": ROTATED, "icc_profile": build_icc_profile(P3_PRIMARIES)}),
        (NOISE, "TIFF", {"exif": ROTATED}),
        (NOISE, "WEBP", {"exif": ROTATED}),
        (NOISE.resize((40, 30)), "JPEG", {"exif": ROTATED}),
        (NOISE.convert("CMYK"), "TIFF", {}),
        (NOISE.quantize(8), "PNG", {"transparency": 3}),
        (NOISE.quantize(8), "GIF", {}),
        (NOISE.convert("1"), "PNG", {}),
        (Image.merge("RGBA", (*NOISE.split(), NOISE.convert("L"))), "PNG", {}),
        (Image.fromarray(np.asarray(NOISE, np.uint16)[..., 0] * 16), "PNG", {}),
        (Image.fromarray(np.asarray(NOISE, np.int32)[..., 0] - 100), "TIFF", {}),
    ],
)
def test_every_kind_of_input_decodes_to_the_pixels_of_its_file(
    tmp_path, image, image_format, options, fit
):
    content = encode_image(image, image_format, **options)
    path = tmp_path / "photo"
    path.write_bytes(content)
    with path.open("rb") as file, Image.open(path) as lazy_image:
        inputs = [content, memoryview(content), file, file, lazy_image, load_image(path)]
        expected, *decoded = decode_images([path, *inputs], fit)
        assert lazy_image.resize((2, 2)).size == (2, 2)  # it is still usable
    assert expected.shape == (16, 24, 3)
    for pixels in decoded:
        np.testing.assert_array_equal(pixels, expected)


def test_a_lazy_jpeg_image_is_decoded_at_the_reduced_scale_of_its_file():
    content = encode_image(NOISE, "JPEG")
    np.testing.assert_array_equal(*decode_images([content, Image.open(io.BytesIO(content))]))


@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA"])
@pytest.mark.parametrize("size", [(140, 90), (1, 1), (3, 500)])
def test_an_array_of_any_size_decodes_like_a_lossless_file(mode, size):
    image = NOISE.convert(mode).resize(size)
    array = np.asarray(image)
    expected, *decoded = decode_images(
        [encode_image(image, "PNG"), array, np.asfortranarray(array)]
    )
    for pixels in decoded:
        np.testing.assert_array_equal(pixels, expected)


def test_file_objects_are_read_whole_whatever_their_position_or_handle():
    contents = [encode_image(NOISE.rotate(angle), "PNG") for angle in (0, 30, 60, 90)]
    just_written = io.BytesIO()
    just_written.write(contents[0])
    read_end, write_end = os.pipe()
    os.write(write_end, contents[1])
    os.close(write_end)
    archive_file = io.BytesIO()
    with tarfile.open(fileobj=archive_file, mode="w") as archive:
        for content in contents[2:]:
            member = tarfile.TarInfo("photo.png")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    archive_file.seek(0)
    with os.fdopen(read_end, "rb") as pipe, tarfile.open(fileobj=archive_file) as archive:
        decoded = decode_images([just_written, pipe, *map(archive.extractfile, archive)])
    np.testing.assert_array_equal(decoded, decode_images(contents))
    assert just_written.tell() == len(contents[0])


def test_an_unreadable_input_gets_its_cause():
    content = encode_image(NOISE, "PNG")
    closed_file = io.BytesIO(content)
    closed_file.close()
    with Image.open(io.BytesIO(content)) as closed_image:
        pass
    inputs = {
        "empty": b"",
        "not a photo": b"text",
        "damaged": Image.open(io.BytesIO(content[:200])),
        "file object is closed": closed_file,
        "closed before": closed_image,
        "shape is (5, 5, 2)": np.zeros((5, 5, 2), np.uint8),
        "span 0..300": np.array([[0, 300]]),
        "it is empty": Image.new("RGB", (0, 0)),
    }
    for cause, reason in zip(inputs, decode_images(inputs.values()), strict=True):
        assert cause in reason


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (None, "type NoneType"),
        ([[1, 2]], "type list"),
        ({"image": b""}, "type dict"),
        (io.StringIO(), "text mode"),
        ([], "no photos"),
    ],
)
def test_an_unsupported_argument_is_refused(images, message):
    with pytest.raises(UserError, match=message):
        list_images(images)


def test_photo_model_gives_the_answer_of_the_file(model, tmp_path):
    image = Image.fromarray(make_images("b", 1).pixels[0].numpy()).resize((50, 37))
    path = tmp_path / "photo.png"
    image.save(path)
    photo_model = load_photo_model(model)
    (expected,) = photo_model.predict(path)
    assert expected["label"] == "b"
    tensor = torch.tensor(np.asarray(image)).permute(2, 0, 1)
    for source in (path.read_bytes(), image, np.asarray(image), np.asarray(image)[None], tensor):
        assert photo_model.predict(source) == [expected | {"path": "<image 0>"}]
    with path.open("rb") as file:
        results = photo_model.predict([file, b"text"], csv=tmp_path / "predictions.csv")
    assert results[0] == expected
    assert results[1] == {"path": "<image 1>", "error": "it is not a photo, or is damaged"}
    assert "<image 1>" in (tmp_path / "predictions.csv").read_text("utf-8")
