"""ONNX export of photo models."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import timm
import torch
from helpers import create_photo_model, load_photo_model, make_images, write_photos
from PIL import Image
from safetensors.torch import save_file

import everlearn
from everlearn import UserError
from everlearn.export.session import create_session, encode_threshold
from everlearn.export.tracing import PredictorModule
from everlearn.inference.thresholds import calibrate_policy
from everlearn_runtime import Classifier

pytestmark = pytest.mark.filterwarnings("ignore:TLC is left")


def get_values(results, key):
    return [result[key] for result in results]


def assert_routing_matches_torch(file, learner, batches):
    """Compare every output at thresholds where all, some and none of the rows exit early."""
    session = create_session(onnx.load(file), ["novelty", "exit", "compute"])
    predictor = learner.predictor()
    policy = calibrate_policy(predictor, batches[-1])
    first_exit_labels = predictor.predict(batches[-1], 0).labels
    is_unchanged = np.equal(first_exit_labels, predictor.predict(batches[-1]).labels)
    assert policy.agreements[:, 0].tolist() == is_unchanged.tolist()
    first, second = policy.confidences[:, 0].sort().values[12:14].tolist()
    for threshold in (0, (first + second) / 2, 2, None):
        for pixels in batches:
            feed = {"pixels": pixels.numpy(), "threshold": encode_threshold(threshold)}
            confidence, _, novelty, exit_index, compute = session.run(None, feed)
            expected = predictor.predict(pixels, threshold)
            np.testing.assert_allclose(confidence, expected.probabilities, atol=2e-3)
            np.testing.assert_allclose(novelty, expected.novelty, atol=1e-2, rtol=1e-3)
            assert exit_index.tolist() == expected.exit.tolist()
            assert compute.mean() == pytest.approx(expected.cost)


@pytest.mark.parametrize(
    ("method", "addons", "settings"),
    [
        ("memo", [], {"mirror_margin": "always"}),
        ("tagfex", [], {}),
        ("balanced", ["dlc", "exits"], {"photo_size": 18}),  # feature maps of an odd size
        (
            "wa",
            ["exits"],
            {"photo_size": 18, "exits.heads": "published", "exits.fallback": "confident"},
        ),
    ],
)
def test_export_matches_torch_at_any_batch_size(tmp_path, request, method, addons, settings):
    if "dlc" not in addons:  # that case also covers residual blocks
        request.getfixturevalue("shallow_backbone")
    create_photo_model(
        tmp_path / "model", write_photos(tmp_path / "1", "cde", 20), method, settings, addons=addons
    )
    model = load_photo_model(tmp_path / "model")
    model.learn(write_photos(tmp_path / "2", "ab", 20), max_drop=100)
    model.merge(["c", "a"], "é")
    model.retire("d")
    file = tmp_path / "model.onnx"
    load_photo_model(tmp_path / "model").export(file)

    session = onnxruntime.InferenceSession(file)
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["classes"]) == ["é", "e", "b"]
    side = settings.get("photo_size", 16)
    assert json.loads(metadata["preprocess"])["height"] == side
    batches = [make_images("b", 1, side=side).pixels, make_images("abcez", 5, side=side).pixels]
    for pixels in batches:
        confidence, unknown = session.run(None, {"pixels": pixels.numpy()})
        expected = model.learner.predict(pixels)
        np.testing.assert_allclose(confidence, expected.probabilities, atol=2e-3)
        assert unknown.tolist() == expected.unknown.tolist()
    costs = get_values(Classifier(file).predict(list(pixels.numpy())), "compute")
    assert costs == pytest.approx(expected.image_costs)
    if "exits" in addons:
        assert_routing_matches_torch(file, model.learner, batches)
    assert [path.name for path in tmp_path.glob("*.onnx*")] == ["model.onnx"]
    assert bytes(Path(everlearn.__file__).parent) not in file.read_bytes()


def test_int8_is_small_accurate_and_independent_of_the_batch(tmp_path):
    weights = tmp_path / "test_convnext.safetensors"  # it has convolutions and linear layers
    backbone = timm.create_model("test_convnext", ls_init_value=0.5)
    save_file(backbone.state_dict(), weights)
    model = load_photo_model(tmp_path / "model")
    model.learn(write_photos(tmp_path / "photos", "abc", 6), settings={"backbone": str(weights)})
    test_directory = write_photos(tmp_path / "test", "abcz", 4, seed=9)
    file = tmp_path / "small.onnx"
    with pytest.warns(UserWarning, match="the model has no class 'z'"):
        exported = model.export(file, int8=True, check=test_directory)
    assert exported["int8_calibration"] == "--check photos"
    assert exported["images"] == 12
    assert exported["torch_accuracy"] == model.evaluate(test_directory)["accuracy"]
    assert exported["accuracy"] >= 90
    assert exported["bytes"] < 0.6 * sum(tensor.nbytes for tensor in backbone.parameters())

    classifier = Classifier(file)
    in_batch = classifier.predict(test_directory)
    for result in in_batch[::5]:
        (alone,) = classifier.predict(result["path"])
        assert alone["confidence"] == pytest.approx(result["confidence"], abs=1e-4)


def make_ambiguous_images(image_count):
    """Return mixtures of two classes, on which the exits differ in confidence and in label."""
    rng = np.random.default_rng(0)
    pairs = rng.choice(make_images("abcdef", 10).pixels.numpy(), (2, image_count))
    fractions = rng.uniform(0.4, 0.6, (image_count, 1, 1, 1))
    return (fractions * pairs[0] + (1 - fractions) * pairs[1]).astype(np.uint8)


@pytest.fixture(scope="module")
def exits_directory(tmp_path_factory):
    """A directory with a `frozen` model that has exits, its photos, and other photos."""
    root = tmp_path_factory.mktemp("exits")
    photos = write_photos(root / "photos", "abcdef", 6)
    # Without an error in cross-validation, the calibrated confidences would all round to 1.
    min((photos / "a").iterdir()).rename(photos / "b" / "mislabelled.png")
    create_photo_model(root / "model", photos, settings={"mirror": False}, addons=["exits"])
    (root / "unseen").mkdir()
    for index, image in enumerate(make_ambiguous_images(60)):
        Image.fromarray(image).save(root / "unseen" / f"{index}.png")
    return root


def test_the_default_threshold_bounds_disagreement_and_skips_segments(
    exits_directory, tmp_path, run_cli
):
    file = tmp_path / "model.onnx"
    unseen = exits_directory / "unseen"
    options = ["--max-disagreement", 10, "--calibration", unseen]
    status, output, _ = run_cli("export", exits_directory / "model", file, *options)
    assert status == 0
    assert "times as many as torch" in output
    assert "exit threshold" in output
    onnx.checker.check_model(file, full_check=True)

    model = load_photo_model(shutil.copytree(exits_directory / "model", tmp_path / "model"))
    full_labels = get_values(model.predict(unseen), "label")
    calibration = model.calibrate([unseen, exits_directory / "photos"])
    assert calibration == {"version": 2, "images": 60, "training_photos": 36}
    expected = load_photo_model(tmp_path / "model").predict(unseen, max_disagreement=10)
    actual = Classifier(file).predict(unseen)
    assert get_values(actual, "label") == get_values(expected, "label")
    assert np.not_equal(get_values(actual, "label"), full_labels).sum() == 1  # 2 would exceed 10%
    assert get_values(actual, "compute") == pytest.approx(get_values(expected, "compute"))
    costs = get_values(Classifier(file).predict(unseen, compute=0.45), "compute")
    assert min(costs) < np.mean(costs) <= 0.45

    options = onnxruntime.SessionOptions()
    options.enable_profiling = True
    options.profile_file_prefix = str(tmp_path / "profile")
    session = onnxruntime.InferenceSession(file, options)
    pixels = make_ambiguous_images(60)
    _, _, _, exit_index, _, version = session.run(None, {"pixels": pixels})
    assert version == 1
    events = json.loads(Path(session.end_profiling()).read_text())
    convolutions = [event["args"] for event in events if event["args"].get("op_name") == "Conv"]
    row_counts = {args["input_type_shape"][0]["float"][0] for args in convolutions}
    assert len(row_counts) > 1
    assert row_counts == {(exit_index >= index).sum() for index in range(exit_index.max() + 1)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_disagreement": 2}, "at least 149 images .* there are 36"),
        ({"max_disagreement": 0}, "above 0 and below 100"),
        ({"max_disagreement": float("nan")}, "above 0 and below 100"),
        ({"max_disagreement": 10, "compute": 0.9}, "Give one of them"),
        ({"compute": 0.01}, "out of reach"),
    ],
)
def test_invalid_exit_options_are_refused(exits_directory, tmp_path, options, message):
    model = load_photo_model(exits_directory / "model")
    with pytest.raises(UserError, match=message):
        model.predict(exits_directory / "unseen", **options)
    with pytest.raises(UserError, match=message):
        model.export(tmp_path / "model.onnx", **options)


def test_calibration_without_effect_is_refused(exits_directory, model, tmp_path):
    exits_model = load_photo_model(exits_directory / "model")
    with pytest.raises(UserError, match=r"at least 30 photos .* 0 of these 36"):
        exits_model.calibrate(exits_directory / "photos")
    with pytest.raises(UserError, match=r"at least 30 photos .* 0 of these 36"):
        exits_model.export(tmp_path / "model.onnx", calibration=exits_directory / "photos")
    unseen = exits_directory / "unseen"
    plain_model = load_photo_model(model)
    with pytest.raises(UserError, match="no early exits"):
        plain_model.calibrate(unseen)
    with pytest.raises(UserError, match="no early exits"):
        plain_model.predict(unseen, max_disagreement=10)
    with pytest.raises(UserError, match="this export has neither"):
        plain_model.export(tmp_path / "model.onnx", calibration=unseen)


def test_a_file_that_differs_from_torch_is_not_written(model, tmp_path, monkeypatch):
    postprocess = PredictorModule.postprocess_logits

    def postprocess_with_offset(*arguments):
        confidence, *others = postprocess(*arguments)
        return [confidence + torch.tensor([0.1, 0, 0]), *others]

    monkeypatch.setattr(PredictorModule, "postprocess_logits", postprocess_with_offset)
    with pytest.raises(UserError, match="differs from torch"):
        load_photo_model(model).export(tmp_path / "model.onnx")
    assert not (tmp_path / "model.onnx").exists()
