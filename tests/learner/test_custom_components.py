"""Registered heads, networks, estimators and selectors, as in docs/guides/custom-networks.md."""

import contextlib
import copy
import re
from pathlib import Path
from types import SimpleNamespace

import onnxruntime
import pytest
import safetensors.torch
import torch
from helpers import (
    TASKS,
    KillAtEachStage,
    SimulatedKill,
    assert_tensors_equal,
    get_state_tensors,
    load_photo_model,
    make_images,
    make_learner,
)
from pydantic import PositiveInt

import everlearn
from everlearn import Learner, ModelFormatError, UserError, register, registry
from everlearn.nn import BackboneNetwork, Head
from everlearn.serialization.state import deserialize_state, serialize_state
from everlearn.training import stages

pytestmark = [
    pytest.mark.filterwarnings("ignore:No images are held out"),
    pytest.mark.usefixtures("shallow_backbone"),
]

PAGE = Path(__file__).parents[2] / "docs" / "guides" / "custom-networks.md"
PIXELS = make_images("abcd", 1, seed=1).pixels


@pytest.fixture(scope="module")
def guide(tmp_path_factory):
    """Run the guide's program, and yield its globals while its components are registered."""
    built_in = copy.deepcopy(registry.REGISTRY)
    program = "".join(re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL))
    namespace = {"__name__": "guide"}
    with contextlib.chdir(tmp_path_factory.mktemp("guide")):
        exec(program, namespace)
    yield SimpleNamespace(**namespace)
    registry.REGISTRY.update(built_in)


def train_learner(method, addons=(), directory=None, settings=()):
    learner = make_learner(method, addons, {"memory": 24, **dict(settings)}, directory)
    for names in TASKS[:2]:
        learner.learn(make_images(names, 10))
    return learner


def load_learner(directory):
    return Learner.load(directory, device="cpu", precision="float32")


def test_guide_learns_with_its_own_classes(guide):
    network = guide.learner.state.main
    assert type(network) is guide.ShiftedNetwork
    assert network.offset.any()
    assert {(type(head), head.norm) for head in network.get_heads()} == {(guide.NormalizedHead, 6)}
    assert guide.learner.evaluate(guide.data.test.select(guide.learner.classes)).accuracy > 80


@pytest.mark.parametrize(
    ("method", "addons"), [("shifted", ["dlc", "exits"]), ("nearest-mean", ["exits"])]
)
def test_resumed_and_reloaded_model_is_bit_identical(guide, tmp_path, monkeypatch, method, addons):
    monkeypatch.setattr(stages, "CHECKPOINT_SECONDS", 0)
    for task_count, names in enumerate(TASKS[:2], 1):
        learner = make_learner(method, addons, {"memory": 24}, tmp_path)
        killer = KillAtEachStage()
        while len(learner.tasks) < task_count:
            with contextlib.suppress(SimulatedKill):
                learner.learn(make_images(names, 10), killer)
    actual = load_learner(tmp_path)
    expected = train_learner(method, addons)
    assert_tensors_equal(get_state_tensors(actual.state), get_state_tensors(expected.state))
    assert torch.equal(actual.predict(PIXELS).logits, expected.predict(PIXELS).logits)


