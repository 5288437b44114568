"""Listing, auditing, relabelling and forgetting learned photos."""

import hashlib
import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import (
    SimulatedKill,
    assert_tensors_equal,
    create_photo_model,
    get_skip_reasons,
    load_photo_model,
    make_images,
    make_learner,
    read_directory_files,
    write_photos,
)

import everlearn
from everlearn import Images, ModelQualityWarning, UpdateRefused, UserError
from everlearn.cli.photo_tables import print_regression
from everlearn.core import Estimator
from everlearn.methods.frozen import sample
from everlearn.methods.frozen.estimator import GaussianEstimator
from everlearn.serialization.state import serialize_state
from everlearn.storage import writer

STORED = Path(__file__).parents[1] / "stored" / "ab4f565"
TEST_PIXELS = make_images("abcd", 3, seed=9).pixels


@pytest.fixture
def photos(tmp_path):
    """The photos that the fixture `model` has learned."""
    return write_photos(tmp_path / "photos", "abc")


@pytest.fixture
def small_sample(monkeypatch):
    """Cross-validate only 8 of each class's 12 photos."""
    monkeypatch.setattr(sample, "_MAX_PER_CLASS", 8)


def move_files(paths, directory):
    directory.mkdir(parents=True, exist_ok=True)
    return [path.rename(directory / path.name) for path in list(paths)]


def read_all_bytes(directory):
    return b"".join(filter(None, read_directory_files(directory).values()))


def compute_digest(path):
    return hashlib.sha256(path.read_bytes()).digest()


def assert_same_predictions(directory, expected_directory, **options):
    actual = load_photo_model(directory).learner.predict(TEST_PIXELS, **options)
    expected = load_photo_model(expected_directory).learner.predict(TEST_PIXELS, **options)
    assert actual.classes == expected.classes
    torch.testing.assert_close(actual.probabilities, expected.probabilities, atol=1e-3, rtol=0)


def test_photos_lists_hash_source_current_label_and_version(model, tmp_path, run_cli):
    added = write_photos(tmp_path / "added", "d", 2, rename=lambda _: "é\x1b")
    load_photo_model(model).rename("a", "apple")
    everlearn.rollback(model)
    load_photo_model(model).learn(added)
    load_photo_model(model).rename("b", "berry")
    records = json.loads(run_cli("photos", model, "--json")[1])
    assert len(records) == 38
    assert {(record["label"], record["version"]) for record in records} == {
        ("a", 1),
        ("berry", 1),
        ("c", 1),
        ("é\x1b", 3),
    }
    assert records[-1]["source"] == "é\x1b/d0-1.png"
    assert records[-1]["hash"] == compute_digest(added / records[-1]["source"]).hex()[:16]
    assert "é\\x1b/d0-1.png" in run_cli("photos", model)[1]


@pytest.mark.usefixtures("small_sample")
def test_forget_and_prune_leave_the_tensors_of_a_model_that_never_saw_the_photos(photos, tmp_path):
    directory = tmp_path / "mistaken"
    secrets = move_files(write_photos(tmp_path, "d", 6).glob("d/*"), photos / "a" / "secret")
    create_photo_model(directory, photos, addons=["exits"], classes="top")
    model = load_photo_model(directory)
    model.rename("b", "b")
    stored_hashes = [compute_digest(path)[:8][::-1] for path in secrets]
    assert all(content in read_all_bytes(directory) for content in [b"secret", *stored_hashes])

    result = model.forget(photos / "a" / "secret")
    assert (result["version"], result["held_by"], result["exact"]) == (3, [1, 2], True)
    assert result["gate"]["images"] == 24
    assert model.forget(secrets)["version"] == 3
    everlearn.prune(directory, 1)
    assert not any(content in read_all_bytes(directory) for content in [b"secret", *stored_hashes])
    with pytest.raises(UserError, match="No version of the model has learned"):
        model.forget(secrets)

    shutil.rmtree(photos / "a" / "secret")
    create_photo_model(tmp_path / "clean", photos, addons=["exits"])
    actual = load_photo_model(directory).learner.state
    expected = load_photo_model(tmp_path / "clean").learner.state
    torch.testing.assert_close(serialize_state(actual)[1], serialize_state(expected)[1])


def test_forget_subtracts_close_ups_exactly():
    labels = torch.arange(3).repeat(100)
    features = [torch.randn(300, 2, width) + labels[:, None, None] for width in (4, 8)]
    hashes = torch.randperm(300)
    names = dict.fromkeys(range(300), "")
    images = Images(torch.empty(300, 0, 0, 3), labels, tuple("abc"), hashes, source_names=names)
    empty = GaussianEstimator.create_empty([4, 8], shrinkage=0.1, view_count=2)
    actual = empty.update(images, [features]).remove_images(hashes[250:])
    expected = empty.update(images.select_rows(slice(250)), [[x[:250] for x in features]])
    assert_tensors_equal(actual.to_tensors(), expected.to_tensors())


