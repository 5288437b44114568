import argparse
import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from helpers import KillAtEachStage, SimulatedKill, load_photo_model, write_photos
from PIL import Image
from timm.data import create_transform, resolve_model_data_config

from everlearn import ModelQualityWarning, UserError
from everlearn.data.listing.output_names import read_output_names
from everlearn.nn.backbones import checkpoint
from everlearn.nn.backbones.checkpoint import read_classifier

NAME = "test_resnet"
CLASSES = ["zebra", "apple", "mango", "absent"]


def fit_head(features):
    """Return a nearest-mean head for three classes of equal size, and a fourth that never wins."""
    means = features.unflatten(0, (3, -1)).mean(1)
    center = means.mean(0)
    offsets = means - center
    scale = 100 / offsets.square().sum(1).mean()
    weight = torch.cat([offsets, torch.zeros_like(center)[None]]) * scale
    bias = -weight @ center - scale * torch.tensor([*offsets.square().sum(1) / 2, torch.inf])
    return weight, bias.clamp(min=-1e4)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"), "abc", 4)


@pytest.fixture(scope="module")
def state_dict(photos):
    torch.manual_seed(0)
    network = timm.create_model(NAME, num_classes=4).eval()
    transform = create_transform(**resolve_model_data_config(network))
    images = torch.stack([transform(Image.open(path)) for path in sorted(photos.glob("*/*"))])
    with torch.no_grad():
        weight, bias = fit_head(network.forward_head(network.forward_features(images), True))
    return network.state_dict() | {"fc.weight": weight, "fc.bias": bias}


def add_prefix(prefix, tensors):
    return {prefix + key: tensor for key, tensor in tensors.items()}


def remove_head(tensors):
    return {key: tensor for key, tensor in tensors.items() if not key.startswith("fc.")}


def test_import_keeps_the_classes_that_have_photos(state_dict, photos, tmp_path, run_cli):
    saved = {
        "state_dict": add_prefix("module.", state_dict),
        "args": argparse.Namespace(model=NAME, output=Path("runs")),
        "class_to_idx": {name: CLASSES.index(name) for name in sorted(CLASSES)},
    }
    torch.save(saved, tmp_path / "best.pth.tar")
    model = tmp_path / "model"
    status, output, errors = run_cli("import", model, tmp_path / "best.pth.tar", "--photos", photos)
    assert status == 0, errors
    assert "3 of the checkpoint's 4 classes" in output
    assert "got no photo, so the model does not predict them: 'absent'" in errors
    assert "does not use" not in errors

    photo_model = load_photo_model(model)
    labels = {(photo["source"][0], photo["label"]) for photo in photo_model.list_photos()}
    assert labels == set(zip("abc", CLASSES, strict=False))
    with pytest.raises(UserError, match="holds a model already"):
        photo_model.import_checkpoint(tmp_path / "best.pth.tar", photos)


def test_failed_import_leaves_no_model(state_dict, photos, tmp_path):
    file = tmp_path / f"{NAME}.safetensors"
    safetensors.torch.save_file(state_dict, file)
    photo_model = load_photo_model(tmp_path / "model")
    with pytest.raises(UserError, match="3 class names, and the head has 4"):
        photo_model.import_checkpoint(file, photos, class_names=CLASSES[:3])
    with pytest.raises(SimulatedKill):
        photo_model.import_checkpoint(file, photos, class_names=CLASSES, progress=KillAtEachStage())
    assert not (tmp_path / "model").exists()


def test_min_confidence_skips_photos(state_dict, photos, tmp_path):
    # The outputs 0 and 3 are equal, so the photos of the first class have a confidence of 0.5.
    head = {key: state_dict[key][[0, 1, 2, 0]] for key in ("fc.weight", "fc.bias")}
    torch.save(state_dict | head, tmp_path / "weights.pt")
    with pytest.warns(ModelQualityWarning), pytest.warns(UserWarning, match="named 0 to 3"):
        result = load_photo_model(tmp_path / "model").import_checkpoint(
            tmp_path / "weights.pt", photos, backbone=NAME, min_confidence=0.6
        )
    assert result["learned"] == {"1": 4, "2": 4}
    assert result["missing"] == ["0", "3"]
    assert len(result["skipped"]) == 4


def test_learn_warns_only_of_weights_with_a_head(state_dict, tmp_path, run_cli):
    photos = write_photos(tmp_path / "photos", "ab", 1)
    for index, tensors in enumerate([remove_head(state_dict), state_dict]):
        torch.save(tensors, tmp_path / "weights.pt")
        options = ["--backbone", NAME, "--weights", tmp_path / "weights.pt"]
        status, _, errors = run_cli("learn", tmp_path / str(index), photos, *options)
        assert status == 0
        assert ("head of 4 classes, which learn does not use" in errors) == bool(index)


