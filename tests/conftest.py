import functools
import gc
import os
import shutil
import sys
import warnings
from pathlib import Path

import pytest
import torch
from helpers import create_photo_model, describe_shallow_network, write_photos
from hypothesis import settings
from torch.onnx._internal.exporter._registration import ONNXRegistry

from everlearn import UserError
from everlearn.cli.app import main
from everlearn.nn.backbones.factory import create_backbone
from everlearn.nn.backbones.layouts import LAYOUTS

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # or every full collection would traverse the objects of torch and the test modules


@pytest.fixture(autouse=True)
def _configure_torch(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # for subprocesses, which share the cores
    torch.set_num_threads(1)  # the networks here are too small to gain from more


@pytest.fixture(autouse=True)
def _isolate_feature_cache(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path_factory.getbasetemp() / "torch"))


@pytest.fixture(autouse=True, scope="session")
def _limit_drift_features():
    with pytest.MonkeyPatch.context() as monkeypatch:  # the time grows with the cube of the count
        monkeypatch.setattr("everlearn.edits.drift.DEFAULT_MAX_FEATURES", 128)
        yield


@pytest.fixture(autouse=True, scope="session")
def _reuse_onnx_registry():
    """Build torch's constant table of ONNX operators once, instead of once for each export."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        create_registry = functools.cache(ONNXRegistry.from_torchlib)
        monkeypatch.setattr(ONNXRegistry, "from_torchlib", staticmethod(create_registry))
        yield


@pytest.fixture
def shallow_backbone(monkeypatch):
    """Give the backbone "mini" four blocks instead of seven, with as many exits and features.

    At this size, the time to train or export depends mostly on the number of layers.
    """
    monkeypatch.setitem(LAYOUTS, "mini", describe_shallow_network)


@pytest.fixture
def cifar_folder():
    directory = os.environ.get("EVERLEARN_TEST_CIFAR100")
    if not directory or not Path(directory).is_dir():
        pytest.skip("set EVERLEARN_TEST_CIFAR100 to a folder that holds CIFAR-100")
    return Path(directory)


@pytest.fixture
def grocery_folder():
    directory = os.environ.get("EVERLEARN_TEST_GROCERY")
    if not directory or not Path(directory).is_dir():
        pytest.skip("set EVERLEARN_TEST_GROCERY to the Grocery Store photos' train/ and test/")
    return Path(directory)


@pytest.fixture(scope="session")
def pretrained():
    """The name of a small pretrained backbone, which is downloaded once."""
    try:
        create_backbone(name := "resnet18.a1_in1k", pretrained=True)
    except UserError as error:
        pytest.skip(str(error))
    return name


@pytest.fixture
def run_cli(monkeypatch, capsys):
    """The command line: words in; status, stdout and stderr out."""

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["everlearn", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info, warnings.catch_warnings(action="always"):
            main()
        return exit_info.value.code, *capsys.readouterr()

    return call


@pytest.fixture(scope="session")
def frozen_model_template(tmp_path_factory):
    root = tmp_path_factory.mktemp("template")
    torch.set_num_threads(1)
    create_photo_model(root / "model", write_photos(root / "photos", "abc"))
    shutil.rmtree(root / "photos")
    return root / "model"


@pytest.fixture
def model(frozen_model_template, tmp_path):
    """The directory of a `frozen` model of the classes a, b and c, whose photos are deleted."""
    return shutil.copytree(frozen_model_template, tmp_path / "model")