@pytest.mark.usefixtures("small_sample")
def test_audit_finds_swapped_labels_and_relabel_corrects_them(photos, tmp_path, run_cli):
    create_photo_model(tmp_path / "clean", photos)
    swapped = move_files([photos / "a" / "a0-3.png"], photos / "b")
    swapped += move_files([photos / "c" / "c0-5.png"], photos / "a")
    directory = tmp_path / "mistaken"
    update = create_photo_model(directory, photos)
    expected = {("b/a0-3.png", "b", "a"), ("a/c0-5.png", "a", "c")}
    audit = json.loads(run_cli("audit", directory, "--json")[1])
    for suspects in (update["suspects"], audit["suspects"]):
        assert {(x["source"], x["label"], x["looks_like"]) for x in suspects} == expected
    assert (audit["images"], audit["unscored"]) == (36, 0)
    assert "Listed 5 of 36 audited photos" in run_cli("audit", directory, "--top", 5)[1]

    for path in swapped:
        move_files([path], tmp_path / "corrected" / path.name[0])
    shutil.rmtree(photos)
    status, stdout, _ = run_cli("learn", directory, tmp_path / "corrected", "--relabel")
    assert not status
    assert "Version 2 learned 2 photos (2 relabelled)" in stdout
    assert_same_predictions(directory, tmp_path / "clean")
    model = load_photo_model(directory)
    assert model.audit()["suspects"] == []
    assert model.learn(tmp_path / "corrected", relabel=True)["version"] == 2
    assert [record["version"] for record in model.list_photos()] == [1] * 34 + [2] * 2


def test_class_that_loses_its_last_photo_is_retired(model, photos, tmp_path, run_cli):
    move_files(photos.glob("b/*"), photos / "d")
    update = load_photo_model(model).learn(photos, relabel=True)
    assert (update["new"], update["retired"], update["relabelled"]) == (["d"], ["b"], 12)
    status, stdout, _ = run_cli("forget", model, photos / "a")
    assert not status
    assert "are retired: a" in stdout
    assert "still hold them: 1, 2" in stdout
    shutil.rmtree(photos / "a")
    create_photo_model(tmp_path / "clean", photos)
    assert_same_predictions(model, tmp_path / "clean")
    with pytest.raises(UserError, match="none of the model's classes"):
        load_photo_model(model).forget(photos)


def test_relabel_exchanges_two_whole_classes(model, photos, tmp_path):
    load_photo_model(model).retire(["c"])
    exchanged = write_photos(tmp_path / "exchanged", "ab", rename={"a": "b", "b": "a"}.get)
    with pytest.warns(ModelQualityWarning, match="not measured"):
        load_photo_model(model).learn(exchanged, relabel=True)
    assert load_photo_model(model).predict(photos / "a")[0]["label"] == "b"


def test_forget_takes_hashes_and_reports_what_it_skips(model, photos, tmp_path, run_cli):
    unknown = write_photos(tmp_path / "unknown", "d", 1)
    full_hash = compute_digest(photos / "a" / "a0-0.png").hex()
    short_hash = compute_digest(photos / "b" / "b0-0.png").hex()[:16]
    options = ["--hash", full_hash, "--hash", short_hash, "--json"]
    result = json.loads(run_cli("forget", model, unknown, *options)[1])
    assert [record["source"] for record in result["forgotten"]] == ["a/a0-0.png", "b/b0-0.png"]
    assert get_skip_reasons(result) == {"d0-0.png": "the current version has not learned it"}
    assert load_photo_model(model).learn(photos)["learned"] == {"a": 1, "b": 1}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "No photo is given"), (["--hash", "12"], "not the hash"), (["x.png"], "does not exist")],
)
def test_forget_refuses_bad_input(model, run_cli, arguments, message):
    status, _, stderr = run_cli("forget", model, *arguments)
    assert status == 2
    assert message in stderr


def test_refused_or_killed_corrections_change_nothing(model, photos, tmp_path, monkeypatch):
    move_files(write_photos(tmp_path, "d").glob("d/*"), tmp_path / "added" / "a")
    load_photo_model(model).learn(tmp_path / "added")
    check = write_photos(tmp_path / "check", "ad", 4, seed=1, rename=lambda _: "a")
    files = read_directory_files(model)
    with pytest.raises(UpdateRefused, match="max_drop"):
        load_photo_model(model).forget(tmp_path / "added", check=check)
    assert read_directory_files(model) == files

    def raise_interruption(*_):
        raise SimulatedKill

    monkeypatch.setattr(writer, "rename_file", raise_interruption)
    move_files([photos / "a" / "a0-0.png"], photos / "b")
    with pytest.raises(SimulatedKill):
        load_photo_model(model).forget(photos / "c")
    with pytest.raises(SimulatedKill):
        load_photo_model(model).learn(photos, relabel=True)
    assert read_directory_files(model) == files


