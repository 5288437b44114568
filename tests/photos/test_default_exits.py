"""The early exits that a `frozen` photo model gets by default."""

import pytest
import torch
from helpers import create_photo_model, load_photo_model, make_images, write_photos
from torch import nn

from everlearn import ModelQualityWarning, PhotoModel, UserError
from everlearn.addons.early_exit import addon
from everlearn.inference.batched import compute_exit_logits
from everlearn_runtime import Classifier

pytestmark = pytest.mark.usefixtures("shallow_backbone")


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"), "abc", 6)


def count_exits(directory):
    return load_photo_model(directory).learner.state.main.exit_count


def test_reloaded_model_predicts_the_weighted_average_of_its_exits(photos, tmp_path, monkeypatch):
    weights = torch.tensor([0.5, 0.25, 0.25])
    monkeypatch.setattr(addon, "fit_exit_weights", lambda *arguments: weights)
    create_photo_model(tmp_path / "model", photos, addons=None, settings={"mirror": False})
    learner = load_photo_model(tmp_path / "model").learner
    pixels = make_images("abc", 2).pixels
    expected = weights @ compute_exit_logits(learner.state.main, pixels, learner.device)
    torch.testing.assert_close(learner.predict(pixels).logits, expected, atol=1e-3, rtol=1e-4)

    model = load_photo_model(tmp_path / "model")
    model.export(tmp_path / "model.onnx")
    exported = [result["novelty"] for result in Classifier(tmp_path / "model.onnx").predict(photos)]
    assert exported == pytest.approx(
        [result["novelty"] for result in model.predict(photos)], abs=0.01
    )

    model.retire(["c"])  # fits them again, and the last exit alone separates these classes
    assert model.learner.predictor().fallback.tolist() == [0, 0, 1]


def test_exits_can_be_turned_off(photos, tmp_path):
    settings = {"exits.attach": "off"}
    with pytest.raises(UserError, match=r"exits\.attach is off"):
        create_photo_model(
            tmp_path / "model", photos, addons=None, settings=settings | {"exits.margin": 1}
        )
    create_photo_model(tmp_path / "model", photos, addons=None, settings=settings)
    assert count_exits(tmp_path / "model") == 1


def test_backbone_without_blocks_gets_no_exits_unless_they_are_requested(photos, tmp_path):
    backbone = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten())
    model = PhotoModel(tmp_path / "model", device="cpu", backbone=backbone)
    with pytest.raises(UserError, match="no intermediate blocks"):
        model.learn(photos, addons=["exits"], settings={"photo_size": 16})
    model.learn(photos, settings={"photo_size": 16})
    assert model.learner.state.main.exit_count == 1
    assert len(model.predict(photos)) == 18
    with pytest.raises(UserError, match="no early exits"):
        model.predict(photos, compute=0.7)


def test_rebuild_keeps_default_exits_only_for_frozen(photos, tmp_path):
    create_photo_model(tmp_path / "old", photos, addons=None)
    old = load_photo_model(tmp_path / "old")
    old.rebuild(photos, backbone="mini", out=tmp_path / "frozen")
    assert count_exits(tmp_path / "frozen") == 3
    settings = {"epochs": 1, "photo_size": 16}
    with pytest.warns(ModelQualityWarning, match="not comparable"):
        old.rebuild(photos, backbone="mini", out=tmp_path / "er", method="er", settings=settings)
    assert count_exits(tmp_path / "er") == 1
