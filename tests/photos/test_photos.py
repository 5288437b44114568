"""Learning from, predicting on and evaluating directories of photos."""

import contextlib
import itertools
import re
import shutil

import pytest
import torch
from helpers import (
    TRANSFORMER_METHODS,
    KillAtEachStage,
    SimulatedKill,
    assert_tensors_equal,
    create_photo_model,
    get_skip_reasons,
    get_state_tensors,
    load_photo_model,
    make_images,
    read_directory_files,
    write_photos,
)
from PIL import Image

import everlearn
from everlearn import Progress, UpdateRefused, UserError, registry
from everlearn.data.transforms.augment import augment_images
from everlearn.training import stages

pytestmark = [
    pytest.mark.filterwarnings("ignore:No images are held out", "ignore:TLC is left"),
    pytest.mark.usefixtures("shallow_backbone"),
]


@pytest.fixture
def test_directory(tmp_path):
    return write_photos(tmp_path / "test", "abc", 5, seed=9)


def predict_confidences(model, photos):
    results = load_photo_model(model).predict(photos, top=99)
    return [{entry["label"]: entry["confidence"] for entry in result["top"]} for result in results]


@pytest.mark.parametrize("addons", [[], ["exits"]])
def test_any_order_of_updates_gives_the_same_model_as_a_single_update(
    tmp_path, test_directory, addons
):
    parts = [("cd", 1), ("ab", 2), ("ac", 3)]
    for names, seed in parts:
        write_photos(tmp_path / "all", names, seed=seed)
    create_photo_model(tmp_path / "together", tmp_path / "all", addons=addons)
    expected = predict_confidences(tmp_path / "together", test_directory)
    for number, (first, *later) in enumerate(itertools.permutations(parts)):
        model = tmp_path / str(number)
        create_photo_model(
            model, write_photos(tmp_path / first[0], first[0], seed=first[1]), addons=addons
        )
        for names, seed in later:
            load_photo_model(model).learn(
                write_photos(tmp_path / names, names, seed=seed), max_drop=100
            )
        assert predict_confidences(model, test_directory) == [
            pytest.approx(confidences, abs=1e-4) for confidences in expected
        ]


def test_frozen_stores_no_photo_and_its_backbone_once(model, tmp_path):
    load_photo_model(model).learn(write_photos(tmp_path / "more", "d"))
    first, second = (
        load_photo_model(model).store.read_manifest(version)["files"] for version in (1, 2)
    )
    assert first["backbone"] == second["backbone"]
    assert everlearn.info(model)["stored_images"] == 0
    state = load_photo_model(model).learner.state
    assert len(state.memory) == len(state.held_out) == 0


def test_the_same_photo_again_is_not_counted_twice(model, tmp_path):
    again = write_photos(tmp_path / "again", "abc")
    (again / "a" / "a0-0.png").rename(again / "a" / "renamed.png")
    before = read_directory_files(model)
    update = load_photo_model(model).learn(again)
    assert update["learned"] == {}
    assert set(get_skip_reasons(update).values()) == {"it is learned already"}
    assert read_directory_files(model) == before

    write_photos(again, "a", 2, seed=1)
    shutil.copy(again / "a" / "a1-0.png", again / "a" / "copy.png")
    assert load_photo_model(model).learn(again)["learned"] == {"a": 2}
    assert load_photo_model(model).learner.state.estimator.counts.tolist() == [
        3 * 14,
        3 * 12,
        3 * 12,
    ]


def test_a_photo_in_two_classes_is_a_conflict_with_both_paths(model, tmp_path):
    photos = write_photos(tmp_path / "photos", "de")
    shutil.copy(photos / "d" / "d0-0.png", photos / "e" / "copy.png")
    write_photos(photos, "a", 1, rename=lambda name: "e")
    update = load_photo_model(model).learn(photos)
    reasons = get_skip_reasons(update)
    assert update["learned"] == {"d": 11, "e": 12}
    assert "copy.png" in reasons["d0-0.png"]
    assert "d0-0.png" in reasons["copy.png"]
    assert reasons["a0-0.png"].startswith("conflict: it is 'e', but was learned as 'a' (--relabel")


