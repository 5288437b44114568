"""Results of the photo commands that must not be silently wrong."""

import csv
import json
import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from helpers import create_photo_model, load_photo_model, make_images, write_photos
from PIL import Image
from torch import nn

from everlearn import (
    ModelQualityWarning,
    PhotoModel,
    Progress,
    UpdateRefused,
    UserError,
    info,
    rollback,
)
from everlearn.export import convert

TINY_BACKBONE = ["--set=backbone=mini", "--set=pretrained=false", "--set=photo_size=16"]


@pytest.fixture
def test_directory(tmp_path):
    return write_photos(tmp_path / "test", "abc", 2, seed=9)


def write_conflicting_classes(directory):
    """Write photos of the classes a and b under new names, which lowers the accuracy of a and b."""
    return write_photos(directory, "ab", 40, seed=5, rename="copy of {}".format)


def write_tall_photos(directory, seed):
    """Write 16x64 photos whose class shows only in the top 16 rows."""
    for path in write_photos(directory, "abc", 6, seed).glob("*/*"):
        tall = Image.new("RGB", (16, 64), "gray")
        tall.paste(Image.open(path))
        tall.save(path)
    return directory


def flag_every_image_as_unknown(state):
    threshold = (
        state.serving.calibration.novelty_threshold + 100 * state.serving.calibration.novelty_scale
    )
    state.serving.calibration = replace(state.serving.calibration, novelty_threshold=threshold)


def get_quality_warnings(call):
    with warnings.catch_warnings(record=True, action="always") as caught:
        call()
    return [str(record.message) for record in caught if record.category is ModelQualityWarning]


def test_an_open_model_follows_the_current_version(model, tmp_path, test_directory):
    photo_model = load_photo_model(model)
    assert len(photo_model.predict(test_directory)[0]["top"]) == 3
    load_photo_model(model).retire("a")
    results = photo_model.predict(test_directory, csv=tmp_path / "out.csv")
    assert {entry["label"] for result in results for entry in result["top"]} == {"b", "c"}
    assert {result["version"] for result in results} == {2}
    rows = csv.DictReader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines())
    assert {row["version"] for row in rows} == {"2"}

    rollback(model)
    scores = photo_model.evaluate(test_directory)
    assert (scores["version"], scores["images"]) == (1, 6)
    load_photo_model(model).rename("a", "x")
    assert photo_model.learner.classes == ("x", "b", "c")
    rollback(model)
    assert photo_model.learn(write_photos(tmp_path / "more", "d"))["version"] == 4
    assert photo_model.classes == ("a", "b", "c", "d")


def test_an_open_model_survives_chdir_and_the_deletion_of_its_directory(
    model, test_directory, monkeypatch
):
    monkeypatch.chdir(model.parent)
    photo_model = load_photo_model(model.name)
    expected = photo_model.predict(test_directory)
    monkeypatch.chdir(test_directory)
    load_photo_model(model).rename("a", "x")
    assert photo_model.classes == ("x", "b", "c")
    rollback(model)
    assert photo_model.predict(test_directory) == expected

    shutil.rmtree(model)
    assert photo_model.predict(test_directory) == expected
    assert photo_model.classes == ("a", "b", "c")
    with pytest.raises(UserError, match="holds no model"):
        photo_model.rename("a", "x")
    with pytest.raises(UserError, match="has changed since"):
        photo_model.learn(test_directory)
    assert not model.exists()


@pytest.mark.filterwarnings("ignore:There is no photo to score")
def test_evaluating_photos_under_a_former_name_names_the_rename(model, test_directory):
    load_photo_model(model).rename("a", "x")
    skipped = load_photo_model(model).evaluate(test_directory)["skipped"]
    assert "'a', which was renamed to 'x'" in skipped[0]["reason"]


