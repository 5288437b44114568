"""Protocols, metrics and the output directory of a run."""

import json
import shutil

import pytest
import torch
from helpers import (
    QUICK_SETTINGS,
    SimulatedKill,
    make_dataset,
    make_images,
    read_directory_files,
    strip_timings,
)
from hypothesis import given
from hypothesis import strategies as st
from pydantic import TypeAdapter
from sklearn.metrics import top_k_accuracy_score
from torch import nn
from torch.utils.data import TensorDataset

import everlearn
from everlearn import Dataset, Images, Learner, Progress, UserError
from everlearn.benchmark import single_run
from everlearn.benchmark.protocol import split_classes
from everlearn.benchmark.schema import Results
from everlearn.benchmark.scoring import compute_task_aware_accuracy
from everlearn.reporting.metrics import compute_forgetting

DATA = make_dataset()


def run_benchmark(output_directory, data=DATA, settings=(), **options):
    return everlearn.run(
        data, output_directory, settings=QUICK_SETTINGS | dict(settings), **options
    )


def test_forgetting_is_the_mean_drop_from_peak_accuracy():
    assert compute_forgetting([[90], [70, 80], [60, 75, 85]]) == 17.5
    assert compute_forgetting([[50], [70, 80]]) == 0
    assert compute_forgetting([[90]]) is None


def test_task_aware_accuracy_is_the_accuracy_of_one_head_for_each_task():
    logits = torch.randn(500, 9)
    labels = torch.randint(9, (500,))
    correct_count = 0
    for start, stop in ((0, 4), (4, 5), (5, 9)):
        is_in_task = (start <= labels) & (labels < stop)
        predicted = start + logits[is_in_task, start:stop].argmax(1)
        correct_count += int((predicted == labels[is_in_task]).sum())
    class_tasks = torch.tensor([0] * 4 + [1] + [2] * 4)
    assert compute_task_aware_accuracy(logits, labels, class_tasks) == correct_count / 5


def test_the_further_metrics_agree_with_the_saved_models_logits(tmp_path):
    train = make_images("abcdefghij", 10)
    # Shuffled test labels keep every metric far from 100.
    pixels = train.pixels[torch.randperm(len(train))]
    dataset = Dataset(train, Images.from_arrays(pixels, list("abcdefghij") * 10))
    options = {"methods": ["finetune"], "task_sizes": [4, 3, 3]}
    (result,) = run_benchmark(tmp_path, dataset, {"epochs": 1}, **options)["runs"]
    learner = Learner.load(tmp_path / result["model"])
    test = dataset.test.select(learner.classes)
    logits = learner.predict(test.pixels).logits
    class_tasks = torch.tensor([0] * 4 + [1] * 3 + [2] * 3)
    assert result["top5"]["accuracy"][0] == 100
    assert result["top5"]["last"] == pytest.approx(
        100 * top_k_accuracy_score(test.labels, logits, k=5)
    )
    assert result["top5"]["last"] < 100
    task_aware = result["task_aware"]
    assert task_aware["last"] == compute_task_aware_accuracy(logits, test.labels, class_tasks)
    assert task_aware["last"] > result["last"]
    assert task_aware["average"] == pytest.approx(sum(task_aware["accuracy"]) / 3)
    first, second, last = result["accuracy_by_task"]
    expected = (last[0] - first[0] + last[1] - second[1]) / 2
    assert result["backward_transfer"] == pytest.approx(expected)


def test_torch_datasets_and_a_module_are_trained_and_resumed(tmp_path):
    splits = [
        TensorDataset(images.pixels.permute(0, 3, 1, 2), images.labels)
        for images in (DATA.train, DATA.test)
    ]
    module = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten())
    options = {"backbone": module, "settings": {"epochs": 1, "memory": 12}}
    everlearn.run(tuple(splits), tmp_path, tasks=1, **options)
    (result,) = everlearn.run(splits, tmp_path, tasks=2, **options)["runs"]
    assert len(result["accuracy"]) == 2
    assert result["settings"]["backbone"].startswith("module:Sequential")
    config_path = tmp_path / "balanced-seed0/config.toml"
    repeated = everlearn.run(splits, tmp_path / "again", config=config_path, backbone=module)
    assert repeated["runs"][0]["confusion"] == result["confusion"]
    with pytest.raises(UserError, match="module"):
        everlearn.run(splits, tmp_path / "without", config=config_path)


