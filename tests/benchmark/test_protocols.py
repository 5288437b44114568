"""The ImageNet layouts, the equal-memory budget, and the analyses of a run."""

import pytest
import torch
from helpers import QUICK_SETTINGS, make_dataset, write_photos
from PIL import Image

import everlearn
from everlearn import Learner, UserError, load_data
from everlearn.data.encoded import decode_rows
from everlearn.losses import compute_kl_divergence
from everlearn.serialization.state import count_model_bytes

DATA = make_dataset()


def run_benchmark(output_directory, data=DATA, settings=QUICK_SETTINGS, **options):
    return everlearn.run(data, output_directory, settings=settings, precision="float32", **options)[
        "runs"
    ]


def test_the_tiny_imagenet_layout_is_loaded(tmp_path):
    root = tmp_path / "tiny-imagenet-200"
    write_photos(root / "train", "ba", 3, rename="n0{}/images".format, suffix=".JPEG")
    (root / "train/n0a/n0a_boxes.txt").touch()
    write_photos(root / "val", "ab", 1, rename=lambda _: "images", suffix=".JPEG")
    (root / "val/val_annotations.txt").write_text(
        "b0-0.JPEG\tn0b\t0\t0\t9\t9\r\na0-0.JPEG\tn0a\t0\n\n"
    )
    data = load_data(tmp_path)
    assert (data.train.classes, data.train.pixels.shape) == (("n0a", "n0b"), (6, 64, 64, 3))
    assert torch.equal(data.test.select(["n0b"]).pixels[0], data.train.select(["n0b"]).pixels[0])
    (result,) = run_benchmark(
        tmp_path / "out", data, {"epochs": 1}, recipe="paper", methods=["finetune"]
    )
    assert result["settings"]["backbone"] == "resnet18-64px"
    assert result["settings"]["augment.shift"] == 0


@pytest.fixture
def imagenet(tmp_path):
    for split, seed in (("train", 0), ("val", 9)):
        write_photos(tmp_path / split, "abcde", 4, seed, "n0{}".format, ".JPEG")
    (tmp_path / "classes.txt").write_text("\ufeffn0d ant, emmet\r\nn0a\n\nn0b\nn0c\n")
    return tmp_path


def test_listed_imagenet_classes_are_streamed_and_stored_as_their_files(imagenet):
    settings = QUICK_SETTINGS | {"augment.resized_crop": True}
    (result,) = run_benchmark(
        imagenet / "out", imagenet, settings, class_list=imagenet / "classes.txt"
    )
    assert sorted(name for task in result["classes"] for name in task) == [
        "n0a",
        "n0b",
        "n0c",
        "n0d",
    ]
    assert result["memory_bytes"] == sum(
        path.stat().st_size + 16 for path in imagenet.glob("train/n0[a-d]/*")
    )
    assert Learner.load(imagenet / "out" / result["model"]).preprocess.crop == 0.875


def test_random_crops_reach_the_edges_of_the_original(imagenet):
    wide = Image.new("RGB", (400, 200))
    wide.paste("white", (0, 0, 60, 200))
    wide.save(imagenet / "train/n0d/d0-0.JPEG")
    pixels = load_data(imagenet, imagenet / "classes.txt").train.pixels
    indices = torch.zeros(60, dtype=torch.long)
    assert decode_rows(pixels, indices[:1]).max() < 50
    assert 0 < (decode_rows(pixels, indices, random_crops=True).amax((1, 2, 3)) > 200).sum() < 60


def test_a_class_that_is_listed_but_absent_is_named(imagenet):
    (imagenet / "classes.txt").write_text("n0a\nn0z\n")
    with pytest.raises(UserError, match="such as 'n0z'"):
        load_data(imagenet, imagenet / "classes.txt")


def test_a_budget_gives_a_larger_model_fewer_exemplars(tmp_path):
    settings = QUICK_SETTINGS | {"epochs": 1, "quality": 100}
    del settings["memory"]
    results = run_benchmark(tmp_path, settings=settings, methods=["wa", "memo"], budget="0.27MB")
    results += run_benchmark(tmp_path / "tight", settings=settings, methods=["wa"], budget="0.15MB")
    assert results[0]["exemplars"] > results[1]["exemplars"]
    for result, output_directory, budget in (
        (results[1], tmp_path, 270_000),
        (results[2], tmp_path / "tight", 150_000),
    ):
        used_bytes = (
            count_model_bytes(Learner.load(output_directory / result["model"]).state)
            + result["memory_bytes"]
        )
        assert budget - 6 * 900 < used_bytes <= budget
    repeated = everlearn.run(DATA, tmp_path / "again", config=tmp_path / "memo-seed0/config.toml")
    assert repeated["runs"][0]["settings"] == results[1]["settings"]
    with pytest.raises(UserError, match="alone takes"):
        run_benchmark(tmp_path / "small", settings=settings, methods=["der"], budget="0.2MB")