def test_a_known_class_is_extended_and_a_new_one_may_sort_first(model, tmp_path, test_directory):
    photos = write_photos(tmp_path / "photos", "bd", seed=1, rename={"b": "b", "d": "AAA"}.get)
    update = load_photo_model(model).learn(photos)
    assert (update["new"], load_photo_model(model).classes) == (["AAA"], ("a", "b", "c", "AAA"))
    assert load_photo_model(model).evaluate(test_directory)["accuracy"] == 100


def test_broken_files_are_shown_before_training_and_prediction_continues(model, tmp_path):
    photos = write_photos(tmp_path / "photos", "d", 3)
    (photos / "d" / "empty.jpg").touch()
    (photos / "d" / "cut.png").write_bytes((photos / "d" / "d0-0.png").read_bytes()[:200])
    events = []

    class Recorder(Progress):
        def photos_found(self, counts, new, skipped):
            events.append((counts, sorted(path.name for path, _ in skipped)))

        def stage_advanced(self, stage, done, total):
            events.append(stage)

    load_photo_model(model).learn(photos, progress=Recorder())
    assert events.index(({"d": 3}, ["cut.png", "empty.jpg"])) < events.index("solve")
    results = load_photo_model(model).predict([photos, tmp_path / "gone.jpg"])
    assert [result.get("label") for result in results] == [None, "d", "d", "d", None, None]
    assert set(results[0]) == {"path", "error"}


def test_a_rotated_photo_is_upright_in_training_exemplars_and_prediction(tmp_path):
    upright = write_photos(tmp_path / "upright", "ab", 4)
    exif = Image.Exif()
    exif[0x0112] = 6
    rotated = shutil.copytree(upright, tmp_path / "rotated")
    for path in rotated.glob("*/*"):
        Image.open(path).transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)
    for photos in (upright, rotated):
        create_photo_model(tmp_path / f"{photos.name} model", photos, "replay")
    one, other = (
        load_photo_model(tmp_path / f"{name} model").learner.state
        for name in ("upright", "rotated")
    )
    assert torch.equal(one.memory.pixels.decode_all(), other.memory.pixels.decode_all())
    assert predict_confidences(tmp_path / "upright model", upright) == predict_confidences(
        tmp_path / "rotated model", rotated
    )


@pytest.mark.parametrize("method", ["frozen", "balanced"])
def test_tiny_classes_are_learned_beside_a_large_one(tmp_path, method):
    photos = tmp_path / "photos"
    for name, count in {"a": 300, "b": 10, "c": 3, "d": 1}.items():
        write_photos(photos, name, count)
    create_photo_model(
        tmp_path / "model", photos, method, {} if method == "frozen" else {"epochs": 6}
    )
    scores = load_photo_model(tmp_path / "model").evaluate(
        write_photos(tmp_path / "test", "abcd", 5, seed=9)
    )
    assert min(score["accuracy"] for score in scores["classes"].values()) >= 80


def test_with_one_photo_per_class_the_regression_is_reported_as_unmeasured(
    tmp_path, test_directory
):
    create_photo_model(tmp_path / "model", write_photos(tmp_path / "first", "ab", 1))
    update = load_photo_model(tmp_path / "model").learn(write_photos(tmp_path / "second", "c", 1))
    assert (update["calibrated"], update["gate"]["measure"]) == (False, None)
    assert update["gate"]["classes"]["a"] == {
        "before": None,
        "after": None,
        "images": 0,
        "taken_by": {},
    }
    assert load_photo_model(tmp_path / "model").evaluate(test_directory)["accuracy"] == 100


def test_an_unseen_class_is_flagged_and_gets_low_confidence(model, tmp_path, test_directory):
    known = load_photo_model(model).predict(test_directory)
    unseen = load_photo_model(model).predict(write_photos(tmp_path / "x", "z"))
    assert sum(result["unknown"] for result in known) <= 3
    assert all(result["unknown"] and result["confidence"] < 0.5 for result in unseen)


def test_evaluation_matches_by_name_and_skips_training_photos_and_unknown_classes(model, tmp_path):
    test_directory = write_photos(tmp_path / "test", "bz", 4, seed=9)
    (test_directory / "a").mkdir()
    trained_on = write_photos(tmp_path / "old", "b", 1) / "b" / "b0-0.png"
    trained_on.rename(test_directory / "b" / "renamed.png")
    scores = load_photo_model(model).evaluate(test_directory)
    assert (scores["accuracy"], scores["images"]) == (100, 4)
    assert scores["classes"]["a"] == {"accuracy": None, "images": 0}
    reasons = get_skip_reasons(scores)
    assert reasons["renamed.png"] == "it is a training photo too"
    assert "is empty" in reasons["a"]
    assert "no class 'z'" in reasons["z9-0.png"]
    with pytest.raises(UserError, match="training photo too"):
        load_photo_model(model).evaluate(write_photos(tmp_path / "old", "abc"))