def test_the_default_class_order_is_pycils():
    tasks = split_classes(range(100), None, None, 1993)
    assert tasks[0] == (68, 56, 78, 8, 23, 84, 90, 65, 74, 76)


@pytest.mark.parametrize(
    ("classes", "base", "inc", "sizes"),
    [
        (100, None, None, [10] * 10),
        (10, None, None, [2] * 5),
        (81, None, None, [9] * 9),
        (7, None, None, [2, 2, 2, 1]),
        (100, 50, 10, [50] + [10] * 5),
        (100, 0, 40, [40, 40, 20]),
        (100, 100, None, [100]),
    ],
)
def test_base_and_inc_give_the_task_sizes(classes, base, inc, sizes):
    assert [len(task) for task in split_classes(range(classes), base, inc, 0)] == sizes


@given(st.integers(1, 300), st.integers(0, 2**32 - 1))
def test_the_default_split_has_each_class_once_in_at_most_ten_tasks(classes, seed):
    tasks = split_classes(range(classes), None, None, seed)
    assert sorted(name for task in tasks for name in task) == list(range(classes))
    assert len(tasks) <= 10


def test_results_describe_the_saved_model(tmp_path):
    results = run_benchmark(tmp_path, addons=["exits", "dlc"], base=3, inc=2)
    assert results == json.loads((tmp_path / "results.json").read_text())
    TypeAdapter(Results).validate_json(json.dumps(results), strict=True, extra="forbid")
    (result,) = results["runs"]
    learner = Learner.load(tmp_path / result["model"])
    assert (result["method"], result["addons"], result["seed"]) == ("balanced", ["dlc", "exits"], 0)
    assert [len(task) for task in result["classes"]] == [3, 2, 1]
    assert result["last"] == result["accuracy"][2] == learner.evaluate(DATA.test).accuracy
    assert result["average"] == pytest.approx(sum(result["accuracy"]) / 3)
    first, second, third = result["accuracy_by_task"][-1]
    assert result["last"] == pytest.approx((3 * first + 2 * second + third) / 6)
    assert result["parameters"] == sum(
        parameter.numel() for parameter in learner.predictor().network.parameters()
    )
    assert (result["exemplars"], result["memory_bytes"]) == (60, 60 * 16 * 16 * 3)
    assert [row["budget"] for row in result["exits"]] == [0.5, 0.6, 0.7, 0.75, 0.8, 1.0]
    measured = learner.evaluate(DATA.test, compute=0.8)
    assert result["exits"][4]["test_chosen"]["cost"] <= 0.8
    assert (measured.accuracy, measured.cost) == (
        result["exits"][4]["accuracy"],
        result["exits"][4]["cost"],
    )

    (plain,) = run_benchmark(tmp_path / "plain", addons=["exits"], base=3, inc=2)["runs"]
    assert result["base"]["accuracy"] == plain["trained_heads"]["accuracy"]
    assert "base" not in plain


def test_the_model_does_not_depend_on_the_test_images(tmp_path):
    other = Dataset(DATA.train, make_images("abcdef", 7, seed=5))
    models = []
    for name, data in (("one", DATA), ("other", other)):
        (result,) = run_benchmark(tmp_path / name, data, addons=["dlc", "exits"], tasks=2)["runs"]
        models.append(tmp_path / name / result["model"] / "versions/0002.json")
    hashes = [json.loads(model.read_text())["files"] for model in models]
    assert hashes[0] == hashes[1]


def test_a_shorter_run_is_continued_and_a_finished_one_is_not_modified(tmp_path):
    assert len(run_benchmark(tmp_path / "parts", tasks=1)["runs"][0]["accuracy"]) == 1
    continued = run_benchmark(tmp_path / "parts")
    assert strip_timings(continued) == strip_timings(run_benchmark(tmp_path / "whole"))
    before = read_directory_files(tmp_path / "parts")
    assert run_benchmark(tmp_path / "parts") == continued
    assert read_directory_files(tmp_path / "parts") == before


