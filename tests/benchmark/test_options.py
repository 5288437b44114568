"""Every accepted option and setting has its effect, or is refused."""

import json
import re

import pytest
from helpers import QUICK_SETTINGS, make_dataset, read_directory_files, write_photos, write_shards

import everlearn
from everlearn import Plan, UserError

QUICK_OPTIONS = ["--backbone", "mini", "--epochs", 1]


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("data"), make_dataset("abcd"))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run nowhere --inc 2 --inc=5", "--inc is given as both 2 and 5"),
        ("run nowhere --out a --out b", "--out is given as both a and b"),
        ("learn model photos --labels a.csv --labels b.csv", "--labels is given as both"),
        ("prune model --keep 3 --keep 1", "--keep is given as both 3 and 1"),
        ("classes merge model a b --into c --into d", "--into is given as both c and d"),
        ("reproduce dlc-gate --data cifar100=a --data cifar100=b", "given as both a and b"),
        ("reproduce dlc-gate --data cifar100", "KEY=VALUE"),
        ("reproduce dlc-gate --data tiny-imagenet=a --estimate", "tiny-imagenet has no effect"),
        ("reproduce dlc-gate --data cifar100=a --class-list b", "--class-list has no effect"),
        ("reproduce dlc-gate --list --epochs 1", "--epochs has no effect with --list"),
        ("run nowhere --slurm mem --slurm mem=1G", "both with and without a value"),
        ("run nowhere --inc 2 --inc 2", "does not exist"),
    ],
)
def test_no_option_is_dropped(run_cli, tmp_path, monkeypatch, command, message):
    monkeypatch.chdir(tmp_path)
    exit_code, _, stderr = run_cli(*command.split())
    assert exit_code == 2
    assert message in stderr
    assert read_directory_files(tmp_path) == {}


@pytest.mark.parametrize(
    ("names", "settings"),
    [
        ("finetune", {"held_out": 0.2}),
        ("frozen", {"later.lr": 0.1}),
        ("frozen", {"augment.shift": 2}),
        ("frozen", {"photo_size": 32}),
        ("frozen exits", {"exits.heads": "published"}),
        ("gdumb", {"later.epochs": 3}),
        ("mkd", {"first.cropped": 0.5}),
        ("wa", {"later.milestones": "0.5"}),
        ("wa", {"later.decay_factor": 0.5}),
        ("wa", {"memory_per_class": 5, "memory": 100}),
        ("wa", {"first.optimiser": "adamw", "first.nesterov": True}),
        ("wa", {"locked": 1, "later.filter_lr": 0.1}),
        ("wa", {"augment.flip": False, "mirror": True}),
        ("wa", {"augment.auto_until": 0.5}),
        ("wa", {"augment.shift": 0, "augment.fill": "zero"}),
        ("wa dlc", {"dlc.gate": False, "dlc.gate_width": 8}),
        ("wa dlc", {"dlc.plugins": 0, "dlc.rank": 4}),
        ("replay dlc", {"dlc.distillation": 2}),
        ("icarl dlc", {"dlc.recalibrate": True}),
        ("icarl inter-intra", {"icarl.distillation": 2}),
        ("balanced", {"balanced.distillation": 0, "balanced.temperature": 2}),
    ],
)
def test_a_setting_without_effect_is_refused_unless_it_is_stored(names, settings):
    method, *addons = names.split()
    *other_keys, key = settings
    with pytest.raises(UserError, match=f"{re.escape(key)} has no effect"):
        Plan.make(method, addons, None, settings)
    Plan.make(method, addons, None, {other: settings[other] for other in other_keys})
    stored = Plan.make(method, addons, defaults=settings).to_dict()
    assert Plan.from_dict(stored).with_overrides(settings).to_dict() == stored


