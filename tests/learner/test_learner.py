"""The public behavior of `Learner` and `Plan`."""

import numpy as np
import pytest
import torch
from helpers import TASKS, make_images, make_learner, train_tasks
from hypothesis import given
from hypothesis import strategies as st

from everlearn import Images, Learner, Plan, UserError, registry, rollback
from everlearn.config.recipes import RECIPES
from everlearn.core.calibration import Calibration
from everlearn.inference.predictor import Prediction
from everlearn.inference.scores import score_prediction

pytestmark = pytest.mark.usefixtures("shallow_backbone")


@pytest.fixture(scope="module")
def learner():
    return train_tasks(make_learner(settings={"epochs": 8}), ["cd", "ab"])


def test_new_class_that_sorts_first_keeps_the_old_label_indices(learner):
    assert learner.classes == tuple("cdab")
    prediction = learner.predict(make_images("abcd", 1, seed=4).pixels.numpy())
    assert prediction.labels == list("abcd")
    assert (prediction.confidence > 0.25).all()


def test_scores_are_matched_by_name_and_are_none_for_absent_classes(learner):
    pixels = make_images("ad", 4, seed=4).pixels
    scores = learner.evaluate(Images.from_arrays(pixels, list("aaaadddb")))
    assert (scores.accuracy, scores.images) == (87.5, 8)
    assert scores.classes == {"a": 100, "b": 0, "c": None, "d": 100}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda learner: learner.predict(np.zeros((1, 16, 16, 3))), "Give uint8"),
        (lambda learner: learner.predict(np.zeros((1, 3, 16, 16), np.uint8)), "height, width, 3"),
        (
            lambda learner: learner.predict([np.zeros((n, n, 3), np.uint8) for n in (8, 16)]),
            "one size",
        ),
        (lambda learner: learner.predict(["photo.jpg"]), "Give pixels"),
        (lambda learner: learner.predict(np.zeros((0, 16, 16, 3), np.uint8)), "no images"),
        (lambda learner: learner.predict(make_images("a", side=8).pixels), "Resize"),
        (
            lambda learner: learner.predict(make_images("a").pixels, compute=1, threshold=1),
            "one of them",
        ),
        (lambda learner: learner.predict(make_images("a").pixels, threshold=0.5), "no early exits"),
        (lambda learner: learner.learn(make_images("e", side=8)), "Resize"),
        (lambda learner: learner.evaluate(make_images("az")), "such as 'z'"),
        (lambda learner: learner.predictor("base"), "Unknown view"),
        (lambda _: Learner(backbone="mini"), "not a torch.nn.Module"),
        (lambda _: Learner(None, Plan.make(), backbone=torch.nn.Flatten()), "backbone is ours"),
        (lambda _: Plan.make(settings={"backbone": "mini"}, backbone="mini"), "both given"),
        (lambda _: Plan.make(settings={"exemplars": "herd"}), "Did you mean herding"),
        (lambda _: Learner().predict(make_images("a").pixels), "Call learn first"),
        (lambda _: Images.from_arrays(make_images("a").pixels, ["a"]), "one name for each"),
    ],
)
def test_invalid_input_raises_user_error(learner, call, message):
    with pytest.raises(UserError, match=message):
        call(learner)


def test_learning_preserves_the_rng_state_and_works_under_no_grad(tmp_path):
    before = torch.get_rng_state()
    with torch.no_grad():
        train_tasks(make_learner("wa", ["dlc", "exits"], folder=tmp_path), TASKS[:2])
    Learner.load(tmp_path)
    assert torch.equal(torch.get_rng_state(), before)


def test_saved_model_refuses_another_plan(tmp_path):
    train_tasks(make_learner(folder=tmp_path), TASKS[:1])
    with pytest.raises(UserError, match="method was 'balanced' and is now 'wa'"):
        make_learner("wa", folder=tmp_path)


@given(
    st.sampled_from(["balanced", "replay", "icarl", "wa", "bic", "mkd"]),
    st.lists(st.sampled_from(list(registry.REGISTRY["addons"]))),
    st.sampled_from(list(RECIPES)),
    st.sampled_from([{}, {"memory": "1MB"}, {"epochs": "3"}, {"first.milestones": "0.3, 0.6"}]),
)
def test_plan_round_trips_through_to_dict(method, addons, recipe, settings):
    plan = Plan.resolve(method, addons, recipe, settings)
    assert Plan.from_dict(plan.to_dict()) == plan
    assert Plan.resolve(method, addons[::-1], recipe, settings).to_dict() == plan.to_dict()


def test_registry_lists_every_recipe():
    assert list(registry.REGISTRY["recipes"]) == list(RECIPES)


def test_prediction_without_a_budget_averages_with_the_flipped_image():
    plain_learner = train_tasks(make_learner("replay", ["exits"], {"mirror": False}), ["ab"])
    settings = {"mirror_margin": "always"}
    mirror_learner = train_tasks(make_learner("replay", ["exits"], settings), ["ab"])
    pixels = torch.randint(256, (9, 16, 16, 3), dtype=torch.uint8)
    plain = plain_learner.predict(pixels)
    flipped = plain_learner.predict(pixels.flip(2))
    averaged = mirror_learner.predict(pixels)
    assert not torch.allclose(plain.logits, flipped.logits, atol=1e-3)
    torch.testing.assert_close(averaged.logits, (plain.logits + flipped.logits) / 2)
    assert averaged.cost == 2 * plain.cost
    assert torch.equal(mirror_learner.predict(pixels, compute=1.5).logits, plain.logits)


def test_images_that_are_never_flipped_are_not_mirrored():
    learner = train_tasks(make_learner("replay", (), {"augment.flip": False}), ["ab"])
    assert learner.predict(make_images("a").pixels).cost == 1


def test_ranking_of_probabilities_is_preserved_at_extreme_logits():
    logits = torch.tensor([[-9e3, -1e3, -5e3, -2e3]])
    exits = torch.zeros(1, dtype=torch.long)
    for calibration in (Calibration(torch.ones(1), torch.zeros(1), torch.ones(1)), None):
        probabilities = Prediction("abcd", logits, exits, exits, 1, calibration).probabilities
        assert probabilities.argsort(stable=True).tolist() == [[0, 2, 3, 1]]


def test_fit_is_stored_and_a_learner_follows_its_directory(tmp_path):
    reader = Learner(tmp_path)
    train_tasks(make_learner("frozen", settings={"fit": "pad"}, folder=tmp_path), TASKS[:2])
    snapshot = reader.snapshot()
    assert (snapshot.classes, snapshot.preprocess.fit) == (tuple("abcd"), "pad")
    rollback(tmp_path)
    reader.refresh()
    assert (reader.version, reader.classes, snapshot.version) == (1, ("a", "b"), 2)


def test_top5_counts_labels_among_the_five_largest_logits():
    logits = torch.arange(7.0).expand(4, 7)
    exits = torch.zeros(4, dtype=torch.long)
    prediction = Prediction("abcdefg", logits, exits, exits, 1)
    scores = score_prediction(prediction, torch.tensor([6, 3, 2, 1]))
    assert (scores.accuracy, scores.top5) == (25, 75)


def test_state_refuses_an_attribute_that_would_not_be_saved(learner):
    with pytest.raises(AttributeError, match="extra"):
        learner.state.extra = torch.ones(2)
