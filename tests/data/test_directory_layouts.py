"""The class level of directory trees, split names, class lists and concurrent downloads."""

import hashlib
import shutil
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from PIL import Image
from test_listing import create_files
from torchvision.datasets import CIFAR100, utils

from everlearn import UserError, load_data
from everlearn.data.datasets import cifar, imagenet
from everlearn.data.listing import label_file
from everlearn.data.listing.photos import list_photos


def list_class_names(root, directories, nesting=None, known=""):
    create_files(root, *(f"{directory}/1.jpg" for directory in directories.split(",")))
    listing = list_photos(root, None, nesting, known.split())
    return " ".join(sorted({name for _, name in listing.photos}))


@pytest.mark.parametrize(
    ("directories", "known", "message"),
    [
        ("Kiwi/front,Kiwi/back", "Apple", "--classes top if 'Kiwi'"),
        ("feb/Kiwi/front,feb/Kiwi/back", "Apple", "feb with --classes top if 'Kiwi'"),
        ("Kiwi/batch1", "Apple", "--classes top if 'Kiwi'"),
        ("Kiwi/batch1", "", "--classes top if 'Kiwi'"),
        ("Kiwi/Jan 2027", "Apple", "--classes top if 'Kiwi'"),
        ("Kiwi/Jan 2027,Kiwi/Feb 2027", "", "--classes top if 'Kiwi'"),
        ("batch1,batch2", "Apple", "may be one class"),
        ("train,test", "", "split into test and train"),
        ("Train,valid,cat", "", "split into Train and valid"),
        ("train_images,test_images", "", "split into"),
        ("train/cat,test/cat", "train car", "split into"),
        ("train/cat,train/dog", "train car", "nested"),
        ("cat,dog,test", "", "name of a split"),
        ("train,unlabeled", "", "name of a split"),
        ("images", "", "no labels"),
    ],
)
def test_ambiguous_level_is_refused(tmp_path, directories, known, message):
    with pytest.raises(UserError, match=message):
        list_class_names(tmp_path, directories, known=known)


def test_class_directory_given_as_the_root_is_refused(tmp_path):
    with pytest.raises(UserError, match="may be one class"):
        list_class_names(tmp_path / "Apple", "front,back", known="Apple")


@pytest.mark.parametrize(
    ("directories", "nesting"),
    [
        ("train,test", "top"),
        ("train/a,test/a", "top"),
        ("train/a", "top"),
        ("a/train,a/val", "leaf"),
    ],
)
def test_explicit_level_does_not_make_splits_classes(tmp_path, directories, nesting):
    with pytest.raises(UserError, match="split into"):
        list_class_names(tmp_path, directories, nesting)


@pytest.mark.parametrize(
    ("directories", "nesting", "known", "expected"),
    [
        ("Kiwi/front,Kiwi/back", "top", "Apple", "Kiwi"),
        ("Fruit/Apple,Fruit/Kiwi", None, "Apple", "Apple Kiwi"),
        ("images/Kiwi,images/Lime", None, "Apple", "Kiwi Lime"),
        ("2027-02/Kiwi", None, "Apple", "Kiwi"),
        ("images/cat/may,images/dog/may", "top", "", "cat dog"),
        ("cat/images,dog/images", None, "", "cat dog"),
        ("train/cat,test/dog", "leaf", "", "cat dog"),
        ("bus,train", None, "", "bus train"),
        ("train", None, "bus train", "train"),
        ("invalid,valid", None, "", "invalid valid"),
        ("control,test", "top", "", "control test"),
        ("cat,dog,no_label", None, "", "cat dog"),
    ],
)
def test_level_is_resolved(tmp_path, directories, nesting, known, expected):
    assert list_class_names(tmp_path, directories, nesting, known) == expected


def write_dataset(root, images, files=(), size=(20, 20)):
    """Write a distinct PNG at each of the comma-separated `images`, and the text `files`."""
    for name in images.split(","):
        path = root / f"{name}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", size, zlib.crc32(name.encode()) % 2**24).save(path)
    for name, text in dict(files).items():
        (root / name).write_text(text, "utf-8")
    return root


def get_counts(images):
    return dict(zip(images.classes, images.count_by_class().tolist(), strict=True))