def test_head_is_found_in_each_layout(state_dict, tmp_path):
    backbone = remove_head(state_dict)
    head = {"weight": state_dict["fc.weight"], "bias": state_dict["fc.bias"]}
    other = {key: torch.zeros_like(tensor) for key, tensor in state_dict.items()}
    layouts = [
        backbone | add_prefix("fc.1.", head),
        add_prefix("encoder.", backbone)
        | add_prefix("out.", head)
        | {"loss.weight": torch.ones(4)},
        {"net": add_prefix("_orig_mod.", state_dict), "classes": np.array(CLASSES), "epoch": 3},
        {"state_dict": add_prefix("teacher.", other) | add_prefix("model.", state_dict)},
        {"model_ema": add_prefix("module.", state_dict) | {"n_averaged": torch.tensor(9)}},
    ]
    for layout in layouts:
        torch.save(layout, tmp_path / "weights.pt")
        classifier = read_classifier(tmp_path / "weights.pt", NAME)
        assert torch.equal(classifier.weight, head["weight"])
        assert torch.equal(classifier.bias, head["bias"])


def test_unusable_checkpoints_are_refused(state_dict, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "_COMMON_TIMM_NAMES", ["test_convnext"])
    monkeypatch.setattr(checkpoint, "_COMMON_TORCHVISION_NAMES", [])
    one_output = {key: state_dict[key][:1] for key in ("fc.weight", "fc.bias")}
    for saved, name, message in [
        (remove_head(state_dict), NAME, "without a head"),
        (state_dict | {"head.weight": torch.ones(2, 4)}, NAME, "not one linear layer"),
        (state_dict | one_output, NAME, "one output"),
        (torch.nn.Linear(2, 2), NAME, "without running code"),
        ({"epoch": 1}, NAME, "no tensors"),
        (state_dict, None, "Give --backbone"),
    ]:
        torch.save(saved, tmp_path / "weights.pt")
        with pytest.raises(UserError, match=message):
            read_classifier(tmp_path / "weights.pt", name)


def test_torchvision_checkpoint_is_identified_and_reloads(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "_COMMON_TIMM_NAMES", [NAME])
    monkeypatch.setattr(checkpoint, "_COMMON_TORCHVISION_NAMES", ["shufflenet_v2_x0_5"])
    photos = write_photos(tmp_path / "photos", "abc", 1)
    network = torchvision.models.shufflenet_v2_x0_5()
    network.fc = torch.nn.Identity()
    transform = torchvision.models.ShuffleNet_V2_X0_5_Weights.DEFAULT.transforms()
    images = torch.stack([transform(Image.open(path)) for path in sorted(photos.glob("*/*"))])
    with torch.no_grad():
        torch.optim.swa_utils.update_bn([images], network)
        features = network.eval()(images)
    weight, bias = fit_head(features)
    torch.save(network.state_dict() | {"fc.weight": weight, "fc.bias": bias}, tmp_path / "best.pt")

    with pytest.warns(UserWarning) as warnings:  # noqa: PT030
        result = load_photo_model(tmp_path / "model").import_checkpoint(
            tmp_path / "best.pt", photos, class_names=CLASSES, settings={"frozen.close_up": False}
        )
    assert "fit torchvision:shufflenet_v2_x0_5" in str(warnings[0].message)
    assert result["missing"] == ["absent"]
    predictions = load_photo_model(tmp_path / "model").predict(photos)
    assert [prediction["label"] for prediction in predictions] == CLASSES[:3]


@pytest.mark.parametrize(
    ("filename", "content"),
    [
        ("names.txt", "\ufeff7 up\r\n\r\ncat, wild \r\n"),
        ("names.txt", "1 cat, wild\n0 7 up\n"),
        ("names.csv", 'Products;\nname;id\n"cat, wild";1\n7 up;0\n'),
        ("names.csv", 'index,note,class name\n0,,7 up\n1,new,"cat, wild"\n'),
        ("names.csv", '7 up,"cat, wild"'),
        ("names.json", json.dumps(["7 up", "cat, wild"])),
        ("names.json", json.dumps({"cat, wild": 1, "7 up": 0})),
        ("config.json", json.dumps({"id2label": {"1": "cat, wild", "0": "7 up"}})),
    ],
)
def test_class_names_are_read_in_output_order(tmp_path, filename, content):
    (tmp_path / filename).write_text(content, "utf-8")
    assert read_output_names(tmp_path / filename, 2, None) == ["7 up", "cat, wild"]
    with pytest.raises(UserError, match="in the order of the"):
        read_output_names(tmp_path / filename, 5, None)


def test_numbered_directories_keep_their_indices(tmp_path):
    (tmp_path / "names.json").write_text(json.dumps({"0": 2, "1": 0, "2": 1}))
    assert read_output_names(tmp_path / "names.json", 3, None) == ["1", "2", "0"]