def test_tuned_method_drops_stored_photos_and_warns_about_its_weights(photos, tmp_path):
    directory = tmp_path / "tuned"
    create_photo_model(directory, photos, "replay", {"epochs": 1})
    before = load_photo_model(directory).learner.state
    records = load_photo_model(directory).list_photos()
    sources = dict(zip(before.seen.content_hashes.tolist(), records, strict=True))
    paths = [photos / sources[int(x.files[0])]["source"] for x in (before.memory, before.held_out)]
    with pytest.warns(ModelQualityWarning) as caught:
        result = load_photo_model(directory).forget(paths)
    assert any("learned from the forgotten photos" in str(x.message) for x in caught)
    assert (result["exact"], result["erased_images"]) == (False, 2)
    after = load_photo_model(directory).learner.state
    for old, new in ((before.memory, after.memory), (before.held_out, after.held_out)):
        assert torch.equal(new.pixels.pack_files(), old.pixels[1:].pack_files())

    relabelled_hash = after.memory.files[0]
    move_files([photos / sources[int(relabelled_hash)]["source"]], tmp_path / "corrected" / "c")
    with pytest.warns(ModelQualityWarning) as caught:
        load_photo_model(directory).learn(tmp_path / "corrected", relabel=True, max_drop=100)
    assert any("learned from the earlier labels" in str(x.message) for x in caught)
    memory = load_photo_model(directory).learner.state.memory
    assert memory.labels[memory.files == relabelled_hash].tolist() == [2]
    with pytest.raises(UserError, match="replay, does not cross-validate"):
        load_photo_model(directory).audit()


def test_estimator_that_cannot_subtract_a_photo_refuses(model, photos, monkeypatch):
    monkeypatch.setattr(GaussianEstimator, "remove_images", Estimator.remove_images)
    with pytest.raises(UserError, match="cannot subtract a single photo"):
        load_photo_model(model).forget(photos / "a" / "a0-0.png")


@pytest.mark.usefixtures("small_sample")
def test_model_that_kept_only_a_sample_forgets_only_those_photos(tmp_path):
    images = replace(make_images("ab", 12), files=torch.arange(24))
    learner = make_learner("frozen", folder=tmp_path)
    learner.learn(images)
    with pytest.raises(UserError, match="lacks the feature vectors of 1 of these"):
        learner.forget([0, 11])
    learner.forget([0])
    assert load_photo_model(tmp_path).audit()["unscored"] == 8


def test_models_of_an_earlier_release_forget_or_say_why_not(tmp_path):
    frozen = load_photo_model(shutil.copytree(STORED / "frozen-timm", tmp_path / "frozen"))
    record = frozen.list_photos()[0]
    assert (record["source"], record["version"]) == (None, None)
    assert frozen.forget(hashes=record["hash"], max_drop=100)["exact"]

    tuned = load_photo_model(shutil.copytree(STORED / "compressed-memory", tmp_path / "tuned"))
    with pytest.raises(UserError, match="without their file hashes"):
        tuned.forget(hashes=tuned.list_photos()[0]["hash"])


def test_learn_estimates_new_classes_and_names_the_class_that_took_photos(model, tmp_path):
    added = write_photos(tmp_path / "added", "ad", seed=1, rename={"a": "twin", "d": "d"}.get)
    update = load_photo_model(model).learn(added, max_drop=100)
    change = update["gate"]["classes"]["a"]
    assert change["taken_by"] == {"twin": round((100 - change["after"]) * 12 / 100)}
    assert update["estimate"]["classes"]["d"] == {"accuracy": 100, "images": 12, "taken_by": {}}
    assert list(update["estimate"]["classes"]["twin"]["taken_by"]) == ["a"]


def test_regression_table_of_a_thousand_classes_has_only_the_worst_changes(capsys):
    changes = {
        f"class{index}": {"before": 100, "after": 100, "images": 8, "taken_by": {}}
        for index in range(1000)
    }
    for index in range(40):
        changes[f"class{index}"] |= {"after": 99 - index, "taken_by": {"new": 2}}
    print_regression({"measure": "x", "before": 100, "after": 99, "images": 8, "classes": changes})
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 19
    assert lines[2].split() == ["class39", "8", "100.0", "60.0", "-40.0", "new", "(2)"]
    assert lines[-1].startswith("40 of 1000 measured classes changed.")


def test_forget_erases_a_photo_of_a_class_that_an_earlier_release_left_unerased(model, photos):
    learner = load_photo_model(model).learner
    label_map = learner.state.label_map.retire_classes(["c"])
    with learner.acquire_write_lock():
        learner._commit_state(replace(learner.state, label_map=label_map), "retired 1 class")
    result = load_photo_model(model).forget(photos / "c" / "c0-0.png")
    assert (result["version"], result["held_by"]) == (3, [1, 2])
    assert len(load_photo_model(model).learner.state.seen.content_hashes) == 24
