import pytest
from helpers import write_photos

from everlearn import UserError, load_data

BIRD_NAMES = {"a": "001.Black_footed_Albatross", "b": "002.Laysan_Albatross"}
SYNSETS = {"a": "n01443537", "b": "n01484850"}


@pytest.fixture
def cub_root(tmp_path):
    """Four images of each of two classes. Only the third image overall is a test image of 001."""
    root = tmp_path / "CUB_200_2011"
    write_photos(root / "images", "ab", 4, rename=BIRD_NAMES.get)
    paths = sorted(path.relative_to(root / "images") for path in root.rglob("*.png"))
    for filename, values in (("images.txt", paths), ("train_test_split.txt", "11011001")):
        lines = [f"{number} {value}\r\n" for number, value in enumerate(values, 1)]
        (root / filename).write_text("".join(lines))
    return root


def list_file_names(images):
    return [entry.spool.path.name for entry in images.pixels.entries]


def test_cub_takes_its_official_split(cub_root):
    dataset = load_data(cub_root.parent)
    assert dataset.train.classes == tuple(BIRD_NAMES.values())
    assert dataset.train.labels.tolist() == [0, 0, 0, 1, 1]
    assert list_file_names(dataset.test) == ["a0-2.png", "b0-1.png", "b0-2.png"]
    assert dataset.test.pixels.decode_all().shape == (3, 224, 224, 3)
    assert load_data(cub_root, fit="squash", photo_size=32).defaults == {"fit": "squash"}


@pytest.mark.parametrize(
    ("filename", "old", "new", "message"),
    [
        ("images.txt", "a0-1.png", "missing.png", "is not a file"),
        ("images.txt", "001.Black_footed_Albatross/a0-1.png", "../images.txt", "is not a file"),
        ("images.txt", "2 001", "1 001", "Line 2"),
        ("images.txt", "8 002.Laysan_Albatross/b0-3.png", "", "lacks the image 8"),
        ("train_test_split.txt", "3 0", "3 test", "neither 0 nor 1 for the image 3"),
        ("train_test_split.txt", " 0", " 1", "a split without images"),
    ],
)
def test_a_damaged_list_of_cub_is_refused(cub_root, filename, old, new, message):
    path = cub_root / filename
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(UserError, match=message):
        load_data(cub_root)


def test_imagenet_r_holds_out_every_fifth_image_of_each_class(tmp_path):
    root = write_photos(tmp_path / "imagenet-r", "ab", 10, rename=SYNSETS.get)
    (root / "README.txt").write_text("n01443537 goldfish\n")
    dataset = load_data(tmp_path)
    assert dataset.train.classes == tuple(SYNSETS.values())
    assert list_file_names(dataset.test) == ["a0-4.png", "a0-9.png", "b0-4.png", "b0-9.png"]
    assert len(dataset.train) == 16
    assert set(list_file_names(dataset.train)).isdisjoint(list_file_names(dataset.test))


def test_a_divided_copy_of_imagenet_r_keeps_its_splits(tmp_path):
    write_photos(tmp_path / "imagenet-r/train", "ab", 3, rename=SYNSETS.get)
    write_photos(tmp_path / "imagenet-r/test", "ab", 2, seed=1, rename=SYNSETS.get)
    dataset = load_data(tmp_path / "imagenet-r")
    assert (len(dataset.train), len(dataset.test)) == (6, 4)