def test_a_model_with_a_module_as_backbone_reopens_with_that_module(tmp_path, test_directory):
    module = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten())
    photo_model = PhotoModel(tmp_path / "model", device="cpu", backbone=module)
    photo_model.learn(write_photos(tmp_path / "photos", "abc", 4))
    reopened = PhotoModel(tmp_path / "model", device="cpu", backbone=module)
    assert reopened.predict(test_directory) == photo_model.predict(test_directory)
    assert reopened.learn(write_photos(tmp_path / "more", "d", 4))["new"] == ["d"]
    with pytest.raises(UserError, match="backbone=module"):
        load_photo_model(tmp_path / "model")


def test_a_call_uses_one_version_while_another_thread_commits(model, test_directory):
    photo_model = load_photo_model(model)

    class ConcurrentRename(Progress):
        def stage_advanced(self, stage, done, total):
            if stage == "find copies":
                with ThreadPoolExecutor() as pool:
                    pool.submit(photo_model.rename, "a", "x").result()

    scores = photo_model.evaluate(test_directory, progress=ConcurrentRename())
    assert (scores["accuracy"], scores["version"]) == (100, 1)
    assert photo_model.classes == ("x", "b", "c")


def test_the_settings_of_a_refused_update_are_not_stored_later(model, tmp_path):
    photo_model = load_photo_model(model)
    with pytest.raises(UpdateRefused):
        photo_model.learn(write_conflicting_classes(tmp_path / "conflicting"), settings={"seed": 7})
    photo_model.rename("a", "x")
    assert info(model)["settings"]["seed"] == 0


def test_an_export_has_the_current_version_and_no_retired_row(model, tmp_path):
    photo_model = load_photo_model(model)
    retired_row = photo_model.learner.state.main.head.weight[1].detach().numpy()
    load_photo_model(model).retire("b")
    # A model from an earlier release keeps the row of a retired class.
    photo_model.learner.state.main.head.weight.data[1] = torch.from_numpy(retired_row)
    exported = photo_model.export(tmp_path / "model.onnx")
    graph = onnx.load(tmp_path / "model.onnx")
    metadata = {entry.key: json.loads(entry.value) for entry in graph.metadata_props}
    assert metadata["classes"] == ["a", "c"]
    assert metadata["version"] == exported["version"] == 2
    weights = [onnx.numpy_helper.to_array(tensor).ravel() for tensor in graph.graph.initializer]
    assert np.isin(retired_row, np.concatenate(weights)).mean() < 0.1