def test_a_stop_between_commit_and_scoring_loses_nothing(tmp_path, monkeypatch):
    class StopAfterTheLastScore(Progress):
        def task_scored(self, task, accuracy):
            if task == 3:
                raise SimulatedKill

    def raise_kill(*arguments):
        raise SimulatedKill

    run_benchmark(tmp_path / "stopped", tasks=1)
    with monkeypatch.context() as patch:
        patch.setattr(single_run, "Scorer", raise_kill)
        with pytest.raises(SimulatedKill):
            run_benchmark(tmp_path / "stopped")
    with pytest.raises(SimulatedKill):
        run_benchmark(tmp_path / "stopped", progress=StopAfterTheLastScore())
    assert strip_timings(run_benchmark(tmp_path / "stopped")) == strip_timings(
        run_benchmark(tmp_path / "whole")
    )


def test_methods_and_seeds_accumulate_in_one_directory(tmp_path):
    settings = {"icarl.distillation": 2}
    run_benchmark(tmp_path, methods=["wa", "icarl"], tasks=1, recipe="paper", settings=settings)
    runs = run_benchmark(tmp_path, methods=["replay"], seeds=[2, 1], tasks=1, recipe="paper")[
        "runs"
    ]
    names = [(result["method"], result["seed"]) for result in runs]
    assert names == [("icarl", 0), ("wa", 0), ("replay", 2), ("replay", 1)]


@pytest.fixture(scope="module")
def two_task_directory(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("two-tasks")
    run_benchmark(output_directory, tasks=2)
    return output_directory


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"settings": {"memory": 50}}, "memory was 60 and is now 50"),
        ({"settings": {"memory": 50}, "methods": ["wa"]}, "memory was 60 and is now 50"),
        ({"settings": {"balanced.smoothing": 0.5}, "seeds": [1]}, "balanced.smoothing was"),
        ({"recipe": "paper"}, "recipe was 'fast'"),
        ({"addons": ["dlc"]}, r"addons was \[\] and is now \['dlc'\]"),
        ({"inc": 3}, "inc was 2 and is now 3"),
        ({"order_seed": 1}, "order_seed was 1993"),
        ({"class_order": list("abcdef")}, "order_seed was 1993 and is now None"),
        ({"validate": True}, "validate was False"),
        ({"data": Dataset(make_images("abcdef", seed=3), DATA.test)}, "data_hash was"),
        ({"tasks": 1}, "has learned 2 tasks"),
    ],
)
def test_a_changed_setting_is_named_and_nothing_is_written(
    two_task_directory, tmp_path, change, message
):
    shutil.copytree(two_task_directory, tmp_path, dirs_exist_ok=True)
    before = read_directory_files(tmp_path)
    with pytest.raises(UserError, match=message):
        run_benchmark(tmp_path, **change)
    assert read_directory_files(tmp_path) == before


def test_a_foreign_results_file_is_not_overwritten(tmp_path):
    (tmp_path / "results.json").write_text("mine")
    with pytest.raises(UserError, match="another `out`"):
        run_benchmark(tmp_path)
    assert read_directory_files(tmp_path) == {tmp_path / "results.json": b"mine"}


def test_test_classes_are_matched_by_name_and_differences_are_reported(tmp_path):
    data = Dataset(DATA.train, make_images("zbcdef", 10, seed=1).select("fzedcb"))
    with pytest.warns(UserWarning, match="'a', 'z'"):
        (result,) = run_benchmark(tmp_path, data, {"epochs": 8})["runs"]
    assert result["last"] >= 90


def test_a_short_run_learns_real_cifar100(cifar_folder, tmp_path):
    data = everlearn.load_data(cifar_folder)
    assert data.train.count_by_class().tolist() == [500] * 100
    assert data.test.count_by_class().tolist() == [100] * 100
    settings = {"backbone": "mini", "epochs": 3, "dlc.epochs": 1, "memory": 400}
    options = {"addons": ["dlc", "exits"], "inc": 4, "tasks": 2, "settings": settings}
    (result,) = everlearn.run(data, tmp_path, **options)["runs"]
    assert result["classes"][0][:3] == ["road", "palm_tree", "snake"]
    assert result["exemplars"] == 400
    assert result["last"] > 45  # chance is 12.5
