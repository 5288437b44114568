import pytest
import torch
from helpers import QUICK_SETTINGS, make_dataset, make_images, make_learner, train_tasks
from PIL import Image
from safetensors.torch import load

import everlearn
from everlearn import Images, Learner
from everlearn.core import get_images_with_memory
from everlearn.data.encoded import EncodedImages, decode_rows
from everlearn.data.io.codec import encode_image, restore_image_file
from everlearn.learner.task_setup import prepare_task
from everlearn.reporting.groups import find_comparability_warnings, group_runs
from everlearn.reporting.tables import build_summary_table

pytestmark = pytest.mark.usefixtures("shallow_backbone")


def make_noisy_class(name, seed):
    """Return a class whose images have the same distribution, whatever its `name`."""
    return make_images("a", 120, seed).with_classes((name,))


def measure_separability(images):
    """Return the accuracy of a network that is trained on the other half of `images`."""
    images = Images(
        decode_rows(images.pixels, torch.arange(len(images))), images.labels, images.classes
    )
    classifier = make_learner("finetune", (), {"epochs": 8})
    classifier.learn(images.select_rows(slice(0, None, 2)))
    return classifier.evaluate(images.select_rows(slice(1, None, 2))).accuracy


def test_a_network_cannot_distinguish_stored_from_new_images(tmp_path):
    settings = {"memory": "1MB", "quality": 40}  # the default leaves no detectable artifacts
    make_learner("replay", (), settings, tmp_path).learn(make_noisy_class("stored", 0))
    learner = Learner.load(tmp_path, device="cpu")
    fresh = make_noisy_class("fresh", 1)
    training_images = get_images_with_memory(
        *prepare_task(learner.state, fresh, 1, learner.plan, learner.device)
    )
    assert training_images.count_by_class().tolist() == [120, 120]
    assert measure_separability(training_images) < 65

    stored = learner.state.memory.match_encoding(fresh, 0)
    mixed_encodings = stored.concatenate(fresh.select(("stored", "fresh")))
    assert measure_separability(mixed_encodings) > 90  # the control: artifacts are detectable


def test_the_bytes_counted_are_the_bytes_on_disk(tmp_path):
    settings = {"memory": "20kB", "quality": 50}  # these images are mostly noise
    learner = train_tasks(make_learner("replay", ["exits"], settings, tmp_path))
    tensors = {
        k: v
        for file in learner.store.read_tensor_files(learner.version)
        for k, v in load(file).items()
    }
    parts = [f"{a}.{b}" for a in ("memory", "held_out") for b in ("files", "lengths", "labels")]
    disk_bytes = sum(tensors[part].nbytes for part in parts)
    state = learner.state
    assert (
        disk_bytes
        == state.memory.get_stored_bytes().sum() + state.held_out.get_stored_bytes().sum()
    )
    assert 18_000 < disk_bytes <= 20_000
    assert len(state.memory) > 3 * 20_000 / (16 * 16 * 3)


def test_stored_images_are_compressed_only_once():
    learner = train_tasks(make_learner("replay", (), {"memory": "10kB"}), ["ab"])
    before = {entry.read() for entry in learner.state.memory.pixels.entries}
    after = train_tasks(learner).state.memory.select("ab").pixels.entries
    assert {entry.read() for entry in after} < before


@pytest.mark.parametrize(
    ("method", "settings", "exact"),
    [
        ("replay", {"memory": 60}, True),
        ("replay", {"memory": "1MB", "quality": 100}, True),
        ("finetune", {"memory": "1MB"}, True),
        ("replay", {"memory": "1MB"}, False),
    ],
)
def test_only_a_memory_in_bytes_changes_the_pixels(method, settings, exact):
    learner = make_learner(method, (), settings)
    images = make_images("ab")
    _, task = prepare_task(None, images, 0, learner.plan, learner.device)
    assert torch.equal(decode_rows(task.data.pixels, torch.arange(60)), images.pixels) == exact


def test_tables_mark_compressed_runs(tmp_path):
    runs = []
    for memory in (60, "4kB"):  # less than six exact images
        settings = QUICK_SETTINGS | {"memory": memory, "epochs": 1}
        runs += everlearn.run(make_dataset(), tmp_path / str(memory), settings=settings)["runs"]
    groups = group_runs(runs)
    assert ["compressed" in row[-2] for row in build_summary_table(groups).format_rows()[1:]] == [
        False,
        True,
    ]
    assert any("quality: exact, 80" in warning for warning in find_comparability_warnings(groups))


@pytest.mark.parametrize("size", [(32, 32), (8, 8), (33, 64)])
def test_a_tiny_image_is_stored_without_most_of_its_header(size):
    image = Image.fromarray(make_images("a", 1, side=64).pixels[0].numpy()).resize(size)
    stored = encode_image(image, 80)
    file = restore_image_file(stored)
    assert len(file.getvalue()) - len(stored) > 230
    assert Image.open(file).size == size


def test_chroma_is_not_subsampled():
    stripes = torch.tensor([[200, 100, 100], [60, 171, 100]], dtype=torch.uint8)  # equally bright
    pixels = stripes.repeat(1, 32, 16, 1)
    assert (EncodedImages.from_pixels(pixels, 80).decode_all().float() - pixels).abs().mean() < 8


@pytest.mark.parametrize("quality", [80, 95, 100])
def test_no_metadata_is_stored(quality):
    image = Image.new("RGB", (32, 32))
    image.info |= {"comment": b"private", "icc_profile": b"private"}
    assert b"private" not in restore_image_file(encode_image(image, quality)).getvalue()
