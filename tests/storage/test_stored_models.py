"""Models, a checkpoint and a run directory that an earlier release wrote."""

import json
import shutil
from pathlib import Path

import pytest
import timm
import torch
from helpers import read_directory_files
from stored import write_fixtures as fixtures

import everlearn
from everlearn import Learner, PhotoModel, Plan, Progress
from everlearn.config.recipes import RECIPES, REPLACED_DEFAULTS

ROOT = Path(__file__).parents[1] / "stored" / "ab4f565"
EXPECTED = json.loads((ROOT / "expected.json").read_text())
INFERENCE_TOLERANCE = 1e-3
TRAINING_TOLERANCE = 2e-2  # CPUs round differently, and each training step amplifies that


class TrainingSteps(Progress):
    def __init__(self):
        self.steps = []

    def stage_advanced(self, stage, done, total):
        if stage == "train":
            self.steps.append(done)


@pytest.fixture(autouse=True)
def _forbid_downloads(monkeypatch):
    create_model = timm.create_model

    def create_without_weights(name, pretrained=False, **options):
        assert not pretrained
        return create_model(name, **options)

    monkeypatch.setattr(timm, "create_model", create_without_weights)


def assert_outputs_match(learner, name, tolerance=INFERENCE_TOLERANCE):
    assert list(learner.classes) == EXPECTED[name]["classes"]
    outputs = fixtures.compute_outputs(learner, fixtures.load_test_pixels(ROOT, learner))
    torch.testing.assert_close(outputs, EXPECTED[name]["outputs"], atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("name", fixtures.LEARNER_MODELS)
def test_stored_learner_gives_the_same_outputs_and_learns_another_task(name, tmp_path):
    directory = shutil.copytree(ROOT / name, tmp_path / name)
    learner = Learner.load(directory, **fixtures.HARDWARE)
    assert_outputs_match(learner, name)

    learner.learn(fixtures.load_images(ROOT, "train", "ef"))
    assert Learner.load(directory).classes == tuple("abcdef")
    everlearn.rollback(directory)
    assert_outputs_match(Learner.load(directory, **fixtures.HARDWARE), name)


@pytest.mark.parametrize("name", fixtures.LEARNER_MODELS)
def test_stored_learner_opens_with_the_arguments_that_created_it(name):
    plan = Plan.make(*fixtures.LEARNER_MODELS[name], "fast", defaults=fixtures.SETTINGS)
    stored_plan = Learner.load(ROOT / name).plan
    assert Learner(ROOT / name, plan).plan == stored_plan


@pytest.mark.parametrize("name", fixtures.PHOTO_MODELS)
def test_stored_photo_model_gives_the_same_predictions_and_learns_another_class(name, tmp_path):
    directory = shutil.copytree(ROOT / name, tmp_path / name)
    original_files = read_directory_files(directory)
    model = PhotoModel(directory, **fixtures.HARDWARE)
    assert_outputs_match(model.learner, name)
    test_photos = fixtures.write_photos(ROOT, "test", "abcdef", tmp_path / "test")
    results = model.predict(test_photos)
    for result, (label, confidence) in zip(results, EXPECTED[name]["answers"], strict=True):
        assert result["label"] == label
        assert result["confidence"] == pytest.approx(confidence, abs=INFERENCE_TOLERANCE)
    assert read_directory_files(directory) == original_files

    photos = fixtures.write_photos(ROOT, "train", "e", tmp_path / "photos")
    assert model.learn(photos, max_drop=100)["new"] == ["e"]
    reopened = PhotoModel(directory, **fixtures.HARDWARE)
    assert reopened.predict(test_photos / "e")[0]["label"] == "e"


def test_stored_checkpoint_resumes_at_its_second_epoch(tmp_path):
    directory = shutil.copytree(ROOT / "checkpoint", tmp_path / "model")
    learner = Learner.load(directory, **fixtures.HARDWARE)
    progress = TrainingSteps()
    learner.learn(fixtures.load_images(ROOT, "train", "cd"), progress)
    assert progress.steps == [5, 6, 7, 8]
    assert_outputs_match(learner, "checkpoint", TRAINING_TOLERANCE)


def test_stored_run_directory_resumes_only_its_unfinished_seed(tmp_path, monkeypatch):
    monkeypatch.setitem(RECIPES["fast"], "later.max_grad_norm", 1e-3)  # the run predates this key
    monkeypatch.setitem(RECIPES["fast"], "later.lr", 0.5)
    monkeypatch.setitem(REPLACED_DEFAULTS, "fast", {"later.lr": (0.15, 0.5)})
    directory = shutil.copytree(ROOT / "run", tmp_path / "run")
    (finished_run,) = json.loads((directory / "results.json").read_text())["runs"]
    progress = TrainingSteps()
    first_run, second_run = fixtures.run_benchmark(ROOT, directory, progress)["runs"]
    assert finished_run.items() <= first_run.items()
    assert progress.steps == [5, 6, 7, 8]
    learner = Learner.load(directory / second_run["model"], **fixtures.HARDWARE)
    assert_outputs_match(learner, "run", TRAINING_TOLERANCE)