def write_conflicting_classes(directory):
    """Write photos of the classes a and b under new names, which lowers the accuracy of a and b."""
    return write_photos(directory, "ab", 40, seed=5, rename="copy of {}".format)


@pytest.mark.parametrize("checked", [False, True])
@pytest.mark.parametrize("method", ["frozen", "replay"])
def test_a_harmful_update_is_refused_until_it_is_accepted(
    tmp_path, test_directory, method, checked
):
    model = tmp_path / "model"
    create_photo_model(
        model,
        write_photos(tmp_path / "first", "abc", 40),
        method,
        {} if method == "frozen" else {"epochs": 6},
    )
    photos = write_conflicting_classes(tmp_path / "conflicting")
    check = test_directory if checked else None
    before = read_directory_files(model)
    with pytest.raises(UpdateRefused, match=r"`max_drop=\d+` to accept") as refusal:
        load_photo_model(model).learn(photos, check=check)
    change = refusal.value.change
    assert read_directory_files(model) == before
    assert ("--check" in change["measure"]) == checked
    assert change["classes"]["c"]["after"] == 100 > change["after"]
    suggested_limit = int(re.search(r"(\d+)` to accept", str(refusal.value))[1])
    assert (
        load_photo_model(model).learn(photos, check=check, max_drop=suggested_limit)["gate"]
        == change
    )


def test_regression_check_detects_many_mislabelled_photos_of_a_known_class(model, tmp_path):
    mislabelled = write_photos(tmp_path / "mislabelled", "b", 300, seed=1, rename=lambda name: "a")
    with pytest.raises(UpdateRefused) as refusal:
        load_photo_model(model).learn(mislabelled)
    assert refusal.value.change["classes"]["b"]["after"] < 75


def test_regression_check_excludes_training_photos(model, tmp_path):
    photos = write_photos(tmp_path / "photos", "ad", seed=1)
    with pytest.raises(UserError, match="No photo can be scored"):
        load_photo_model(model).learn(photos, check=photos)


