"""Parquet data sets as the Hugging Face Hub has them."""

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from helpers import make_images, write_shard
from image_files import QUADRANTS, build_exif, encode_image, measure_color_error
from PIL import Image

from everlearn import UserError, load_data
from everlearn.data.datasets.parquet_decoding import decode_rows
from everlearn.data.datasets.parquet_shards import Row

TRAIN = make_images("abc", 2)
TEST = make_images("abc", 1, 1)


def write_files(directory, train_files, test_files):
    for split, files in (("train", train_files), ("test", test_files)):
        images = make_images("a", len(files))
        write_shard(directory / f"{split}.parquet", images, img=files)
    return directory


def test_rows_go_through_the_photo_decoder(tmp_path):
    grey = np.asarray(QUADRANTS.convert("L"))
    rotated = QUADRANTS.transpose(Image.Transpose.ROTATE_90)
    files = [
        encode_image(Image.fromarray(grey.astype(np.uint16) * 257), "PNG"),
        encode_image(rotated, "PNG", exif=build_exif((0x0112, 3, 1, 6))),
        encode_image(Image.new("RGBA", (64, 64)), "PNG"),
    ]
    pixels = load_data(write_files(tmp_path, files, files)).train.pixels.numpy()
    assert (pixels[0] == grey[..., None]).all()
    assert (pixels[1] == QUADRANTS).all()
    assert (pixels[2] == 255).all()


def test_worker_processes_keep_the_row_order_and_name_an_unreadable_row(tmp_path):
    expected = make_images("abc", 5).pixels.numpy()
    contents = [*(encode_image(Image.fromarray(image), "PNG") for image in expected), b"text"]
    rows = [Row(tmp_path, number, content) for number, content in enumerate(contents)]
    images = decode_rows(rows, process_count=2, chunk_size=3)
    assert np.array_equal([next(images) for _ in expected], expected)
    with pytest.raises(UserError, match=r"Row 15 of .* cannot be read"):
        next(images)


@pytest.mark.parametrize(
    ("train_sides", "test_sides"),
    [([64, 64, 96], [64]), ([64], [96]), ([64] * 201 + [96], [64])],
    ids=["within_split", "between_splits", "after_the_sample"],
)
def test_mixed_sizes_are_resized(tmp_path, train_sides, test_sides):
    files = {side: encode_image(QUADRANTS.resize((side, side)), "PNG") for side in (64, 96)}
    write_files(tmp_path, [files[side] for side in train_sides], [files[s] for s in test_sides])
    data = load_data(tmp_path)
    assert len(data.train) == len(train_sides)
    for images in (data.train, data.test):
        assert measure_color_error(images.pixels[-1].numpy().astype(int)) < 5


@pytest.mark.parametrize(
    ("train_name", "test_name"),
    [
        ("default/train/0000", "default/test/0000"),
        ("default/partial-train/0000", "default/partial-validation/0000"),
        ("train/0000", "valid/0000"),
        ("plain_text/shapes-train", "plain_text/shapes-test"),
        ("Training", "dev"),
    ],
)
def test_hub_layouts_load(tmp_path, train_name, test_name):
    write_shard(tmp_path / f"{train_name}.parquet", TRAIN)
    write_shard(tmp_path / f"{test_name}.parquet", TEST)
    data = load_data(tmp_path)
    assert torch.equal(data.train.pixels, TRAIN.pixels)
    assert torch.equal(data.test.pixels, TEST.pixels)


def test_tall_photos_of_mixed_sizes_are_squashed_as_in_a_directory(tmp_path):
    files = [encode_image(QUADRANTS.resize((100, height)), "JPEG") for height in (300, 400)]
    data = load_data(write_files(tmp_path, files, files))
    assert data.defaults == {"fit": "squash"}
    assert data.train.size == data.test.size == (224, 224)
    expected = torch.from_numpy(np.array(QUADRANTS.resize((224, 224)))).float()
    assert (data.train.pixels.decode_all() - expected).abs().mean() < 10


def test_several_configurations_are_refused(tmp_path):
    for name in ("large/train", "large/test", "small/train", "small/test"):
        write_shard(tmp_path / name / "0000.parquet", TEST)
    with pytest.raises(UserError, match=r"several data sets\. Give one, as .*large\.$"):
        load_data(tmp_path)


@pytest.mark.parametrize("label", [-1, None, "absent"])
def test_validation_split_replaces_an_unlabelled_test_split(tmp_path, label):
    write_shard(tmp_path / "train.parquet", TRAIN)
    test_path = tmp_path / "test.parquet"
    write_shard(test_path, TRAIN, label=[label] * len(TRAIN))
    if label == "absent":
        pq.write_table(pq.read_table(test_path).drop_columns("label"), test_path)
    with pytest.raises(UserError, match="no labels in its test split"):
        load_data(tmp_path)
    write_shard(tmp_path / "validation.parquet", TEST)
    assert torch.equal(load_data(tmp_path).test.pixels, TEST.pixels)


def test_class_numbers_with_one_name_stay_distinct(tmp_path):
    for split in ("train", "test"):
        write_shard(tmp_path / f"{split}.parquet", TRAIN.with_classes(("crane", "duck", "crane")))
    data = load_data(tmp_path)
    assert data.train.classes == data.test.classes == ("crane (0)", "duck", "crane (2)")
    assert torch.equal(data.train.labels, TRAIN.labels)


def test_test_shard_without_class_names_takes_those_of_the_training_split(tmp_path):
    write_shard(tmp_path / "train.parquet", TRAIN)
    write_shard(tmp_path / "test.parquet", TEST, named=False)
    assert load_data(tmp_path).test.classes == ("a", "b", "c")