def test_an_export_keeps_the_ranking_of_very_unfamiliar_images(model, tmp_path):
    photo_model = load_photo_model(model)
    flag_every_image_as_unknown(photo_model.learner.state)
    exported = photo_model.export(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    confidence, unknown = session.run(None, {"pixels": make_images("abc", 1).pixels.numpy()})
    assert unknown.all()
    assert confidence.argmax(1).tolist() == [0, 1, 2]
    assert exported["agreement"] == 100


@pytest.mark.parametrize("int8", [False, True])
def test_an_export_with_another_ranking_is_not_written(model, tmp_path, monkeypatch, int8):
    def rotate_classes(segments, samples):
        for initializer in segments[-1].graph.initializer:
            values = onnx.numpy_helper.to_array(initializer)
            if values.ndim == 2 and 3 in values.shape:  # the head's weights
                rotated = np.roll(values, 1, axis=values.shape.index(3))
                initializer.CopyFrom(onnx.numpy_helper.from_array(rotated, initializer.name))
        return segments

    photo_model = load_photo_model(model)
    if int8:
        monkeypatch.setattr(convert, "quantize_segments", rotate_classes)
    else:  # every confidence is so small that an absolute tolerance accepts any ranking
        flag_every_image_as_unknown(photo_model.learner.state)
        trace = convert.trace_predictor

        def trace_with_rotation(*arguments):
            traced = trace(*arguments)
            rotate_classes(traced.segments, None)
            return traced

        monkeypatch.setattr(convert, "trace_predictor", trace_with_rotation)
    with pytest.raises(UserError, match="differs from torch"):
        photo_model.export(tmp_path / "model.onnx", int8=int8)
    assert not (tmp_path / "model.onnx").exists()


def test_outputs_that_are_not_finite_are_an_error(model, tmp_path, test_directory):
    photo_model = load_photo_model(model)
    photo_model.learner.state.main.head.weight.data.fill_(torch.nan)
    for call in (photo_model.predict, photo_model.evaluate):
        with pytest.raises(UserError, match="not finite"):
            call(test_directory)
    with pytest.raises(UserError, match="not finite"):
        photo_model.export(tmp_path / "model.onnx")


def test_classes_that_check_lacks_are_measured_on_held_out_photos(model, tmp_path):
    conflicting = write_conflicting_classes(tmp_path / "conflicting")
    with pytest.raises(UpdateRefused) as unchecked:
        load_photo_model(model).learn(conflicting)
    for photo_count in (1, 200):
        check = write_photos(tmp_path / f"check {photo_count}", "c", photo_count, seed=9)
        with pytest.raises(UpdateRefused) as checked:
            load_photo_model(model).learn(conflicting, check=check)
        changes = checked.value.change["classes"]
        assert changes["c"]["images"] == photo_count
        assert changes["a"] == unchecked.value.change["classes"]["a"]


def test_held_out_photos_do_not_dilute_a_drop_on_the_check_photos(model, tmp_path):
    conflicting = write_photos(
        tmp_path / "conflicting", "a", 40, seed=5, rename="copy of {}".format
    )
    check = write_photos(tmp_path / "check", "a", 20, seed=9)
    with pytest.raises(UpdateRefused, match="the `check` photos drops") as refusal:
        load_photo_model(model).learn(conflicting, check=check, max_drop=30)
    assert refusal.value.change["before"] - refusal.value.change["after"] < 30


def test_check_scores_a_first_update(run_cli, tmp_path, test_directory):
    photos = write_photos(tmp_path / "photos", "abc", 4)
    command = ["learn", tmp_path / "model", photos, *TINY_BACKBONE, "--check"]
    assert run_cli(*command, photos)[0] == 2
    status, stdout, _ = run_cli(*command, test_directory)
    assert status == 0
    assert "Accuracy 100.00% on 6 photos for version 1" in stdout


def test_a_first_update_far_from_square_is_squashed(tmp_path):
    photos = write_tall_photos(tmp_path / "photos", seed=0)
    test_photos = write_tall_photos(tmp_path / "test", seed=9)
    settings = {"photo_size": 32}
    create_photo_model(tmp_path / "model", photos, settings=settings)
    photo_model = load_photo_model(tmp_path / "model")
    assert photo_model.evaluate(test_photos)["accuracy"] == 100
    assert info(tmp_path / "model")["settings"]["frozen.close_up"] is False

    photo_model.learn(write_photos(tmp_path / "square", "d", 3), settings={"fit": "auto"})
    preprocess = load_photo_model(tmp_path / "model").learner.preprocess
    assert preprocess.to_dict()["fit"] == "squash"

    create_photo_model(tmp_path / "cropped", photos, settings=settings | {"fit": "crop"})
    assert load_photo_model(tmp_path / "cropped").evaluate(test_photos)["accuracy"] < 50


def test_a_later_update_far_from_square_gets_a_warning(model, tmp_path):
    photos = write_tall_photos(tmp_path / "photos", seed=1)
    messages = get_quality_warnings(lambda: load_photo_model(model).learn(photos, max_drop=100))
    assert any("far from square" in message for message in messages)


def test_predict_exits_2_if_no_file_is_readable(run_cli, model, tmp_path):
    (tmp_path / "broken.jpg").write_text("not a photo")
    output_path = tmp_path / "out.csv"
    status, stdout, stderr = run_cli(
        "predict", model, tmp_path / "broken.jpg", "--csv", output_path, "--json"
    )
    assert (status, stdout) == (2, "")
    assert "broken.jpg" in stderr
    assert not output_path.exists()


def test_the_python_api_warns_as_the_commands_do(model, tmp_path, test_directory):
    conflicting = write_conflicting_classes(tmp_path / "conflicting")
    assert get_quality_warnings(lambda: load_photo_model(model).evaluate(test_directory)) == []
    (collapse,) = get_quality_warnings(
        lambda: load_photo_model(model).learn(conflicting, max_drop=100)
    )
    assert "lost over 30 points" in collapse
    (unscored,) = get_quality_warnings(lambda: load_photo_model(model).evaluate(test_directory))
    assert "no photo to score for 2 classes" in unscored


def test_reviving_a_retired_class_is_announced(run_cli, model, tmp_path):
    load_photo_model(model).retire("a")
    photos = write_photos(tmp_path / "photos", "ad", 4)
    status, stdout, stderr = run_cli("learn", model, photos, "--json")
    assert status == 0
    assert "retired" in stderr
    assert json.loads(stdout)["revived"] == ["a"]


def test_the_same_photos_under_a_former_name_name_the_rename(model, tmp_path):
    load_photo_model(model).rename("a", "Apple")
    with pytest.raises(UserError, match=r"renamed.*Apple"):
        load_photo_model(model).learn(write_photos(tmp_path / "again", "a"))


def test_an_uncalibrated_frozen_model_names_the_cause(run_cli, tmp_path):
    photos = write_photos(tmp_path / "photos", "ab", 1)
    status, _, stderr = run_cli("learn", tmp_path / "model", photos, *TINY_BACKBONE)
    assert status == 0
    assert "method frozen" not in stderr
    assert stderr.count("only a class with two or more different photos") == 1


def test_label_file_options_apply_to_each_label_file(run_cli, model, tmp_path, test_directory):
    load_photo_model(model).rename("a", "林檎")
    label_path = tmp_path / "labels.csv"
    label_path.write_text("写真,品名\na/a9-0.png,林檎\nb/b9-0.png,b\n", encoding="cp932")
    options = ["--encoding=cp932", "--path-column=写真", "--label-column=品名", "--json"]
    check = ["--check", test_directory, "--check-labels", label_path]

    def run_json(*arguments):
        status, stdout, stderr = run_cli(*arguments, *options)
        assert status == 0, stderr
        return json.loads(stdout)

    scores = run_json("evaluate", model, test_directory, "--labels", label_path)
    assert scores["classes"]["林檎"] == {"accuracy": 100, "images": 1}
    assert run_json("export", model, tmp_path / "model.onnx", *check)["images"] == 2
    update = run_json("learn", model, write_photos(tmp_path / "more", "d", 3), *check)
    assert update["gate"]["classes"]["林檎"]["images"] == 1
    update = run_json("learn", model, test_directory, "--labels", label_path)
    assert update["learned"] == {"林檎": 1, "b": 1}


def test_classes_applies_to_check_if_the_update_has_a_label_file(model, tmp_path, test_directory):
    photos = write_photos(tmp_path / "photos", "d", 1)
    label_path = tmp_path / "labels.csv"
    label_path.write_text("path,label\nd/d0-0.png,d\n")
    shutil.copytree(test_directory, tmp_path / "check" / "group")
    update = load_photo_model(model).learn(
        photos, labels=label_path, check=tmp_path / "check", classes="leaf"
    )
    assert update["gate"]["images"] == 6


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("export model out.onnx --classes top", "Give --check"),
        ("export model out.onnx --encoding cp932", "Give --check"),
        ("export model out.onnx --check test --check-labels l.csv --classes top", "--classes"),
        ("evaluate model test --label-column name", "label"),
        ("learn model test --epochs 3", "epochs"),
        ("learn model test --memory 100", "memory"),
    ],
)
def test_an_option_without_effect_is_refused(
    run_cli, model, test_directory, tmp_path, monkeypatch, command, cause
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "l.csv").write_text("path,label\na/a9-0.png,a\n")
    status, _, stderr = run_cli(*command.split())
    assert status == 2
    assert cause in stderr.splitlines()[-1]
