"""A model reloads as the model that was trained, or an error names the cause."""

import copy
import hashlib
import json
import shutil
import warnings
from pathlib import Path

import pytest
import safetensors.torch
import timm
import torch
from helpers import (
    SimulatedKill,
    load_photo_model,
    make_images,
    make_learner,
    read_directory_files,
    train_tasks,
    write_photos,
)
from torch import nn

from everlearn import Learner, Plan, Progress, UserError, register, registry
from everlearn.config.recipes import RECIPES
from everlearn.core import Edit
from everlearn.errors import DivergenceError
from everlearn.methods.replay import Replay
from everlearn.nn.heads import Head
from everlearn.nn.network import BackboneNetwork
from everlearn.training import stages

STORED = Path(__file__).parents[1] / "stored"
ONE_STEP = {"epochs": 1, "first.batch_size": 128}
TINY_TIMM = "test_resnet"


class EpochCounter(Progress):
    count = 0

    def epoch_ended(self, *arguments):
        self.count += 1


class InterruptSecondEpoch(Progress):
    def epoch_ended(self, task, stage, epoch, loss):
        if epoch == 2:
            raise SimulatedKill


@pytest.fixture(autouse=True)
def _restore_registry():
    original = copy.deepcopy(registry.REGISTRY)
    yield
    registry.REGISTRY.update(original)


class DoublingHead(Head):
    def forward(self, features, rows=slice(None)):
        return 2 * super().forward(features, rows)


class CustomNetwork(BackboneNetwork):
    pass


def install_head(context):
    context.network.head = DoublingHead(*reversed(context.network.head.weight.shape))


def insert_adapter(context):
    context.network.backbone.blocks.append(nn.Conv2d(48, 48, 1))


def install_network(context):
    network = CustomNetwork(context.network.backbone, context.network.size)
    network.add_task(context.task.n_classes)
    context.state.networks["main"] = network


def register_hook(context):
    context.network.head.register_forward_hook(lambda module, inputs, output: 2 * output)


def replace_forward(context):
    context.network.head.forward = lambda features: features[:, :2]


def add_parameter(context):
    context.network.head.scale = nn.Parameter(torch.ones(()))


def change_momentum(context):
    context.network.backbone.blocks[0].norm.momentum = 0.5


def register_method(apply, stage_index):
    @register("methods", "edited")
    class Edited(Replay):
        def stages(self, task):
            stages = super().stages(task)
            stages.insert(
                stage_index, Edit("edit", "prepare" if stage_index == 1 else "serve", apply)
            )
            return stages


@pytest.mark.parametrize(
    ("apply", "stage_index", "message"),
    [
        (install_head, 1, 'DoublingHead is not registered.*register\\("heads"'),
        (install_head, 3, "DoublingHead is not registered"),
        (insert_adapter, 1, r"'main.backbone.blocks.7' is .*Conv2d"),
        (
            install_network,
            1,
            "'main' has the unregistered class CustomNetwork.*Register a custom class",
        ),
        (register_hook, 1, "'main.head' .* with hooks"),
        (replace_forward, 1, "'main.head' .* forward replaced"),
        (add_parameter, 1, "main.head.scale"),
        (change_momentum, 1, "momentum=0.5"),
    ],
)
def test_edit_that_would_not_reload_is_refused_before_training(
    tmp_path, apply, stage_index, message
):
    register_method(apply, stage_index)
    progress = EpochCounter()
    with pytest.raises(UserError, match=message):
        make_learner("edited", (), ONE_STEP, tmp_path / "model").learn(
            make_images("ab", 4), progress
        )
    assert progress.count == 0
    assert not (tmp_path / "model").exists()


def test_edit_that_depends_on_training_is_refused_before_the_commit(tmp_path):
    def install_head_after_herding(context):
        if len(context.state.memory):
            install_head(context)

    register_method(install_head_after_herding, 3)
    with pytest.raises(UserError, match="DoublingHead"):
        make_learner("edited", (), ONE_STEP, tmp_path / "model").learn(make_images("ab", 4))
    assert not (tmp_path / "model").exists()


def test_custom_head_works_in_a_model_that_is_not_saved():
    register_method(install_head, 1)
    learner = train_tasks(make_learner("edited", (), ONE_STEP), ["ab"])
    assert isinstance(learner.state.main.head, DoublingHead)


class RandomScale(nn.Module):
    def __init__(self, is_buffer):
        super().__init__()
        if is_buffer:
            self.register_buffer("scale", torch.rand(8, 1, 1), persistent=False)
        else:
            self.scale = torch.rand(8, 1, 1)

    def forward(self, x):
        return x * self.scale