FLAT_SPLITS = "train/1,train/2,train/3,test/4"
LAYOUTS = {
    "wrapper": ("train/images/a/1,train/images/a/2,train/images/b/3,test/images/a/4", {}),
    "group": ("train/Fruit/a/1,train/Fruit/a/2,train/Fruit/b/3,test/Fruit/a/4", {}),
    "roboflow": ("train/a/1,train/a/2,train/b/3,valid/a/4", {}),
    "archive": ("x/Training/a/1,x/Training/a/2,x/Training/b/3,x/test_set/test_set/a/4", {}),
    "imagefolder": (
        FLAT_SPLITS,
        {
            "train/metadata.csv": "file_name,label\n1.png,a\n2.png,a\n3.png,b",
            "test/metadata.jsonl": '{"file_name": "4.png", "label": "a"}',
        },
    ),
    "kaggle": (
        "train_images/1,train_images/2,train_images/3,test_images/4",
        {"train.csv": "id,label\n1,a\n2,a\n3,b", "test_labels.csv": "id,label\n4,a"},
    ),
    "cvat": (
        "images/1,images/2,images/3,images/4",
        {"train.txt": "1.png 0\n2.png 0\n3.png 1", "val.txt": "4.png 0", "synsets.txt": "a\nb"},
    ),
    "one_file": (FLAT_SPLITS, {"labels.csv": "id,label\n1,a\n2,a\n3,b\n4,a"}),
    "split_column": (
        "1,2,3,4",
        {"labels.csv": "id,label,split\n1,a,train\n2,a,train\n3,b,train\n4,a,test"},
    ),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_benchmark_layout_loads(tmp_path, layout):
    data = load_data(write_dataset(tmp_path, *LAYOUTS[layout]))
    assert get_counts(data.train) == {"a": 2, "b": 1}
    assert get_counts(data.test) == {"a": 1}


def test_label_file_is_a_benchmark_source(tmp_path):
    table = "TRAINING,gs://x/1.png,a\nTRAINING,gs://x/2.png,b\nVALIDATION,gs://x/3.png,b"
    data = load_data(write_dataset(tmp_path, "1,2,3", {"export.csv": table}) / "export.csv")
    assert get_counts(data.train) == {"a": 1, "b": 1}
    assert get_counts(data.test) == {"b": 1}


@pytest.mark.parametrize(
    ("test_image", "files"),
    [
        ("test/9", {}),
        ("test/test/9", {}),
        ("test/unknown/9", {}),
        ("test/9", {"test.csv": "id\n9"}),
        ("test/9", {"test.csv": "id,label\n9,"}),
    ],
)
def test_unlabelled_test_split_gives_way_to_validation(tmp_path, test_image, files):
    write_dataset(tmp_path, f"train/a/1,train/b/2,val/b/3,{test_image}", files)
    with pytest.warns(UserWarning, match="validation split is scored"):
        assert get_counts(load_data(tmp_path).test) == {"b": 1}
    shutil.rmtree(tmp_path / "val")
    with pytest.raises(UserError, match="test photos have no labels"):
        load_data(tmp_path)


def test_nested_benchmark_needs_a_level(tmp_path):
    write_dataset(tmp_path, "train/Fruit/apple/1,train/Herb/dill/2,test/Fruit/apple/3")
    with pytest.raises(UserError, match="--classes top if 'Fruit'"):
        load_data(tmp_path)
    assert load_data(tmp_path, classes="leaf").train.classes == ("apple", "dill")
    assert load_data(tmp_path, classes="top").test.classes == ("Fruit",)


def test_benchmark_with_one_class_is_refused(tmp_path):
    with pytest.raises(UserError, match="only the class 'a'"):
        load_data(write_dataset(tmp_path, "train/a/1,test/a/2"))


def test_options_without_effect_are_refused(tmp_path):
    with pytest.raises(UserError, match="--classes has no effect"):
        load_data("digits", classes="top")
    write_dataset(tmp_path, "train/a/1,train/b/2,test/a/3")
    with pytest.raises(UserError, match="have no effect"):
        load_data(tmp_path, label_options=label_file.LabelFileOptions(encoding="gbk"))


def test_small_benchmark_images_keep_their_pixels(tmp_path):
    data = load_data(write_dataset(tmp_path, "train/a/1,train/b/2,test/a/3", size=(32, 32)))
    assert data.train.size == (32, 32)
    expected = Image.open(tmp_path / "train/a/1.png").getpixel((0, 0))
    assert tuple(data.train.pixels[0, 0, 0].tolist()) == expected
    assert load_data(tmp_path, photo_size=224).train.size == (224, 224)


def test_tall_benchmark_images_are_fitted_whole(tmp_path):
    write_dataset(tmp_path, "train/a/1,train/b/2,test/a/3", size=(100, 400))
    image = Image.new("RGB", (100, 400))
    image.paste("red", (0, 0, 100, 20))
    image.save(tmp_path / "train/a/1.png")
    data = load_data(tmp_path)
    assert data.train.pixels.decode_all()[0, 2, 112].tolist() == pytest.approx([255, 0, 0], abs=20)
    assert data.defaults == {"fit": "squash"}
    assert load_data(tmp_path, fit="crop").train.pixels.decode_all()[0].max() < 20


def load_listed_classes(root, content, split="val", **keywords):
    names = ("Apple", "Apple Juice", "Сок", "n01")
    write_dataset(root, ",".join(f"{part}/{name}/1" for part in ("train", split) for name in names))
    (root / "list.txt").write_bytes(content)
    return load_data(root, root / "list.txt", **keywords).test.classes


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("line", ["Apple Juice", "Apple Juice,7", '"Apple Juice"\t7'])
def test_class_list_line_selects_the_longest_directory_name(tmp_path, line):
    content = f"{line}\nn01 ant, emmet".encode()
    assert load_listed_classes(tmp_path, content) == ("Apple Juice", "n01")


def test_class_list_accepts_every_split_name_and_encoding(tmp_path):
    assert load_listed_classes(tmp_path, "Сок".encode("utf-16"), "valid") == ("Сок",)
    with pytest.raises(UserError, match="--encoding"):
        load_listed_classes(tmp_path, "Сок".encode("cp1251"))
    options = label_file.LabelFileOptions(encoding="cp1251")
    assert load_listed_classes(tmp_path, "Сок".encode("cp1251"), label_options=options) == ("Сок",)


@pytest.mark.parametrize("download", [cifar.download_archive, imagenet.download_tiny_imagenet])
def test_concurrent_callers_download_once(tmp_path, monkeypatch, download):
    content = b"archive"
    urls = []

    def download_file(url, directory, file_name, checksum):
        urls.append(url)
        time.sleep(0.1)
        Path(directory).mkdir(parents=True, exist_ok=True)
        (directory / file_name).write_bytes(content)

    def download_archive(url, directory, extract_directory, md5):
        download_file(url, extract_directory / "tiny-imagenet-200", "wnids.txt", md5)

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(CIFAR100, "tgz_md5", hashlib.md5(content).hexdigest())
    monkeypatch.setattr(utils, "download_url", download_file)
    monkeypatch.setattr(utils, "download_and_extract_archive", download_archive)
    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(download) for _ in range(2)]
    assert all(future.result().exists() for future in futures)
    assert len(urls) == 1
