"""The flipped image is used only where the two largest logits of the first pass are close."""

import math
from dataclasses import replace

import pytest
import torch
from helpers import make_images, make_learner, train_tasks

from everlearn import Images, Learner, Plan, UserError
from everlearn.benchmark.scoring import Scorer
from everlearn.inference.mirroring import compute_flip_weights, compute_median_gap_change


@pytest.fixture(scope="module")
def learner(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mirroring")
    return train_tasks(make_learner("replay", (), {"mirror_margin": 2}, directory), ["abc"])


@pytest.fixture(scope="module")
def pixels():
    """Mixtures of two classes, from one class to the other."""
    first, second = make_images("ab", 40, seed=3).pixels.float().chunk(2)
    return first.lerp(second, torch.linspace(0, 1, 40)[:, None, None, None]).byte()


def predict_single_pass(learner, pixels):
    return replace(learner.predictor(), mirrored=False).predict(pixels).logits


def compute_gaps(logits):
    return -logits.topk(2).values.diff()[:, 0]


def select_half(learner, pixels):
    """Return a predictor whose margin is above the gap of exactly half of `pixels`."""
    margin = float(compute_gaps(predict_single_pass(learner, pixels)).quantile(0.5))
    return replace(learner.predictor(), mirror_margin=margin)


def test_flip_weight_falls_continuously_to_zero_at_the_margin():
    logits = torch.tensor([[-5, gap, 0] for gap in (0, 1.9, 1.95, 2, 30)])
    weights = compute_flip_weights(logits, 2)
    assert weights.tolist() == pytest.approx([0.5, 0.5, 0.25, 0, 0], abs=1e-5)
    assert compute_flip_weights(logits, None).tolist() == [0.5] * 5
    assert compute_flip_weights(logits[:, :1], 2).tolist() == [0] * 5


def test_gap_change_follows_the_top_two_classes_of_the_first_pass():
    logits = torch.tensor([[3.0, 1, 0], [0, 1, 3], [1, 3, 0]])
    flipped_logits = torch.tensor([[13.0, 12, 50], [0, 5, 3], [1, 5, 0]])
    assert compute_median_gap_change(logits, flipped_logits) == 2  # of 1, 4 and 2


def test_margin_is_fitted_on_the_task_and_stored(learner):
    images = make_images("abc").pixels
    passes = [predict_single_pass(learner, batch) for batch in (images, images.flip(2))]
    margin = learner.predictor().mirror_margin
    assert margin == pytest.approx(2 * compute_median_gap_change(*passes), rel=1e-3)
    assert Learner.load(learner.store.path).predictor().mirror_margin == margin


def test_only_images_below_the_margin_are_flipped_at_any_batch_size(learner, pixels):
    predictor = select_half(learner, pixels)
    logits = predict_single_pass(learner, pixels)
    mean_logits = (logits + predict_single_pass(learner, pixels.flip(2))) / 2
    relative_gaps = compute_gaps(logits) / predictor.mirror_margin
    row_counts = []
    head = predictor.network.head
    with head.register_forward_hook(lambda module, inputs, output: row_counts.append(len(output))):
        prediction = predictor.predict(pixels)

    assert row_counts == [40, 20]
    assert prediction.cost == 1.5
    assert prediction.image_costs == (1 + (relative_gaps < 1)).tolist()
    assert prediction.logits[relative_gaps >= 1].equal(logits[relative_gaps >= 1])
    is_averaged = relative_gaps < 0.95
    assert not torch.allclose(logits[is_averaged], mean_logits[is_averaged], atol=1e-3)
    torch.testing.assert_close(prediction.logits[is_averaged], mean_logits[is_averaged])
    single_logits = torch.cat([predictor.predict(image).logits for image in pixels.split(1)])
    torch.testing.assert_close(single_logits, prediction.logits, atol=1e-4, rtol=0)


def test_run_scores_have_the_accuracy_and_multiply_adds_of_predict(learner, pixels, monkeypatch):
    predictor = select_half(learner, pixels)
    monkeypatch.setattr(learner, "predictor", lambda view="served": predictor)
    labels = predictor.predict(pixels).logits.argmax(1)
    scores = Scorer(learner, Images(pixels, labels, learner.classes)).score_task(analyse=False)
    assert scores["views"]["served"]["accuracy"] == 100
    assert scores["macs"] == 1.5 * predictor.plain_macs


def test_task_with_too_few_images_for_a_margin_flips_every_image(shallow_backbone):
    learner = make_learner("replay")
    learner.learn(make_images("ab", 4))
    assert learner.predict(make_images("ab", 4).pixels).cost == 2


@pytest.mark.parametrize(
    "settings",
    [
        {"mirror_margin": 0},
        {"mirror_margin": math.nan},
        {"mirror_margin": "never"},
        {"mirror_margin": 2, "mirror": False},
        {"mirror_margin": 2, "augment.flip": False},
    ],
)
def test_invalid_or_unused_margin_is_refused(settings):
    with pytest.raises(UserError, match="mirror_margin"):
        Plan.make(settings=settings)
