"""A user's `nn.Module` and torch Datasets, through `Learner` and `everlearn.run`."""

import copy

import pytest
import torch
from helpers import (
    TRANSFORMER_METHODS,
    KillAtEachStage,
    SimulatedKill,
    assert_tensors_equal,
    get_quick_settings,
    get_state_tensors,
    make_images,
    strip_timings,
)
from test_user_module import DataDependentNetwork, HandwrittenNetwork, create_vit
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import everlearn
from everlearn import Learner, ModuleBackbone, Plan, UserError, registry

HARDWARE = {"device": "cpu", "precision": "float32"}
TEST_PIXELS = make_images("abcd", 2, seed=1).pixels


def make_torch_dataset(names, per_class=8, seed=0, side=16):
    images = make_images(names, per_class, seed, side)
    dataset = TensorDataset(images.pixels.permute(0, 3, 1, 2) / 255, images.labels)
    dataset.classes = images.classes
    return dataset


def make_settings(method="balanced"):
    settings = get_quick_settings(method)
    del settings["backbone"], settings["pretrained"]
    if "epochs" in settings:
        settings["epochs"] = 1
    return settings


def create_learner(backbone, directory=None, method="balanced", addons=()):
    plan = Plan.resolve(method, addons, "fast", make_settings(method) | {"backbone": backbone})
    return Learner(directory, plan, **HARDWARE)


def learn_two_tasks(learner, progress=None):
    for names in ("ab", "cd")[len(learner.tasks) :]:
        learner.learn(make_torch_dataset(names), progress)
    return learner


@pytest.mark.parametrize(
    ("create_module", "method", "addons"),
    [
        *(
            (HandwrittenNetwork, method, [])
            for method in registry.REGISTRY["methods"]
            if method not in TRANSFORMER_METHODS
        ),
        (HandwrittenNetwork, "balanced", ["dlc", "exits"]),
        (HandwrittenNetwork, "frozen", ["exits"]),
        (create_vit, "balanced", ["dlc", "exits"]),
        (DataDependentNetwork, "memo", []),
        (DataDependentNetwork, "replay", ["dlc"]),
    ],
)
def test_every_method_trains_a_copy_and_reopens(tmp_path, create_module, method, addons):
    module = create_module()
    initial_weights = copy.deepcopy(module.state_dict())
    learner = learn_two_tasks(create_learner(module, tmp_path, method, addons))
    assert_tensors_equal(module.state_dict(), initial_weights)
    assert module.training

    reopened = Learner.load(tmp_path, backbone=create_module(), **HARDWARE)
    assert reopened.classes == tuple("abcd")
    # `requires_grad` differs after training, and torch's matmul selects its kernel by it.
    actual, expected = (model.predict(TEST_PIXELS).logits for model in (reopened, learner))
    torch.testing.assert_close(actual, expected, atol=1e-6, rtol=0)


def test_the_features_come_from_the_current_weights():
    module = HandwrittenNetwork().eval()
    learner = create_learner(ModuleBackbone(module, mean=[0] * 3, std=[1] * 3), method="frozen")
    learner.learn(make_torch_dataset("ab"))
    features = learner.state.main.eval().forward_last_exit(TEST_PIXELS).features
    torch.testing.assert_close(features, module(TEST_PIXELS.permute(0, 3, 1, 2).contiguous() / 255))


def test_an_interrupted_task_resumes_to_the_same_weights(tmp_path):
    module = HandwrittenNetwork()
    expected = learn_two_tasks(create_learner(module))
    progress = KillAtEachStage()
    while True:
        try:
            learner = learn_two_tasks(create_learner(module, tmp_path), progress)
            break
        except SimulatedKill:
            continue
    assert progress.stopped_in
    assert_tensors_equal(get_state_tensors(learner.state), get_state_tensors(expected.state))


def test_reopening_requires_the_module(tmp_path):
    create_learner(HandwrittenNetwork(), tmp_path).learn(make_torch_dataset("ab"))
    with pytest.raises(UserError, match=r"^This model's backbone is a HandwrittenNetwork module"):
        Learner.load(tmp_path)
    with pytest.raises(UserError, match="other outputs from the same weights"):
        Learner.load(tmp_path, backbone=HandwrittenNetwork(F.gelu))
    with pytest.raises(UserError, match="backbone was 'module:HandwrittenNetwork-"):
        create_learner(HandwrittenNetwork(), tmp_path)
    reopened = Learner.load(tmp_path, backbone=HandwrittenNetwork(), **HARDWARE)
    assert learn_two_tasks(reopened).classes == tuple("abcd")


def test_a_learner_resizes_a_later_dataset_to_its_input():
    learner = create_learner(HandwrittenNetwork(), method="frozen")
    learner.learn(make_torch_dataset("ab"))
    learner.learn(make_torch_dataset("cd", side=20))
    assert learner.state.main.size == (16, 16)
    assert learner.evaluate(make_torch_dataset("abcd", seed=1, side=18)).accuracy >= 90


def test_a_run_gives_the_same_results_in_a_job_and_refuses_other_weights(tmp_path):
    def create_module():
        return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3))

    data = (make_torch_dataset("abcd"), make_torch_dataset("abcd", 2, seed=1))
    options = {"backbone": create_module(), "inc": 2, "settings": make_settings(), **HARDWARE}
    results = everlearn.run(data, tmp_path / "local", **options)
    assert results["runs"][0]["settings"]["backbone"] == ModuleBackbone(options["backbone"]).name
    job_results = everlearn.run(data, tmp_path / "jobs", jobs=2, **options)
    assert job_results["runs"][0]["accuracy"] == results["runs"][0]["accuracy"]
    assert strip_timings(everlearn.run(data, tmp_path / "local", **options)) == strip_timings(
        results
    )
    with pytest.raises(UserError, match="backbone was 'module:Sequential-"):
        everlearn.run(data, tmp_path / "local", **options | {"backbone": create_module()})
