import numpy as np
import pytest
import torch
from helpers import make_images, write_photos
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset
from torchvision import datasets
from torchvision.transforms import v2

from everlearn import Dataset, UserError, load_data
from everlearn.data.datasets import torch_datasets
from everlearn_runtime.decoding.decode import Preprocess

IMAGES = make_images("abc", per_class=4)
PIXELS = IMAGES.pixels
LABELS = IMAGES.labels


class ListDataset(torch.utils.data.Dataset):
    def __init__(self, images, labels=LABELS, classes=None, transform=None):
        self.items = list(zip(images, labels, strict=True))
        self.classes = classes
        self.transform = transform

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        image, label = self.items[index]
        return self.transform(image) if self.transform else image, label, "metadata"


def read_images(dataset):
    return torch_datasets.to_images(dataset, None, lambda: Preprocess((16, 16)))


def get_item_names(images):
    return [images.classes[label] for label in images.labels]


@pytest.mark.parametrize(
    "convert",
    [
        pytest.param(lambda x: x, id="HWC tensor"),
        pytest.param(lambda x: x.permute(2, 0, 1), id="CHW tensor"),
        pytest.param(lambda x: x.permute(2, 0, 1) / 255, id="float32"),
        pytest.param(lambda x: x.half() / 255, id="float16"),
        pytest.param(lambda x: x.numpy(), id="HWC array"),
        pytest.param(lambda x: x.numpy().transpose(2, 0, 1) / 255, id="CHW float64 array"),
        pytest.param(lambda x: x.long(), id="int64"),
        pytest.param(lambda x: Image.fromarray(x.numpy()), id="RGB"),
        pytest.param(lambda x: Image.fromarray(x.numpy()).convert("RGBA"), id="RGBA"),
        pytest.param(lambda x: Image.fromarray(x.numpy()).convert("CMYK"), id="CMYK"),
    ],
)
def test_every_image_type_gives_the_same_pixels(convert):
    images = read_images(ListDataset(map(convert, PIXELS)))
    assert torch.equal(images.pixels, PIXELS)
    assert torch.equal(images.labels, LABELS)
    assert images.classes == ("0", "1", "2")


@pytest.mark.parametrize(
    "convert",
    [lambda x: x, lambda x: x[None] / 255, lambda x: Image.fromarray(x.numpy())],
    ids=["HW", "1HW", "PIL"],
)
def test_grayscale_is_repeated_in_three_channels(convert):
    images = read_images(ListDataset(map(convert, PIXELS[..., 0])))
    assert torch.equal(images.pixels, PIXELS[..., :1].expand_as(PIXELS))


def test_mnist_files_are_read_with_their_class_names(tmp_path):
    directory = tmp_path / "MNIST" / "raw"
    directory.mkdir(parents=True)
    for channel, split in enumerate(("train", "t10k")):
        for name, values in (("images-idx3", PIXELS[..., channel]), ("labels-idx1", LABELS.byte())):
            header = np.array([0x800 + values.ndim, *values.shape], ">i4").tobytes()
            (directory / f"{split}-{name}-ubyte").write_bytes(header + values.numpy().tobytes())
    dataset = Dataset(
        datasets.MNIST(tmp_path), datasets.MNIST(tmp_path, train=False, transform=v2.ToImage())
    )
    assert dataset.train.classes == ("0 - zero", "1 - one", "2 - two")
    assert torch.equal(dataset.train.pixels[..., 1], PIXELS[..., 0])
    assert torch.equal(dataset.test.pixels[..., 0], PIXELS[..., 1])


def test_class_names_follow_subsets_and_each_part_of_a_concatenation(tmp_path):
    first = datasets.ImageFolder(write_photos(tmp_path / "first", "ab", 2))
    second = datasets.ImageFolder(write_photos(tmp_path / "second", "bc", 2))
    subset = Subset(ConcatDataset([first, second]), torch.tensor([7, 0, 2, 4]))
    assert get_item_names(read_images(subset)) == ["c", "a", "b", "b"]


def test_transformed_labels_do_not_index_the_class_names(tmp_path):
    directory = write_photos(tmp_path, "ab", 1)
    dataset = datasets.ImageFolder(directory, target_transform=lambda label: 1 - label)
    assert get_item_names(read_images(dataset)) == ["1", "0"]