@pytest.mark.parametrize(
    ("settings", "budget", "message"),
    [(QUICK_SETTINGS, "1MB", "Give one of"), ({}, "2000", "not a size")],
)
def test_an_invalid_budget_is_refused(tmp_path, settings, budget, message):
    with pytest.raises(UserError, match=message):
        run_benchmark(tmp_path, settings=settings, budget=budget)


def check_exit_analyses(result, learner, test):
    """Compare the first task's entries of `result` with the predictions of `learner`."""
    predictor = learner.predictor()
    is_in_task = test.labels < len(result["classes"][0])
    first_exit = predictor.predict(test.pixels, threshold=0)
    confidences, predicted = first_exit.logits.softmax(1).max(1)
    is_correct = (predicted == test.labels) & is_in_task
    scores = result["by_exit"][0]
    expected_accuracy = 100 * int(is_correct.sum()) / int(is_in_task.sum())
    assert scores["accuracy_by_task"][-1][0] == pytest.approx(expected_accuracy)
    expected = float(confidences[is_in_task].mean())
    assert scores["confidence_by_task"][0] == pytest.approx(expected, abs=1e-4)
    expected = float(confidences[is_correct].mean()) if is_correct.any() else None
    assert scores["correct_confidence_by_task"][0] == pytest.approx(expected, abs=1e-4)

    assert result["test_chosen_curve"][0] == pytest.approx([scores["cost"], scores["last"]])
    for point in result["exits"]:  # the tasks have equally many images
        shares = torch.tensor(point["exit_shares_by_task"]).mean(0) / 100
        cost = float(shares @ torch.tensor(predictor.costs))
        assert cost == pytest.approx(point["test_chosen"]["cost"], abs=1e-5)


def test_the_analyses_agree_with_the_saved_model(tmp_path):
    (result,) = run_benchmark(tmp_path, methods=["icarl"], addons=["dlc", "exits"], analyse=True)
    learner = Learner.load(tmp_path / result["model"], precision="float32")
    analysis = result["analysis"]
    test = DATA.test.select(learner.classes)
    state = learner.state

    correct_count = sum(
        count for label, predicted, count in result["confusion"] if label == predicted
    )
    assert 100 * correct_count / len(test) == result["last"]
    assert result["oracle"] >= max(scores["last"] for scores in result["by_exit"])
    assert analysis["parameters"] == sorted({*analysis["parameters"]})
    assert torch.tensor(analysis["gate"]).shape == (3, 3)
    check_exit_analyses(result, learner, test)
    dlc_network = learner.predictor().network
    modules = (state.main.backbone, dlc_network.plugins, dlc_network.gate)
    counts = [sum(map(torch.numel, module.parameters())) for module in modules]
    assert result["backbone_parameters"] == counts[0]
    assert result["parameters"] - result["head_parameters"] == sum(counts)

    def compute_unit_features(images):
        return torch.nn.functional.normalize(
            state.main.eval().forward_last_exit(images.pixels).features
        )

    means = torch.stack(
        [compute_unit_features(state.memory.select([name])).mean(0) for name in learner.classes]
    )
    nearest = torch.cdist(compute_unit_features(test), torch.nn.functional.normalize(means)).argmin(
        1
    )
    assert result["nme"]["last"] == pytest.approx(
        100 * float((nearest == test.labels).double().mean())
    )

    first, *_, last = analysis["drift"]
    assert first is None
    assert min(last["test"]["blocks"]) > 0


def test_a_frozen_backbone_has_no_drift(tmp_path):
    settings = {"backbone": "mini", "pretrained": False}
    (result,) = run_benchmark(
        tmp_path, settings=settings, methods=["frozen"], recipe="fast", analyse=True
    )
    assert set(result["analysis"]["drift"][-1]["test"]["blocks"]) == {0}
    assert result["nme"] is None


def test_the_mean_distance_of_two_predictions_is_at_most_gamma():
    student, teacher = 4 * torch.randn(2, 200, 7)
    distances = ((student / 2).softmax(1) - (teacher / 2).softmax(1)).abs().sum(1)
    assert (distances <= (2 * compute_kl_divergence(student, teacher, 2)).sqrt()).all()
    assert distances.mean() <= (2 * compute_kl_divergence(student, teacher, 2).mean()).sqrt()
