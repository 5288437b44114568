import json
import shutil
from pathlib import Path

import pytest
from helpers import (
    KillAtEachStage,
    SimulatedKill,
    create_photo_model,
    load_photo_model,
    read_directory_files,
    write_photos,
)

import everlearn
from everlearn import ModelQualityWarning, UserError
from everlearn.photos.rebuild import make_rebuild_plan


def get_labels(photo_model):
    return {photo["source"]: photo["label"] for photo in photo_model.list_photos()}


def test_rebuild_replays_every_change(tmp_path, run_cli):
    archive = write_photos(tmp_path / "archive", "abcde", 6)
    create_photo_model(tmp_path / "old", archive, settings={"frozen.shrinkage": 0.3})
    old = load_photo_model(tmp_path / "old")
    old.rename("a", "zebra")
    old.merge(["b", "c"], "bc")
    old.retire(["d"])
    old.forget(archive / "a" / "a0-0.png", max_drop=100)
    (tmp_path / "relabelled" / "e").mkdir(parents=True)
    shutil.copy(archive / "a" / "a0-1.png", tmp_path / "relabelled" / "e")
    old.learn(tmp_path / "relabelled", relabel=True, max_drop=100)
    (archive / "e").rename(archive / "moved")
    files = read_directory_files(tmp_path / "old")

    options = ["--backbone", "mini", "--out", tmp_path / "new", "--set", "seed=1", "--json"]
    status, output, errors = run_cli("rebuild", tmp_path / "old", archive, *options)
    assert status == 0, errors
    assert "Warning" not in errors
    result = json.loads(output)
    new = load_photo_model(tmp_path / "new")
    assert new.classes == old.classes == ("zebra", "bc", "e")
    assert get_labels(new) == get_labels(old)
    assert new.learner.state.label_map.output_names == ("zebra", "bc", "bc", "e")
    assert new.learner.plan.method.shrinkage == 0.3
    assert result["missing"] == []
    assert result["unused"] == 7
    assert result["old"]["images"] == result["new"]["images"] == 23
    assert result["new"]["measure"].startswith("cross-validation")
    assert read_directory_files(tmp_path / "old") == files
    assert everlearn.info(tmp_path / "new")["version"] == 1

    with pytest.raises(UserError, match="renamed to 'zebra'"):
        new.learn(write_photos(tmp_path / "former", "a", 1, seed=1))
    with pytest.warns(UserWarning, match="were retired"):
        new.learn(write_photos(tmp_path / "retired", "d", 2, seed=1), max_drop=100)


def test_missing_photos_are_named_and_count_against_the_new_model(model, tmp_path, run_cli):
    archive = write_photos(tmp_path / "archive", "ab")
    (archive / "a" / "a0-3.png").unlink()
    check = write_photos(tmp_path / "check", "abc", 2, seed=1)
    shutil.copy(archive / "a" / "a0-0.png", check / "a")
    options = ["--backbone", "mini", "--out", tmp_path / "new", "--check", check]
    status, output, errors = run_cli("rebuild", model, archive, *options)

    assert status == 0, errors
    assert "it is a training photo too" in errors
    assert "lacks 1 class" in errors
    assert all(name in output for name in ["a/a0-3.png", *(f"c/c0-{i}.png" for i in range(12))])
    rows = {row[0]: row[3:5] for row in map(str.split, output.splitlines())}
    assert rows["old"] == ["100.0", "6"]
    assert rows["new"] == ["66.7", "6"]


def test_rebuild_with_another_method_warns_of_different_photos(model, tmp_path):
    settings = {"photo_size": 16, "epochs": 1, "memory": 60, "held_out": 0.2}
    with pytest.warns(ModelQualityWarning, match="not comparable"):
        result = load_photo_model(model).rebuild(
            write_photos(tmp_path / "archive", "abc"),
            backbone="mini",
            out=tmp_path / "new",
            method="balanced",
            settings=settings,
        )
    assert result["new"]["measure"] == "stored photos that are never trained on"
    assert load_photo_model(tmp_path / "new").learner.state.memory.classes == ("a", "b", "c")


def test_plan_of_a_released_model_keeps_its_settings(tmp_path):
    stored = Path(__file__).parent.parent / "stored" / "ab4f565" / "tagfex"
    old = everlearn.Learner.load(shutil.copytree(stored, tmp_path / "old"), device="cpu")
    plan = make_rebuild_plan(old, "resnet32", None, None, None, {})
    assert plan.method_name == "tagfex"
    assert plan.settings.backbone == "resnet32"
    assert plan.settings.memory == old.plan.settings.memory != 2000


def test_failed_rebuild_leaves_no_model(model, tmp_path):
    old = load_photo_model(model)
    archive = write_photos(tmp_path / "archive", "abc")
    out = tmp_path / "new"
    with pytest.raises(UserError, match="holds a model already"):
        old.rebuild(archive, backbone="mini", out=model)
    with pytest.raises(UserError, match="none that the model has learned"):
        old.rebuild(write_photos(tmp_path / "other", "a", 1, seed=1), backbone="mini", out=out)
    progress = KillAtEachStage()
    progress.stopped_in += ["find copies", "read"]
    with pytest.raises(SimulatedKill):
        old.rebuild(archive, backbone="mini", out=out, progress=progress)
    assert not out.exists()