@pytest.mark.filterwarnings("ignore:.*not calibrated")
def test_custom_network_and_head_are_exported(guide, tmp_path):
    learner = train_learner("shifted", (), tmp_path / "model", {"mirror": False})
    load_photo_model(tmp_path / "model").export(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (probabilities,) = session.run(["confidence"], {session.get_inputs()[0].name: PIXELS.numpy()})
    expected = learner.predict(PIXELS).probabilities
    torch.testing.assert_close(torch.from_numpy(probabilities), expected, atol=1e-4, rtol=1e-3)


def test_selector_chooses_the_exemplars(guide):
    register("selectors", "reversed")(lambda features, count: torch.arange(len(features)).flip(0))
    images = make_images("ab", 10)
    learner = make_learner("replay", (), {"memory": 4, "exemplars": "reversed", "epochs": 1})
    learner.learn(images)
    assert torch.equal(learner.state.memory.pixels, images.pixels[[9, 8, 19, 18]])


def test_retire_erases_the_class_from_a_custom_estimator(guide, tmp_path):
    learner = train_learner("nearest-mean", (), tmp_path)
    expected = learner.predict(PIXELS).logits[:, [0, 2, 3]]
    learner.retire(["b"])
    learner = load_learner(tmp_path)
    assert learner.state.estimator.sums[0].any(1).tolist() == [True, False, True, True]
    assert torch.equal(learner.predict(PIXELS).logits, expected)


def test_per_image_tensors_are_reloaded_and_erased_on_retire(tmp_path):
    images = make_images("ab", 10)
    images = images.with_tensors(marker=images.labels + 7000)
    make_learner("replay", (), {"epochs": 1, "held_out": 0.05}, tmp_path).learn(images)
    learner = load_learner(tmp_path)
    for stored in (learner.state.memory, learner.state.held_out):
        assert set(stored.labels.tolist()) == {0, 1}
        assert torch.equal(stored.tensors["marker"], stored.labels + 7000)

    config, tensors = serialize_state(learner.state)
    with pytest.raises(ModelFormatError, match=r"'memory\.tensors\.marker' does not have 18 rows"):
        deserialize_state(config, tensors | {"memory.tensors.marker": torch.zeros(2)})

    learner.retire(["b"])
    everlearn.prune(tmp_path, 1)
    tensors = {}
    for path in (tmp_path / "files").iterdir():
        tensors |= safetensors.torch.load_file(path)
    assert tensors["memory.tensors.marker"].tolist() == [7000] * 9
    assert tensors["held_out.tensors.marker"].tolist() == [7000]


def test_retire_calls_erase_classes_of_a_custom_head(guide):
    class OffsetHead(Head):
        def __init__(self, in_features, class_count):
            super().__init__(in_features, class_count)
            self.register_buffer("offsets", torch.ones(class_count))

        def erase_classes(self, mask):
            super().erase_classes(mask)
            self.offsets[mask] = 0

    learner = train_learner("nearest-mean")
    learner.state.estimator = None
    learner.state.main.replace_heads(OffsetHead)
    learner.retire(["c"])
    assert learner.state.main.head.offsets.tolist() == [1, 1, 0, 1]


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("depth", 0, r"state\.nets\.main\.depth is invalid"),
        ("kind", "missing", "no class is registered as 'missing' under 'networks'"),
    ],
)
def test_stored_config_is_validated_by_the_network(guide, key, value, message):
    class DeepConfig(BackboneNetwork.config_schema):
        depth: PositiveInt

    @register("networks", "deep")
    class DeepNetwork(BackboneNetwork):
        config_schema = DeepConfig

    config, tensors = serialize_state(train_learner("nearest-mean").state)
    config["nets"]["main"] |= {"kind": "deep", "depth": 1}
    assert type(deserialize_state(config, tensors).main) is DeepNetwork
    config["nets"]["main"][key] = value
    with pytest.raises(ModelFormatError, match=message):
        deserialize_state(config, tensors)


def test_estimator_tensors_are_read_strictly(guide):
    config, tensors = serialize_state(train_learner("nearest-mean").state)
    with pytest.raises(ModelFormatError, match=r"'statistics\.extra' is not part of the model"):
        deserialize_state(config, tensors | {"statistics.extra": torch.zeros(1)})
    del tensors["statistics.counts"]
    with pytest.raises(ModelFormatError, match=r"'statistics\.counts' is missing"):
        deserialize_state(config, tensors)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({}, "'main.head' would compute other outputs"),
        ({"size": 1}, "cannot be rebuilt from their configs.*size"),
        ({"norm": torch.ones(1)}, "is not JSON"),
    ],
)
def test_incorrect_head_config_is_refused(guide, tmp_path, monkeypatch, config, message):
    monkeypatch.setattr(guide.NormalizedHead, "to_config", lambda head: config)
    with pytest.raises(UserError, match=message):
        train_learner("shifted", (), tmp_path / "model")
    assert not (tmp_path / "model").exists()


def test_unregistered_estimator_is_refused(guide, tmp_path, monkeypatch):
    monkeypatch.delitem(registry.REGISTRY["estimators"], "class-means")
    with pytest.raises(UserError, match=r"state\.estimator has the unregistered class ClassMeans"):
        train_learner("nearest-mean", (), tmp_path)


def test_estimator_that_does_not_restore_its_solution_is_refused(guide, tmp_path, monkeypatch):
    to_tensors = guide.ClassMeans.to_tensors

    def omit_counts(estimator):
        return to_tensors(estimator) | {"counts": torch.ones_like(estimator.counts)}

    monkeypatch.setattr(guide.ClassMeans, "to_tensors", omit_counts)
    with pytest.raises(UserError, match="would solve for another 'weight'"):
        train_learner("nearest-mean", (), tmp_path)
