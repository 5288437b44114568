"""What a model records, and what it erases, of renamed, merged and retired classes."""

import shutil
import warnings
from pathlib import Path

import pytest
import safetensors.torch
import torch
from helpers import make_images, make_learner, read_directory_files

import everlearn
from everlearn import Images, Learner, UserError
from everlearn.methods.frozen import sample
from everlearn.methods.frozen.estimator import GaussianEstimator

pytestmark = pytest.mark.usefixtures("shallow_backbone")

STORED = Path(__file__).parents[1] / "stored" / "ab4f565"
HARDWARE = {"device": "cpu", "precision": "float32"}


def make_named_images(pattern, name, count=12):
    return Images.from_arrays(make_images(pattern, count).pixels, [name] * count)


def read_tensors(directory):
    tensors = {}
    for path in (directory / "files").iterdir():
        tensors |= safetensors.torch.load(path.read_bytes())
    return tensors


def read_all_bytes(directory):
    return b"".join(content or b"" for content in read_directory_files(directory).values())


@pytest.fixture
def learner(tmp_path):
    learner = make_learner("frozen", folder=tmp_path)
    learner.learn(make_images("abc", 6))
    return learner


def test_former_name_is_refused_until_a_class_takes_it(learner, tmp_path):
    learner.rename("a", "Apple")
    learner.rename("Apple", "Fruit")
    learner.merge(["b", "c"], "c")
    learner = Learner.load(tmp_path, **HARDWARE)
    for name, message in (("a", "renamed to 'Fruit'"), ("b", "merged into 'c'")):
        with pytest.raises(UserError, match=f"'{name}' was {message}"):
            learner.learn(make_named_images("d", name))
    assert learner.version == 4

    learner.learn(make_named_images("d", "other"))
    learner.rename("other", "a")
    learner.learn(make_named_images("d", "a"))
    assert learner.classes == ("Fruit", "c", "a")


def test_reviving_a_retired_class_is_announced_once(learner, tmp_path):
    learner.retire(["a"])
    everlearn.prune(tmp_path, 1)
    learner = Learner.load(tmp_path, **HARDWARE)
    with pytest.warns(UserWarning, match=r"were retired .*\['a'\]"):
        learner.learn(make_images("ad", 6))
    with warnings.catch_warnings(action="error"):
        learner.learn(make_images("a", 6, seed=1))
    assert learner.predict(make_images("a", 1, seed=2).pixels).labels == ["a"]


def test_frozen_model_after_retire_equals_one_that_never_learned_the_class(tmp_path):
    learner = make_learner("frozen", ["exits"], folder=tmp_path)
    reference = make_learner("frozen", ["exits"])
    for model in (learner, reference):
        model.learn(make_images("ab", 8))
    learner.learn(make_named_images("c", "first-secret"))
    learner.rename("first-secret", "second-secret")
    learner.retire(["second-secret"])
    everlearn.prune(tmp_path, 1)

    assert b"secret" not in read_all_bytes(tmp_path)
    tensors = read_tensors(tmp_path)
    expected = reference.state.estimator.to_tensors()
    for name in ("identities", "vectors.0", "moments.0", "vectors.2", "moments.2"):
        assert torch.equal(tensors[f"statistics.{name}"], expected[name])
    assert not tensors["statistics.sums.2"][2].any()
    assert len(tensors["views.served.confidences"]) == 16

    learner = Learner.load(tmp_path, **HARDWARE)
    pixels = make_images("abcd", 2, seed=1).pixels
    torch.testing.assert_close(learner.predict(pixels).logits, reference.predict(pixels).logits)
    for model in (learner, reference):
        model.learn(make_images("d", 4))
    actual = learner.predict(pixels).probabilities
    torch.testing.assert_close(actual, reference.predict(pixels).probabilities)


def test_retired_class_larger_than_the_sample_leaves_nothing_in_the_covariance(monkeypatch):
    monkeypatch.setattr(sample, "_MAX_PER_CLASS", 8)
    stored_tensors = []
    for pattern in "cz":
        learner = make_learner("frozen")
        learner.learn(make_images("ab", 12))
        learner.learn(make_named_images(pattern, "secret"))
        learner.retire(["secret"])
        stored_tensors.append(learner.state.estimator.to_tensors())
    torch.testing.assert_close(*stored_tensors, rtol=0, atol=0)
    learner.learn(make_images("d"))
    assert learner.evaluate(make_images("abd", 10, seed=1)).accuracy == 100


def test_retire_keeps_the_covariance_of_other_classes_larger_than_the_sample(monkeypatch):
    monkeypatch.setattr(sample, "_MAX_PER_CLASS", 8)
    labels = torch.arange(3).repeat_interleave(200)
    features = torch.randn(600, 1, 16) + 4 * torch.eye(16)[labels, None]
    empty = GaussianEstimator.create_empty([16], shrinkage=0.1, view_count=1)
    images = Images(torch.empty(600, 0, 0, 3), labels, tuple("abc"), files=torch.arange(600))
    learned = empty.update(images, [[features]])
    removed = learned.remove_classes(torch.tensor([False, False, True]))
    reference = empty.update(images.select("ab"), [[features[:400]]])

    # What remains of class 2 is the scatter of its unsampled vectors around their own mean.
    unsampled = sample.dequantize_vectors(sample.quantize_vectors(features[408:, 0]))
    deviations = unsampled - unsampled.mean(0)
    torch.testing.assert_close(removed.moments[0] - reference.moments[0], deviations.T @ deviations)
    assert removed.freedom_offset == len(unsampled) - 1
    assert not removed.sums[0][2].any()


@pytest.mark.parametrize(("method", "addons"), [("wa", ["dlc", "exits"]), ("mkd", []), ("der", [])])
def test_retire_zeroes_every_head_row_and_keeps_the_other_logits(tmp_path, method, addons):
    learner = make_learner(method, addons, {"epochs": 1, "mirror_margin": "always"}, tmp_path)
    learner.learn(make_images("abc", 10))
    pixels = make_images("abc", 2, seed=1).pixels
    logits = learner.predict(pixels).logits
    learner.retire(["b"])
    everlearn.prune(tmp_path, 1)

    heads = {name: tensor for name, tensor in read_tensors(tmp_path).items() if ".head." in name}
    assert all(tensor[0].any() and not tensor[1].any() for tensor in heads.values())
    assert len(heads) == {"wa": 8, "mkd": 6, "der": 2}[method]
    learner = Learner.load(tmp_path, **HARDWARE)
    assert torch.equal(learner.predict(pixels).logits, logits[:, [0, 2]])
    learner.learn(make_images("d", 10))
    assert learner.classes == tuple("acd")


def test_model_of_an_earlier_release_gets_its_history_and_its_erasure(tmp_path):
    directory = shutil.copytree(STORED / "merged-retired", tmp_path / "model")
    learner = Learner.load(directory, **HARDWARE)
    originals = [name for task in learner.tasks for name in task.classes]
    outputs = dict(zip(originals, learner.state.label_map.output_names, strict=True))
    merged = next(name for name, current in outputs.items() if current not in ("", name))
    with pytest.raises(UserError, match=f"'{merged}' was merged into"):
        learner.learn(make_named_images("e", merged))

    learner.learn(make_named_images("e", "e"))
    retired = next(name for name, current in outputs.items() if not current)
    assert retired not in [name for task in learner.tasks for name in task.classes]
    assert learner.state.label_map.was_retired(retired)
    assert learner.state.seen.counts[originals.index(retired)] == 0