def test_backbone_with_unsaved_random_state_is_refused_and_a_buffer_is_restored(tmp_path):
    settings = ONE_STEP | {"backbone": "scaled"}
    register("backbones", "scaled")(lambda: [nn.Conv2d(3, 8, 3), RandomScale(is_buffer=False)])
    with pytest.raises(UserError, match=r"'main.backbone.blocks.1' would compute other outputs"):
        train_tasks(make_learner("replay", (), settings, tmp_path), ["ab"])

    register("backbones", "scaled")(lambda: [nn.Conv2d(3, 8, 3), RandomScale(is_buffer=True)])
    learner = train_tasks(make_learner("replay", (), settings, tmp_path), ["ab"])
    pixels = make_images("ab", 2).pixels
    reloaded = Learner.load(tmp_path, device="cpu", precision="float32")
    assert torch.equal(reloaded.predict(pixels).logits, learner.predict(pixels).logits)


def read_manifest(directory):
    path = max((directory / "versions").glob("*.json"))
    return path, json.loads(path.read_text())


def rewrite_tensors(directory, group, change):
    """Apply `change` to one tensor file of the newest version, and keep its hash valid."""
    path, manifest = read_manifest(directory)
    files = directory / "files"
    tensors = safetensors.torch.load(
        (files / f"{manifest['files'][group]}.safetensors").read_bytes()
    )
    change(tensors)
    content = safetensors.torch.save(tensors)
    manifest["files"][group] = hashlib.sha256(content).hexdigest()
    (files / f"{manifest['files'][group]}.safetensors").write_bytes(content)
    manifest.pop("sha256", None)
    path.write_text(json.dumps(manifest))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("nets.main.head.bias", None, "is missing"),
        ("nets.main.head.bias", torch.zeros(1), r"has shape \(1,\)"),
        ("nets.main.mean", torch.zeros(3, dtype=torch.long), "has dtype torch.int64"),
        ("nets.main.adapter.weight", torch.zeros(1), "is not part of the model"),
        ("calibration.flag", torch.zeros(1), "is not part of the model"),
        ("delivered", torch.zeros(1, dtype=torch.long), "has shape"),
    ],
)
def test_invalid_tensor_is_named_with_an_intact_version(tmp_path, name, value, message):
    directory = shutil.copytree(STORED / "ab4f565" / "merged-retired", tmp_path / "model")

    def replace_tensor(tensors):
        tensors[name] = value
        if value is None:
            del tensors[name]

    rewrite_tensors(directory, "state", replace_tensor)
    with pytest.raises(UserError, match=f"'{name}' {message}.*Version 3 is intact"):
        Learner.load(directory)


def test_invalid_network_description_is_named(tmp_path):
    directory = shutil.copytree(STORED / "format1", tmp_path / "model")
    path, manifest = read_manifest(directory)
    del manifest["state"]["nets"]["main"]["task_sizes"]
    path.write_text(json.dumps(manifest))
    with pytest.raises(UserError, match=r"state\.nets\.main\.task_sizes is invalid"):
        Learner.load(directory)


def test_programming_error_while_loading_is_not_reported_as_damage(monkeypatch):
    def raise_type_error(*arguments):
        raise TypeError("a bug")

    monkeypatch.setattr(BackboneNetwork, "add_task", raise_type_error)
    with pytest.raises(TypeError, match="a bug"):
        Learner.load(STORED / "format1")


def patch_timm_buffer(monkeypatch, name, size):
    def create_with_buffer(*arguments, **options):
        model = timm.models.create_model(*arguments, **options)
        model.register_buffer(name, torch.ones(size), persistent=False)
        return model

    monkeypatch.setattr(timm, "create_model", create_with_buffer)


def test_timm_may_change_its_non_persistent_buffers(tmp_path, monkeypatch):
    patch_timm_buffer(monkeypatch, "rope", 4)
    learner = make_learner("frozen", folder=tmp_path, settings={"backbone": TINY_TIMM})
    learner.learn(make_images("ab", 2, side=32))
    assert not any(
        b"rope" in (content or b"") for content in read_directory_files(tmp_path).values()
    )
    assert read_manifest(tmp_path)[1]["environment"]["timm"] == timm.__version__

    patch_timm_buffer(monkeypatch, "rope_sin", 8)
    assert Learner.load(tmp_path).classes == ("a", "b")