def test_classes_keep_the_order_of_their_indices_and_stay_distinct():
    assert read_images(TensorDataset(PIXELS, LABELS * 5)).classes == ("0", "5", "10")
    classes = [("crane",), ("bee", "honeybee"), ("crane",)]
    images = read_images(ListDataset(PIXELS, classes=classes))
    assert images.classes == ("crane (0)", "bee, honeybee", "crane (2)")
    assert read_images(ListDataset(PIXELS, "zy" * 6)).classes == ("y", "z")


@pytest.mark.parametrize("options", [{}, {"fit": "pad", "photo_size": 24}], ids=str)
def test_mixed_sizes_are_resized_as_directories_are(tmp_path, options):
    for split, seed in (("train", 0), ("test", 1)):
        write_photos(tmp_path / split, "ab", 3, seed)
    for index, path in enumerate(sorted(tmp_path.rglob("*.png"))):
        with Image.open(path) as image:
            resized = image.resize((14 + 4 * index, 18))
        resized.save(path)
    expected = load_data(tmp_path, **options)
    pair = tuple(datasets.ImageFolder(tmp_path / split) for split in ("train", "test"))
    actual = load_data(pair, **options)
    assert actual.defaults == expected.defaults == {"fit": options.get("fit", "squash")}
    assert torch.equal(actual.train.pixels, expected.train.pixels)
    assert torch.equal(actual.test.pixels, expected.test.pixels)


def test_a_size_outside_the_sample_is_resized_too():
    images = [PIXELS[0]] * 201
    images[1] = PIXELS[0].repeat(2, 2, 1)
    result = read_images(ListDataset(images, [0] * 201))
    assert result.pixels.shape == (201, 16, 16, 3)
    assert torch.equal(result.pixels[0], PIXELS[0])


def test_a_large_dataset_is_kept_losslessly_on_disk(monkeypatch):
    monkeypatch.setattr(torch_datasets, "MAX_DECODED_BYTES", PIXELS.numel() - 1)
    images = read_images(TensorDataset(PIXELS, LABELS))
    assert images.is_encoded
    assert torch.equal(images.pixels.decode_all(), PIXELS)
    assert torch.equal(images.get_content_hashes(), IMAGES.get_content_hashes())


def make_transformed(transform):
    return ListDataset(PIXELS.permute(0, 3, 1, 2) / 255, transform=transform)


HALVING = v2.Normalize([0] * 3, [2] * 3)  # its output stays in 0..1
INVALID_DATASETS = {
    "Remove Normalize": Subset(make_transformed(v2.Compose([HALVING])), [0]),
    "remove the normalization": make_transformed(lambda x: (x - 0.5) / 0.25),
    "scale or clamp": TensorDataset(PIXELS.float(), LABELS),
    "augmented by RandomHorizontalFlip": make_transformed(v2.RandomHorizontalFlip(0.001)),
    "two reads of index": make_transformed(lambda x: x.flip(2) if torch.rand(()) < 0.5 else x),
    "black images": make_transformed(lambda x: x / 255),
    "NaN": make_transformed(lambda x: x * torch.nan),
    "it is a list": make_transformed(lambda x: [x, x]),
    r"its shape is \(768,\)": TensorDataset(PIXELS.flatten(1), LABELS),
    "without a label": TensorDataset(PIXELS),
    "the label tensor": TensorDataset(PIXELS, torch.eye(3)[LABELS]),
    "leave unlabeled images out": TensorDataset(PIXELS, LABELS - 1),
    "lists 2 names": ListDataset(PIXELS, classes="ab"),
    "only numbers for others": ListDataset(PIXELS, classes="abc") + ListDataset(PIXELS),
    "is a DataLoader": DataLoader(ListDataset(PIXELS)),
    "Images.from_arrays": PIXELS,
    "is empty": Subset(ListDataset(PIXELS), []),
}


@pytest.mark.parametrize("message", INVALID_DATASETS)
def test_an_invalid_dataset_is_refused_with_its_cause(message):
    with pytest.raises(UserError, match=f"The test dataset.*{message}"):
        Dataset(ListDataset(PIXELS), INVALID_DATASETS[message])


def test_test_images_that_are_training_images_are_reported():
    dataset = TensorDataset(PIXELS, LABELS)
    with pytest.warns(UserWarning, match="2 of the 6 test images"):
        assert len(Dataset(Subset(dataset, range(8)), Subset(dataset, range(6, 12))).test) == 6
    with pytest.raises(UserError, match="Every image of the test dataset"):
        Dataset(dataset, Subset(dataset, range(3)))


def test_a_single_dataset_is_not_a_benchmark():
    with pytest.raises(UserError, match=r"a pair \(train, test\)"):
        load_data(ListDataset(PIXELS))