def test_checkpoint_of_a_refused_update_is_reused_and_does_not_block_another_update(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(stages, "CHECKPOINT_SECONDS", 0)
    model = tmp_path / "model"
    create_photo_model(
        model,
        write_photos(tmp_path / "first", "abc", 40),
        "replay",
        {"epochs": 6},
    )
    with pytest.raises(UpdateRefused):
        load_photo_model(model).learn(write_conflicting_classes(tmp_path / "conflicting"))
    other = shutil.copytree(model, tmp_path / "other")
    assert load_photo_model(other).learn(write_photos(tmp_path / "good", "d"))["version"] == 2
    monkeypatch.setattr(stages, "Trainer", None)
    assert load_photo_model(model).learn(tmp_path / "conflicting", max_drop=100)["version"] == 2


SAME_STAGES_AS_FECAM = ("simplecil", "ranpac", "acil", "fetril")
# With DLC, one method for each kind of head, and those that use their memory in their own way.
# test_conformance.py combines every method with the add-ons.
METHODS_WITH_DLC = ("balanced", "icarl", "lucir", "podnet", "bic", "derpp", "gdumb")


@pytest.mark.parametrize(
    "method", [name for name in registry.REGISTRY["methods"] if name not in SAME_STAGES_AS_FECAM]
)
def test_every_method_learns_from_photos(tmp_path, method):
    method_class = registry.load_component("methods", method)
    model = tmp_path / "model"
    addons = [
        name
        for name in ("dlc", "exits")
        if not registry.load_component("addons", name).check_compatibility(method_class)
    ]
    if "dlc" in addons and method not in METHODS_WITH_DLC:
        addons = []
    forgets = method_class.uses_gradients and not method_class.keeps_exemplars
    forgets &= not method_class.freezes_backbone
    settings = {"quality": 50}
    if method_class.uses_gradients:
        settings["epochs"] = 3 if method in TRANSFORMER_METHODS else 8
    if method_class.keeps_exemplars:
        settings["memory"] = "6kB"
    create_photo_model(
        model, write_photos(tmp_path / "0", "ab", 16), method, settings, addons=addons
    )
    for names in ("cd", "ef"):
        photos = write_photos(tmp_path / names, names, 16)
        load_photo_model(model).learn(photos, max_drop=100)
        shutil.rmtree(photos)
    test_directory = write_photos(tmp_path / "test", "ef" if forgets else "abcdef", 5, seed=9)
    if forgets:  # without rehearsal the tasks' logits are not comparable, so score the last
        load_photo_model(model).retire(list("abcd"))
    assert load_photo_model(model).evaluate(test_directory)["accuracy"] >= (
        50 if method == "ssil" else 75
    )
    if addons:
        assert load_photo_model(model).evaluate(test_directory, compute=0.7)["compute"] < 1
    tensors = get_state_tensors(load_photo_model(model).learner.state)
    pattern = r"(memory|held_out)\.(files|lengths|labels|tensors\..+)"
    stored = sum(tensor.nbytes for name, tensor in tensors.items() if re.fullmatch(pattern, name))
    if not method_class.keeps_exemplars:
        assert stored == 0
    elif method != "joint":
        assert 4_500 < stored <= 6_000  # each class's two budgets round down to whole images


def test_stored_photos_equal_the_training_inputs(tmp_path, monkeypatch):
    trained = set()

    def record_and_augment(pixels, *options):
        trained.update(image.numpy().tobytes() for image in pixels)
        return augment_images(pixels, *options)

    monkeypatch.setattr("everlearn.training.batches.augment_images", record_and_augment)
    create_photo_model(
        tmp_path / "model", write_photos(tmp_path / "photos", "ab", 40), "replay", {"held_out": 0}
    )
    stored = load_photo_model(tmp_path / "model").learner.state.memory.pixels.decode_all()
    assert {image.numpy().tobytes() for image in stored} < trained


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_interrupted_learn_resumes_to_bit_identical_weights(tmp_path, monkeypatch, optimizer):
    monkeypatch.setattr(stages, "CHECKPOINT_SECONDS", 0)
    photos = write_photos(tmp_path / "photos", "ab", 30)
    interrupter = KillAtEachStage()
    options = {"settings": {"first.optimiser": optimizer, "first.lr": 0.01}, "addons": ["dlc"]}
    create_photo_model(tmp_path / "uninterrupted", photos, "wa", **options)
    while not load_photo_model(tmp_path / "interrupted").classes:
        with contextlib.suppress(SimulatedKill):
            create_photo_model(
                tmp_path / "interrupted", photos, "wa", progress=interrupter, **options
            )
    assert {"read", "train", "dlc", "herd"} <= set(interrupter.stopped_in)
    resumed = get_state_tensors(load_photo_model(tmp_path / "interrupted").learner.state)
    expected = get_state_tensors(load_photo_model(tmp_path / "uninterrupted").learner.state)
    assert_tensors_equal(resumed, expected)


def test_a_model_keeps_its_architecture_but_may_change_its_schedule(tmp_path):
    model = tmp_path / "model"
    create_photo_model(model, write_photos(tmp_path / "first", "ab"), "wa")
    photos = write_photos(tmp_path / "second", "c")
    for options in (
        {"method": "frozen"},
        {"addons": ["exits"]},
        {"settings": {"backbone": "ours"}},
    ):
        with pytest.raises(UserError, match="started with other settings"):
            load_photo_model(model).learn(photos, **options)
    load_photo_model(model).learn(photos, method="wa", settings={"epochs": 3, "memory": 9})
    assert everlearn.info(model)["settings"]["later.epochs"] == 3
    assert everlearn.info(model)["stored_images"] <= 9


def test_one_model_learns_arrays_and_photos_in_either_order(tmp_path, test_directory):
    create_photo_model(
        tmp_path / "photos first",
        write_photos(tmp_path / "ab", "ab", 30),
        "balanced",
        {"epochs": 6},
    )
    load_photo_model(tmp_path / "photos first").learner.learn(make_images("c"))
    arrays_first = everlearn.Learner(
        tmp_path / "arrays first", load_photo_model(tmp_path / "photos first").learner.plan
    )
    arrays_first.learn(make_images("c"))
    load_photo_model(tmp_path / "arrays first").learn(tmp_path / "ab")
    for name in ("photos first", "arrays first"):
        assert load_photo_model(tmp_path / name).evaluate(test_directory)["accuracy"] >= 90