@pytest.mark.parametrize("current_name", ["rope", "rope_sin"])
def test_non_persistent_buffer_of_an_earlier_release_is_ignored(
    tmp_path, monkeypatch, current_name
):
    directory = shutil.copytree(STORED / "ab4f565" / "frozen-timm", tmp_path / "model")
    buffer = {"nets.main.backbone.whole.rope": torch.zeros(4)}
    rewrite_tensors(directory, "backbone", lambda tensors: tensors.update(buffer))
    patch_timm_buffer(monkeypatch, current_name, 8)
    backbone = Learner.load(directory).state.main.backbone
    assert torch.equal(backbone.whole.get_buffer(current_name), torch.ones(8))


def test_setting_that_a_model_predates_keeps_the_value_it_was_trained_with(tmp_path):
    directory = shutil.copytree(STORED / "format1", tmp_path / "model")
    stored = read_manifest(directory)[1]["plan"]
    learner = Learner(directory, Plan.from_dict(stored))
    learner.learn(make_images("e", 4))
    settings = read_manifest(directory)[1]["plan"]
    assert (settings["mirror"], settings["later.cropped"]) == (False, 0)
    assert not learner.state.serving.mirrored

    with pytest.raises(UserError, match="fit was 'crop' and is now 'pad'"):
        Learner(STORED / "format1", Plan.from_dict(stored | {"fit": "pad"}))


def test_first_task_resumes_with_the_value_of_a_setting_that_it_predates(tmp_path, monkeypatch):
    monkeypatch.setattr(stages, "CHECKPOINT_SECONDS", 0)
    to_dict = Plan.to_dict
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(
            Plan,
            "to_dict",
            lambda plan: {
                key: value for key, value in to_dict(plan).items() if key != "first.cutmix_every"
            },
        )
        with pytest.raises(SimulatedKill):
            make_learner(folder=tmp_path).learn(make_images("ab", 4), InterruptSecondEpoch())
    monkeypatch.setitem(RECIPES["fast"], "first.cutmix_every", 1)
    learner = make_learner(folder=tmp_path)
    learner.learn(make_images("ab", 4))
    assert learner.plan.settings.first.cutmix_every == 0


@pytest.mark.parametrize("learning_rate", [1e30, 3e38])
def test_diverged_last_step_commits_nothing_and_blocks_nothing(
    tmp_path, monkeypatch, learning_rate
):
    monkeypatch.setattr(stages, "CHECKPOINT_SECONDS", 0)
    settings = ONE_STEP | {"first.lr": learning_rate}
    with pytest.raises(DivergenceError, match="not finite"):
        make_learner("replay", (), settings, tmp_path).learn(make_images("ab", 4))
    learner = make_learner("replay", (), ONE_STEP, tmp_path)
    learner.learn(make_images("ab", 4))
    assert learner.version == 1


def test_committing_a_task_deletes_its_checkpoint_without_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(stages, "CHECKPOINT_SECONDS", 0)
    with warnings.catch_warnings(action="error"):
        make_learner("replay", (), ONE_STEP, tmp_path).learn(make_images("ab", 4))
    assert not (tmp_path / "unfinished.safetensors").exists()


@pytest.mark.filterwarnings("ignore:.*(not calibrated|not measured)")
@pytest.mark.parametrize("option", ["weights", "backbone"])
def test_local_weights_are_stored_as_a_name_and_a_hash(tmp_path, option):
    directory = tmp_path / "private" / TINY_TIMM
    directory.mkdir(parents=True)
    weights = directory / "model.safetensors"
    safetensors.torch.save_file(timm.create_model(TINY_TIMM).state_dict(), weights)
    path = weights if option == "weights" else directory
    settings = {"backbone": TINY_TIMM, option: str(path)}
    model = load_photo_model(tmp_path / "model")
    model.learn(write_photos(tmp_path / "first", "ab", 1), settings=settings)
    model.learn(write_photos(tmp_path / "second", "c", 1), settings=settings)

    contents = b"".join(
        content or b"" for content in read_directory_files(tmp_path / "model").values()
    )
    assert b"private" not in contents
    stored = read_manifest(tmp_path / "model")[1]["plan"]
    assert stored[option] == path.name
    assert stored["weights_sha256"] == hashlib.sha256(weights.read_bytes()).hexdigest()
    plan = Plan.make("frozen", ["exits"], settings=settings | {"exits.attach": "auto"})
    assert Learner(tmp_path / "model", plan).version == 2

    photos = write_photos(tmp_path / "third", "d", 1)
    weights.write_bytes(b"other weights")
    with pytest.raises(UserError, match="weights_sha256 was"):
        model.learn(photos, settings=settings)
    shutil.rmtree(directory)
    assert load_photo_model(tmp_path / "model").learn(photos, settings=settings)["version"] == 3