@pytest.mark.parametrize(
    ("names", "settings"),
    [
        ("wa", {"later.decay": "steps", "later.milestones": "0.5"}),
        ("wa", {"first.optimiser": "adamw", "first.nesterov": False}),
        ("wa dlc", {"dlc.recalibrate": True, "dlc.distillation": 2, "dlc.gate_width": 8}),
        ("gdumb dlc", {"later.weight_decay": 0.1}),
        ("joint", {"memory": "1MB"}),
    ],
)
def test_a_setting_with_an_effect_is_accepted(names, settings):
    method, *addons = names.split()
    assert Plan.make(method, addons, None, settings) != Plan.make(method, addons)


def test_one_memory_limit_and_epoch_count_serve_every_method_of_a_comparison():
    for method in ("lwf", "joint", "frozen"):
        assert Plan.make(method, settings={"memory": 100, "epochs": 3}).settings.memory == 100


@pytest.mark.parametrize("key", ["memory", "epochs"])
def test_a_frozen_photo_model_refuses_a_memory_and_epochs(key, run_cli, tmp_path):
    photos = write_photos(tmp_path / "photos", "ab", 1)
    exit_code, _, stderr = run_cli("learn", tmp_path / "model", photos, f"--{key}", 100)
    assert exit_code == 2
    assert f"{key} has no effect: frozen" in stderr


def test_a_revision_refuses_what_later_tasks_do_not_read():
    with pytest.raises(UserError, match=r"first\.lr has no effect.*later"):
        Plan.make().with_overrides({"first.lr": 0.5})
    with pytest.raises(UserError, match="epochs has no effect"):
        Plan.make("frozen").with_overrides({"epochs": 9})
    assert Plan.make("gdumb").with_overrides({"first.lr": 0.5}).settings.first.lr == 0.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--method lwf --method ewc --set held_out=0.1", "held_out has no effect: lwf keeps no"),
        ("--set quality=50", "quality has no effect"),
        ("--base 4 --inc 2", "--inc 2 has no effect"),
        ("--method joint --budget 1MB", "cannot limit joint"),
        ("--classes top", "--classes has no effect"),
    ],
)
def test_run_refuses_an_option_without_effect(run_cli, data_directory, tmp_path, options, message):
    exit_code, _, stderr = run_cli(
        "run", data_directory, "--out", tmp_path, *QUICK_OPTIONS, *options.split()
    )
    assert exit_code == 2
    assert message in stderr
    assert read_directory_files(tmp_path) == {}


def test_run_refuses_a_photo_size_for_images_that_it_does_not_resize(tmp_path):
    with pytest.raises(UserError, match="photo_size has no effect"):
        everlearn.run(make_dataset("abcd"), tmp_path, settings=QUICK_SETTINGS | {"photo_size": 32})


def test_one_memory_serves_several_methods_and_later_commands(tmp_path):
    options = {"settings": QUICK_SETTINGS | {"epochs": 1}, "tasks": 1}
    everlearn.run(make_dataset("abcd"), tmp_path, methods=["lwf", "wa"], **options)
    results = everlearn.run(make_dataset("abcd"), tmp_path, methods=["finetune"], **options)
    assert [run["exemplars"] for run in results["runs"]] == [0, 60, 0]


def test_run_takes_the_class_level_and_the_photo_size_and_shows_the_classes(run_cli, tmp_path):
    for split, seed in (("train", 0), ("test", 9)):
        write_photos(tmp_path / split / "fruit", "ab", 2, seed)
        write_photos(tmp_path / split / "drink", "cd", 2, seed)
    options = ["--classes", "leaf", "--set", "photo_size=24", "--tasks", 1, "--json"]
    exit_code, stdout, stderr = run_cli(
        "run", tmp_path, "--out", tmp_path / "out", *QUICK_OPTIONS, *options
    )
    assert exit_code == 0
    assert "Found 4 classes: a, b, c, d" in stderr
    (result,) = json.loads(stdout)["runs"]
    assert result["memory_bytes"] == 4 * 24 * 24 * 3
